"""What a table's columns mean to a model, so that new rows can be read as the training rows were."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedalign.data.batching import Indices

FeatureValues = Collection[NDArray[Any]]
"""For each feature: its numbers as (rows, width), with NaN if missing, or each row's place among its categories."""
UNKNOWN_CATEGORY, MISSING_CATEGORY = -2, -1
_VALUES_AT_ONCE, _FEWEST_ROWS_AT_ONCE = 2**20, 64


class Feature(BaseModel):
    """A `column` that gives a model `width` numbers, or a 0 or 1 for each of its `categories`.

    With `marks_missing`, more inputs follow that are 1 where a cell is missing: one for each number, or one for all
    the categories.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    column: str
    width: int = 1
    categories: list[str] | None = None
    marks_missing: bool = False

    @property
    def inputs(self) -> int:
        """How many of the model's inputs the column gives."""
        if not self.marks_missing:
            return self.width
        return self.width + (self.width if self.categories is None else 1)


class TableSchema(BaseModel):
    """The columns that a model reads, how their values are standardised, and what its outputs stand for.

    Attributes:
        features: The columns of features, in the order of the model's inputs. Empty for texts.
        mean, std: For each input. Empty until the training rows are known.
        fill: For each input, the value of a missing number. Empty if that is the `mean`.
        text_columns: The column of texts, or a pair.
        answer_column: In generation, the column of answers. The second column of a pair of prompts may then be empty.
        classes: The name of each output. Empty in regression.
        target: In regression, the mean and standard deviation by which labels are standardised.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    features: list[Feature] = []
    mean: list[float] = []
    std: list[float] = []
    fill: list[float] = []
    text_columns: list[str] = []
    answer_column: str | None = None
    classes: list[str] = []
    target: tuple[float, float] | None = None

    @property
    def inputs(self) -> int:
        """The length of the vector that the model gets."""
        return sum(feature.inputs for feature in self.features)

    @property
    def can_fill(self) -> bool:
        """False if the schema was fitted without standardising and without missing numbers, so it holds no means."""
        return not self.mean or bool(self.fill) or any(self.mean) or any(std != 1 for std in self.std)

    def fitted(self, values: FeatureValues, rows: Indices, *, normalize: bool, fills: bool) -> "TableSchema":
        """With the means and deviations of these training `rows` of `values`. Categories and marks stay 0 or 1.

        Without `normalize`, the means are kept only if there are missing numbers that the schema `fills`.
        """
        mean, std, start = np.zeros(self.inputs), np.ones(self.inputs), 0
        step = max(1, _VALUES_AT_ONCE // len(rows))
        for feature, columns in zip(self.features, values, strict=True):
            for offset in range(0, feature.width if feature.categories is None else 0, step):
                part = np.asarray(columns[rows, offset : offset + step], np.float64)
                inputs = slice(start + offset, start + offset + part.shape[1])
                mean[inputs], std[inputs] = moments(part)
            start += feature.inputs
        if normalize:
            return self.model_copy(update={"mean": mean.tolist(), "std": std.tolist()})
        unscaled = {"mean": [0.0] * start, "std": [1.0] * start}
        return self.model_copy(update=unscaled | {"fill": mean.tolist() if fills else []})

    def raw_blocks(self, values: FeatureValues) -> Iterator[NDArray[np.float64]]:
        """`values` as (rows, inputs), neither filled nor standardised. They come in blocks, which bounds the memory."""
        columns = list(values)
        count, inputs = len(columns[0]), self.inputs
        step = max(_FEWEST_ROWS_AT_ONCE, _VALUES_AT_ONCE // inputs)
        for first in range(0, count, step):
            block, start = np.zeros((min(step, count - first), inputs)), 0
            for feature, column in zip(self.features, columns, strict=True):
                part, end = column[first : first + step], start + feature.width
                is_number = feature.categories is None
                block[:, start:end] = part if is_number else part[:, None] == np.arange(feature.width)
                start += feature.inputs
                if feature.marks_missing:
                    block[:, end:start] = np.isnan(part) if is_number else part[:, None] == MISSING_CATEGORY
            yield block

    def input_blocks(self, values: FeatureValues) -> Iterator[NDArray[np.float32]]:
        """`values` as the model gets them. They are centred in double precision, which a year or a time needs."""
        fill, mean, std = np.array(self.fill or self.mean), np.array(self.mean), np.array(self.std)
        for block in self.raw_blocks(values):
            np.copyto(block, fill, where=np.isnan(block))
            block -= mean
            block /= std
            yield block.astype(np.float32)

    def standardised(self, values: FeatureValues) -> NDArray[np.float32]:
        """All the `input_blocks` in one array. Only one feature of `values` is in memory at a time."""
        rows, start = np.empty((len(next(iter(values))), self.inputs), np.float32), 0
        for feature, column in zip(self.features, values, strict=True):
            inputs, first = slice(start, start + feature.inputs), 0
            alone = TableSchema(
                features=[feature], mean=self.mean[inputs], std=self.std[inputs], fill=self.fill[inputs]
            )
            for block in alone.input_blocks([column]):
                rows[first : first + len(block), inputs] = block
                first += len(block)
            start = inputs.stop
        return rows


def moments(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each column's mean and standard deviation, without its NaNs. A constant column's deviation counts as 1."""
    is_missing = np.isnan(values)
    count = np.maximum(1, len(values) - is_missing.sum(axis=0))
    mean = np.where(is_missing, 0, values).sum(axis=0) / count
    variance = np.square(np.where(is_missing, 0, values - mean)).sum(axis=0) / count
    return mean, np.where(np.fmax.reduce(values) > np.fmin.reduce(values), np.sqrt(variance), 1.0)
