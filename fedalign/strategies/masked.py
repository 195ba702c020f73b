"""FedPFN and FedPNU (Li et al., arXiv 2402.01342): FedAvg under a mask that all clients share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedalign.clients.messages import State
from fedalign.errors import InputError
from fedalign.masks import Mask, check_layers, drawn
from fedalign.seeding import derive_seed
from fedalign.strategies.fedavg import FedAvg
from fedalign.training.needs import Needs


class FedPFN(FedAvg):
    """Partially fixed neurons: each round freezes a random share of the weights, the same for every client.

    Biases, the classifier and normalisation's gains are masked too, but buffers are not. A frozen weight is put back
    after every step, so it keeps its bits under weight decay and momentum. That the mask is redrawn in every round has
    not been confirmed against the paper. Clients start each round with a fresh optimiser, where the authors' clients
    keep their momentum, as under `client.keep_optimizer`. A mask also shrinks the step, so compare it with FedAvg at
    1 − `mask_ratio` times the learning rate, or tune both rates.

    Args:
        mask_ratio: The chance that a weight is frozen.
        mask_every: Redraw the mask every this many rounds; 0 never does.
        mask_layers: Mask only these layers or parameters, by name or `*` pattern.
        prune: The pruning control: frozen weights are zero. Needs `mask_every=0`.
        options: As for `FedAvg`.
    """

    needs = Needs(private=True)

    def __init__(
        self,
        *,
        mask_ratio: float = 0.4,
        mask_every: int = 1,
        mask_layers: Sequence[str] = (),
        prune: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not 0 <= mask_ratio <= 1 or mask_every < 0:
            raise InputError(f"need 0 ≤ mask_ratio ≤ 1 and mask_every ≥ 0, not {mask_ratio} and {mask_every}")
        self.mask_ratio, self.mask_every, self.prune = mask_ratio, mask_every, prune
        self.mask_layers = (mask_layers,) if isinstance(mask_layers, str) else tuple(mask_layers)
        if prune and (mask_every or self.mask(1).reverses):
            raise InputError("prune needs a mask that never changes: FedPFN with mask_every=0")

    def mask(self, server_round: int) -> Mask:
        draw = (server_round - 1) // self.mask_every if self.mask_every else 0
        return Mask(derive_seed(self.seed, "mask", draw), self.mask_ratio, self.mask_layers)

    def prepare(self, state: State) -> State:
        self.check_parameters(self.parameters_of(state))
        if not self.prune:
            return state
        return state | {name: state[name].masked_fill(frozen, 0) for name, frozen in self.fixed_entries(state).items()}

    def fixed_entries(self, state: State) -> State:
        mask = None if self.mask_every else self.mask(1)
        if mask is None or mask.reverses:
            return {}
        return drawn(mask, {name: state[name] for name in self.parameters_of(state)})

    def check_parameters(self, parameters: list[str]) -> None:
        check_layers(parameters, self.mask_layers, "strategy.mask_layers")


class FedPNU(FedPFN):
    """Progressive neuron updating: FedPFN for the first half of the local steps, then the reversed mask.

    Here it switches after half of the steps, so that one epoch works. An odd step, or a client's only step, goes to
    the first half. The optimiser starts afresh at the switch, unless `client.keep_optimizer` is set. Layers outside
    `mask_layers` train throughout. Compare it with FedAvg at half the learning rate, or tune both rates.
    """

    needs = Needs(private=True)

    def mask(self, server_round: int) -> Mask:
        return replace(super().mask(server_round), reverses=True)
