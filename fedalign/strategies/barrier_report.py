"""A barrier report for a Flower app of the user's own, measured on the server."""

import copy
import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fedalign.clients.barriers import BarrierScorer
from fedalign.clients.messages import State, decode, wrap
from fedalign.clients.scoring import Measurement
from fedalign.config import load_config
from fedalign.data.batching import Passes
from fedalign.errors import InputError, explain
from fedalign.fusion import has_batchnorm, score
from fedalign.fusion.calibration import calibration_examples
from fedalign.fusion.scoring import Batch, Batches, device_of, evaluating, reusable
from fedalign.runs import record
from fedalign.runs.checkpoint import write_tensors
from fedalign.runs.folder import status_after, versions
from fedalign.runs.metrics import main_score
from fedalign.runs.resuming import holds_files
from fedalign.runs.summary import Totals, to_json
from fedalign.seeding import numpy_rng, seeded_globals
from fedalign.strategies.barriers import FusionEvaluator
from fedalign.strategies.round import describe
from fedalign.strategies.updates import Round, Update
from fedalign.training import objective_of
from fedalign.training.hardware import true_float32
from fedalign.util.files import write_text

if TYPE_CHECKING:
    from fedalign.strategies.fedavg import FedAvg

_LABEL_KEYS = ("label", "labels", "fine_label", "target", "y")
# These alignments read a few inputs only, to trace the model.
_WITHOUT_TRAINING_DATA = ("none", "weight", "rotation")


