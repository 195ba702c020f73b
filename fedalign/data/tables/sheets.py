"""Read a delimited, JSON or parquet file into columns that can name their rows in a message."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedalign.config.base import nearest, squash
from fedalign.config.data import DataSettings
from fedalign.data import limits
from fedalign.data.batching import Indices
from fedalign.data.columns import declared_features
from fedalign.data.readers.classes import clean_name
from fedalign.data.readers.tree import reading
from fedalign.data.tables.delimited import NO_HEADER_HINT, read_delimited, text_blocks
from fedalign.data.tables.spool import SpooledDict
from fedalign.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".zip", ".gz", ".npy", ".npz", ".pkl", ".arff", ".jpg", ".png")
# How much more memory than a file its content may take, as numbers in double precision or as Python's texts.
_COPIES = 4
_PARQUET_ROWS, _BLOCKS_JOINED, _COLUMNS_LISTED = 2**14, 16, 12


@dataclass(frozen=True)
class Sheet:
    """Rows of a table.

    Attributes:
        name: What messages call the file.
        cells: An Arrow array for each column.
        numbers: The place of each row in its file, which `describe` puts into words.
        settings: How numbers and missing values are written.
        declared: What a Hugging Face parquet file says of each column.
    """

    name: str
    cells: MutableMapping[str, Any]
    numbers: Indices
    describe: Callable[[int], str] = "row {}".format
    settings: DataSettings = field(default_factory=DataSettings)
    declared: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
        """The file and the row, for a message."""
        return f"{self.name}, {self.describe(int(self.numbers[row]))}"

    def where(self, kept: Any) -> "Sheet":
        """The rows for which `kept` is true."""
        mask = pa.array(kept)
        cells = SpooledDict((name, column.filter(mask)) for name, column in self.cells.items())
        return replace(self, cells=cells, numbers=self.numbers[kept])

    def find(self, name: str) -> str | None:
        """The column called `name`, or else the only column whose name differs from it in case or separators."""
        name = clean_name(name.strip())
        return name if name in self.cells else self._by_squashed_name.get(squash(name))

    def column(self, name: str, hint: str = "") -> str:
        """`find`, with an error that ends in `hint` if there is no such column."""
        if (found := self.find(name)) is not None:
            return found
        listed = ", ".join(map(repr, list(self.cells)[:_COLUMNS_LISTED]))
        if not self.settings.header:
            problem = f'with no header, its columns are "0" to "{len(self.cells) - 1}".'
        elif len(self.cells) == 1 and set(next(iter(self.cells))) & set(",;\t|"):
            problem = f"its rows are of uneven length, so {listed[:80]} is one column. Set data.separator to see where."
        elif guess := nearest(name, self.cells):
            problem = f"did you mean {guess!r}?"
        else:
            more = ", …" if len(self.cells) > _COLUMNS_LISTED else ""
            problem = f"its first row names {listed}{more}. {NO_HEADER_HINT}."
        raise InputError(f"{self.name} has no column {name!r}; {problem} {hint}".strip())

    @cached_property
    def _by_squashed_name(self) -> dict[str, str]:
        counts = Counter(map(squash, self.cells))
        return {squash(name): name for name in self.cells if counts[squash(name)] == 1}


def read_sheet(path: Path, settings: DataSettings, wanted: Collection[str]) -> Sheet:
    """The whole table in the file at `path`. The arguments are those of `read_blocks`."""
    with reading(path):
        limits.check_memory(_COPIES * _unpacked_size(path), path)
        blocks, parts = read_blocks(path, settings, wanted), SpooledDict()
        numbers: list[Indices] = []
        while group := list(islice(blocks, _BLOCKS_JOINED)):
            last = group[-1]
            for name in last.cells:
                column = _joined([(block.cells.get(name), len(block)) for block in group])
                parts[len(numbers), name] = pa.chunked_array([column.combine_chunks()])
            numbers.append(np.concatenate([block.numbers for block in group]))
        cells = SpooledDict()
        for name in last.cells:
            column = _joined([(parts.get((place, name)), len(rows)) for place, rows in enumerate(numbers)])
            # Spreadsheets leave empty columns with no name.
            if not name.startswith("Unnamed: ") or _is_filled(column):
                cells[name] = column
    return replace(last, cells=cells, numbers=np.concatenate(numbers))


def read_blocks(path: Path, settings: DataSettings, wanted: Collection[str]) -> Iterator[Sheet]:
    """The table in the file at `path`, some rows at a time. A file that is not JSON or parquet is delimited text.

    `settings` say how it is written, and the names of the `wanted` columns tell its header from a title.
    """
    suffix, name, is_empty = path.suffix.lower(), str(path), True
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path} is not a table that can be read; save it as CSV, JSON lines or parquet")
    if suffix == ".parquet":
        blocks = _parquet(path)
    elif suffix in JSON_SUFFIXES:
        blocks = _json(path, settings.encoding)
    else:
        parts = read_delimited(path, settings, wanted)
        blocks = (Sheet(name, named_columns(header, columns, name), numbers) for header, columns, numbers in parts)
    if not settings.header and suffix in (".parquet", *JSON_SUFFIXES):
        settings = settings.model_copy(update={"header": True})
    with reading(path):
        for block in filter(len, blocks):
            is_empty = False
            yield replace(block, settings=settings)
    if is_empty:
        raise InputError(f"{path} has no rows")


def named_columns(header: Sequence[str], columns: Sequence[Any], origin: str) -> dict[str, Any]:
    """The `columns` by their tidied names. A column with no name is called as pandas would call it."""
    names = [clean_name(name.strip()) or f"Unnamed: {place}" for place, name in enumerate(header)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{origin} has two columns called {twice[0]!r}. {NO_HEADER_HINT}")
    return dict(zip(names, columns, strict=True))


def arrow_column(values: Sequence[Any]) -> Any:
    """Python's `values` as an Arrow array. Values of mixed types become text, as they would be in a CSV file."""

    def text(value: Any) -> str | None:
        return value if isinstance(value, str | None) else json.dumps(value, default=str)

    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):
        if any(isinstance(value, list) for value in values):
            array = pa.array([list(map(text, value if isinstance(value, list) else [value])) for value in values])
        else:
            array = pa.array(list(map(text, values)))
    return pa.chunked_array([array])


