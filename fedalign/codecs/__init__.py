"""Codecs, which compress a client's update on its way to the server. One file each."""

from fedalign.codecs.base import Codec, CodecContext
from fedalign.codecs.quantise import Quantise
from fedalign.codecs.top_k import TopK

__all__ = ["Codec", "CodecContext", "Quantise", "TopK"]
