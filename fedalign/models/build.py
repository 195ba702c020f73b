"""Make the configured model, and check that it fits the data."""

from collections.abc import Callable

import torch
from torch import nn

from fedalign.config.training import ModelSettings
from fedalign.errors import InputError
from fedalign.imports import accepted_arguments, load_object
from fedalign.models.layers import Style
from fedalign.models.plain import Shape, cnn, lenet, mlp, vgg11
from fedalign.models.resnet import resnet18, resnet20
from fedalign.training import objective_of

_BUILT_IN: dict[str, tuple[Callable[..., nn.Module], str]] = {
    "mlp": (mlp, "none"),
    "cnn": (cnn, "none"),
    "lenet": (lenet, "none"),
    "resnet20": (resnet20, "batch"),
    "resnet18": (resnet18, "batch"),
    "vgg11": (vgg11, "batch"),
}


def build_model(settings: ModelSettings, input_shape: Shape, num_classes: int) -> nn.Module:
    """Build a freshly initialised model. It draws from the global generator: call it inside `seeded_globals`.

    Args:
        settings: The config's `model` section. The checkpoint that `init` names is not loaded here.
        input_shape: One image's (channels, height, width).
        num_classes: The number of logits.

    >>> model = build_model(ModelSettings(name="mlp", width=16), (1, 28, 28), num_classes=10)
    >>> model(torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    """
    if settings.name in _BUILT_IN:
        factory, usual_norm = _BUILT_IN[settings.name]
        style = Style(settings.norm or usual_norm, settings.activation, settings.dropout)
        sizes = accepted_arguments(factory, {"width": settings.width, "depth": settings.depth})
        return factory(input_shape, num_classes, style, **sizes)
    factory = load_object(settings.name, "model.name")
    try:
        # torchvision's factories take num_classes through **kwargs, and would refuse input_shape.
        offered = {"num_classes": num_classes, "input_shape": input_shape}
        model = factory(**accepted_arguments(factory, offered, through_kwargs=["num_classes"]) | settings.args)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned a {type(model).__name__}, not a torch.nn.Module")
    except Exception as error:
        raise InputError(f"model.name: {settings.name} failed: {type(error).__name__}: {error}") from error
    # This also gives lazy layers their weights, while the generator is still seeded.
    _check_fit(model, settings.name, input_shape, num_classes)
    return model


def _check_fit(model: nn.Module, name: str, input_shape: Shape, num_classes: int) -> None:
    modes = [(module, module.training) for module in model.modules()]
    first = next(model.parameters(), None)
    if first is None:
        raise InputError(f"model {name!r} has no parameters to train")
    try:
        with torch.no_grad():
            output = model.eval()(torch.zeros(2, *input_shape, device=first.device))
            logits = objective_of(model).logits(output)
    except Exception as error:
        size = "×".join(map(str, input_shape))
        raise InputError(f"model {name!r} does not fit {size} images: {error}") from error
    for module, training in modes:
        module.training = training
    shape = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
    if shape != (2, num_classes):
        raise InputError(f"model {name!r} gives {shape} for 2 images; {num_classes} classes need (2, {num_classes})")
