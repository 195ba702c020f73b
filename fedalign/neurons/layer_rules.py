"""Tracing rules for functions with parameters, and for non-linearities."""

import math
from dataclasses import replace

from torch import Tensor

from fedalign.neurons.calls import Call, Rule, require
from fedalign.neurons.groups import Layer, Role, Site
from fedalign.neurons.ledger import Layout, add_sites


def linear(call: Call) -> Layout:
    return _layer(call, call.arg(1, "weight"), call.arg(2, "bias"), len(call.input_shape) - 1, writes=0)


def matmul(call: Call) -> Layout:
    weight = call.arg(1, "other")
    require(call.ledger.name_of(weight) is not None and weight.ndim == 2)
    return _layer(call, weight, None, len(call.input_shape) - 1, writes=1)


def addmm(call: Call) -> Layout:
    """A linear layer with its weight transposed, as in GPT-2."""
    require(len(call.args) == 3 and call.args[0].ndim == 1)
    bias, inputs, weight = call.args
    return _layer(replace(call, args=(inputs,), input_shape=tuple(inputs.shape)), weight, bias, 1, writes=1)


def embedding(call: Call) -> Layout:
    table = call.arg(1, "weight")
    name = call.ledger.name_of(table)
    require(name is not None and call.output.ndim > 1)
    layout = call.ledger.new(call.output.ndim - 1, table.shape[1], str(name).removesuffix(".weight"), kind="stream")
    call.ledger.claim(table, 1, "incoming", layout)
    return layout


def convolution(call: Call) -> Layout:
    weight, bias, groups = call.arg(1, "weight"), call.arg(2, "bias"), call.arg(6, "groups", 1)
    transposed = "transpose" in call.name
    require(len(call.input_shape) == weight.ndim and (groups == 1 or not transposed))
    if groups > 1 and groups == call.input_shape[1]:
        return _depthwise(call, weight, bias)
    return _layer(call, weight, bias, 1, writes=int(transposed), groups=groups)


def _layer(call: Call, weight: Tensor, bias: Tensor | None, dim: int, *, writes: int, groups: int = 1) -> Layout:
    ledger = call.ledger
    require(ledger.name_of(weight) is not None and weight.ndim > 1 and len(call.input_shape) > 1)
    name = _record_layer(call, weight, bias, dim)
    read = read_along(call, dim)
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
    note_reader(call, read)
    return _affine(call, written, weight if writes == 0 else None, bias)


def note_reader(call: Call, read: Layout) -> None:
    """Units that no non-linearity has shown are seen where they are read."""
    for offset, segment in read.placed():
        if not segment.activated:
            site = call.site("input", read.dim, segment.draft.size, offset=offset, block=segment.block)
            segment.draft.sites.append(("post", site))


def _depthwise(call: Call, weight: Tensor, bias: Tensor | None) -> Layout:
    """Each filter reads one channel, so the units pass through and take their filters along."""
    _record_layer(call, weight, bias, 1)
    multiplier = call.output.shape[1] // call.input_shape[1]
    segments = (part._replace(block=part.block * multiplier, activated=False) for part in read_along(call, 1).segments)
    layout = Layout(1, tuple(segments))
    call.ledger.claim(weight, 0, "incoming", layout)
    call.ledger.claim(bias, 0, "bias", layout)
    return _affine(call, layout, weight, bias) if layout.is_plain else layout


def _record_layer(call: Call, weight: Tensor, bias: Tensor | None, dim: int) -> str:
    parameters = tuple(filter(None, map(call.ledger.name_of, (weight, bias))))
    require(bool(parameters))
    name = parameters[0].removesuffix(".weight")
    call.ledger.layers.append(Layer(name, parameters, call.site("input", dim, call.input_shape[dim])))
    return name


def read_along(call: Call, dim: int) -> Layout:
    """The layout of the first argument, for a layer that sums over its dimension `dim`."""
    layout = call.layout_of(call.arg(0, "input"))
    if layout is not None and layout.dim == dim:
        return layout
    if layout is not None:
        call.ledger.hold(layout, f"`{call.name}` reads them along another dimension")
    return call.ledger.fixed(dim, call.input_shape[dim])


