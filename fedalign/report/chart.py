"""One plot with its title, legend and a sentence on how to read it. Nothing here touches pyplot's global state."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from fedalign.util.files import replacing

# Okabe and Ito's palette, which colour-blind readers can tell apart, then some of Paul Tol's.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#999933", "#333333")
GREY = "#6b7280"
DASHES = ("solid", "dashed", "dotted", "dashdot")
# Each colour has its own shape, so that series stay apart in greyscale: Matplotlib's name for it, and a glyph.
_SHAPES = dict(zip(COLOURS, zip("os^DvPX*<>", "●■▲◆▼✚✖★◀▶", strict=True), strict=True))
_LINE_WIDTH = 1.4
_MARKED_POINTS = 12
_MOST_BANDS = 4
_SHORT_TICK = 5

_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#9ca3af",
    "axes.formatter.useoffset": False,
    "axes.labelcolor": "#374151",
    "axes.spines.right": False,
    "axes.spines.top": False,
    # Matplotlib otherwise measures every tick label just to place an empty title.
    "axes.titley": 1.0,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "grid.color": "#e8eaed",
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedalign",
    "text.parse_math": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "ytick.left": False,
}

Values = Sequence[float | None] | np.ndarray


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def marker(colour: str) -> str:
    """Matplotlib's name for the shape that goes with `colour`."""
    return _SHAPES[colour][0]


