"""Check that images are preprocessed as the model's own library would."""

import torch

from fedalign.config.model import HUBS
from fedalign.errors import InputError
from fedalign.models.processors import repeats_library
from fedalign.runs.experiment import Experiment

# Resizing with a sharp filter overshoots a little.
_LOWEST, _HIGHEST = -0.25, 1.25


def check_images(experiment: Experiment) -> None:
    """Refuse images that a pretrained model would not get as it expects, unless the config states their scale."""
    settings, model, data = experiment.config.data, experiment.config.model, experiment.data
    is_stated = not settings.normalize or (settings.mean is not None and settings.std is not None)
    if model.name not in HUBS or not data.batcher.recipe or is_stated:
        return
    stored = data.examples("train").images
    if not stored.are_bytes:
        lowest, highest = stored.on(torch.device("cpu")).aminmax()
        if lowest < _LOWEST or highest > _HIGHEST:
            raise InputError(
                f"{model.pretrained} expects pixels from 0 to 1, and these go from {lowest:.3g} to {highest:.3g}; "
                "set data.mean and data.std on their scale, or data.normalize = false if they are ready for the model"
            )
    if not repeats_library(model):
        raise InputError(
            f"the library of {model.pretrained} does more to an image than resize, crop, scale and reorder it; "
            "set data.mean and data.std to go on without that"
        )
