"""timm's and Hugging Face's models by name, and the preprocessing that they were trained with."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedalign.config import Config
from fedalign.config.data import DEFAULT_CONTEXT, TABLES, TEXTS, DataSettings, with_client_column
from fedalign.config.model import HUBS, ModelSettings
from fedalign.data.text.prompts import ANSWER_TOKENS, PROMPT_TOKENS
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError
from fedalign.models.libraries import loading, quiet_transformers, source_args
from fedalign.models.origin import attach_origin
from fedalign.models.processors import image_settings

_MOST_TOKENS = 1_000_000


def load_pretrained(settings: ModelSettings, num_classes: int, tokens: Tokens | None) -> nn.Module:
    """Load the model that `settings` name. Its classifier is drawn anew unless it has `num_classes` already."""
    with loading(settings.name, settings.pretrained, "model") as name:
        if settings.name == "timm":
            return _from_timm(name, settings, num_classes)
        return _from_transformers(name, settings, num_classes, tokens)


def data_settings(config: Config) -> DataSettings:
    """The `data` of `config`, in which a pretrained model's own preprocessing fills whatever is unset."""
    data, model = with_client_column(config.data, config.partition), config.model
    if model.name not in HUBS or data.tokens:
        return data
    own: dict[str, Any] = {}
    if data.is_text or (data.name == "leaf" and _reads_text(model)):
        own = _text_settings(model, data) if model.name == "huggingface" else {}
    elif data.name not in TABLES or data.name == "leaf":
        own = image_settings(model, data.resize)
    return data.model_copy(update={key: value for key, value in own.items() if getattr(data, key) is None})


def _text_settings(settings: ModelSettings, data: DataSettings) -> dict[str, Any]:
    """The `data` keys that read a text as a Hugging Face model expects."""
    config, source, name = _config_of(settings), source_args(settings), str(settings.pretrained)
    if Path(name).is_dir():
        name = str(Path(name, source.get("subfolder", "")))
    else:
        name += "".join(
            f"{mark}{source[key]}" for mark, key in (("@", "revision"), (":", "subfolder")) if source.get(key)
        )
    longest = longest_text(config)
    own = {"tokenizer": name, "vocabulary": getattr(config.get_text_config(), "vocab_size", None)}
    if data.task != "generation":
        # Windows lose no text, and their logits take memory by the position, so they stay short.
        return own | {"context": min(longest, DEFAULT_CONTEXT) if data.name in TEXTS else longest}
    own["answer_tokens"] = answer = data.answer_tokens or min(ANSWER_TOKENS, longest // 2)
    if config.is_encoder_decoder:
        return own | {"context": min(PROMPT_TOKENS, longest), "prompt_format": "encoder-decoder"}
    return own | {"context": max(1, min(PROMPT_TOKENS, longest - answer))}


def longest_text(config: Any) -> int:
    """The most tokens that a model has positions for. Its tokeniser may state a lower limit."""
    from transformers import MODEL_MAPPING, AutoModel

    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return _MOST_TOKENS
    if type(config) not in MODEL_MAPPING:
        return positions
    with torch.device("meta"), torch.random.fork_rng([]), quiet_transformers():
        modules = AutoModel.from_config(config).named_modules()
    # RoBERTa and its kin count positions from after the padding id.
    skipped = [getattr(one, "padding_idx", None) for name, one in modules if name.endswith("position_embeddings")]
    return positions - max((last + 1 for last in skipped if last is not None), default=0)


def _reads_text(settings: ModelSettings) -> bool:
    if settings.name == "timm":
        return False
    kind = type(_config_of(settings))
    from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

    return kind not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def _config_of(settings: ModelSettings) -> Any:
    with loading(settings.name, settings.pretrained, "config") as name:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(name, **source_args(settings))


def _from_timm(name: str, settings: ModelSettings, num_classes: int) -> nn.Module:
    import timm

    options = {"pretrained": True, "num_classes": num_classes} | settings.args
    model = timm.create_model(name, **options)
    names = model.pretrained_cfg.get("label_names")
    if options["pretrained"] and names and len(names) == num_classes:
        in_order = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else list(names)
        attach_origin(model).labels = in_order
    return model


def _from_transformers(name: str, settings: ModelSettings, num_classes: int, tokens: Tokens | None) -> nn.Module:
    import transformers

    options: dict[str, Any] = {"trust_remote_code": False, "dtype": torch.float32}
    if tokens and tokens.has_targets:
        has_encoder = tokens.prompt_format and _config_of(settings).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    else:
        auto = (
            transformers.AutoModelForSequenceClassification if tokens else transformers.AutoModelForImageClassification
        )
        options |= {"num_labels": num_classes, "ignore_mismatched_sizes": True}
    # Precision is `engine.precision`'s to choose.
    args = {key: value for key, value in settings.args.items() if key not in ("dtype", "torch_dtype")}
    load = partial(auto.from_pretrained, name, **options | args)
    model, report = load(output_loading_info=True)
    if hasattr(config := model.config.get_text_config(), "use_cache"):
        config.use_cache = False
    resized = {entry[0] for entry in report["mismatched_keys"]}
    body = {id(weight) for weight in model.base_model.parameters()} if model.base_model is not model else set()
    weights = dict(model.named_parameters())
    if misfits := [key for key, weight in weights.items() if key in resized and id(weight) in body]:
        stored = auto.from_pretrained(name, **options | {key: args[key] for key in args if key != "image_size"})
        _resize_positions(model, stored, misfits)
    origin = attach_origin(model)
    origin.fresh = [key for key in weights if key in {*report["missing_keys"], *resized} and key not in misfits]
    # A pooler belongs to the classifier, though transformers keeps it in the body.
    origin.missing = [key for key in origin.fresh if id(weights[key]) in body and "pooler" not in key]
    if not (tokens and tokens.has_targets) and all(id(weights[key]) in body for key in origin.fresh):
        origin.labels = [str(label) for _, label in sorted(model.config.id2label.items())]
    return model


@torch.no_grad()
def _resize_positions(model: Any, stored: Any, names: Collection[str]) -> None:
    """Have the model as it was `stored` interpolate its position embeddings to the `image_size` of `model`."""
    for name in names:
        weight, owner = model.get_parameter(name), stored.get_submodule(name.rpartition(".")[0])
        can_resize = hasattr(owner, "interpolate_pos_encoding") and stored.get_parameter(name).shape != weight.shape
        side = getattr(model.config, "image_size", None)
        sides = side if isinstance(side, list | tuple) else (side, side)
        made = owner.interpolate_pos_encoding(weight, *sides) if can_resize and weight.ndim == 3 else None
        if made is None or made.shape != weight.shape:
            raise InputError(
                f"model.args changes the shape of {name}, so its pretrained values would be lost; leave it as it was"
            )
        weight.copy_(made)
