"""timm's and Hugging Face's models by name, and the preprocessing that they were trained with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from fedalign.config import Config
from fedalign.config.data import TEXTS, DataSettings
from fedalign.config.training import HUBS, ModelSettings
from fedalign.data.tokens import Tokens
from fedalign.errors import InputError
from fedalign.extras import require

_LOADED: set[tuple[str, str]] = set()


def load_pretrained(settings: ModelSettings, num_classes: int, tokens: Tokens | None) -> nn.Module:
    """The model that `settings` name. Its classifier is drawn anew unless it has `num_classes` already."""
    with _loading(settings.name, settings.pretrained, "model") as name:
        if settings.name == "timm":
            import timm

            return timm.create_model(name, **{"pretrained": True, "num_classes": num_classes} | settings.args)
        import transformers

        options: dict[str, Any] = {"trust_remote_code": False}
        if tokens and tokens.has_targets:
            return transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False, **options | settings.args)
        options |= {"num_labels": num_classes, "ignore_mismatched_sizes": True} | settings.args
        if tokens is None:
            return transformers.AutoModelForImageClassification.from_pretrained(name, **options)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
    # A decoder finds each sequence's end by this id, and refuses a batch if there is none.
    model.config.pad_token_id = -1 if tokens.pad is None else tokens.pad
    if tokens.pad is not None:
        model.register_forward_pre_hook(partial(_hide_padding, tokens.pad), with_kwargs=True)
    return model


def data_settings(config: Config) -> DataSettings:
    """The `data` of `config`, in which a pretrained model's own preprocessing fills whatever is unset."""
    data, model = config.data, config.model
    if model.name not in HUBS or data.tokens:
        return data
    own = {"tokenizer": model.pretrained} if data.name in TEXTS else _image_settings(model.name, model.pretrained)
    return data.model_copy(update={key: value for key, value in own.items() if getattr(data, key) is None})


@lru_cache
def _image_settings(hub: str, pretrained: str | None) -> dict[str, Any]:
    with _loading(hub, pretrained, "preprocessing") as name, torch.random.fork_rng([]):
        if hub == "timm":
            import timm

            found = timm.create_model(name).pretrained_cfg
            (channels, side, _), mean, std = found["input_size"], found["mean"], found["std"]
        else:
            from transformers import AutoImageProcessor

            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
            size = processor["crop_size"] if processor.get("do_center_crop") else processor["size"]
            side, mean, std = (
                size.get("height") or size["shortest_edge"],
                processor["image_mean"],
                processor["image_std"],
            )
            channels = len(mean)
            mean, std = (mean, std) if processor.get("do_normalize", True) else ([0.0], [1.0])
    return {"resize": side, "channels": channels, "mean": list(mean), "std": list(std)}


@contextmanager
def _loading(hub: str, pretrained: str | None, purpose: str) -> Iterator[str]:
    """Yields the name that the library knows the model by, and blames the key for whatever goes wrong."""
    if not pretrained:
        raise InputError(f'model.name = "{hub}" needs model.pretrained, to say which model')
    require("timm" if hub == "timm" else "transformers", f'model.name = "{hub}"')
    try:
        if hub == "timm":
            yield pretrained.removeprefix("timm/")
        else:
            with _quiet_transformers(repeat=(pretrained, purpose) in _LOADED):
                yield pretrained
            _LOADED.add((pretrained, purpose))
    except Exception as error:
        raise InputError(f"model.pretrained: cannot load {pretrained}: {type(error).__name__}: {error}") from error


@contextmanager
def _quiet_transformers(*, repeat: bool) -> Iterator[None]:
    """Every worker and lane loads the model, and each would draw a progress bar and `repeat` the warnings."""
    from transformers.utils import logging

    had_bars, level = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.set_verbosity(logging.ERROR if repeat else level)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _hide_padding(pad: int, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, {"attention_mask": args[0] != pad} | kwargs
