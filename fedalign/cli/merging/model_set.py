"""The models that a command works on, in one architecture and reading the same inputs, with their base and data."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from fedalign.cli.merging.compatibility import SavedModel, check_architecture, check_inputs, token_order
from fedalign.cli.merging.conversion import converted, shared_description, with_token_order
from fedalign.cli.merging.datasets import MergeData, with_preprocessing
from fedalign.cli.merging.judging import Judging
from fedalign.cli.merging.outputs import TORCH_SUFFIXES
from fedalign.config import Config
from fedalign.config.model import HUBS, ModelSettings
from fedalign.data.description import Description
from fedalign.errors import InputError, RunError
from fedalign.fusion import Score, StoredState, has_batchnorm, load_checkpoint, score
from fedalign.fusion.calibration import check_barrier_splits
from fedalign.fusion.scoring import Batch, Batches, evaluating, logits_of, score_logits
from fedalign.fusion.states import State
from fedalign.models.build import build_model, init_description, model_for
from fedalign.models.checkpoints.files import checkpoint_file, read_weights
from fedalign.models.checkpoints.loading import BASE_FOLDER
from fedalign.models.lora import ADAPTER_CONFIG
from fedalign.models.origin import attach_origin, origin_of
from fedalign.report.text import printable
from fedalign.seeding import seeded_globals, torch_rng
from fedalign.training import objective_of
from fedalign.training.generation import Generation
from fedalign.training.hardware import prepare_process, resolve_device
from fedalign.training.objectives import OneLogit
from fedalign.util.formats import percent

# The settings that decide a model's examples.
_DATA_KEYS = ("data", "partition", "stream", "rounds", "seed")


@dataclass(frozen=True)
class Member:
    """A model's weights, in the shapes of its `ModelSet`, and its score on the whole test set of its own `data`.

    Where the model has only some of the set's classes, `logits` lists their places, and its head's other rows are zero.
    """

    name: str
    state: State
    score: Score
    data: MergeData
    logits: list[int] | None = None

    def knows_classes_of(self, data: MergeData) -> bool:
        return self.logits is None or (data.logits is not None and set(data.logits) <= set(self.logits))


class ModelSet:
    """Reads the models at `paths`. Each is converted to read the same inputs as the others, or refused.

    Args:
        config: Names the architecture, and the data of a model that has none of its own.
        paths: The models.
        own_data: For each model, a name and a config of its data; or none at all.
        folder: An empty folder in which to keep the weights. Without one they are held in memory.
        base: The model that they were trained from, if it is named.
        needs_base: With no base named, take the weights that a run of `config` starts from.

    Attributes:
        model: The architecture, with LoRA adapters folded in. Its weights are whichever were last tried.
        description: What its inputs and logits stand for.
        data, datasets, own_datasets: The data of `config`; every distinct data set; and those that are a model's own.
        saved, members: For each of `paths`, what is recorded with the model, and its weights and score.
        base, base_name: The base's weights, if one is named or needed, and what messages call it.
        judging: The metrics that the config asks for.
        averaged: The tensors for which the base has no values.
    """

    def __init__(
        self,
        config: Config,
        paths: Sequence[Path],
        own_data: Sequence[tuple[str, Config]] = (),
        *,
        folder: Path | None = None,
        base: Path | None = None,
        needs_base: bool = False,
    ) -> None:
        self.config, self.device = config, resolve_device(config.engine.device)
        prepare_process(self.device, deterministic=config.engine.deterministic)
        self._files = (folder / f"{number}.safetensors" for number in count()) if folder else None
        self.saved = [SavedModel.at(path) for path in paths]
        reads_base = _has_adapters(paths, is_base_named=base is not None) or base is not None or needs_base
        start_path = base or config.model.init
        self.saved_base = SavedModel.at(start_path) if reads_base and start_path else None
        own = self._gather_data(own_data)
        check_barrier_splits(config, self.data.size)
        self.model = self.build()
        if isinstance(objective := objective_of(self.model), Generation):
            objective.written = {key: text for data in self.datasets for key, text in data.data.written_answers.items()}
        has_logit_for_each_class = config.data.has_classes and not isinstance(objective, OneLogit)
        if not has_logit_for_each_class and any(data.logits is not None for data in self.datasets):
            raise InputError("--data with other classes needs one class for each example, and a logit for each class")
        self.judging = Judging(config, self.data, self.model, self.description.classes)
        self.has_batchnorm = has_batchnorm(self.model)
        self.averaged: set[str] = set()
        self.base_name = printable(
            str(start_path or config.model.pretrained or f"the first weights of seed {config.seed}")
        )
        start = self.store(self._read_base()) if reads_base else None
        self.base = start if base or needs_base else None
        self.members = [self._read_member(saved, data, start) for saved, data in zip(self.saved, own, strict=True)]
        if any(member.logits is not None for member in self.members):
            self.averaged |= set(self._head)
            self._check_classes()

    def build(
        self,
        settings: ModelSettings | None = None,
        *,
        classes: Sequence[str] | None = None,
        shape: tuple[int, ...] | None = None,
        draw: Sequence[str] = ("workbench", "initialisation"),
    ) -> nn.Module:
        """A new model without adapters, whose weights are seeded by `draw`. The defaults give one like `model`."""
        plain = (settings or self.config.model).model_copy(update={"lora_rank": None})
        ours = self.data.description
        classes, shape = list(classes or self.description.classes), shape or ours.input_shape
        with seeded_globals(self.config.seed, *draw):
            if (classes, shape) == (ours.classes, ours.input_shape):
                model = model_for(self.config.model_copy(update={"model": plain}), self.data.pool)
            else:
                outputs, task = len(classes) or ours.outputs, self.config.data.task
                model = build_model(plain, shape, outputs, ours.tokens, classes=classes or None, task=task)
        # `load_checkpoint` needs these two to read a file that has no run.
        attach_origin(model).is_alphabet_given = bool(self.config.data.alphabet)
        attach_origin(model).lora_scale = self.config.model.lora_scale
        return model.to(self.device)

    def store(self, state: State) -> State:
        """Move `state` to the set's folder, from which it reads as a dict does, or without a folder to the device."""
        if self._files is None:
            return {name: tensor.to(self.device, copy=True) for name, tensor in state.items()}
        file, layout = next(self._files), torch.contiguous_format
        try:
            save_file({name: tensor.to("cpu", copy=True, memory_format=layout) for name, tensor in state.items()}, file)
        except SafetensorError as error:
            raise RunError(f"fuse keeps a copy of each model on the disk of --out, and cannot: {error}") from None
        return cast(State, StoredState(file, self.device))

    def member(self, name: str, state: State, data: MergeData, logits: list[int] | None = None) -> Member:
        """`state` as a member, scored on the test set of `data`."""
        return Member(printable(name), state, self.score(state, data.batches("test"), logits), data, logits)

    def score(self, state: State, batches: Batches, logits: list[int] | None = None) -> Score:
        """The score of `state` on `batches`, if it chooses among these `logits`, by default all."""
        if logits is None:
            self.model.load_state_dict(state)
            return score(self.model, batches, self.judging.metrics)
        return score_logits(objective_of(self.model), self.outputs(state, batches, logits), self.judging.metrics)

    def outputs(self, state: State, batches: Batches, logits: list[int] | None = None) -> Iterator[Batch]:
        """The logits of `state` and the labels, for each of `batches`. Those not in `logits` are −inf."""
        self.model.load_state_dict(state)
        with evaluating(self.model):
            for outputs, labels in logits_of(self.model, batches):
                yield only(logits, outputs), labels

    @cached_property
    def training_sample(self) -> Batches:
        """Training examples of every model's data, for matching, REPAIR and BatchNorm."""
        most = math.ceil(self.config.barrier.calibration_examples / len(self.own_datasets))
        batches = [batch for data in self.own_datasets for batch in data.training_sample(most)]
        if len(self.own_datasets) == 1 or len({inputs.shape[1:] for inputs, _ in batches}) > 1:
            return batches
        # BatchNorm must see the data sets mixed, or it would miss the spread between them.
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        order = torch.randperm(len(inputs), generator=torch_rng(0, "calibration")).split(len(batches[0][0]))
        return [(inputs[some], labels[some]) for some in order]

    def with_whole_heads(self, states: Sequence[State], shares: Sequence[float]) -> list[State]:
        """The members' `states`, in any order of units, with each class that a head lacks taken from the others."""
        if all(member.logits is None for member in self.members):
            return list(states)
        known = torch.zeros(len(states), self.description.outputs, dtype=torch.bool, device=self.device)
        for row, member in zip(known, self.members, strict=True):
            row[slice(None) if member.logits is None else member.logits] = True
        # A model of weight zero still gives the classes that it alone has.
        votes = known * torch.tensor(shares, device=known.device).clamp(min=1e-12)[:, None]
        votes, filled = votes / votes.sum(dim=0), list(states)
        for name in self._head:
            heads = torch.stack([state[name] for state in states])
            shape = *known.shape, *[1] * (heads.ndim - 2)
            heads = heads.where(known.view(shape), (heads * votes.view(shape)).sum(dim=0).to(heads))
            filled = [state | {name: head} for state, head in zip(filled, heads, strict=True)]
        return filled

    def check_output(self, out: Path) -> None:
        """Refuse a plain state dict for a new model that has more inputs or classes than the first member."""
        first, ours = self.saved[0].description, self.description
        has_more_inputs = bool(ours.table and ours.table.features) and first.input_shape not in ((), ours.input_shape)
        if out.suffix.lower() in TORCH_SUFFIXES and (has_more_inputs or ours.classes != self.data.description.classes):
            raise InputError(f"{out} could not record the new model's inputs and classes; name a .safetensors file")

    def near_chance(self) -> Iterator[str]:
        """A note on each member whose accuracy is no better than a guess's."""
        if self.config.data.task in ("multi-label", "segmentation"):
            return
        for saved, member in zip(self.saved, self.members, strict=True):
            chance = 1 / member.data.description.outputs
            margin = max(min(chance, 0.05), 2 * math.sqrt(chance * (1 - chance) / member.score.examples))
            if member.score.accuracy <= chance + margin:
                note = f"{member.name} scores {percent(member.score.accuracy)}, near chance ({percent(chance)})"
                if not saved.config:
                    note += ". It records no preprocessing, so check data.mean, data.std and the order of the classes"
                yield note

    def _gather_data(self, own_data: Sequence[tuple[str, Config]]) -> list[MergeData]:
        """Load every data set, set `description`, and return each model's data."""
        config = self.config
        named = [
            (name, config.model_copy(update={key: getattr(own, key) for key in _DATA_KEYS})) for name, own in own_data
        ]
        if named or any(saved.description.input_shape for saved in self.saved):
            configs = [own for _, own in named] or [config] * len(self.saved)
            self.saved = [self._as_config_says(saved, own) for saved, own in zip(self.saved, configs, strict=True)]
        shared = shared_description(self.saved, self.saved_base) or init_description(config)
        self.data = MergeData(config.data.name, config, _without_classes(shared) if named else shared, self.device)
        ours, datasets, own = self.data.description, {self.data.key: self.data}, []
        for name, settings in named:
            data = MergeData(name, with_preprocessing(settings, ours), _without_classes(ours), self.device)
            _check_same_inputs(data, self.data)
            own.append(datasets.setdefault(data.key, data))
            own[-1].name = data.name
        self.datasets, self.own_datasets = list(datasets.values()), list(dict.fromkeys(own)) or [self.data]
        classes = list(dict.fromkeys(name for data in self.datasets for name in data.description.classes))
        self.description = ours
        if len(datasets) > 1 and classes:
            table = ours.table and ours.table.model_copy(update={"classes": classes})
            self.description = ours.model_copy(update={"classes": classes, "outputs": len(classes), "table": table})
            for data in self.datasets:
                if data.description.classes != classes:
                    data.logits = [classes.index(name) for name in data.description.classes]
        return own or [self.data] * len(self.saved)

    def _as_config_says(self, saved: SavedModel, config: Config) -> SavedModel:
        """`saved`, or if it records no preprocessing, `saved` with the preprocessing of a run of `config`."""
        if saved.description.input_shape or saved.library_folder or config.data.is_text:
            return saved
        usual = MergeData("", config, init_description(config), self.device).description
        parts = {"input_shape": usual.input_shape, "images": usual.images, "table": usual.table}
        return replace(saved, description=saved.description.model_copy(update=parts))

    def _read_member(self, saved: SavedModel, data: MergeData, start: State | None) -> Member:
        check_inputs(saved, data.config, data.description)
        theirs, ours = len(saved.description.classes), len(self.description.classes)
        if len(self.datasets) == 1 and theirs and ours and theirs != ours:
            raise InputError(
                f"{saved.name} has {theirs} classes and --config has {ours}; fuse merges such models if each one's "
                "data is named with --data"
            )
        try:
            state, logits = self._read(saved, None, start), None
        except InputError:
            classes = saved.description.classes
            if not (classes and set(classes) < set(self.description.classes)):
                classes = data.description.classes
            if len(self.datasets) == 1 or len(classes) == len(self.description.classes):
                raise
            state, logits = self._read(saved, classes, start), [*map(self.description.classes.index, classes)]
            for name in self._head:
                rows, state[name] = state[name], state[name].new_zeros(self.description.outputs, *state[name].shape[1:])
                state[name][logits] = rows
        return self.member(saved.name, self.store(state), data, logits)

    def _read_base(self) -> State:
        """The base's weights. A head that the base lacks, or has for other classes, is zero and `averaged`."""
        if saved := self.saved_base:
            # Fine-tuning starts from the base's weights as they are, however the base's own images were prepared.
            saved = replace(saved, description=saved.description.model_copy(update={"images": None}))
            if self.config.model.new_head and self.description.classes:
                self.averaged |= set(self._head)
            try:
                return self._read(saved, None, None)
            except InputError:
                if not (classes := self._other_classes(saved)):
                    raise
            self.averaged |= set(self._head)
            state = self._read(saved, classes, None)
        else:
            first = self.build(classes=self.data.description.classes, draw=["init"])
            self.averaged |= set(origin_of(first).fresh if self.config.model.name in HUBS else ())
            state = first.state_dict()
            if self.description.classes == self.data.description.classes:
                return state
        return state | {name: torch.zeros_like(self.model.state_dict()[name]) for name in self._head}

    def _read(self, saved: SavedModel, classes: Sequence[str] | None, start: State | None) -> State:
        """The weights of `saved`, converted to the set's inputs. Its head is for `classes`, by default the set's."""
        model = self.build(classes=classes) if classes else self.model
        own, shape, table = model, self.description.input_shape, saved.description.table
        if table and table.features and self.description.table and saved.description.input_shape != shape:
            own = self.build(classes=classes, shape=(shape := saved.description.input_shape))
        # An adapter goes on the weights that the model has.
        shapes = {name: tensor.shape for name, tensor in own.state_dict().items()}
        own.load_state_dict(
            {name: one for name, one in (start or {}).items() if one.shape == shapes[name]}, strict=False
        )
        state = load_checkpoint(saved.path, own)
        order = token_order(saved, self.description.tokens)
        check_architecture(saved, self.config.model, own, state, partial(self.build, classes=classes, shape=shape))
        if order:
            state = with_token_order(saved, state, own, order)
        return converted(saved, state, own, model, self.description)

    def _other_classes(self, saved: SavedModel) -> list[str]:
        """The classes of `saved`, numbered if it records no names, unless they are the set's."""
        ours, classes = self.description.classes, saved.description.classes
        with suppress(InputError):
            if ours and not classes and not isinstance(weights := read_weights(checkpoint_file(saved.path)), list):
                rows = [len(tensor) for name, tensor in weights.items() if f".{name}".endswith(f".{self._head[0]}")]
                classes = [str(place) for place in range(rows[0])] if rows and rows[0] != len(ours) else []
        return classes if ours and set(classes) != set(ours) else []

    @cached_property
    def _head(self) -> list[str]:
        """The tensors with a row for each class."""
        ours = self.model.state_dict()
        wider = self.build(classes=[str(place) for place in range(self.description.outputs + 1)]).state_dict()
        head = [name for name, tensor in ours.items() if tensor.shape != wider[name].shape]
        if odd := [name for name in head if ours[name].shape[1:] != wider[name].shape[1:]]:
            raise InputError(f"models of different classes cannot be merged: {odd[0]!r} has no row for each class")
        return head

    def _check_classes(self) -> None:
        for place, name in enumerate(self.description.classes):
            if not any(member.logits is None or place in member.logits for member in self.members):
                raise InputError(f"none of the models has the class {name!r} of --config; set data.classes")


