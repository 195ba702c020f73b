"""The Markdown that benchmarks.speed prints."""

from collections.abc import Iterator
from statistics import fmean, median, quantiles
from typing import Any

from benchmarks.results import heading, markdown_table
from benchmarks.workloads import GPU_AIMS

TOOLS = {
    "fedalign": "fedalign",
    "fedalign-bfloat16": "fedalign, bfloat16",
    "flower": "Stock Flower",
    "pfl-per-core": "pfl, {pfl_processes} processes",
    "pfl-single": "pfl, one process",
}
_SPEED_HEADER = (
    *("Workload", "Tool", "Runs", "Seconds a round (range)", "Against fedalign"),
    *("Share of peak", "Start-up, s", "Peak memory, GB", "Test loss"),
)
_OVERHEAD_HEADER = ("Workload", "Variant", "Clients a round", "Turns", "Seconds a round", "Over FedAvg (quartiles)")
_SPEED_NOTES = """\
- Figures are medians over the runs. Each run gives the mean of its timed rounds ({rounds}).
- The first round is never timed. The peers cut it to one step a client; fedalign trains it in full, so losses are
  not comparable. fedalign's last round includes scoring 10 images; saving its checkpoints is not timed.
- The share of peak counts every product of the plain model, also those that fedalign's C kernels skip.
- Start-up runs from the command to the start of the first round, on decoded data. Flower starts Ray's actors and loads
  their data inside its first round, so its figure leaves that out; fedalign forks its workers there too.
- Memory is the PSS of all of a tool's processes, sampled with 2% of one core; a brief peak can be missed. The peers
  share one float32 copy of the images.
- Test loss is that of the common initial weights, then of the tool's final ones, scored by the harness.
- {peers}"""
_GPU_NOTES = """\
- Figures are medians over the runs. Each run gives the mean of its timed rounds ({rounds}).
- Every tool has its data on the GPU. The first round, in which fedalign captures its steps, is never timed, and nor
  is fedalign's last, which is scored. pfl cuts its first to one step a client, so losses are not comparable.
- Start-up runs from the command to the start of the first round, on decoded data. Memory is the host's, not the GPU's.
- Test loss is that of the common initial weights, then of the tool's final ones, scored by the harness.
- {peers}"""
_STOCK_PEERS = """\
The peers run the models as usually written. fedalign's lead includes its channels-last layout, pooling before ReLU,
  fused SGD, C kernels and written-out gradients; `--tuned-peers` gives the first three to the peers too."""
_TUNED_PEERS = "The peers are not stock: they have channels-last layout, pooling before ReLU and fused SGD."
_ONE_START = """
- These started once a workload, so their runs are consecutive rounds of that start: {tools}.
  Their start-up and memory are single measurements, and their loss comes after all of those rounds."""
_OVERHEAD_NOTES = """\
The variants take turns, a round each, while the others are suspended; the overhead is the median ratio to FedAvg's
round of the same turn. Cross-silo rounds are cut to one whole client a core, which can only overstate costs that come
once a round. ReDo counts activations and resets in every round."""


def seconds_per_round(run: dict[str, Any]) -> float:
    return fmean(run["round_seconds"][1:])


def render(results: dict[str, Any]) -> str:
    parts = [
        heading(results),
    ]
    on_card = results["device"] == "cuda"
    if not on_card:
        parts.append(
            f"Matrix-multiply peak (float32, the CPUs, the best seen): {max(results['peak_flops']) / 1e9:.0f} GFLOP/s. "
            f"`fedalign --help`: {median(results['help_seconds']):.2f} s."
        )
    if results["toy"]:
        parts.append("**Toy workloads: these figures only show that the harness works.**")
    if results["runs"]:
        rounds = ", ".join(f"{name}: {workload['timed_rounds']}" for name, workload in results["workloads"].items())
        peers = _TUNED_PEERS if results["tuned_peers"] else _STOCK_PEERS
        notes = (_GPU_NOTES if on_card else _SPEED_NOTES).format(rounds=rounds, peers=peers)
        if results["one_start"]:
            notes += _ONE_START.format(tools="; ".join(TOOLS[tool].format(**results) for tool in results["one_start"]))
        header = ["Aim on an H100" if on_card and title == "Share of peak" else title for title in _SPEED_HEADER]
        parts += [markdown_table(header, _speed_rows(results)), notes]
    if results["overheads"]:
        parts += [markdown_table(_OVERHEAD_HEADER, _overhead_rows(results)), _OVERHEAD_NOTES]
    return "\n\n".join(parts)


def _speed_rows(results: dict[str, Any]) -> Iterator[list[str]]:
    for name, workload in results["workloads"].items():
        ours = None
        for tool, label in TOOLS.items():
            runs = [run for run in results["runs"] if (run["workload"], run["tool"]) == (name, tool)]
            if not runs:
                continue
            seconds = [seconds_per_round(run) for run in runs]
            typical = median(seconds)
            if tool == "fedalign":
                ours = typical
            share = workload["flops_per_round"] / typical / max(results["peak_flops"])
            aim = str(GPU_AIMS.get(tool, {}).get(name, ""))
            yield [
                name,
                label.format(**results) + _how_it_ran(runs[0]),
                str(len(runs)),
                f"{typical:#.3g} ({min(seconds):#.3g} to {max(seconds):#.3g})",
                f"{typical / ours:.2f}×" if ours else "",
                aim if results["device"] == "cuda" else f"{share:.0%}",
                f"{median(run['startup_seconds'] for run in runs):.1f}",
                f"{median(run['peak_bytes'] for run in runs) / 1e9:.2f}",
                f"{runs[0]['initial_loss']:.2f} → {median(run['loss'] for run in runs):.2f}",
            ]


def _how_it_ran(run: dict[str, Any]) -> str:
    used = run.get("hardware", {})
    if used.get("device") != "cuda":
        return {"c": " (C kernels)", "pytorch": " (PyTorch's kernels)"}.get(run.get("kernels", ""), "")
    how = f"{used['lanes']} captured lanes" if used["captured"] else f"**eager: {used['eager_because']}**"
    return f" ({', '.join(used['gpus'])}; {how}; convolutions in {used['convolutions']})"


def _overhead_rows(results: dict[str, Any]) -> Iterator[list[str]]:
    for name, measured in results["overheads"].items():
        baseline = measured["round_seconds"]["FedAvg"]
        for variant, seconds in measured["round_seconds"].items():
            extra = [own / plain - 1 for own, plain in zip(seconds, baseline, strict=True)]
            low, middle, high = quantiles(extra, method="inclusive")
            overhead = "" if variant == "FedAvg" else f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"
            yield [name, variant, str(measured["per_round"]), str(len(seconds)), f"{median(seconds):.2f}", overhead]
