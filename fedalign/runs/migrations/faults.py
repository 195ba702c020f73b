"""Tell whether an earlier release trained a run wrongly. Such a run still opens, but is neither extended nor reused."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedalign.config import Config
from fedalign.config.data import TABLES
from fedalign.config.model import HUBS
from fedalign.data.text.tokenising import Tokeniser
from fedalign.errors import InputError
from fedalign.methods import Centre, FedNova
from fedalign.methods.assembly import configured_methods
from fedalign.models.head import kept_names
from fedalign.models.origin import origin_of
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment, trainable
from fedalign.runs.migrations.descriptions import PLAIN_RESIZING, known_of_old_run
from fedalign.runs.migrations.settings import began_before_4f246c3, saved_settings
from fedalign.runs.record import CHECKPOINT_FILE, METRICS_FILE, SUMMARY_FILE, is_complete, read_json, read_metrics

_SKIPPED = {"skipped": "no activation counts"}


def training_faults(folder: Path, config: Config, experiment: Experiment | None = None) -> list[str]:
    """What was wrong with the training of the run in `folder`, as clauses.

    `config` is the run's, in today's keys. `experiment` is that of `config`, if it has been built already.
    """
    if saved_settings(folder) is None or not (folder / SUMMARY_FILE).is_file():
        return []
    experiment = experiment or Experiment(config)
    model = experiment.seeded_model()
    faults = [*_data_faults(folder, experiment), *_method_faults(experiment, model), *_round_faults(folder, config)]
    if began_before_4f246c3(folder):
        faults += [*_text_faults(experiment, model), *_weight_faults(folder, experiment, model)]
    return faults


def check_extendable(folder: Path, experiment: Experiment) -> None:
    """Refuse to add rounds to a run whose earlier rounds were trained wrongly."""
    summary = read_json(folder / SUMMARY_FILE) if (folder / SUMMARY_FILE).is_file() else {}
    is_finished = is_complete(folder, summary, experiment.config.rounds)
    if is_finished and summary.get("data_fingerprint") == experiment.fingerprint:
        return
    if faults := training_faults(folder, experiment.config, experiment):
        raise InputError(
            f"cannot carry {folder} on, since an earlier release trained it wrongly: {'; '.join(faults)}. "
            f"`fedalign run {folder} --out NEW` trains it again"
        )


def _data_faults(folder: Path, experiment: Experiment) -> Iterator[str]:
    has_changed = read_json(folder / SUMMARY_FILE).get("data_fingerprint") != experiment.fingerprint
    ours = experiment.description.images
    kept = known_of_old_run(folder) if ours else None
    used, right = (PLAIN_RESIZING | (one.settings if one else {}) for one in (kept.images if kept else None, ours))
    if ours and not has_changed and ours.shape[1] == ours.shape[2]:
        # A square image is not squashed.
        used["keep_aspect"] = right["keep_aspect"]
    if kept and (wrong := [f"data.{key} = {right[key]}" for key in PLAIN_RESIZING if used[key] != right[key]]):
        yield f"its images were not prepared as the model's library does, with {', '.join(wrong)}"
    elif has_changed and experiment.description.table and experiment.config.data.name not in TABLES:
        yield "its rows of numbers were misread as images, with one scale for all columns"
    elif has_changed:
        yield "unless its files have changed since, its data was misread or divided wrongly, as CHANGELOG.md lists"
    elif not all(np.allclose(used[key], right[key], rtol=1e-6, atol=0) for key in used.keys() & {"mean", "std"}):
        yield "its images were normalised wrongly, as when those held out for testing were counted"


def _method_faults(experiment: Experiment, model: nn.Module) -> Iterator[str]:
    config = experiment.config
    if config.methods.keys().isdisjoint({"centre", "fednova"}):
        return
    example = model, experiment.example_inputs()
    for method in configured_methods(config, example, make_model=experiment.make_model).values():
        if isinstance(method, FedNova) and (method.nesterov or method.mu):
            yield "fednova did not allow for its proximal term or for Nesterov's momentum"
        if (
            isinstance(method, Centre)
            and method.weights is None
            and not config.model.init
            and (set(method.names) & set(method.loaded))
        ):
            yield "centre rewrote its pretrained weights"


def _round_faults(folder: Path, config: Config) -> Iterator[str]:
    """The faults that the run's metrics show."""
    lines = read_metrics(folder / METRICS_FILE)
    if config.strategy.aggregator == "trimmed-mean":
        trim, cohorts = config.strategy.trim, {line["clients"] for line in lines}
        if any(int(trim * count) < min(int(trim * count + 0.5), (count - 1) // 2) for count in cohorts):
            yield "the trimmed mean cut one reply too few from each end"
    if diverged := [line["round"] for line in lines if _most_diverged(line)]:
        yield f"it went on after most of its clients diverged in round {diverged[0]}"
    if skipped := [line["round"] for line in lines if _SKIPPED in line.get("reset", {}).get("details", {}).values()]:
        yield f"it skipped a reset in round {skipped[0]}"


def _most_diverged(line: dict[str, Any]) -> bool:
    reasons = [reply["reason"] for reply in line.get("rejected", [])]
    return reasons.count("its update is not finite") > line["clients"]


def _text_faults(experiment: Experiment, model: nn.Module) -> Iterator[str]:
    """The faults of the first two releases with text."""
    tokens = experiment.data.tokens
    if tokens and tokens.tokenizer and experiment.config.data.is_text:
        tokeniser = Tokeniser(tokens.tokenizer)
        if tokeniser.opening or tokeniser.closing:
            yield "its text lacked the tokeniser's special tokens"
    if tokens and tokens.segments:
        yield "its token types were left out"
    if origin_of(model).pads_left:
        yield "its texts were padded on the wrong side"


def _weight_faults(folder: Path, experiment: Experiment, model: nn.Module) -> Iterator[str]:
    """The faults of the first two releases in which weights they loaded, trained and kept local."""
    config, origin, parts = experiment.config, origin_of(model), {}
    # A finished run needs no checkpoint.
    with suppress(InputError):
        parts = read_checkpoint(folder / CHECKPOINT_FILE).parts
    initial = parts.get("initial", {})
    if config.model.lora_rank:
        if initial and (frozen := trainable(model).keys() - initial.keys()):
            yield f"under LoRA it froze weights that should train, such as {min(frozen)}"
        if extra := initial.keys() - model.state_dict().keys():
            yield f"it had adapters on a layer that should have none: {min(extra)}"
        if origin.never_called:
            yield f"its adapters on layers such as {origin.never_called[0]} never trained"
        if "centre" in config.methods:
            yield "centre cost each of its adapters a rank"
    were_edited = "centre" in config.methods or config.strategy.prune
    if (config.model.name in HUBS or config.model.init) and not were_edited:
        right = experiment.initial_state(model)
        loaded = [name for name in initial.keys() & right.keys() if name not in origin.fresh and ".lora_" not in name]
        if moved := [name for name in loaded if not torch.equal(initial[name], right[name])]:
            yield f"it began with other values of {min(moved)} than it should have loaded"
    if config.strategy.kept_local:
        local = kept_names(config.strategy.kept_local, model, experiment.example_inputs())
        if odd := parts.get("kept/start", {}).keys() ^ (initial.keys() & local):
            yield f"it kept other weights local than it should, as {min(odd)} shows"
