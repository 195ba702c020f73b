"""What a table's columns mean to a model, so that new rows can be read as the training rows were."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from torch import Tensor


class Feature(BaseModel):
    """A `column` that gives `width` of a model's inputs: its numbers, or a 0 or 1 for each of its `categories`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    column: str
    width: int = 1
    categories: list[str] | None = None


class TableSchema(BaseModel):
    """The columns that a model reads, how their values are standardised, and what its outputs stand for.

    Attributes:
        features: The columns of features, in the order of the model's inputs. Empty for texts.
        mean, std: For each input. Empty until the training rows are known.
        text_columns: The column of texts, or a pair.
        classes: The name of each output. Empty in regression.
        target: In regression, the mean and standard deviation by which labels are standardised.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    features: list[Feature] = []
    mean: list[float] = []
    std: list[float] = []
    text_columns: list[str] = []
    classes: list[str] = []
    target: tuple[float, float] | None = None

    def fitted(self, rows: NDArray[Any], *, normalize: bool) -> "TableSchema":
        """With the means and deviations of these training `rows`. Categories stay 0 or 1."""
        is_number = [feature.categories is None and normalize for feature in self.features]
        scaled = np.repeat(is_number, [feature.width for feature in self.features])
        mean, std = moments(rows)
        mean, std = np.where(scaled, mean, 0.0), np.where(scaled, std, 1.0)
        return self.model_copy(update={"mean": mean.tolist(), "std": std.tolist()})

    def standardised(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        """`rows` as the model gets them. They are centred in double precision, which a year or a time needs."""
        centred = np.subtract(rows, self.mean)
        return np.divide(centred, self.std, out=centred).astype(np.float32)

    def answers(self, logits: Tensor) -> list[str] | list[float]:
        """For each row of a model's `logits`: its class, or in regression its prediction in the label's units."""
        if self.target is None:
            return [self.classes[label] for label in logits.argmax(dim=1).tolist()]
        mean, std = self.target
        return [value * std + mean for value in logits.flatten().tolist()]


def moments(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each column's mean and standard deviation. That of a constant column counts as 1."""
    return values.mean(axis=0), np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
