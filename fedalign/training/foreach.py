"""Operations on many tensors at once, grouped by type: on mixed types PyTorch launches a kernel for each tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions in `tensors`, grouped by type.

    Examples:
        >>> by_dtype([torch.zeros(2), torch.tensor(1), torch.ones(3)])
        [[0, 2], [1]]
    """
    if len({tensor.dtype for tensor in tensors}) == 1:
        return [list(range(len(tensors)))]
    groups: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault(tensor.dtype, []).append(index)
    return list(groups.values())


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of `sources` into its target."""
    apply_all(torch._foreach_copy_, targets, sources)


def apply_all(operation: Callable[..., object], *lists: Sequence[Tensor]) -> None:
    """Call an in-place `torch._foreach` operation on `lists`, once for each type in the first."""
    for group in by_dtype(lists[0]):
        operation(*_chosen(lists, group))


def map_all(operation: Callable[..., Sequence[Tensor]], *lists: Sequence[Tensor]) -> list[Tensor]:
    """As `apply_all`, for an operation that returns new tensors. They come in the order of `lists`.

    Examples:
        >>> map_all(torch._foreach_neg, [torch.ones(1), torch.tensor(2), torch.tensor(3.0)])
        [tensor([-1.]), tensor(-2), tensor(-3.)]
    """
    results = list(lists[0])
    for group in by_dtype(results):
        made = operation(*_chosen(lists, group))
        for index, tensor in zip(group, made, strict=True):
            results[index] = tensor
    return results


def contiguous_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each of `tensors` in the standard layout, with no history.

    Examples:
        >>> [copy.stride() for copy in contiguous_copies([torch.ones(2, 3).T, torch.tensor([1])])]
        [(2, 1), (1,)]
    """
    with torch.no_grad():
        if not tensors or tensors[0].device.type == "cpu":
            return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        copies = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in tensors]
        # With mixed layouts, as with mixed types, PyTorch would launch a kernel for each tensor.
        layouts = [tensor.is_contiguous() for tensor in tensors]
        for layout in set(layouts):
            copy_all(*_chosen((copies, tensors), [index for index, one in enumerate(layouts) if one == layout]))
    return copies


def _chosen(lists: Sequence[Sequence[Tensor]], positions: list[int]) -> Sequence[Sequence[Tensor]]:
    return lists if len(positions) == len(lists[0]) else [[one[index] for index in positions] for one in lists]
