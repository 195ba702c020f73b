"""Choose how stored examples become a model's inputs: normalisation, size and channels."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedalign.config.data import DataSettings
from fedalign.data.batching import Batch, Batcher, Device, Examples, Indices
from fedalign.data.cache import Stored
from fedalign.data.images.resizing import Crop, filter_matrix, resized_axes
from fedalign.data.text.answers import AnswerBatcher
from fedalign.data.text.tokens import TokenBatcher
from fedalign.errors import InputError

IMAGE_KEYS = (
    "augment",
    "resize",
    "interpolation",
    "centre_crop",
    "keep_aspect",
    "crop_rounding",
    "channels",
    "bgr",
    "mean",
    "std",
)


def batcher_for(stored: Stored, settings: DataSettings) -> Batcher:
    """The batcher that makes a model's inputs of `stored` images or tokens, as `settings` ask."""
    if stored.tokens:
        for key in (*IMAGE_KEYS, "classes") if stored.tokens.has_targets else IMAGE_KEYS:
            if getattr(settings, key):
                raise InputError(f"data.{key} cannot apply to text")
        if stored.tokens.prompt_format:
            return AnswerBatcher(stored.train.images, stored.tokens)
        return TokenBatcher(stored.train.images.shape[-1], stored.tokens)
    _, height, width, own_channels = stored.train.images.shape
    channels = settings.channels or own_channels
    if own_channels not in (1, channels):
        raise InputError(f"data.channels = {channels} repeats a grey image, but these have {own_channels} channels")
    mean, std = [0.0] * channels, [1.0] * channels
    if settings.normalize:
        order = -1 if settings.bgr else 1
        mean = _per_channel(stored.mean[::order] if settings.mean is None else settings.mean, channels, "mean")
        std = _per_channel(stored.std[::order] if settings.std is None else settings.std, channels, "std")
    white = 255 if stored.train.images.dtype == np.uint8 else 1
    if white == 255 and not all(0 <= value <= 1 for value in mean):
        raise InputError(f"data.mean = {settings.mean} should be on the [0, 1] scale; divide it and data.std by 255")
    offset, scale = [white * value for value in mean], [white * value for value in std]
    shape, wanted = (own_channels, height, width), (channels, settings.resize or height, settings.resize or width)
    if shape == wanted and not settings.bgr:
        batcher = Batcher(shape, offset, scale, settings.augment, settings.pad_mode)
    else:
        batcher = EnlargingBatcher(shape, wanted, offset, scale, settings)
    batcher.recipe = settings.model_dump(include={"resize", "interpolation", "bgr"}, exclude_none=True)
    batcher.recipe |= {"channels": channels, "mean": mean, "std": std}
    if crop := Crop.of(settings):
        batcher.recipe |= asdict(crop)
    return batcher


class EnlargingBatcher(Batcher):
    """Augments images as they are stored, and then gives each batch a larger size, or more or reversed channels."""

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
        self._is_reversed, self._filters = bool(settings.bgr), []
        # Images that are stored at the model's size were cropped as they were stored.
        if (settings.interpolation or Crop.of(settings)) and shape[1:] != wanted[1:]:
            axes = zip(shape[1:], resized_axes(shape[1:], wanted[1:], Crop.of(settings)), strict=True)
            matrices = (filter_matrix(length, axis, settings.interpolation or "bilinear") for length, axis in axes)
            self._filters = list(map(torch.from_numpy, matrices))
        self._placed: dict[torch.device, list[Tensor]] = {}

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for images, labels in super()._cut(examples, moves, batch_size, where, channels_last):
            if images.device not in self._placed:
                self._placed[images.device] = [one.to(images.device) for one in (self._constants, *self._filters)]
            (offset, scale), *filters = self._placed[images.device]
            if filters:
                enlarged = _filtered(images, *filters, is_bytes=examples.images.are_bytes)
            else:
                enlarged = interpolate(images, self.input_shape[1:], mode="bilinear")
            enlarged = enlarged.flip(1) if self._is_reversed else enlarged
            yield (enlarged - offset).div_(scale).contiguous(memory_format=layout), labels


def _filtered(images: Tensor, down: Tensor, across: Tensor, *, is_bytes: bool) -> Tensor:
    """Pillow resizes across and then down, and rounds 8-bit pixels after each."""

    def rounded(values: Tensor) -> Tensor:
        return values.add_(0.5).floor_().clamp_(0, 255) if is_bytes else values

    return rounded(down.T @ rounded(images @ across))


def _per_channel(values: list[float], channels: int, key: str) -> list[float]:
    if len(values) not in (1, channels):
        raise InputError(f"data.{key} has {len(values)} values, but the images have {channels} channel(s)")
    return values * (channels // len(values))
