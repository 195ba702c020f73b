"""The figures that explain a loss of plasticity, measured on one model and a fixed sample."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedalign.config.plasticity import DiagnosticsSettings
from fedalign.diagnostics.curvature import batch_size, differentiating, gradient, gradient_gram, hessian, parameters_of
from fedalign.errors import InputError
from fedalign.neurons import ActivationCounter, Activity, Neurons, Watch
from fedalign.neurons.tracing import follow
from fedalign.neurons.watching import in_mode
from fedalign.seeding import seeded_globals
from fedalign.training import objective_of

MAX_CURVATURE_PARAMETERS = 2_000
_BATCH = 128
RANK_THRESHOLD = 0.99


class Rank(NamedTuple):
    rank: int
    most: int
    """The highest rank that a matrix of this shape can have."""


def diagnose(model: nn.Module, inputs: Tensor, labels: Tensor, settings: DiagnosticsSettings) -> dict[str, Any]:
    """Measure a model's weight and gradient norms, its shares of dead and dormant units, and its effective ranks.

    A figure that cannot be measured on this model is left out, with a warning that says why.

    Args:
        model: It is run in evaluation mode, and is not changed.
        inputs: The examples, of which the first `settings.examples` are used.
        labels: Their labels.
        settings: The config's `diagnostics` section.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
        >>> model[0].bias.data = torch.tensor([-9.0, 9.0, 9.0, 9.0])  # the first unit never fires
        >>> diagnose(model, torch.eye(2), torch.arange(2), DiagnosticsSettings())["dead"]
        0.25
    """
    everything = list(model.parameters())
    # A model kept only for scoring may have gradients switched off throughout.
    parameters = [parameter for parameter in everything if parameter.requires_grad] or everything
    device = everything[0].device
    inputs, labels = inputs[: settings.examples].to(device), labels[: settings.examples].to(device)
    ranks: dict[str, Rank | None] = {}
    with torch.no_grad(), in_mode(model, training=False), seeded_globals(0, "diagnostics", device=device):
        size = batch_size(model, inputs, labels, _BATCH)
        figures: dict[str, Any] = {
            "weight_norm": float(torch.nn.utils.get_total_norm(everything)),
            "gradient_norm": _gradient_norm(model, parameters, inputs, labels, size),
        }
        try:
            neurons = follow(model, inputs, training=False)
        except InputError as error:
            warnings.warn(f"diagnostics leave out dead units, feature rank and curvature rank: {error}", stacklevel=1)
        else:
            figures |= _idle_shares(model, neurons, inputs, settings.dormant_tau, size)
            if "feature" in settings.ranks and neurons.layers:
                ranks["feature"] = rank_of(_features(model, neurons, inputs, labels, size))
            if "curvature" in settings.ranks and neurons.layers:
                ranks["curvature"] = _curvature_rank(model, neurons, inputs, labels)
        if "fisher" in settings.ranks:
            ranks["fisher"] = _fisher_rank(model, parameters, inputs, labels)
    for name, rank in ranks.items():
        if rank is not None:
            figures |= {f"{name}_rank": rank.rank, f"{name}_rank_share": rank.rank / rank.most}
    return figures


def _gradient_norm(model: nn.Module, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor, size: int) -> float:
    total = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    with differentiating(model, parameters):
        for batch, answers in zip(inputs.split(size), labels.split(size), strict=True):
            total += gradient(objective_of(model)(model, batch, answers, "sum"), parameters)
    return float(total.norm()) / max(1, int(objective_of(model).count(labels)))


def _idle_shares(model: nn.Module, neurons: Neurons, inputs: Tensor, tau: float, size: int) -> dict[str, Any]:
    """The shares of dead units, which never fire, and of dormant units, whose ReDo score is at most τ."""
    counter = ActivationCounter(model, inputs)
    for batch in inputs.split(size):
        counter(batch)
    sums = counter.take()
    counted = [group.name for group in neurons.groups if group.post and group.has_neurons]
    activities = {name: Activity.of(sums, name) for name in counted}
    if not activities:
        return {}
    flags = {
        "dead": {name: activity.fired == 0 for name, activity in activities.items()},
        "dormant": {name: activity.score <= tau for name, activity in activities.items()},
    }
    figures: dict[str, Any] = {}
    for kind, by_layer in flags.items():
        figures[kind] = float(torch.cat(list(by_layer.values())).double().mean())
        figures[f"{kind}_by_layer"] = {name: float(idle.double().mean()) for name, idle in by_layer.items()}
    return figures


def _features(model: nn.Module, neurons: Neurons, inputs: Tensor, labels: Tensor, size: int) -> Tensor:
    """What the classifier reads, a row for each example, or for each token or pixel that has a target."""
    rows: list[Tensor] = []
    for batch in inputs.split(size):
        with Watch([neurons.layers[-1].inputs], lambda _, values: rows.append(values.clone())):
            model(batch)
    values = torch.cat(rows)
    if labels.ndim == 1 or labels.is_floating_point():
        return values.flatten(1)
    values = values.movedim(1, -1).flatten(0, -2)
    # A segmenter may enlarge its logits after its classifier.
    return values[labels.flatten() >= 0] if len(values) == labels.numel() else values


def _curvature_rank(model: nn.Module, neurons: Neurons, inputs: Tensor, labels: Tensor) -> Rank | None:
    layers = neurons.layers[-2:]
    size = sum(parameter.numel() for parameter in parameters_of(model, layers))
    if not 0 < size <= MAX_CURVATURE_PARAMETERS:
        warnings.warn(
            f"diagnostics leave out the curvature rank: {' and '.join(layer.name for layer in layers)} have {size:,} "
            f"parameters, and the limit is {MAX_CURVATURE_PARAMETERS:,}. Use a narrower model, or read the Fisher rank "
            'and take "curvature" out of diagnostics.ranks',
            stacklevel=1,
        )
        return None
    return rank_of(hessian(model, layers, inputs, labels), symmetric=True)


def _fisher_rank(model: nn.Module, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor) -> Rank | None:
    found = rank_of(gradient_gram(model, parameters, inputs, labels), symmetric=True)
    return found and Rank(found.rank, min(found.most, sum(parameter.numel() for parameter in parameters)))


def effective_rank(singular_values: Tensor) -> int:
    """The fewest singular values that hold 99% of their sum (Lewandowski et al., arXiv 2312.00246)."""
    totals = singular_values.double().sort(descending=True).values.cumsum(0)
    return int((totals < RANK_THRESHOLD * totals[-1]).sum()) + 1 if totals[-1] > 0 else 0


def rank_of(matrix: Tensor, *, symmetric: bool = False) -> Rank | None:
    """The effective rank of `matrix`, or None if the matrix is not finite."""
    if not matrix.isfinite().all():
        return None
    matrix = matrix.cpu().float()
    values = torch.linalg.eigvalsh(matrix).abs() if symmetric else torch.linalg.svdvals(matrix)
    return Rank(effective_rank(values), len(values))
