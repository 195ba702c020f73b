"""`fedalign partition`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedalign.cli.options import ConfigArgument, SetOption
from fedalign.cli.report import PageOption, page_path

if TYPE_CHECKING:
    import numpy as np

    from fedalign.data.tables.schema import Feature

_CLIENTS_PRINTED = 50
_CLASS_COLUMNS = 10
_LARGEST_CLASSES = 4


def command(config: ConfigArgument, settings: SetOption = None, out: PageOption = None) -> None:
    """Print and draw which client holds which examples, without training."""
    from fedalign.config.loading import find_config
    from fedalign.runs.moved import load_moved

    experiment, name = load_moved(config, settings or []), find_config(config).stem
    path = page_path(out, Path("runs", f"{name}-partition.html"))

    from fedalign.report.page import Page
    from fedalign.report.partition import add_partition, partition_facts
    from fedalign.report.terminal import print_table
    from fedalign.report.text import TextTable, printable
    from fedalign.runs.experiment import load_federation

    federation = load_federation(experiment)
    data = federation.data
    counts, classes = federation.class_counts(0), federation.group_names(0)
    header, rows = _holdings(counts, classes)
    rest = f"The first {len(rows)} of {len(counts):,} clients." if len(rows) < len(counts) else ""
    if experiment.data.grouped_by:
        rest = f"Here a class stands for {experiment.data.grouped_by}. {rest}".strip()
    print_table(TextTable("Training examples of each client", header, rows, rest))
    for fact, value in partition_facts(counts).items():
        print(f"{fact}: {value}")
    if data.schema and data.schema.features:
        print(printable(f"Features: {', '.join(map(_described, data.schema.features))}"))

    task = "" if experiment.stream.name == "none" else " · first task"
    page = Page(
        f"Partition: {name}", f"{experiment.data.name} · {experiment.partition.name} · seed {experiment.seed}{task}"
    )
    add_partition(page, counts, classes)
    page.table(header, rows, f"Training examples of each client. {rest}", title="Clients")
    page.write(path)
    print(f"Drawing: {path}")


def _described(feature: "Feature") -> str:
    kind = "categories" if feature.categories else "numbers"
    return f"{feature.column} ({feature.width} {kind})" if feature.categories or feature.width > 1 else feature.column


def _holdings(counts: "np.ndarray", classes: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each client: a count for each class or, with many classes, the largest few."""
    few = len(classes) <= _CLASS_COLUMNS
    rows = []
    for client, held in enumerate(counts[:_CLIENTS_PRINTED]):
        largest = [index for index in (-held).argsort(kind="stable")[:_LARGEST_CLASSES] if held[index]]
        summary = [str((held > 0).sum()), ", ".join(f"{classes[index]} {held[index]}" for index in largest)]
        rows.append([str(client), str(held.sum()), *(map(str, held) if few else summary)])
    return ["Client", "Examples", *(classes if few else ("Classes", "Largest"))], rows
