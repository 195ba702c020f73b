"""Find a model's head and the layers that stay local, and put its logits in the order of a run's classes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.config.base import squash
from fedalign.errors import InputError
from fedalign.masks import check_layers, select_layers
from fedalign.models.libraries import is_transformers
from fedalign.models.origin import origin_of, probe
from fedalign.neurons.permuting import call_with, same_outputs
from fedalign.neurons.watching import in_mode
from fedalign.training import objective_of

LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_NORM_NAME = re.compile(r"Norm(?![a-z])")


def modules_run(model: nn.Module, inputs: Tensor) -> list[str]:
    """The names of the modules that `inputs` pass through in evaluation mode, in the order that they finish."""
    ran: list[str] = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: ran.append(name))
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    ]
    try:
        with torch.no_grad(), in_mode(model, training=False):
            model(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return ran


def last_layer(model: nn.Module, inputs: Tensor, width: int | None = None) -> str | None:
    """The last linear or convolution layer to run, of those with `width` units if that is given.

    A layer with a LoRA adapter is named as a whole, adapter included.
    """
    for name in reversed(modules_run(model, inputs)):
        layer = model.get_submodule(name)
        if isinstance(layer, LAYERS) and ".lora_" not in name and width in (None, len(layer.weight)):
            return name.removesuffix(".base_layer")
    return None


def match_labels(theirs: Sequence[str] | None, ours: Sequence[str] | None) -> tuple[list[int] | None, list[str]]:
    """Match two lists of class names. Case and separators are ignored, unless that confuses two names.

    Classes that are merely numbered keep their places, unless the other list's names are numbers too, as digits are.

    Returns:
        The place in `theirs` of each name in `ours`, or None if no class moves; and the names that `theirs` lacks.
    """
    if not theirs or not ours or len(theirs) != len(ours) or list(theirs) == list(ours):
        return None, []
    is_clear = all(len(set(map(squash, names))) == len(names) for names in (theirs, ours))
    spelt = squash if is_clear else str
    places = {spelt(name): place for place, name in enumerate(theirs)}
    found = [places.pop(spelt(name), None) for name in ours]
    are_numbers = all(name.removeprefix("-").isdecimal() for name in (*theirs, *ours))
    if None in found and not are_numbers and any(map(_is_numbered, (theirs, ours))):
        return None, []
    spare = iter(sorted(set(range(len(ours))) - set(found)))
    order = [next(spare) if place is None else place for place in found]
    unmatched = [name for name, place in zip(ours, found, strict=True) if place is None]
    return None if order == sorted(order) else order, unmatched


def in_class_order(model: nn.Module, state: Mapping[str, Tensor], order: Sequence[int]) -> dict[str, Tensor]:
    """`state`, changed so that logit i is what logit `order[i]` was. `model` is from `build_model`."""
    inputs = probe(model)

    def logits(weights: Mapping[str, Tensor]) -> Tensor:
        with torch.no_grad(), in_mode(model, training=False):
            return objective_of(model).logits(call_with(model, weights, inputs))

    wanted, last = logits(state)[:, order], last_layer(model, inputs, len(order))
    per_class = [name for name, tensor in state.items() if tensor.shape[:1] == (len(order),) and ".lora_A." not in name]
    # A distilled model has two classifiers, and a norm may follow the last layer.
    for names in ([name for name in per_class if name.startswith(f"{last}.")], per_class):
        moved = dict(state) | {name: state[name][list(order)] for name in names}
        if same_outputs(wanted, logits(moved)):
            return moved
    raise InputError("the model has the classes in another order than the data, and its head cannot be reordered")


def _is_numbered(names: Sequence[str]) -> bool:
    return all(name.removeprefix("LABEL_") == str(place) for place, name in enumerate(names))


def library_head(model: Any) -> list[str]:
    """The modules that transformers puts on a model's body, or that timm calls its classifier; else none."""
    if is_transformers(model) and model.base_model is not model:
        found = [child for child in model.children() if child is not model.base_model]
    elif hasattr(model, "pretrained_cfg") and hasattr(model, "get_classifier"):
        found = model.get_classifier()
        found = list(found) if isinstance(found, tuple | list) else [found]
    else:
        return []
    return [name for name, module in model.named_modules() if module in found and list(module.parameters())]


def head_modules(model: nn.Module, inputs: Tensor) -> list[str]:
    """What the model's library calls its head, or else the last linear or convolution layer that `inputs` reach."""
    if head := origin_of(model).head:
        return head
    return [] if (last := last_layer(model, inputs)) is None else [last]


@torch.no_grad()
def follow_classes(model: nn.Module) -> None:
    """Put a pretrained head in the order of the run's classes. A class that it was not trained for starts at zero."""
    origin = origin_of(model)
    order, unmatched = match_labels(origin.labels, origin.classes)
    if order:
        model.load_state_dict(in_class_order(model, model.state_dict(), order))
    if not unmatched or not origin.classes:
        return
    rows = [row for row, name in enumerate(origin.classes) if name in unmatched]
    layers = [one for name in head_modules(model, probe(model)) for one in model.get_submodule(name).modules()]
    for layer in layers:
        if isinstance(layer, LAYERS) and len(layer.weight) == len(origin.classes):
            for weight in layer.parameters():
                weight[rows] = 0


def kept_names(patterns: Sequence[str], model: nn.Module, inputs: Tensor) -> list[str]:
    """The names of the tensors that `patterns`, the value of `strategy.keep_local`, choose. `inputs` is a batch."""
    state, chosen = model.state_dict(keep_vars=True), set()
    for pattern in patterns:
        match pattern.lower():
            case "local":
                found = list(state.values())
            case "fedbn":
                found = _tensors_of(filter(_is_norm, model.modules()))
                if not found:
                    raise InputError("fedbn keeps the normalisation layers, and the model has none; set model.norm")
            case "fedper":
                found = _tensors_of(map(model.get_submodule, head_modules(model, inputs)))
                if not found:
                    raise InputError(
                        "fedper found no linear or convolution layer; name the classifier in strategy.keep_local"
                    )
            case _:
                check_layers(list(state), [pattern], "strategy.keep_local")
                found = [state[name] for name in select_layers(state, [pattern])]
        if all(isinstance(tensor, nn.Parameter) and not tensor.requires_grad for tensor in found):
            raise InputError(
                f"all that {pattern} would keep local is frozen, so the clients would share everything, as in FedAvg; "
                "name weights that train in strategy.keep_local"
            )
        chosen |= set(map(id, found))
    return [name for name, tensor in state.items() if id(tensor) in chosen]


def _tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in module.state_dict(keep_vars=True).values()]


def _is_norm(module: nn.Module) -> bool:
    """Whether `module` is a norm. transformers and timm have their own, such as LlamaRMSNorm, known only by name."""
    is_named = _NORM_NAME.search(type(module).__name__) is not None
    is_small = all(sum(side > 1 for side in weight.shape) <= 1 for weight in module.parameters())
    return isinstance(module, _NORMS) or (is_named and is_small)
