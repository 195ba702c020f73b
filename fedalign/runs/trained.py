"""A trained model, rebuilt from its run's folder or from a fused file, and its predictions for new inputs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedalign.config import Overrides
from fedalign.config.data import TABLES
from fedalign.config.loading import read_overrides
from fedalign.data.dataset import images_at_once
from fedalign.data.images.new_images import ImagePreparer, image_files, read_array
from fedalign.data.readers.labels import describe_shape
from fedalign.data.readers.tree import on_disk
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.sheets import JSON_SUFFIXES
from fedalign.data.tables.source import NewRows, new_rows, read_new_rows
from fedalign.data.text.tokenising import prompts_like, tokenised_like
from fedalign.errors import InputError
from fedalign.fusion.model_file import read_model_file
from fedalign.fusion.scoring import device_of, evaluating
from fedalign.models import build_model
from fedalign.models.checkpoints.files import read_weights
from fedalign.models.checkpoints.fitting import fit_state
from fedalign.models.libraries import is_transformers
from fedalign.models.lora import adapter_ranks
from fedalign.models.origin import origin_of
from fedalign.models.pretrained import data_settings
from fedalign.runs.migrations.descriptions import describe_run
from fedalign.runs.model_files import check_model_files
from fedalign.runs.moved import load_moved
from fedalign.runs.record import CONFIG_FILE, SUMMARY_FILE, read_run
from fedalign.seeding import seeded_globals
from fedalign.training import Segmentation, objective_of
from fedalign.training.generation import Generation
from fedalign.training.hardware import true_float32

# Where things are, and how a new file is written. Any other setting would make it another model.
_CHANGEABLE = (
    *("data.encoding", "data.separator", "data.decimal", "data.thousands", "data.quoted", "data.missing"),
    *("data.root", "data.tokenizer", "model.pretrained", "engine.device"),
)
_OWN_MODELS = {"model": "a finished round", "best": "data.validation", "ema": "eval.ema"}
"""The models in a run's folder, each with what makes the run write it."""
_BATCH_SIZE = 64
_Batches = Iterator[tuple[Tensor, Sequence[str | int]]]
"""Batches of inputs, each with its inputs' places."""


@dataclass(frozen=True)
class Predictions:
    """The `outputs` for a batch of inputs. `places` names each input by its "file", "row" or "index", the `kind`.

    The outputs are logits, numbers in regression, or texts in generation.
    """

    outputs: Any
    kind: str
    places: Sequence[str | int]


