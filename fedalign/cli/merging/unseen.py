"""Find examples on which to choose a merge's settings: no parent has trained on them, and no table reports them."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedalign.cli.merging.compatibility import SavedModel
from fedalign.cli.merging.datasets import MergeData, load_data_for, with_preprocessing
from fedalign.cli.merging.model_set import ModelSet
from fedalign.config import Config, load_config
from fedalign.data import Data
from fedalign.data.batching import IGNORED, Examples
from fedalign.errors import InputError
from fedalign.fusion.scoring import Batches
from fedalign.runs.identity import Fingerprints, recorded_facts

_FEWEST_LEFT_OVER = 20
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class UnseenExamples:
    """The `batches` to choose on for each of the models' data sets, and a `phrase` that says what they are."""

    batches: list[Batches]
    phrase: str


def unseen_examples(models: ModelSet, choice: str) -> UnseenExamples:
    """The examples on which to make `choice`, such as "scale". InputError is raised if there are none.

    They are the validation examples that no parent trained on. If that leaves fewer than half of them, and every
    parent's run is at hand, they are up to `barrier.examples` of the source's training examples that no run used.
    """
    remedy = "train the models with data.validation set"
    if choice != "soup":
        remedy += f", or give a single --{choice}"
    if any(data.config.scores_training_set for data in models.own_datasets):
        raise InputError(
            f"the {choice} cannot be chosen: a stream that is scored on its training set has no validation examples"
        )
    with warnings.catch_warnings():
        # Whatever there is to say of these data sets was said when they were trained on.
        warnings.simplefilter("ignore")
        try:
            trained = list(_training_sets(models))
        except InputError as error:
            raise InputError(f"the {choice} cannot be chosen on validation examples: {error}") from None
        found = [_unseen_in(data, models, trained) for data in models.own_datasets]
    for data, examples in zip(models.own_datasets, found, strict=True):
        if examples is None:
            raise InputError(
                f"the {choice} must be chosen on examples that no model trained on, and too few of {data.name} are "
                f"known to be left; {remedy}"
            )
    chosen = [(data, examples) for data, examples in zip(models.own_datasets, found, strict=True) if examples]
    phrase = " and ".join(f"{len(examples):,}" for _, examples in chosen) + " validation examples"
    if unrecorded := [saved.name for saved in models.saved if not saved.run]:
        phrase += f", which the config says that {', '.join(unrecorded)} did not train on"
    else:
        phrase += " that no model trained on"
    return UnseenExamples([data.batches_of(examples) for data, examples in chosen], phrase)


def _unseen_in(data: MergeData, models: ModelSet, trained: Sequence[Examples]) -> Examples | None:
    used = [*trained, *(other.data.examples("test") for other in models.datasets if other is not data)]
    pad = data.data.tokens.pad if data.data.tokens else None

    def unused(examples: Examples) -> Examples:
        for others in used:
            examples = examples[~_are_among(examples, others, pad)]
        return examples

    validation = unused(data.examples("validation"))
    if 2 * len(validation) >= data.size("validation") > 0:
        return validation
    if data.config.stream.name != "none" or not all(saved.run for saved in models.saved):
        return None
    everything = data.config.data.model_copy(update={"train_size": None, "validation": 0.0})
    source = load_data_for(data.config.model_copy(update={"data": everything}), data.description)
    left_over = unused(source.examples("train"))
    return left_over[: models.config.barrier.examples] if len(left_over) >= _FEWEST_LEFT_OVER else None


def _training_sets(models: ModelSet) -> Iterator[Examples]:
    """The examples that each parent trained on, and each run that a parent was started from."""
    loaded: dict[str, Data] = {data.data.fingerprint: data.data for data in models.datasets}
    earlier = [models.saved_base] if models.saved_base else []
    for saved, member in zip(models.saved, models.members, strict=True):
        if saved.run and saved.config:
            yield _data_of_run(saved.run, saved.config, member.data, loaded).examples("train")
            earlier += _ancestors(saved)
        elif saved.config and _selection(saved.config) != _selection(member.data.config):
            raise InputError(f"{saved.name} was made with other data settings; name the run folders that it came from")
        else:
            # A file with no record is read as its config says, in this as in its preprocessing.
            yield member.data.data.examples("train")
    for saved in earlier:
        # Pretraining data that is out of reach, or of another kind, is not the data at hand.
        with suppress(InputError):
            if saved.run and saved.config:
                yield _data_of_run(saved.run, saved.config, models.data, loaded).examples("train")


def _selection(config: Config) -> dict[str, object]:
    """The settings that choose the training examples of `config`."""
    return config.data.model_dump(include={"name", "classes", "train_size", "validation", "test_share"})


def _ancestors(saved: SavedModel) -> list[SavedModel]:
    """The model that the run of `saved` started from, then that model's own start, and so on."""
    found: dict[str, SavedModel] = {}
    with suppress(InputError):
        while saved.config and (init := saved.config.model.init) and init not in found:
            saved = found[init] = SavedModel.at(init)
    return list(found.values())


def _data_of_run(run: Path, config: Config, like: MergeData, loaded: dict[str, Data]) -> Data:
    """The data of the `run` with this `config`, prepared as `like` is. `loaded` holds data sets by fingerprint."""
    recorded = str(recorded_facts(run).get("data_fingerprint"))
    if recorded in loaded:
        return loaded[recorded]
    tokens = like.data.tokens
    if tokens and tokens.in_windows and config.data.context != like.config.data.context:
        raise InputError(f"{run} cut its text by another data.context, so its windows overlap these")
    for root in dict.fromkeys([config.data.root, like.data.root]):
        with suppress(InputError):
            if Fingerprints().data(moved := load_config(config, {"data.root": root})) == recorded:
                loaded[recorded] = load_data_for(with_preprocessing(moved, like.description), like.description)
                return loaded[recorded]
    raise InputError(f"the data that {run} trained on is gone or has changed, so what it has seen is not known")


def _are_among(examples: Examples, others: Examples, pad: int | None) -> NDArray[np.bool_]:
    """For each of `examples`, whether it is one of `others`. `pad` is the id that fills out texts."""
    ours, theirs = examples.images.on(_CPU), others.images.on(_CPU)
    if ours is theirs or (ours.dtype == theirs.dtype and torch.equal(ours, theirs)):
        # Within one source, equal rows are still different examples, as in a table of a few categories.
        return np.isin(examples.rows, others.rows)

    def digest(row: torch.Tensor) -> bytes:
        content = row if pad is None else row[0][row[0] != pad].long()
        if pad is None and row.dtype.is_signed and not row.is_floating_point():
            # Prompts and answers are filled out to a width that differs from table to table.
            content = row[row != IGNORED].long()
        return hashlib.sha256(content.numpy().tobytes()).digest()

    known = {digest(theirs[row]) for row in others.rows}
    return np.array([digest(ours[row]) in known for row in examples.rows], bool)
