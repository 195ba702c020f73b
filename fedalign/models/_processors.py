"""What a pretrained model's own library does to an image."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fedalign.config.training import ModelSettings
from fedalign.errors import InputError
from fedalign.models._libraries import loading

_PROBE_SIDE = 61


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
