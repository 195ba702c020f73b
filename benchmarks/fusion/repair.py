"""Test accuracy of the weight-matched midpoint, with and without REPAIR."""

import itertools

from benchmarks.fusion.training import DEEP_MLP, NARROW_VGG, header, parser, row, spread
from fedalign.fusion import align, average, has_batchnorm, merge, score


def main() -> None:
    options = parser(__doc__).parse_args()
    header("Model", "Ends", "Not aligned", "Aligned", "Aligned, BatchNorm re-estimated", "Aligned, REPAIR", "Gains")
    for label, recipe in (("MNIST MLP 7×128", DEEP_MLP), ("CIFAR-10 VGG-11, width 8, BatchNorm", NARROW_VGG)):
        model, states = recipe.build(), [recipe.trained(seed, options.models) for seed in range(3)]
        test, calibration = recipe.batches("test", 5_000), recipe.batches("train", 1_000)

        def accuracy(state, model=model, test=test):
            model.load_state_dict(state)
            return score(model, test).accuracy

        pairs = []
        for first, second in itertools.combinations(states, 2):
            ends = [first, align(model, first, second, batches=calibration).state]
            merged = (merge(model, ends, calibration=calibration, repair=repair) for repair in (False, True))
            pairs.append([accuracy(state) for state in (average([first, second]), average(ends), *merged)])
        cells = [spread(column, 1, 100) for column in zip(*pairs, strict=True)]
        if not has_batchnorm(model):
            cells[2] = "–"
        gains = ", ".join(f"{100 * (pair[3] - pair[1]):+.1f}" for pair in pairs)
        row(label, spread([accuracy(state) for state in states], 1, 100), *cells, gains)


if __name__ == "__main__":
    main()
