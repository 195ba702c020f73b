"""The models that `fedalign fuse` merges, their base and their data. Each model is read once, and kept on the disk."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import count
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from fedalign.cli.merging.model_set import Member, ModelSet
from fedalign.config import Config, load_config
from fedalign.config.model import HUBS
from fedalign.errors import InputError, RunError
from fedalign.fusion import Score, StoredState, has_batchnorm, load_checkpoint, reestimate_batchnorm
from fedalign.fusion.scoring import Batch, Batches, evaluating, logits_of, score_logits
from fedalign.fusion.states import State
from fedalign.models.checkpoints.descriptions import run_folder_of
from fedalign.models.checkpoints.files import checkpoint_file, read_weights
from fedalign.models.checkpoints.loading import BASE_FOLDER
from fedalign.models.lora.folding import ADAPTER_CONFIG
from fedalign.models.origin import origin_of
from fedalign.report.text import printable
from fedalign.seeding import torch_rng
from fedalign.training import objective_of

# The settings that decide a model's examples.
_DATA_KEYS = ("data", "stream", "rounds", "seed")


@dataclass(frozen=True)
class Task:
    """Data to score on. Where it has only some of the merged model's classes, `logits` lists theirs."""

    name: str
    data: ModelSet
    logits: list[int] | None

    def score(self, model: nn.Module, split: str = "test", limit: int | None = None) -> Score:
        with evaluating(model):
            return self.score_logits(model, logits_of(model, self.data.batches(split, limit)))

    def score_logits(self, model: nn.Module, batches: Batches) -> Score:
        own = ((logits if self.logits is None else logits[:, self.logits], labels) for logits, labels in batches)
        return score_logits(objective_of(model), own)


@dataclass(frozen=True)
class Parent:
    """A model to merge, in the merged model's shapes."""

    member: Member
    """With BatchNorm re-estimated on its `task`, and scored on that."""
    state: State
    """As it was given."""
    task: Task
    logits: list[int] | None
    """Where its head has only some of the merged model's classes, their places. The other rows are zero."""

    run: Config | None
    """The config that it was trained under, if it comes from a run."""

    def knows(self, task: Task) -> bool:
        return self.logits is None or (task.logits is not None and set(task.logits) <= set(self.logits))


