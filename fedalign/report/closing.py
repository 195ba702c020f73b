"""The figures that are printed when a run ends."""

from fedalign.report.series import keeps_local, latest, lookup
from fedalign.report.text import decimal, percent
from fedalign.report.window import LAST_ROUNDS, Window
from fedalign.runs.record import Run

_BARRIERS = {
    "fusion": "fusion",
    "pairs": "between clients",
    "calibrated": "calibrated",
    "aligned": "aligned",
    "to_global": "to global",
}


def closing_lines(run: Run) -> list[str]:
    """The accuracy of a finished `run`, that of its moving average, and its last barriers."""

    def accuracy(last: float | None, mean: float | None) -> str:
        return percent(last, 2) + ("" if mean is None else f" (mean of the last {LAST_ROUNDS}: {percent(mean, 2)})")

    summary, last = run.summary, run.metrics[-1]
    reached = accuracy(summary["accuracy"], summary["accuracy_last5"])
    lines = [f"Accuracy after {summary['rounds']} rounds of {run.config.strategy.name}: {reached}"]
    if "ema_accuracy" in last:
        mean = Window(LAST_ROUNDS, tasks=False).last(run, "ema_accuracy")
        lines.append(f"Accuracy of its moving average: {accuracy(lookup(last, 'ema_accuracy'), mean)}")
    if keeps_local(run):
        lines[0] += ", with the clients' mean of the layers that they keep"
    if figures := last.get("client_accuracy"):
        text = "By client: mean {mean}, worst {worst}, 10th percentile {p10}, standard deviation {std}"
        lines.append(text.format(**{key: percent(value) for key, value in figures.items()}))
    losses = {name: lookup(last, f"barrier.{key}.loss") for key, name in _BARRIERS.items()}
    if known := [f"{name} {decimal(loss)}" for name, loss in losses.items() if loss is not None]:
        lines.append(f"Loss barriers: {', '.join(known)}")
    if (moved := latest(run, "barrier.units_moved.share")) is not None:
        lines.append(f"Units moved between clients: {percent(moved)}")
    return lines
