"""Small data and models, which tests name by import path as a user would."""

import os
import signal
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fedalign
from tests.models.first_weights import with_first_weights

ROOT = Path(__file__).resolve().parents[1]

BASE = {
    "rounds": 3,
    "data.name": "tests.toys:blobs",
    "partition.name": "quantity",
    "partition.clients": 4,
    "partition.alpha": 4.0,
    "model.name": "mlp",
    "model.width": 16,
    "strategy.name": "fedavg",
    "client.epochs": 1,
    "client.batch_size": 8,
    "barrier.every": 0,
    "barrier.points": 3,
    "barrier.examples": 30,
    "barrier.calibration_examples": 30,
    "engine.workers": 0,
    "engine.device": "cpu",
    "output.report": False,
}

# What is most likely to differ between engines or after a resume, all at once.
DEMANDING = {
    "model.name": "tests.toys:normalised_convnet",
    "data.augment": ["flip"],
    "strategy.name": "fedpnu",
    "local.name": ["scaffold"],
    "strategy.aggregator": "fedadam",
    "strategy.fraction": 0.75,
    "reset.name": "redo",
    "reset.redo.tau": 0.8,
}


def config(*changes):
    merged = dict(BASE)
    for change in changes:
        merged |= change
    return fedalign.load_config(merged)


def run(out, *changes, resume=False):
    return fedalign.run(with_first_weights(config(*changes)), out=out, resume=resume)


def weights(result):
    return load_file(result.model_path)


def client_weights(result):
    files = (result.path / "clients").glob("client-*.safetensors")
    return {int(file.stem.split("-")[1]): load_file(file) for file in files}


def without_times(metrics):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in metrics]


def assert_same(first, second):
    assert first.model_path.read_bytes() == second.model_path.read_bytes()
    assert without_times(first.metrics) == without_times(second.metrics)


def bits(tensor):
    return tensor.detach().contiguous().view(torch.int32)


def blobs():
    generator = torch.Generator().manual_seed(0)
    centres = torch.rand(3, 1, 6, 6, generator=generator)

    def split(count):
        labels = torch.arange(count) % 3
        images = centres[labels] + 0.3 * torch.randn(count, 1, 6, 6, generator=generator)
        return TensorDataset((images.clamp(0, 1) * 255).to(torch.uint8), labels)

    return split(120), split(60)


def normalised_convnet(num_classes):
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(64, 8),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.Linear(8, num_classes),
    )


class Awkward(nn.Module):
    """Tied weights, a `view` after a convolution, and parameters that are unused or do not train."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.second.weight = self.first.weight
        self.head = nn.Linear(32, num_classes)
        self.unused = nn.Parameter(torch.ones(3))
        self.conv.bias.requires_grad_(False)
        self.register_buffer("floor", torch.tensor(float("-inf")))

    def forward(self, images):
        features = self.conv(images).view(len(images), -1)
        return self.head(self.second(self.first(features).relu()).relu()).clamp(min=self.floor)


class Faulty(nn.Linear):
    """Commits the fault named in the file `$TOY_FAULT`, in the one training step that first finds the file."""

    def __init__(self, num_classes):
        super().__init__(36, num_classes)

    def forward(self, images):
        if self.training and "TOY_FAULT" in os.environ:
            _commit_fault(Path(os.environ["TOY_FAULT"]))
        return super().forward(images.flatten(1))


def _commit_fault(file):
    try:
        fault = file.rename(file.with_suffix(".taken")).read_text()
    except FileNotFoundError:
        return
    if fault == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(600)
    if fault == "memory":
        torch.empty(1 << 60)
    raise ValueError("a fault in the model")
