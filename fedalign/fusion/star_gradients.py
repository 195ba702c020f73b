"""Starlight's gradient, as a captured graph where the device allows it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fedalign.fusion.scoring import Batch, device_of
from fedalign.fusion.states import State, borrowed
from fedalign.neurons.watching import in_mode
from fedalign.training import objective_of, streams
from fedalign.training.graphs import EAGER_RUNS, CaptureError, EagerReference, Graphs


class StarGradients:
    """Sets the gradients of `model`, θ, to (1 − t)·∇L((1 − t)·θ + t·source) + `own_loss`·∇L(θ)."""

    def __init__(self, model: nn.Module, own_loss: float) -> None:
        self._model, self._own_loss, self._device = model, own_loss, device_of(model)
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.is_floating_point()}
        self._source = [torch.empty_like(weight) for weight in self._weights.values()]
        self._trained: list[Tensor] = []
        self._stream = streams.new_stream(self._device)
        self._graphs = Graphs(self._stream, model)

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        """The context to call it in, with the global generators seeded from `seed`."""
        with in_mode(self._model, training=True), self._stream.session():
            self._stream.select()
            self._stream.seed(seed)
            self._stream.take_generators()
            yield

    def check(self, source: State, batch: Batch) -> None:
        """Hold a captured step to an eager one, for `source` on `batch`. If that fails, say why and stay eager."""

        def trial(t: float, captured: bool) -> list[Tensor]:
            self._graphs.enabled = captured
            with self.training(0):
                return self._run(source, t, *batch)

        if not self._stream.can_capture:
            return
        with borrowed(self._model, []):
            try:
                eager = EagerReference(partial(trial, 0.25, False), exact=torch.backends.cudnn.deterministic)
                for _ in range(EAGER_RUNS + 1):
                    trial(0.75, True)
                eager.require(trial(0.25, True))
            except CaptureError as error:
                self._stream = streams.new_stream(self._device)
                self._graphs.clear()
                self._graphs = Graphs(self._stream, self._model)
                self._stay_eager(error)

    def __call__(self, source: State, t: float, inputs: Tensor, labels: Tensor) -> None:
        try:
            gradients = self._run(source, t, inputs, labels)
        except CaptureError as error:
            self._stay_eager(error)
            gradients = self._run(source, t, inputs, labels)
        for weight, gradient in zip(self._trained, gradients, strict=True):
            weight.grad = gradient

    def _stay_eager(self, error: CaptureError) -> None:
        self._graphs.enabled = False
        logging.getLogger("fedalign").warning("The star's steps run eagerly, which is slower: %s", error)

    def _run(self, source: State, t: float, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        torch._foreach_copy_(self._source, [source[name] for name in self._weights])
        shares = [torch.full((), share, dtype=self._source[0].dtype, device=self._device) for share in (t, 1 - t)]
        return self._graphs.run(None, self._gradients, inputs.to(self._device), labels.to(self._device), *shares)

    def _gradients(self, inputs: Tensor, labels: Tensor, t: Tensor, rest: Tensor) -> list[Tensor]:
        model, objective = self._model, objective_of(self._model)
        weights = [weight.detach() for weight in self._weights.values()]
        star = [weight.clone() for weight in weights]
        model.zero_grad()
        try:
            for weight, source in zip(weights, self._source, strict=True):
                weight.lerp_(source, t.to(weight.dtype))
            (rest * objective(model, inputs, labels)).backward()
        finally:
            torch._foreach_copy_(weights, star)
        if self._own_loss:
            (self._own_loss * objective(model, inputs, labels)).backward()
        self._trained = [weight for weight in self._weights.values() if weight.grad is not None]
        return [weight.grad for weight in self._trained if weight.grad is not None]
