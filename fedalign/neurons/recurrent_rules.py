"""Tracing rules for LSTMs, GRUs and plain recurrent layers. A unit owns one row in each gate."""

from collections.abc import Sequence

from torch import Tensor

from fedalign.neurons.calls import Call, Rule, require
from fedalign.neurons.layer_rules import note_reader, read_along
from fedalign.neurons.ledger import Layout
from fedalign.neurons.permuting import tensors_in


def recurrent(call: Call) -> Layout:
    """A stack of layers over a whole sequence, padded or packed."""
    is_packed = isinstance(call.args[3], list | tuple)
    weights, has_bias, layers, _, _, both_ways = call.args[2 + is_packed : 8 + is_packed]
    each, dim = 4 if has_bias else 2, len(call.input_shape) - 1
    # A projection adds a fifth tensor.
    require(len(weights) == each * layers * (1 + both_ways) and dim > 0)
    read, written = read_along(call, dim), []
    note_reader(call, read)
    for start in range(0, len(weights), each * (1 + both_ways)):
        ways = [_units(call, read, weights[at : at + each]) for at in (start, start + each)[: 1 + both_ways]]
        read = Layout(dim, tuple(way.segments[0] for way in ways))
        written += ways
    for first in tensors_in(call.args[1 + is_packed]):
        for given, own in zip(call.ledger.stacks.get(id(first), ()), written, strict=False):
            call.ledger.join(given, own)
    for last in call.outputs[1:]:
        call.ledger.stacks[id(last)] = [Layout(1, one.segments) for one in written]
        if len(written) == 1:
            call.layouts[id(last)] = Layout(last.ndim - 1, written[0].segments)
    return read


def recurrent_cell(call: Call) -> Layout:
    """One step of one layer."""
    require(len(call.input_shape) == 2)
    written = _units(call, read_along(call, 1), call.args[2:6])
    for state in tensors_in(call.args[1]):
        if given := call.layout_of(state):
            call.ledger.join(given, written)
    call.layouts.update((id(output), written) for output in call.outputs)
    return written


def _units(call: Call, read: Layout, weights: Sequence[Tensor]) -> Layout:
    ledger, (from_input, from_hidden, *biases) = call.ledger, weights
    name, size = ledger.name_of(from_hidden), from_hidden.shape[1]
    require(name is not None)
    units = ledger.new(read.dim, size, name, kind="recurrent")
    gates = Layout(read.dim, units.segments * (len(from_hidden) // size))
    ledger.claim(from_input, 1, "outgoing", read)
    ledger.claim(from_hidden, 1, "outgoing", units)
    for weight in (from_input, from_hidden):
        ledger.claim(weight, 0, "incoming", gates)
    for bias in biases:
        ledger.claim(bias, 0, "bias", gates)
    return units


RECURRENT_RULES: dict[str, Rule] = {
    name + suffix: rule
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for suffix, rule in (("", recurrent), ("_cell", recurrent_cell))
}
