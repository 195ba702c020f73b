"""Feature vectors as a model gets them."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.config.data import DataSettings
from fedalign.data.batching import Batch, Batcher, Device, Examples
from fedalign.data.sampling import Indices
from fedalign.errors import InputError

_FOR_IMAGES = (
    "augment",
    "resize",
    "interpolation",
    "centre_crop",
    "keep_aspect",
    "crop_rounding",
    "bgr",
    "channels",
    "mean",
    "std",
)
_ROWS_SAMPLED = 2_000
_DWARFED, _SHARE_DWARFED = 30, 0.05


class RowBatcher(Batcher):
    """Makes float32 batches of (examples, features) from rows that are standardised already."""

    def __init__(self, features: int, settings: DataSettings) -> None:
        if key := next((key for key in _FOR_IMAGES if getattr(settings, key)), None):
            raise InputError(f"data.{key} is for images, and cannot apply to a table")
        super().__init__((1, 1, features), [0], [1])
        self.input_shape = (features,)

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        for rows, labels in super()._cut(examples, moves, batch_size, where, False):
            yield rows.flatten(1), labels


class TensorBatcher(RowBatcher):
    """Makes batches of (examples, *shape) from a Dataset's tensors, which are stored as rows, with their own values."""

    def __init__(self, shape: tuple[int, ...], settings: DataSettings) -> None:
        # In regression, `normalize` standardises the label.
        refused = _FOR_IMAGES if settings.is_regression else ("normalize", *_FOR_IMAGES)
        if key := next((key for key in refused if getattr(settings, key)), None):
            raise InputError(f"data.{key} is for images, and tensors of shape {shape} reach the model as they are")
        super().__init__(math.prod(shape), settings)
        self.input_shape = shape

    def _cut(
        self, examples: Examples, moves: Indices | None, batch_size: int, where: Device, channels_last: bool
    ) -> Iterator[Batch]:
        for rows, labels in super()._cut(examples, moves, batch_size, where, False):
            yield rows.view(-1, *self.input_shape), labels


def warn_of_mixed_units(images: NDArray[Any], name: str) -> None:
    """Vectors that are stored as images of one row share one mean and deviation, which hides their small columns."""
    if images.ndim != 4 or (images.shape[1], images.shape[3]) != (1, 1):
        return
    rows = np.asarray(images[:: max(1, len(images) // _ROWS_SAMPLED), 0, :, 0], np.float64)
    spans = np.ptp(rows, axis=0)
    dwarfed = np.flatnonzero((spans > 0) & (spans * _DWARFED < np.ptp(rows)))
    if len(dwarfed) and len(dwarfed) >= _SHARE_DWARFED * np.count_nonzero(spans):
        warnings.warn(
            f"the columns of {name} seem to be in different units, and are not standardised one by one: column "
            f"{dwarfed[0]} spans {spans[dwarfed[0]]:.3g}, and all together {np.ptp(rows):.3g}, so a model may learn "
            'nothing from it. Standardise each column first, or save them as a table and set data.name = "table"',
            stacklevel=1,
        )
