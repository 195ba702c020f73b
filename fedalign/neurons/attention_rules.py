"""Tracing rules for attention, whose heads move as wholes.

On the way into attention a layer's outputs are cut into pieces, which no layout describes. Each entry instead carries
the range of the units that it was made from, and that tells which rows a head owns. Rotary positions widen the range to
a pair, and a norm of the queries widens it to a whole head.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedalign.neurons.groups import Axis, Part
from fedalign.neurons.ledger import Call, Draft, NotUnderstoodError, Pieces, Rule, Segment, UnitLayout, require

_PARTS: tuple[Part, ...] = ("query", "key", "value")
_MOVES = "view reshape flatten unflatten permute transpose unbind split chunk narrow getitem squeeze unsqueeze expand"
_MOVES += " repeat_interleave"
_ENTRYWISE = "contiguous clone float neg square rsqrt sqrt pow add radd sub rsub mul rmul div true_divide"
_CASTS, _JOINS, _NORMS = ("to", "type", "type_as"), ("cat", "concat", "stack"), ("rms_norm", "layer_norm", "normalize")


def fused_attention(call: Call) -> UnitLayout:
    """`scaled_dot_product_attention`, on tensors of (examples, heads, positions, width)."""
    heads = _heads(call, {part: pieces_of(call, call.arg(at, part)) for at, part in enumerate(_PARTS)})
    bias = call.arg(3, "attn_mask")
    if bias is not None and bias.is_floating_point() and bias.ndim > 2 and bias.shape[-3] > 1 and bias.stride(-3):
        for layout in filter(None, (heads, call.layout_of(bias))):
            call.ledger.hold(layout, "attention adds a bias of its own to each head, as in T5")
    return heads


def written_attention(call: Call) -> UnitLayout:
    """The two products of attention that is written out: queries by keys, and then weights by values."""
    first, second = call.arg(0, "input"), pieces_of(call, call.arg(1, "other"))
    weights = call.layout_of(first)
    if weights is not None and weights.dim == 1 and weights.is_heads:
        return _heads(call, {"value": second}, weights.segments[0].draft)
    require(second is not None and second.low.ndim == 4)
    return _heads(call, {"query": pieces_of(call, first), "key": second and second.mapped(lambda part: part.mT)})


def attention_module(call: Call) -> UnitLayout:
    """`nn.MultiheadAttention`, which is one call."""
    ledger, dim, width, count = call.ledger, len(call.input_shape) - 1, call.args[3], call.args[4]
    packed, packed_bias, key_bias, _, _, _, weight, bias = call.args[5:13]
    name, output_name = ledger.name_of(packed), ledger.name_of(weight)
    if name is None or output_name is None or key_bias is not None:
        raise NotUnderstoodError
    heads = ledger.new(dim, count, name.removesuffix("_weight"), kind="heads").segments[0].draft
    for at, part in enumerate(_PARTS):
        read = call.layout_of(call.args[at])
        require(read is None or read.dim == dim)
        ledger.claim(packed, 1, "outgoing", read or ledger.fixed(dim, width))
        axis = Axis(name, 0, "incoming", count, at * width, width // count, part=part)
        heads.axes.append(axis)
        if bias_name := ledger.name_of(packed_bias):
            heads.axes.append(replace(axis, tensor=bias_name, role="bias"))
    written = ledger.new(dim, width, output_name.removesuffix(".weight"), kind="stream")
    ledger.claim(weight, 1, "outgoing", UnitLayout(dim, (Segment(heads, width // count),)))
    ledger.claim(weight, 0, "incoming", written)
    ledger.claim(bias, 0, "bias", written)
    return written


def _heads(call: Call, parts: dict[Part, Pieces | None], heads: Draft | None = None) -> UnitLayout:
    """Add the rows of the layers that make `parts` to the group `heads`, or to a new group of heads."""
    found = {part: pieces for part, pieces in parts.items() if pieces is not None}
    require(len(found) == len(parts))
    rows = {part: _rows(call, pieces) for part, pieces in found.items()}
    count = heads.size if heads else found["query"].low.shape[1]
    shared = {own["size"] for part, own in rows.items() if part != "query"}
    shared |= {axis.size for axis in heads.axes if axis.part == "key"} if heads else set()
    require(len(shared) == 1 and count % min(shared) == 0 and (heads is not None or rows["query"]["size"] == count))
    if heads is None:
        heads = call.ledger.new(1, count, found["query"].draft.name, kind="heads").segments[0].draft
        heads.limits += [(groups, True) for groups in shared if groups < count]
        heads.partners = _partners(found["query"])
    for part, pieces in found.items():
        for writer in call.ledger.joined_with(pieces.draft):
            writer.is_divided = True
            heads.axes += [replace(axis, part=part, **rows[part]) for axis in writer.axes]  # type: ignore[arg-type]
    return UnitLayout(1, (Segment(heads),))


def _rows(call: Call, pieces: Pieces) -> dict[str, int]:
    """Where the heads lie in their layer, as an `Axis` has it.

    Every head must be made in the same way from one run of the layer's outputs, and the runs must be consecutive.
    Under grouped queries, each run of keys or values may be repeated for several heads.
    """
    draft, low, high, met = pieces
    # A layer and its LoRA adapter write the same units.
    roles = {axis.role for writer in call.ledger.joined_with(draft) for axis in writer.axes}
    require(low.ndim == 4 and bool(draft.name) and not roles - {"incoming", "bias"})
    count, width, offset = low.shape[1], low.shape[3], int(low.min())
    size = len(low[0, :, 0, 0].unique())
    require(count % size == 0 and int(high[:, 0].max()) == offset + width - 1)
    starts = (torch.arange(count) // (count // size) * width).view(-1, 1, 1)
    require(all(bool((part == part[:, :1]).all()) for part in (low - starts, high - starts, met)))
    return {"size": size, "offset": offset, "block": width}


def _partners(query: Pieces) -> tuple[int, ...] | None:
    """For each of a head's rows, the row that it was mixed with on the way to attention. See `UnitGroup`."""
    offset, rows = query.low.min(), torch.arange(query.low.shape[3])
    low, high = query.low[:, 0].amin((0, 1)) - offset, query.high[:, 0].amax((0, 1)) - offset
    partners = rows.clone()
    partners[low], partners[high] = high, low
    in_pairs = partners[low].equal(high) and partners[high].equal(low)
    if not in_pairs or not torch.cat([low, high]).unique().equal(rows):
        return None
    return () if partners.equal(rows) else tuple(partners.tolist())


