"""Top-k sparsification with error feedback (Stich et al., arXiv 1809.07599)."""

from collections.abc import Mapping

from torch import Tensor

from fedalign.codecs.base import Codec, CodecContext
from fedalign.training.needs import Needs


class TopK(Codec):
    """Sends the `share` of entries that are largest in size, with their indices. The client keeps the rest.

    The entries are chosen across the whole update, whatever its layers, and an index takes 4 bytes. What is kept for
    a frozen entry waits until that entry is free, and a reset clears it.
    """

    error_feedback = True
    needs = Needs(private=True)

    def __init__(self, share: float = 0.01) -> None:
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share}")
        self.share = share

    def encode(self, update: Tensor, context: CodecContext) -> dict[str, Tensor]:
        indices = update.abs().topk(max(1, round(self.share * context.size)), sorted=False).indices
        return {"indices": indices.int() if context.size <= 2**31 else indices, "values": update[indices]}

    def decode(self, encoded: Mapping[str, Tensor], context: CodecContext) -> Tensor:
        values = encoded["values"]
        return values.new_zeros(context.size).index_copy_(0, encoded["indices"].long(), values)
