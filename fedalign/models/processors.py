"""Find the `data` settings that repeat a pretrained model's evaluation transform, and the reverse for an export."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedalign.config.model import ModelSettings
from fedalign.data.description import StoredImages
from fedalign.data.images.new_images import ImagePreparer
from fedalign.errors import InputError
from fedalign.models.libraries import loading, source_args

Settings = dict[str, Any]
Transform = Callable[[Image.Image], Tensor]

_PROBE_SIDE = 61
_PROBE_SIZES = ((61, 122), (97, 61), (61, 83), (70, 61))
# How far two resizings may differ. Each of two passes may round the other way, and the second magnifies the first.
_TOLERANCE = 3 / 255
_IMAGENET_CROP = 224 / 256
_WHOLE = {"centre_crop": 1.0, "keep_aspect": False}
_KNOWN: dict[str, tuple[Settings, bool]] = {}


def image_settings(model: ModelSettings, resize: int | None = None) -> Settings:
    """The `data` keys that prepare an image as the model's library does. `resize` is the user's own setting."""
    found, _ = _library_settings(model)
    sides = model.args.get("img_size" if model.name == "timm" else "image_size", found["resize"])
    height, width = sides if isinstance(sides, list | tuple) else (sides, sides)
    if height != width and resize is None:
        raise InputError(f"{model.pretrained} takes images of {height}×{width}, and ours are square; set data.resize")
    return found | {"resize": height}


def repeats_library(model: ModelSettings) -> bool:
    """Whether `image_settings` are all that the model's library does to an image."""
    return _library_settings(model)[1]


def processor_like(model: ModelSettings, settings: Settings, shape: tuple[int, ...]) -> Any:
    """A Hugging Face processor that prepares images of that `shape` as the `data` keys in `settings` do, or None."""
    from transformers import BitImageProcessor, ViTImageProcessor

    channels, height, width = shape
    share, resample = settings.get("centre_crop"), Image.Resampling[settings.get("interpolation", "bilinear").upper()]
    colours = {"do_normalize": True, "image_mean": settings["mean"], "image_std": settings["std"]}
    colours |= {"do_flip_channel_order": bool(settings.get("bgr")), "resample": int(resample), "do_resize": True}
    size, own = {"height": height, "width": width}, _processor_of(model)
    sizes: list[Settings] = [{"size": size, "do_center_crop": False}]
    if share:
        sides = dict.fromkeys(["shortest_edge"] if settings["keep_aspect"] else size, int(height / share))
        # ConvNeXt's processor works out its crop from `crop_pct`.
        sizes = [{"size": sides, "do_center_crop": True, "crop_size": size}]
        sizes += [{"size": {"shortest_edge": height}, "crop_pct": share}]
    # Some processors cannot be set to every size and crop. These two have no habits of their own.
    plain = BitImageProcessor if share else ViTImageProcessor
    choices = [(type(own), own.to_dict() | colours | one) for one in ({}, *sizes)]
    for kind, options in [*choices, (plain, colours | sizes[0] | {"do_convert_rgb": channels == 3})]:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            processor = kind.from_dict(options)
            if repeats(partial(_pixels, processor), settings, shape):
                return processor
    return None


def repeats(transform: Transform, settings: Settings, shape: tuple[int, ...]) -> bool:
    """Whether a library's `transform` makes the same inputs of that `shape` as the `data` keys in `settings` do."""
    return all(_difference(transform(image), image, settings, shape) <= _TOLERANCE for image in _probes(shape[0]))


def _library_settings(model: ModelSettings) -> tuple[Settings, bool]:
    key = repr((model.name, model.pretrained, source_args(model)))
    if key not in _KNOWN:
        with loading(model.name, model.pretrained, "preprocessing") as name:
            _KNOWN[key] = _timm_settings(name, model) if model.name == "timm" else _processor_settings(model)
    return _KNOWN[key]


def _timm_settings(name: str, model: ModelSettings) -> tuple[Settings, bool]:
    import timm

    with torch.random.fork_rng([]):
        found = timm.data.resolve_model_data_config(timm.create_model(name, **source_args(model)))
    channels, *sides = found["input_size"]
    settings = {"resize": sides, "interpolation": found["interpolation"]}
    settings |= {"channels": channels, "mean": list(found["mean"]), "std": list(found["std"])}
    if found["crop_mode"] == "border" or found["crop_pct"] > 1:
        return settings | _WHOLE, False  # both pad the image
    crop = {"centre_crop": found["crop_pct"], "keep_aspect": found["crop_mode"] != "squash", "crop_rounding": "even"}
    return settings | crop, True