class Parents:
    """Reads the models at `paths` into `folder`.

    Args:
        config: Names the architecture, and the data of a model that has none of its own.
        paths: The models.
        own_data: For each model, a name and a config of its data; or none at all.
        folder: An empty one, to keep states in.
        base: The model that they were trained from, if it is named.
        needs_base: With none named, take the weights that a run of `config` starts from.
    """

    def __init__(
        self,
        config: Config,
        paths: Sequence[Path],
        own_data: Sequence[tuple[str, Config]],
        folder: Path,
        *,
        base: Path | None,
        needs_base: bool,
    ) -> None:
        self.bench = bench = ModelSet(config, paths, load=False)
        self._files = (folder / f"{number}.safetensors" for number in count())
        self.warnings: list[str] = []
        own = self._gather_tasks(paths, own_data)
        is_wider = self.classes != bench.description.classes
        self.model = bench.fresh_model("workbench", self.classes) if is_wider else bench.model
        self.has_batchnorm = has_batchnorm(self.model)
        self.description = bench.description.model_copy(
            update={"classes": self.classes, "outputs": len(self.classes)} if is_wider else {}
        )
        self.averaged: set[str] = set()
        """The tensors for which the base has no values."""
        self.base_name = printable(str(base or config.model.init or config.model.pretrained or "")) or None
        adapters = _adapters_bases(paths)
        if len(named := {name: path for path, name in adapters.items() if name}) > 1 and not base:
            found = " and ".join(f"{path} is an adapter for {name}" for name, path in list(named.items())[:2])
            raise InputError(f"{found}; if those are one model, name it with --base")
        start = self._read_base(base) if base or needs_base or adapters else None
        self.base = start if base or needs_base else None
        self.models = [self._read(path, task, start) for path, task in zip(paths, own, strict=True)]
        if any(parent.logits is not None for parent in self.models):
            self.averaged |= set(self._head)
            self._check_classes()

    def store(self, state: State) -> State:
        """`state`, on the disk. The result can be read as a dict can."""
        file, layout = next(self._files), torch.contiguous_format
        try:
            save_file({name: one.to("cpu", copy=True, memory_format=layout) for name, one in state.items()}, file)
        except SafetensorError as error:
            raise RunError(f"fuse keeps a copy of each model on the disk of --out, and cannot: {error}") from None
        return cast(State, StoredState(file, self.bench.device))

    def doubts_of_choice(self, choice: str, split: str) -> Iterator[str]:
        """Warnings that `choice`, about to be made on `split`, rests on examples that are trained or reported on."""
        if any(task.data.config.scores_training_set for task in self.own_tasks):
            yield (
                f"this stream is scored on its training set, so the {choice} is chosen on the examples that are "
                "reported, which flatters the result"
            )
        elif split == "train":
            yield f"the {choice} is chosen on training data; to hold some out, train with data.validation set"
        else:
            yield from self._validation_doubts()

    def _validation_doubts(self) -> Iterator[str]:
        for parent in self.models:
            ours = parent.task.data.config.data
            if parent.run and (theirs := parent.run.data).name == ours.name and theirs.validation != ours.validation:
                yield (
                    f"{parent.member.name} was run with data.validation = {theirs.validation:g}, not "
                    f"{ours.validation:g}, so it may have trained on these validation examples"
                )

    @cached_property
    def calibration(self) -> Batches:
        """Training examples of every model's data, for matching, REPAIR and BatchNorm."""
        tasks = self.own_tasks
        most = math.ceil(self.bench.config.barrier.calibration_examples / len(tasks))
        batches = [
            (inputs, labels if task.logits is None else labels.new_tensor(task.logits)[labels])
            for task in tasks
            for inputs, labels in task.data.calibration(most)
        ]
        if len(tasks) == 1 or len({inputs.shape[1:] for inputs, _ in batches}) > 1:
            return batches
        # BatchNorm must see the data sets mixed, or it would miss the spread between them.
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        order = torch.randperm(len(inputs), generator=torch_rng(0, "calibration")).split(len(batches[0][0]))
        return [(inputs[some], labels[some]) for some in order]

    def with_whole_heads(self, states: Sequence[State], shares: Sequence[float]) -> list[State]:
        """The parents' `states`, in any order of units, each with the classes that it lacks from the others."""
        if all(parent.logits is None for parent in self.models):
            return list(states)
        known = torch.zeros(len(states), len(self.classes), dtype=torch.bool, device=self.bench.device)
        for row, parent in zip(known, self.models, strict=True):
            row[slice(None) if parent.logits is None else parent.logits] = True
        # A model of weight zero still gives the classes that it alone has.
        votes = known * torch.tensor(shares, device=known.device).clamp(min=1e-12)[:, None]
        votes, filled = votes / votes.sum(dim=0), list(states)
        for name in self._head:
            heads = torch.stack([state[name] for state in states])
            shape = *known.shape, *[1] * (heads.ndim - 2)
            heads = heads.where(known.view(shape), (heads * votes.view(shape)).sum(dim=0).to(heads))
            filled = [state | {name: head} for state, head in zip(filled, heads, strict=True)]
        return filled

    def ensemble(self, task: Task) -> Score:
        """The test score of the parents' mean softmax, or in regression of their mean prediction."""

        def outputs(batch: Batch) -> Iterator[Tensor]:
            for parent in self.models:
                self.model.load_state_dict(parent.member.state)
                logits = next(logits_of(self.model, [batch]))[0]
                if parent.logits is not None:
                    lacking = [place for place in range(len(self.classes)) if place not in parent.logits]
                    logits[:, lacking] = -math.inf
                yield logits

        def mean(batch: Batch) -> Batch:
            if not objective_of(self.model).has_accuracy:
                return torch.stack(list(outputs(batch))).mean(dim=0), batch[1]
            return reduce(torch.logaddexp, (logits.log_softmax(dim=-1) for logits in outputs(batch))), batch[1]

        with evaluating(self.model):
            return task.score_logits(self.model, map(mean, task.data.batches("test")))

    def _gather_tasks(self, paths: Sequence[Path], own_data: Sequence[tuple[str, Config]]) -> list[Task]:
        """Returns each model's task.

        Sets `tasks` and `classes`, which are the config's and then any others, and `own_tasks`, the models' alone.
        """
        bench = self.bench
        sets, keys = {_data_key(bench): (bench.config.data.name, bench)}, []
        for path, (name, own) in zip(paths, own_data, strict=False):
            config = bench.config.model_copy(update={key: getattr(own, key) for key in _DATA_KEYS})
            key = _data_key(data := ModelSet(config, [path], load=False))
            _check_same_inputs(name, data, bench)
            sets[key] = printable(name), sets.get(key, ("", data))[1]
            keys.append(key)
        self.classes = list(dict.fromkeys(name for _, data in sets.values() for name in data.description.classes))
        if len(sets) == 1:
            self.classes = bench.description.classes
        tasks = {}
        for key, (name, data) in sets.items():
            own_classes = data.description.classes
            tasks[key] = Task(
                name, data, None if own_classes == self.classes else [*map(self.classes.index, own_classes)]
            )
        self.tasks = list(tasks.values())
        self.own_tasks = [tasks[key] for key in dict.fromkeys(keys)] or self.tasks
        return [tasks[key] for key in keys] or self.tasks * len(paths)

    @cached_property
    def _head(self) -> list[str]:
        """The tensors with a row for each class."""
        ours, wider = self.model.state_dict(), self._with_outputs(len(self.classes) + 1).state_dict()
        head = [name for name, tensor in ours.items() if tensor.shape != wider[name].shape]
        if odd := [name for name in head if ours[name].shape[1:] != wider[name].shape[1:]]:
            raise InputError(f"models of different classes cannot be merged: {odd[0]!r} has no row for each class")
        return head

    def _with_outputs(self, outputs: int) -> nn.Module:
        return self.bench.fresh_model("workbench", [str(place) for place in range(outputs)])

    def _read_base(self, named: Path | None) -> State:
        config = self.bench.config
        if path := named or config.model.init:
            try:
                return self.store(load_checkpoint(path, self.model))
            except InputError:
                if not (outputs := self._other_outputs(Path(path).expanduser())):
                    raise
            self.averaged |= set(self._head)
            zeros = {name: torch.zeros_like(self.model.state_dict()[name]) for name in self._head}
            return self.store(load_checkpoint(path, self._with_outputs(outputs)) | zeros)
        self.base_name = self.base_name or f"the first weights of seed {config.seed}"
        start = self.bench.first_model()
        self.averaged |= set(origin_of(start).fresh if config.model.name in HUBS else ())
        if self.classes == self.bench.description.classes:
            return self.store(start.state_dict())
        return self.store(start.state_dict() | {name: 0 * self.model.state_dict()[name] for name in self._head})

    def _other_outputs(self, path: Path) -> int | None:
        """The number of classes of the checkpoint at `path`, if it has a head for another number than ours."""
        with suppress(InputError):
            if self.classes and not isinstance(saved := read_weights(checkpoint_file(path)), list):
                rows = [len(one) for name, one in saved.items() if f".{name}".endswith(f".{self._head[0]}")]
                return rows[0] if rows and rows[0] != len(self.classes) else None
        return None

    def _read(self, path: Path, task: Task, start: State | None) -> Parent:
        state, logits = self._in_our_shapes(path, task, start)
        self.model.load_state_dict(state)
        state = scored = self.store(state)
        if self.has_batchnorm:
            reestimate_batchnorm(self.model, task.data.calibration())
            scored = self.store(self.model.state_dict())
        member = Member(printable(str(path)), scored, task.score(self.model), task.data.scored)
        self.warnings += task.data.doubts(path, member)
        run = run_folder_of(path.expanduser().absolute())
        return Parent(member, state, task, logits, load_config(run) if run else None)

    def _in_our_shapes(self, path: Path, task: Task, start: State | None) -> tuple[State, list[int] | None]:
        # An adapter goes on the weights that the model has.
        if start:
            self.model.load_state_dict(start)
        try:
            return load_checkpoint(path, self.model), None
        except InputError:
            if task.logits is None or len(task.logits) == len(self.classes):
                raise
        own = task.data.fresh_model("workbench")
        own.load_state_dict({name: one for name, one in (start or {}).items() if name not in self._head}, strict=False)
        state = load_checkpoint(path, own)
        for name in self._head:
            rows, state[name] = state[name], state[name].new_zeros(len(self.classes), *state[name].shape[1:])
            state[name][task.logits] = rows
        return state, task.logits

    def _check_classes(self) -> None:
        for place, name in enumerate(self.classes):
            if not any(parent.logits is None or place in parent.logits for parent in self.models):
                raise InputError(f"none of the models has the class {name!r} of --config; set data.classes")


