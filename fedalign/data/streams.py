"""Task streams. A task is a pure function of (seed, task), so tasks can be visited in any order."""

from dataclasses import replace

import numpy as np

from fedalign.config.data import StreamSettings
from fedalign.data.batching import Examples, stratified_order
from fedalign.data.dataset import Data
from fedalign.data.selection import SPLITS
from fedalign.errors import InputError
from fedalign.seeding import numpy_rng

NOISY_TASKS = 10
FIRST_NOISE = 0.5


class TaskStream:
    """A stream whose tasks are all the same. Each subclass changes something from task to task.

    Attributes:
        max_tasks: How many tasks there are, if they run out.
        keeps_training_images: Every task trains on the same examples, so one partition serves all tasks.
        scores_training_set: The test and validation splits are the training examples.
    """

    max_tasks: int | None = None
    keeps_training_images = True
    scores_training_set = False

    def __init__(self, data: Data, seed: int) -> None:
        self.data, self.seed = data, seed

    def examples(self, split: str, task: int) -> Examples:
        return self.data.examples(split)

    def true_examples(self, task: int) -> Examples:
        """The task's training examples with their true labels, by which a partition divides them."""
        return self.data.examples("train")

    def class_names(self, task: int) -> list[str]:
        return list(self.data.groups)

    def mix_of(self, task: int) -> int:
        """A key for the partition's draws. Tasks with the same key give each client the same mix of classes."""
        return 0

    def smallest_task(self, tasks: int) -> int:
        """Which of the first `tasks` has the fewest training examples."""
        return tasks - 1


class Permuted(TaskStream):
    """Each task permutes the pixels, in the same way in every split. A pixel keeps its channels."""

    def examples(self, split: str, task: int) -> Examples:
        _, height, width = self.data.batcher.stored_shape
        order = numpy_rng(self.seed, "permuted", task).permutation(height * width)
        return replace(self.data.examples(split), pixel_order=order)


class PermutedTokens(TaskStream):
    """Each task permutes the vocabulary, in inputs and targets alike. Padding keeps its id."""

    def examples(self, split: str, task: int) -> Examples:
        assert self.data.tokens
        order = np.arange(self.data.tokens.vocabulary)
        moving = order != self.data.tokens.pad
        order[moving] = numpy_rng(self.seed, "permuted", task).permutation(order[moving])
        return replace(self.data.examples(split), token_order=order)


class PermutedText(PermutedTokens):
    """Each task also draws `size` windows afresh, and is judged on those (Farias and Jozefiak, arXiv 2410.20098)."""

    keeps_training_images = False
    scores_training_set = True

    def __init__(self, data: Data, seed: int, size: int) -> None:
        super().__init__(data, seed)
        if size > data.size("train"):
            raise InputError(f"stream.task_size = {size:,} is more than the {data.size('train'):,} training windows")
        self._size = size

    def examples(self, split: str, task: int) -> Examples:
        if not self.data.size(split):
            return self.data.examples(split)
        windows = numpy_rng(self.seed, "permuted", task, "windows").permutation(self.data.size("train"))
        return super().examples("train", task)[windows[: self._size]]

    def true_examples(self, task: int) -> Examples:
        return self.examples("train", task)


class Shuffled(TaskStream):
    """Each task permutes the class labels."""

    def examples(self, split: str, task: int) -> Examples:
        examples = self.data.examples(split)
        return replace(examples, labels=np.argsort(self._class_of_label(task))[examples.labels])

    def class_names(self, task: int) -> list[str]:
        return [self.data.classes[index] for index in self._class_of_label(task)]

    def _class_of_label(self, task: int) -> list[int]:
        return numpy_rng(self.seed, "shuffled", task).permutation(len(self.data.classes)).tolist()


class RandomLabel(TaskStream):
    """Each task draws random labels. They say nothing of unseen images, so every split is the training set."""

    scores_training_set = True

    def examples(self, split: str, task: int) -> Examples:
        if not self.data.size(split):
            return self.data.examples(split)
        train = self.data.examples("train")
        labels = numpy_rng(self.seed, "random-label", task).integers(0, len(self.data.classes), len(train))
        return replace(train, labels=labels)

    def class_names(self, task: int) -> list[str]:
        return [str(label) for label in range(len(self.data.classes))]


