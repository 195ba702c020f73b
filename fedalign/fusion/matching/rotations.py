"""Weight matching past permutations: Procrustes rotations of a residual stream, and inside attention heads."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedalign.fusion.matching.symmetries import (
    CIRCUITS,
    centred_basis,
    fixing_ones,
    linear_axes,
    map_inside_heads,
    maps_shape,
    nearest_allowed,
    projection,
    rotate_stream,
    scale_ungated,
    stream_rows,
)
from fedalign.fusion.matching.weights import WeightMatcher, better_order, followed_by, unchanged
from fedalign.fusion.states import State
from fedalign.neurons import Axis, Neurons, Permutations, Site, UnitGroup, Watch, permute
from fedalign.neurons.permuting import outputs_of, same_outputs
from fedalign.neurons.watching import in_mode
from fedalign.seeding import torch_rng

MAX_SWEEPS = 30
_SETTLED = 1e-4
# Beside a stream's values, its weights only settle the directions that the batch leaves open.
_WEIGHTS_SHARE = 0.1
# The reference's values at every reader are held at once.
_MOST_POSITIONS = 4_096


@dataclass(frozen=True)
class Freedom:
    """Which of a model's groups may do more than change places."""

    streams: tuple[UnitGroup, ...]
    centred: tuple[UnitGroup, ...]
    """Those of `streams` whose norms subtract the mean, so that a rotation must fix the all-ones vector."""
    circuits: tuple[tuple[UnitGroup, tuple[str, str]], ...]
    """Each group of heads with a pair of its projections between which the basis may change."""
    gated: tuple[UnitGroup, ...]
    """The groups whose units have a factor that may change its sign and scale."""
    permuted: Neurons
    """Every group but `streams`."""
    notes: list[str]


def find_freedom(model: nn.Module, neurons: Neurons, reference: State, other: State, inputs: Tensor) -> Freedom:
    """Apply a random map of each kind to `other`, and keep the kinds that leave its outputs unchanged."""
    expected, generator, like = outputs_of(model, other, inputs), torch_rng(0, "rotation"), inputs.float()

    def orthogonal(*shape: int) -> Tensor:
        return _nearest_orthogonal(torch.randn(*shape, generator=generator).to(like))

    def is_harmless(state: State) -> bool:
        return same_outputs(expected, outputs_of(model, state, inputs))

    def turns(group: UnitGroup, rotation: Tensor) -> bool:
        return is_harmless(rotate_stream(other, group, rotation, reference))

    def maps_inside(group: UnitGroup, circuit: tuple[str, str]) -> bool:
        maps = _nearest_orthogonal(nearest_allowed(group, circuit, orthogonal(*maps_shape(group, circuit))))
        is_mixed = "query" in circuit and group.partners is None
        return not is_mixed and is_harmless(map_inside_heads(other, group, circuit, 2 * maps))

    def scales(group: UnitGroup) -> bool:
        return is_harmless(scale_ungated(other, group, like.new_full((group.size,), -2)))

    every, heads = ([group for group in neurons.free if group.kind == kind] for kind in ("stream", "heads"))
    plain = [one for one in every if one.size > 2 and all(x.conv_groups == 1 and not x.is_statistic for x in one.axes)]
    streams = tuple(one for one in plain if turns(one, fixing_ones(orthogonal(one.size - 1, one.size - 1))))
    centred = tuple(one for one in streams if not turns(one, orthogonal(one.size, one.size)))
    circuits = tuple(pair for pair in itertools.product(heads, CIRCUITS) if maps_inside(*pair))
    gated = tuple(group for group in neurons.free if group.ungated and scales(group))

    notes = [
        f"{group.name} is only permuted, since a rotation changes the outputs; "
        "the usual causes are post-norm blocks and an embedding that is tied to the head"
        for group in every
        if group not in streams
    ]
    notes += [
        f"in {group.name}, the basis between {' and '.join(circuit)} stays as it is, since another changes the outputs"
        for group, circuit in itertools.product(heads, CIRCUITS)
        if (group, circuit) not in circuits
    ]
    if not (every or heads or gated):
        notes.append("the model has no residual stream or attention to rotate, so it is only permuted")
    permuted = replace(neurons, groups=tuple(group for group in neurons.groups if group not in streams))
    return Freedom(streams, centred, circuits, gated, permuted, notes)


def value_products(
    model: nn.Module, freedom: Freedom, reference: State, other: State, inputs: Tensor
) -> dict[UnitGroup, Tensor]:
    """For each stream under RMSNorm, Σ x·yᵀ over the two models' normalised values wherever a layer reads it."""
    sites = {site: group for group in freedom.streams if group not in freedom.centred for site in group.post}
    products: dict[UnitGroup, Tensor] = {}
    held: dict[Site, Tensor] = {}

    def see(site: Site, values: Tensor) -> None:
        rows = values.movedim(1, 0).flatten(1)
        rows = rows[:, torch.randperm(rows.shape[1], generator=torch_rng(0, "positions"))[:_MOST_POSITIONS]].float()
        if site in held:
            products[sites[site]] = products.get(sites[site], 0) + held.pop(site) @ rows.T
        else:
            held[site] = rows

    for state in (reference, other) if sites else ():
        for group in set(sites.values()):
            ones = {axis.tensor: torch.ones_like(state[axis.tensor]) for axis in group.with_role("scale")}
            state = rotate_stream(state, group, torch.eye(group.size).to(state[group.axes[0].tensor]), ones)
        model.load_state_dict(state)
        with in_mode(model, training=False), torch.no_grad(), Watch(sites, see):
            model(inputs)
    return {group: product for group, product in products.items() if product.isfinite().all() and product.any()}