def _adapters_bases(paths: Sequence[Path]) -> dict[Path, str]:
    """Those of `paths` that are peft's adapters, each with the name of the base that it records, if it does."""
    bases = {}
    for path in paths:
        with suppress(OSError, ValueError, AttributeError):
            if (file := checkpoint_file(path.expanduser())).name.startswith("adapter_"):
                named = json.loads(file.with_name(ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
                # A base that was exported with the adapter is read, and can be judged by its weights.
                bases[path] = "" if file.with_name(BASE_FOLDER).is_dir() else Path(str(named or "")).name
    return bases


def _data_key(data: ModelSet) -> str:
    """Equal for the same examples, wherever their files are."""
    config = data.config
    key = data.fingerprint + config.data.model_dump_json(exclude={"root", "augment", "pad_mode"})
    return key if config.stream.name == "none" else f"{key} {config.stream} {config.rounds} {config.seed}"


def _check_same_inputs(name: str, data: ModelSet, bench: ModelSet) -> None:
    theirs, ours = data.description, bench.description
    if (bool(theirs.classes), data.scored) != (bool(ours.classes), bench.scored):
        raise InputError(f"--data {name} and --config must both be for classes, for numbers or for next tokens")
    if len({one.tokens and (one.tokens.alphabet, one.tokens.words) for one in (theirs, ours)}) > 1:
        raise InputError(f"--data {name} has other tokens than --config; set one data.alphabet or data.tokenizer")
    # A library's text model takes any length.
    if theirs.input_shape != ours.input_shape and not (ours.tokens and bench.config.model.name in HUBS):
        raise InputError(
            f"--data {name} has inputs of shape {theirs.input_shape} and --config of {ours.input_shape}, "
            "so one model cannot take both"
        )
