"""Print a comparison's tables."""

import rich.box
import rich.console
import rich.table

from fedalign.comparison.answer import answer
from fedalign.comparison.results import Comparison
from fedalign.comparison.tables import make_tables
from fedalign.report.text import Table, printable

_WIDTH = 100
_PADDING = 2
_NARROWEST_LABEL = 14


def print_comparison(comparison: Comparison) -> None:
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH
    for table in make_tables(comparison):
        console.print(f"\n{table.title}", style="bold")
        for columns in _fitting(table, console.width):
            console.print(_grid(table, columns, console.width))
        console.print(table.caption, style="dim", width=min(console.width, _WIDTH))
    console.print()
    for paragraph in answer(comparison):
        console.print(printable(paragraph), soft_wrap=True)
    for warning in comparison.warnings():
        console.print(f"warning: {printable(warning)}", style="yellow", soft_wrap=True)


def _width(table: Table, column: int) -> int:
    """The least that keeps each figure on one line. Headings wrap."""
    return max(map(len, [*table.header[column].split(), *(row[column] for row in table.rows)])) + _PADDING


def _fitting(table: Table, width: int) -> list[list[int]]:
    """Split the columns among as many tables as it takes; each repeats the labels."""
    labels = list(range(table.text_columns))
    room = width - sum(min(_width(table, column), _NARROWEST_LABEL + _PADDING) for column in labels)
    parts: list[list[int]] = [[]]
    for column in range(table.text_columns, len(table.header)):
        if parts[-1] and sum(_width(table, index) for index in (*parts[-1], column)) > room:
            parts.append([])
        parts[-1].append(column)
    return [labels + part for part in parts]


def _grid(table: Table, columns: list[int], width: int) -> rich.table.Table:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    spare = width - sum(_width(table, column) for column in columns)
    for column in columns:
        if column < table.text_columns:
            grid.add_column(table.header[column], overflow="fold")
            continue
        needed = _width(table, column) - _PADDING
        # Spare room goes to the headings, so that they take fewer lines.
        extra = max(0, min(spare, len(table.header[column]) - needed))
        spare -= extra
        grid.add_column(table.header[column], justify="right", overflow="fold", width=needed + extra)
    for row in table.rows:
        grid.add_row(*(printable(row[column]) for column in columns))
    return grid
