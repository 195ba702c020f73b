"""A model's frozen weights. Every node builds them for itself, so they neither travel nor go into checkpoints."""

import hashlib
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from fedalign.config import Config
from fedalign.training.needs import declared_needs, parts_of

State = dict[str, Tensor]


class Backbone:
    """The parameters of `model` that need no gradient, sharing its memory. It is empty if `config` sends them."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        state = model.state_dict(keep_vars=True)
        self._order = list(state)
        frozen = {name: one for name, one in state.items() if isinstance(one, nn.Parameter) and not one.requires_grad}
        local = frozen if keeps_backbone_local(config) else {}
        self.tensors: State = {name: one.detach() for name, one in local.items()}
        self._sent_unchanged = [] if self.tensors or _needs_whole_state(config) else list(frozen)

    @cached_property
    def digest(self) -> str:
        return weights_fingerprint(self.tensors) if self.tensors else ""

    def without(self, state: Mapping[str, Tensor]) -> State:
        """The part of `state` that travels."""
        return {name: tensor for name, tensor in state.items() if name not in self.tensors}

    def trained_part(self, state: State, start: State) -> tuple[State, str]:
        """A client's `state` without the frozen weights that the global model holds too, and the digest of those.

        `start` is the model that the round began with.
        """
        shared = {name: state[name] for name in self._sent_unchanged if torch.equal(state[name], start[name])}
        trained = {name: tensor for name, tensor in state.items() if name not in shared}
        return trained, weights_fingerprint(shared) if shared else self.digest

    def whole(self, state: State) -> State:
        """`state` with the backbone added, in the model's order."""
        if not self.tensors:
            return state
        return {name: state[name] if name in state else self.tensors[name] for name in self._order}

    def share_with(self, model: nn.Module) -> None:
        """Have another copy of the model use this memory in place of its own."""
        for name, weight in model.named_parameters():
            if name in self.tensors:
                weight.data = self.tensors[name]


def keeps_backbone_local(config: Config) -> bool:
    """Whether frozen weights are the same on every node and nothing on the server reads them."""
    # Without LoRA, a node need not be able to read `model.init`.
    differs = config.client.independent_init or (config.model.init and not config.model.lora_rank)
    return not differs and not _needs_whole_state(config)


def _needs_whole_state(config: Config) -> bool:
    """Whether any part of the run may read or change frozen weights.

    A part that declares no needs is taken to do so, unless LoRA froze the weights.
    """
    each = map(declared_needs, parts_of(config))
    return any(needs.whole_state if needs else not config.model.lora_rank for needs in each)


def weights_fingerprint(state: Mapping[str, Tensor]) -> str:
    """A digest of the tensors in `state`, which no file format or order affects."""
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(name.encode())
        values = tensor.detach().cpu().contiguous()
        # A single value counts as contiguous at any stride, and then has no view as bytes.
        digest.update(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
