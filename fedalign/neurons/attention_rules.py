"""Tracing rules for attention, whose heads move as wholes.

Cutting a layer's output into heads takes its units apart, so no layout describes the pieces. Each piece instead
carries the index of the unit behind every entry, and attention reads from those which rows of the layer a head owns.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedalign.neurons.calls import Call, NotUnderstoodError, Rule, require
from fedalign.neurons.groups import Axis, Part
from fedalign.neurons.ledger import Draft, Layout, Pieces, Segment

_MOVES = ("reshape", "unflatten", "permute", "transpose", "unbind", "split", "chunk", "getitem", "squeeze", "unsqueeze")
_KEEPS = ("contiguous", "clone", "to", "float", "type_as", "mul", "rmul", "div", "true_divide", "cat")
_PARTS: tuple[Part, ...] = ("query", "key", "value")


def follow_pieces(call: Call) -> None:
    """If `call` only moves or scales one layer's outputs, note which unit each entry of its results comes from."""
    # An empty cache of keys is concatenated with the first ones.
    operands = [operand for operand in call.operands if operand.ndim and operand.numel()]
    if len(operands) != 1 or (pieces := _pieces(call, operands[0])) is None:
        return
    if call.name in _KEEPS and call.output.shape == pieces.units.shape:
        call.ledger.pieces[id(call.output)] = pieces
    elif call.name in (*_MOVES, "view") and call.args and len(call.operands) == 1 and not call.is_in_place:
        move: Any = Tensor.reshape if call.name == "view" else call.func
        results = move(pieces.units, *call.args[1:], **call.kwargs)
        for output, units in zip(call.outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            call.ledger.pieces[id(output)] = Pieces(pieces.draft, units)


def fused_attention(call: Call) -> Layout:
    """`scaled_dot_product_attention`, on tensors of (examples, heads, positions, width)."""
    return _heads(call, {part: _pieces(call, call.arg(at, part)) for at, part in enumerate(_PARTS)})


def written_attention(call: Call) -> Layout:
    """The two products of attention that is written out: queries by keys, and then weights by values."""
    first, second = call.arg(0, "input"), _pieces(call, call.arg(1, "other"))
    weights = call.layout_of(first)
    if weights is not None and weights.dim == 1 and weights.is_heads:
        return _heads(call, {"value": second}, weights.segments[0].draft)
    require(second is not None and second.units.ndim == 4)
    return _heads(call, {"query": _pieces(call, first), "key": second and second._replace(units=second.units.mT)})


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


def _pieces(call: Call, tensor: Tensor) -> Pieces | None:
    layout = call.layout_of(tensor)
    if layout is None or not layout.is_plain or layout.segments[0].activated or layout.is_heads:
        return call.ledger.pieces.get(id(tensor))
    units = torch.arange(tensor.shape[layout.dim]).view(-1, *[1] * (tensor.ndim - 1 - layout.dim))
    return Pieces(layout.segments[0].draft, units.expand(tensor.shape))


def _heads(call: Call, parts: dict[Part, Pieces | None], heads: Draft | None = None) -> Layout:
    """Give a group of heads, new unless given, the rows of the layers that make these parts."""
    found = {part: pieces for part, pieces in parts.items() if pieces is not None and _is_by_head(call, pieces)}
    counts = {pieces.units.shape[1] for pieces in found.values()} | ({heads.size} if heads else set())
    require(len(found) == len(parts) and len(counts) == 1)
    heads = heads or call.ledger.new(1, counts.pop(), found["query"].draft.name, kind="heads").segments[0].draft
    for part, (draft, units) in found.items():
        rows = {"size": heads.size, "offset": int(units[0, 0, 0, 0]), "block": units.shape[3]}
        for writer in call.ledger.joined_with(draft):
            writer.is_divided = True
            heads.axes += [replace(axis, part=part, **rows) for axis in writer.axes]  # type: ignore[arg-type]
    return Layout(1, (Segment(heads),))


def _is_by_head(call: Call, pieces: Pieces) -> bool:
    """Whether each head is one run of a layer's own outputs, and the runs follow one another."""
    draft, units = pieces
    # A layer and its LoRA adapter write the same units.
    roles = {axis.role for writer in call.ledger.joined_with(draft) for axis in writer.axes}
    if units.ndim != 4 or not draft.name or roles - {"incoming", "bias"}:
        return False
    runs = torch.arange(units.shape[1] * units.shape[3]).view(units.shape[1], 1, -1)
    return bool((units == units[0, 0, 0, 0] + runs).all())


ATTENTION_RULES: dict[str, Rule] = {
    "scaled_dot_product_attention": fused_attention,
    "matmul": written_attention,
    "multi_head_attention_forward": attention_module,
}
