"""Follow one layer's outputs after they are cut up, as on their way into attention.

Cutting takes a layer's units apart, so no layout describes the pieces. Each entry instead carries the range of the
units that it was made from. Rotary positions widen that to a pair, and a norm of the queries to a whole head.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedalign.neurons.calls import Call
from fedalign.neurons.ledger import Pieces

_MOVES = "view reshape flatten unflatten permute transpose unbind split chunk narrow getitem squeeze unsqueeze expand"
_MOVES += " repeat_interleave"
_ENTRYWISE = "contiguous clone float neg square rsqrt sqrt pow add radd sub rsub mul rmul div true_divide"
_CASTS, _JOINS, _NORMS = ("to", "type", "type_as"), ("cat", "concat", "stack"), ("rms_norm", "layer_norm", "normalize")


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
    """Operands that meet entry by entry. Each one that is not pieces leaves its entries' places in `met`."""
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
