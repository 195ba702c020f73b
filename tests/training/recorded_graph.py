"""A stand-in for a CUDA graph on the CPU, with the same blind spots.

Capture records each kernel with the very tensors and Python numbers that it was given, and undoes its work. Replay runs
those kernels again, and no Python. So a number, a branch or a rebound tensor stays as it was at capture.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def tensors(tree):
    # Every simulated call comes through here, and PyTorch's `tree_leaves` would take most of the tests' time.
    if isinstance(tree, list | tuple | dict):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def reads_back(kernel, args):
    if kernel is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags))


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self._before = [], {}

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if reads_back(kernel, args):
            raise RuntimeError(f"{kernel} is not permitted when a stream is capturing")
        with torch._C.DisableTorchFunction():
            for storage in (tensor.untyped_storage() for tensor in tensors((args, kwargs))):
                if storage.data_ptr() not in self._before:
                    self._before[storage.data_ptr()] = storage, storage.clone()
            result = kernel(*args, **kwargs)
            # Detached, so that a later `weight.data = ...` leaves the recorded address alone.
            self.calls.append((kernel, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    def written(self):
        """The tensors that the kernels make or change."""
        found = []
        for kernel, args, kwargs, result in self.calls:
            given = dict(zip((one.name for one in kernel._schema.arguments), args, strict=False)) | kwargs
            found += [given.get(one.name) for one in kernel._schema.arguments if one.is_write]
            found += [] if kernel.is_view else [result]
        return tensors(found)

    def undo(self):
        with torch._C.DisableTorchFunction():
            for storage, saved in self._before.values():
                storage.copy_(saved)
        self._before.clear()

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for kernel, args, kwargs, recorded in self.calls:
                for old, new in zip(tensors(recorded), tensors(kernel(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
