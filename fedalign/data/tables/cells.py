"""Read a table's column as numbers, names or texts. A cell that cannot be read is refused, with its row."""

import re
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fedalign.data.readers.classes import clean_name
from fedalign.data.tables.delimited import NUMBER
from fedalign.data.tables.sheets import Sheet
from fedalign.errors import InputError

_MISSING = ("?", *pyarrow.csv.ConvertOptions().null_values)
# What is meant as a number, even with separators, a bound, a currency or a unit.
_LIKE_NUMBER = (
    r"^([-+−('<>~≤≥\p{Sc}\s]|USD|EUR|GBP|CHF)*[.,]?\d[\d.,'’\s\x{a0}\x{202f}]*"
    r"([eE][+-]?\d+|[^\d\s]{1,10}|\s[^\d\s]{1,10}[23]?)?$"
)
# These are names where there are few of them: 1st, 2nd and 3rd, or 3G and 4G.
_LIKE_NAME = r"\d(st|nd|rd|th|[A-Z+])$"
_FEW_NAMES, _FEWEST_NUMBERS = 20, 3
_WHOLE_WITH_POINT = re.compile(r"[+-]?\d{1,30}(\.\d+|,00?|(\.\d+)?[eE]\+\d\d?)|\+[1-9]", re.ASCII)
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)")
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|sum:?", re.IGNORECASE)
_LARGEST = float(np.finfo(np.float32).max)


def is_nested(sheet: Sheet, column: str) -> bool:
    """Whether the column's cells are lists, records or bytes."""
    kind = sheet.cells[column].type
    return pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def holds_numbers(sheet: Sheet, column: str) -> bool | None:
    """Whether half of the column's cells, or of its distinct values, are meant as numbers. None if all are missing."""
    cells = sheet.cells[column]
    if is_list(cells):
        return True
    if _is_numeric(cells):
        return None if pc.all(pc.is_null(cells, nan_is_null=True)).as_py() else True
    if (plain := _plain_numbers(sheet, cells)) is not None:
        return None if np.isnan(plain.to_numpy()).all() else True
    counted = pc.value_counts(_without_missing(sheet, _trimmed(sheet, column)).drop_null())
    if not len(counted):
        return None
    values, counts = counted.field("values"), counted.field("counts").to_numpy()
    is_number = _matches(values, _LIKE_NUMBER)
    if is_number.sum() <= _FEW_NAMES:
        is_number &= ~_matches(values, _LIKE_NAME)
    are_most_values = is_number.sum() >= max(_FEWEST_NUMBERS, len(values) / 2)
    return bool(are_most_values or 2 * counts[is_number].sum() >= counts.sum())


def numbers(sheet: Sheet, column: str) -> NDArray[np.float64]:
    """The column as (rows, 1), or as (rows, length) if its cells are lists. A missing number is NaN."""
    cells, width = sheet.cells[column], 1
    if is_list(cells):
        cells, width = _flattened(sheet, column)
    elif not _is_numeric(cells):
        cells = cells if pa.types.is_string(cells.type) else _trimmed(sheet, column)
        # The numbers take the place of their text, which is then parsed only once.
        cells = sheet.cells[column] = _parsed(sheet, column, cells)
    values = cells.cast(pa.float64(), safe=False).to_numpy().reshape(len(sheet), width)
    if (huge := (np.abs(values) > _LARGEST).any(axis=1)).any():
        raise InputError(f"{sheet.place(int(huge.argmax()))}: {column!r} is infinite, or too large for float32")
    return values


def distinct(sheet: Sheet, column: str) -> tuple[list[str], NDArray[np.int32]]:
    """The column's distinct cells as trimmed text, and the place of each row's cell among them."""
    encoded = _trimmed(sheet, column).combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def spelled(sheet: Sheet, cell: str) -> str | None:
    """One spelling for what programs write as 1 or 1.0, or as true, True or TRUE. None if `cell` is missing."""
    if cell in _MISSING or cell in sheet.settings.missing:
        return None
    if _WHOLE_WITH_POINT.fullmatch(cell) and (value := Decimal(cell.replace(",", "."))) == int(value):
        return str(int(value))
    return cell.lower() if cell.lower() in ("true", "false") else clean_name(cell)


