"""Starlight (Sonthalia et al., arXiv 2403.07968): one model with a low barrier to every other."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from fedalign.errors import DivergedError, InputError
from fedalign.fusion.alignment import Aligner
from fedalign.fusion.batchnorm import has_batchnorm, reestimate_batchnorm, without_lone_examples
from fedalign.fusion.ensembles import EnsembleScore, score_members
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.scoring import Batches, device_of, example_inputs, reusable
from fedalign.fusion.states import State, borrowed
from fedalign.neurons.watching import in_mode
from fedalign.seeding import numpy_rng, seeded_globals
from fedalign.training import objective_of


def train_star(
    model: nn.Module,
    sources: Sequence[State],
    batches: Batches,
    optimizer: torch.optim.Optimizer,
    *,
    epochs: int,
    own_loss: float = 0.0,
    seed: int = 0,
    after_epoch: Callable[[], object] | None = None,
) -> list[State]:
    """Train `model`, freshly initialised, into a star θ. Returns the sources, matched to it.

    Each epoch weight-matches every source to θ and goes through `batches` once. Each batch draws a source s and
    t ~ U(0, 1), and gives `optimizer` (1 − t)·∇L((1 − t)·θ + t·s) + own_loss·∇L(θ). `after_epoch` may be a
    scheduler's `step`. BatchNorm is re-estimated on one more pass at the end.
    """
    if not sources or epochs < 1 or not 0 <= own_loss < math.inf:
        raise InputError("a star needs at least one source, at least one epoch, and an own-loss weight of 0 or more")
    batches, device = reusable(batches), device_of(model)
    with borrowed(model, sources) as safe, seeded_globals(seed, "star", "trace"):
        matched = [{name: tensor.to(device) for name, tensor in source.items()} for source in safe]
        aligner = Aligner(model, example_inputs(batches))
    for epoch in range(1, epochs + 1):
        matched = [aligner.by_weights(model.state_dict(), source, seed).state for source in matched]
        rng = numpy_rng(seed, "star", "draws", epoch)
        with in_mode(model, training=True), seeded_globals(seed, "star", "epoch", epoch, device=device):
            for inputs, labels in without_lone_examples(batches) if has_batchnorm(model) else batches:
                inputs, labels = inputs.to(device), labels.to(device)
                model.zero_grad()
                _backward_between(model, matched[rng.integers(len(matched))], rng.random(), inputs, labels)
                if own_loss:
                    (own_loss * objective_of(model)(model, inputs, labels)).backward()
                optimizer.step()
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise DivergedError(f"the star's weights stopped being finite in epoch {epoch}; try a lower learning rate")
        if after_epoch is not None:
            after_epoch()
    if has_batchnorm(model):
        with seeded_globals(seed, "star", "statistics"):
            reestimate_batchnorm(model, batches)
    return [aligner.by_weights(model.state_dict(), source, seed).state for source in matched]


def _backward_between(model: nn.Module, source: State, t: float, inputs: Tensor, labels: Tensor) -> None:
    """Leave (1 − t)·∇L((1 − t)·θ + t·source) in the gradients, and θ in the model."""
    parameters = {name: tensor.detach() for name, tensor in model.named_parameters() if tensor.is_floating_point()}
    star = {name: tensor.clone() for name, tensor in parameters.items()}
    try:
        for name, tensor in parameters.items():
            tensor.lerp_(source[name].to(tensor.dtype), t)
        ((1 - t) * objective_of(model)(model, inputs, labels)).backward()
    finally:
        for name, tensor in parameters.items():
            tensor.copy_(star[name])


def star_ensemble(
    model: nn.Module,
    star: State,
    sources: Sequence[State],
    batches: Batches,
    *,
    samples: int | None = None,
    calibration: Batches | None = None,
    seed: int = 0,
) -> EnsembleScore:
    """Score the star's model average: the mean softmax of points (1 − t)·star + t·s, with s and t drawn uniformly.

    `sources` must be matched to the star, as `train_star` returns them. By default there is a sample for each source,
    so that the cost is that of their plain `ensemble`.
    """
    if not sources:
        raise InputError("a star needs at least one source")
    rng = numpy_rng(seed, "star", "average")
    calibration = None if calibration is None else reusable(calibration)
    with borrowed(model, [star, *sources]) as (centre, *ends):

        def members() -> Iterator[nn.Module]:
            for _ in range(len(ends) if samples is None else samples):
                source, t = ends[rng.integers(len(ends))], rng.random()
                yield Mixer(model, [centre, source], calibration, False).load([1 - t, t])

        return score_members(members(), batches)
