"""Parse CSV and its kin with Arrow, a block of rows at a time, keeping every cell as text."""

import csv
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedalign.config.base import squash
from fedalign.config.data import DataSettings
from fedalign.data.batching import Indices
from fedalign.data.readers.classes import clean_name
from fedalign.errors import InputError

NO_HEADER_HINT = "If the file has no header, set data.header = false"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# A comma comes late, since it is also a decimal mark and a part of most texts.
_SEPARATORS = "\t;,|"
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_BLOCK_CHARACTERS, _BLOCK_LINES, _LONGEST_ROW = 2**20, 100, 2**24
_TITLE_LINES, _SNIFFED_LINES = 50, 10


def text_blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text of the file at `path`, in blocks of whole lines."""
    try:
        with path.open(encoding=encoding) as file:
            # Arrow does some work for each column of each block, so a wide table's blocks need many lines too.
            while block := "".join([*file.readlines(_BLOCK_CHARACTERS), *islice(file, _BLOCK_LINES)]):
                _refuse_garbled(block, path, encoding)
                yield block.removeprefix("\ufeff") + ("" if block.endswith("\n") else "\n")
    except LookupError:
        raise InputError(f"data.encoding: there is no encoding {encoding!r}") from None
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}); save it as UTF-8, or set data.encoding, such as cp1252 or utf-16"
        ) from None


def _refuse_garbled(text: str, path: Path, encoding: str) -> None:
    """Code pages such as cp1252 decode any bytes, and would turn UTF-8's é into Ã© without an error."""
    if not text.isascii() and "utf" not in encoding.lower():
        with suppress(UnicodeError):
            if text.encode(encoding).decode() != text:
                raise InputError(f'{path} is UTF-8 text, but data.encoding is "{encoding}"; set it to "utf-8"')


def read_delimited(
    path: Path, settings: DataSettings, wanted: Collection[str]
) -> Iterator[tuple[list[str], list[Any], Indices]]:
    """For each block of rows: the columns' names, the columns, and the rows' numbers as a spreadsheet counts them.

    The header is the first row that names one of the `wanted` columns. A title may stand above it.
    """
    blocks = text_blocks(path, settings.encoding)
    lines = next(blocks, "").split("\n", _TITLE_LINES)
    if (start := _first_row(lines[:_TITLE_LINES], wanted if settings.header else ())) is None:
        raise InputError(
            f"{path} is empty" if len(lines) <= _TITLE_LINES else f"{path} begins with too many empty rows"
        )
    body = "\n".join(lines[start:])
    separator = settings.separator or _separator(body, path, quoted=settings.quoted)
    header: list[str] = []
    for table, numbers in _parsed(chain([body], blocks), start, path, separator, quoted=settings.quoted):
        if not header:
            _check_title(lines[:start], separator, table.num_columns, path)
            header = [str(place) for place in range(table.num_columns)]
            if settings.header:
                header = [column[0].as_py() for column in table.columns]
                table, numbers = table.slice(1), numbers[1:]
                _check_header(header, table.columns, path)
        kept = ~_rows_equal_to([""] * len(header), table.columns)
        if settings.header:
            kept &= ~_repeated_headers(header, table.columns, numbers, path)
        yield header, (table if kept.all() else table.filter(pa.array(kept))).columns, numbers[kept]


def _first_row(lines: Sequence[str], wanted: Collection[str]) -> int | None:
    """The place among `lines` of the header, or with nothing `wanted` of the first row of data."""
    split = ([cell.strip(' "') for cell in re.split(f"[{_SEPARATORS}]", line)] for line in lines)
    rows = {place: cells for place, cells in enumerate(split) if any(cells)}
    names = {squash(clean_name(name)) for name in wanted}
    naming = [place for place, cells in rows.items() if names.intersection(map(squash, map(clean_name, cells)))]
    is_title = {place: _could_be_title(cells) for place, cells in rows.items()}
    if naming:
        return min(naming, key=is_title.__getitem__)
    start = min(rows, key=is_title.__getitem__, default=None)
    # In a file of one column, every line looks like a title.
    below = [cells for place, cells in rows.items() if place >= (start or 0)][:3]
    return start if all(len(cells) > 1 for cells in below) else min(rows)


def _could_be_title(cells: Sequence[str]) -> bool:
    filled = list(filter(None, cells))
    return len(filled) == 1 and not re.match(NUMBER, filled[0])


def _separator(text: str, path: Path, *, quoted: bool) -> str:
    """The separator that divides the first rows of `text` evenly, or else the usual one for the file's suffix."""
    # The sniffer sees only the outline of the rows, since it takes apostrophes for quotes.
    outline = re.sub(f"(?<![^{_SEPARATORS}\n]){_QUOTED}", "x", text) if quoted else text
    rows = [
        re.sub(f"[^{_SEPARATORS}]+", "x", row)
        for row in outline.split("\n", _TITLE_LINES)[:_TITLE_LINES]
        if row.strip(f" {_SEPARATORS}")
    ]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff("\n".join(rows[:_SNIFFED_LINES]), _SEPARATORS).delimiter
    except csv.Error:
        return "\t" if path.suffix.lower() in (".tsv", ".tab") else ","


