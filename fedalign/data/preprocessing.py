"""Choose how stored examples become a model's inputs: normalisation, size and channels."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedalign.config.data import DataSettings
from fedalign.data.batching import Batch, Batcher, Device, Examples
from fedalign.data.cache import Stored
from fedalign.data.sampling import Indices
from fedalign.data.tokens import TokenBatcher
from fedalign.errors import InputError

_FOR_IMAGES = ("augment", "resize", "channels", "mean", "std")


def batcher_for(stored: Stored, settings: DataSettings) -> Batcher:
    if stored.tokens:
        for key in (*_FOR_IMAGES, *["classes"] * stored.tokens.has_targets):
            if getattr(settings, key):
                raise InputError(f"data.{key} cannot apply to text")
        return TokenBatcher(stored.train.images.shape[-1])
    _, height, width, own_channels = stored.train.images.shape
    channels = settings.channels or own_channels
    if own_channels not in (1, channels):
        raise InputError(f"data.channels = {channels} repeats a grey image, but these have {own_channels} channels")
    mean, std = [0.0] * channels, [1.0] * channels
    if settings.normalize:
        mean = _per_channel(stored.mean if settings.mean is None else settings.mean, channels, "mean")
        std = _per_channel(stored.std if settings.std is None else settings.std, channels, "std")
    white = 255 if stored.train.images.dtype == np.uint8 else 1
    if white == 255 and not all(0 <= value <= 1 for value in mean):
        raise InputError(f"data.mean = {settings.mean} should be on the [0, 1] scale; divide it and data.std by 255")
    offset, scale = [white * value for value in mean], [white * value for value in std]
    shape, wanted = (own_channels, height, width), (channels, settings.resize or height, settings.resize or width)
    if shape == wanted:
        return Batcher(shape, offset, scale, settings.augment, settings.pad_mode)
    return EnlargingBatcher(shape, wanted, offset, scale, settings)


class EnlargingBatcher(Batcher):
    """Augments images as they are stored, and then gives each batch a larger size or more channels."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        wanted: tuple[int, int, int],
        offset: Sequence[float],
        scale: Sequence[float],
        settings: DataSettings,
    ) -> None:
        super().__init__(shape, [0] * shape[0], [1] * shape[0], settings.augment, settings.pad_mode)
        self.input_shape = wanted
        self._constants = torch.tensor([offset, scale], dtype=torch.float32)[..., None, None]
        self._placed: dict[torch.device, Tensor] = {}

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for images, labels in super()._cut(examples, moves, batch_size, where, channels_last):
            if images.device not in self._placed:
                self._placed[images.device] = self._constants.to(images.device)
            offset, scale = self._placed[images.device]
            enlarged = interpolate(images, self.input_shape[1:], mode="bilinear")
            yield (enlarged - offset).div_(scale).contiguous(memory_format=layout), labels


def _per_channel(values: list[float], channels: int, key: str) -> list[float]:
    if len(values) not in (1, channels):
        raise InputError(f"data.{key} has {len(values)} values, but the images have {channels} channel(s)")
    return values * (channels // len(values))
