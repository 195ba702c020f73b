"""Read a table's column as numbers, names or texts. What is missing or unreadable is named with its row."""

import re
import unicodedata
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fedalign.data.tables.files import Table
from fedalign.errors import InputError

_MISSING = frozenset(pyarrow.csv.ConvertOptions().null_values)
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# Also what is meant as a number, but has separators, a currency, a percent sign or a unit.
_LIKE_NUMBER = r"^[-+−('$€£\s]*[.,]?\d[\d.,'’\s\x{a0}\x{202f}]*([eE][+-]?\d+|[%)$€£-]|\s[^\d\s]{1,4})?$"
_WHOLE_WITH_POINT = re.compile(r"[+-]?\d{1,30}(\.\d+|,00?|(\.\d+)?[eE]\+\d\d?)|\+[1-9]", re.ASCII)
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)")
_LARGEST = float(np.finfo(np.float32).max)
_SAMPLE = 2_000


def is_nested(table: Table, column: str) -> bool:
    """Whether the column's cells are lists, records or bytes."""
    kind = table.cells[column].type
    return pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def holds_numbers(table: Table, column: str) -> bool:
    """Whether the column holds lists, or at least half of its first values look like numbers."""
    cells = table.cells[column]
    if _is_list(cells) or _is_numeric(cells):
        return True
    texts = _trimmed(table, column, _SAMPLE)
    given = texts.filter(pc.invert(pc.is_in(texts, pa.array(_MISSING))))
    return 2 * (pc.sum(pc.match_substring_regex(given, _LIKE_NUMBER)).as_py() or 0) >= len(given)


def numbers(table: Table, column: str, decimal: str) -> NDArray[np.float64]:
    """The column as (rows, 1), or as (rows, length) if its cells are lists."""
    cells, width = table.cells[column], 1
    if _is_list(cells):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        if not (width := int(np.bincount(lengths).argmax())) or not lengths.all():
            _refuse_missing(table, column, lengths == 0)
        if (lengths != width).any():
            row = int((lengths != width).argmax())
            raise InputError(f"{table.place(row)}: {column!r} has {lengths[row]} values, where most rows have {width}")
        cells = pc.list_flatten(cells)
        if pa.types.is_string(cells.type):
            cells = _parsed(table, column, pc.utf8_trim_whitespace(cells.fill_null("")), decimal)
    elif not _is_numeric(cells):
        cells = _parsed(table, column, _trimmed(table, column), decimal)
    if not (_is_numeric(cells) or pa.types.is_boolean(cells.type)):
        raise InputError(f"{table.name}: the lists in {column!r} should hold numbers, not {cells.type}")
    values = cells.cast(pa.float64(), safe=False).to_numpy().reshape(len(table), width)
    if np.isnan(values).any():
        _refuse_missing(table, column, np.isnan(values).any(axis=1))
    if (huge := (np.abs(values) > _LARGEST).any(axis=1)).any():
        raise InputError(f"{table.place(int(huge.argmax()))}: {column!r} is infinite, or too large for float32")
    return values


def names(table: Table, column: str, *, required: bool = True) -> list[Any]:
    """The column's values as text, with one spelling for each. Unless they are `required`, a missing one is None."""
    cells = _trimmed(table, column).to_pylist()
    spelling = {cell: _spelled(cell) for cell in set(cells)}
    found = [spelling[cell] for cell in cells]
    if broken := [cell for cell in spelling if required and _SPREADSHEET_ERROR.fullmatch(cell)]:
        row = min(map(cells.index, broken))
        raise InputError(f"{table.place(row)}: {column!r} is {cells[row]}, which is a spreadsheet's error")
    if required and None in spelling.values():
        _refuse_missing(table, column, np.array([name is None for name in found]))
    return found


def texts(table: Table, column: str) -> list[str]:
    """The column's texts as they are written. "NA" is a text like any other."""
    if (empty := pc.equal(_trimmed(table, column), "").to_numpy()).any():
        _refuse_missing(table, column, empty)
    return table.cells[column].cast(pa.large_string()).to_pylist()


def _spelled(cell: str) -> str | None:
    """Programs write one value as 1 or 1.0, and as true, True or TRUE."""
    if cell in _MISSING:
        return None
    if _WHOLE_WITH_POINT.fullmatch(cell) and (value := Decimal(cell.replace(",", "."))) == int(value):
        return str(int(value))
    return cell.lower() if cell.lower() in ("true", "false") else unicodedata.normalize("NFC", cell)


def _parsed(table: Table, column: str, written: Any, decimal: str) -> Any:
    """The numbers in the texts `written`, of which each row has equally many."""
    # With a decimal comma, a point separates thousands or is a mistake. Either way the cell is refused.
    plain = written if decimal == "." else pc.replace_substring(pc.replace_substring(written, ".", "?"), ",", ".")
    try:
        return plain.cast(pa.float64())
    except pa.ArrowInvalid:
        at = pc.index(pc.match_substring_regex(plain, _NUMBER), False).as_py()
    row, cell = at * len(table) // len(written), written[at].as_py()
    if cell in _MISSING:
        missing = pc.is_in(written, pa.array(_MISSING)).to_numpy()
        _refuse_missing(table, column, missing.reshape(len(table), -1).any(axis=1))
    other = "," if decimal == "." else "."
    hint = f'If "{other}" is the decimal mark, set data.decimal = "{other}". ' * (other in cell and decimal not in cell)
    raise InputError(
        f"{table.place(row)}: {column!r} should be a plain number, not {cell[:40]!r}. {hint}"
        "Write numbers without units or thousands separators, or name the column in data.ignore_columns"
    )


def _refuse_missing(table: Table, column: str, missing: NDArray[np.bool_]) -> NoReturn:
    count, hint = int(missing.sum()), "Fill or remove such rows, or name a feature in data.ignore_columns"
    if len(table) > count > len(table) / 2:
        place = table.place(int(missing.argmin()))
        raise InputError(f"{place}: there is a value for {column!r}, which {count:,} other rows lack. {hint}")
    others = f", here and in {count - 1:,} more row(s)" * (count > 1)
    raise InputError(f"{table.place(int(missing.argmax()))}: {column!r} is missing{others}. {hint}")


def _trimmed(table: Table, column: str, rows: int | None = None) -> Any:
    cells = table.cells[column][:rows]
    try:
        return pc.utf8_trim_whitespace(cells.cast(pa.large_string()).fill_null(""))
    except pa.ArrowException:
        raise InputError(
            f"{table.name}: {column!r} should hold one text or number a row, not {cells.type}; "
            "name a column that is not needed in data.ignore_columns"
        ) from None


def _is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def _is_list(cells: Any) -> bool:
    return isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
