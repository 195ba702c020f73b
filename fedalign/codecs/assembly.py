"""The codec that a config names, and the checks around one of a user's."""

import pkgutil
from collections.abc import Mapping

import torch
from torch import Tensor

from fedalign.codecs.base import Codec, CodecContext
from fedalign.config import Config
from fedalign.config.uploads import CODECS
from fedalign.errors import InputError, RunError
from fedalign.seeding import seeded_globals
from fedalign.training.needs import Needs
from fedalign.util.imports import accepted_arguments, construct, load_object


def configured_codec(config: Config) -> Codec | None:
    """None if updates are sent as they are, or if nothing is sent."""
    settings = config.upload
    if settings.name == "none" or config.strategy.name == "centralised":
        return None
    if settings.name in CODECS:
        kind = pkgutil.resolve_name(f"fedalign.codecs.{CODECS[settings.name]}")
        return kind(**accepted_arguments(kind, settings.model_dump()))
    codec = construct(load_object(settings.name, "upload.name"), settings.args, "upload.name")
    if not isinstance(codec, Codec):
        raise InputError(f"upload.name: {settings.name} is not a subclass of fedalign.codecs.Codec")
    for hook in ("encode", "decode"):
        if getattr(type(codec), hook) is getattr(Codec, hook):
            raise InputError(f"upload.name: {settings.name} has no method `{hook}`")
    return Checked(codec)


class Checked(Codec):
    """Runs a user's `codec` with the global generators seeded alike on both sides, and checks what it returns."""

    needs = Needs()

    def __init__(self, codec: Codec) -> None:
        self._codec, self._name = codec, type(codec).__name__
        self.error_feedback, self.needs = codec.error_feedback, codec.needs

    def encode(self, update: Tensor, context: CodecContext) -> dict[str, Tensor]:
        with seeded_globals(context.seed, device=update.device):
            encoded = self._codec.encode(self._copy(update), context)
        parts = list(encoded.items()) if isinstance(encoded, Mapping) else []
        if not parts or not all(isinstance(name, str) and isinstance(part, Tensor) for name, part in parts):
            raise RunError(f"{self._name}.encode must return a dict of one or more tensors, by name")
        for name, part in parts:
            try:
                torch.empty_like(part, device="cpu").numpy()
            except TypeError:
                raise RunError(
                    f"{self._name}.encode returns {name!r} as a tensor that Flower cannot carry; send a dense one of "
                    "a type that NumPy has, such as bfloat16's `.view(torch.int16)`"
                ) from None
        return {name: part.detach().to(update.device, copy=True) for name, part in parts}

    def decode(self, encoded: Mapping[str, Tensor], context: CodecContext) -> Tensor:
        device = next(iter(encoded.values())).device
        with seeded_globals(context.seed, device=device):
            update = self._codec.decode({name: self._copy(part) for name, part in encoded.items()}, context)
        if not isinstance(update, Tensor) or update.shape != (context.size,):
            found = f"shape {tuple(update.shape)}" if isinstance(update, Tensor) else type(update).__name__
            raise RunError(f"{self._name}.decode must return a vector of {context.size:,} entries, not {found}")
        return update.detach().to(device)

    def _copy(self, tensor: Tensor) -> Tensor:
        """The codec may edit what it is given."""
        return tensor.to("cpu" if self.needs.cpu else tensor.device, copy=True)
