"""Find a model's unit groups by following one real forward pass, torch function by torch function.

Unlike a symbolic trace this sees shapes and in-place operations as they are, and needs no rewritten model.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from inspect import currentframe
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedalign.errors import InputError
from fedalign.neurons.attention_rules import ATTENTION_RULES, follow_pieces
from fedalign.neurons.groups import Neurons
from fedalign.neurons.layer_rules import LAYER_RULES
from fedalign.neurons.ledger import Call, Ledger, NotUnderstoodError, UnitLayout
from fedalign.neurons.permuting import outputs_of, permute, random_permutations, same_outputs, tensors_in
from fedalign.neurons.tensor_rules import TENSOR_RULES
from fedalign.neurons.watching import in_mode
from fedalign.seeding import seeded_globals, torch_rng

_RULES = LAYER_RULES | TENSOR_RULES
_READS_VALUES = ("__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy")


def trace(model: nn.Module, example_inputs: Tensor) -> Neurons:
    """Find which hidden units of a model can be permuted, by following a forward pass in evaluation mode.

    A group is named after the first layer that writes it. A recurrent unit owns a row in every gate, and attention
    heads move within their key-value group.

    A group is held fixed if it touches an operation with no tracing rule, or if a trial permutation changes the
    outputs; the result's `notes` say why. That holds heads under one norm or with their query, key and value side by
    side, an MLP whose gate and up projections are one layer, and a stream whose gain is computed, as Gemma's is.
    Raises InputError, naming the model, if it cannot be traced.

    Args:
        model: The module to trace. It and the global random generators are not changed.
        example_inputs: A batch of inputs, of which the first two are used.

    Examples:
        >>> neurons = trace(nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), torch.ones(2, 4))
        >>> [(group.name, group.size) for group in neurons.free]
        [('0', 3)]
        >>> [(axis.tensor, axis.role) for axis in neurons["0"].axes]
        [('0.weight', 'incoming'), ('0.bias', 'bias'), ('2.weight', 'outgoing')]
    """
    inputs = example_inputs[:2]
    neurons = follow(model, inputs, training=False)
    state, trial = model.state_dict(), random_permutations(neurons, torch_rng(0, "trace"))
    expected = outputs_of(model, state, inputs)

    def is_safe(*names: str) -> bool:
        permuted = permute(state, neurons, {name: trial[name] for name in names})
        return same_outputs(expected, outputs_of(model, permuted, inputs))

    if is_safe(*trial):
        return neurons
    reason = "a trial permutation changed the outputs, so something that tracing cannot see reads them"
    groups = (one if one.held or is_safe(one.name) else replace(one, held=reason) for one in neurons.groups)
    return replace(neurons, groups=tuple(groups))


def follow(model: nn.Module, example_inputs: Tensor, *, training: bool) -> Neurons:
    """The groups and sites of one mode's forward pass, without the trial permutation."""
    refusal = f"model {type(model).__name__} cannot be traced"
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"{refusal}: it is TorchScript; give the plain module")
    device = next(model.parameters(), example_inputs).device
    # Two examples keep the batch dimension apart from dimensions of one, and BatchNorm needs them.
    inputs = example_inputs[[0, -1]].to(device)
    follower = _Follower(Ledger(model.state_dict(keep_vars=True)), inputs)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
    with torch.no_grad(), in_mode(model, training=training), seeded_globals(0, "trace", device=device):
        try:
            # Inside a caller's autocast, weights cast here would be cached without their gradients.
            with torch.autocast(device.type, enabled=False), follower:
                outputs = tensors_in(model(inputs))
        except Exception as error:
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{refusal}: {cause}") from error
        finally:
            for buffer, saved in buffers:
                buffer.copy_(saved)
    if not outputs:
        raise InputError(f"{refusal}: it returns no tensor")
    for output in outputs:
        if layout := follower.layouts.get(id(output)):
            for segment in layout.segments:
                segment.draft.is_output = True
    unused = tuple(name for name, parameter in model.named_parameters() if id(parameter) not in follower.seen)
    read = (name for name, parameter in model.named_parameters() if parameter.ndim > 1 and name not in unused)
    return follower.ledger.finish(unused, filter(model.state_dict().__contains__, read))


class _Follower(TorchFunctionMode):
    def __init__(self, ledger: Ledger, inputs: Tensor) -> None:
        super().__init__()
        self.ledger = ledger
        self.layouts: dict[int, UnitLayout] = {}
        # Tensors are known by id, so none may be freed until the pass is over.
        self.seen: dict[int, Tensor] = {}
        self._from_inputs = {id(inputs)}
        self._calls: Counter[str] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        function, kwargs = func.__name__, kwargs or {}
        operands = tensors_in([args, kwargs])
        from_inputs = any(id(operand) in self._from_inputs for operand in operands)
        if from_inputs and function in _READS_VALUES and not _is_making_mask():
            raise InputError(f"its forward pass depends on a tensor's values in Python (`{function}`)")
        input_shape = tuple(operands[0].shape) if operands else ()
        result = func(*args, **kwargs)
        index = self._calls[function]
        self._calls[function] += 1
        outputs = [args[0]] if function == "__setitem__" else tensors_in(result)
        if not outputs:
            return result
        self.seen.update((id(tensor), tensor) for tensor in (*operands, *outputs))
        if from_inputs:
            self._from_inputs.update(map(id, outputs))
        call = Call(function, index, args, kwargs, input_shape, outputs[0], self.ledger, self.layouts, outputs, func)
        try:
            layout = _apply_rules(call)
        except NotUnderstoodError:
            layout = None
            follow_pieces(call)
            self._hold_all(operands, func.__self__.__name__ if function == "__get__" else call.name)
        if layout is not None:
            self.layouts[id(call.output)] = layout
        else:
            self.layouts.pop(id(call.output), None)
        return result

    def _hold_all(self, operands: Sequence[Tensor], operation: str) -> None:
        for operand in operands:
            self.ledger.pin(operand, f"goes into a use of `{operation}` that is not understood")
            for layout in filter(None, [self.layouts.get(id(operand)), *self.ledger.stacks.get(id(operand), ())]):
                self.ledger.hold(layout, f"they go into a use of `{operation}` that is not understood")


def _is_making_mask() -> bool:
    """Whether transformers is making an attention mask. It looks for padding there, which changes no unit's path."""
    return any(
        frame.f_globals.get("__name__") == "transformers.masking_utils" for frame, _ in walk_stack(currentframe())
    )


def _apply_rules(call: Call) -> UnitLayout | None:
    for rules in (_RULES, ATTENTION_RULES):
        if call.name in rules:
            with suppress(NotUnderstoodError):
                return rules[call.name](call)
    raise NotUnderstoodError
