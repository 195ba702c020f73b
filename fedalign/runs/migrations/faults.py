"""Tell whether an earlier release trained a run wrongly. Such a run still opens, but is neither extended nor reused."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from fedalign.config import Config
from fedalign.config.model import HUBS
from fedalign.data.text.tokenising import Tokeniser
from fedalign.errors import InputError
from fedalign.models.for_config import data_for
from fedalign.models.local_layers import kept_names
from fedalign.models.origin import origin_of
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment, trainable
from fedalign.runs.migrations.descriptions import as_trained
from fedalign.runs.migrations.settings import began_before_4f246c3, saved_settings
from fedalign.runs.record import CHECKPOINT_FILE, SUMMARY_FILE, read_json

Parts = dict[str, dict[str, Tensor]]


def training_faults(folder: Path, config: Config) -> list[str]:
    """What was wrong with the training of the run in `folder`, as clauses. `config` is the run's, in today's keys."""
    if saved_settings(folder) is None or not (folder / SUMMARY_FILE).is_file():
        return []
    return list(_faults_before_4f246c3(folder, config)) if began_before_4f246c3(folder) else []


def check_extendable(folder: Path, config: Config) -> None:
    """Refuse to add rounds to a run whose earlier rounds were trained wrongly."""
    summary = read_json(folder / SUMMARY_FILE) if (folder / SUMMARY_FILE).is_file() else {}
    is_complete = (summary.get("status"), summary.get("rounds")) == ("completed", config.rounds)
    if not is_complete and (faults := training_faults(folder, config)):
        raise InputError(
            f"cannot carry {folder} on, since an earlier release trained it wrongly: {'; '.join(faults)}. "
            f"`fedalign run {folder} --out NEW` trains it again"
        )


def _faults_before_4f246c3(folder: Path, config: Config) -> Iterator[str]:
    try:
        experiment = Experiment(config)
        model = experiment.seeded_model()
        local = kept_names(config.strategy.kept_local, model, experiment.example_inputs())
    except InputError as error:
        yield f"its config is now refused ({error})"
        return
    yield from _data_faults(folder, experiment)
    parts: Parts = {}
    # A finished run needs no checkpoint.
    with suppress(InputError):
        parts = read_checkpoint(folder / CHECKPOINT_FILE).parts
    yield from _weight_faults(experiment, model, parts)
    if odd := parts.get("kept/start", {}).keys() ^ (parts.get("initial", {}).keys() & local):
        yield f"it kept other weights local than it should, as {min(odd)} shows"


def _data_faults(folder: Path, experiment: Experiment) -> Iterator[str]:
    config, data = experiment.config, experiment.data
    if read_json(folder / SUMMARY_FILE).get("data_fingerprint") != experiment.fingerprint:
        yield (
            "unless its data has changed since, the examples were divided wrongly between the splits or the clients, "
            "as when a training file was also tested on"
        )
    if data.tokens and data.tokens.tokenizer and config.data.is_text:
        tokeniser = Tokeniser(data.tokens.tokenizer)
        if tokeniser.opening or tokeniser.closing:
            yield "its text lacked the tokeniser's special tokens"
    if data.tokens and data.tokens.segments:
        yield "its token types were left out"
    if config.model.name in HUBS and (right := data.batcher.recipe):
        usual = {"interpolation": "bilinear", "bgr": False}
        used = usual | data_for(as_trained(config, folder), None).batcher.recipe
        if wrong := [f"data.{key} = {value}" for key, value in (usual | right).items() if used.get(key) != value]:
            yield f"its images were not prepared as the model's library does, with {', '.join(wrong)}"


def _weight_faults(experiment: Experiment, model: nn.Module, parts: Parts) -> Iterator[str]:
    config, origin, initial = experiment.config, origin_of(model), parts.get("initial", {})
    if config.model.lora_rank:
        if initial and (frozen := trainable(model).keys() - initial.keys()):
            yield f"under LoRA it froze weights that should train, such as {min(frozen)}"
        if extra := initial.keys() - model.state_dict().keys():
            yield f"it had adapters on a layer that should have none: {min(extra)}"
        if origin.never_called:
            yield f"its adapters on layers such as {origin.never_called[0]} never trained"
        if "centre" in config.methods:
            yield "centre cost each of its adapters a rank"
    if origin.pads_left:
        yield "its texts were padded on the wrong side"
    if (
        (config.model.name in HUBS or config.model.init)
        and "centre" not in config.methods
        and not config.strategy.prune
    ):
        right = experiment.initial_state(model)
        loaded = [name for name in initial.keys() & right.keys() if name not in origin.fresh and ".lora_" not in name]
        if moved := [name for name in loaded if not torch.equal(initial[name], right[name])]:
            yield f"it began with other values of {min(moved)} than it should have loaded"