class Noisy(TaskStream):
    """Task t trains on chunk t, in which a share 0.5·(1 − t/9) of the labels is wrong. Held-out labels stay true."""

    max_tasks = NOISY_TASKS
    keeps_training_images = False

    def __init__(self, data: Data, seed: int) -> None:
        super().__init__(data, seed)
        if data.size("train") < NOISY_TASKS:
            raise InputError(f'stream.name = "noisy" needs at least {NOISY_TASKS} training examples, one for each task')
        order = stratified_order(data.examples("train").labels, numpy_rng(seed, "noisy"))
        self._chunks = np.array_split(order, NOISY_TASKS)

    def examples(self, split: str, task: int) -> Examples:
        if split != "train":
            return self.data.examples(split)
        chunk, classes = self.true_examples(task), len(self.data.classes)
        rng = numpy_rng(self.seed, "noisy", task)
        wrong = rng.permutation(len(chunk))[: round(len(chunk) * FIRST_NOISE * (1 - task / (NOISY_TASKS - 1)))]
        labels = chunk.labels.copy()
        labels[wrong] = (labels[wrong] + rng.integers(1, classes, len(wrong))) % classes
        return replace(chunk, labels=labels)

    def true_examples(self, task: int) -> Examples:
        return self.data.examples("train")[self._chunks[task]]


class ClassPairs(TaskStream):
    """A round-robin tournament of the classes: no pair returns until every pair has been seen."""

    keeps_training_images = False

    def __init__(self, data: Data, seed: int) -> None:
        super().__init__(data, seed)
        counts = [np.bincount(data.examples(split).labels, minlength=len(data.classes)) for split in SPLITS]
        usable = np.flatnonzero(np.all([count for count in counts if count.any()], axis=0))
        if len(usable) < 2:
            raise InputError('stream.name = "class-pairs" needs two classes that have examples in every split')
        self._train_counts = counts[0]
        self._classes: list[int] = numpy_rng(seed, "class-pairs").permutation(usable).tolist()

    def examples(self, split: str, task: int) -> Examples:
        examples, (first, second) = self.data.examples(split), self._labelled_pair(task)
        examples = examples[(examples.labels == first) | (examples.labels == second)]
        return replace(examples, labels=(examples.labels == second).astype(np.int64))

    def true_examples(self, task: int) -> Examples:
        return self.examples("train", task)

    def class_names(self, task: int) -> list[str]:
        return [self.data.classes[index] for index in self._labelled_pair(task)]

    def mix_of(self, task: int) -> int:
        return task

    def smallest_task(self, tasks: int) -> int:
        distinct = min(tasks, len(self._classes) * (len(self._classes) - 1) // 2)
        return min(range(distinct), key=lambda task: sum(self._train_counts[index] for index in self._pair(task)))

    def _pair(self, task: int) -> tuple[int, int]:
        """The task's two classes, by the circle method of scheduling a round-robin tournament."""
        count = len(self._classes)
        circle = count - 1 + count % 2
        turn, seat = divmod(task, count // 2)
        seat += count % 2
        return self._classes[(turn + seat) % circle], self._classes[(turn - seat) % circle if seat else -1]

    def _labelled_pair(self, task: int) -> tuple[int, int]:
        first, second = self._pair(task)
        return (second, first) if numpy_rng(self.seed, "class-pairs", task).integers(2) else (first, second)


STREAMS: dict[str, type[TaskStream]] = {
    "none": TaskStream,
    "permuted": Permuted,
    "shuffled": Shuffled,
    "random-label": RandomLabel,
    "noisy": Noisy,
    "class-pairs": ClassPairs,
}


def make_stream(data: Data, settings: StreamSettings, seed: int) -> TaskStream:
    """The stream that `settings` name, in the form that suits `data`."""
    if data.tokens and settings.name == "permuted":
        return PermutedText(data, seed, settings.task_size) if data.is_plain_text else PermutedTokens(data, seed)
    if data.predicts_tokens and settings.name != "none":
        raise InputError(f'stream.name = "{settings.name}" needs classes, which this text lacks; use permuted')
    return STREAMS[settings.name](data, seed)
