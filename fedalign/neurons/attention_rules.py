"""Tracing rules for attention, whose heads move as wholes. The pieces that it is given tell which rows a head owns."""

from dataclasses import replace

import torch

from fedalign.neurons.calls import Call, NotUnderstoodError, Rule, require
from fedalign.neurons.groups import Axis, Part
from fedalign.neurons.ledger import Draft, Layout, Pieces, Segment
from fedalign.neurons.pieces import pieces_of

_PARTS: tuple[Part, ...] = ("query", "key", "value")


def fused_attention(call: Call) -> Layout:
    """`scaled_dot_product_attention`, on tensors of (examples, heads, positions, width)."""
    return _heads(call, {part: pieces_of(call, call.arg(at, part)) for at, part in enumerate(_PARTS)})


def written_attention(call: Call) -> Layout:
    """The two products of attention that is written out: queries by keys, and then weights by values."""
    first, second = call.arg(0, "input"), pieces_of(call, call.arg(1, "other"))
    weights = call.layout_of(first)
    if weights is not None and weights.dim == 1 and weights.is_heads:
        return _heads(call, {"value": second}, weights.segments[0].draft)
    require(second is not None and second.low.ndim == 4)
    return _heads(call, {"query": pieces_of(call, first), "key": second and second.mapped(lambda part: part.mT)})


def attention_module(call: Call) -> Layout:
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
    ledger.claim(weight, 1, "outgoing", Layout(dim, (Segment(heads, width // count),)))
    ledger.claim(weight, 0, "incoming", written)
    ledger.claim(bias, 0, "bias", written)
    return written


def _heads(call: Call, parts: dict[Part, Pieces | None], heads: Draft | None = None) -> Layout:
    """Give a group of heads, new unless given, the rows of the layers that make these parts."""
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
    return Layout(1, (Segment(heads),))


def _rows(call: Call, pieces: Pieces) -> dict[str, int]:
    """Where the heads lie in their layer, as an `Axis` has it.

    Each must be made, in the same way, from one run of the layer's own outputs, and the runs must follow one another.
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
    """For each of a head's rows, the one that it was mixed with on the way to attention. See `UnitGroup`."""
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
