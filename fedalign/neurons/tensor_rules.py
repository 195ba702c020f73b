"""Tracing rules for functions that move, combine or reshape values."""

import math
from dataclasses import replace

from torch import Tensor

from fedalign.neurons.ledger import Call, NotUnderstoodError, Rule, UnitLayout, require


def unchanged(call: Call) -> UnitLayout:
    require(call.output.shape == call.input_shape)
    return _moved(call, call.layout.dim)


def negation(call: Call) -> UnitLayout:
    segments = (part._replace(negated=not part.negated) for part in call.layout.segments)
    return UnitLayout(call.layout.dim, tuple(segments))


def shape_only(call: Call) -> None:
    return None


def elementwise(call: Call) -> UnitLayout:
    """Operands meet entry by entry, as in a residual addition."""
    operands = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)]
    ndim = call.output.ndim
    layouts = [
        UnitLayout(layout.dim + ndim - operand.ndim, layout.segments)
        for operand in operands
        if (layout := call.layout_of(operand))
    ]
    # A single unit that is broadcast, such as a spatial gate, has no order to follow.
    layouts = [one for one in layouts if sum(part.length for part in one.segments) == call.output.shape[one.dim]]
    require(len({layout.dim for layout in layouts}) == 1)
    result, is_product = layouts[0], call.name in ("mul", "multiply", "rmul")
    for other in layouts[1:]:
        call.ledger.join(result, other)
        result = _combined(result, other, is_product)
    if is_product and len(layouts) == 2 and all(part.activated for part in result.segments):
        for layout in filter(None, map(call.layout_of, operands)):
            if source := layout.source:
                layout.segments[0].draft.ungated = tuple(filter(None, (source.weight, source.bias)))
    for operand in operands:
        dim = result.dim - ndim + operand.ndim
        if call.layout_of(operand) is None and dim >= 0 and operand.shape[dim] > 1:
            if call.ledger.name_of(operand) is None:
                call.ledger.join(result, call.ledger.fixed(result.dim, operand.shape[dim]))
            else:
                call.ledger.claim(operand, dim, "bias" if "add" in call.name else "scale", result)
                result = result.scaled_by(call.ledger.name_of(operand)) if is_product else result
    return result


def _combined(first: UnitLayout, second: UnitLayout, is_product: bool) -> UnitLayout:
    """The layout of a sum or a product. A sum is zero only where both terms are, and a product where either is."""
    activated = (any if is_product else all)(all(part.activated for part in one.segments) for one in (first, second))
    return UnitLayout(first.dim, tuple(part._replace(activated=activated) for part in first.segments))


def concatenation(call: Call) -> UnitLayout:
    tensors, ndim = call.arg(0, "tensors"), call.output.ndim
    along = call.arg(1, "dim", call.kwargs.get("axis", 0)) % ndim
    dims = {layout.dim for tensor in tensors if (layout := call.layout_of(tensor))}
    require(len(dims) == 1 and all(tensor.ndim == ndim and not call.ledger.name_of(tensor) for tensor in tensors))
    dim = dims.pop()
    layouts = [call.layout_of(tensor) or call.ledger.fixed(dim, tensor.shape[dim]) for tensor in tensors]
    if along == dim:
        return UnitLayout(dim, tuple(segment for layout in layouts for segment in layout.segments))
    result = UnitLayout(dim, layouts[0].segments)
    for other in layouts[1:]:
        call.ledger.join(result, other)
        result = _combined(result, other, is_product=False)
    return result


def pooling(call: Call) -> UnitLayout:
    spatial = int(call.name.partition("pool")[2][0])
    require(call.layout.dim < len(call.input_shape) - spatial)
    return _moved(call, call.layout.dim)


def resizing(call: Call) -> UnitLayout:
    require(call.layout.dim == 1)
    return _moved(call, 1)


def padding(call: Call) -> UnitLayout:
    from_end = len(call.input_shape) - 1 - call.layout.dim
    require(not any(call.arg(1, "pad")[2 * from_end : 2 * from_end + 2]))
    return _moved(call, call.layout.dim)


def reduction(call: Call) -> UnitLayout | None:
    dims, ndim, dim = call.arg(1, "dim", call.kwargs.get("axis")), len(call.input_shape), call.layout.dim
    if isinstance(dims, Tensor):
        return elementwise(call)
    if dims is None or isinstance(dims, bool):
        return None
    dims = {at % ndim for at in ([dims] if isinstance(dims, int) else dims)}
    if dim in dims or not dims:
        return None
    return _moved(call, dim if call.output.ndim == ndim else dim - sum(at < dim for at in dims))


