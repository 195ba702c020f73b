"""How much worse a mixture of models is than the models (Li et al., arXiv 2402.01342), and where that arises."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fedalign.errors import InputError
from fedalign.fusion.batchnorm import load_calibrated
from fedalign.fusion.calibration import CalibrationExamples, raw_and_calibrated_scores
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.scoring import Batches, Score, device_of, example_inputs, reusable, score
from fedalign.fusion.states import State, borrowed, combine, interpolate, normalised
from fedalign.neurons.watching import in_mode
from fedalign.training.metrics import Metrics

_MARGIN = 0.15
_FLAT = 1e-4


@dataclass(frozen=True)
class Barrier:
    """The `loss` and `accuracy` barriers that `fusion_barrier` returns. Positive means worse than the parts."""

    loss: float
    accuracy: float


@dataclass(frozen=True)
class Curve:
    """The `loss` and `accuracy` at each of `alphas` on the path w(α) = (1 − α)·w₁ + α·w₂.

    A metric's chord is the straight line between its values at the two ends.
    """

    alphas: list[float]
    loss: list[float]
    accuracy: list[float]
    calibrated: "Curve | None" = None
    """The same path with the logits calibrated at every point, if `path_curve` was given `calibrate_on`."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """The values of any other metrics along the path, by name."""

    @property
    def figures(self) -> dict[str, list[float]]:
        """The loss, the accuracy and the `metrics` along the path, by name."""
        return {"loss": self.loss, "accuracy": self.accuracy, **self.metrics}

    def metric_figures(self, name: str, sign: int) -> tuple[float, float, float]:
        """The barrier of the metric `name`, its mean at the ends, and its value at α = ½.

        The barrier is the most by which the metric is worse than its chord, in the metric's own units. `sign` is 1 if
        higher is better, and otherwise −1.
        """
        values = self.metrics[name]
        barrier = np.max(sign * np.subtract(self._chord(values), values))
        return float(barrier) + 0, (values[0] + values[-1]) / 2, values[self.alphas.index(0.5)]

    @property
    def loss_barrier(self) -> float:
        """The loss's largest rise, max over α of L(w(α)) − chord. NaN if a loss is NaN or an end's is infinite."""
        return float(np.max(self._loss_gaps()))

    @property
    def accuracy_barrier(self) -> float:
        """The accuracy's largest relative drop, max over α of 1 − A(w(α)) / chord. A zero chord counts as no drop."""
        if math.isnan(self.accuracy[0]):
            return math.nan
        pairs = zip(self.accuracy, self._chord(self.accuracy), strict=True)
        return max([0.0, *(1 - accuracy / chord for accuracy, chord in pairs if chord > 0)])

    @property
    def midpoint_loss_gap(self) -> float:
        """L(w(½)) − chord, which is negative where the midpoint beats the ends."""
        return self._loss_gaps()[self.alphas.index(0.5)]

    @property
    def midpoint_accuracy(self) -> float:
        """The accuracy at α = ½."""
        return self.accuracy[self.alphas.index(0.5)]

    @property
    def end_accuracy(self) -> float:
        """The mean of the two models' own accuracies."""
        return (self.accuracy[0] + self.accuracy[-1]) / 2

    def _chord(self, values: list[float]) -> list[float]:
        first, last = values[0], values[-1]
        return [last if alpha == 1 else first + alpha * (last - first) for alpha in self.alphas]

    def _loss_gaps(self) -> list[float]:
        if not (math.isfinite(self.loss[0]) and math.isfinite(self.loss[-1])):
            return [math.nan] * len(self.loss)
        return [loss - chord for loss, chord in zip(self.loss, self._chord(self.loss), strict=True)]


def path_alphas(points: int) -> list[float]:
    """Evenly spaced points, the ends included, and the midpoint if it is not among them."""
    if points < 2:
        raise InputError(f"a path needs at least 2 points, not {points}")
    return sorted({index / (points - 1) for index in range(points)} | {0.5})


def _curve(alphas: list[float], scores: Sequence[Score]) -> Curve:
    metrics = {name: [each.metrics[name] for each in scores] for name in scores[0].metrics}
    return Curve(alphas, [each.loss for each in scores], [each.accuracy for each in scores], metrics=metrics)