ATTENTION_RULES: dict[str, Rule] = {
    "scaled_dot_product_attention": fused_attention,
    "matmul": written_attention,
    "multi_head_attention_forward": attention_module,
}


def pieces_of(call: Call, tensor: Tensor) -> Pieces | None:
    """What `tensor` is made from, if that is the outputs of one layer."""
    layout = call.layout_of(tensor)
    if layout is None or not layout.is_plain or layout.segments[0].activated or layout.is_heads:
        return call.ledger.pieces.get(id(tensor))
    units = torch.arange(tensor.shape[layout.dim]).view(-1, *[1] * (tensor.ndim - 1 - layout.dim)).expand(tensor.shape)
    return Pieces(layout.segments[0].draft, units, units, units.new_zeros(()).expand(tensor.shape))


def follow_pieces(call: Call) -> None:
    """If `call` moves or combines the pieces of one layer's outputs, note what its results are made from."""
    # An empty cache of keys is concatenated with the first ones.
    operands = [operand for operand in call.operands if operand.ndim and operand.numel()]
    operands = operands[:1] if call.name in _CASTS else operands
    given = [pieces_of(call, operand) for operand in operands]
    for output in call.outputs:
        call.ledger.pieces.pop(id(output), None)
    if len({pieces.draft.root for pieces in given if pieces}) == 1:
        for output, pieces in zip(call.outputs, _results(call, operands, given), strict=False):
            call.ledger.pieces[id(output)] = pieces.mapped(lambda part: _compact(part).expand(output.shape))  # noqa: B023


def _results(call: Call, operands: list[Tensor], given: list[Pieces | None]) -> list[Pieces]:
    name, first, known = call.name, given[0], [pieces for pieces in given if pieces]
    if name in (*_ENTRYWISE.split(), *_CASTS):
        return [_combined(operands, given)]
    if first is None or not call.args or call.is_in_place:
        return []
    if name in _MOVES.split() and len(call.operands) == 1:
        move: Any = Tensor.reshape if name == "view" else call.func
        moved = [move(part, *call.args[1:], **call.kwargs) for part in first[1:]]
        several = [moved] if isinstance(moved[0], Tensor) else zip(*moved, strict=True)
        return [Pieces(first.draft, *parts) for parts in several]
    if name in _JOINS and len(known) == len(given):
        join: Any = call.func
        parts = zip(*(pieces[1:] for pieces in known), strict=True)
        return [Pieces(first.draft, *(join(part, *call.args[1:], **call.kwargs) for part in parts))]
    if name == "view_as_complex":
        return [_spanning(first, -1).mapped(lambda part: part[..., 0])]
    if name == "view_as_real":
        return [first.mapped(lambda part: part[..., None])]
    if name == "mean" and call.output.ndim == len(call.input_shape) and isinstance(dim := call.arg(1, "dim"), int):
        return [_spanning(first, dim)]
    if name in _NORMS and _is_of_last_dimension(call):
        return [_combined(operands, [_spanning(first, -1), *given[1:]])]
    return []


def _combined(operands: list[Tensor], given: list[Pieces | None]) -> Pieces:
    """Combine operands that meet entry by entry. An operand that is not pieces adds its entries' places to `met`."""
    result, *others = (pieces.mapped(_compact) for pieces in given if pieces)
    for other in others:
        low, high = result.low.minimum(other.low), result.high.maximum(other.high)
        result = Pieces(result.draft, low, high, 31 * result.met + other.met)
    for operand, pieces in zip(operands, given, strict=True):
        if pieces is None:
            result = result._replace(met=31 * result.met + torch.arange(operand.numel()).view(operand.shape))
    return result


def _spanning(pieces: Pieces, dim: int) -> Pieces:
    reductions: tuple[Callable[..., Tensor], ...] = (torch.amin, torch.amax, torch.sum)
    parts = (reduce(part, dim, keepdim=True) for reduce, part in zip(reductions, pieces[1:], strict=True))
    return Pieces(pieces.draft, *parts)


def _is_of_last_dimension(call: Call) -> bool:
    if call.name == "normalize":
        return call.arg(2, "dim", 1) in (-1, len(call.input_shape) - 1)
    return isinstance(shape := call.arg(1, "normalized_shape"), int) or len(shape) == 1


def _compact(tensor: Tensor) -> Tensor:
    """`tensor` with one entry along each dimension in which it does not vary, since a trace holds all of these."""
    for dim in range(tensor.ndim):
        if tensor.shape[dim] > 1 and (not tensor.stride(dim) or (tensor == tensor.narrow(dim, 0, 1)).all()):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor.clone()
