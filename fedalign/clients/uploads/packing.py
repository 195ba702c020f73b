"""Smaller uploads: a client sends only the entries that it could change, through any codec.

The server knows the round's weights and mask, so it rebuilds the client's whole model, and no later part can tell.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fedalign.clients import messages
from fedalign.clients.messages import State, TensorArray
from fedalign.clients.uploads.layout import Layout
from fedalign.codecs import CodecContext
from fedalign.codecs.assembly import configured_codec
from fedalign.config import Config
from fedalign.errors import RunError
from fedalign.masks import Mask
from fedalign.runs.experiment import tied_names, trainable
from fedalign.seeding import derive_seed

PACKED = "packed"
"""The record of a reply that stands for its parameters. "arrays" then holds only the model's other tensors."""
FREE_ONLY = "free-entries-only"
"""The config entry by which a server says that frozen entries may be left out."""
RESIDUAL_KEY = "upload"
RESIDUAL = messages.slot_record(RESIDUAL_KEY, messages.CLIENT_STATE)
"""The record of what a codec with error feedback has lost of a client's updates."""
_VALUES = "values"


class Packing:
    """How the parameters of `model` travel under `config`. Each client and the server make the same one.

    `draw` gives a mask's frozen entries on the CPU, where the caller has them already.
    """

    def __init__(self, config: Config, model: nn.Module, draw: Callable[[Mask], State] | None = None) -> None:
        self.codec, self._config = configured_codec(config), config
        # A mask reads only shapes, so these hold no memory.
        like = {name: torch.empty((), dtype=one.dtype).expand(one.shape) for name, one in trainable(model).items()}
        self._shapes = {name: weight.shape for name, weight in like.items()}
        self._dtype = torch.cat([torch.empty(0, dtype=weight.dtype) for weight in like.values()]).dtype
        self._tied = {alias: name for alias, name in tied_names(model).items() if name in like}
        self._draw = draw or (lambda mask: mask.frozen(like))
        self._layouts = lru_cache(1)(self._new_layout)

    def layout(self, entries: Mapping[str, Any], kept_local: Collection[str]) -> Layout:
        """What a client can change if its message has these `entries`, but for its `kept_local` weights."""
        mask = messages.read_mask(entries)
        # Under a mask that reverses every entry trains, and a client's own first weights differ in every entry.
        if mask and (mask.reverses or (self._config.client.independent_init and entries["server-round"] == 1)):
            mask = None
        return self._layouts(mask, frozenset(kept_local))

    def others(self, layout: Layout, names: Collection[str]) -> list[str]:
        """Those of a model's `names` that `layout` does not stand for."""
        return [name for name in names if self._tied.get(name, name) not in layout.shapes]

    def free_entries(self, layout: Layout, weights: ArrayRecord) -> ArrayRecord:
        """On the client, with no codec: the record of the free entries in `weights`."""
        record = messages._filled(ArrayRecord(), {_VALUES: _FreeEntries(layout, weights, self._dtype)})
        return record if messages._packer_of(weights) is messages.wrap else messages.encoded(record)

    def encode(
        self, layout: Layout, entries: Mapping[str, Any], weights: State, start: State, residual: State
    ) -> dict[str, State]:
        """On the client: the records for `weights` less `start`, through the codec, and for any new `residual`."""
        assert self.codec
        context = self._context(layout, entries["server-round"], entries["client"])
        update = layout.free(layout.flat(weights) - layout.flat(start))
        update = update.to(torch.promote_types(self._dtype, torch.float32))
        if not self.codec.error_feedback:
            return {PACKED: self.codec.encode(update, context)}
        # The residual covers every entry, so that one which is frozen now keeps its own for a later round.
        kept = layout.flat(residual) if residual else update.new_zeros(layout.total)
        update = update + layout.free(kept)
        encoded = self.codec.encode(update, context)
        lost = update - self.codec.decode(encoded, context).to(update.dtype)
        return {PACKED: encoded, RESIDUAL: layout.named(layout.with_free(kept, lost))}

    def unpack(
        self,
        client: int,
        entries: Mapping[str, Any],
        start: State,
        kept_local: Collection[str],
        record: ArrayRecord | None,
    ) -> State:
        """On the server: the parameters of a `client` that was sent `entries` and `start`, from any packed `record`."""
        if record is None:
            if self.codec and self.layout(entries, kept_local).size:
                raise RunError("upload.name needs fedalign's own ClientApp, and a client sent its weights whole")
            return {}
        if isinstance(free := record.get(_VALUES), _FreeEntries):
            return messages.decode(free.weights)
        layout = self.layout(entries, kept_local)
        flat = layout.flat(start)
        encoded = {name: tensor.to(flat.device) for name, tensor in messages.decode(record).items()}
        if self.codec and layout.size:
            update = self.codec.decode(encoded, self._context(layout, entries["server-round"], client))
            values = (layout.free(flat) + update).to(flat.dtype)
        else:
            values = encoded[_VALUES]
        weights = {
            name: one.to(start[name].dtype) for name, one in layout.named(layout.with_free(flat, values)).items()
        }
        return weights | {alias: weights[name] for alias, name in self._tied.items() if name in weights}

    def _new_layout(self, mask: Mask | None, kept_local: frozenset[str]) -> Layout:
        shapes = {name: shape for name, shape in self._shapes.items() if name not in kept_local}
        return Layout(shapes, self._draw(mask) if mask else {})

    def _context(self, layout: Layout, number: int, client: int) -> CodecContext:
        seed = derive_seed(self._config.seed, "upload", number, client)
        return CodecContext(number, client, layout.size, layout.sizes, seed)


class _FreeEntries(TensorArray):
    """The free entries of `weights`, gathered when they leave this process. A server within it reads `weights`."""

    weights: ArrayRecord
    _layout: Layout
    _dtype: torch.dtype

    def __init__(self, layout: Layout, weights: ArrayRecord, dtype: torch.dtype) -> None:
        vars(self).update(_layout=layout, weights=weights, _dtype=dtype)

    @cached_property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return self._layout.free(self._layout.flat(messages.decode(self.weights)))

    @property
    def _encoded_bytes(self) -> int:
        return messages._encoded_size(self._dtype, (self._layout.size,))