def path_curve(
    model: nn.Module,
    start: State,
    end: State,
    batches: Batches,
    *,
    points: int = 11,
    calibration: Batches | None = None,
    repair: bool = False,
    calibrate_on: CalibrationExamples | None = None,
    metrics: Metrics | None = None,
) -> Curve:
    """Measure loss and accuracy along the straight line between two states.

    Args:
        model: The architecture. It is not changed.
        start: The state at α = 0.
        end: The state at α = 1.
        batches: The (inputs, labels) pairs to score on.
        points: The number of evenly spaced points, ends included. An even count gets the midpoint too.
        calibration: Training batches on which BatchNorm statistics are re-estimated at every point, ends included.
            Without them the statistics are interpolated, which overstates the barrier.
        repair: Apply REPAIR at every point between the ends. Needs `calibration`.
        calibrate_on: Held-out batches, or "halves", as in `calibrated_score`. A temperature and class biases are then
            fitted at every point, ends included, and the result's `calibrated` is that curve. It stays None if there
            are no such examples, or the model is no classifier under cross-entropy.
        metrics: More to measure at every point, uncalibrated. Metrics of generated text are left out.

    Examples:
        >>> import torch
        >>> start, end = {"weight": torch.eye(2)}, {"weight": -torch.eye(2)}
        >>> curve = path_curve(nn.Linear(2, 2, bias=False), start, end, [(torch.eye(2), torch.arange(2))], points=3)
        >>> curve.alphas, [round(loss, 2) for loss in curve.loss]
        ([0.0, 0.5, 1.0], [0.31, 0.69, 1.31])
    """
    alphas, batches = path_alphas(points), reusable(batches)
    fitted = list(calibrate_on) if isinstance(calibrate_on, Iterator) else calibrate_on
    with borrowed(model, [start, end]) as ends:
        mixer = Mixer(model, ends, calibration, repair)
        mixtures = (mixer.load([1 - alpha, alpha]) for alpha in alphas)
        scores = [raw_and_calibrated_scores(mixture, batches, fitted, metrics) for mixture in mixtures]
    curve, calibrated = _curve(alphas, [raw for raw, _ in scores]), [each for _, each in scores if each]
    return replace(curve, calibrated=_curve(alphas, calibrated)) if calibrated else curve


def fusion_barrier(fused: Score, parts: Sequence[Score], weights: Sequence[float]) -> Barrier:
    """How much worse a fused model scores than its parts: L(Σλw) − Σλ·L(w), and 1 − A(Σλw) / Σλ·A(w).

    Both are negative where the fused model beats its parts. If the parts' accuracy is zero, the accuracy barrier is
    0 when the fused model's is too, and otherwise NaN.

    Args:
        fused: The fused model's score.
        parts: The score of each model that went into it.
        weights: A weight for each part. Scaled to sum to one, they are λ.

    Examples:
        >>> parts = [Score(loss=1.0, accuracy=0.75, examples=100), Score(loss=2.0, accuracy=0.25, examples=100)]
        >>> fusion_barrier(Score(loss=2.0, accuracy=0.25, examples=100), parts, weights=[1, 1])
        Barrier(loss=0.5, accuracy=0.5)
    """
    shares = [(share, part) for share, part in zip(normalised(weights, len(parts)), parts, strict=True) if share]
    loss = sum(share * part.loss for share, part in shares)
    accuracy = sum(share * part.accuracy for share, part in shares)
    if accuracy == 0:
        return Barrier(fused.loss - loss, math.nan if fused.accuracy else 0.0)
    return Barrier(fused.loss - loss, 1 - fused.accuracy / accuracy)


def metric_fusion_barrier(
    name: str, sign: int, fused: Score, parts: Sequence[Score], weights: Sequence[float]
) -> float:
    """How much worse `fused` is than its `parts` by the metric `name`, in its own units. `sign` is as in `Curve`."""
    shares = zip(normalised(weights, len(parts)), parts, strict=True)
    return sign * (sum(share * part.metrics[name] for share, part in shares if share) - fused.metrics[name])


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
