"""Peak memory and time of fedalign's embedded engine as the clients, the rounds and the data grow.

Every case is one `fedalign run` on CIFAR-10 (from $FEDALIGN_DATA), without evaluation. Every client trains in every
round, so a server that held its replies would show: 1.3 GB for 500 MLPs, 4.5 GB for 100 ResNet-18s. All use FedAvg but
the stateful case, whose SCAFFOLD keeps 4.9 GB for its clients.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.command import measure
from benchmarks.processes import ToolError
from benchmarks.results import heading, markdown_table, new_results, progress, record_failure, save

BASE = {"model.name": "mlp", "partition.clients": 50, "rounds": 2, "data.train_size": 5_000, "client.batch_size": 50}
CASES: dict[str, dict[str, Any]] = {
    "base": {},
    "clients-x10": {"partition.clients": 500},
    "rounds-x10": {"rounds": 20},
    "data-x10": {"data.train_size": 50_000},
    "10000-clients": {"partition.clients": 10_000, "data.train_size": 50_000, "rounds": 1, "model.width": 32},
    "10000-stateful": {
        "model.name": "cnn",
        "strategy.name": "scaffold",
        "partition.clients": 10_000,
        "data.train_size": 50_000,
    },
    "resnet18": {
        "model.name": "resnet18",
        "partition.clients": 100,
        "rounds": 1,
        "client.steps": 1,
        "client.batch_size": 2,
    },
}
LIMIT_BYTES = {"resnet18": 4e9, "10000-stateful": 3e9}
_HEADER = ("Case", "Model", "Clients", "Rounds", "Images", "Peak memory, GB", "Start-up, s", "Rounds, s", "In all, s")
_NOTES = """\
One run each, with every client training in every round: an epoch in batches of 50, or for ResNet-18 one step on 2
images. Memory is the PSS of the server and its workers, sampled with 10% of one core, which the times include."""


def run_case(name: str) -> dict[str, Any]:
    settings = BASE | {"client.lr": 0.01} | CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        run = measure(settings, Path(folder), core_share=0.1)
    del run["model_file"]
    if run["replies"] != [settings["partition.clients"]] * settings["rounds"]:
        raise ToolError(f"not every client replied: {run['replies']}")
    if name in LIMIT_BYTES and run["peak_bytes"] >= LIMIT_BYTES[name]:
        raise ToolError(f"it took {run['peak_bytes'] / 1e9:.2f} GB, and the limit is {LIMIT_BYTES[name] / 1e9:.0f}")
    return {"case": name, "settings": settings} | run


def table_row(run: dict[str, Any]) -> list[str]:
    settings = run["settings"]
    width = f", width {settings['model.width']}" if "model.width" in settings else ""
    return [
        run["case"],
        settings["model.name"] + width,
        *(f"{settings[key]:,}" for key in ("partition.clients", "rounds", "data.train_size")),
        f"{run['peak_bytes'] / 1e9:.2f}",
        *(f"{seconds:.1f}" for seconds in (run["startup_seconds"], sum(run["round_seconds"]), run["wall_seconds"])),
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--json", type=Path, default=Path("runs/benchmarks/scale.json"), help="raw results (default: %(default)s)"
    )
    options = parser.parse_args()
    results = new_results("benchmarks.scale")
    try:
        # Decoding the data, if it is not cached yet, must not count towards the first case.
        with tempfile.TemporaryDirectory() as folder:
            measure(BASE | {"partition.clients": 1, "rounds": 1, "client.steps": 1, "engine.workers": 0}, Path(folder))
    except ToolError as error:
        progress(f"error: {error}")
        return 1
    for name in options.cases:
        progress(name)
        try:
            results["runs"].append(run_case(name))
        except ToolError as error:
            record_failure(results, name, error)
        save(results, options.json)
    print(heading(results), markdown_table(_HEADER, map(table_row, results["runs"])), _NOTES, sep="\n\n")
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
