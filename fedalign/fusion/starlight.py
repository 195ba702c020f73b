"""Starlight (Sonthalia et al., arXiv 2403.07968): one model with a low barrier to every other."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from fedalign.errors import DivergedError, InputError
from fedalign.fusion.alignment import Aligner
from fedalign.fusion.batchnorm import has_batchnorm, reestimate_batchnorm, without_lone_examples
from fedalign.fusion.ensembles import EnsembleScore, score_members
from fedalign.fusion.mixing import Mixer
from fedalign.fusion.scoring import Batch, Batches, device_of, example_inputs, reusable
from fedalign.fusion.states import State, borrowed
from fedalign.neurons.watching import in_mode
from fedalign.seeding import derive_seed, numpy_rng, seeded_globals
from fedalign.training import objective_of, streams
from fedalign.training.graphs import EAGER_RUNS, CaptureError, EagerReference, Graphs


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
    """Train `model`, freshly initialised, into a star θ, for `epochs`. Returns the `sources`, matched to it.

    Each epoch weight-matches every source to θ and goes through `batches` once. Each batch draws a source s and
    t ~ U(0, 1), and gives `optimizer` (1 − t)·∇L((1 − t)·θ + t·s) + own_loss·∇L(θ). `after_epoch` may be a
    scheduler's `step`. `seed` fixes the draws. BatchNorm is re-estimated on one more pass at the end.
    """
    if not sources or epochs < 1 or not 0 <= own_loss < math.inf:
        raise InputError("a star needs at least one source, at least one epoch, and an own-loss weight of 0 or more")
    batches, device = reusable(batches), device_of(model)
    with borrowed(model, sources) as safe, seeded_globals(seed, "star", "trace"):
        matched = [{name: tensor.to(device) for name, tensor in source.items()} for source in safe]
        first = list(islice(batches, 1))
        aligner = Aligner(model, example_inputs(first))
    set_gradients = _StarGradients(model, own_loss)
    set_gradients.check(matched[0], first[0])
    for epoch in range(1, epochs + 1):
        matched = [aligner.by_weights(model.state_dict(), source, seed).state for source in matched]
        rng = numpy_rng(seed, "star", "draws", epoch)
        with set_gradients.training(derive_seed(seed, "star", "epoch", epoch)):
            for inputs, labels in without_lone_examples(batches) if has_batchnorm(model) else batches:
                set_gradients(matched[rng.integers(len(matched))], rng.random(), inputs, labels)
                optimizer.step()
        if not torch.stack([parameter.isfinite().all() for parameter in model.parameters()]).all():
            raise DivergedError(f"the star's weights stopped being finite in epoch {epoch}; try a lower learning rate")
        if after_epoch is not None:
            after_epoch()
    if has_batchnorm(model):
        with seeded_globals(seed, "star", "statistics"):
            reestimate_batchnorm(model, batches)
    return [aligner.by_weights(model.state_dict(), source, seed).state for source in matched]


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

    Args:
        model: Gives the architecture, and is left as it was.
        batches: The examples to score on.
        samples: How many points to draw, from `seed`.
        calibration: Training batches on which BatchNorm is re-estimated at each point.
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


class _StarGradients:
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
        """The context in which to compute gradients, with the global generators seeded from `seed`."""
        with in_mode(self._model, training=True), self._stream.session():
            self._stream.select()
            self._stream.seed(seed)
            self._stream.take_generators()
            yield

    def check(self, source: State, batch: Batch) -> None:
        """Check that a captured step equals an eager step for `source` on `batch`. If not, say why and stay eager."""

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
