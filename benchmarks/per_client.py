"""What a client costs besides its training: its messages, seeds, batch, and the checking and summing of its reply.

500 clients each take one step on two CIFAR-10 images (from $FEDALIGN_DATA) with an MLP of width 4, in one process, so
nearly all of a round is Python. With --against, that commit of this repository takes turns with the working tree.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.command import measure
from benchmarks.processes import REPOSITORY, ToolError
from benchmarks.results import heading, markdown_table, new_results, progress, save

CLIENTS = 500
SETTINGS = {"model.name": "mlp", "model.width": 4, "partition.clients": CLIENTS, "data.train_size": 2 * CLIENTS}
SETTINGS |= {"rounds": 8, "client.lr": 0.01, "engine.workers": 0}
STRATEGIES = ("fedavg", "fedpfn")
_HERE = "working tree"


def check_out(commit: str, folder: Path) -> Path:
    archive = folder / "source.tar"
    if subprocess.run(["git", "archive", "--output", archive, commit], cwd=REPOSITORY, check=False).returncode:
        raise ToolError(f"git cannot read the commit {commit}")
    shutil.unpack_archive(archive, folder / "source")
    return folder / "source"


def time_clients(sources: dict[str, Path], repeats: int) -> dict[str, dict[str, list[float]]]:
    """Milliseconds a client in each round but the first, by source and strategy."""
    times: dict[str, dict[str, list[float]]] = {name: {strategy: [] for strategy in STRATEGIES} for name in sources}
    for strategy in STRATEGIES:
        models = set()
        for _, name in product(range(repeats), sources):
            progress(f"{strategy}, {name}")
            with tempfile.TemporaryDirectory() as folder:
                run = measure(SETTINGS | {"strategy.name": strategy}, Path(folder), source=sources[name])
                models.add(Path(run["model_file"]).read_bytes())
            times[name][strategy] += [1e3 * seconds / CLIENTS for seconds in run["round_seconds"][1:]]
        if len(models) > 1:
            raise ToolError(f"the runs of {strategy} gave different models, so they did not do the same work")
    return times


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.per_client", description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each (default: %(default)s)")
    parser.add_argument(
        "--json", type=Path, default=Path("runs/benchmarks/per_client.json"), help="raw results (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    results = new_results("benchmarks.per_client")
    try:
        with tempfile.TemporaryDirectory() as folder:
            other = {options.against: check_out(options.against, Path(folder))} if options.against else {}
            times = time_clients(other | {_HERE: REPOSITORY}, options.repeats)
    except ToolError as error:
        progress(f"error: {error}")
        return 1
    results["runs"].append({"settings": SETTINGS, "milliseconds": times})
    save(results, options.json)
    rows = [
        [name, *(f"{statistics.median(one):.2f} ({min(one):.2f} to {max(one):.2f})" for one in by_strategy.values())]
        for name, by_strategy in times.items()
    ]
    note = "Milliseconds a client: the median round, and the range."
    print(heading(results), markdown_table(["Code", *STRATEGIES], rows), note, sep="\n\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
