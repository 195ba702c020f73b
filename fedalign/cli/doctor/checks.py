"""Run small federations in every way that must give the same model, and compare what they give."""

import hashlib
import math
import platform
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

from fedalign.errors import explain
from fedalign.seeding import torch_rng
from fedalign.simulation.launch import run
from fedalign.training import hardware
from fedalign.training.cpu import library
from fedalign.util.formats import MISSING, decimal
from fedalign.util.version import VERSION

Settings = dict[str, Any]

_COMMON: Settings = {
    "partition.name": "quantity",
    "partition.alpha": 8.0,
    "strategy.name": "fedpfn",
    "client.batch_size": 64,
    "client.lr": 0.01,
    "eval.every": 0,
    "barrier.every": 0,
    "engine.workers": 0,
    "output.report": False,
}
_IMAGES: Settings = {"data.name": "fedalign.cli.doctor.checks:images", "data.augment": ["crop", "flip"]}
# A batch holds 4,096 tokens. Above 3,072, an embedding's default gradient kernel does not repeat.
_TEXT: Settings = {"data.name": "fedalign.cli.doctor.checks:text", "data.tokens": True, "client.optimizer": "adam"}
MODELS: dict[str, Settings] = {
    "MLP": _IMAGES | {"model.name": "mlp"},
    "CNN": _IMAGES | {"model.name": "cnn", "model.norm": "batch", "model.dropout": 0.2},
    "Plain CNN": _IMAGES | {"model.name": "cnn"},
    "GPT": _TEXT | {"model.name": "gpt", "model.dropout": 0.1},
    "LSTM": _TEXT | {"model.name": "lstm", "model.dropout": 0.1, "model.width": 64},
}
SIZES: dict[str, Settings] = {
    "cuda": {"rounds": 3, "partition.clients": 8, "data.train_size": 4_000, "client.epochs": 2},
    "cpu": {"rounds": 2, "partition.clients": 3, "data.train_size": 400, "client.epochs": 1},
}
# A GPU rounds in another order than a CPU does. Dropout would draw differently too, so only the MLP is compared.
# The C kernels and PyTorch's are held to each other as closely.
_LOSS_TOLERANCE = 0.01
_TRAIN, _TEST = 4_000, 32
_CLASSES, _VOCABULARY, _CONTEXT = 10, 64, 64


@dataclass(frozen=True)
class Check:
    """One model trained one way.

    Attributes:
        digest: A hash of the final model's bytes.
        examples_per_second: The speed of the last round.
        fallback: Why steps that should have been captured ran eagerly.
        kernels: "c" or "pytorch".
        problem: What is wrong; empty if the check passed.
    """

    model: str
    mode: str
    digest: str = ""
    loss: float | None = None
    lanes: int | None = None
    examples_per_second: float | None = None
    fallback: str = ""
    kernels: str = ""
    problem: str = ""


