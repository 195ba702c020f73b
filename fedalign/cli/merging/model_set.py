"""The model, checkpoints and data that a command works on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from fedalign.config import Config, load_config
from fedalign.config.data import PartitionSettings
from fedalign.data import Federation
from fedalign.data.batching import Passes
from fedalign.data.description import Description
from fedalign.errors import InputError
from fedalign.fusion import Score, has_batchnorm, load_checkpoint, score
from fedalign.fusion.calibration import CalibrationExamples, calibration_examples, check_barrier_splits
from fedalign.fusion.scoring import Batches
from fedalign.fusion.states import State
from fedalign.models.build import build_model
from fedalign.models.checkpoints.descriptions import description_with, run_folder_of
from fedalign.models.for_config import data_for, model_for
from fedalign.models.origin import noted
from fedalign.report.text import flat_settings, percent, printable, show
from fedalign.runs.migrations.descriptions import as_trained
from fedalign.runs.record import CONFIG_FILE
from fedalign.seeding import numpy_rng, seeded_globals
from fedalign.training.hardware import prepare_process, resolve_device, scoring_batch_size

BATCH_SIZE = 250
# Settings that change what weights mean without changing their shapes.
_MEANING = (
    *("model.name", "model.activation", "model.norm", "model.heads", "model.pretrained", "stream.name"),
    *("data.name", "data.normalize", "data.mean", "data.std", "data.resize", "data.classes", "data.tokenizer"),
    *("data.interpolation", "data.bgr"),
)


@dataclass(frozen=True)
class Member:
    """A model as it was given, with its score on the whole test set."""

    name: str
    state: State
    score: Score
    scored: str = "examples"
    """What the score counts."""


class ModelSet:
    """The models at `paths`, with the architecture and data of `config`. With a task stream,
    the data are those of the config's last task. Without `load`, it is their data alone."""

    def __init__(self, config: Config, paths: Sequence[Path], *, load: bool = True) -> None:
        config = _as_members_began(config, paths)
        self.config, self.device = config, resolve_device(config.engine.device)
        prepare_process(self.device, deterministic=config.engine.deterministic)
        self._data = data_for(config, next(filter(None, map(description_with, paths)), None))
        self.at_most, self.fingerprint = self._data.at_most, self._data.fingerprint
        self._pool = Federation(self._data, PartitionSettings(name="shared", clients=1), config.stream, config.seed)
        self._pool.check_rounds(config.rounds)
        self._task = self._pool.task_of(config.rounds)
        check_barrier_splits(config, self.size)
        self.description = Description.of(self._pool, config.rounds)
        self.scored = "tokens" if self._data.predicts_tokens else "examples"
        given = paths if load else []
        # On the device, so that mixing two models is not a copy of every tensor from the host.
        loaded = (load_checkpoint(path, self.model) for path in given)
        states = [{name: tensor.to(self.device) for name, tensor in state.items()} for state in loaded]
        self.members = [self.member(str(path), state) for path, state in zip(given, states, strict=True)]
        self.warnings = [text for path, one in zip(given, self.members, strict=True) for text in self.doubts(path, one)]

    @cached_property
    def model(self) -> nn.Module:
        return self.fresh_model("workbench")

    @property
    def has_batchnorm(self) -> bool:
        return has_batchnorm(self.model)

    def fresh_model(self, purpose: str, classes: Sequence[str] | None = None) -> nn.Module:
        """The model without LoRA adapters. Those of a checkpoint are folded in, so that their products are mixed.

        With `classes`, it has a logit for each of those, in place of the data's.
        """
        return self._built((purpose, "initialisation"), classes)

    def first_model(self) -> nn.Module:
        """`fresh_model` with the weights that a run of the config draws."""
        return self._built(("init",), None)

    def _built(self, address: Sequence[str], classes: Sequence[str] | None) -> nn.Module:
        settings, data = self.config.model, self._data
        plain = self.config.model_copy(update={"model": settings.model_copy(update={"lora_rank": None})})
        with seeded_globals(self.config.seed, *address):
            if classes is None:
                model = model_for(plain, self._pool)
            else:
                model = build_model(plain.model, data.input_shape, len(classes), data.tokens, classes=classes)
        # However it is built, a checkpoint is read for what it means.
        noted(model).lora_scale = settings.lora_scale
        return model.to(self.device)

    def member(self, name: str, state: State) -> Member:
        self.model.load_state_dict(state)
        return Member(printable(name), state, score(self.model, self.batches("test")), self.scored)

    def size(self, split: str) -> int:
        return self._pool.size(split, self._task)

    def batches(self, split: str, limit: int | None = None) -> Batches:
        """A split or its fixed sample, for any number of passes."""
        size = self.at_most(scoring_batch_size(self.config, self._data, self.device, on_cpu=BATCH_SIZE))
        return Passes(lambda: self._pool.batches(split, self._task, size, limit=limit, device=self.device))

    def calibration(self, most: int | None = None) -> Batches:
        """Training examples for matching, REPAIR and BatchNorm."""
        examples = self.config.barrier.calibration_examples
        return list(self.batches("train", min(examples, most or examples)))

    def unscored_examples(self) -> CalibrationExamples:
        """The examples to calibrate logits on."""

        def batches(split: str, start: int, stop: int) -> Batches:
            return list(self._pool.batches(split, self._task, BATCH_SIZE, start=start, stop=stop, device=self.device))

        return calibration_examples(self.config, self.size, batches)

    def training_epochs(self) -> Batches:
        """Each pass is a new shuffled, augmented epoch of all the training data."""
        size, rng = self.config.client.batch_size, numpy_rng(self.config.seed, "star", "batches")
        steps = math.ceil(self.size("train") / size)
        return Passes(
            lambda: self._pool.client_batches(0, self._task, batch_size=size, steps=steps, rng=rng, device=self.device)
        )

    def doubts(self, path: Path, member: Member) -> list[str]:
        """Warnings that the `member` at `path` may not be read as it was trained."""
        return [*self._near_chance(member), *self._other_settings(path, member)]

    def _near_chance(self, member: Member) -> Iterator[str]:
        chance = 1 / self._pool.num_classes
        margin = max(min(chance, 0.05), 2 * math.sqrt(chance * (1 - chance) / self.size("test")))
        if member.score.accuracy <= chance + margin:
            yield (
                f"{member.name} scores {percent(member.score.accuracy)}, near chance ({percent(chance)}). "
                "If it was trained, check that data.normalize, data.mean, data.std and the order of the classes "
                "are those of its training"
            )

    def _other_settings(self, path: Path, member: Member) -> Iterator[str]:
        try:
            ours, theirs = flat_settings(self.config), flat_settings(load_config(path.expanduser() / CONFIG_FILE))
        except InputError:
            return  # not a run folder
        for key in _MEANING:
            # An unset norm is the model's usual one, which the other config may have spelt out.
            if theirs[key] != ours[key] and not (key == "model.norm" and None in (theirs[key], ours[key])):
                yield f"{member.name} was run with {key} = {show(theirs[key])}, but is read with {show(ours[key])}"


def _as_members_began(config: Config, paths: Sequence[Path]) -> Config:
    """`config`, so that the runs at `paths` are scored on inputs like those that they trained on."""
    runs = [run for path in paths if (run := run_folder_of(path.expanduser().absolute()))]
    return as_trained(config, runs[0]) if runs else config
