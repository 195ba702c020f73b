"""Turn stored examples into batches, in a fixed representative order or shuffled and augmented."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]
Batch = tuple[Tensor, Tensor]
Device = torch.device | str | None

IGNORED = -100
"""The target of a token or pixel that counts towards no loss, as in PyTorch and Hugging Face."""
CROP_PADDING = 4
_OFFSETS = 2 * CROP_PADDING + 1
# Values prepared at once: on a CPU few enough to stay in its cache, elsewhere enough to hide kernel launches.
CPU_PIECE = 2**17
ACCELERATOR_PIECE = 2**22


def ranks_in_group(groups: Indices) -> Indices:
    """For each entry, how many earlier entries are in its group."""
    counts = np.bincount(groups)
    narrow = groups.astype(np.min_scalar_type(len(counts)))  # NumPy sorts narrow integers in linear time
    ranks = np.empty(len(groups), np.int64)
    ranks[np.argsort(narrow, kind="stable")] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def stratified_order(labels: Indices, rng: np.random.Generator) -> Indices:
    """A random permutation that spreads each class evenly along it."""
    shuffled = rng.permutation(len(labels))
    groups = labels[shuffled]
    progress = (ranks_in_group(groups) + 0.5) / np.bincount(groups)[groups]
    return shuffled[np.argsort(progress, kind="stable")]


class Passes:
    """Batches that `one_pass` makes anew for every pass, so that none is held in memory."""

    def __init__(self, one_pass: Callable[[], Iterator[Batch]]) -> None:
        self._one_pass = one_pass

    def __iter__(self) -> Iterator[Batch]:
        return self._one_pass()


class Images:
    """Stored (N, H, W, C) images or token sequences, copied at most once to each device."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._copies = {torch.device("cpu"): torch.from_numpy(array)}
        self.are_bytes = array.dtype == np.uint8

    def on(self, device: torch.device) -> Tensor:
        """The whole array on `device`."""
        if device not in self._copies:
            self._copies[device] = self._copies[torch.device("cpu")].to(device)
        return self._copies[device]


@dataclass(frozen=True)
class Examples:
    """Some rows of the stored images, with the labels, and the order of pixels or tokens, that a task gives them."""

    images: Images
    rows: Indices
    labels: Indices
    """Each example's class or, if it has `targets` or `masks`, its group."""
    pixel_order: Indices | None = None
    token_order: Indices | None = None
    targets: NDArray[np.float32] | None = None
    """In regression, the numbers to predict. In multi-label, a 0 or 1 for each label."""
    masks: Images | None = None
    """In segmentation, a mask for each stored image: 0 for a pixel that is ignored, else 1 + its class."""

    @property
    def answers(self) -> NDArray[Any]:
        """What a batch gives beside the inputs: the targets if there are any, else the labels."""
        return self.labels if self.targets is None else self.targets

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Indices | NDArray[np.bool_] | slice) -> "Examples":
        targets = None if self.targets is None else self.targets[which]
        rows, labels = self.rows[which], self.labels[which]
        return Examples(self.images, rows, labels, self.pixel_order, self.token_order, targets, self.masks)


