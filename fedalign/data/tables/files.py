"""Read a CSV, TSV, JSON-lines or parquet file into an Arrow table that can name its rows."""

import csv
import io
import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedalign.config.base import nearest, squash
from fedalign.config.data import DataSettings
from fedalign.data import limits
from fedalign.data.images.arrow import declared_features
from fedalign.data.readers.tree import reading
from fedalign.data.sampling import Indices
from fedalign.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet")
# A file is held as bytes, as text, as cells and as numbers.
_COPIES = 7
_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class Table:
    """A file's `cells`. Messages call it `name`, and say where a row is with `describe` of its entry in `numbers`."""

    name: str
    cells: Any
    numbers: Indices
    describe: Callable[[int], str] = "row {}".format
    declared: Mapping[str, Any] = field(default_factory=dict)
    """What a Hugging Face parquet file says of each column."""

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def columns(self) -> list[str]:
        return self.cells.column_names

    def place(self, row: int) -> str:
        return f"{self.name}, {self.describe(int(self.numbers[row]))}"

    def where(self, kept: Any) -> "Table":
        """The rows for which `kept` is true."""
        return replace(self, cells=self.cells.filter(pa.array(kept)), numbers=self.numbers[kept])

    def find(self, name: str) -> str | None:
        """The column called `name`, or else the only one that differs from it in case or separators."""
        if (name := _clean(name)) in self.columns:
            return name
        alike = [column for column in self.columns if squash(column) == squash(name)]
        return alike[0] if len(alike) == 1 else None

    def column(self, name: str, hint: str = "") -> str:
        """`find`, with an error that ends in `hint` if there is no such column."""
        if (found := self.find(name)) is not None:
            return found
        guess = nearest(name, self.columns)
        listed = ", ".join(map(repr, self.columns[:12])) + ", …" * (len(self.columns) > 12)
        problem = f"did you mean {guess!r}?" if guess else f"its first row names {listed}."
        raise InputError(f"{self.name} has no column {name!r}; {problem} {hint}".strip())


def read_table_file(path: Path, settings: DataSettings) -> Table:
    """The table in the file at `path`. `settings` give the encoding and quoting of a text file."""
    suffix = path.suffix.lower()
    if suffix not in (*SUFFIXES, ".txt"):
        raise InputError(f"{path} is not a table that can be read; save it as {', '.join(SUFFIXES)}")
    with reading(path):
        limits.check_memory(_COPIES * path.stat().st_size, path)
        if suffix == ".parquet":
            table = _parquet(path)
        elif "json" in suffix:
            table = _json_lines(read_text(path, settings.encoding), str(path))
        else:
            table = _delimited(read_text(path, settings.encoding), path, quoted=settings.quoted)
    if not len(table):
        raise InputError(f"{path} has no rows")
    return named(table)


def read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"data.encoding: there is no encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}, is not {encoding} text; save it as UTF-8, or set data.encoding, such as cp1252 or "
            "utf-16"
        ) from None


def named(table: Table) -> Table:
    """`table` with tidy column names, and without the empty, nameless columns that spreadsheets leave."""
    names = [_clean(name) for name in table.columns]
    kept = [at for at, name in enumerate(names) if name or pc.any(_filled(table.cells.column(at))).as_py()]
    names = [names[at] or f"Unnamed: {at}" for at in kept]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{table.name} has two columns called {twice[0]!r}; its first row should name each column")
    return replace(table, cells=table.cells.select(kept).rename_columns(names))


def arrow_table(columns: Mapping[str, Sequence[Any]]) -> Any:
    """A table of Python's values. A column of mixed types becomes text, as it would be in a CSV file."""

    def text(value: Any) -> str | None:
        return value if isinstance(value, str | None) else json.dumps(value, default=str)

    def array(values: Sequence[Any]) -> Any:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            if any(isinstance(one, list) for one in values):
                return pa.array([list(map(text, one if isinstance(one, list) else [one])) for one in values])
            return pa.array(list(map(text, values)))

    return pa.table({name: array(values) for name, values in columns.items()})