def _unpacked_size(path: Path) -> int:
    if path.suffix.lower() != ".parquet":
        return path.stat().st_size
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(path)
    return sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))


def _parquet(path: Path) -> Iterator[Sheet]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        declared, start = declared_features(file.schema_arrow), 1
        for batch in file.iter_batches(_PARQUET_ROWS, use_threads=False):
            cells = named_columns(batch.schema.names, pa.table(batch).columns, str(path))
            yield Sheet(str(path), cells, np.arange(start, start + len(batch)), declared=declared)
            start += len(batch)


def _json(path: Path, encoding: str) -> Iterator[Sheet]:
    """Arrow's own reader would turn texts that look like dates into times, and cannot tell the line of a fault."""
    blocks, start = text_blocks(path, encoding), 1
    keys: dict[str, None] = {}
    for block in blocks:
        if start == 1 and block.lstrip().startswith("["):
            limits.check_memory(_COPIES * path.stat().st_size, path)
            records, unit = dict(enumerate(json.loads("".join([block, *blocks])), start=1)), "row"
        else:
            lines = enumerate(block.split("\n"), start=start)
            records, unit = {number: _record(line, number, path) for number, line in lines if line.strip()}, "line"
        if odd := [number for number, record in records.items() if not isinstance(record, dict)]:
            raise InputError(f"{path}, {unit} {odd[0]}, should be a JSON object with a key for each column")
        keys |= dict.fromkeys(key for record in records.values() for key in record)
        columns = [arrow_column([record.get(key) for record in records.values()]) for key in keys]
        cells = named_columns(list(keys), columns, str(path))
        yield Sheet(str(path), cells, np.array(list(records), np.int64), f"{unit} {{}}".format)
        start += block.count("\n")


def _record(line: str, number: int, path: Path) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{path}, line {number}, is not one whole JSON object: {cause}") from None


def _joined(parts: Sequence[tuple[Any, int]]) -> Any:
    """One column of its `parts`, each given with its length. In JSON, a part may be None, or of another type."""
    columns = [arrow_column([None] * length) if column is None else column for column, length in parts]
    if len({column.type for column in columns}) > 1:
        return arrow_column([value for column in columns for value in column.to_pylist()])
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks])


def _is_filled(column: Any) -> bool:
    return bool(pc.any(pc.not_equal(pc.utf8_trim_whitespace(column.cast(pa.string())), "")).as_py())
