"""One HTML page that opens offline: no script, no link out, and figures inside the file."""

import base64
import html
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from fedalign.report.chart import Chart
from fedalign.report.template import PAGE, STYLE
from fedalign.report.text import TextTable
from fedalign.util.files import write_text
from fedalign.util.version import VERSION


@dataclass
class _Section:
    title: str
    blocks: list[dict[str, Any]] = field(default_factory=list)


class Page:
    """Add blocks from top to bottom, then `write`. Every string is escaped."""

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.title, self.subtitle = title, subtitle
        self.charts: list[Chart] = []
        self._sections = [_Section("")]

    def section(self, title: str, text: str = "") -> None:
        self._sections.append(_Section(title))
        if text:
            self.text(text)

    def text(self, text: str) -> None:
        self._add("text", text=text)

    def warning(self, text: str) -> None:
        self._add("warning", text=text)

    def facts(self, facts: Mapping[str, str]) -> None:
        """A row of headline figures, each under its name."""
        self._add("facts", facts=facts)

    def table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[object]],
        caption: str = "",
        *,
        title: str = "",
        text_columns: int = 1,
        folded: bool = False,
        bold: Container[tuple[int, int]] = (),
    ) -> None:
        """Columns after the first `text_columns` are aligned as numbers. A `folded` table opens on a click.

        `bold` holds the (row, column) of cells to stress.
        """
        cells = [["–" if cell is None else str(cell) for cell in row] for row in rows]
        look = {"text_columns": text_columns, "folded": folded, "bold": bold}
        self._add("table", header=header, rows=cells, caption=caption, title=title, **look)

    def text_table(self, table: TextTable) -> None:
        columns = table.text_columns
        self.table(table.header, table.rows, table.caption, title=table.title, text_columns=columns, bold=table.bold)

    def chart(self, chart: Chart) -> None:
        """Charts that follow one another stand two abreast."""
        blocks = self._sections[-1].blocks
        if not blocks or blocks[-1]["kind"] != "charts":
            self._add("charts", charts=[])
        blocks[-1]["charts"].append(chart)
        self.charts.append(chart)

    def html(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.DictLoader({"page": PAGE, "style": STYLE}),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
        sections = [section for section in self._sections if section.blocks]
        return environment.get_template("page").render(page=self, sections=sections, version=VERSION)

    def embedded(self) -> str:
        """The page in a frame, which keeps its style apart from a notebook's."""
        style = "width: 100%; height: 44rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A file name that is not UTF-8 reaches Python as lone surrogates.
        write_text(path, self.html().encode(errors="replace").decode())

    def write_figures(self, folder: Path) -> None:
        """Write each chart as a PDF in `folder`, named after its title."""
        folder.mkdir(parents=True, exist_ok=True)
        stems = ["-".join(re.findall(r"[a-z0-9]+", chart.title.lower().replace("'", ""))) for chart in self.charts]
        for index, (chart, stem) in enumerate(zip(self.charts, stems, strict=True)):
            before = stems[:index].count(stem)
            chart.write_pdf(folder / (f"{stem}-{before + 1}.pdf" if before else f"{stem}.pdf"))

    def _add(self, kind: str, **content: Any) -> None:
        self._sections[-1].blocks.append({"kind": kind, **content})
