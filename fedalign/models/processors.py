"""What a pretrained model's own library does to an image."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedalign.config.model import ModelSettings
from fedalign.data.description import StoredImages
from fedalign.errors import InputError
from fedalign.models.libraries import loading

_PROBE_SIDE = 61
LEVELS = 3 / 255
"""How far two resizings may differ. Each of two passes may round the other way, and the second magnifies the first."""


def image_settings(model: ModelSettings, resize: int | None = None) -> dict[str, Any]:
    """The `data` keys that give an image what the library would, but for a centre crop. `resize` is the user's own."""
    found = dict(_asked(model.name, model.pretrained))
    sides = model.args.get("img_size" if model.name == "timm" else "image_size", found["resize"])
    height, width = sides if isinstance(sides, list | tuple) else (sides, sides)
    if height != width and resize is None:
        raise InputError(f"{model.pretrained} takes images of {height}×{width}, and ours are square; set data.resize")
    return found | {"resize": height}


def processor_of(model: ModelSettings) -> Any:
    """A Hugging Face model's image processor."""
    with loading(model.name, model.pretrained, "preprocessing") as name:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def library_pixels(model: ModelSettings, image: Image.Image, side: tuple[int, int]) -> Tensor:
    """The library's own tensor for the whole `image`, at the height and width of `side`."""
    if model.name == "timm":
        import timm

        found = _timm_config(model.pretrained)
        whole = {"input_size": (found["input_size"][0], *side), "crop_pct": 1.0, "crop_mode": "squash"}
        return timm.data.create_transform(**found | whole)(image)
    processor = processor_of(model)
    resized = image.resize(side[::-1], Image.Resampling[_filter_of(processor).upper()])
    return pixels(processor, resized, do_resize=False, do_center_crop=False)


def pixels(processor: Any, image: Image.Image, **options: Any) -> Tensor:
    """What a Hugging Face `processor` makes of one `image`."""
    return processor(image, return_tensors="pt", **options)["pixel_values"][0]


def processor_like(model: ModelSettings, kept: StoredImages, shape: tuple[int, ...]) -> Any:
    """A Hugging Face processor that prepares a whole image as a run did, to the `shape` of the model's input."""
    from transformers import ViTImageProcessor

    ours, (channels, height, width) = kept.settings, shape
    resample = Image.Resampling[ours.get("interpolation", "bilinear").upper()]
    options = {"do_resize": True, "size": {"height": height, "width": width}, "resample": int(resample)}
    options |= {"do_center_crop": False, "do_flip_channel_order": bool(ours.get("bgr"))}
    options |= {"do_normalize": True, "image_mean": ours["mean"], "image_std": ours["std"]}
    noise = np.random.default_rng(0).integers(256, size=(5, 7, channels), dtype=np.uint8)
    image = Image.fromarray(noise.squeeze()).resize((_PROBE_SIDE, 2 * _PROBE_SIDE), Image.Resampling.BILINEAR)
    wanted = torch.tensor(np.atleast_3d(np.asarray(image.resize((width, height), resample)))).permute(2, 0, 1) / 255
    mean, std = torch.tensor([ours["mean"], ours["std"]])[..., None, None]
    own = processor_of(model)
    # Some processors cannot be kept from cropping. ViT's has no ways of its own.
    for kind, stored in ((type(own), own.to_dict()), (ViTImageProcessor, {})):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            processor = kind.from_dict(stored | options)
            found = pixels(processor, image) * std + mean
            found = found.flip(0) if ours.get("bgr") else found
            if kept.are_bytes and found.shape == wanted.shape and found.allclose(wanted, atol=LEVELS):
                return processor
    warnings.warn("no processor repeats this run's preprocessing; follow the images in model.json", stacklevel=1)
    return own


@lru_cache
def _asked(hub: str, pretrained: str | None) -> dict[str, Any]:
    if hub == "timm":
        found = _timm_config(pretrained)
        channels, *sides = found["input_size"]
        colours = {"channels": channels, "mean": list(found["mean"]), "std": list(found["std"])}
        return {"resize": sides, "interpolation": found["interpolation"], **colours}
    processor = processor_of(ModelSettings(name=hub, pretrained=pretrained))
    with loading(hub, pretrained, "preprocessing"):
        stated = {key: _listed(getattr(processor, f"image_{key}", None)) for key in ("mean", "std")}
        mode = "L" if len(stated["mean"]) == 1 and not getattr(processor, "do_convert_rgb", False) else "RGB"
        found = _measured(lambda colour: pixels(processor, Image.new(mode, (_PROBE_SIDE,) * 2, colour)))
        for key, values in stated.items():
            # The stated numbers are the exact ones, where they tell the whole story.
            if len(values) == found["channels"] and torch.tensor(values).allclose(torch.tensor(found[key]), atol=1e-5):
                found[key] = values
        return found | {"interpolation": _filter_of(processor)}


def _measured(process: Callable[[str], Tensor]) -> dict[str, Any]:
    """Read the settings off plain colours, since each processor has its own switches for scale and order."""
    channels, height, width = process("black").shape
    black, white, red = (process(colour)[:, height // 2, width // 2].double() for colour in ("black", "white", "red"))
    std = 1 / (white - black)
    is_reversed = channels == 3 and int(((red - black) * std).argmax()) == 2
    means, stds = ([round(value, 7) + 0.0 for value in values.tolist()] for values in (-black * std, std))
    sides = None if (height, width) == (_PROBE_SIDE,) * 2 else (height, width)
    return {"resize": sides, "channels": channels, "bgr": is_reversed, "mean": means, "std": stds}


@lru_cache
def _timm_config(pretrained: str | None) -> dict[str, Any]:
    with loading("timm", pretrained, "preprocessing") as name, torch.random.fork_rng([]):
        import timm

        return timm.data.resolve_model_data_config(timm.create_model(name))


def _filter_of(processor: Any) -> str:
    resample = getattr(processor, "resample", None)
    return "bilinear" if resample is None else Image.Resampling(resample).name.lower()


def _listed(values: Any) -> list[float]:
    return [float(value) for value in values] if isinstance(values, list | tuple) else []
