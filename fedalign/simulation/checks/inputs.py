"""Hold a run's images to its model's library, and an older run to what a new one would do."""

import warnings
from collections.abc import Iterator

import torch
from torch import nn

from fedalign.config import load_config
from fedalign.config.training import HUBS
from fedalign.data import Data
from fedalign.errors import InputError
from fedalign.models.origin import origin_of
from fedalign.runs.experiment import Experiment, trainable
from fedalign.simulation.checks.model import check_model
from fedalign.strategies.personal import kept_names

_OWN_CHOICES = ("mean", "std", "channels", "interpolation", "bgr")


def check_images(experiment: Experiment) -> None:
    """Compare one image, as the run prepares it, with the library's, unless the config chooses another way."""
    config, data = experiment.config, experiment.data
    is_own = not config.data.normalize or any(getattr(config.data, key) is not None for key in _OWN_CHOICES)
    if config.model.name not in HUBS or not data.batcher.recipe or is_own or config.data.legacy:
        return
    from PIL import Image

    from fedalign.models.processors import LEVELS, library_pixels

    examples = data.examples("train")
    stored = examples.images.on(torch.device("cpu"))
    if stored.dtype != torch.uint8:
        sample = stored[examples.rows[:64]]
        if sample.min() < -0.25 or sample.max() > 1.25:
            warnings.warn(
                f"{config.model.pretrained} expects pixels from 0 to 1, and these go from {sample.min():.3g} to "
                f"{sample.max():.3g}; set data.mean and data.std, or data.normalize = false if they are ready",
                stacklevel=1,
            )
        return
    [ours], _ = next(data.batches("train", 1))
    image = Image.fromarray(stored[examples.rows[0]].expand(-1, -1, len(ours)).squeeze(2).numpy())
    theirs = library_pixels(config.model, image, (ours.shape[1], ours.shape[2]))
    std = torch.tensor(data.batcher.recipe["std"])[:, None, None]
    if theirs.shape != ours.shape or ((ours - theirs) * std).abs().max() > LEVELS:
        raise InputError(
            f"the processor of {config.model.pretrained} does more to an image than resize, scale and reorder it; "
            "set data.mean and data.std to go on without it"
        )


def check_legacy(experiment: Experiment, model: nn.Module) -> None:
    """Say where a run that goes on as release fd8f702 began it differs from a new run of its config."""
    if experiment.config.data.legacy and (faults := _faults(experiment, model)):
        warnings.warn(
            f"this run began under an older release, and goes on as it began, though {'; and '.join(faults)}. "
            "Start a new run for right figures",
            stacklevel=1,
        )


def _faults(old: Experiment, old_model: nn.Module) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            new = Experiment(load_config(old.config, {"data.legacy": False}))
            model = new.seeded_model()
            check_model(new, model)
            return [*_input_faults(old.data, new.data), *_weight_faults(old, old_model, new, model)]
    except InputError as error:
        return [f"a new run would be refused ({error})"]


def _input_faults(old: Data, new: Data) -> Iterator[str]:
    if old.tokens and new.tokens:
        before, after = (data.examples("train").images.on(torch.device("cpu")) for data in (old, new))
        if not torch.equal(before, after):
            yield "its text is not cut, numbered or given special tokens as it should be"
    usual = {"interpolation": "bilinear", "bgr": False}
    was, now = (usual | data.batcher.recipe for data in (old, new))
    if keys := [f"data.{key} should be {value}" for key, value in now.items() if was.get(key) != value]:
        yield ", ".join(keys)


def _weight_faults(old: Experiment, old_model: nn.Module, new: Experiment, model: nn.Module) -> Iterator[str]:
    config, pairs = old.config, ((old, old_model), (new, model))
    if odd := trainable(old_model).keys() ^ trainable(model).keys():
        yield f"other weights should train, as {min(odd)} shows"
    kept = [set(kept_names(config.strategy.kept_local, its, one.example_inputs())) for one, its in pairs]
    if odd := kept[0] ^ kept[1]:
        yield f"other weights should stay local, as {min(odd)} shows"
    if idle := origin_of(model).never_called:
        yield f"the adapters on layers such as {idle[0]} never train"
    before, after = (one.initial_state(its) for one, its in pairs)
    loaded = (name for name in before.keys() & after.keys() - set(origin_of(model).fresh) if ".lora_" not in name)
    if moved := [name for name in loaded if not torch.equal(before[name], after[name])]:
        yield f"its first values of {min(moved)} were not those that it should have loaded"
    if config.model.lora_rank and "centre" in config.local_methods:
        yield "centre costs each of its adapters a rank"
