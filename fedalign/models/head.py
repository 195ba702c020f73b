"""Which part of a model is its head, and which of its weights were drawn at random."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fedalign.models.last_layers import in_class_order, match_labels
from fedalign.models.origin import noted
from fedalign.models.transformers_support import is_transformers
from fedalign.seeding import seeded_globals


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


def drawn_at_random(model: nn.Module, make_another: Callable[[], nn.Module]) -> list[str] | None:
    """The parameters that differ in another model from the same factory. None if the factory loads nothing."""
    with seeded_globals(0, "another model"):
        other = dict(make_another().named_parameters())
    weights = dict(model.named_parameters())
    fresh = [name for name, one in weights.items() if is_lazy(other[name]) or not torch.equal(one, other[name].to(one))]
    layers = {name.rpartition(".")[0] for name in fresh}
    # A bias of zeros belongs with its layer's weight.
    fresh += [name for name in weights if name.endswith(".bias") and name[:-5] in layers and name not in fresh]
    # Constants and tables of positions are the same in every draw, so only a layer's matrix shows a loaded body.
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    same = (one for name, one in weights.items() if name.endswith("weight") and name not in fresh and one.ndim > 1)
    return fresh if any(id(one) not in tables and (one != one.flatten()[0]).any() for one in same) else None


def follow_classes(model: nn.Module, name: str | None) -> None:
    """Put a head that was loaded in the order of the run's classes, by their names."""
    origin = noted(model)
    order, unmatched = match_labels(origin.labels, origin.classes)
    if order:
        model.load_state_dict(in_class_order(model, model.state_dict(), order))
    if unmatched:
        origin.notes.append(
            f"the head of {name} was trained for the classes {', '.join((origin.labels or [])[:10])}, and has none "
            f"called {unmatched[0]!r}; it is kept as a start, so early scores may be below chance"
        )
