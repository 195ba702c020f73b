"""The codec's interface."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fedalign.training.needs import Part


@dataclass(frozen=True)
class CodecContext:
    """What the client and the server both know of an upload, so that none of it need be sent."""

    round: int
    client: int
    size: int
    """The entries in the update."""
    sizes: Mapping[str, int]
    """How many of them belong to each parameter, in their order."""
    seed: int
    """Follows from the run's seed, the round and the client."""


class Codec(Part):
    """Turns a client's update into the tensors that it sends, and those back into an update. Override both methods.

    The update is one vector: the change in every trainable entry that no mask froze. The bytes of the tensors that
    `encode` returns are what `bytes_up` counts, and a boolean takes a byte. Keep nothing on `self`, since any process
    may make any call. Unless the class sets `needs = Needs()`, both methods get copies on the CPU, and run with the
    global generators seeded alike.

    Examples:
        >>> class Half(Codec):
        ...     def encode(self, update, context):
        ...         return {"values": update.half()}
        ...
        ...     def decode(self, encoded, context):
        ...         return encoded["values"].float()
    """

    error_feedback = False
    """If true, each client adds to its update whatever the codec lost of its previous update."""

    def encode(self, update: Tensor, context: CodecContext) -> dict[str, Tensor]:
        """On the client. Returns the tensors to send."""
        raise NotImplementedError

    def decode(self, encoded: Mapping[str, Tensor], context: CodecContext) -> Tensor:
        """On the server, and with `error_feedback` on the client too. Returns a vector of `context.size` entries."""
        raise NotImplementedError
