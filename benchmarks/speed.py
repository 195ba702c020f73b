"""Time fedalign, a stock Flower app and Apple's pfl on the same work, and print Markdown tables.

The work: all of CIFAR-10 (from $FEDALIGN_DATA) in equal IID shares, FedAvg from one set of initial weights, one local
epoch of SGD with momentum and weight decay, float32, with no augmentation and no evaluation.

Where there is a CUDA card it is used, with the ResNets added, bfloat16 beside float32, and pfl as the peer, its data
already on the card. Flower and the overheads are measured on CPUs only.

What is timed: every run is a fresh start of one tool on one workload, with nothing else running. Its first round is a
warm-up, which the peers cut to one step a client. The rounds after it are whole, and are timed on the tool's server
from sampling clients to the new model. A run counts only if each of them trained all of its clients and the final model
beats the initial one on test images. Tools are interleaved, in an order that rotates with each repeat. A tool named
in --one-start saves its start-up time instead: its repeats are consecutive rounds of one start, in the middle repeat.

The overheads of FedPFN, FedPNU and activation counting are measured apart; see benchmarks/overheads.py.
The latest results are in benchmarks/README.md.
"""

import argparse
import tempfile
import timeit
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.command import help_seconds
from benchmarks.fixture import Fixture, flops_per_example
from benchmarks.overheads import measure_overheads
from benchmarks.processes import ToolError, cores
from benchmarks.results import new_results, progress, record_failure, save
from benchmarks.speed_report import TOOLS, render, seconds_per_round
from benchmarks.tools import measure
from benchmarks.workloads import CPU_WORKLOADS, WORKLOADS, Workload
from fedalign.errors import InputError