def run_checks(device: str) -> Iterator[Check]:
    """Train each model in each way on `device`, "cuda" or "cpu", and compare each result with that of eager steps."""
    if fault := hardware.gpu_fault():
        yield Check("GPU", "starting CUDA", problem=fault)
    for model, own in MODELS.items():
        settings = _COMMON | SIZES[device] | own | {"engine.device": device}
        one, many = {"engine.lanes": 1}, {"engine.lanes": settings["partition.clients"]}
        eager = _train(model, "eager", settings | one | {"engine.capture": False})
        yield eager
        if device == "cuda":
            yield _compared_with(eager, _train(model, "captured", settings | one))
        yield _compared_with(eager, _train(model, "many lanes", settings | many))
        yield _compared_with(eager, _train(model, "resumed", settings | many | {"rounds": 1}, settings | many))
        if eager.kernels == "c":
            yield _near(eager, _train(model, "without the C kernels", settings | one | {"engine.kernels": "pytorch"}))
        if device == "cuda" and model == "MLP":
            yield _near(eager, _train(model, "on the CPU", settings | {"engine.device": "cpu"}))


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The hardware, and the versions of everything that can change a result."""
    versions: dict[str, Any] = {"fedalign": VERSION, "Python": platform.python_version()}
    versions |= {"PyTorch": str(torch.__version__), "Flower": version("flwr"), "NumPy": version("numpy")}
    if device.type == "cuda":
        versions |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    kernels = f"unavailable: {fault}" if (fault := library.fault()) else f"built for {library.instructions()}"
    return hardware.describe(device) | {"versions": versions, "c_kernels": kernels}


def as_markdown(machine: dict[str, Any], checks: Sequence[Check]) -> str:
    """A table of `checks`, then each fallback and problem, then a verdict."""
    gpus = ", ".join(machine["gpus"]) or "No CUDA GPU in use"
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    lines = [f"{gpus}; {machine['cores']} cores of {machine['cpu']}; {machine['system']}.", f"{versions}."]
    lines += [f"The CPU's C kernels are {machine['c_kernels']}.", ""]
    lines += ["| Model | Trained | Kernels | Lanes | Examples a second | Test loss | Model's digest | Check |"]
    lines += ["|---" * 8 + "|"]
    for check in checks:
        speed = MISSING if check.examples_per_second is None else f"{check.examples_per_second:,}"
        used = check.kernels or MISSING, check.lanes or MISSING
        cells = check.model, check.mode, *used, speed, decimal(check.loss), check.digest or MISSING
        lines.append(f"| {' | '.join(map(str, cells))} | {'**failed**' if check.problem else 'ok'} |")
    notes = [f"- {one.model}, {one.mode}: its steps ran eagerly: {one.fallback}" for one in checks if one.fallback]
    notes += [f"- {one.model}, {one.mode}: {one.problem}" for one in checks if one.problem]
    failed = sum(bool(check.problem) for check in checks)
    verdict = f"{failed} of {len(checks)} checks failed." if failed else f"All {len(checks)} checks passed."
    return "\n".join([*lines, *([""] if notes else []), *notes, "", verdict])


def _train(model: str, mode: str, *stages: Settings) -> Check:
    """Train under the settings of each stage in turn. Each stage resumes the previous stage's run."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            for settings in stages:
                result = run(settings, out=Path(folder), resume=True)
        except Exception as error:
            return Check(model, mode, problem=explain(error))
        digest = hashlib.sha256(result.model_path.read_bytes()).hexdigest()[:12]
    used, last = result.summary["hardware"], result.metrics[-1]
    speed = settings["data.train_size"] * settings["client.epochs"] / last["seconds"]
    fallback = used.get("eager_because", "") if result.config.engine.capture else ""
    return Check(model, mode, digest, last["loss"], used["lanes"], round(speed), fallback, result.summary["kernels"])


def _compared_with(eager: Check, check: Check) -> Check:
    if check.problem or eager.problem or check.digest == eager.digest:
        return check
    return replace(check, problem="its model differs from that of eager steps")


def _near(eager: Check, check: Check) -> Check:
    if check.loss is None or eager.loss is None or math.isclose(check.loss, eager.loss, rel_tol=_LOSS_TOLERANCE):
        return check
    return replace(check, problem=f"its test loss is {check.loss:.4f}, and that of eager steps is {eager.loss:.4f}")


def images() -> tuple[TensorDataset, TensorDataset]:
    """Noise of CIFAR's shape, tinted by its class."""
    rng = torch_rng(0, "doctor", "images")
    labels = torch.arange(_TRAIN + _TEST) % _CLASSES
    tints = torch.randint(64, (_CLASSES, 3, 1, 1), generator=rng, dtype=torch.uint8)
    return _split(
        tints[labels] + torch.randint(192, (len(labels), 3, 32, 32), generator=rng, dtype=torch.uint8), labels
    )


def text() -> tuple[TensorDataset, TensorDataset]:
    """Sequences in which each token is the last plus one, two or three."""
    strides = torch.randint(1, 4, (_TRAIN + _TEST, _CONTEXT + 1), generator=torch_rng(0, "doctor", "text"))
    tokens = strides.cumsum(1) % _VOCABULARY
    return _split(tokens[:, :-1], tokens[:, 1:])


def _split(inputs: torch.Tensor, labels: torch.Tensor) -> tuple[TensorDataset, TensorDataset]:
    return TensorDataset(inputs[:_TRAIN], labels[:_TRAIN]), TensorDataset(inputs[_TRAIN:], labels[_TRAIN:])