def match_rotations(
    freedom: Freedom, reference: State, other: State, seed: int, values: Mapping[UnitGroup, Tensor] | None = None
) -> tuple[State, Permutations, int]:
    """`other` brought close to `reference`, the permutations among its changes, and the sweeps that it took.

    The streams are first turned to fit the tensors that nothing else moves, such as embeddings. Then permutations,
    the heads' insides and the streams take turns, each solved exactly with the others held. A stream that has
    a product of the models' `values` is fitted to that.
    """
    values = dict(values or {})

    def turned(state: State, group: UnitGroup, axes: list[Axis]) -> State:
        product = _weight_product(state, reference, group, axes)
        if group in values:
            product = values[group] + _WEIGHTS_SHARE * values[group].norm() * normalize(
                product.flatten(), dim=0
            ).view_as(product)
        rotation = _best_rotation(product, is_centred=group in freedom.centred)
        if group in values:
            values[group] = values[group] @ rotation.T
        return rotate_stream(state, group, rotation, reference)

    moving = {axis.tensor for group in freedom.permuted.free for axis in group.axes}
    ungated = replace(
        freedom.permuted, groups=tuple(one for one in freedom.permuted.groups if one not in freedom.gated)
    )
    state, permutations, matcher = other, unchanged(freedom.permuted), WeightMatcher(ungated, reference)
    for group in freedom.streams:
        state = turned(state, group, [axis for axis in group.axes if axis.tensor not in moving])
    distance, sweeps = float("inf"), 0
    while sweeps < MAX_SWEEPS:
        sweeps += 1
        orders = matcher.match(state, seed).permutations
        state = permute(state, freedom.permuted, orders)
        for group in freedom.gated:
            orders[group.name], signs = _signed_order(group, reference, state)
            state = scale_ungated(permute(state, freedom.permuted, {group.name: orders[group.name]}), group, signs)
        permutations = followed_by(permutations, orders)
        for group, circuit in freedom.circuits:
            first, second = (projection(group, part, reference) @ projection(group, part, state).mT for part in circuit)
            state = map_inside_heads(state, group, circuit, _best_maps(group, circuit, first, second))
        for group in freedom.streams:
            state = turned(state, group, list(group.axes))
        before, distance = distance, _distance(reference, state)
        if not distance < (1 - _SETTLED) * before:
            break
    return state, permutations, sweeps


def _best_maps(group: UnitGroup, circuit: tuple[str, str], query_or_value: Tensor, key_or_output: Tensor) -> Tensor:
    """The allowed rotations that best fit these products with the reference, which are given for each query head."""
    shared, own = (key_or_output, query_or_value) if "key" in circuit else (query_or_value, key_or_output)
    count = maps_shape(group, circuit)[0]
    products = shared[:: group.size // count] + own.unflatten(0, (count, -1)).sum(1)
    return _nearest_orthogonal(nearest_allowed(group, circuit, products))


def _signed_order(group: UnitGroup, reference: State, state: State) -> tuple[Tensor, Tensor]:
    """The best order of gated units whose linear factors may each change sign, and those signs in that order."""

    def similarity(axes: list[Axis]) -> Tensor:
        return torch.stack([axis.read(reference[axis.tensor]) @ axis.read(state[axis.tensor]).T for axis in axes]).sum(
            0
        )

    linear = linear_axes(group)
    signed, rows = similarity(linear), torch.arange(group.size)
    gates = similarity([axis for axis in group.axes if axis not in linear and not axis.is_statistic])
    order = better_order(group, gates + signed.abs())
    order = rows if order is None else order
    return order, torch.where(signed[rows, order] < 0, -1, 1).to(signed)


def _weight_product(state: State, reference: State, group: UnitGroup, axes: list[Axis]) -> Tensor:
    product = reference[group.axes[0].tensor].new_zeros(group.size, group.size)
    for axis in axes:
        if axis.role != "scale":
            product += stream_rows(reference, axis) @ stream_rows(state, axis).T
    return product


def _best_rotation(product: Tensor, *, is_centred: bool) -> Tensor:
    if not is_centred:
        return _nearest_orthogonal(product)
    basis = centred_basis(len(product), product)
    return fixing_ones(_nearest_orthogonal(basis.T @ product @ basis))


def _nearest_orthogonal(products: Tensor) -> Tensor:
    """The orthogonal Q with the largest ⟨Q, product⟩ (Schönemann, 1966)."""
    left, _, right = torch.linalg.svd(products.cpu().double())
    return (left @ right).to(products)


def _distance(first: State, second: State) -> float:
    moved = (name for name, tensor in first.items() if tensor.is_floating_point())
    return sum(float((first[name] - second[name]).nan_to_num(0, 0, 0).square().sum()) for name in moved)
