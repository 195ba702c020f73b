"""Smaller uploads: a client sends only the entries that it could change, through any codec.

The server knows the round's weights and mask, so it rebuilds the client's whole model, and no later part can tell.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fedalign.clients import messages
from fedalign.clients.messages import State, TensorArray
from fedalign.codecs import CodecContext
from fedalign.codecs.assembly import configured_codec
from fedalign.config import Config
from fedalign.data.batching import send
from fedalign.errors import RunError
from fedalign.masks import Anchors, Mask
from fedalign.runs.experiment import trainable
from fedalign.seeding import derive_seed

PACKED = "packed"
"""The record of a reply that stands for its parameters. "arrays" then holds only the model's other tensors."""
FREE_ONLY = "free-entries-only"
"""The config entry by which a server says that a reply may leave out frozen entries and tied weights' aliases."""
RESIDUAL_KEY = "upload"
RESIDUAL = messages.part_record(RESIDUAL_KEY, messages.CLIENT_STATE)
"""The record of what a codec with error feedback has lost of a client's updates."""
_VALUES = "values"


class UploadLayout:
    """The entries that a client can change, as one vector: the parameters of these `shapes`, less the `frozen` entries.

    `frozen` is on the CPU, so that nothing here waits for a GPU.
    """

    def __init__(self, shapes: Mapping[str, torch.Size], frozen: Mapping[str, Tensor]) -> None:
        self.shapes, self._frozen = shapes, {name: one.numpy() for name, one in frozen.items() if name in shapes}
        self._lengths = [shape.numel() for shape in shapes.values()]
        self.sizes = {
            name: length - int(np.count_nonzero(self._frozen.get(name, ())))
            for name, length in zip(shapes, self._lengths, strict=True)
        }
        """Each parameter's free entries."""
        self.size, self.total = sum(self.sizes.values()), sum(self._lengths)
        self.is_masked = self.size < self.total
        self._placed: dict[torch.device, Tensor] = {}

    def flat(self, state: Mapping[str, Tensor]) -> Tensor:
        """All entries of the parameters in `state`, frozen or free, in the widest of their types."""
        return torch.cat([state[name].reshape(-1) for name in self.shapes])

    def free(self, flat: Tensor) -> Tensor:
        """The free entries of `flat`."""
        return flat.index_select(0, self._positions_on(flat.device)) if self.is_masked else flat

    def with_free(self, flat: Tensor, values: Tensor) -> Tensor:
        """Return `flat` with its free entries set to `values`. This may edit `flat`."""
        return flat.index_copy_(0, self._positions_on(flat.device), values) if self.is_masked else values

    def named(self, flat: Tensor) -> State:
        """Split `flat` into views, by parameter."""
        parts = zip(self.shapes.items(), flat.split(self._lengths), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    @cached_property
    def _positions(self) -> np.ndarray:
        frozen = [self._frozen.get(name, np.zeros(shape, bool)).reshape(-1) for name, shape in self.shapes.items()]
        return np.flatnonzero(~np.concatenate(frozen))

    def _positions_on(self, device: torch.device) -> Tensor:
        if device not in self._placed:
            self._placed[device] = send(self._positions, device)
        return self._placed[device]


class Packing:
    """How the parameters of `model` travel under `config`. Each client and the server make an equal Packing.

    `draw` gives a mask's frozen entries on the CPU, where the caller has them already.
    """

    def __init__(self, config: Config, model: nn.Module, draw: Callable[[Mask], State] | None = None) -> None:
        self.codec, self._config = configured_codec(config), config
        # A mask reads only shapes, so these hold no memory.
        like = {name: torch.empty((), dtype=one.dtype).expand(one.shape) for name, one in trainable(model).items()}
        self._shapes = {name: weight.shape for name, weight in like.items()}
        self._dtype = torch.cat([torch.empty(0, dtype=weight.dtype) for weight in like.values()]).dtype
        self._draw = draw or (lambda mask: mask.frozen(like))
        self._layouts = lru_cache(1)(self._new_layout)

    def layout(self, entries: Mapping[str, Any], kept_local: Collection[str]) -> UploadLayout:
        """The layout of the upload that answers a message with these `entries`. It omits the `kept_local` weights."""
        mask = messages.read_mask(entries)
        # Under a mask that reverses every entry trains, and a client's own first weights share only any anchors.
        starts_apart = self._config.client.independent_init and entries["server-round"] == 1
        if mask and (mask.reverses or (starts_apart and not isinstance(mask, Anchors))):
            mask = None
        return self._layouts(mask, frozenset(kept_local))

    def free_entries(self, layout: UploadLayout, weights: ArrayRecord) -> ArrayRecord:
        """On the client, with no codec: the record of the free entries in `weights`."""
        record = messages.filled(ArrayRecord(), {_VALUES: _FreeEntries(layout, weights, self._dtype)})
        return record if messages.packer_of(weights) is messages.wrap else messages.encoded(record)

    def encode(
        self, layout: UploadLayout, entries: Mapping[str, Any], weights: State, start: State, residual: State
    ) -> dict[str, State]:
        """On the client: the records for `weights` less `start`, through the codec, and for any new `residual`."""
        assert self.codec
        context = self._context(layout, entries["server-round"], entries["client"])
        update = layout.free(layout.flat(weights) - layout.flat(start))
        update = update.to(torch.promote_types(self._dtype, torch.float32))
        if not self.codec.error_feedback:
            return {PACKED: self.codec.encode(update, context)}
        # The residual covers every entry, so that an entry that is frozen now keeps its residual for a later round.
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
        weights = layout.named(layout.with_free(flat, values))
        return {name: weight.to(start[name].dtype) for name, weight in weights.items()}

    def _new_layout(self, mask: Mask | None, kept_local: frozenset[str]) -> UploadLayout:
        shapes = {name: shape for name, shape in self._shapes.items() if name not in kept_local}
        return UploadLayout(shapes, self._draw(mask) if mask else {})

    def _context(self, layout: UploadLayout, number: int, client: int) -> CodecContext:
        seed = derive_seed(self._config.seed, "upload", number, client)
        return CodecContext(number, client, layout.size, layout.sizes, seed)


class _FreeEntries(TensorArray):
    """The free entries of `weights`, gathered when they leave this process. A server within it reads `weights`."""

    weights: ArrayRecord
    _layout: UploadLayout
    _dtype: torch.dtype

    def __init__(self, layout: UploadLayout, weights: ArrayRecord, dtype: torch.dtype) -> None:
        vars(self).update(_layout=layout, weights=weights, _dtype=dtype)

    @cached_property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return self._layout.free(self._layout.flat(messages.decode(self.weights)))

    @property
    def encoded_bytes(self) -> int:
        return messages.encoded_size(self._dtype, (self._layout.size,))
