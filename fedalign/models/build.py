"""Make the configured model, and check that it fits the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fedalign.config.training import HUBS, ModelSettings
from fedalign.data.tokens import Tokens
from fedalign.errors import InputError
from fedalign.imports import accepted_arguments, load_object
from fedalign.models.layers import Style
from fedalign.models.lora import add_adapters
from fedalign.models.plain import Shape, cnn, lenet, mlp, vgg11
from fedalign.models.pretrained import load_pretrained
from fedalign.models.resnet import resnet18, resnet20
from fedalign.models.sequences import gpt, lstm, vit
from fedalign.training import objective_of

_BUILT_IN: dict[str, tuple[Callable[..., nn.Module], str]] = {
    "mlp": (mlp, "none"),
    "cnn": (cnn, "none"),
    "lenet": (lenet, "none"),
    "resnet20": (resnet20, "batch"),
    "resnet18": (resnet18, "batch"),
    "vgg11": (vgg11, "batch"),
    "vit": (vit, "layer"),
    "gpt": (gpt, "layer"),
    "lstm": (lstm, "none"),
}
_FOR_TEXT = ("gpt", "lstm")


def build_model(
    settings: ModelSettings, input_shape: Shape, num_classes: int, tokens: Tokens | None = None
) -> nn.Module:
    """Build a freshly initialised model. It draws from the global generator: call it inside `seeded_globals`.

    Args:
        settings: The config's `model` section. The checkpoint that `init` names is not loaded here.
        input_shape: One image's (channels, height, width), or a sequence's (positions,).
        num_classes: The number of logits.
        tokens: For text, the data's `tokens`.

    >>> model = build_model(ModelSettings(name="mlp", width=16), (1, 28, 28), num_classes=10)
    >>> model(torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    """
    _check_kind(settings.name, tokens)
    if settings.name in _BUILT_IN:
        factory, usual_norm = _BUILT_IN[settings.name]
        style = Style(settings.norm or usual_norm, settings.activation, settings.dropout)
        sizes = settings.model_dump(include={"width", "depth", "heads", "mlp_ratio", "patch"})
        model = factory(input_shape, num_classes, style, **accepted_arguments(factory, sizes | {"tokens": tokens}))
    else:
        if settings.name in HUBS:
            name, model = settings.pretrained, load_pretrained(settings, num_classes, tokens)
        else:
            name, model = settings.name, _from_factory(settings, input_shape, num_classes, tokens)
        # Updates are too small for half precision to hold; `engine.precision` chooses what the sums run in.
        if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
            model.float()
        # This also gives lazy layers their weights, while the generator is still seeded.
        _check_fit(model, name, input_shape, num_classes, tokens)
    if settings.lora_rank:
        add_adapters(model, settings, None if tokens and tokens.has_targets else _classifier(model, num_classes))
    return model


def _from_factory(settings: ModelSettings, input_shape: Shape, num_classes: int, tokens: Tokens | None) -> nn.Module:
    factory = load_object(settings.name, "model.name")
    offered: dict[str, Any] = {"num_classes": num_classes, "input_shape": input_shape}
    offered |= {"vocabulary": tokens.vocabulary, "pad_token": tokens.pad} if tokens else {}
    try:
        # torchvision's factories take num_classes through **kwargs, and would refuse input_shape.
        model = factory(**accepted_arguments(factory, offered, through_kwargs=["num_classes"]) | settings.args)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned a {type(model).__name__}, not a torch.nn.Module")
    except Exception as error:
        raise InputError(f"model.name: {settings.name} failed: {type(error).__name__}: {error}") from error
    return model


def _check_kind(name: str, tokens: Tokens | None) -> None:
    if tokens and (name in _BUILT_IN or name == "timm") and name not in _FOR_TEXT:
        raise InputError(f'model.name = "{name}" cannot apply to text; use gpt, lstm, huggingface or a factory')
    if not tokens and name in _FOR_TEXT:
        raise InputError(f'model.name = "{name}" needs text: shakespeare, text, or a factory with data.tokens = true')


def _classifier(model: nn.Module, num_classes: int) -> nn.Module | None:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return next((layer for layer in reversed(layers) if len(layer.weight) == num_classes), None)


def _check_fit(model: nn.Module, name: str | None, input_shape: Shape, num_classes: int, tokens: Tokens | None) -> None:
    modes = [(module, module.training) for module in model.modules()]
    first = next(model.parameters(), None)
    if first is None:
        raise InputError(f"model {name!r} has no parameters to train")
    inputs, noun = torch.zeros(2, *input_shape, device=first.device), "images"
    what = f"{'×'.join(map(str, input_shape))} images"
    if tokens:
        inputs, noun = inputs.long() + tokens.vocabulary - 1, "sequences"
        what = f"sequences of {input_shape[0]} tokens from a vocabulary of {tokens.vocabulary:,}"
    try:
        with torch.no_grad():
            logits = objective_of(model).logits(model.eval()(inputs))
    except Exception as error:
        hint = " For a colour model, set data.channels = 3." * (not tokens and input_shape[0] == 1)
        raise InputError(f"model {name!r} does not fit {what}: {error}{hint}") from error
    for module, training in modes:
        module.training = training
    shape = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
    wanted = (2, *input_shape, num_classes) if tokens and tokens.has_targets else (2, num_classes)
    # A language model may have spare logits beyond its tokeniser's ids.
    is_wider = len(wanted) == 3 and isinstance(shape, tuple) and shape[:-1] == wanted[:-1] and shape[-1] > num_classes
    if shape != wanted and not is_wider:
        raise InputError(f"model {name!r} gives {shape} for 2 {noun}; {num_classes} classes need {wanted}")
