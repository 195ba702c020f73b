"""Run small federations in every way that must give the same model, and compare what they give."""

import hashlib
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedalign.errors import explain
from fedalign.simulation.launch import run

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
_IMAGES: Settings = {"data.name": "fedalign.cli.doctor.samples:images", "data.augment": ["crop", "flip"]}
# A batch holds 4,096 tokens. Above 3,072, an embedding's default gradient kernel does not repeat.
_TEXT: Settings = {"data.name": "fedalign.cli.doctor.samples:text", "data.tokens": True, "client.optimizer": "adam"}
MODELS: dict[str, Settings] = {
    "MLP": _IMAGES | {"model.name": "mlp"},
    "CNN": _IMAGES | {"model.name": "cnn", "model.norm": "batch", "model.dropout": 0.2},
    "GPT": _TEXT | {"model.name": "gpt", "model.dropout": 0.1},
    "LSTM": _TEXT | {"model.name": "lstm", "model.dropout": 0.1, "model.width": 64},
}
SIZES: dict[str, Settings] = {
    "cuda": {"rounds": 3, "partition.clients": 8, "data.train_size": 4_000, "client.epochs": 2},
    "cpu": {"rounds": 2, "partition.clients": 3, "data.train_size": 400, "client.epochs": 1},
}
# A GPU rounds in another order than a CPU does. Dropout would draw differently too, so only the MLP is compared.
_CPU_TOLERANCE = 0.01


@dataclass(frozen=True)
class Check:
    """One model trained one way.

    Attributes:
        digest: Of the final model's bytes.
        examples_per_second: In the last round.
        fallback: Why steps that should have been captured ran eagerly.
        problem: What is wrong; empty if the check passed.
    """

    model: str
    mode: str
    digest: str = ""
    loss: float | None = None
    lanes: int | None = None
    examples_per_second: float | None = None
    fallback: str = ""
    problem: str = ""


def run_checks(device: str) -> Iterator[Check]:
    """Train each model in each way on `device`, "cuda" or "cpu", and hold the results to those of eager steps."""
    for model, own in MODELS.items():
        settings = _COMMON | SIZES[device] | own | {"engine.device": device}
        one, many = {"engine.lanes": 1}, {"engine.lanes": settings["partition.clients"]}
        eager = _train(model, "eager", settings | one | {"engine.capture": False})
        yield eager
        if device == "cuda":
            yield _held_to(eager, _train(model, "captured", settings | one))
        yield _held_to(eager, _train(model, "many lanes", settings | many))
        yield _held_to(eager, _train(model, "resumed", settings | many | {"rounds": 1}, settings | many))
        if device == "cuda" and model == "MLP":
            yield _near(eager, _train(model, "on the CPU", settings | {"engine.device": "cpu"}))


def _train(model: str, mode: str, *stages: Settings) -> Check:
    """Each of `stages` resumes the one before."""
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
    return Check(model, mode, digest, last["loss"], used["lanes"], round(speed), fallback)


def _held_to(eager: Check, check: Check) -> Check:
    if check.problem or eager.problem or check.digest == eager.digest:
        return check
    return replace(check, problem="its model differs from that of eager steps")


def _near(eager: Check, check: Check) -> Check:
    if check.loss is None or eager.loss is None or math.isclose(check.loss, eager.loss, rel_tol=_CPU_TOLERANCE):
        return check
    return replace(check, problem=f"its test loss is {check.loss:.4f}, and the GPU's is {eager.loss:.4f}")
