"""Barriers between two small GPTs, ViTs or Llamas: aligned in training, or afterwards by each method."""

import argparse
from pathlib import Path

from torch import nn

from benchmarks.fusion.training import header, row, spread
from fedalign.comparison import compare
from fedalign.fusion import Curve, align, load_checkpoint, path_curve
from fedalign.runs.experiment import Experiment
from fedalign.simulation.result import Run

METHODS = ("none", "weight", "activation", "rotation", "learned")
TEST_EXAMPLES, TRAINING_EXAMPLES, POINTS = 2_000, 5_000, 5
# The Llamas train as the GPTs do, from independent starts alone.
LLAMA = {
    "model.name": "benchmarks.fusion.rotation:llama",
    "arm": [{"label": "Independent", "set": {"client.independent_init": True}}],
}
STUDIES = {"gpt": ("tna-gpt", {}), "vit": ("tna-vit", {}), "llama": ("tna-gpt", LLAMA)}


def llama(vocabulary: int) -> nn.Module:
    """transformers' Llama at about the GPT's size, with four query heads in two groups."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, use_cache=False, **sizes))


def curve_of(run: Run, method: str) -> Curve:
    """The test path between the run's two clients, with the second aligned by `method` on training data."""
    experiment = Experiment(run.config)
    model, data = experiment.seeded_model(), experiment.data
    first, second = (load_checkpoint(run.path / f"clients/client-{client}.safetensors", model) for client in (0, 1))
    training = list(data.batches("train", 250, limit=TRAINING_EXAMPLES))
    aligned = align(model, first, second, method=method, batches=training).state
    return path_curve(model, first, aligned, list(data.batches("test", 250, limit=TEST_EXAMPLES)), points=POINTS)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="where the trained models stay")
    arguments.add_argument("--models", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    options = arguments.parse_args()
    for name in options.models:
        config, changes = STUDIES[name]
        comparison = compare(config, {"barrier.every": 0, **changes}, out=options.out / f"tna-{name}")
        header(name, "`--align`", "Ends' loss", "Loss barrier", "Removed, %", "Ends, %", "Midpoint, %")
        for arm in comparison.arms:
            unaligned: list[Curve] = []
            for method in METHODS if arm.row.arm == "Independent" else METHODS[:1]:
                curves = [curve_of(run, method) for run in arm.runs]
                pairs = zip(curves, unaligned, strict=False)
                removed = [1 - after.loss_barrier / before.loss_barrier for after, before in pairs]
                unaligned = unaligned or curves
                row(
                    arm.row.arm,
                    f"`{method}`",
                    spread([(curve.loss[0] + curve.loss[-1]) / 2 for curve in curves]),
                    spread([curve.loss_barrier for curve in curves]),
                    spread(removed, 0, 100) if removed else "",
                    spread([curve.end_accuracy for curve in curves], 1, 100),
                    spread([curve.midpoint_accuracy for curve in curves], 1, 100),
                )


if __name__ == "__main__":
    main()
