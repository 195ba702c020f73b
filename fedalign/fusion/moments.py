"""The second moments of the inputs to a model's linear and convolution layers, which RegMean weighs models by."""

import inspect
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedalign.errors import InputError
from fedalign.fusion.scoring import Batch, Batches, device_of, evaluating
from fedalign.fusion.states import State
from fedalign.neurons import Neurons, Permutations, permute
from fedalign.training import objective_of

# Follows the name of a weight that is stored as inputs × outputs, as GPT-2's are.
TRANSPOSED = ".T"
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
# The most values of a convolution's patches that are held at once.
_PATCH_VALUES = 1 << 22


def input_moments(model: nn.Module, batches: Batches, *, only: Container[str] | None = None) -> State:
    """The mean of x·xᵀ over the inputs x of each linear and convolution layer, by the name of its weight.

    For a convolution x is a patch. A layer with a bias gets a 1 after each x. A moment has the shape (groups, size,
    size), with one group but in a grouped convolution. A weight that is also an embedding gets none. Padding is
    left out for prompts and answers, but counts in other texts.

    Args:
        model: It runs in evaluation mode, and is not changed.
        batches: Its own training data, as (inputs, labels). About 500 examples are enough.
        only: The parameters to measure, by name. By default, all.

    Examples:
        >>> input_moments(nn.Linear(1, 3), [(torch.tensor([[1.0], [3.0]]), torch.zeros(2))])
        {'weight': tensor([[[5., 2.],
                 [2., 1.]]])}
    """
    recorder, device, examples = _Recorder(model, only), device_of(model), 0
    with evaluating(model):
        for inputs, labels in batches:
            examples += len(inputs)
            with recorder:
                objective_of(model).run_for_activations(model, inputs.to(device), labels)
    if not examples:
        raise InputError("there are no examples to measure the layers' inputs on")
    return recorder.moments()


def first_examples(batches: Batches, count: int) -> Iterator[Batch]:
    """`batches`, cut off after `count` examples."""
    for inputs, labels in batches:
        yield inputs[:count], labels[:count]
        if (count := count - len(inputs)) <= 0:
            return


def bias_name(weight: str) -> str:
    return f"{weight.removesuffix('weight')}bias"


def as_matrix(state: Mapping[str, Tensor], key: str, moment: Tensor) -> Tensor:
    """The layer that has this `key` and `moment`, as (groups, outputs, inputs). Any bias is the last input."""
    name = key.removesuffix(TRANSPOSED)
    matrix = state[name].flatten(1) if name == key else state[name].T
    if moment.shape[-1] > matrix.shape[1]:
        matrix = torch.cat([matrix, state[bias_name(name)][:, None]], dim=1)
    return matrix.unflatten(0, (len(moment), -1))


def as_tensors(matrix: Tensor, key: str, like: Mapping[str, Tensor]) -> State:
    """The inverse of `as_matrix`, in the shapes of `like`."""
    name, matrix = key.removesuffix(TRANSPOSED), matrix.flatten(0, 1)
    inputs = like[name].numel() // len(matrix)
    found = {name: matrix[:, :inputs] if name == key else matrix[:, :inputs].T}
    found |= {bias_name(name): matrix[:, inputs]} if matrix.shape[1] > inputs else {}
    # `contiguous` would leave the bias of a layer with one output as it is, with the matrix's stride.
    return {
        name: one.reshape(like[name].shape).clone(memory_format=torch.contiguous_format) for name, one in found.items()
    }


def permute_moments(moments: State, state: State, neurons: Neurons, permutations: Permutations) -> State:
    """The moments that `permute(state, neurons, permutations)` would give, from those of `state`."""
    permuted = {}
    for key, moment in moments.items():
        # Number each input, in place of the weights that read it, and see where the numbers go.
        groups, size = moment.shape[:2]
        numbers = torch.arange(groups * size).view(groups, 1, size).expand_as(as_matrix(state, key, moment))
        moved = permute(as_tensors(numbers, key, state), neurons, permutations)
        sources = as_matrix(moved, key, moment)[:, 0].to(moment.device)
        group, order = sources[:, :1, None] // size, sources % size
        permuted[key] = moment[group, order[:, :, None], order[:, None, :]]
    return permuted