def _processor_settings(model: ModelSettings) -> tuple[Settings, bool]:
    """Measure what the processor does, since each kind has its own switches for scale, order and crop."""
    processor = _processor_of(model)
    stated = {key: _listed(getattr(processor, f"image_{key}", None)) for key in ("mean", "std")}
    mode = "L" if len(stated["mean"]) == 1 and not getattr(processor, "do_convert_rgb", False) else "RGB"
    found = _colour_settings(lambda colour: _pixels(processor, Image.new(mode, (_PROBE_SIDE,) * 2, colour)))
    for key, values in stated.items():
        # The stated numbers are exact, where the measured numbers bear them out.
        if len(values) == found["channels"] and torch.tensor(values).allclose(torch.tensor(found[key]), atol=1e-5):
            found[key] = values
    resample = getattr(processor, "resample", None)
    found["interpolation"] = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    pairs = [(_pixels(processor, image), image) for image in _probes(1 if mode == "L" else 3)]

    def worst(crop: Settings, side: int | None) -> float:
        settings = found | crop | {"resize": side}
        return max(_difference(theirs, image, settings, tuple(theirs.shape)) for theirs, image in pairs)

    if worst(_WHOLE, None) <= _TOLERANCE:
        return found | _WHOLE, True
    if found["resize"]:
        side = found["resize"][0]
        best = min(_possible_crops(processor, side), key=lambda crop: worst(crop, side))
        if worst(best, side) <= _TOLERANCE:
            return found | best, True
    return found | _WHOLE, False


def _colour_settings(process: Callable[[str], Tensor]) -> Settings:
    """Read the size, the channels and their scale off plain black, white and red images."""
    channels, height, width = process("black").shape
    black, white, red = (process(colour)[:, height // 2, width // 2].double() for colour in ("black", "white", "red"))
    std = 1 / (white - black)
    is_reversed = channels == 3 and int(((red - black) * std).argmax()) == 2
    means, stds = ([round(value, 7) + 0.0 for value in values.tolist()] for values in (-black * std, std))
    sides = None if (height, width) == (_PROBE_SIDE,) * 2 else (height, width)
    return {"resize": sides, "channels": channels, "bgr": is_reversed, "mean": means, "std": stds}


def _possible_crops(processor: Any, side: int) -> Iterator[Settings]:
    size = processor.to_dict().get("size") or {}
    resized = size.get("shortest_edge") or size.get("height") or side
    # The quotient may round up, and the side that is worked out from it would then be a pixel short.
    stated = side / resized if int(side / (side / resized)) == resized else math.nextafter(side / resized, 0)
    shares = dict.fromkeys([getattr(processor, "crop_pct", None) or stated, stated, _IMAGENET_CROP])
    for share, keep_aspect, rounding in product(shares, (True, False), ("down", "even")):
        if 0.25 <= share <= 1:
            yield {"centre_crop": share, "keep_aspect": keep_aspect, "crop_rounding": rounding}


def _difference(theirs: Tensor, image: Image.Image, settings: Settings, shape: tuple[int, ...]) -> float:
    """The largest gap, on the [0, 1] scale, between a library's tensor for `image` and the tensor from `settings`."""
    preparer = ImagePreparer(StoredImages(shape=shape, are_bytes=True, settings=settings), has_scale=True)
    [[ours]] = preparer.batches(preparer.pictures([image]), 1)
    if ours.shape != theirs.shape:
        return math.inf
    return float(((ours - theirs) * torch.tensor(settings["std"])[:, None, None]).abs().max())


@cache
def _probes(channels: int) -> list[Image.Image]:
    """Smooth images of several shapes, on which a crop that is off by one pixel shows."""
    noise = np.random.default_rng(0).integers(256, size=(7, 9, channels), dtype=np.uint8)
    return [Image.fromarray(noise.squeeze()).resize(size, Image.Resampling.BILINEAR) for size in _PROBE_SIZES]


def _processor_of(model: ModelSettings) -> Any:
    with loading(model.name, model.pretrained, "preprocessing") as name:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(name, **source_args(model))


def _pixels(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]


def _listed(values: Any) -> list[float]:
    return [float(value) for value in values] if isinstance(values, list | tuple) else []