PFL_MODES = {"pfl-single", "pfl-per-core"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all, but on a CPU not the ResNets")
    add("--tools", nargs="*", choices=TOOLS, help="name none to measure only the overheads")
    add("--pfl-processes", type=int, help="for pfl-per-core (default: one a core, or 5 on a card)")
    add("--repeats", type=int, default=3, help="runs of each tool on each workload (default: 3)")
    add("--rounds", type=int, help="timed rounds a run (default: 1 cross-silo, 3 cross-device, 5 mlp)")
    add("--turns", type=int, default=8, help="timed rounds of each overhead variant; 0 skips them (default: 8)")
    add("--drop-slower-pfl", action="store_true", help="repeat only pfl's faster process mode on each workload")
    add("--one-start", nargs="+", choices=TOOLS, default=[], help="run all repeats inside one start")
    add("--tuned-peers", action="store_true", help="give the peers channels-last, pooling before ReLU and fused SGD")
    add("--toy", action="store_true", help="shrink the workloads to 640 images, to try the harness")
    add("--json", type=Path, default=Path("runs/benchmarks/speed.json"), help="raw results (default: %(default)s)")
    options = parser.parse_args()
    on_card = options.device == "cuda"
    options.workloads = options.workloads or (list(WORKLOADS) if on_card else CPU_WORKLOADS)
    if options.tools is None:
        options.tools = [tool for tool in TOOLS if tool != ("flower" if on_card else "fedalign-bfloat16")]
    options.pfl_processes = options.pfl_processes or (5 if on_card else cores())
    if on_card:
        options.turns = 0
        if not torch.cuda.is_available() or "flower" in options.tools:
            parser.error("--device cuda needs a CUDA card, and does not run the flower tool")
    if options.repeats < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--repeats and --rounds must be at least 1")
    if options.turns != 0 and options.turns < 2:
        parser.error("--turns must be 0, or at least 2")
    if PFL_MODES & set(options.tools) and not find_spec("pfl"):
        parser.error("pfl is not installed: install the `bench` extra, or pass --tools fedalign flower")
    return options


def matrix_peak(side: int) -> float:
    """FLOP/s of the faster of PyTorch's and NumPy's float32 products, which use different libraries."""
    array = np.random.default_rng(0).random((side, side), dtype=np.float32)
    tensor = torch.from_numpy(array)
    torch.set_num_threads(cores())
    seconds = min(min(timeit.repeat(lambda m=matrix: m @ m, number=1, repeat=4)) for matrix in (tensor, array))
    return 2 * side**3 / seconds


def slower_pfl(runs: list[dict[str, Any]], workload: Workload) -> str | None:
    first = [run for run in runs if run["workload"] == workload.name and run["tool"] in PFL_MODES and not run["repeat"]]
    return max(first, key=seconds_per_round)["tool"] if len(first) == len(PFL_MODES) else None


def compare_tools(
    options: argparse.Namespace, workloads: list[Workload], fixture: Fixture, results: dict[str, Any]
) -> None:
    for repeat in range(options.repeats):
        results["peak_flops"].append(matrix_peak(512 if options.toy else 2_048))
        results["help_seconds"].append(help_seconds())
        for workload in workloads:
            dropped = slower_pfl(results["runs"], workload) if options.drop_slower_pfl else None
            tools = [tool for tool in dict.fromkeys(options.tools) if tool != dropped]
            for position in range(len(tools)):
                tool = tools[(position + repeat) % len(tools)]
                if tool not in options.one_start:
                    run_tool(tool, workload, [repeat], fixture, results)
                elif repeat == options.repeats // 2:
                    run_tool(tool, workload, list(range(options.repeats)), fixture, results)
                save(results, options.json)


def run_tool(tool: str, workload: Workload, repeats: list[int], fixture: Fixture, results: dict[str, Any]) -> None:
    """Start the tool once, and record a run of consecutive rounds for each of `repeats`."""
    what, count = f"{workload.name}, {tool}, run {'+'.join(str(each + 1) for each in repeats)}", workload.timed_rounds
    try:
        # Not inside the fixture's folder: Ray's socket paths must stay short.
        with tempfile.TemporaryDirectory() as folder:
            run = measure(tool, replace(workload, timed_rounds=count * len(repeats)), fixture, Path(folder))
    except ToolError as error:
        record_failure(results, what, error)
        return
    progress(f"{what}: {seconds_per_round(run):.3g} s a round, {run['wall_seconds']:.0f} s in all")
    first, *timed = run["round_seconds"]
    for index, repeat in enumerate(repeats):
        own = {"repeat": repeat, "round_seconds": [first, *timed[index * count : (index + 1) * count]]}
        results["runs"].append({"workload": workload.name, "tool": tool} | run | own)


def compare_variants(
    options: argparse.Namespace, workloads: list[Workload], fixture: Fixture, results: dict[str, Any]
) -> None:
    for workload in workloads:
        progress(f"{workload.name}, overheads")
        try:
            with tempfile.TemporaryDirectory() as folder:
                results["overheads"][workload.name] = measure_overheads(workload, fixture, Path(folder), options.turns)
        except ToolError as error:
            record_failure(results, f"{workload.name}, overheads", error)
        save(results, options.json)


def main() -> int:
    options = parse_options()
    workloads = [each.toy() if options.toy else each for each in WORKLOADS.values() if each.name in options.workloads]
    placed = {"device": options.device, "pfl_processes": options.pfl_processes}
    workloads = [replace(each, timed_rounds=options.rounds or each.timed_rounds, **placed) for each in workloads]
    results = new_results("benchmarks.speed") | {
        **placed,
        "toy": options.toy,
        "tuned_peers": options.tuned_peers,
        "one_start": options.one_start,
        "workloads": {
            each.name: asdict(each) | {"flops_per_round": flops_per_example(each.model) * each.examples_per_round}
            for each in workloads
        },
        "peak_flops": [],
        "help_seconds": [],
        "overheads": {},
    }
    with tempfile.TemporaryDirectory() as folder:
        try:
            models = {each.model for each in workloads}
            fixture = Fixture(Path(folder), workloads[0].examples, models, tuned_peers=options.tuned_peers)
        except InputError as error:
            progress(f"error: {error}")
            return 2
        try:
            compare_tools(options, workloads, fixture, results)
            if options.turns:
                compare_variants(options, workloads, fixture, results)
        except KeyboardInterrupt as error:
            record_failure(results, "everything after an interruption", error)
    save(results, options.json)
    if results["help_seconds"]:
        print(render(results))
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