class BarrierReport:
    """Scores the global model and measures each round's fusion, in a ServerApp of your own.

    Give it to a strategy as `report=`. It leaves `metrics.jsonl`, `summary.json`, `model.safetensors` and `report.html`
    in the folder `out`, which `fedalign.load_run` and `fedalign report` can read. Measuring changes no training result.

    Args:
        model: The architecture, on the device to measure on. It is copied. A tensor that the clients do not send keeps
            the value that it has here. For a loss other than cross-entropy, give the model an `objective`.
        loader: The test examples, in batches: pairs of inputs and labels, or dicts with one tensor of inputs and a
            "label". The global model is scored on all of them, and barriers on a seeded sample.
        out: A new or empty folder.
        train_loader: Training examples, which BatchNorm's statistics and some alignments need.
        **barrier: Settings of a config's `[barrier]` table, such as `every`, `points`, `pairs` and `align`.
            Here `every` is 1 by default.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        out: str | os.PathLike[str],
        train_loader: Iterable[Any] | None = None,
        **barrier: Any,
    ) -> None:
        if chosen := sorted(barrier.keys() & {"split", "calibration_split"}):
            raise InputError(f"BarrierReport takes no {chosen[0]}: it measures on the examples of its loader")
        self._model, self._path = copy.deepcopy(model), Path(out).expanduser()
        self.pack: Callable[[State], ArrayRecord] = wrap
        self._unsent = copy.deepcopy(self._model.state_dict())
        self._has_accuracy = objective_of(model).has_accuracy
        self._settings: dict[str, Any] = {f"barrier.{key}": value for key, value in ({"every": 1} | barrier).items()}
        self._settings |= {} if self._has_accuracy else {"eval.by": "loss"}
        self._config = load_config(self._settings)
        self._check_folder()
        loader = reusable(loader)
        self._test = Passes(lambda: map(_as_pair, loader))
        self._scorer = self._make_scorer(train_loader)
        # Try the model now, so that a mistake costs no round of training.
        _try_model(self._model, next(iter(self._scorer.examples)))
        self._totals, self._facts = Totals(main_score(self._config).name), dict[str, Any]()
        self._rounds: int | None = None
        self._evaluator: FusionEvaluator | None = None
        self._state: State = {}
        self._began = time.perf_counter()

    @contextmanager
    def recording(self, rounds: int) -> Iterator[None]:
        """Surround a strategy's `rounds` rounds. On leaving, write how they ended, the model and the page."""
        self._check_folder()
        self._rounds, self._began = rounds, time.perf_counter()
        try:
            yield
        except BaseException as error:
            self._write(error)
            raise
        self._write()

    def begin(self, strategy: "FedAvg", current: Round) -> None:
        """Listen to the `current` round of `strategy`, before its replies come in."""
        if current.number == 1:
            self._start(strategy, current)
        self._evaluator, every = None, self._config.barrier.every
        if every and current.cohort and (current.number % every == 0 or current.number == self._rounds):
            self._evaluator = evaluator = FusionEvaluator(self._config, current, task=0)
            current.listeners.append(lambda update: evaluator.add(self._with_own_scores(update)))

    def end(self, strategy: "FedAvg", current: Round, model: State) -> None:
        """Score the `model` that the `current` round made, measure the round's barriers, and log both."""
        line = describe(strategy.round_parts, current, model, {})
        # The clients' own "accuracy" or "loss" would pass for the global model's.
        line |= {key: value for key, value in current.mean_metrics().items() if key == "train_loss"}
        with seeded_globals(0, "barrier report"):
            self._load(model)
            scored = score(self._model, self._test)
            line |= scored.figures if self._has_accuracy else {"loss": scored.loss}
            if self._evaluator and current.accepted:
                line["barrier"] = self._evaluator.measure(self, wrap(model), batchnorm=has_batchnorm(self._model))
        self._state, self._facts["test_examples"] = model, scored.examples
        began, self._began = self._began, time.perf_counter()
        line = {"round": current.number, "seconds": round(self._began - began, 4), **line}
        with (self._path / record.METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(to_json(line))
        self._totals.add(line)
        if self._rounds is None:
            # Another strategy wraps this one, so any round may be the last.
            self._write()
        else:
            self._write_summary("running")

    @true_float32()
    def measure(self, jobs: Sequence[Measurement]) -> list[dict[str, Any]]:
        """Make the measurements that a run of fedalign's own would hand to its nodes."""
        results = []
        for job in jobs:
            start = self._load(decode(job.arrays))
            if job.path_end is None:
                results.append(self._scorer.score(calibrated=job.details.get("calibrated", False)))
            else:
                results.append(self._scorer.path(job.details, start, self._whole(decode(job.path_end))))
        return results

    def _make_scorer(self, train_loader: Iterable[Any] | None) -> BarrierScorer:
        settings, count = self._config.barrier, self._config.barrier.calibration_examples
        if train_loader is None and has_batchnorm(self._model):
            raise InputError("the model has BatchNorm, whose statistics need training examples: pass train_loader=")
        if train_loader is None and settings.align not in _WITHOUT_TRAINING_DATA:
            raise InputError(f"align={settings.align!r} needs training examples: pass train_loader=")
        held_out, size = _sample(self._test, settings.examples + count)
        examples = _batched(held_out[: settings.examples], size)
        training = examples if train_loader is None else _batched(*_sample(map(_as_pair, train_loader), count))
        calibration = calibration_examples(
            self._config, lambda _: len(held_out), lambda _, start, stop: _batched(held_out[start:stop], size)
        )
        return BarrierScorer(self._model, settings, self._config.seed, examples, training, calibration)

    def _start(self, strategy: "FedAvg", current: Round) -> None:
        self._check_folder()
        for name, tensor in current.start.items():
            if name not in self._unsent or self._unsent[name].shape != tensor.shape:
                raise InputError(
                    f"BarrierReport's model has no tensor {name!r} of shape {tuple(tensor.shape)}, which the strategy "
                    "sends; start it from ArrayRecord(model.state_dict())"
                )
        self._config = self._config.model_copy(update={"seed": strategy.seed})
        self._scorer = replace(self._scorer, seed=strategy.seed)
        described = {"strategy": type(strategy).__name__, "model": type(self._model).__name__}
        described |= {
            key: getattr(strategy, key) for key in ("mask_ratio", "fraction", "seed") if hasattr(strategy, key)
        }
        self._facts = {"own_app": described, "parameters": sum(one.numel() for one in self._model.parameters())}
        self._facts["versions"] = versions()
        self._path.mkdir(parents=True, exist_ok=True)
        self._write_summary("running")

    def _check_folder(self) -> None:
        if self._path.is_file() or holds_files(self._path):
            raise InputError(f"{self._path.resolve()} is in use; give BarrierReport a new or empty folder as `out`")

    def _with_own_scores(self, update: Update) -> Update:
        with seeded_globals(0, "barrier report"), true_float32():
            self._load(update.state)
            return replace(update, metrics=self._scorer.own_metrics())

    def _whole(self, state: State) -> State:
        return {name: tensor.to(device_of(self._model), copy=True) for name, tensor in (self._unsent | state).items()}

    def _load(self, state: State) -> State:
        self._model.load_state_dict(whole := self._whole(state))
        return whole

    def _write_summary(self, status: str, error: str | None = None) -> None:
        figures = self._totals.figures()
        settings = self._settings | {"seed": self._config.seed, "rounds": self._rounds or max(1, figures["rounds"])}
        summary = {"format": record.FORMAT, "status": status, "error": error, **figures, **self._facts}
        write_text(self._path / record.SUMMARY_FILE, to_json(summary | {"settings": settings}, indent=2))

    def _write(self, error: BaseException | None = None) -> None:
        """Write the summary, the model and the page, unless no round has begun."""
        from fedalign.report import write_run_report  # Matplotlib takes a second to import

        if not self._facts:
            return
        self._write_summary(status_after(error), explain(error) if isinstance(error, Exception) else None)
        if self._state:
            write_tensors(self._path / record.MODEL_FILE, self._unsent | self._state)
        write_run_report([record.read_run(self._path)], self._path / record.REPORT_FILE)


def _try_model(model: nn.Module, batch: Batch) -> None:
    """Score one batch. Cross-entropy would misread float labels, or give a single output a loss of zero."""
    objective, labels = objective_of(model), batch[1]
    with evaluating(model):
        logits = objective.logits(model(batch[0].to(device_of(model))))
    has_one_class = not labels.is_floating_point() and logits.ndim == labels.ndim + 1 and logits.shape[1:] != (1,)
    if objective.kind == "multiclass" and not has_one_class:
        raise InputError(
            "BarrierReport scores by cross-entropy, which needs a logit for each class and a whole number for each "
            f"label, and got logits of {tuple(logits.shape)} and {labels.dtype} labels of {tuple(labels.shape)}. For "
            "another task, set model.objective to fedalign.training's OneLogit(), MultiLabel() or SquaredError()"
        )
    score(model, [batch])


def _as_pair(batch: Any) -> Batch:
    """The inputs and labels of one of a loader's batches."""
    parts = batch
    if isinstance(batch, Mapping):
        label = next((key for key in _LABEL_KEYS if key in batch), None)
        inputs = [one for key, one in batch.items() if isinstance(one, Tensor) and "label" not in key and key != label]
        parts = [*inputs, batch.get(label)]
    if not isinstance(parts, Sequence) or len(parts) != 2 or not all(isinstance(part, Tensor) for part in parts):
        found = f"a dict of {', '.join(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise InputError(
            f'BarrierReport needs batches of (inputs, labels), or dicts of one tensor and a "label", and got '
            f"{found}. A generator can pick the two: ((batch[...], batch[...]) for batch in loader)"
        )
    return parts[0], parts[1]


