"""The last thing that a client does, after any mods: leave out of its reply whatever the server can rebuild."""

from collections.abc import Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fedalign.clients import messages
from fedalign.clients.messages import ARRAYS
from fedalign.clients.uploads.packing import FREE_ONLY, PACKED, RESIDUAL, UploadLayout
from fedalign.clients.workbench import Workbench
from fedalign.errors import RunError


def shrink(bench: Workbench, tasks: Sequence[Message], replies: Sequence[Message]) -> None:
    """Edit the `replies` to the training messages `tasks`: drop tied weights' aliases, and pack the parameters."""
    packing, on_device, may_move = bench.packing, bench.receiver(), _may_move_frozen(bench)
    unsure: list[tuple[RecordDict, UploadLayout, Tensor]] = []
    for task, answer in zip(tasks, replies, strict=True):
        entries: Any = task.content[messages.CONFIG]
        if not (packing.codec or entries.get(FREE_ONLY)) or answer.has_error():
            continue
        reply: Any = answer.content
        if bench.tied and ARRAYS in reply:
            reply[ARRAYS] = messages.without_aliases(reply[ARRAYS], bench.tied)
        if not (packing.codec or "mask-seed" in entries):
            continue
        records: dict[str, Any] = dict(task.content.items())
        layout = packing.layout(entries, records.get(messages.KEPT_LOCAL, ()))
        start, weights = records[ARRAYS], reply.get(ARRAYS, {})
        if bench.mods and not _arrays_match(weights, start, "shape"):
            if packing.codec:
                raise RunError("a client mod changed the names or shapes of the reply's arrays, which a codec needs")
        elif packing.codec and layout.size:
            trained, pack = bench.like_weights(messages.decode(weights)), messages.packer_of(weights)
            made = packing.encode(layout, entries, trained, on_device(start), on_device(records.get(RESIDUAL)))
            _replace_parameters(reply, layout, {key: pack(tensors) for key, tensors in made.items()})
        elif layout.is_masked and not may_move:
            _leave_out_frozen(bench, reply, layout)
        elif layout.is_masked and (not bench.mods or _arrays_match(weights, start, "dtype")):
            differs = layout.flat(on_device(weights)) != layout.flat(on_device(start))
            unsure.append((reply, layout, differs.count_nonzero() > layout.free(differs).count_nonzero()))
    # One wait for the device. A client whose frozen entries moved sends them, as the server could not rebuild them.
    moved = torch.stack([flag for *_, flag in unsure]).tolist() if unsure else []
    for (reply, layout, _), has_moved in zip(unsure, moved, strict=True):
        if not has_moved:
            _leave_out_frozen(bench, reply, layout)


def _leave_out_frozen(bench: Workbench, reply: Any, layout: UploadLayout) -> None:
    _replace_parameters(reply, layout, {PACKED: bench.packing.free_entries(layout, reply[ARRAYS])})


def _replace_parameters(reply: Any, layout: UploadLayout, records: dict[str, ArrayRecord]) -> None:
    others = {name: array for name, array in reply[ARRAYS].items() if name not in layout.shapes}
    messages.filled(reply, records | {ARRAYS: messages.filled(ArrayRecord(), others)})


def _arrays_match(weights: Any, start: ArrayRecord, attribute: str) -> bool:
    """Whether `weights` has, for every array in `start`, an array of the same "shape" or "dtype"."""
    return all(getattr(weights.get(name), attribute, None) == getattr(one, attribute) for name, one in start.items())


def _may_move_frozen(bench: Workbench) -> bool:
    """The mask restores the weights after each step, but not after a mod, or a hook that runs outside the steps."""
    editing = [method for method in bench.configured_methods.values() if method.needs.edits_model]
    return bool(bench.mods) or any(one.overrides(hook) for one in editing for hook in ("begin", "end_phase", "end"))
