"""`fedalign.clients.training`, on the one step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import nn

from fedalign.compat.terms import Term
from fedalign.config.training import ClientSettings
from fedalign.data.batching import Batch
from fedalign.methods import LocalMethod, Needs, Step
from fedalign.neurons import ActivationCounter
from fedalign.training.dense import DenseBackprop
from fedalign.training.freezing import Freezer
from fedalign.training.tally import Tally


@dataclass(frozen=True)
class Plan:
    steps: int
    lr: float
    terms: Sequence[Term] = ()
    freezer: Freezer | None = None
    counter: ActivationCounter | None = None


class _Terms(LocalMethod):
    needs = Needs()

    def gradients(self, step: Step) -> None:
        for term in step.context["terms"]:
            for name, gradient in step.gradients.items():
                term.add_gradient(name, step.weights[name], gradient)


class Trainer:
    def __init__(
        self, model: nn.Module, settings: ClientSettings, *, bfloat16: bool = False, dense: DenseBackprop | None = None
    ) -> None:
        self._step = Step(model, settings, bfloat16=bfloat16, dense=dense)
        self.weights = self._step.weights

    @torch.no_grad()
    def train(self, batches: Iterable[Batch], plan: Plan) -> tuple[float, float]:
        step, remaining, tally = self._step, iter(batches), Tally()
        step.model.train()
        step.freezer, step.counter = plan.freezer, plan.counter
        step.lr.fill_(plan.lr)
        step.attach([(_Terms(), {"terms": plan.terms})])
        for steps in step.phases(plan.steps):
            for inputs, labels in islice(remaining, steps):
                step.note(tally, step.take(inputs, labels), labels)
            for term in plan.terms:
                term.end_phase(steps, step.free)
        return tally.means()