def _sample(batches: Batches, count: int) -> tuple[list[Batch], int]:
    """Up to `count` of the examples, in a seeded random order, and the size of the largest batch.

    A loader may be sorted by class, so its first examples would not do.
    """
    rng, largest = numpy_rng(0, "barrier report"), 0

    def examples() -> Iterator[Batch]:
        nonlocal largest
        for inputs, labels in batches:
            largest = max(largest, len(labels))
            yield from ((one.clone(), label.clone()) for one, label in zip(inputs, labels, strict=True))

    with seeded_globals(0, "barrier report"):
        chosen = heapq.nsmallest(count, examples(), key=lambda _: rng.random())
    if not chosen:
        raise InputError("BarrierReport's loader gives no examples")
    return chosen, largest


def _batched(examples: list[Batch], size: int) -> list[Batch]:
    """`examples` in batches of at most `size`. Texts that were padded to different lengths stay apart."""

    def shapes(example: Batch) -> tuple[torch.Size, torch.Size]:
        return example[0].shape, example[1].shape

    batches: list[Batch] = []
    for _, alike in groupby(sorted(examples, key=shapes), shapes):
        inputs, labels = map(torch.stack, zip(*alike, strict=True))
        batches += zip(inputs.split(size), labels.split(size), strict=True)
    return batches