def only(logits: list[int] | None, outputs: Tensor) -> Tensor:
    """`outputs` with every class ruled out but those at the places `logits`. None rules out nothing."""
    if logits is None:
        return outputs
    kept = torch.full_like(outputs, -math.inf)
    kept[:, logits] = outputs[:, logits]
    return kept


def _without_classes(shared: Description | None) -> Description | None:
    """`shared`, changed so that a table that is loaded with it keeps its own classes."""
    if shared is None or shared.table is None:
        return shared
    return shared.model_copy(update={"table": shared.table.model_copy(update={"classes": []})})


def _has_adapters(paths: Sequence[Path], *, is_base_named: bool) -> bool:
    """Whether any of `paths` is a peft adapter. Adapters that record different bases are refused."""
    bases = {}
    for path in paths:
        with suppress(OSError, ValueError, AttributeError):
            if (file := checkpoint_file(path.expanduser())).name.startswith("adapter_"):
                named = json.loads(file.with_name(ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
                # A base that was exported with the adapter is read, and can be judged by its weights.
                bases["" if file.with_name(BASE_FOLDER).is_dir() else Path(str(named or "")).name] = path
    claims = [f"{path} is an adapter for {name}" for name, path in bases.items() if name]
    if len(claims) > 1 and not is_base_named:
        raise InputError(f"{' and '.join(claims[:2])}; if those are one model, name it with fuse's --base")
    return bool(bases)


def _check_same_inputs(own: MergeData, main: MergeData) -> None:
    """Refuse a model's `own` data if one model cannot read both it and the `main` data."""
    theirs, ours, name = own.description, main.description, own.name
    if (bool(theirs.classes), own.unit) != (bool(ours.classes), main.unit):
        raise InputError(f"--data {name} and --config must both be for classes, for numbers or for next tokens")
    if len({one.tokens and (one.tokens.alphabet, one.tokens.words) for one in (theirs, ours)}) > 1:
        raise InputError(f"--data {name} has other tokens than --config; set one data.alphabet or data.tokenizer")
    # A library's text model takes any length.
    if theirs.input_shape != ours.input_shape and not (ours.tokens and main.config.model.name in HUBS):
        raise InputError(
            f"--data {name} has inputs of shape {theirs.input_shape} and --config of {ours.input_shape}, "
            "so one model cannot take both"
        )
    if theirs.images and ours.images and (odd := theirs.images.settings.keys() - ours.images.settings.keys()):
        raise InputError(f"--data {name} sets data.{min(odd)} and --config does not, so one model cannot take both")
    if len({one.table and one.table.target for one in (theirs, ours)}) > 1:
        raise InputError(f"--data {name} scales its labels in another way than --config; set data.normalize = false")