def dash(index: int) -> str:
    """The line style of series `index`, which tells series apart in greyscale and once the colours run out."""
    return DASHES[(index + index // (2 * len(COLOURS))) % len(DASHES)]


@dataclass(frozen=True)
class Key:
    label: str
    colour: str
    dash: str

    @property
    def glyph(self) -> str:
        return _SHAPES.get(self.colour, ("", ""))[1]

    @property
    def dash_array(self) -> str:
        """The lengths of the line's dashes and gaps, as SVG writes them."""
        pattern = cast(Any, matplotlib.rcParamsDefault).get(f"lines.{self.dash}_pattern", ())
        return ",".join(f"{length * _LINE_WIDTH:g}" for length in pattern) or "none"


class Chart:
    """Draw with `line`, or with anything of Matplotlib's on `axes` and `figure`. All text is shown as typed.

    `percent` shows shares on the y axis as percentages, and `whole_x` keeps the x ticks on whole numbers.
    """

    def __init__(
        self,
        title: str,
        caption: str,
        xlabel: str = "",
        ylabel: str = "",
        *,
        percent: bool = False,
        whole_x: bool = False,
        wide: bool = False,
        height: float = 3.1,
        grid: bool = True,
    ) -> None:
        self.title, self.caption, self.wide = title, caption, wide
        self.keys: list[Key] = []
        self._bands: list[tuple[Any, Any]] = []
        width = 11.0 if wide else 5.3
        with _styled():
            self.figure = Figure((width, height))
            # Fixed margins: automatic layout would triple the time to draw.
            self.figure.subplots_adjust(0.75 / width, 0.5 / height, 1 - 0.2 / width, 1 - 0.2 / height)
            self.axes = self.figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
            self.axes.xaxis.set_label_coords(0.5, -0.3 / (height - 0.7))
            self.axes.yaxis.set_label_coords(-0.57 / (width - 0.95), 0.5)
            self.axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole_x, min_n_ticks=1))
            self.axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            self.axes.yaxis.set_major_formatter(FuncFormatter(_percentage if percent else _number))
            if grid:
                self.axes.grid(axis="y")

    def line(
        self,
        x: Values,
        y: Values,
        label: str | None = None,
        *,
        colour: str = COLOURS[0],
        dash: str = "solid",
        band: tuple[Values, Values] | None = None,
        **options: Any,
    ) -> None:
        """Points that are None or not finite are left out. `options` go to Matplotlib's `plot`."""
        xs, ys = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
        known = np.isfinite(xs) & np.isfinite(ys)
        if not known.any():
            return
        xs, ys = xs[known], ys[known]
        # Staggered, so that the marks of lines that run together do not hide one another.
        every = -(-len(xs) // _MARKED_POINTS)
        marked = slice(len(self.axes.lines) % every, None, every)
        shape = marker(colour) if colour in _SHAPES else "o" if every == 1 else ""
        style: dict[str, Any] = {"marker": shape, "markersize": 4, "linewidth": _LINE_WIDTH, "linestyle": dash}
        self.axes.plot(xs, ys, color=colour, markevery=marked, **style | options)
        if band is not None:
            low, high = (np.asarray(edge, dtype=float)[known] for edge in band)
            if len(xs) == 1:
                self.axes.vlines(xs, low, high, color=colour, alpha=0.3, linewidth=5)
            else:
                area = self.axes.fill_between(xs, low, high, color=colour, alpha=0.15, linewidth=0)
                bars = self.axes.vlines(xs[marked], low[marked], high[marked], color=colour, alpha=0.35, linewidth=0.8)
                self._bands.append((area, bars))
                # Many bands would run into one another, so thin bars then take their place.
                for area, bars in self._bands:
                    area.set_visible(len(self._bands) <= _MOST_BANDS)
                    bars.set_visible(len(self._bands) > _MOST_BANDS)
        if label is not None:
            self.key(label, colour, dash)

    def key(self, label: str, colour: str, dash: str = "solid") -> None:
        """Add an entry to the legend."""
        if Key(label, colour, dash) not in self.keys:
            self.keys.append(Key(label, colour, dash))

    def log_x(self) -> None:
        self.axes.set_xscale("log")
        self.axes.minorticks_off()
        low, high = self.axes.get_xlim()
        self.axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        self.axes.xaxis.set_major_formatter(FuncFormatter(_number))

    def zero_line(self) -> None:
        """Draw a line at zero. Call this after drawing the data."""
        self.axes.axhline(0, color=GREY, linewidth=0.8, zorder=1)
        # Around nothing but zeros, Matplotlib would show values below zero that cannot occur.
        if abs(self.axes.dataLim.intervaly).max() < 1e-9:
            self.axes.set_ylim(-0.002, 0.05)

    def svg(self) -> bytes:
        """The plot without its legend, which the page sets as text so that long labels wrap."""
        buffer = io.BytesIO()
        self._save(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return buffer.getvalue()

    def write_pdf(self, path: Path) -> None:
        """The plot and its legend, for a paper."""
        self._write(path, format="pdf", metadata={"CreationDate": None})

    def write_png(self, path: Path) -> None:
        """The plot and its legend, as a picture."""
        self._write(path, format="png", dpi=150, metadata={"Software": None})

    def _write(self, path: Path, **options: Any) -> None:
        with _styled():
            handles = [
                Line2D([], [], color=key.colour, linestyle=cast(Any, key.dash), marker=shape, markersize=4)
                for key in self.keys
                for shape in _SHAPES.get(key.colour, ("",))[:1]
            ]
            longest = max((len(key.label) for key in self.keys), default=0)
            # Labels are set afterwards, because Matplotlib drops those that start with an underscore.
            legend = self.figure.legend(
                handles,
                ["label"] * len(handles),
                loc="lower center",
                bbox_to_anchor=(0.55, 0.95),
                frameon=False,
                handlelength=3,
                ncols=3 if longest <= 14 else 2 if longest <= 32 else 1,
            )
            for text, key in zip(legend.get_texts(), self.keys, strict=True):
                text.set_text(key.label)
        with replacing(path) as scratch:
            self._save(scratch, bbox_inches="tight", **options)
        legend.remove()

    def _save(self, target: Path | io.BytesIO, **options: Any) -> None:
        with _styled():
            self._make_room()
            for text in self.figure.findobj(Text):
                text.set(parse_math=False, usetex=False)
            self.figure.savefig(target, **options)

    def _make_room(self) -> None:
        """Move the y axis's label clear of long ticks, such as −0.0003."""
        axis, width = self.axes.yaxis, self.figure.get_figwidth()
        longest = max(map(len, axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))), default=0)
        if self.axes.get_ylabel() and longest > _SHORT_TICK:
            left = 0.75 + 0.08 * (longest - _SHORT_TICK)
            self.figure.subplots_adjust(left=left / width)
            axis.set_label_coords((0.18 - left) / (width - 0.2 - left), 0.5)


@contextmanager
def _styled() -> Iterator[None]:
    """The same look whatever the user's matplotlibrc says."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


def _percentage(value: float, position: int | None) -> str:
    return f"{round(100 * value, 8) + 0:.4g}%".replace("-", "−")


def _number(value: float, position: int | None) -> str:
    return f"{round(value, 14) + 0:.5g}".replace("-", "−")
