"""Count what each unit does while a model trains, as sums that clients can send and a server can add up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedalign.errors import RunError
from fedalign.neurons.groups import RECTIFIERS, Site, UnitGroup
from fedalign.neurons.tracing import follow
from fedalign.neurons.watching import Watch

SILENT_BELOW = 1e-6
# Below this many values the cost of a tensor call is the call itself, so batches wait and are reduced together.
_SMALL = 1 << 15
_BATCHES_AT_ONCE = 32


class ActivationCounter:
    """Runs `model`'s own forward pass, in whichever mode it is in, and keeps per-unit sums.

    The model is traced on `example_inputs`. In a padded text, the padding's positions count like any others.

    `take()` gives float64 tensors, which pool by addition:

        examples          the number of examples seen
        fired/GROUP       for each unit, the examples on which it fired, at any position and any site
        magnitude/GROUP   for each unit, the sum over examples of its mean absolute activation
    """

    def __init__(self, model: nn.Module, example_inputs: Tensor) -> None:
        self._model = model
        self._example_inputs = example_inputs[:2].clone()
        self._passes = {False: _Pass(follow(model, example_inputs, training=False).groups)}
        self._sizes = {group.name: group.size for group in self._passes[False].groups}
        self._examples = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        """The model's output for `inputs`, whose activations are counted."""
        output, activations = self.observe(inputs)
        self.add(activations, len(inputs))
        return output

    def observe(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The model's output for `inputs`, and the activations to `add`. This call can be captured."""
        return self._current().observe(self._model, inputs)

    def observe_rectified(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The activations to `add`, from each ReLU's `outputs` in order."""
        return [outputs[site.call] for site in self._current().sites]

    def add(self, activations: Sequence[Tensor], examples: int) -> None:
        """Count the `activations` that were observed on a batch of this many `examples`."""
        self._current().add(activations)
        self._examples += examples

    def take(self) -> dict[str, Tensor]:
        """The sums since the last take, on the CPU."""
        return {key: sums.cpu().double() for key, sums in self.take_on_device().items()}

    def take_on_device(self) -> dict[str, Tensor]:
        """As `take`, without waiting for the model's device."""
        sums = {"examples": torch.tensor([self._examples], dtype=torch.float64)}
        for one in self._passes.values():
            one.reduce()
        for name, size in self._sizes.items():
            found = [one.sums.pop(name) for one in self._passes.values() if name in one.sums]
            total = sum(found[1:], found[0]) if found else torch.zeros(2, size, dtype=torch.float64)
            sums[f"fired/{name}"], sums[f"magnitude/{name}"] = total[0].clone(), total[1].clone()
        self._examples = 0
        return sums

    def _current(self) -> "_Pass":
        if self._model.training not in self._passes:
            self._passes[True] = self._training_pass()
        return self._passes[self._model.training]

    def _training_pass(self) -> "_Pass":
        groups = follow(self._model, self._example_inputs, training=True).groups
        found = {group.name: group for group in groups if group.post}
        wanted = [group.name for group in self._passes[False].groups]
        if missing := [name for name in wanted if name not in found]:
            # Left uncounted, they would look dead.
            raise RunError(f"cannot count activations: the units of {', '.join(missing)} are not found in training")
        return _Pass(tuple(found[name] for name in wanted))


class _Pass:
    """The counting for one mode, since a model may call other functions in training."""

    def __init__(self, groups: tuple[UnitGroup, ...]) -> None:
        self.groups = tuple(group for group in groups if group.post and group.has_neurons)
        self.sums: dict[str, Tensor] = {}
        self._waiting: dict[Site, list[Tensor]] = {site: [] for group in self.groups for site in group.post}
        self.sites = list(self._waiting)
        self._batches = 0

    def observe(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        seen: dict[Site, Tensor] = {}
        with Watch(self.sites, lambda site, values: seen.update({site: _per_unit(site, values, len(inputs))})):
            output = model(inputs)
        if len(seen) != len(self.sites):
            raise RunError("cannot count activations: the model's forward pass differs from the one that was traced")
        return output, [seen[site] for site in self.sites]

    def add(self, activations: Sequence[Tensor]) -> None:
        for waiting, values in zip(self._waiting.values(), activations, strict=True):
            waiting.append(values)
        self._batches += 1
        if self._batches == _BATCHES_AT_ONCE or any(values.numel() > _SMALL for values in activations):
            self.reduce()

    def reduce(self) -> None:
        if not self._batches:
            return
        for group in self.groups:
            at_sites = [torch.cat(self._waiting[site]).float() for site in group.post]
            means = at_sites[0] if len(at_sites) == 1 else torch.stack(at_sites).mean(0)
            sums = torch.stack([means.sign().sum(0), means.sum(0)])
            # Apple's GPUs have no float64.
            sums = sums if sums.device.type == "mps" else sums.double()
            self.sums[group.name] = sums + self.sums.get(group.name, 0)
        for waiting in self._waiting.values():
            waiting.clear()
        self._batches = 0


def _per_unit(site: Site, values: Tensor, examples: int) -> Tensor:
    """An (examples, units) matrix of mean absolute activations; zero means silent."""
    # Autograd needs a ReLU's output as it is. Any other tensor may yet be overwritten, as by in-place dropout.
    is_stable = values.requires_grad and site.function == "relu"
    values = values.detach()
    if values.shape[0] != examples:
        values = values.unflatten(0, (examples, -1)).transpose(1, 2)
    if site.activation not in RECTIFIERS:
        values = values.abs()
        values = torch.where(values < SILENT_BELOW, 0, values)
    if values.ndim > 2:
        return values.mean(tuple(range(2, values.ndim)))
    return values.clone() if site.activation in RECTIFIERS and not is_stable else values


@dataclass(frozen=True)
class Activity:
    """What one group's units did, read from a counter's sums or from several clients' sums added up."""

    examples: float
    fired: Tensor
    """For each unit, the number of examples on which it fired."""
    magnitude: Tensor
    """For each unit, its mean absolute activation."""

    @classmethod
    def of(cls, sums: Mapping[str, Tensor], group: str) -> "Activity":
        """Read the group called `group` from a counter's `sums`."""
        examples = float(sums["examples"])
        return cls(examples, sums[f"fired/{group}"].double(), sums[f"magnitude/{group}"].double() / max(examples, 1))

    @property
    def score(self) -> Tensor:
        """ReDo's score: a unit's mean absolute activation over its layer's mean; zero in a silent layer."""
        mean = self.magnitude.mean()
        return self.magnitude / mean if mean > 0 else torch.zeros_like(self.magnitude)
