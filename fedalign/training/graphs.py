"""Run a step eagerly at first, then as a graph for each shape of batch that keeps coming."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.training.streams import Captured, LaneStream

# No further shape is captured once the GPU's free memory is under this share of what the process holds.
_FREE_SHARE = 0.25
# Libraries set themselves up in a shape's first run, which capture forbids. The second is watched for read-backs.
EAGER_RUNS = 2


class CaptureError(Exception):
    """The step cannot run as a graph, for the reason given. The clients in flight must be trained again."""


class Graphs:
    """The graphs of `model`'s step on `stream`, which may also draw from `generators`.

    Padding a short last batch would be wrong under BatchNorm, so each size that recurs has a graph of its own.
    """

    def __init__(self, stream: LaneStream, model: nn.Module, generators: Sequence[torch.Generator] = ()) -> None:
        self._stream, self._model, self._generators = stream, model, generators
        self._graphs: dict[Hashable, dict[Hashable, tuple[list[Tensor], Captured]]] = defaultdict(dict)
        self._runs: Counter[Hashable] = Counter()
        self._forms: dict[Hashable, object] = {}
        self._hooks = self._hook_count()
        self._is_full = False
        self.enabled = stream.can_capture
        self.eager_steps = 0
        self._runs_anywhere: Counter[Hashable] = Counter()

    def share_warm_up(self, other: "Graphs") -> None:
        """Share the count of each shape's eager runs with `other`. Libraries set themselves up once a process."""
        self._runs_anywhere = other._runs_anywhere

    def clear(self) -> None:
        """Free every graph now, as when a tensor that they use has been replaced."""
        if self._graphs:
            self._stream.release()
        # A traceback may still hold a variant's table, through the frame of `run`.
        for graphs in self._graphs.values():
            graphs.clear()
        self._graphs.clear()
        self._runs.clear()
        self._is_full = False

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

    def run(
        self, variant: Hashable, function: Callable[..., list[Tensor]], *inputs: Tensor, draws: bool = True
    ) -> list[Tensor]:
        """Return `function(*inputs)`, whose Python-side choices must follow from `variant` and the inputs' shapes.

        Pass `draws=False` if the function is sure to use no global generator.
        """
        if not self._stream.can_capture:
            if draws:
                self._stream.take_generators()
            return function(*inputs)
        shapes, graphs = tuple(tensor.shape for tensor in inputs), self._graphs[variant]
        if self.enabled and shapes in graphs:
            torch._foreach_copy_(graphs[shapes][0], inputs)
        else:
            self._stream.take_generators()
            # Kernels are chosen by alignment too, so an eager step's inputs are fresh tensors, as a graph's are.
            copies, runs = [tensor.clone() for tensor in inputs], self._runs[variant, shapes]
            if graphs:
                # This stream's workspaces exist by now, so the shape alone is new.
                runs = max(runs, self._runs_anywhere[variant, shapes])
            self._runs[variant, shapes] += self.enabled
            self._runs_anywhere[variant, shapes] += self.enabled
            if not self.enabled or not runs or (graphs and not self._has_room()):
                self.eager_steps += 1
                return function(*copies)
            try:
                if runs < EAGER_RUNS:
                    self.eager_steps += 1
                    return self._watched(function, copies)
                graphs[shapes] = copies, self._stream.capture(lambda: function(*copies), self._generators)
            except Exception as error:
                raise CaptureError(str(error).partition("\n")[0] or type(error).__name__) from error
        graphs[shapes][1].replay()
        return [output.clone() for output in graphs[shapes][1].outputs]

    def _has_room(self) -> bool:
        # No graph is dropped to make room: that would free the stream's cuBLAS workspace (pytorch#193402).
        if not self._is_full:
            held, free = self._stream.memory()
            self._is_full = free < _FREE_SHARE * held
        return not self._is_full

    def _watched(self, function: Callable[..., list[Tensor]], inputs: list[Tensor]) -> list[Tensor]:
        draws, numbers = self._stream.host_draws(), self._numbers()
        # transformers reads its attention mask back unless it is being captured. Capture itself refuses any other read.
        with nullcontext() if _uses_transformers(self._model) else self._stream.without_read_backs():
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


class EagerReference:
    """The results of two eager runs of `trial`, which captured steps must match. For `exact` see `disagreement`."""

    def __init__(self, trial: Callable[[], list[Tensor]], *, exact: bool) -> None:
        self._eager, self._again, self._exact = trial(), trial(), exact
        self.repeats = _repeats(self._eager, self._again)

    def require(self, found: list[Tensor], fault: str = "a captured step's result differs from an eager one's") -> None:
        if disagreement(found, self._eager, self._again, self._exact):
            raise CaptureError(fault)


def disagreement(captured: Sequence[Tensor], eager: Sequence[Tensor], again: Sequence[Tensor], exact: bool) -> bool:
    """Whether `captured` results differ from `eager` ones by more than `again`, a second eager run, can explain.

    With `exact`, the values must be equal if the two eager runs agree in every tensor. Agreement in a single tensor is
    not enough, since that can happen by chance.
    """
    exact = exact and _repeats(eager, again)
    for found, expected, repeated in zip(captured, eager, again, strict=True):
        noise = 10 * _distance(repeated, expected) + (0 if exact else 1e-3 * _distance(expected, 0 * expected) + 1e-6)
        if _distance(found, expected) > noise or not torch.equal(found.isfinite(), expected.isfinite()):
            return True
    return False


def _uses_transformers(model: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for layer in model.modules() for kind in type(layer).__mro__)


def _repeats(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return not any(_distance(*pair) for pair in zip(first, second, strict=True))


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first.double() - second.double()).nan_to_num(0, 0, 0).norm())