class Batcher:
    """Makes float32 (N, C, H, W) batches whose values are (stored − offset) / scale, per channel."""

    positions = 1
    """The most positions of a text that have logits."""

    def __init__(
        self,
        input_shape: tuple[int, int, int],
        offset: Sequence[float],
        scale: Sequence[float],
        augment: Sequence[str] = (),
        pad_mode: str = "zeros",
    ) -> None:
        self.stored_shape = input_shape
        self.input_shape: tuple[int, ...] = input_shape
        self.recipe: dict[str, Any] = {}
        """For images: the `data` keys, all filled in, that would prepare other images in the same way."""
        self._affine = np.array([offset, scale], np.float32)
        self._crop, self._flip = "crop" in augment, "flip" in augment
        self._zero_padded = self._crop and pad_mode == "zeros"
        self._tiled: dict[tuple[torch.device, bool], tuple[Tensor, ...]] = {}
        self._augmenters: dict[tuple[torch.device, int], _Augmenter] = {}

    def in_order(
        self, examples: Examples, batch_size: int, device: Device, channels_last: bool = False
    ) -> Iterator[Batch]:
        """One pass over `examples` in their order, without augmentation."""
        return self._cut(examples, None, batch_size, device, channels_last)

    def shuffled(
        self,
        examples: Examples,
        batch_size: int,
        steps: int,
        rng: np.random.Generator,
        device: Device,
        channels_last: bool = False,
    ) -> Iterator[Batch]:
        """Exactly `steps` augmented batches. Draws cover whole epochs, so fewer steps give a prefix of more."""
        count = len(examples)
        while steps > 0:
            used = slice(min(count, steps * batch_size))
            order = rng.permutation(count)
            moves = self._draw_moves(count, rng)[used] if self._crop or self._flip else None
            yield from self._cut(examples[order[used]], moves, batch_size, device, channels_last)
            steps -= -(-count // batch_size)

    def _draw_moves(self, count: int, rng: np.random.Generator) -> Indices:
        """For each example: the crop's top and left in the padded image, and whether to mirror it."""
        moves = np.tile(np.array([CROP_PADDING, CROP_PADDING, 0], np.int64), (count, 1))
        if self._crop:
            moves[:, :2] = rng.integers(0, _OFFSETS, (count, 2))
        if self._flip:
            moves[:, 2] = rng.integers(0, 2, count)
        return moves

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        device = torch.device(where or "cpu")
        channels, height, width = self.stored_shape
        images = examples.images.on(device)
        rows, labels = send(examples.rows, device), send(examples.answers, device)
        windows = None if moves is None else send(np.stack([moves[:, 0], moves[:, 1] + moves[:, 2] * _OFFSETS]), device)
        scramble = None
        if examples.pixel_order is not None:
            scramble = send(_with_channels(examples.pixel_order, channels), device)
        budget = CPU_PIECE if device.type == "cpu" else ACCELERATOR_PIECE
        piece_size = batch_size * max(1, budget // (batch_size * channels * height * width))
        for start in range(0, len(examples), piece_size):
            piece = slice(start, start + piece_size)
            chosen = rows[piece], None if windows is None else windows[:, piece]
            flat = self._gather(images, channels, *chosen)
            if scramble is not None:
                flat = flat.gather(1, scramble.expand(len(flat), -1))
            inputs = self._normalise(flat, channels_last)
            answers = labels if len(examples) <= batch_size else labels[piece]
            if examples.masks is not None:
                # Zero padding thus gives pixels that are ignored.
                codes = self._gather(examples.masks.on(device), 1, *chosen).view(-1, height, width).long()
                answers = torch.where(codes == 0, IGNORED, codes - 1)
            if len(examples) <= batch_size:
                yield inputs, answers
            else:
                yield from zip(inputs.split(batch_size), answers.split(batch_size), strict=True)

    def _gather(self, stored: Tensor, channels: int, rows: Tensor, windows: Tensor | None) -> Tensor:
        """These `rows` of the `stored` images or masks, flat, and cropped and flipped as any `windows` say."""
        if windows is None:
            return stored.flatten(1).index_select(0, rows)
        if (key := (stored.device, channels)) not in self._augmenters:
            shape = (channels, *self.stored_shape[1:])
            self._augmenters[key] = _Augmenter(shape, "constant" if self._zero_padded else "reflect", stored.device)
        return self._augmenters[key].gather(stored, rows, windows[0], windows[1])

    def _normalise(self, flat: Tensor, channels_last: bool) -> Tensor:
        channels, height, width = self.stored_shape
        if not channels_last and channels > 1:
            planes = flat.view(-1, height * width, channels).transpose(1, 2)
            flat = planes.to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(1)
        if (flat.device, channels_last) not in self._tiled:
            # One constant per value: broadcasting over three channels would not vectorise.
            spread = np.tile(self._affine, height * width) if channels_last else self._affine.repeat(height * width, 1)
            self._tiled[flat.device, channels_last] = torch.from_numpy(spread).to(flat.device).unbind()
        offset, scale = self._tiled[flat.device, channels_last]
        # Two correctly rounded steps; a fused multiply-add would round differently from machine to machine.
        values = flat.float().sub_(offset).div_(scale)
        if channels_last:
            return values.view(-1, height, width, channels).permute(0, 3, 1, 2)
        return values.view(-1, channels, height, width)


class _Augmenter:
    """Pad, crop and flip as two look-ups, of rows and then of columns, with no padded copy."""

    def __init__(self, shape: tuple[int, int, int], mode: Literal["constant", "reflect"], device: torch.device) -> None:
        channels, self._height, width = shape
        lines, columns = _windows(self._height, mode), _windows(width, mode)
        columns = _with_channels(np.concatenate([columns, columns[:, ::-1]]), channels)
        self._line_table, self._column_table = (torch.from_numpy(table).to(device) for table in (lines, columns))
        self._zero_padded = mode == "constant"

    def gather(self, images: Tensor, rows: Tensor, tops: Tensor, lefts: Tensor) -> Tensor:
        lines, columns = self._line_table.index_select(0, tops), self._column_table.index_select(0, lefts)[:, None]
        sources = lines.clamp(min=0) + rows[:, None] * self._height
        moved = images.view(len(images) * self._height, -1).index_select(0, sources.flatten())
        moved = moved.view(len(lines), self._height, -1)
        moved = moved.gather(2, columns.clamp(min=0).expand(-1, self._height, -1))
        if self._zero_padded:
            moved.mul_((lines >= 0).to(moved.dtype)[:, :, None]).mul_((columns >= 0).to(moved.dtype))
        return moved.flatten(1)


def _windows(side: int, mode: Literal["constant", "reflect"]) -> Indices:
    """The source position of each pixel along an axis, for each crop offset; −1 is zero padding."""
    padded = np.pad(np.arange(1, side + 1), CROP_PADDING, mode) - 1
    return padded[np.arange(_OFFSETS)[:, None] + np.arange(side)]


def _with_channels(pixels: Indices, channels: int) -> Indices:
    """Expand pixel positions on the last axis to the positions of their interleaved channels."""
    return (pixels[..., None] * channels + np.arange(channels)).reshape(*pixels.shape[:-1], -1)


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` to `device`. On CUDA the host does not wait, so use the copy on the present stream alone."""
    return torch.from_numpy(np.array(array)).to(device, non_blocking=device.type == "cuda")
