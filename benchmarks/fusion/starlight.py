"""Starlight on MNIST nets with one hidden layer: barriers to held-out models, and the star's model average."""

import itertools
import statistics

import torch

from benchmarks.fusion.training import Recipe, header, parser, row, spread
from fedalign.config.model import ModelSettings
from fedalign.fusion import EnsembleScore, align, ensemble, path_curve, star_ensemble, train_star
from fedalign.fusion.states import State, snapshot

HELD_OUT_SEEDS = range(1_000, 1_005)
FIRST_STAR_SEED = 2_000


def measure(width: int, options) -> tuple[list[str], dict[str, list[EnsembleScore]]]:
    recipe = Recipe("mnist", ModelSettings(name="mlp", depth=1, width=width), options.epochs, lr=0.1, batch_size=256)
    model, train, test = recipe.build(), recipe.batches("train", 10_000), recipe.batches("test")
    sources = [recipe.trained(seed, options.models) for seed in range(options.sources)]
    held_out = [recipe.trained(seed, options.models) for seed in HELD_OUT_SEEDS]

    def barrier(first: State, second: State) -> float:
        return path_curve(model, first, align(model, first, second, batches=train).state, train).loss_barrier

    regular = [barrier(*pair) for pair in itertools.combinations(held_out, 2)]
    stars, to_held_out, to_sources, averages = [], [], [], []
    for seed in range(FIRST_STAR_SEED, FIRST_STAR_SEED + options.stars):
        star = recipe.build(seed)
        optimizer = recipe.optimizer(star)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.star_epochs)
        matched = train_star(
            star,
            sources,
            recipe.shuffled(seed),
            optimizer,
            epochs=options.star_epochs,
            seed=seed,
            after_epoch=schedule.step,
        )
        stars.append(snapshot(star))
        to_held_out.append(statistics.fmean(barrier(stars[-1], other) for other in held_out))
        to_sources.append(statistics.fmean(barrier(stars[-1], other) for other in sources[: len(held_out)]))
        averages.append(star_ensemble(model, stars[-1], matched, test, seed=seed))

    losses = [[ensemble(model, [state], train).loss for state in states] for states in (held_out, stars)]
    ratio = statistics.fmean(to_held_out) / statistics.fmean(regular)
    scores = {
        "One source": [ensemble(model, [state], test) for state in sources],
        "The star": [ensemble(model, [state], test) for state in stars],
        "Plain ensemble of the sources": [ensemble(model, sources, test)],
        "The star's model average": averages,
    }
    return [spread(regular), spread(to_held_out), f"{ratio:.2f}", *map(spread, (to_sources, *losses))], scores


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--widths", type=int, nargs="+", default=[16, 32])
    arguments.add_argument("--sources", type=int, default=32)
    arguments.add_argument("--epochs", type=int, default=6)
    arguments.add_argument("--star-epochs", type=int, default=20)
    arguments.add_argument("--stars", type=int, default=3)
    options = arguments.parse_args()
    results = {width: measure(width, options) for width in options.widths}
    header("Width", "Regular pairs", "Star to held-out", "Ratio", "Star to sources", "Regular loss", "Star's loss")
    for width, (cells, _) in results.items():
        row(width, *cells)
    header("Width", "Predictor", "Test accuracy, %", "Calibration error, %", "AUROC")
    for width, (_, predictors) in results.items():
        for label, scores in predictors.items():
            accuracy = spread([each.accuracy for each in scores], 2, 100)
            error = spread([each.calibration_error for each in scores], 2, 100)
            row(width, label, accuracy, error, spread([each.auroc for each in scores]))


if __name__ == "__main__":
    main()
