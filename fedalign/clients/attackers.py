"""Which clients attack, and the labels that `label-flip` has them train on."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from fedalign.config import Config
from fedalign.errors import InputError
from fedalign.seeding import numpy_rng
from fedalign.training.lane import LaneTask


def attackers(config: Config, clients: int) -> frozenset[int]:
    """Choose the attackers among the `clients`. A larger `attack.share` keeps a smaller share's attackers."""
    attack = config.attack
    if attack.name == "none" or config.strategy.name == "centralised":
        return frozenset()
    count = int(attack.share * clients + 0.5)
    if attack.share and not count:
        raise InputError(f"attack.share = {attack.share:g} of {clients} clients is no client; raise it, or set it to 0")
    return frozenset(numpy_rng(config.seed, "attackers").permutation(clients)[:count].tolist())


def with_flipped_labels(task: LaneTask, classes: int) -> LaneTask:
    """Return `task` with each label y replaced by K − 1 − y, in its batches and in its class counts."""

    def batches(steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, labels in task.batches(steps):
            # A negative label marks a position of a text that has no target.
            yield inputs, (classes - 1 - labels).where(labels >= 0, labels)

    return replace(task, batches=batches, class_counts=lambda: task.class_counts().flip(0))
