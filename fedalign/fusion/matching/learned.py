"""Learn every symmetry at once, by gradient descent on the loss near the midpoint (Theus et al., arXiv 2506.22712)."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedalign.fusion.batchnorm import batch_statistics
from fedalign.fusion.matching.heads import _allowed, _maps_shape
from fedalign.fusion.matching.midpoint import Midpoint
from fedalign.fusion.matching.orders import better_order, unchanged
from fedalign.fusion.matching.rotations import Freedom
from fedalign.fusion.matching.symmetries import _scale_ungated, fixing_ones, map_inside_heads, mix_units, rotate_stream
from fedalign.fusion.states import State
from fedalign.neurons import Permutations, permute
from fedalign.neurons.permuting import call_with
from fedalign.seeding import numpy_rng
from fedalign.training import objective_of

LEARNED_STEPS = 500
_BATCH = 32
_RATE, _ORDER_RATE = 0.02, 0.06
_AROUND_THE_MIDPOINT = (0.4, 0.6)


class _Maps:
    """The unknowns, all of which start at no change. Exponentials keep a map a rotation, or invertible."""

    def __init__(self, freedom: Freedom, state: State) -> None:
        self._freedom, self._state = freedom, state
        like = next(tensor for tensor in state.values() if tensor.is_floating_point())
        sides = [group.size - (group in freedom.centred) for group in freedom.streams]
        self._turns = [like.new_zeros(side, side) for side in sides]
        norms = (axis.tensor for group in freedom.streams for axis in group.with_role("scale"))
        self._gains = {name: torch.zeros_like(state[name]) for name in norms}
        self._insides = {pair: like.new_zeros(_maps_shape(*pair)) for pair in freedom.circuits}
        self._scales = {group: like.new_zeros(group.size) for group in freedom.gated}
        units = [group for group in freedom.permuted.free if group.kind != "heads"]
        self._scores = {group: torch.eye(group.size).to(like) for group in units}
        self.orders = unchanged(freedom.permuted)

    def optimizer(self) -> torch.optim.Optimizer:
        smooth = [*self._turns, *self._gains.values(), *self._insides.values(), *self._scales.values()]
        scores = list(self._scores.values())
        for tensor in smooth + scores:
            tensor.requires_grad_()
        return torch.optim.Adam([{"params": smooth, "lr": _RATE}, {"params": scores, "lr": _ORDER_RATE}])

    def state(self) -> State:
        """The model under the present maps. A permutation passes its gradient straight through to its scores."""
        state = self._state
        for group, scale in self._scales.items():
            state = _scale_ungated(state, group, scale.exp())
        for group, scores in self._scores.items():
            order = self.orders[group.name]
            if (better := better_order(group, scores.detach().cpu()[:, order])) is not None:
                order = self.orders[group.name] = order[better]
            if not torch.is_grad_enabled() or any(axis.conv_groups > 1 for axis in group.axes):
                state = permute(state, self._freedom.permuted, {group.name: order})
            else:
                state = mix_units(state, group, torch.eye(group.size)[order].to(scores) + (scores - scores.detach()))
        for (group, circuit), inside in self._insides.items():
            state = map_inside_heads(state, group, circuit, _allowed(group, circuit, inside).matrix_exp())
        gains = {name: self._state[name] * change.exp() for name, change in self._gains.items()}
        for group, turn in zip(self._freedom.streams, self._turns, strict=True):
            rotation = (turn - turn.T).matrix_exp()
            state = rotate_stream(state, group, fixing_ones(rotation) if len(turn) < group.size else rotation, gains)
        return state


def learn_symmetries(
    midpoint: Midpoint, freedom: Freedom, steps: int, seed: int, after_step: Callable[[], None] = lambda: None
) -> tuple[State, Permutations]:
    """The other model of `midpoint` under the learned maps, and their permutations; or as it is, if that is better."""
    model, maps, rng = midpoint.model, _Maps(freedom, midpoint.other), numpy_rng(seed, "learned")
    inputs, labels = (torch.cat(parts) for parts in zip(*midpoint.batches, strict=True))
    optimizer, objective = maps.optimizer(), objective_of(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = torch.from_numpy(rng.permutation(len(inputs))[:_BATCH]).to(inputs.device)
        with batch_statistics(model), torch.enable_grad():
            mixed = _between(midpoint.reference, maps.state(), rng.uniform(*_AROUND_THE_MIDPOINT), model)
            loss = objective.loss(objective.logits(call_with(model, mixed, inputs[rows])), labels[rows])
            unknowns = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            optimizer.zero_grad()
            loss.backward(inputs=unknowns)
        if loss.isfinite():
            optimizer.step()
            schedule.step()
        after_step()
    with torch.no_grad():
        learned = maps.state()
    after = Midpoint(model, midpoint.neurons, midpoint.reference, learned, midpoint.batches)
    return (learned, maps.orders) if after.loss({}) < midpoint.loss({}) else (midpoint.other, {})


def _between(start: State, end: State, alpha: float, model: torch.nn.Module) -> dict[str, Tensor]:
    return {name: start[name].lerp(end[name], alpha) for name, _ in model.named_parameters(remove_duplicate=False)}
