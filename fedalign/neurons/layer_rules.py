"""Tracing rules for layers with parameters, recurrent ones included, and for non-linearities."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fedalign.neurons.groups import Layer, Role, Site
from fedalign.neurons.ledger import Call, Rule, UnitLayout, add_sites, require
from fedalign.neurons.permuting import tensors_in


def linear(call: Call) -> UnitLayout:
    return _layer(call, call.arg(1, "weight"), call.arg(2, "bias"), len(call.input_shape) - 1, writes=0)


def matmul(call: Call) -> UnitLayout:
    weight = call.arg(1, "other")
    require(call.ledger.name_of(weight) is not None and weight.ndim == 2)
    return _layer(call, weight, None, len(call.input_shape) - 1, writes=1)


def addmm(call: Call) -> UnitLayout:
    """A linear layer with its weight transposed, as in GPT-2."""
    require(len(call.args) == 3 and call.args[0].ndim == 1)
    bias, inputs, weight = call.args
    return _layer(replace(call, args=(inputs,), input_shape=tuple(inputs.shape)), weight, bias, 1, writes=1)


def embedding(call: Call) -> UnitLayout:
    table = call.arg(1, "weight")
    name = call.ledger.name_of(table)
    require(name is not None and call.output.ndim > 1)
    layout = call.ledger.new(call.output.ndim - 1, table.shape[1], str(name).removesuffix(".weight"), kind="stream")
    call.ledger.claim(table, 1, "incoming", layout)
    return layout


def convolution(call: Call) -> UnitLayout:
    weight, bias, groups = call.arg(1, "weight"), call.arg(2, "bias"), call.arg(6, "groups", 1)
    transposed = "transpose" in call.name
    require(len(call.input_shape) == weight.ndim and (groups == 1 or not transposed))
    if groups > 1 and groups == call.input_shape[1]:
        return _depthwise(call, weight, bias)
    return _layer(call, weight, bias, 1, writes=int(transposed), groups=groups)


def _layer(call: Call, weight: Tensor, bias: Tensor | None, dim: int, *, writes: int, groups: int = 1) -> UnitLayout:
    ledger = call.ledger
    require(ledger.name_of(weight) is not None and weight.ndim > 1 and len(call.input_shape) > 1)
    name = _record_layer(call, weight, bias, dim)
    read = _read_along(call, dim)
    written = ledger.new(dim, call.output.shape[dim], name, kind="stream" if read.is_heads else "units")
    if groups > 1:
        if not read.is_plain:
            ledger.hold(read, f"the grouped convolution {name} reads them beside other units")
            read = ledger.fixed(dim, call.input_shape[dim])
        for layout in (read, written):
            layout.segments[0].draft.limits.append((groups, False))
    ledger.claim(weight, 1 - writes, "outgoing", read, groups)
    ledger.claim(weight, writes, "incoming", written)
    ledger.claim(bias, 0, "bias", written)
    _note_reader(call, read)
    return _affine(call, written, weight if writes == 0 else None, bias)


def _note_reader(call: Call, read: UnitLayout) -> None:
    """Give the units that passed through no non-linearity a site at the input of the layer that reads them."""
    for offset, segment in read.placed():
        if not segment.activated:
            site = call.site("input", read.dim, segment.draft.size, offset=offset, block=segment.block)
            segment.draft.sites.append(("post", site))


def _depthwise(call: Call, weight: Tensor, bias: Tensor | None) -> UnitLayout:
    """Each filter reads one channel, so the units pass through and take their filters along."""
    _record_layer(call, weight, bias, 1)
    multiplier = call.output.shape[1] // call.input_shape[1]
    segments = (part._replace(block=part.block * multiplier, activated=False) for part in _read_along(call, 1).segments)
    layout = UnitLayout(1, tuple(segments))
    call.ledger.claim(weight, 0, "incoming", layout)
    call.ledger.claim(bias, 0, "bias", layout)
    return _affine(call, layout, weight, bias) if layout.is_plain else layout


def _record_layer(call: Call, weight: Tensor, bias: Tensor | None, dim: int) -> str:
    parameters = tuple(filter(None, map(call.ledger.name_of, (weight, bias))))
    require(bool(parameters))
    name = parameters[0].removesuffix(".weight")
    call.ledger.layers.append(Layer(name, parameters, call.site("input", dim, call.input_shape[dim])))
    return name


def _read_along(call: Call, dim: int) -> UnitLayout:
    """The layout of the first argument, for a layer that sums over its dimension `dim`."""
    layout = call.layout_of(call.arg(0, "input"))
    if layout is not None and layout.dim == dim:
        return layout
    if layout is not None:
        call.ledger.hold(layout, f"`{call.name}` reads them along another dimension")
    return call.ledger.fixed(dim, call.input_shape[dim])


def _affine(call: Call, layout: UnitLayout, weight: Tensor | None, bias: Tensor | None) -> UnitLayout:
    draft, name_of = layout.segments[0].draft, call.ledger.name_of
    site = call.site("output", layout.dim, draft.size, weight=name_of(weight), bias=name_of(bias))
    draft.sites.append(("affine", site))
    return layout._replace(source=site)


def running_norm(call: Call) -> UnitLayout:
    """BatchNorm and InstanceNorm."""
    require(call.layout.dim == 1)
    mean, variance = call.arg(1, "running_mean"), call.arg(2, "running_var")
    return _normalized(call, 0, call.arg(3, "weight"), call.arg(4, "bias"), mean, variance)


def layer_norm(call: Call) -> UnitLayout:
    shape = call.arg(1, "normalized_shape")
    dim = call.layout.dim - len(call.input_shape) + (1 if isinstance(shape, int) else len(shape))
    weight, bias = call.arg(2, "weight"), call.arg(3, "bias") if call.name == "layer_norm" else None
    return _normalized(call, dim, weight, bias) if dim >= 0 else _normalized(call, 0, None, None)


def group_norm(call: Call) -> UnitLayout:
    layout, width = call.layout, call.input_shape[1] // call.arg(1, "num_groups")
    require(layout.dim == 1)
    for offset, segment in layout.placed():
        if offset % width + segment.length <= width:
            continue
        step = math.gcd(width, offset, segment.length)
        if step % segment.block == 0 and width > segment.block:
            segment.draft.limits.append((segment.length // step, step == width))
        elif offset % width or segment.block % width:
            call.ledger.hold(UnitLayout(1, (segment,)), "GroupNorm's groups cut through them")
    return _normalized(call, 0, call.arg(2, "weight"), call.arg(3, "bias"))


def _normalized(
    call: Call, dim: int, weight: Tensor | None, bias: Tensor | None, *statistics: Tensor | None
) -> UnitLayout:
    layout = call.layout.scaled_by(call.ledger.name_of(weight))
    roles: tuple[Role, ...] = ("scale", "shift", "mean", "variance")
    for role, tensor in zip(roles, (weight, bias, *statistics), strict=False):
        call.ledger.claim(tensor, dim, role, layout)
    entry: tuple[str, Site | None] = ("affine", layout.source)
    draft = layout.segments[0].draft
    if entry not in draft.sites or (weight is not None and weight.ndim > 1):
        return UnitLayout(layout.dim, layout.segments)
    draft.sites = [other for other in draft.sites if other != entry]
    return _affine(call, layout, weight, bias)


def activation(call: Call) -> UnitLayout:
    layout, kind = call.layout, call.name
    if kind in ("hardtanh", "clamp", "clip", "clamp_min"):
        low, high = (call.arg(at, name, call.kwargs.get(f"{name}_val")) for at, name in ((1, "min"), (2, "max")))
        require(not isinstance(low, Tensor) and not isinstance(high, Tensor))
        kind = "relu" if low == 0 else kind
    if kind == "prelu" and call.arg(1, "weight").numel() > 1:
        require(layout.dim == 1)
        call.ledger.claim(call.arg(1, "weight"), 0, "scale", layout)
    add_sites(layout, "post", call.site("output", activation=kind))
    return UnitLayout(layout.dim, tuple(part._replace(activated=True, negated=False) for part in layout.segments))


def recurrent(call: Call) -> UnitLayout:
    """A stack of layers over a whole sequence, padded or packed. A unit owns one row in each gate."""
    is_packed = isinstance(call.args[3], list | tuple)
    weights, has_bias, layers, _, _, both_ways = call.args[2 + is_packed : 8 + is_packed]
    each, dim = 4 if has_bias else 2, len(call.input_shape) - 1
    # A projection adds a fifth tensor.
    require(len(weights) == each * layers * (1 + both_ways) and dim > 0)
    read, written = _read_along(call, dim), []
    _note_reader(call, read)
    for start in range(0, len(weights), each * (1 + both_ways)):
        ways = [_recurrent_units(call, read, weights[at : at + each]) for at in (start, start + each)[: 1 + both_ways]]
        read = UnitLayout(dim, tuple(way.segments[0] for way in ways))
        written += ways
    for first in tensors_in(call.args[1 + is_packed]):
        for given, own in zip(call.ledger.stacks.get(id(first), ()), written, strict=False):
            call.ledger.join(given, own)
    for last in call.outputs[1:]:
        call.ledger.stacks[id(last)] = [UnitLayout(1, one.segments) for one in written]
        if len(written) == 1:
            call.layouts[id(last)] = UnitLayout(last.ndim - 1, written[0].segments)
    return read


def recurrent_cell(call: Call) -> UnitLayout:
    """One step of one layer."""
    require(len(call.input_shape) == 2)
    written = _recurrent_units(call, _read_along(call, 1), call.args[2:6])
    for state in tensors_in(call.args[1]):
        if given := call.layout_of(state):
            call.ledger.join(given, written)
    call.layouts.update((id(output), written) for output in call.outputs)
    return written


def _recurrent_units(call: Call, read: UnitLayout, weights: Sequence[Tensor]) -> UnitLayout:
    ledger, (from_input, from_hidden, *biases) = call.ledger, weights
    name, size = ledger.name_of(from_hidden), from_hidden.shape[1]
    require(name is not None)
    units = ledger.new(read.dim, size, name, kind="recurrent")
    gates = UnitLayout(read.dim, units.segments * (len(from_hidden) // size))
    ledger.claim(from_input, 1, "outgoing", read)
    ledger.claim(from_hidden, 1, "outgoing", units)
    for weight in (from_input, from_hidden):
        ledger.claim(weight, 0, "incoming", gates)
    for bias in biases:
        ledger.claim(bias, 0, "bias", gates)
    return units


_NAMES: dict[Rule, str] = {
    linear: "linear",
    matmul: "matmul",
    addmm: "addmm",
    embedding: "embedding",
    convolution: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    running_norm: "batch_norm instance_norm",
    layer_norm: "layer_norm rms_norm",
    group_norm: "group_norm",
    recurrent: "lstm gru rnn_tanh rnn_relu",
    recurrent_cell: "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    activation: "relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish tanh sigmoid log_sigmoid softplus "
    "softsign hardswish hardsigmoid hardtanh clamp clip clamp_min",
}
LAYER_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
