"""Write numbers as short text. A value that was not measured is a dash."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

MISSING = "–"


def percent(share: float | None, digits: int = 1) -> str:
    return MISSING if share is None or math.isnan(share) else f"{decimal(100 * share, digits)}%"


def decimal(value: float | None, digits: int = 3, *, signed: bool = False) -> str:
    if value is None:
        return MISSING
    sign = "+" if signed else ""
    # Adding zero turns a rounded −0.0 into 0.0.
    return f"{value:{sign}.2e}" if abs(value) >= 1e6 else f"{round(value, digits) + 0:{sign}.{digits}f}"


def rounded_up(value: float, digits: int) -> float:
    """The least number of so many significant `digits` that is not under `value`."""
    return float(Context(prec=digits, rounding=ROUND_CEILING).create_decimal(repr(float(value))))


def bound(value: float | None) -> str:
    """Write an upper bound, rounded up so that it stays true.

    Examples:
        >>> bound(7.0466), bound(1.9996)
        ('7.05', '2')
    """
    return MISSING if value is None else f"{rounded_up(value, 3):g}"


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    units = ("B", "kB", "MB", "GB", "TB")
    power = sum(count >= 999.5 * 1000**step for step in range(len(units) - 1))
    return f"{count / 1000**power:.3g} {units[power]}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 1:
        return f"{seconds:.2g} s"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@dataclass(frozen=True)
class Format:
    """How a metric's values are written.

    Attributes:
        digits: Decimal places. None gives four significant digits, for a value whose magnitude depends on the data.
        is_share: Whether a value is from 0 to 1, and is shown as a percentage.
        with_unit: Writes a value that chooses its own unit, such as a size.

    Examples:
        >>> Format(1, is_share=True).text(0.5), Format(None).text(0.0123456), Format(None).number(1.234, like=250.0)
        ('50.0%', '0.01235', '1.2')
    """

    digits: int | None = 3
    is_share: bool = False
    with_unit: Callable[[float | None], str] | None = None

    @property
    def scale(self) -> int:
        return 100 if self.is_share else 1

    @property
    def unit(self) -> str:
        """What a main score's values are in, for a caption. Empty for a pure number."""
        return "%" if self.is_share else "the label's units" if self.digits is None else ""

    @property
    def difference_unit(self) -> str:
        return "points" if self.is_share else self.unit

    def number(self, value: float, *, like: float | None = None, signed: bool = False) -> str:
        """`value` with no unit. A deviation or a difference gets the precision of the mean that it is `like`."""
        digits = self._digits(value if like is None else like)
        if digits > 8:
            return f"{value:+.3e}" if signed else f"{value:.3e}"
        return decimal(self.scale * value, digits, signed=signed)

    def text(self, value: float | None, *, fine: bool = False) -> str:
        """`value` with its unit. With `fine`, a percentage has one more digit."""
        if self.with_unit:
            return self.with_unit(value)
        if value is None:
            return MISSING
        return percent(value, self._digits(value) + fine) if self.is_share else self.number(value)

    def _digits(self, value: float) -> int:
        if self.digits is not None:
            return self.digits
        return max(0, 3 - math.floor(math.log10(abs(value)))) if value else 3