def names(sheet: Sheet, column: str, *, required: bool = True) -> list[Any]:
    """Each row's cell, `spelled`. Unless they are `required`, a missing cell is None."""
    cells, places = distinct(sheet, column)
    spellings = [spelled(sheet, cell) for cell in cells]
    if required:
        refuse_spreadsheet_errors(sheet, column, cells, places)
    if required and None in spellings:
        refuse_missing(sheet, column, np.array([name is None for name in spellings])[places])
    return np.array(spellings, object)[places].tolist()


def texts(sheet: Sheet, column: str, *, required: bool = True) -> list[str]:
    """The column's texts as they are written, and empty only if not `required`. "NA" is a text like any other."""
    if (empty := pc.equal(_trimmed(sheet, column), "").to_numpy()).any() and required:
        refuse_missing(sheet, column, empty)
    return sheet.cells[column].cast(pa.large_string()).fill_null("").to_pylist()


def refuse_spreadsheet_errors(sheet: Sheet, column: str, cells: list[str], places: NDArray[np.int32]) -> None:
    """Refuse a cell such as #REF! among the column's `distinct` cells."""
    for place, cell in enumerate(cells):
        if _SPREADSHEET_ERROR.fullmatch(cell) and cell not in sheet.settings.missing:
            row = int((places == place).argmax())
            raise InputError(f"{sheet.place(row)}: {column!r} is {cell}, which is a spreadsheet's error")


def refuse_row_of_totals(sheet: Sheet) -> None:
    """Refuse a last row that begins with a word such as "Total", unless the rows above use that word too."""
    for column, cells in sheet.cells.items():
        if last := str(cells[-1].as_py() or "").strip():
            if _TOTAL.fullmatch(last) and pc.sum(pc.equal(_trimmed(sheet, column), last)).as_py() == 1:
                raise InputError(
                    f"{sheet.place(-1)}: {column!r} is {last!r}, so the row seems to add up the others. Remove it, or "
                    "if it is an example, move it up"
                )
            return


def refuse_missing(sheet: Sheet, column: str, missing: Any, reason: str = "") -> NoReturn:
    """Name the first of the rows that are `missing` a value."""
    others = f", here and in {missing.sum() - 1:,} more row(s)" if missing.sum() > 1 else ""
    raise InputError(
        f"{sheet.place(int(missing.argmax()))}: {column!r} is missing{others}{reason}. Fill or remove such rows"
    )


def _flattened(sheet: Sheet, column: str) -> tuple[Any, int]:
    """All the numbers in a column of lists, and how many each row has."""
    lengths = pc.list_value_length(sheet.cells[column]).fill_null(0).to_numpy()
    if not lengths.all():
        refuse_missing(sheet, column, lengths == 0)
    if (odd := lengths != (width := int(np.bincount(lengths).argmax()))).any():
        row = int(odd.argmax())
        raise InputError(f"{sheet.place(row)}: {column!r} has {lengths[row]} values, where most rows have {width}")
    cells = pc.list_flatten(sheet.cells[column])
    if pa.types.is_string(cells.type):
        cells = _parsed(sheet, column, cells)
    if not (_is_numeric(cells) or pa.types.is_boolean(cells.type) or pa.types.is_null(cells.type)):
        raise InputError(f"{sheet.name}: the lists in {column!r} should hold numbers, not {cells.type}")
    return cells, width


