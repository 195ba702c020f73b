"""The last thing that a client does, after any mods: replace its reply's whole parameters by their packed form."""

from collections.abc import Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fedalign.clients import messages
from fedalign.clients.messages import ARRAYS
from fedalign.clients.tasks import _receiver
from fedalign.clients.uploads.layout import Layout
from fedalign.clients.uploads.packing import FREE_ONLY, PACKED, RESIDUAL
from fedalign.clients.workbench import Workbench
from fedalign.errors import RunError


def shrink(bench: Workbench, tasks: Sequence[Message], replies: Sequence[Message]) -> None:
    """Edit the `replies` to these training messages."""
    packing, on_device, may_move = bench._packing, _receiver(bench), _may_move_frozen(bench)
    unsure: list[tuple[RecordDict, Layout, Tensor]] = []
    for task, answer in zip(tasks, replies, strict=True):
        entries: Any = task.content[messages.CONFIG]
        if not (packing.codec or ("mask-seed" in entries and entries.get(FREE_ONLY))) or answer.has_error():
            continue
        records: dict[str, Any] = dict(task.content.items())
        reply: Any = answer.content
        layout = packing.layout(entries, records.get(messages.KEPT_LOCAL, ()))
        start, weights = records[ARRAYS], reply.get(ARRAYS, {})
        if bench._mods and not _alike(weights, start, "shape"):
            if packing.codec:
                raise RunError("a client mod changed the names or shapes of the reply's arrays, which a codec needs")
        elif packing.codec and layout.size:
            trained, pack = bench.like_weights(messages.decode(weights)), messages._packer_of(weights)
            made = packing.encode(layout, entries, trained, on_device(start), on_device(records.get(RESIDUAL)))
            _replace(bench, reply, layout, {key: pack(tensors) for key, tensors in made.items()})
        elif layout.is_masked and not may_move:
            _leave_out_frozen(bench, reply, layout)
        elif layout.is_masked and (not bench._mods or _alike(weights, start, "dtype")):
            differs = layout.flat(on_device(weights)) != layout.flat(on_device(start))
            unsure.append((reply, layout, differs.count_nonzero() > layout.free(differs).count_nonzero()))
    # One wait for the device. A client whose frozen entries moved sends them, as the server could not rebuild them.
    moved = torch.stack([flag for *_, flag in unsure]).tolist() if unsure else []
    for (reply, layout, _), has_moved in zip(unsure, moved, strict=True):
        if not has_moved:
            _leave_out_frozen(bench, reply, layout)


def _leave_out_frozen(bench: Workbench, reply: Any, layout: Layout) -> None:
    _replace(bench, reply, layout, {PACKED: bench._packing.free_entries(layout, reply[ARRAYS])})


def _replace(bench: Workbench, reply: Any, layout: Layout, records: dict[str, ArrayRecord]) -> None:
    arrays = dict(reply[ARRAYS].items())
    others = {name: arrays[name] for name in bench._packing.others(layout, arrays)}
    messages._filled(reply, records | {ARRAYS: messages._filled(ArrayRecord(), others)})


def _alike(weights: Any, start: ArrayRecord, attribute: str) -> bool:
    """Whether a mod has left an array of the same "shape" or "dtype" for each of those in `start`."""
    return all(getattr(weights.get(name), attribute, None) == getattr(one, attribute) for name, one in start.items())


def _may_move_frozen(bench: Workbench) -> bool:
    """The mask restores the weights after each step, but not after a mod, or a hook that runs outside the steps."""
    editing = [method for method in bench._configured.values() if method.needs.edits_model]
    return bool(bench._mods) or any(one.overrides(hook) for one in editing for hook in ("begin", "end_phase", "end"))
