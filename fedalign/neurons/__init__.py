"""One description of a model's neurons, traced from the module, for matching, resets and diagnostics."""

from fedalign.neurons.counting import ActivationCounter, Activity
from fedalign.neurons.groups import Axis, Layer, Neurons, Permutations, Site, State, UnitGroup
from fedalign.neurons.permuting import check_unchanged, permute, random_permutations
from fedalign.neurons.tracing import trace
from fedalign.neurons.watching import Watch

__all__ = [
    "ActivationCounter",
    "Activity",
    "Axis",
    "Layer",
    "Neurons",
    "Permutations",
    "Site",
    "State",
    "UnitGroup",
    "Watch",
    "check_unchanged",
    "permute",
    "random_permutations",
    "trace",
]