def pack_moments(moments: State) -> State:
    """Each moment's upper triangle, which is all that a client need send of a symmetric matrix."""
    return {key: moment[:, _upper(moment.shape[-1], moment.device)] for key, moment in moments.items()}


def unpack_moments(triangles: State) -> State:
    """The inverse of `pack_moments`."""
    moments = {}
    for key, triangle in triangles.items():
        size = math.isqrt(2 * triangle.shape[1])
        upper = _upper(size, triangle.device)
        half = triangle.new_zeros(len(triangle), size, size).masked_scatter_(upper, triangle)
        moments[key] = half.where(upper, half.mT)
    return moments


def _upper(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=device).triu()


class _Recorder(TorchFunctionMode):
    """Sums x·xᵀ for each layer. It watches functions rather than modules,
    since a model may use a layer's weight without calling the layer."""

    def __init__(self, model: nn.Module, only: Container[str] | None) -> None:
        super().__init__()
        named = model.named_parameters(remove_duplicate=False)
        self._parameters = {name: weight for name, weight in named if only is None or name in only}
        self._names: dict[int, list[str]] = {}
        for name, weight in self._parameters.items():
            self._names.setdefault(id(weight), []).append(name)
        self._sums: State = {}
        self._counts: Counter[str] = Counter()
        self._embeddings: set[str] = set()

    def moments(self) -> State:
        return {key: total / self._counts[key] for key, total in self._sums.items() if key not in self._embeddings}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = dict(zip(_ARGUMENTS, args, strict=False)) | dict(kwargs)
        if func is functional.linear:
            self._add(given["input"], given["weight"], given.get("bias"))
        elif func is torch.addmm and len(args) == 3:
            self._add(args[1], args[2], args[0], suffix=TRANSPOSED)
        elif func in _CONVOLUTIONS and id(given["weight"]) in self._names:
            self._add_patches(func, **given)
        elif func is functional.embedding:
            self._embeddings.update(self._names.get(id(given["weight"]), ()))
        elif func is functional.multi_head_attention_forward:
            return self._attend(inspect.signature(func).bind(*args, **kwargs).arguments)
        return func(*args, **kwargs)

    def _add(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1, suffix: str = "") -> None:
        names = self._names.get(id(weight), [])
        # A tied weight must come out the same under each name, so it is solved with a bias only if they share that too.
        biases = [self._parameters.get(bias_name(name)) for name in names]
        own = biases[0] if biases and all(one is biases[0] for one in biases) else None
        for name in names:
            rows = inputs.reshape(-1, groups, inputs.shape[-1] // groups).transpose(0, 1)
            rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
            if own is not None and own.shape == (weight.shape[1 if suffix else 0],):
                rows = functional.pad(rows, (0, 1), value=float(bias is own))
            if (key := name + suffix) not in self._sums:
                self._sums[key] = rows.new_zeros(groups, rows.shape[2], rows.shape[2])
            self._sums[key].baddbmm_(rows.mT, rows)
            self._counts[key] += rows.shape[1]

    def _add_patches(
        self, convolve: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1, **layout: Any
    ) -> None:
        # Convolving each channel with one-hot kernels cuts the patches, whatever the stride, padding and dilation.
        kernel, channels = weight.shape[2:], weight.shape[1] * groups
        one_hot = torch.eye(kernel.numel()).to(input).view(-1, 1, *kernel)
        examples = input.reshape(-1, *input.shape[-len(kernel) - 1 :])
        for some in examples.split(max(1, _PATCH_VALUES // (examples[0].numel() * len(one_hot)))):
            patches = convolve(some.flatten(0, 1).unsqueeze(1), one_hot, **layout)
            self._add(patches.reshape(len(some), channels * len(one_hot), -1).mT, weight, bias, groups)

    def _attend(self, given: dict[str, Any]) -> Any:
        """Run PyTorch's attention with its output layer apart, so that the inputs of that layer can be recorded."""
        if torch.equal(given["query"], given["key"]) and torch.equal(given["key"], given["value"]):
            self._add(given["query"], given["in_proj_weight"], given["in_proj_bias"])
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        unprojected: dict[str, Any] = {"out_proj_weight": torch.eye(len(weight)).to(weight), "out_proj_bias": None}
        mixed, attention = functional.multi_head_attention_forward(**given | unprojected)
        self._add(mixed, weight, bias)
        return functional.linear(mixed, weight, bias), attention
