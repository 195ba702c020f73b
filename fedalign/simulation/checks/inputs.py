"""Check that images are preprocessed as the model's own library would."""

import warnings

import torch

from fedalign.config.model import HUBS
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment

_OWN_CHOICES = ("mean", "std", "channels", "interpolation", "bgr")


def check_images(experiment: Experiment) -> None:
    """Compare one image, as the run prepares it, with the library's, unless the config chooses another way."""
    config, data = experiment.config, experiment.data
    is_own = not config.data.normalize or any(getattr(config.data, key) is not None for key in _OWN_CHOICES)
    if config.model.name not in HUBS or not data.batcher.recipe or is_own:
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
