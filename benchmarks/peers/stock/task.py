"""What both peers share: the job's description, the models, the data and the optimiser."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

WARM_UP_STEPS = 1


@dataclass(frozen=True)
class Job:
    model: str
    clients: int
    per_round: int
    batch_size: int
    timed_rounds: int
    lr: float
    momentum: float
    weight_decay: float
    device: str
    tuned: bool
    data_file: str
    initial_file: str
    model_file: str
    result_file: str

    @classmethod
    def read(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text()))


class CNN(nn.Module):
    """Its layers have the names of fedalign's `cnn`, so one checkpoint loads into both."""

    def __init__(self, pool_first: bool = False) -> None:
        super().__init__()
        self.pool_first = pool_first
        self.conv1 = nn.Conv2d(3, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.conv3 = nn.Conv2d(64, 64, 3)
        self.fc1 = nn.Linear(64 * 4 * 4, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        for conv in (self.conv1, self.conv2):
            x = relu(max_pool2d(conv(x), 2)) if self.pool_first else max_pool2d(relu(conv(x)), 2)
        return self.head(relu(self.fc1(relu(self.conv3(x)).flatten(1))))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(3 * 32 * 32, 200)
        self.fc2 = nn.Linear(200, 200)
        self.head = nn.Linear(200, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(relu(self.fc2(relu(self.fc1(x.flatten(1))))))


def make_model(name: str, tuned: bool = False) -> nn.Module:
    if name == "mlp":
        return MLP()
    if name != "cnn":
        # fedalign's ResNets are the usual ones, with no tricks to leave out.
        from fedalign import load_config
        from fedalign.models import build_model

        model = build_model(load_config({"model.name": name}).model, (3, 32, 32), 10)
        return model.to(memory_format=torch.channels_last) if tuned else model
    return CNN(pool_first=True).to(memory_format=torch.channels_last) if tuned else CNN()


def initial_model(job: Job) -> nn.Module:
    model = make_model(job.model, job.tuned)
    model.load_state_dict(torch.load(job.initial_file, weights_only=True))
    return model


def make_optimizer(parameters: Iterable[Tensor], lr: float, *, job: Job) -> torch.optim.SGD:
    return torch.optim.SGD(parameters, lr, job.momentum, weight_decay=job.weight_decay, fused=job.tuned or None)


@functools.cache
def training_set(path: str, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Normalised float32 images and their labels. On a CPU, processes share one mapping of the file."""
    images, labels = torch.load(path, weights_only=True, mmap=True)
    images.sum()  # Touch every page now, so that no timed round has to.
    return images.to(device), labels.to(device)


def shuffled_share(job: Job, client: int, *, warm_up: bool) -> Tensor:
    """The indices of a client's examples, in a new order."""
    size = len(training_set(job.data_file, job.device)[1]) // job.clients
    indices = client * size + torch.randperm(size)
    return indices[: WARM_UP_STEPS * job.batch_size] if warm_up else indices


def write_result(job: Job, state: dict[str, Tensor], marks: list[float], examples: list[int]) -> None:
    """`marks` are the Unix times of the first round's start and of every round's end; `examples` are per round."""
    torch.save({name: tensor.cpu() for name, tensor in state.items()}, job.model_file)
    seconds = [end - start for start, end in pairwise(marks)]
    # The harness ends the run once this file exists, so it must appear whole.
    draft = Path(job.result_file).with_suffix(".draft")
    draft.write_text(json.dumps({"first_round_at": marks[0], "seconds": seconds, "examples": examples}))
    draft.rename(job.result_file)
