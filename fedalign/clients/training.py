"""One client's local training."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from fedalign.clients.terms import Term
from fedalign.config.training import ClientSettings
from fedalign.experiment import trainable
from fedalign.training.dense import DenseBackprop
from fedalign.training.freezing import Freezer
from fedalign.training.optimizers import LocalOptimizer

if TYPE_CHECKING:
    from fedalign.neurons import ActivationCounter

Batch = tuple[Tensor, Tensor]
_TALLY_EVERY = 64


@dataclass(frozen=True)
class Plan:
    steps: int
    lr: float
    terms: Sequence[Term] = ()
    freezer: Freezer | None = None
    counter: "ActivationCounter | None" = None


class Tally:
    """Loss and accuracy on each batch before its step, summed on the device so that no step waits for it."""

    def __init__(self) -> None:
        self._waiting: list[Batch] = []
        self._sums: list[Tensor] = []
        self._examples = 0

    def add(self, scores: Tensor, labels: Tensor) -> None:
        self._waiting.append((scores.detach(), labels))
        if len(self._waiting) == _TALLY_EVERY:
            self._reduce()

    def means(self) -> tuple[float, float]:
        self._reduce()
        loss, correct = torch.stack(self._sums).cpu().double().sum(0).tolist()
        return loss / self._examples, correct / self._examples

    def _reduce(self) -> None:
        if self._waiting:
            scores, labels = (torch.cat(parts) for parts in zip(*self._waiting, strict=True))
            loss = cross_entropy(scores, labels, reduction="sum")
            self._sums.append(torch.stack([loss, (scores.argmax(1) == labels).sum().to(loss.dtype)]))
            self._examples += len(labels)
            self._waiting.clear()


class Trainer:
    """Trains a resident model in place, with a fresh optimiser state for every client."""

    def __init__(
        self, model: nn.Module, settings: ClientSettings, *, bfloat16: bool = False, dense: DenseBackprop | None = None
    ) -> None:
        self._model, self._bfloat16, self._dense = model, bfloat16, dense
        self.weights = trainable(model)
        self._optimizer = LocalOptimizer(list(self.weights.values()), settings)

    def train(self, batches: Iterable[Batch], plan: Plan) -> tuple[float, float]:
        """Take the plan's steps. Returns the mean loss and the online accuracy."""
        self._model.train()
        freezer, remaining, tally = plan.freezer, iter(batches), Tally()
        switch = freezer.switch_step(plan.steps) if freezer else None
        for phase, steps in enumerate([switch, plan.steps - switch] if switch else [plan.steps]):
            self._optimizer.clear()
            if freezer:
                freezer.hold(reverse=phase == 1)
            with torch.no_grad():
                for inputs, labels in islice(remaining, steps):
                    tally.add(self._step(inputs, labels, plan), labels)
            for term in plan.terms:
                term.end_phase(steps, freezer.free if freezer else {})
        return tally.means()

    def _step(self, inputs: Tensor, labels: Tensor, plan: Plan) -> Tensor:
        scores = self._backpropagate(inputs, labels, plan.counter)
        for term in plan.terms:
            for name, weight in self.weights.items():
                if weight.grad is not None:
                    term.add_gradient(name, weight, weight.grad)
        self._optimizer.step(plan.lr)
        if plan.freezer:
            plan.freezer.restore()
        for weight in self.weights.values():
            weight.grad = None
        return scores

    def _backpropagate(self, inputs: Tensor, labels: Tensor, counter: "ActivationCounter | None") -> Tensor:
        if self._dense:
            scores, rectified = self._dense(inputs, labels)
            if counter:
                counter.count_rectified(rectified)
            return scores
        precision = torch.autocast(inputs.device.type, torch.bfloat16) if self._bfloat16 else nullcontext()
        with torch.enable_grad():
            with precision, _lone_example(self._model) if len(labels) == 1 else nullcontext():
                scores = (self._model if counter is None else counter)(inputs).float()
            cross_entropy(scores, labels).backward()
        return scores


@contextmanager
def _lone_example(model: nn.Module) -> Iterator[None]:
    """A BatchNorm layer that sees one value per channel has no variance to use, so it takes its running statistics."""
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.training]

    def choose_mode(layer: nn.Module, inputs: Any) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    hooks = [layer.register_forward_pre_hook(choose_mode) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True