def _parquet(path: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_memory(_COPIES * sum(group.total_byte_size for group in groups), path)
        cells = file.read(use_threads=False)
    declared = declared_features(cells.schema)
    return Table(str(path), cells, np.arange(1, len(cells) + 1), declared=declared)


def _json_lines(text: str, name: str) -> Table:
    """Arrow's own reader would turn texts that look like dates into times, and cannot tell the line of a fault."""
    if text.lstrip().startswith("["):
        records, word = dict(enumerate(json.loads(text), start=1)), "row"
    else:
        records, word = {}, "line"
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                records |= {number: json.loads(line)} if line.strip() else {}
            except ValueError as error:
                cause = getattr(error, "msg", error)
                raise InputError(f"{name}, line {number}, is not one whole JSON object: {cause}") from None
    if odd := [number for number, record in records.items() if not isinstance(record, dict)]:
        raise InputError(f"{name}, {word} {odd[0]}, should be a JSON object with a key for each column")
    keys = dict.fromkeys(key for record in records.values() for key in record)
    cells = arrow_table({key: [record.get(key) for record in records.values()] for key in keys})
    return Table(name, cells, np.array(list(records), np.int64), f"{word} {{}}".format)


def _delimited(text: str, path: Path, *, quoted: bool) -> Table:
    """Every cell as text. Rows are numbered as a spreadsheet numbers them."""
    body = text.lstrip("\n")
    blank, first = len(text) - len(body), body.partition("\n")[0]
    if not body.strip():
        raise InputError(f"{path} is empty")
    delimiters = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    delimiter = max(delimiters, key=lambda one: len(next(csv.reader([first], delimiter=one))))
    if quoted and '"' in body:
        _check_quotes(text, delimiter, path)
    odd: list[Any] = []

    def skip(row: Any) -> str:
        odd.append(row)
        return "skip"

    cells = pyarrow.csv.read_csv(
        pa.BufferReader(f"{body}\n".encode()),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip,
        ),
        pyarrow.csv.ConvertOptions(column_types={f"f{at}": pa.string() for at in range(_width(body, delimiter))}),
    )
    if row := next((row for row in odd if row.text.strip(f" \t{delimiter}")), None):
        raise InputError(
            f"{path}, row {blank + row.number}, has {row.actual_columns} cell(s), but the first row, which should name "
            f"the columns, has {row.expected_columns}: {row.text[:80]!r}"
        )
    numbers = blank + np.setdiff1d(np.arange(1, len(cells) + len(odd) + 1), [row.number for row in odd])
    header = [column[0].as_py() for column in cells.columns]
    # Empty rows hold nothing, nor does a header that was repeated when files were joined.
    kept = np.zeros(len(cells), bool)
    for name, column in zip(header, cells.columns, strict=True):
        kept |= pc.and_(_filled(column), pc.not_equal(column, name)).to_numpy()
        if kept[1:].all():
            break
    return Table(str(path), cells.rename_columns(header), numbers).where(kept)


def _width(text: str, delimiter: str) -> int:
    """At least the number of columns."""
    header = next(csv.reader(io.StringIO(text[:_BLOCK_BYTES]), delimiter=delimiter))
    return len(header) + sum(name.count(delimiter) for name in header)


def _check_quotes(text: str, delimiter: str, path: Path) -> None:
    """Arrow reads on after a stray quote, and swallows the rows up to the next one."""
    rows, limit = 0, csv.field_size_limit(len(text))
    try:
        for _ in csv.reader(io.StringIO(text), delimiter=delimiter, strict=True):
            rows += 1
    except csv.Error:
        raise InputError(
            f"{path}, row {rows + 1}: a cell opens with a double quote, and does not end with it. If quotes are "
            "ordinary text in this file, set data.quoted = false"
        ) from None
    finally:
        csv.field_size_limit(limit)


def _filled(column: Any) -> Any:
    return pc.not_equal(pc.utf8_trim_whitespace(column.cast(pa.string())), "")


def _clean(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())
