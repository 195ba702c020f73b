"""The time to weight-match two ResNet-18s from different initialisations, tracing and the final check included."""

import argparse
import time

import torch

from benchmarks.fusion.training import header, row
from fedalign.config.model import ModelSettings
from fedalign.fusion import align
from fedalign.models import build_model
from fedalign.seeding import seeded_globals, torch_rng


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--threads", type=int, default=2)
    arguments.add_argument("--pairs", type=int, default=3)
    options = arguments.parse_args()
    torch.set_num_threads(options.threads)
    batches = [(torch.randn(8, 3, 32, 32, generator=torch_rng(0)), torch.zeros(8, dtype=torch.long))]
    header("Seed", "Threads", "Sweeps", "Wall time, s", "CPU time, s")
    for seed in range(options.pairs):
        with seeded_globals(seed, "initialisation"):
            first, second = (build_model(ModelSettings(name="resnet18"), (3, 32, 32), 10) for _ in range(2))
        wall, cpu = time.perf_counter(), time.process_time()
        sweeps = align(first, first.state_dict(), second.state_dict(), batches=batches).sweeps
        row(seed, options.threads, sweeps, f"{time.perf_counter() - wall:.1f}", f"{time.process_time() - cpu:.1f}")


if __name__ == "__main__":
    main()
