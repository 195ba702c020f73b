"""Build the codec that a config names, and check what a user's codec returns."""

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

_CPU = torch.device("cpu")
_MARK = " encoded "


def configured_codec(config: Config) -> Codec | None:
    """The codec of `config`. None if updates are sent as they are, or if nothing is sent."""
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
    return CheckedCodec(codec)


class CheckedCodec(Codec):
    """Runs a user's `codec` with the global generators seeded alike on both sides, and checks what it returns.

    One seed gives different draws on a CPU and on each model of GPU. So the names of tensors that were encoded on a GPU
    begin with that GPU's, and they are decoded on such a GPU even where the server otherwise works on the CPU.
    """

    needs = Needs()

    def __init__(self, codec: Codec) -> None:
        self._codec, self._name = codec, type(codec).__name__
        self.error_feedback, self.needs = codec.error_feedback, codec.needs

    def encode(self, update: Tensor, context: CodecContext) -> dict[str, Tensor]:
        device = _CPU if self.needs.cpu else update.device
        # The codec gets copies, since it may edit them.
        with seeded_globals(context.seed, device=device):
            encoded = self._codec.encode(update.to(device, copy=True), context)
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
        prefix = _prefix(device)
        return {prefix + name: part.detach().to(update.device, copy=True) for name, part in parts}

    def decode(self, encoded: Mapping[str, Tensor], context: CodecContext) -> Tensor:
        first_name, first = next(iter(encoded.items()))
        device = self._encoded_on(first_name)
        prefix = _prefix(device)
        parts = {name.removeprefix(prefix): part.to(device, copy=True) for name, part in encoded.items()}
        with seeded_globals(context.seed, device=device):
            update = self._codec.decode(parts, context)
        if not isinstance(update, Tensor) or update.shape != (context.size,):
            found = f"shape {tuple(update.shape)}" if isinstance(update, Tensor) else type(update).__name__
            raise RunError(f"{self._name}.decode must return a vector of {context.size:,} entries, not {found}")
        return update.detach().to(first.device)

    def _encoded_on(self, name: str) -> torch.device:
        """A device of the kind that encoded the tensor called `name`."""
        encoder, is_marked, _ = name.partition(_MARK)
        if not is_marked:
            return _CPU
        device = torch.device(encoder.partition(" ")[0])
        if not torch.get_device_module(device).is_available() or _prefix(device) != encoder + _MARK:
            raise RunError(
                f"{self._name} encoded on {encoder}, which the server lacks, so their random draws would differ; "
                "give the codec `needs = Needs(cpu=True)`"
            )
        return device


def _prefix(device: torch.device) -> str:
    if device.type == "cpu":
        return ""
    return (f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type) + _MARK
