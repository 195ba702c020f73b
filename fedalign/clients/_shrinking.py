"""The last thing that a client does, after any mods: replace its reply's whole parameters by their packed form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fedalign import messages
from fedalign._layout import Layout
from fedalign._packing import FREE_ONLY, PACKED, RESIDUAL
from fedalign.clients.workbench import Workbench
from fedalign.errors import RunError
from fedalign.messages import ARRAYS, State


def shrink(bench: Workbench, tasks: Sequence[Message], replies: Sequence[Message]) -> None:
    """Edit the `replies` to these training messages."""
    packing, placed, may_move = bench._packing, dict[int, State](), _may_move_frozen(bench)

    def on_device(record: Any) -> State:
        """A record that the messages share is moved once."""
        if record is not None and id(record) not in placed:
            placed[id(record)] = bench.like_weights(messages.decode(record))
        return placed.get(id(record), {})

    unsure: list[tuple[RecordDict, Layout, Tensor]] = []
    for task, answer in zip(tasks, replies, strict=True):
        entries: Any = task.content[messages.CONFIG]
        if not (packing.codec or ("mask-seed" in entries and entries.get(FREE_ONLY))) or answer.has_error():
            continue
        records: dict[str, Any] = dict(task.content.items())
        reply = answer.content
        layout, weights = packing.layout(entries, records.get(messages.KEPT_LOCAL, ())), reply.get(ARRAYS)
        if not isinstance(weights, ArrayRecord) or (bench._mods and not _fits(weights, layout)):
            if packing.codec:
                raise RunError("a client mod changed the names or shapes of the reply's arrays, which a codec needs")
        elif packing.codec and layout.size:
            own, pack = bench.like_weights(messages.decode(weights)), messages._packer_of(weights)
            made = packing.encode(layout, entries, own, on_device(records[ARRAYS]), on_device(records.get(RESIDUAL)))
            _replace(bench, reply, layout, {key: pack(tensors) for key, tensors in made.items()})
        elif layout.is_masked and (packing.codec or not may_move):
            _leave_out_frozen(bench, reply, layout)
        elif layout.is_masked:
            unsure.append((reply, layout, _moved_frozen(layout, weights, records[ARRAYS], on_device)))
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


def _fits(weights: ArrayRecord, layout: Layout) -> bool:
    return all(name in weights and tuple(weights[name].shape) == shape for name, shape in layout.shapes.items())


def _may_move_frozen(bench: Workbench) -> bool:
    """The mask restores the weights after each step, but not after a mod, or a hook that runs outside the steps."""
    editing = [method for method in bench._configured.values() if method.needs.edits_model]
    return bool(bench._mods) or any(one.overrides(hook) for one in editing for hook in ("begin", "end_phase", "end"))


def _moved_frozen(layout: Layout, weights: ArrayRecord, start: Any, on_device: Callable[[Any], State]) -> Tensor:
    differs = layout.flat(on_device(weights)) != layout.flat(on_device(start))
    return differs.count_nonzero() > layout.free(differs).count_nonzero()
