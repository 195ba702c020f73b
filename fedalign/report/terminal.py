"""Print a table in a terminal or a log."""

import sys
from typing import TextIO

import rich.box
import rich.console
import rich.table
from rich.cells import cell_len

from fedalign.report.text import TextTable, printable

_LOG_WIDTH = 100
_PADDING = 2


def print_table(table: TextTable, file: TextIO | None = None) -> None:
    """Print the title, the columns, the caption and an empty line, by default on standard output.

    No cell is wrapped or cut, so that a path can be copied and a log searched. Columns that do not fit the width go on
    below, beside their labels again.
    """
    console = rich.console.Console(file=file or sys.stdout, markup=False, emoji=False, highlight=False)
    width = console.width if console.is_terminal else _LOG_WIDTH
    header, *rows = ([printable(cell) for cell in row] for row in (table.header, *table.rows))
    # A heading may wrap between its words.
    widths = [
        max(map(cell_len, [" ", *name.split(), *(row[column] for row in rows)])) for column, name in enumerate(header)
    ]
    console.print(printable(table.title), style="bold", soft_wrap=True)
    for columns in _column_groups(widths, table.text_columns, width):
        needed = sum(widths[column] + _PADDING for column in columns)
        console.width, spare = max(width, needed), max(0, width - needed)
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for column in columns:
            # Spare room goes to the headings, so that they take fewer lines.
            extra = max(0, min(spare, cell_len(header[column]) - widths[column]))
            spare -= extra
            is_text = column < table.text_columns
            grid.add_column(header[column], justify="left" if is_text else "right", width=widths[column] + extra)
        for row in rows:
            grid.add_row(*(row[column] for column in columns))
        console.print(grid)
    if table.caption:
        console.print(printable(table.caption), style="dim", soft_wrap=True)
    console.print()


def _column_groups(widths: list[int], text_columns: int, width: int) -> list[list[int]]:
    """Divide the columns of numbers into groups that fit `width`. Each group begins with the columns of text."""
    labels = list(range(text_columns))
    groups = [[*labels]]
    for column in range(text_columns, len(widths)):
        if groups[-1] != labels and sum(widths[index] + _PADDING for index in (*groups[-1], column)) > width:
            groups.append([*labels])
        groups[-1].append(column)
    return groups
