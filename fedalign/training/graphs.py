"""Run a step eagerly at first, then as a graph for each shape of batch that keeps coming."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.training.streams import Captured, Stream

# Padding a short last batch would be wrong under BatchNorm, so a size that recurs has a graph of its own.
_SHAPES_KEPT = 8
# Libraries set themselves up in a shape's first run, which capture forbids. The second is watched for read-backs.
EAGER_RUNS = 2


class CaptureError(Exception):
    """The step cannot run as a graph, for the reason given. What it was training must start again."""


class Graphs:
    """The graphs of `model`'s step on `stream`, which may also draw from `generators`."""

    def __init__(self, stream: Stream, model: nn.Module, generators: Sequence[torch.Generator] = ()) -> None:
        self._stream, self._model, self._generators = stream, model, generators
        self._graphs: dict[Hashable, dict[Hashable, tuple[list[Tensor], Captured]]] = defaultdict(dict)
        self._runs: Counter[Hashable] = Counter()
        self._forms: dict[Hashable, object] = {}
        self._hooks = self._hook_count()
        self.enabled = stream.can_capture

    def clear(self) -> None:
        """Drop every graph, because a tensor that they use has been replaced."""
        if self._graphs:
            self._stream.release()
        self._graphs.clear()
        self._runs.clear()

    def follow_model(self, variant: Hashable) -> None:
        """Capture afresh if a method has changed a mode, a number or what trains since `variant` last ran."""
        if not self.enabled:
            return
        if self._hook_count() != self._hooks:
            raise CaptureError("a method puts a hook on the model")
        form = self._numbers(), [weight.requires_grad for weight in self._model.parameters()]
        if self._forms.setdefault(variant, form) != form:
            self._forms[variant] = form
            self.clear()

    def run(self, variant: Hashable, function: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
        """`function(*inputs)`. All of its Python-side choices must follow from `variant` and the inputs' shapes."""
        if not self._stream.can_capture:
            self._stream.take_generators()
            return function(*inputs)
        shapes, graphs = tuple(tensor.shape for tensor in inputs), self._graphs[variant]
        if self.enabled and shapes in graphs:
            torch._foreach_copy_(graphs[shapes][0], inputs)
        else:
            self._stream.take_generators()
            # Kernels are chosen by alignment too, so an eager step's inputs are fresh tensors, as a graph's are.
            own, runs = [tensor.clone() for tensor in inputs], self._runs[variant, shapes]
            self._runs[variant, shapes] += self.enabled
            if not self.enabled or not runs or len(graphs) == _SHAPES_KEPT:
                return function(*own)
            try:
                if runs < EAGER_RUNS:
                    return self._watched(function, own)
                graphs[shapes] = own, self._stream.capture(lambda: function(*own), self._generators)
            except Exception as error:
                raise CaptureError(str(error).partition("\n")[0] or type(error).__name__) from error
        replay, outputs = graphs[shapes][1]
        replay()
        return [output.clone() for output in outputs]

    def _watched(self, function: Callable[..., list[Tensor]], inputs: list[Tensor]) -> list[Tensor]:
        draws, numbers = self._stream.host_draws(), self._numbers()
        with self._stream.without_read_backs():
            outputs = function(*inputs)
        if self._stream.host_draws() != draws:
            raise CaptureError("the step draws random numbers on the host")
        if changed := [name for name, value in self._numbers().items() if numbers.get(name, value) != value]:
            raise CaptureError(f"the step changes the Python number {changed[0]}")
        return outputs

    def _hook_count(self) -> int:
        parts = [vars(module) for module in self._model.modules()]
        on_modules = [hooks for part in parts for name, hooks in part.items() if name.endswith("_hooks")]
        on_weights = [weight._backward_hooks or () for weight in self._model.parameters()]
        return sum(map(len, on_modules + on_weights))

    def _numbers(self) -> dict[str, Any]:
        return {
            f"{prefix}.{name}".lstrip("."): repr(value)
            for prefix, module in self._model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float)
        }


def disagreement(captured: Sequence[Tensor], eager: Sequence[Tensor], again: Sequence[Tensor], exact: bool) -> bool:
    """Whether `captured` results differ from `eager` ones by more than `again`, a second eager run, can explain."""

    def distance(first: Tensor, second: Tensor) -> float:
        return float((first.double() - second.double()).nan_to_num(0, 0, 0).norm())

    for found, expected, repeated in zip(captured, eager, again, strict=True):
        noise = 10 * distance(repeated, expected) + (0 if exact else 1e-3 * distance(expected, 0 * expected) + 1e-6)
        if distance(found, expected) > noise or not torch.equal(found.isfinite(), expected.isfinite()):
            return True
    return False
