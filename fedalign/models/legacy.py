"""How release fd8f702 loaded and adapted a model. Only its own runs, when they are carried on, still go this way."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from fedalign.config.training import ModelSettings
from fedalign.data.text.tokens import Tokens
from fedalign.models.libraries import loading


def load_transformers(settings: ModelSettings, num_classes: int, tokens: Tokens | None) -> nn.Module:
    with loading(settings.name, settings.pretrained, "model") as name:
        import transformers

        options: dict[str, Any] = {"trust_remote_code": False}
        if tokens and tokens.has_targets:
            return transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False, **options | settings.args)
        options |= {"num_labels": num_classes, "ignore_mismatched_sizes": True} | settings.args
        if tokens is None:
            return transformers.AutoModelForImageClassification.from_pretrained(name, **options)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
    model.config.pad_token_id = -1 if tokens.pad is None else tokens.pad
    if tokens.pad is not None:
        model.register_forward_pre_hook(partial(_hide_padding, tokens.pad), with_kwargs=True)
    return model


def classifier(model: nn.Module, num_classes: int) -> nn.Module | None:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return next((layer for layer in reversed(layers) if len(layer.weight) == num_classes), None)


@lru_cache
def image_settings(hub: str, pretrained: str | None) -> dict[str, Any]:
    with loading(hub, pretrained, "preprocessing") as name, torch.random.fork_rng([]):
        if hub == "timm":
            import timm

            found = timm.create_model(name).pretrained_cfg
            (channels, side, _), mean, std = found["input_size"], found["mean"], found["std"]
        else:
            from transformers import AutoImageProcessor

            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
            size = processor["crop_size"] if processor.get("do_center_crop") else processor["size"]
            side = size.get("height") or size["shortest_edge"]
            mean, std = processor["image_mean"], processor["image_std"]
            channels = len(mean)
            mean, std = (mean, std) if processor.get("do_normalize", True) else ([0.0], [1.0])
    return {"resize": side, "channels": channels, "mean": list(mean), "std": list(std)}


def _hide_padding(pad: int, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, {"attention_mask": args[0] != pad} | kwargs if args else kwargs
