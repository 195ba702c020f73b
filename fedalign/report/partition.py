"""Who holds what: the clients' examples by class."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedalign.report.chart import COLOURS, Chart
from fedalign.report.page import Page
from fedalign.report.text import printable

MAX_CLIENTS_DRAWN = 200
_NAMED_CLASSES = 20
_LONGEST_NAME = 14


def partition_facts(counts: np.ndarray) -> dict[str, str]:
    """`counts` has a row for each client and a column for each class. Data without classes has one column."""
    sizes, classes = counts.sum(1), (counts > 0).sum(1)
    facts = {"Clients": f"{len(counts):,}", "Examples held": f"{sizes.sum():,}", "Examples per client": _range(sizes)}
    if counts.shape[1] == 1:
        return facts
    return facts | {"Classes per client": _range(classes), "Label skew": f"{label_skew(counts):.2f}"}


def label_skew(counts: np.ndarray) -> float:
    """The total variation distance between a client's class mix in `counts` and the overall one, by examples."""
    sizes, overall = counts.sum(1), counts.sum(0) / max(1, counts.sum())
    distances = np.abs(counts / np.maximum(sizes, 1)[:, None] - overall).sum(1) / 2
    return float(distances @ sizes / max(1, sizes.sum()))


def _range(values: np.ndarray) -> str:
    return f"{values.min():,}" if values.min() == values.max() else f"{values.min():,} to {values.max():,}"


def add_partition(page: Page, counts: np.ndarray, classes: Sequence[str]) -> None:
    page.facts(partition_facts(counts))
    page.chart(_sizes(counts.sum(1)))
    if counts.shape[1] == 1:
        return
    page.chart(_holdings(counts, classes))
    page.text(
        "Label skew is the total variation distance between a client's classes and those of all clients, averaged by "
        "examples: 0 when every client has the same mix, and near 1 when each holds its own few classes."
    )


def _holdings(counts: np.ndarray, classes: Sequence[str]) -> Chart:
    shown = counts[:: -(-len(counts) // MAX_CLIENTS_DRAWN)]
    caption = "Each column is a client; a darker cell holds more examples of that class. Even rows mean an IID split."
    if len(shown) < len(counts):
        caption += f" It shows {len(shown)} evenly spaced clients of {len(counts):,}."
    chart = Chart("Examples by client and class", caption, "Client", whole_x=True, grid=False)
    extent = (-0.5, len(counts) - 0.5, counts.shape[1] - 0.5, -0.5)
    image = chart.axes.imshow(shown.T, cmap="Blues", vmin=0, aspect="auto", interpolation="none", extent=extent)
    if len(classes) <= _NAMED_CLASSES:
        names = [name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…" for name in classes]
        chart.axes.set_yticks(range(len(names)), list(map(printable, names)), fontsize=8)
        chart.figure.subplots_adjust(left=0.05 + 0.013 * max(map(len, names)))
    else:
        chart.axes.set_ylabel("Class")
    chart.figure.subplots_adjust(right=0.85)
    box = chart.axes.get_position()
    scale = chart.figure.add_axes((0.87, box.y0, 0.025, box.height))
    chart.figure.colorbar(image, cax=scale, ticks=MaxNLocator(4, integer=True))
    scale.tick_params(labelsize=8)
    return chart


def _sizes(sizes: np.ndarray) -> Chart:
    caption = "Clients from the largest to the smallest. The average of their models weighs each by this count."
    chart = Chart("Examples per client", caption, "Clients, by size", "Examples", whole_x=True)
    ordered = np.sort(sizes)[::-1]
    # One step for each distinct size keeps the drawing small however many clients there are.
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))
    chart.axes.stairs(ordered[starts], np.append(starts, len(sizes)) + 0.5, fill=True, color=COLOURS[0], alpha=0.8)
    return chart