def reshape(call: Call) -> UnitLayout:
    """Find the output dimension that holds all the units: a flatten makes each unit a block, or repeats them."""
    layout, before, after = call.layout, call.input_shape, call.output.shape
    outer, inner = math.prod(before[: layout.dim]), math.prod(before[layout.dim + 1 :])
    for dim in sorted(range(1, len(after)), key=lambda dim: dim != layout.dim):
        new_outer, new_inner = math.prod(after[:dim]), math.prod(after[dim + 1 :])
        whole_units = all(part.block * inner % new_inner == 0 for part in layout.segments)
        if whole_units and outer % new_outer == 0 and new_outer % before[0] == 0:
            segments = tuple(part._replace(block=part.block * inner // new_inner) for part in layout.segments)
            return UnitLayout(dim, segments * (outer // new_outer))
    raise NotUnderstoodError


def expansion(call: Call) -> UnitLayout:
    call = _with_table(call)
    dim = call.layout.dim + call.output.ndim - len(call.input_shape)
    require(call.output.shape[dim] == call.input_shape[call.layout.dim])
    return _moved(call, dim)


def transposition(call: Call) -> UnitLayout:
    ndim = len(call.input_shape)
    order = list(range(ndim))
    if call.name == "permute":
        given = call.args[1:] if len(call.args) > 2 else call.arg(1, "dims")
        order = [at % ndim for at in given]
    elif call.name == "transpose":
        first, second = call.arg(1, "dim0"), call.arg(2, "dim1")
        order[first], order[second] = order[second], order[first]
    else:
        source, destination = call.arg(1, "source"), call.arg(2, "destination")
        require(isinstance(source, int))
        order.insert(destination % ndim, order.pop(source))
    return _moved(call, order.index(call.layout.dim))


def indexing(call: Call) -> UnitLayout:
    """Slices and integers that take every unit."""
    index = list(call.args[1]) if isinstance(call.args[1], tuple) else [call.args[1]]
    require(all(item is None or item is ... or type(item) in (int, slice) for item in index))
    if (stack := call.ledger.stacks.get(id(call.args[0]))) and type(index[0]) is int:
        require(call.output.shape == call.input_shape[1:] and call.output.ndim == 2)
        return stack[index[0]]
    call = _with_table(call)
    if ... not in index:
        index.append(...)
    at = index.index(...)
    index[at : at + 1] = [slice(None)] * (len(call.input_shape) + 1 - sum(item is not None for item in index))
    position = [at for at, item in enumerate(index) if item is not None][call.layout.dim]
    require(index[position] == slice(None))
    return _moved(call, sum(not isinstance(item, int) for item in index[:position]))


def _with_table(call: Call) -> Call:
    """Let a stored tensor, such as a class token or a table of positions, have units along its last dimension."""
    table = call.arg(0, "input")
    if call.layout_of(table) or not call.ledger.name_of(table) or table.ndim < 2:
        return call
    layout = call.ledger.new(table.ndim - 1, table.shape[-1])
    call.ledger.claim(table, layout.dim, "bias", layout)
    return replace(call, layouts={id(table): layout})


def _moved(call: Call, dim: int) -> UnitLayout:
    require(dim > 0)  # The first dimension is for examples.
    return UnitLayout(dim, call.layout.segments)


_POOLS = ("max_pool", "avg_pool", "lp_pool", "adaptive_max_pool", "adaptive_avg_pool")
_NAMES: dict[Rule, str] = {
    unchanged: "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout contiguous clone detach "
    "to type type_as float double half bfloat16 abs exp log sqrt rsqrt square sin cos erf softmax log_softmax "
    "normalize masked_fill",
    negation: "neg negative",
    shape_only: "new_empty new_zeros new_ones new_full empty_like zeros_like ones_like full_like",
    elementwise: "add radd sub rsub subtract mul rmul multiply div rdiv divide true_divide pow maximum minimum where",
    concatenation: "cat concat concatenate",
    pooling: " ".join(f"{pool}{dims}d" for pool in _POOLS for dims in (1, 2, 3)),
    resizing: "interpolate",
    padding: "pad",
    reduction: "mean sum amax amin max min std var logsumexp",
    reshape: "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
    expansion: "expand expand_as repeat",
    transposition: "permute transpose movedim",
    indexing: "getitem",
}
TENSOR_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
