"""Who holds which examples in which task."""

import warnings
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from fedalign.config.data import PartitionSettings, StreamSettings
from fedalign.data.batching import Batch, Device, Examples, Indices
from fedalign.data.dataset import Data
from fedalign.data.partitions.external import NaturalClients, flower_shares, shares_from_file
from fedalign.data.partitions.schemes import Shares, divide
from fedalign.data.streams import make_stream
from fedalign.data.text.tokens import target_counts
from fedalign.errors import InputError
from fedalign.seeding import numpy_rng

_RECENT_VIEWS = 8
_BY_CLASS = ("dirichlet", "shards", "labels")


class Federation:
    """The data as clients and the server see it. Rounds count from 1; tasks and clients from 0.

    Args:
        data: What `load_data` gives.
        partition: How its training examples are divided among the clients.
        stream: What changes from task to task.
        seed: Fixes the partition and the stream.
        pooled: One client trains on all the clients' examples. Each client keeps its own test examples.
    """

    def __init__(
        self, data: Data, partition: PartitionSettings, stream: StreamSettings, seed: int, *, pooled: bool = False
    ) -> None:
        self.data, self._pooled = data, pooled
        self._partition, self._stream_settings, self._seed = partition, stream, seed
        if data.predicts_tokens and partition.name in _BY_CLASS:
            raise InputError(
                f'partition.name = "{partition.name}" needs classes, which this text lacks; '
                "use natural, iid, quantity, shared or file or, to skew by a column, a Flower Datasets partitioner "
                "with partition.column"
            )
        self._stream = make_stream(data, stream, seed)
        self._labels = len(self._stream.class_names(0))
        self.num_classes = data.tokens.vocabulary if data.tokens and data.predicts_tokens else self._labels
        """The number of logits. In regression, 1."""
        self._has_groups = data.task in ("multi-label", "segmentation")
        if data.is_regression or self._has_groups:
            self.num_classes = 1 if data.is_regression else len(data.classes)
        self._examples = lru_cache(_RECENT_VIEWS)(self._stream.examples)
        self._unseen = lru_cache(2)(self._find_unseen)
        self._divided = lru_cache(2)(self._divide)
        self._pool = lru_cache(2)(self._pool_of)
        self._owners = lru_cache(2)(self._divide_held_out)
        self._natural = NaturalClients(data, partition, seed) if partition.name == "natural" else None
        self._shares(0)

    def check_rounds(self, rounds: int) -> None:
        """Refuse a number of `rounds` that reaches a task which does not exist or cannot be divided."""
        tasks, most = self.task_of(rounds) + 1, self._stream.max_tasks
        if most is not None and tasks > most:
            per_task = self._stream_settings.rounds_per_task
            raise InputError(
                f'stream.name = "{self._stream_settings.name}" has {most} tasks, but rounds = {rounds} at '
                f"stream.rounds_per_task = {per_task} needs {tasks}; use at most {most * per_task} rounds"
            )
        self._shares(self._stream.smallest_task(tasks))

    def task_of(self, round: int) -> int:
        """The task that `round` trains on."""
        return 0 if self._stream_settings.name == "none" else max(round - 1, 0) // self._stream_settings.rounds_per_task

    def ends_task(self, round: int) -> bool:
        """Whether `round` is the last of its task."""
        return self.task_of(round + 1) != self.task_of(round)

    def client_sizes(self, task: int) -> Indices:
        """Each client's number of training examples."""
        return self._training_shares(task).sizes.copy()

    def client_size(self, client: int, task: int) -> int:
        """The client's number of training examples."""
        return int(self._training_shares(task).sizes[client])

    def client_class_counts(self, client: int, task: int) -> Indices:
        """How many of the client's targets are of each class, be they examples, labels, pixels or tokens."""
        examples = self._examples("train", task)[self._training_shares(task).of(client)]
        if self.data.predicts_tokens:
            return target_counts(examples, self.num_classes)
        if self._has_groups:
            return self.data.class_totals(examples)
        return np.bincount(examples.labels, minlength=self._labels)

    def client_test_examples(self, client: int, task: int, split: str = "test") -> Examples:
        """The client's own examples of `split`, "test" or "validation".

        Under a natural partition they are the rows that name the client. Otherwise the client gets the same share of
        each class as it holds in training.
        """
        return self._examples(split, task)[self._owners(split, task).of(client)]

    def held_out_sizes(self, split: str, task: int) -> Indices:
        """For each client, the number of its `client_test_examples`."""
        return self._owners(split, task).sizes

    @property
    def client_names(self) -> list[str] | None:
        """What the data calls each client, under a natural partition."""
        return self._natural.names if self._natural else None

    def class_names(self, task: int) -> list[str]:
        """The name of each class or label in `task`."""
        return list(self.data.classes) if self._has_groups else self._stream.class_names(task)

    def group_names(self, task: int) -> list[str]:
        """The names of the columns of `class_counts`: the classes of `task`, or what stands in for them."""
        return self._stream.class_names(task)

    def class_counts(self, task: int) -> Indices:
        """How many training examples each client holds of each of `group_names`, as (clients, groups)."""
        labels, shares = self._examples("train", task).labels, self._shares(task)
        clients = len(shares.sizes)
        if self._partition.name == "shared":
            return np.tile(np.bincount(labels, minlength=self._labels), (clients, 1))
        held = labels[shares.positions[shares.starts[0] :]]
        cells = np.repeat(np.arange(clients), shares.sizes) * self._labels + held
        return np.bincount(cells, minlength=clients * self._labels).reshape(clients, -1)

    def client_batches(
        self,
        client: int,
        task: int,
        *,
        batch_size: int,
        steps: int,
        rng: np.random.Generator,
        device: Device = None,
        channels_last: bool = False,
    ) -> Iterator[Batch]:
        """Exactly `steps` augmented batches, reshuffled every epoch. An epoch's last batch may be smaller."""
        examples = self._examples("train", task)[self._training_shares(task).of(client)]
        return self.data.batcher.shuffled(examples, batch_size, steps, rng, device, channels_last)

    def examples(self, split: str, task: int) -> Examples:
        """The examples of the task's `split`."""
        return self._examples(split, task)

    def unseen_clients(self, task: int) -> tuple[list[str], Indices]:
        """The names of the clients that have test examples but do not train, under a natural partition.

        Also, for each of the task's test examples, its client's place among those names, or −1.
        """
        return self._unseen(task)

    def seen_and_unseen(self, task: int) -> dict[str, np.ndarray]:
        """Masks of the task's test examples whose client is "seen" in training, or "unseen". Empty if none is unseen.

        An example that names no client is in neither mask.
        """
        names, places = self._unseen(task)
        if not (names and self._natural):
            return {}
        return {"seen": self._natural.owners("test", self._examples("test", task)) >= 0, "unseen": places >= 0}

    def size(self, split: str, task: int) -> int:
        """The number of examples in the task's `split`."""
        return len(self._examples(split, task))

    def batches(
        self,
        split: str,
        task: int,
        batch_size: int,
        *,
        limit: int | None = None,
        start: int = 0,
        stop: int | None = None,
        device: Device = None,
        channels_last: bool = False,
    ) -> Iterator[Batch]:
        """Examples [start:stop] of the task's split, or of its fixed sample of `limit`, not augmented."""
        examples = self._examples(split, task)[:limit][start:stop]
        return self.data.batcher.in_order(examples, batch_size, device, channels_last)

    def _divide_held_out(self, split: str, task: int) -> Shares:
        examples, held = self._examples(split, task), self.class_counts(task).cumsum(axis=0)
        if self._natural:
            # Under random labels every split is the training set.
            owners = self._natural.owners("train" if self._stream.scores_training_set else split, examples)
            if (owners >= 0).any():
                return Shares.of_owners(owners, len(held))
            warnings.warn(f"no client has {split} rows of its own, so each gets a share by its labels", stacklevel=1)
        labels = examples.labels
        owners, rng = np.full(len(labels), -1), numpy_rng(self._seed, f"{split} shares", task)
        for label in np.flatnonzero(held[-1]):
            rows = rng.permutation(np.flatnonzero(labels == label))
            places = (np.arange(len(rows)) + rng.random()) * held[-1, label] / max(1, len(rows))
            owners[rows] = np.searchsorted(held[:, label], places, side="right")
        return Shares.of_owners(owners, len(held))

    def _find_unseen(self, task: int) -> tuple[list[str], Indices]:
        examples = self._examples("test", task)
        if not self._natural or self._stream.scores_training_set:
            return [], np.full(len(examples), -1)
        return self._natural.unseen(examples)

    def _training_shares(self, task: int) -> Shares:
        return self._pool(task) if self._pooled else self._shares(task)

    def _pool_of(self, task: int) -> Shares:
        shares = self._shares(task)
        positions = np.unique(shares.positions[shares.starts[0] :])
        return Shares(positions, np.zeros(1, np.int64), np.array([len(positions)]))

    def _shares(self, task: int) -> Shares:
        return self._divided(0 if self._stream.keeps_training_images else task)

    def _divide(self, task: int) -> Shares:
        name = self._partition.name
        if name in ("file", "natural") and not self._stream.keeps_training_images:
            raise InputError(
                f'stream.name = "{self._stream_settings.name}" divides each task anew, '
                f'so it cannot follow partition.name = "{name}"'
            )
        if self._natural:
            return Shares.of_owners(
                self._natural.owners("train", self.data.examples("train")), len(self._natural.names)
            )
        if ":" in name:
            examples, mix = self._stream.true_examples(task), self._stream.mix_of(task)
            return flower_shares(self.data, examples, self._partition, self._seed, mix)
        if name == "file":
            return shares_from_file(self.data, self._partition)
        labels = self._stream.true_examples(task).labels
        try:
            return divide(labels, self._partition, numpy_rng(self._seed, "partition", self._stream.mix_of(task)))
        except InputError as error:
            if self._stream.keeps_training_images:
                raise
            raise InputError(f'in task {task} of stream.name = "{self._stream_settings.name}": {error}') from None
