"""A model's frozen weights. Every node builds them for itself, so they neither travel nor go into checkpoints."""

import hashlib
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from fedalign.config import Config

State = dict[str, Tensor]


class Backbone:
    """The parameters of `model` that need no gradient, sharing its memory. Empty if `config` must send them."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        state = model.state_dict(keep_vars=True)
        self._order = list(state)
        frozen = {name: one for name, one in state.items() if isinstance(one, nn.Parameter) and not one.requires_grad}
        self.tensors: State = {name: one.detach() for name, one in frozen.items()} if stays_home(config) else {}

    @cached_property
    def digest(self) -> str:
        return weights_fingerprint(self.tensors) if self.tensors else ""

    def without(self, state: Mapping[str, Tensor]) -> State:
        """The part of `state` that travels."""
        return {name: tensor for name, tensor in state.items() if name not in self.tensors}

    def whole(self, state: State) -> State:
        """`state` with the backbone, in the model's order."""
        if not self.tensors:
            return state
        return {name: state[name] if name in state else self.tensors[name] for name in self._order}

    def lend_to(self, model: nn.Module) -> None:
        """Have another copy of the model use this memory in place of its own."""
        for name, weight in model.named_parameters():
            if name in self.tensors:
                weight.data = self.tensors[name]


def stays_home(config: Config) -> bool:
    """Whether frozen weights are the same on every node and nothing on the server reads them."""
    if config.client.independent_init or config.strategy.aggregator == "matched":
        return False
    # A user's code that was written for a whole state must go on getting one.
    own_parts = (config.strategy.name, config.strategy.aggregator, *config.local.name)
    return bool(config.model.lora_rank) or not (config.model.init or any(":" in name for name in own_parts))


def weights_fingerprint(state: Mapping[str, Tensor]) -> str:
    """A digest of the tensors in `state`, which no file format or order affects."""
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