def _affine(call: Call, layout: Layout, weight: Tensor | None, bias: Tensor | None) -> Layout:
    draft, name_of = layout.segments[0].draft, call.ledger.name_of
    site = call.site("output", layout.dim, draft.size, weight=name_of(weight), bias=name_of(bias))
    draft.sites.append(("affine", site))
    return layout._replace(source=site)


def running_norm(call: Call) -> Layout:
    """BatchNorm and InstanceNorm."""
    require(call.layout.dim == 1)
    mean, variance = call.arg(1, "running_mean"), call.arg(2, "running_var")
    return _normalized(call, 0, call.arg(3, "weight"), call.arg(4, "bias"), mean, variance)


def layer_norm(call: Call) -> Layout:
    shape = call.arg(1, "normalized_shape")
    dim = call.layout.dim - len(call.input_shape) + (1 if isinstance(shape, int) else len(shape))
    weight, bias = call.arg(2, "weight"), call.arg(3, "bias") if call.name == "layer_norm" else None
    return _normalized(call, dim, weight, bias) if dim >= 0 else _normalized(call, 0, None, None)


def group_norm(call: Call) -> Layout:
    layout, width = call.layout, call.input_shape[1] // call.arg(1, "num_groups")
    require(layout.dim == 1)
    for offset, segment in layout.placed():
        if offset % width + segment.length <= width:
            continue
        step = math.gcd(width, offset, segment.length)
        if step % segment.block == 0 and width > segment.block:
            segment.draft.limits.append((segment.length // step, step == width))
        elif offset % width or segment.block % width:
            call.ledger.hold(Layout(1, (segment,)), "GroupNorm's groups cut through them")
    return _normalized(call, 0, call.arg(2, "weight"), call.arg(3, "bias"))


def _normalized(call: Call, dim: int, weight: Tensor | None, bias: Tensor | None, *statistics: Tensor | None) -> Layout:
    layout = call.layout.scaled_by(call.ledger.name_of(weight))
    roles: tuple[Role, ...] = ("scale", "shift", "mean", "variance")
    for role, tensor in zip(roles, (weight, bias, *statistics), strict=False):
        call.ledger.claim(tensor, dim, role, layout)
    entry: tuple[str, Site | None] = ("affine", layout.source)
    draft = layout.segments[0].draft
    if entry not in draft.sites or (weight is not None and weight.ndim > 1):
        return Layout(layout.dim, layout.segments)
    draft.sites = [other for other in draft.sites if other != entry]
    return _affine(call, layout, weight, bias)


def activation(call: Call) -> Layout:
    layout, kind = call.layout, call.name
    if kind in ("hardtanh", "clamp", "clip", "clamp_min"):
        low, high = (call.arg(at, name, call.kwargs.get(f"{name}_val")) for at, name in ((1, "min"), (2, "max")))
        require(not isinstance(low, Tensor) and not isinstance(high, Tensor))
        kind = "relu" if low == 0 else kind
    if kind == "prelu" and call.arg(1, "weight").numel() > 1:
        require(layout.dim == 1)
        call.ledger.claim(call.arg(1, "weight"), 0, "scale", layout)
    add_sites(layout, "post", call.site("output", activation=kind))
    return Layout(layout.dim, tuple(part._replace(activated=True, negated=False) for part in layout.segments))


_NAMES: dict[Rule, str] = {
    linear: "linear",
    matmul: "matmul",
    addmm: "addmm",
    embedding: "embedding",
    convolution: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    running_norm: "batch_norm instance_norm",
    layer_norm: "layer_norm rms_norm",
    group_norm: "group_norm",
    activation: "relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish tanh sigmoid log_sigmoid softplus "
    "softsign hardswish hardsigmoid hardtanh clamp clip clamp_min",
}
LAYER_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