class Trained:
    """The model at `path`, which is a run's folder, a model in that folder, or a file that `fuse` or `star` wrote.

    Attributes:
        model: The global model, on the CPU and in evaluation mode.
        config, description: The run's config, and what the model's inputs and logits stand for.
    """

    def __init__(self, path: Path, overrides: Overrides = ()) -> None:
        changes = read_overrides(overrides)
        if fixed := [key for key in changes if key not in _CHANGEABLE]:
            raise InputError(f"{fixed[0]} cannot change for a model that is trained; only {', '.join(_CHANGEABLE)} can")
        file = path.expanduser()
        is_runs_own = (
            file.suffix == ".safetensors" and file.stem in _OWN_MODELS and file.with_name(SUMMARY_FILE).is_file()
        )
        if file.is_file() and file.name != CONFIG_FILE and not is_runs_own:
            config, kept = read_model_file(file, changes)
        else:
            check_model_files(run := read_run(file.parent if is_runs_own else path))
            if is_runs_own and not file.is_file():
                raise InputError(f"{run.path} has no {file.name}, which needs {_OWN_MODELS[file.stem]}")
            file, config = file if is_runs_own else run.model_path, load_moved(run.path, changes)
            kept = describe_run(run.path, config)
        self.config, self.description, self._has_own_encoding = config, kept, "data.encoding" in changes
        if kept.tokens and changes.keys() & {"data.tokenizer", "model.pretrained"}:
            kept.tokens = replace(kept.tokens, tokenizer=data_settings(config).tokenizer)
        weights = read_weights(file)
        adapters = adapter_ranks(weights) if isinstance(weights, dict) else {}
        with seeded_globals(config.seed, "init"):
            self.model = build_model(
                config.model, kept.input_shape, kept.outputs, kept.tokens, adapters=adapters, task=config.data.task
            )
        try:
            self.model.load_state_dict(fit_state(weights, self.model, file))
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        self.model.eval()

    def predict(self, inputs: Any) -> Predictions:
        """The outputs for all of `inputs`, as in `Run.predict`."""
        batches = list(self.predict_in_batches(inputs))
        places = [place for batch in batches for place in batch.places]
        outputs = [batch.outputs for batch in batches]
        if isinstance(outputs[0], Tensor) and len({one.shape[1:] for one in outputs}) > 1:
            raise InputError("the images differ in size, so their masks make no one tensor; give them one at a time")
        joined = torch.cat(outputs) if isinstance(outputs[0], Tensor) else [*chain.from_iterable(outputs)]
        return Predictions(joined, batches[0].kind, places)

    def predict_in_batches(self, inputs: Any) -> Iterator[Predictions]:
        """`predict`, a batch at a time. A file is read as it is needed, so memory does not grow with its length."""
        if self.config.stream.name == "permuted":
            raise InputError("the run trained on a permuted stream, so its model cannot read inputs as they are")
        inputs, objective = self._checked(inputs), objective_of(self.model)
        if isinstance(objective, Generation):
            for rows in self._new_rows(inputs):
                with true_float32():
                    answers = objective.answer(self.model, rows.texts or [], rows.numbers)
                yield Predictions(answers, "row" if isinstance(inputs, Path) else "index", rows.numbers)
            return
        kind, batches = self._read(inputs)
        target = self.description.table and self.description.table.target
        with evaluating(self.model):
            for batch, places in batches:
                batch = batch.to(device_of(self.model))
                if isinstance(objective, Segmentation):
                    logits = self._segmented(objective, batch, f"{kind} {places[0]}")
                else:
                    logits = objective.logits(self.model(batch))
                outputs = (logits[:, -1] if logits.ndim == 3 else logits).to("cpu", copy=True)
                yield Predictions(outputs.double() * target[1] + target[0] if target else outputs, kind, places)

    def _segmented(self, objective: Segmentation, images: Tensor, name: str) -> Tensor:
        """The logits for `images`, which may have another size than the training images. Errors use the `name`."""
        size = tuple(images.shape[2:])
        objective.size = objective.size and size
        problem = f"the model cannot segment {name}, of {describe_shape(size)} pixels"
        advice = f"it trained on {describe_shape(self.description.input_shape[1:])}"
        try:
            logits = objective.logits(self.model(images))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(f"{problem}; {advice}: {error}") from error
        if logits.shape[2:] != size:
            raise InputError(f"{problem}, and gives a mask of {describe_shape(logits.shape[2:])}; {advice}")
        return logits

    def _checked(self, inputs: Any) -> Any:
        """`inputs` as a path that exists, or as a sequence that is not empty."""
        if isinstance(inputs, torch.utils.data.Dataset | torch.utils.data.DataLoader):
            raise InputError(f"give the inputs alone, as a list or an array, not a {type(inputs).__name__}")
        if isinstance(inputs, Image.Image):
            return [inputs]
        if isinstance(inputs, str | os.PathLike):
            inputs = Path(inputs).expanduser()
            if not os.path.exists(inputs):  # noqa: PTH110  (never raises)
                hint = "; give texts in a list" if self.description.tokens else ""
                raise InputError(f"{inputs} does not exist{hint}")
        elif not len(inputs):
            raise InputError("there is nothing to predict for")
        return inputs

    def _read(self, inputs: Any) -> tuple[str, _Batches]:
        """The kind of place that `inputs` have, and their batches."""
        kept, data = self.description, self.config.data
        name = "the input"
        if isinstance(inputs, Path) and inputs.suffix.lower() in (".npy", ".npz"):
            name, inputs = str(inputs), read_array(inputs)
            if not inputs.ndim or not len(inputs):
                raise InputError(f"{name} holds nothing to predict for")
        if kept.images:
            return self._images(inputs, name)
        if data.tokens:
            return "index", self._token_ids(inputs)
        if data.name not in TABLES and not kept.tokens:
            return "index", self._arrays(inputs)
        return "row" if isinstance(inputs, Path) else "index", self._rows(inputs)

    def _images(self, inputs: Any, name: str) -> tuple[str, _Batches]:
        assert self.description.images
        source, paths = self.config.data.name, []
        has_scale, segments = source != "npz" and ":" not in source, self.description.task == "segmentation"
        preparer = ImagePreparer(self.description.images, has_scale=has_scale, any_size=segments)
        if isinstance(inputs, Path) or isinstance(inputs[0], str | os.PathLike):
            files = image_files(inputs) if isinstance(inputs, Path) else [on_disk(Path(path)) for path in inputs]
            images, paths = preparer.files(files), [file.path for file in files]
        elif isinstance(inputs[0], Image.Image):
            images = preparer.pictures(inputs)
        elif isinstance(inputs[0], Tensor):
            images = preparer.arrays(torch.stack(list(inputs)).numpy(force=True), name, channels_first=True)
        else:
            images = preparer.arrays(np.asarray(inputs), name)
        places: Iterator[str | int] = iter(paths) if paths else count()
        kept, size = self.description, _BATCH_SIZE
        if segments:
            size = min(size, images_at_once(kept.input_shape, kept.outputs))
        batches = ((batch, list(islice(places, len(batch)))) for batch in preparer.batches(images, size))
        return "file" if paths else "index", batches

    def _arrays(self, inputs: Any) -> _Batches:
        """Vectors, which are standardised as in training, or a Dataset's tensors, which reach the model as they are."""
        shape, schema = self.description.input_shape, self.description.table
        if isinstance(inputs, Path):
            raise InputError(f"{inputs} should be an .npy file, since the model trained on arrays")
        inputs = inputs.to_numpy() if hasattr(inputs, "to_numpy") else inputs
        for start in range(0, len(inputs), _BATCH_SIZE):
            try:
                rows = [torch.as_tensor(row, dtype=torch.float32) for row in inputs[start : start + _BATCH_SIZE]]
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"the model trained on floats, so each input should be an array of them: {error}"
                ) from None
            if wrong := [tuple(row.shape) for row in rows if row.shape != shape]:
                raise InputError(f"each input should have the shape {shape}, not {wrong[0]}")
            batch = torch.stack(rows)
            if not (finite := batch.isfinite().reshape(len(batch), -1).all(1)).all():
                raise InputError(f"input {start + int(finite.int().argmin())} holds values that are not finite")
            if schema and schema.features:
                batch = torch.from_numpy(schema.standardised([batch.numpy(force=True)]))
            yield batch, range(start, start + len(batch))

    def _new_rows(self, inputs: Any) -> Iterator[NewRows]:
        schema, settings = self.description.table or TableSchema(text_columns=["text"]), self.config.data
        if isinstance(inputs, Path) and inputs.suffix.lower() in JSON_SUFFIXES and not self._has_own_encoding:
            settings = settings.model_copy(update={"encoding": "utf-8"})
        return (read_new_rows if isinstance(inputs, Path) else new_rows)(inputs, schema, settings)

    def _rows(self, inputs: Any) -> _Batches:
        for rows in self._new_rows(inputs):
            batches = (
                self._texts(rows.texts, rows.numbers) if rows.texts else torch.tensor(rows.features).split(_BATCH_SIZE)
            )
            numbers = iter(rows.numbers)
            yield from ((batch, list(islice(numbers, len(batch)))) for batch in batches)

    def _texts(self, texts: list[list[str]], numbers: Sequence[int]) -> Sequence[Tensor]:
        tokens, [length] = self.description.tokens, self.description.input_shape
        assert tokens
        # Only transformers' models are known to take any length, and to pass over their padding.
        takes_any_length = is_transformers(self.model) and not origin_of(self.model).reads_padding
        try:
            if tokens.has_targets:
                return [torch.from_numpy(ids)[None] for ids in prompts_like(texts[0], tokens, length)]
            ids = tokenised_like(texts, tokens if takes_any_length else replace(tokens, longest=length))
        except InputError as error:
            raise InputError(f"{error} (text 1 is in row {numbers[0]:,})") from None
        if not takes_any_length:
            ids = np.pad(ids, ((0, 0), (0, length - ids.shape[1])), constant_values=tokens.pad or 0)
        return torch.from_numpy(ids).long().split(_BATCH_SIZE)

    def _token_ids(self, inputs: Any) -> _Batches:
        tokens, [length] = self.description.tokens, self.description.input_shape
        assert tokens
        if isinstance(inputs, Path) or isinstance(inputs[0], str):
            raise InputError("the run trained on token ids from a factory, so it needs sequences of ids, not text")
        for place, row in enumerate(map(torch.as_tensor, inputs)):
            if row.ndim != 1 or row.is_floating_point() or not ((row >= 0) & (row < tokens.vocabulary)).all():
                raise InputError(f"sequence {place} should be one row of ids from 0 to {tokens.vocabulary - 1:,}")
            row = row if tokens.pad is None else row[row != tokens.pad]
            if not 0 < len(row) <= length:
                raise InputError(f"sequence {place} has {len(row):,} tokens, and the model takes 1 to {length:,}")
            if tokens.pad is not None and not tokens.has_targets:
                row = torch.nn.functional.pad(row.long(), (0, length - len(row)), value=tokens.pad)
            yield row.long()[None], [place]