def _parsed(sheet: Sheet, column: str, written: Any) -> Any:
    """The numbers in the texts `written`, of which each row has equally many, with NaN where they are missing."""
    thousands = sheet.settings.thousands
    decimal = {".": ",", ",": "."}.get(thousands or "", sheet.settings.decimal)
    plain = written
    if (values := _plain_numbers(sheet, written)) is None:
        written = pc.utf8_trim_whitespace(written)
        plain = _in_plain_notation(_without_missing(sheet, written), decimal, thousands)
        try:
            values = plain.cast(pa.float64())
        except pa.ArrowInvalid:
            place = pc.index(pc.match_substring_regex(plain, NUMBER), False).as_py()
            _refuse_number(sheet, column, place * len(sheet) // len(written), written[place].as_py(), decimal)
    if thousands is None and (place := _ambiguous_mark(plain, values)) is not None:
        raise InputError(
            f"{sheet.place(place * len(sheet) // len(written))}: in {column!r}, {written[place].as_py()} could be a "
            f'fraction or a number of thousands. Set data.thousands = "{decimal}" if that mark separates thousands, '
            'and else data.thousands = ""'
        )
    return pa.chunked_array([(values.fill_null(np.nan) if values.null_count else values).combine_chunks()])


def _in_plain_notation(written: Any, decimal: str, thousands: str | None) -> Any:
    """The numbers `written` with these marks, as texts that Arrow can cast."""
    plain = pc.replace_substring(written, "−", "-")
    if thousands == " ":
        plain = pc.replace_substring_regex(plain, r"[\x{a0}\x{202f}]", " ")  # as spreadsheets write the space
    if thousands:
        is_grouped = pc.match_substring_regex(plain, rf"^[+-]?\d{{1,3}}([{thousands}]\d{{3}})+([{decimal}]\d*)?$")
        plain = pc.if_else(is_grouped, pc.replace_substring(plain, thousands, ""), plain)
    if decimal == ",":
        # A point is then a mistake, which must not pass for a decimal mark.
        plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
    return plain


def _ambiguous_mark(plain: Any, values: Any) -> int | None:
    """The place of a cell such as 1.234, if all fractions look so and stand beside whole numbers such as 987."""
    # Numbers that were grouped in thousands are all under 1,000 when they are read as fractions.
    sizes = np.abs(values.to_numpy())
    if (sizes >= 1000).any() or not ((sizes >= 10) & (sizes == np.floor(sizes))).any():
        return None
    first = pc.index(has_mark := pc.match_substring(plain, "."), True).as_py()
    grouped = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
    if first < 0 or not re.match(grouped, plain[first].as_py()) or not _matches(plain.filter(has_mark), grouped).all():
        return None
    largest_whole = pc.max(pc.abs(values.filter(pc.invert(has_mark)))).as_py() or 0
    return first if largest_whole >= 10 else None


def _refuse_number(sheet: Sheet, column: str, row: int, cell: str, decimal: str) -> NoReturn:
    other = "," if decimal == "." else "."
    if not re.search(r"\d", cell) and not sheet.settings.header and row == 0:
        hint = "If this row is a header, set data.header = true"
    elif not re.search(r"\d", cell) or _SPREADSHEET_ERROR.fullmatch(cell):
        hint = "If it marks a missing value, list it in data.missing"
    elif other in cell:
        hint = f'Set data.decimal = "{other}" if that is the decimal mark, or data.thousands = "{other}"'
    else:
        hint = "Write it as in -1234.5, with no unit, or name its separator of thousands in data.thousands"
    raise InputError(
        f"{sheet.place(row)}: {column!r} should be a plain number, not {cell[:40]!r}. {hint}. "
        "A feature may also be named in data.category_columns or data.ignore_columns"
    )


def _without_missing(sheet: Sheet, texts: Any) -> Any:
    return pc.if_else(pc.is_in(texts, pa.array([*_MISSING, *sheet.settings.missing])), None, texts)


def _plain_numbers(sheet: Sheet, cells: Any) -> Any:
    """`cells` as numbers if they need no tidying, or else None. This shortcut makes a wide table quick to read."""
    settings = sheet.settings
    if not pa.types.is_string(cells.type) or settings.missing or settings.thousands or settings.decimal != ".":
        return None
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _matches(texts: Any, pattern: str) -> NDArray[np.bool_]:
    return np.array(pc.match_substring_regex(texts, pattern))


def _trimmed(sheet: Sheet, column: str) -> Any:
    cells = sheet.cells[column]
    try:
        return pc.utf8_trim_whitespace(cells.cast(pa.large_string()).fill_null(""))
    except pa.ArrowException:
        raise InputError(
            f"{sheet.name}: {column!r} should hold one text or number a row, not {cells.type}; "
            "name a column that is not needed in data.ignore_columns"
        ) from None


def _is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def is_list(cells: Any) -> bool:
    """Whether each of the `cells` is a list."""
    return isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
