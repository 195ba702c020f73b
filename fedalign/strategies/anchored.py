"""Anchors, after the W-asymmetric networks of Lim et al.: FedAvg around fixed, large weights that all clients share."""

import glob
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fedalign.clients.messages import State
from fedalign.errors import InputError
from fedalign.masks import Anchors, check_layers, drawn, select_layers
from fedalign.methods.assembly import loaded_weights
from fedalign.methods.layers import hidden_weights
from fedalign.runs.experiment import Experiment
from fedalign.seeding import derive_seed
from fedalign.strategies.fedavg import FedAvg
from fedalign.training.needs import Needs


class Anchored(FedAvg):
    """Fixes a few incoming weights of each hidden neuron, for good, at large random values: the anchors.

    Every client has the same anchors, even if it draws its other weights by itself. They give each neuron a role of
    its own, so that models from independent starts can be averaged with no matching. Lim et al. scale each fixed
    value; here the scale is that of a neuron's anchors together, so one value suits layers of any width. Anchors have
    been tried only with a LayerNorm or a GroupNorm after each hidden layer.

    Args:
        mask_layers: The hidden linear and convolution layers, by name or `*` pattern. Leave out the classifier.
        anchor_share: The share of each neuron's incoming weights that are anchors. There are at least two.
        anchor_norm: The root-mean-square norm of a neuron's anchors. A fresh PyTorch neuron's whole norm is 0.58.
        **options: As for `FedAvg`.
    """

    needs = Needs(private=True)

    def __init__(
        self, *, mask_layers: Sequence[str], anchor_share: float = 0.125, anchor_norm: float = 3.0, **options: Any
    ) -> None:
        super().__init__(**options)
        if not (mask_layers and 0 < anchor_share < 1 and 0 < anchor_norm < float("inf")):
            raise InputError("Anchored needs some mask_layers, 0 < anchor_share < 1 and anchor_norm > 0")
        if self.aggregator.reorders_units:
            raise InputError("anchored holds each neuron in its place, and a matched aggregator would reorder them")
        layers = (mask_layers,) if isinstance(mask_layers, str) else tuple(mask_layers)
        self.anchors = Anchors(derive_seed(self.seed, "anchors"), anchor_share, layers, norm=anchor_norm)

    def mask(self, server_round: int) -> Anchors:
        return self.anchors

    def prepare(self, state: State) -> State:
        self.check_parameters(parameters := self.parameters_of(state))
        placed = self.anchors.placed({name: state[name] for name in parameters})
        if not placed:
            raise InputError("anchored needs a hidden layer whose neurons have three or more inputs")
        return state if all(state[name].equal(weight) for name, weight in placed.items()) else state | placed

    def fixed_entries(self, state: State) -> State:
        return drawn(self.anchors, {name: state[name] for name in self.parameters_of(state)})

    def check_parameters(self, parameters: list[str]) -> None:
        check_layers(parameters, self.anchors.layers, "strategy.mask_layers")


def anchor_options(experiment: Experiment, model: nn.Module, inputs: Tensor) -> dict[str, Any]:
    """The arguments of `Anchored` for `experiment`, whose `model` takes the few `inputs`."""
    config, settings = experiment.config, experiment.config.strategy
    hidden = [name for name in hidden_weights(model, inputs) if ".lora_" not in name]
    if not hidden:
        raise InputError("anchored acts on hidden linear and convolution layers, and the model trains none")
    check_layers(hidden, settings.mask_layers, "strategy.mask_layers, for anchors in hidden layers")
    chosen = select_layers(hidden, settings.mask_layers)
    options = settings.model_dump(include={"anchor_share", "anchor_norm"})
    options["mask_layers"] = list(map(glob.escape, chosen))
    if loaded := sorted(loaded_weights(config, model, experiment.make_model).intersection(chosen)):
        first = experiment.initial_state(model)
        placed = Anchored(seed=config.seed, **options).anchors.placed({name: first[name] for name in loaded})
        if lost := [name for name, weight in placed.items() if not weight.equal(first[name])]:
            raise InputError(
                f"anchored would overwrite the loaded weights of {lost[0]}; start from random weights, or from a run "
                "with the same seed and anchors, or name only new layers in strategy.mask_layers"
            )
    return options
