"""Freshly drawn weights for resets, even for a model whose factory loads pretrained weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedalign.seeding import seeded_globals


class Draws:
    """Makes models with `make_model`, and redraws any trainable weights that the factory loads."""

    def __init__(self, make_model: Callable[[], nn.Module], seed: int) -> None:
        self._make_model, self._seed = make_model, seed
        first, second = (dict(self._made("compared", index).named_parameters()) for index in range(2))
        self._loaded = {name for name, weight in first.items() if _is_loaded(weight, second[name])}

    def model(self, *address: int | str) -> nn.Module:
        """A model whose weights depend on the seed and `address` alone."""
        model = self._made(*address)
        with torch.no_grad(), seeded_globals(self._seed, "redraw", *address):
            for prefix, layer in model.named_modules():
                own = dict(layer.named_parameters(prefix, recurse=False))
                if own.keys() & self._loaded:
                    _redraw(layer, [weight for name, weight in own.items() if name in self._loaded])
        return model

    def _made(self, *address: int | str) -> nn.Module:
        with seeded_globals(self._seed, "reset", *address):
            return self._make_model()


def _is_loaded(weight: Tensor, again: Tensor) -> bool:
    """Whether two seeds gave the same weight. A constant, such as a gain of one, is an initialisation instead."""
    return weight.requires_grad and torch.equal(weight, again) and bool((weight != weight.flatten()[:1]).any())


def _redraw(layer: nn.Module, loaded: list[Tensor]) -> None:
    """Redraw by the layer's own rule. If it has no rule, a matrix keeps its spread and a vector its mean."""
    if callable(reset := getattr(layer, "reset_parameters", None)) and not any(layer.children()):
        reset()
        return
    for weight in loaded:
        if weight.ndim > 1:
            weight.normal_(0, float(weight.std()))
        else:
            weight.fill_(weight.mean())
