"""Barriers between MNIST MLPs from different initialisations, under each alignment method."""

import itertools
from dataclasses import replace

from benchmarks.fusion.training import WIDE_MLP, header, parser, row, spread
from fedalign.fusion import align, path_curve


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--align", nargs="+", default=["none", "weight", "activation"])
    arguments.add_argument("--epochs", type=int, default=WIDE_MLP.epochs)
    options = arguments.parse_args()
    recipe = replace(WIDE_MLP, epochs=options.epochs)
    model, states = recipe.build(), [recipe.trained(seed, options.models) for seed in range(3)]
    test, calibration = recipe.batches("test"), recipe.batches("train", 1_000)
    header("Alignment", "Test-loss barrier", "Largest", "Ends, %", "Midpoint, %", "Sweeps")
    for method in options.align:
        curves, sweeps = [], []
        for first, second in itertools.combinations(states, 2):
            aligned = align(model, first, second, method=method, batches=calibration)
            curves.append(path_curve(model, first, aligned.state, test))
            sweeps.append(aligned.sweeps)
        barriers = [curve.loss_barrier for curve in curves]
        ends = spread([curve.end_accuracy for curve in curves], 2, 100)
        middles = spread([curve.midpoint_accuracy for curve in curves], 2, 100)
        row(f"`{method}`", spread(barriers), f"{max(barriers):.3f}", ends, middles, ", ".join(map(str, sweeps)))


if __name__ == "__main__":
    main()
