"""A config's data, prepared as the models that are being merged read it."""

import math
from collections.abc import Iterator

import torch

from fedalign.config import Config
from fedalign.config.data import PartitionSettings, with_client_column
from fedalign.data import Data, Federation, load_data
from fedalign.data.batching import Examples, Passes
from fedalign.data.description import Description
from fedalign.data.streams import make_stream
from fedalign.fusion.scoring import Batch, Batches
from fedalign.models.build import data_for
from fedalign.report.text import printable
from fedalign.seeding import numpy_rng
from fedalign.training.hardware import scoring_batch_size

_CPU_BATCH_SIZE = 250
_TARGETS = {"segmentation": "pixels", "multi-label": "labels"}


class MergeData:
    """The data of `config`, pooled. With a task stream, it is the data of the config's last task.

    Args:
        name: What tables call the data set.
        config: Names the data.
        shared: How the models read their inputs, if that is known. It fills in whatever `config` leaves unset.
        device: Where batches are put.

    Attributes:
        description: What the inputs and labels of the batches stand for.
        logits: The logit of each of the data's classes, or None if the data has the model's classes in their order.
    """

    def __init__(self, name: str, config: Config, shared: Description | None, device: torch.device) -> None:
        self.name, self.config, self.device = printable(name), config, device
        self.data = load_data_for(config, shared)
        self.pool = Federation(self.data, PartitionSettings(name="shared", clients=1), config.stream, config.seed)
        self.pool.check_rounds(config.rounds)
        self._stream, self._task = make_stream(self.data, config.stream, config.seed), self.pool.task_of(config.rounds)
        self._batch_size = self.data.at_most(scoring_batch_size(config, self.data, device, on_cpu=_CPU_BATCH_SIZE))
        self.description = Description.of(self.pool, config.rounds)
        self.unit = "tokens" if self.data.predicts_tokens else _TARGETS.get(config.data.task, "examples")
        self.logits: list[int] | None = None

    @property
    def key(self) -> str:
        """Equal for data sets with the same examples, wherever their files are."""
        config = self.config
        stream = "" if config.stream.name == "none" else f"{config.stream} {config.rounds} {config.seed}"
        return self.data.fingerprint + stream

    def size(self, split: str) -> int:
        return self.pool.size(split, self._task)

    def examples(self, split: str) -> Examples:
        return self._stream.examples(split, self._task)

    def batches(self, split: str, start: int = 0, stop: int | None = None) -> Batches:
        """The examples of `split` from `start` to `stop`, for any number of passes."""
        return self.batches_of(self.examples(split)[start:stop])

    def batches_of(self, examples: Examples) -> Batches:
        """Batches of these `examples`, in which a label is the number of its class's logit."""

        def one_pass() -> Iterator[Batch]:
            for inputs, labels in self.data.batcher.in_order(examples, self._batch_size, self.device):
                yield inputs, labels if self.logits is None else labels.new_tensor(self.logits)[labels]

        return Passes(one_pass)

    def training_sample(self, most: int | None = None) -> list[Batch]:
        """Training examples for matching, REPAIR, RegMean and BatchNorm."""
        count = self.config.barrier.calibration_examples
        return list(self.batches("train", stop=min(count, most or count)))

    def training_epochs(self) -> Batches:
        """Each pass is a new shuffled, augmented epoch of all the training data."""
        size, rng = self.config.client.batch_size, numpy_rng(self.config.seed, "star", "batches")
        steps = math.ceil(self.size("train") / size)
        return Passes(
            lambda: self.pool.client_batches(0, self._task, batch_size=size, steps=steps, rng=rng, device=self.device)
        )


def load_data_for(config: Config, shared: Description | None) -> Data:
    """The data of `config`, with the columns, alphabet or image preprocessing in `shared` where `config` sets none."""
    if not (shared and shared.images):
        return data_for(config, shared)
    settings = with_client_column(config.data, config.partition)
    unset = {key: value for key, value in shared.images.settings.items() if getattr(settings, key) is None}
    return load_data(settings.model_copy(update=unset), shared.table)


def with_preprocessing(config: Config, shared: Description) -> Config:
    """`config`, with the image preprocessing of `shared` in place of its own."""
    changes = shared.images.settings | {"normalize": True} if shared.images else {}
    return config.model_copy(update={"data": config.data.model_copy(update=changes)})
