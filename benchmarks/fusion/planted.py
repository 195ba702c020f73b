"""How often weight matching recovers a random permutation of a trained model."""

import torch
from torch import nn

from benchmarks.fusion.training import DEEP_MLP, NARROW_VGG, RESNET20, WIDE_MLP, Batch, header, parser, row
from fedalign.fusion import align, score
from fedalign.fusion.matching.weights import WeightMatcher
from fedalign.fusion.states import State
from fedalign.neurons import Neurons, Permutations, Watch, permute, random_permutations, trace
from fedalign.seeding import torch_rng

CASES = [
    ("MLP 3×512", WIDE_MLP, 0.0, 5),
    ("MLP 7×128", DEEP_MLP, 0.0, 20),
    ("VGG-11, width 8", NARROW_VGG, 0.0, 20),
    ("ResNet-20", RESNET20, 0.01, 100),
]


def noisy(state: State, share: float, generator: torch.Generator) -> State:
    """Gaussian noise on every entry, with a deviation of `share` times its tensor's root mean square."""
    return {
        name: tensor + share * tensor.square().mean().sqrt() * torch.randn(tensor.shape, generator=generator)
        if tensor.is_floating_point() and "running" not in name
        else tensor
        for name, tensor in state.items()
    }


def living_units(model: nn.Module, neurons: Neurons, batches: list[Batch]) -> dict[str, torch.Tensor]:
    fired = {site: torch.zeros(site.size, dtype=torch.bool) for group in neurons.free for site in group.post}
    for inputs, _ in batches:
        with torch.no_grad(), Watch(fired, lambda site, values: fired[site].logical_or_(_any_positive(values))):
            model(inputs)
    return {group.name: torch.stack([fired[site] for site in group.post]).any(dim=0) for group in neurons.free}


def _any_positive(values: torch.Tensor) -> torch.Tensor:
    return (values > 0).transpose(0, 1).flatten(1).any(dim=1)


def recovered(planted: Permutations, found: Permutations, counted: dict[str, torch.Tensor]) -> bool:
    return all((order[found[name]] == torch.arange(len(order)))[counted[name]].all() for name, order in planted.items())


def main() -> None:
    options = parser(__doc__).parse_args()
    header("Model", "Test accuracy, %", "Noise", "Dead units", "Recovered", "Dead ones too", "Plain descent alone")
    for label, recipe, noise, trials in CASES:
        model, state = recipe.build().eval(), recipe.trained(0, options.models)
        model.load_state_dict(state)
        batches = recipe.batches("train", 1_000)
        neurons = trace(model, batches[0][0])
        living = living_units(model, neurons, batches)
        every = {name: torch.ones_like(units) for name, units in living.items()}
        matcher, outcomes = WeightMatcher(neurons, state), []
        for trial in range(trials):
            generator = torch_rng(trial, "planted")
            planted = random_permutations(neurons, generator)
            other = noisy(permute(state, neurons, planted), noise, generator)
            found = align(model, state, other, batches=batches, seed=trial).permutations
            plain = matcher.descend(matcher.start(other), trial).permutations
            outcomes.append([recovered(planted, *case) for case in ((found, living), (found, every), (plain, living))])
        units = torch.cat(list(living.values()))
        accuracy = score(model, recipe.batches("test", 2_000)).accuracy
        counts = (f"{sum(column)} of {trials}" for column in zip(*outcomes, strict=True))
        row(label, f"{100 * accuracy:.1f}", f"{noise:.0%}", f"{int((~units).sum())} of {len(units)}", *counts)


if __name__ == "__main__":
    main()
