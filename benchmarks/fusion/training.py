"""Train the models that the measurements share, and print their tables."""

import argparse
import hashlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedalign.config.data import DataSettings
from fedalign.config.model import ModelSettings
from fedalign.data import Data, load_data
from fedalign.fusion import load_checkpoint
from fedalign.fusion.states import State, snapshot
from fedalign.models import build_model
from fedalign.seeding import seeded_globals, torch_rng

Batch = tuple[Tensor, Tensor]


@cache
def _data(name: str) -> Data:
    return load_data(DataSettings(name=name))


@cache
def _tensors(name: str, split: str) -> Batch:
    data = _data(name)
    return next(data.batches(split, data.size(split)))


class Shuffled:
    """The training set, in a new order on every pass."""

    def __init__(self, examples: Batch, batch_size: int, seed: int) -> None:
        self._examples, self._batch_size, self._seed, self._epoch = examples, batch_size, seed, 0

    def __iter__(self) -> Iterator[Batch]:
        inputs, labels = self._examples
        self._epoch += 1
        for rows in torch.randperm(len(labels), generator=torch_rng(self._seed, self._epoch)).split(self._batch_size):
            yield inputs.index_select(0, rows), labels[rows]


@dataclass(frozen=True)
class Recipe:
    """SGD with momentum 0.9 and weight decay 1e-4, on a cosine schedule, with no augmentation."""

    data: str
    model: ModelSettings
    epochs: int
    lr: float
    batch_size: int = 128

    def build(self, seed: int = 0) -> nn.Module:
        data = _data(self.data)
        with seeded_globals(seed, "initialisation"):
            return build_model(self.model, data.input_shape, len(data.classes))

    def batches(self, split: str, limit: int | None = None) -> list[Batch]:
        inputs, labels = _tensors(self.data, split)
        return list(zip(inputs[:limit].split(250), labels[:limit].split(250), strict=True))

    def shuffled(self, seed: int) -> Shuffled:
        return Shuffled(_tensors(self.data, "train"), self.batch_size, seed)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), self.lr, momentum=0.9, weight_decay=1e-4, fused=True)

    def trained(self, seed: int, folder: Path | None) -> State:
        """The seed fixes the initialisation and the batches. With a folder, a model is trained only once."""
        model = self.build(seed)
        if folder is None:
            return self._train(model, seed)
        file = folder / f"{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}-{seed}.safetensors"
        if not file.exists():
            folder.mkdir(parents=True, exist_ok=True)
            state = {name: tensor.contiguous() for name, tensor in self._train(model, seed).items()}
            safetensors.torch.save_file(state, file)
        return load_checkpoint(file, model)

    def _train(self, model: nn.Module, seed: int) -> State:
        optimizer, batches = self.optimizer(model), self.shuffled(seed)
        steps = self.epochs * -(-_data(self.data).size("train") // self.batch_size)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        layout = torch.contiguous_format if self.model.name == "mlp" else torch.channels_last
        for _ in range(self.epochs):
            for inputs, labels in batches:
                optimizer.zero_grad()
                functional.cross_entropy(model(inputs.contiguous(memory_format=layout)), labels).backward()
                optimizer.step()
                schedule.step()
        return snapshot(model)


WIDE_MLP = Recipe("mnist", ModelSettings(name="mlp", depth=3, width=512), epochs=10, lr=0.1)
DEEP_MLP = Recipe("mnist", ModelSettings(name="mlp", depth=7, width=128), epochs=3, lr=0.1)
NARROW_VGG = Recipe("cifar10", ModelSettings(name="vgg11", width=8), epochs=2, lr=0.05)
RESNET20 = Recipe("cifar10", ModelSettings(name="resnet20"), epochs=1, lr=0.1)


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--models", type=Path, help="a folder that keeps trained models between runs")
    return arguments


def spread(values: Sequence[float], digits: int = 3, scale: float = 1) -> str:
    """The mean ± the sample standard deviation."""
    mean = f"{scale * statistics.fmean(values):.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ± {scale * statistics.stdev(values):.{digits}f}"


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