def _parsed(
    blocks: Iterator[str], rows_before: int, path: Path, separator: str, *, quoted: bool
) -> Iterator[tuple[Any, Indices]]:
    """An Arrow table for each of `blocks`, with the numbers of its rows. The first row decides how many columns."""
    cell = f'(?:{_QUOTED}|(?!")[^{re.escape(separator)}\n]*)'
    whole_row = re.compile(f"{cell}(?:{re.escape(separator)}{cell})*\n" if quoted else ".*\n")
    names: list[str] = []
    pending = ""
    for block in blocks:
        text = pending + block
        end = len(text) if '"' not in text else _end_of_rows(text, whole_row)
        text, pending = text[:end], text[end:]
        if first := whole_row.match(text):
            most_columns = len(names) or first[0].count(separator) + 1
            table, ragged = _read_csv(text, names, most_columns, separator, quoted=quoted)
            names, count = table.column_names, len(table) + len(ragged)
            if row := next((row for row in ragged if row.text.strip(f" \t{separator}")), None):
                raise InputError(
                    f"{path}, row {rows_before + row.number}, has {row.actual_columns} cell(s) between {separator!r}, "
                    f"but the first row has {row.expected_columns}: {row.text[:80]!r}. Mend the row, remove any title "
                    "above the table, or set data.separator"
                )
            yield table, rows_before + np.setdiff1d(np.arange(1, count + 1), [row.number for row in ragged])
            rows_before += count
        if len(pending) > _LONGEST_ROW:
            break
    if pending:
        raise InputError(
            f"{path}, row {rows_before + 1}: a cell opens with a double quote, and does not end with it. If quotes are "
            "ordinary text in this file, set data.quoted = false"
        )


def _end_of_rows(text: str, whole_row: re.Pattern[str]) -> int:
    """Where the last whole row ends. Arrow would read on after a stray quote, and swallow the rows up to the next."""
    end = 0
    while row := whole_row.match(text, end):
        end = row.end()
    return end


def _read_csv(text: str, names: list[str], most_columns: int, separator: str, *, quoted: bool) -> tuple[Any, list[Any]]:
    """The table in `text`, and the rows that have another number of cells."""
    ragged: list[Any] = []

    def set_aside(row: Any) -> str:
        ragged.append(row)
        return "skip"

    content = text.encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(content) + 1, column_names=names, autogenerate_column_names=not names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types={f"f{place}": pa.string() for place in range(most_columns)}),
    )
    return table, ragged


def _check_title(lines: Sequence[str], separator: str, columns: int, path: Path) -> None:
    """Refuse `lines` above the table that could be data, and note any others."""
    for number, line in enumerate(lines, start=1):
        filled = sum(bool(cell.strip(' "')) for cell in re.sub(_QUOTED, "x", line.replace('""', "")).split(separator))
        if filled > max(1, columns / 2):
            raise InputError(
                f"{path}, row {number}, could hold data, but stands above the header in row {len(lines) + 1}: "
                f"{line[:80]!r}. If it is a title, remove it. {NO_HEADER_HINT}"
            )
    if title := next(filter(None, (line.strip(f' "\t{separator}') for line in lines)), None):
        warnings.warn(f"{path}: the table begins in row {len(lines) + 1}, under the title {title[:60]!r}", stacklevel=1)


def _check_header(header: Sequence[str], columns: Sequence[Any], path: Path) -> None:
    """Refuse a `header` whose cells are all numbers or values of their own columns, unless it counts 0, 1, 2…"""
    numbers = [float(name) for name in map(str.strip, header) if re.match(NUMBER, name)]
    if not numbers or (len(numbers) > 1 and (np.diff(numbers) == 1).all()):
        return
    words = ((name, column) for name, column in zip(header, columns, strict=True) if not re.match(NUMBER, name.strip()))
    if all(pc.any(pc.equal(column, name)).as_py() for name, column in words):
        raise InputError(f"{path}: the first row looks like data, not like names of columns. {NO_HEADER_HINT}")


def _repeated_headers(header: Sequence[str], columns: Sequence[Any], numbers: Indices, path: Path) -> Any:
    """Which rows repeat the header, as in files that were joined. A row that could be data is not among them."""
    repeats = _rows_equal_to(header, columns)
    if not repeats.any():
        return repeats
    for name, column in zip(header, columns, strict=True):
        is_word = name.strip() and not re.match(NUMBER, name.strip())
        if is_word and not _rows_equal_to([name], [column])[~repeats].any():
            warnings.warn(f"{path}, row {numbers[repeats.argmax()]}, repeats the header and is left out", stacklevel=1)
            return repeats
    return np.zeros_like(repeats)


def _rows_equal_to(row: Sequence[str], columns: Sequence[Any]) -> Any:
    equal = np.ones(len(columns[0]), bool)
    for cell, column in zip(row, columns, strict=True):
        if not equal.any():
            break
        equal &= pc.equal(pc.utf8_trim(column, " \t\xa0\ufeff"), cell.strip()).to_numpy()
    return equal
