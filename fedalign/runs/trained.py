"""A run's final model, rebuilt from its folder, and what it makes of new inputs."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedalign.config import Overrides
from fedalign.config.loading import read_overrides
from fedalign.data.description import read_description
from fedalign.data.images.new_images import ImagePreparer, image_files, read_array
from fedalign.data.readers.tree import on_disk
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.source import NewRows, new_rows, read_new_rows
from fedalign.data.text.tokenising import prompts_like, tokenised_like
from fedalign.errors import InputError
from fedalign.fusion.scoring import device_of, evaluating
from fedalign.models import build_model
from fedalign.models.checkpoints.files import read_weights
from fedalign.models.checkpoints.fitting import fit_state
from fedalign.models.lora.folding import adapter_ranks
from fedalign.models.origin import origin_of
from fedalign.models.pretrained import data_settings
from fedalign.models.transformers_support import is_transformers
from fedalign.runs.migrations.descriptions import describe_old_run
from fedalign.runs.record import load_run
from fedalign.runs.resuming import load_moved
from fedalign.seeding import seeded_globals
from fedalign.training import objective_of
from fedalign.util.objects import PREFIX

# Where things are, and how a new file is written. Any other setting would make it another model.
_CHANGEABLE = (
    *("data.encoding", "data.decimal", "data.quoted", "data.root", "data.tokenizer"),
    *("model.pretrained", "engine.device"),
)
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Predictions:
    """The `outputs` for some inputs. Each input has its `kind` of place, such as "file" or "row", in `places`."""

    outputs: Tensor
    kind: str
    places: Sequence[str | int]


class Trained:
    """The run in `folder`.

    Attributes:
        model: Its global model, on the CPU and in evaluation mode.
        config, description: Its config, and what the model's inputs and logits stand for.
    """

    def __init__(self, folder: Path, overrides: Overrides = ()) -> None:
        run, changes = load_run(folder), read_overrides(overrides)
        if fixed := [key for key in changes if key not in _CHANGEABLE]:
            raise InputError(f"{fixed[0]} cannot change for a model that is trained; only {', '.join(_CHANGEABLE)} can")
        status = run.summary.get("status")
        if not run.model_path.is_file():
            raise InputError(f"{run.path} is {status}, and has no {run.model_path.name}; finish it with --resume")
        if status != "completed":
            warnings.warn(f"{run.path} is {status}, so this is the model of its last checkpoint", stacklevel=1)
        self.config = config = load_moved(run.path, changes)
        self.description = kept = read_description(run.path) or describe_old_run(run.path, config)
        if kept.tokens and changes.keys() & {"data.tokenizer", "model.pretrained"}:
            kept.tokens = replace(kept.tokens, tokenizer=data_settings(config).tokenizer)
        weights = read_weights(run.model_path)
        adapters = adapter_ranks(weights) if isinstance(weights, dict) else {}
        with seeded_globals(config.seed, "init"):
            self.model = build_model(config.model, kept.input_shape, kept.outputs, kept.tokens, adapters=adapters)
        try:
            self.model.load_state_dict(fit_state(weights, self.model, run.model_path))
        except InputError as error:
            raise InputError(f"{run.model_path}: {error}") from None
        self.model.eval()

    def predict(self, inputs: Any) -> Predictions:
        """The logits for `inputs`, as in `Run.predict`."""
        if self.config.stream.name == "permuted":
            raise InputError("the run trained on a permuted stream, so its model cannot read inputs as they are")
        kept, inputs = self.description, Path(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        if isinstance(inputs, Image.Image):
            inputs = [inputs]
        elif isinstance(inputs, Path):
            inputs = inputs.expanduser()
            if not os.path.exists(inputs):  # noqa: PTH110  (never raises)
                raise InputError(f"{inputs} does not exist" + "; give texts in a list" * bool(kept.tokens))
        elif isinstance(inputs, torch.utils.data.Dataset | torch.utils.data.DataLoader):
            raise InputError(f"give the inputs alone, as a list or an array, not a {type(inputs).__name__}")
        elif not len(inputs):
            raise InputError("there is nothing to predict for")
        read = self._images if kept.images else self._token_ids if self.config.data.tokens else self._rows
        if self.config.data.name.startswith(PREFIX) and not (kept.images or kept.tokens):
            read = self._tensors
        batches, kind, places = read(inputs)
        with evaluating(self.model):
            outputs = torch.cat([self._logits(batch) for batch in batches])
        if kept.table and kept.table.target:
            mean, std = kept.table.target
            outputs = outputs.double() * std + mean
        return Predictions(outputs, kind, places or range(len(outputs)))

    def _logits(self, batch: Tensor) -> Tensor:
        logits = objective_of(self.model).logits(self.model(batch.to(device_of(self.model))))
        return (logits[:, -1] if logits.ndim == 3 else logits).to("cpu", copy=True)

    def _images(self, inputs: Any) -> tuple[Iterable[Tensor], str, Sequence[str]]:
        assert self.description.images
        name, names = self.config.data.name, []
        preparer = ImagePreparer(self.description.images, has_scale=name != "npz" and ":" not in name)
        if isinstance(inputs, Path) and inputs.suffix.lower() in (".npy", ".npz"):
            images = preparer.arrays(read_array(inputs), str(inputs))
        elif isinstance(inputs, Path) or isinstance(inputs[0], str | os.PathLike):
            files = image_files(inputs) if isinstance(inputs, Path) else [on_disk(Path(one)) for one in inputs]
            images, names = preparer.files(files), [file.path for file in files]
        elif isinstance(inputs[0], Image.Image):
            images = preparer.pictures(inputs)
        elif isinstance(inputs[0], Tensor):
            images = preparer.arrays(torch.stack(list(inputs)).numpy(force=True), "the input", channels_first=True)
        else:
            images = preparer.arrays(np.asarray(inputs), "the input")
        return preparer.batches(images, _BATCH_SIZE), "file" if names else "index", names

    def _tensors(self, inputs: Any) -> tuple[Iterable[Tensor], str, Sequence[int]]:
        """A Dataset's own tensors reached the model as they were."""
        inputs = read_array(inputs) if isinstance(inputs, Path) else inputs
        rows = [torch.as_tensor(one, dtype=torch.float32) for one in inputs]
        if wrong := [tuple(one.shape) for one in rows if one.shape != self.description.input_shape]:
            raise InputError(f"each input should have the shape {self.description.input_shape}, not {wrong[0]}")
        return torch.stack(rows).split(_BATCH_SIZE), "index", ()

    def _rows(self, inputs: Any) -> tuple[Iterable[Tensor], str, Sequence[int]]:
        kept = self.description
        schema = kept.table or TableSchema(text_columns=["text"])
        rows = read_new_rows(inputs, schema, self.config.data) if isinstance(inputs, Path) else new_rows(inputs, schema)
        return self._texts(rows) if rows.texts else torch.tensor(rows.features).split(_BATCH_SIZE), "row", rows.numbers

    def _texts(self, rows: NewRows) -> Iterator[Tensor]:
        tokens, [length] = self.description.tokens, self.description.input_shape
        assert tokens and rows.texts
        if tokens.has_targets:
            yield from (torch.from_numpy(ids)[None] for ids in prompts_like(rows.texts[0], tokens, length))
            return
        # Only transformers' models are known to take any length, and to pass over their padding.
        is_free = is_transformers(self.model) and not origin_of(self.model).reads_padding
        ids = tokenised_like(rows.texts, tokens if is_free else replace(tokens, longest=length))
        if not is_free:
            ids = np.pad(ids, ((0, 0), (0, length - ids.shape[1])), constant_values=tokens.pad or 0)
        yield from (batch.long() for batch in torch.from_numpy(ids).split(_BATCH_SIZE))

    def _token_ids(self, inputs: Any) -> tuple[Iterable[Tensor], str, Sequence[int]]:
        tokens, [length] = self.description.tokens, self.description.input_shape
        assert tokens
        if isinstance(inputs, Path) and inputs.suffix.lower() in (".npy", ".npz"):
            inputs = read_array(inputs)
        if isinstance(inputs, Path) or isinstance(inputs[0], str):
            raise InputError("the run trained on token ids from a factory, so it needs sequences of ids, not text")
        batches = []
        for place, row in enumerate(map(torch.as_tensor, inputs)):
            if row.ndim != 1 or row.is_floating_point() or not ((row >= 0) & (row < tokens.vocabulary)).all():
                raise InputError(f"sequence {place} should be one row of ids from 0 to {tokens.vocabulary - 1:,}")
            row = row if tokens.pad is None else row[row != tokens.pad]
            if not 0 < len(row) <= length:
                raise InputError(f"sequence {place} has {len(row):,} tokens, and the model takes 1 to {length:,}")
            if tokens.pad is not None and not tokens.has_targets:
                row = torch.nn.functional.pad(row.long(), (0, length - len(row)), value=tokens.pad)
            batches.append(row.long()[None])
        return batches, "index", ()
