"""Where a barrier comes from: the loss layer by layer, and over the plane through three models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fedalign.errors import InputError
from fedalign.fusion.batchnorm import load_calibrated
from fedalign.fusion.scoring import Batches, device_of, example_inputs, reusable, score
from fedalign.fusion.states import State, borrowed, combine, interpolate
from fedalign.neurons.watching import in_mode

_MARGIN = 0.15
_FLAT = 1e-4


@dataclass(frozen=True)
class Plane:
    """A loss grid: `loss[row][column]` is at (x[column], y[row]). Coordinates are L2 distances between parameters."""

    x: list[float]
    y: list[float]
    loss: list[list[float]]
    corners: list[tuple[float, float]]
    """Where the three models lie."""


def layer_barriers(
    model: nn.Module, start: State, end: State, batches: Batches, *, calibration: Batches | None = None
) -> dict[str, float]:
    """For each layer, the rise in loss when it alone is set to the two models' mean, averaged over both models.

    A layer is a module with parameters, together with any normalisation that runs next. The model is not traced.
    `model`, `start`, `end`, `batches` and `calibration` are as in `path_curve`.
    """
    batches = reusable(batches)
    calibration = None if calibration is None else reusable(calibration)
    with borrowed(model, [start, end]) as ends:
        middle = interpolate(ends[0], ends[1], 0.5)

        def mean_loss(names: list[str]) -> float:
            states = [state | {name: middle[name] for name in names} for state in ends]
            return sum(score(load_calibrated(model, state, calibration), batches).loss for state in states) / 2

        own, layers = mean_loss([]), layer_tensors(model, example_inputs(batches))
        return {layer: mean_loss(names) - own for layer, names in layers.items()}


def layer_tensors(model: nn.Module, inputs: Tensor) -> dict[str, list[str]]:
    """Each layer's tensors, under every name that they have."""
    aliases: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases.setdefault(id(tensor), []).append(name)
    layers: dict[str, list[str]] = {}
    names: list[str] = []
    for prefix, module in _in_order_of_use(model, inputs):
        if parameters := [tensor for tensor in module.parameters(recurse=False) if id(tensor) in aliases]:
            if not layers or any(tensor.dim() > 1 for tensor in parameters):
                names = layers[prefix or type(model).__name__] = []
            for tensor in (*parameters, *module.buffers(recurse=False)):
                names += aliases.pop(id(tensor), [])
    return layers


def _in_order_of_use(model: nn.Module, inputs: Tensor) -> list[tuple[str, nn.Module]]:
    """The named modules as a forward pass reaches them. One that is never called follows the one declared before it."""
    calls: dict[int, int] = {}

    def note(module: nn.Module, _: object) -> None:
        calls.setdefault(id(module), len(calls))

    # A hook for all modules, because TorchScript ones refuse their own.
    with register_module_forward_pre_hook(note), in_mode(model, training=False), torch.no_grad():
        model(inputs.to(device_of(model)))
    places, place = {}, 0
    for name, module in model.named_modules():
        place = places[name] = calls.get(id(module), place)
    return sorted(model.named_modules(), key=lambda entry: places[entry[0]])


def loss_plane(
    model: nn.Module, states: Sequence[State], batches: Batches, *, points: int = 11, calibration: Batches | None = None
) -> Plane | None:
    """Measure the loss on a grid in the plane through three models. Returns None if they lie on one line.

    Args:
        model: The architecture. It is not changed.
        states: The three models' states.
        batches: The (inputs, labels) pairs to score on.
        points: The number of points along each side of the grid, which surrounds the three models.
        calibration: Training batches on which BatchNorm statistics are re-estimated at every point.
    """
    if len(states) != 3 or points < 2:
        raise InputError(f"a plane needs 3 models and at least 2 points a side, not {len(states)} and {points}")
    batches = reusable(batches)
    calibration = None if calibration is None else reusable(calibration)
    with borrowed(model, states) as states:
        names = [name for name, _ in model.named_parameters()]
        base, side, far = (_squared_distance(states[a], states[b], names) for a, b in ((0, 1), (0, 2), (1, 2)))
        length = math.sqrt(base)
        across = (base + side - far) / (2 * length) if length else 0.0
        height = math.sqrt(max(side - across**2, 0))
        if min(length, height) <= _FLAT * math.sqrt(max(base, side)):
            return None

        def loss_at(x: float, y: float) -> float:
            third = y / height
            second = (x - third * across) / length
            state = combine(states, [1 - second - third, second, third])
            return score(load_calibrated(model, state, calibration), batches).loss

        xs, ys = _around(min(0, across), max(length, across), points), _around(0, height, points)
        return Plane(xs, ys, [[loss_at(x, y) for x in xs] for y in ys], [(0.0, 0.0), (length, 0.0), (across, height)])


def _squared_distance(first: State, second: State, names: list[str]) -> float:
    return sum(float((first[name].cpu().double() - second[name].cpu().double()).square().sum()) for name in names)


def _around(low: float, high: float, points: int) -> list[float]:
    margin = _MARGIN * (high - low)
    return np.linspace(low - margin, high + margin, points).tolist()
