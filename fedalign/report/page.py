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

    def text(self, text: str, *, stressed: bool = False) -> None:
        self._add("answer" if stressed else "text", text=text)

    def warning(self, text: str) -> None:
        self._add("warning", text=text)

    def command(self, text: str) -> None:
        self._add("command", text=text)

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

    def text_table(self, table: TextTable, *, folded: bool = False) -> None:
        look: dict[str, Any] = {"text_columns": table.text_columns, "bold": table.bold, "folded": folded}
        self.table(table.header, table.rows, table.caption, title=table.title, **look)

    def chart(self, chart: Chart) -> None:
        """Charts that follow one another stand two abreast."""
        blocks = self._sections[-1].blocks
        if not blocks or blocks[-1]["kind"] != "charts":
            self._add("charts", charts=[])
        blocks[-1]["charts"].append(chart)
        self.charts.append(chart)

    def html(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.DictLoader({"page": _PAGE, "style": _STYLE}),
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


# The style and the template are Python strings, because a Flower app bundle drops HTML and CSS files.
_STYLE = """\
* { box-sizing: border-box; }
html { scroll-padding-top: 3rem; }
body {
  max-width: 74rem; margin: 0 auto; padding: 0 1.25rem; background: #f6f7f9; color: #1f2937;
  font: 15px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif; overflow-wrap: break-word;
}
h1 { margin: 2rem 0 .25rem; font-size: 1.7rem; line-height: 1.2; }
h2 { margin: 2.2rem 0 .6rem; font-size: 1.25rem; }
h3, summary { margin: 0 0 .4rem; font-size: .97rem; font-weight: 600; }
summary { margin: 0; cursor: pointer; }
header p, footer { margin: 0; color: #5b6472; }
footer { padding: 2rem 0; font-size: .85rem; }
nav {
  position: sticky; top: 0; z-index: 1; display: flex; flex-wrap: wrap; gap: .2rem 1.4rem; margin: .6rem 0 1.2rem;
  padding: .6rem 0; border-bottom: 1px solid #dfe3e8; background: #f6f7f9;
}
nav a { color: #0072b2; text-decoration: none; }
nav a:hover { text-decoration: underline; }
.text, .answer { max-width: 56rem; }
.answer { font-size: 1.15rem; font-weight: 600; }
.warning { padding: .7rem 1rem; border-left: 4px solid #d55e00; border-radius: 4px;
  background: #fdf1e7; white-space: pre-line; }
.command { padding: .6rem 1rem; border-radius: 6px; background: #e9ecf0; font: .9rem ui-monospace, monospace;
  user-select: all; }
.card, dl div { min-width: 0; padding: .9rem 1.1rem; border: 1px solid #e3e6ea; border-radius: 8px; background: #fff; }
.card { margin: 1rem 0; break-inside: avoid; }
dl { display: flex; flex-wrap: wrap; gap: .8rem; margin: 1rem 0; }
dl div { flex: 1 1 auto; max-width: 22rem; }
dt { color: #5b6472; font-size: .82rem; }
dd { margin: 0; white-space: nowrap; font-size: 1.4rem; font-weight: 600; }
.charts { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 1rem; margin: 1rem 0; }
.charts .card { margin: 0; }
.wide { grid-column: 1 / -1; }
img { display: block; width: 100%; }
.legend { display: flex; flex-wrap: wrap; gap: .1rem 1.1rem; margin: .3rem 0 0; padding: 0;
  list-style: none; font-size: .85rem; }
.legend li { min-width: 0; }
.legend svg { width: 2rem; vertical-align: middle; }
.legend b { margin: 0 .35rem 0 .1rem; font-size: .75rem; font-weight: 400; }
.caption { margin: .5rem 0 0; color: #5b6472; font-size: .85rem; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: .88rem; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #edeff2; text-align: left; vertical-align: top; }
th { border-bottom: 1px solid #9ca3af; font-weight: 600; vertical-align: bottom; }
tbody tr:hover { background: #f6f9fc; }
.number { text-align: right; }
td.number { white-space: nowrap; }
@media (max-width: 46rem) { .charts { grid-template-columns: minmax(0, 1fr); } }
@media print { body { background: #fff; } nav { display: none; } }
"""

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="fedalign {{ version }}">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ page.title }}</title>
<style>
{% include "style" %}
</style>
</head>
<body>
<header>
  <h1>{{ page.title }}</h1>
  {% if page.subtitle %}<p>{{ page.subtitle }}</p>{% endif %}
</header>
<nav>
  {% for section in sections %}{% if section.title %}
  <a href="#section-{{ loop.index }}">{{ section.title }}</a>
  {% endif %}{% endfor %}
</nav>
<main>
{% for section in sections %}
<section id="section-{{ loop.index }}">
  {% if section.title %}<h2>{{ section.title }}</h2>{% endif %}
  {% for block in section.blocks %}
  {% if block.kind in ("answer", "text", "warning", "command") %}
  <p class="{{ block.kind }}">{{ block.text }}</p>
  {% elif block.kind == "facts" %}
  <dl>
    {% for name, value in block.facts.items() %}
    <div><dt>{{ name }}</dt><dd>{{ value }}</dd></div>
    {% endfor %}
  </dl>
  {% elif block.kind == "table" %}
  {% if block.folded %}
  <details class="card"><summary>{{ block.title or "Table" }}</summary>
  {% else %}
  <div class="card">{% if block.title %}<h3>{{ block.title }}</h3>{% endif %}
  {% endif %}
    <div class="scroll"><table>
      <thead><tr>{% for name in block.header %}
        <th{% if loop.index > block.text_columns %} class="number"{% endif %}>{{ name }}</th>{% endfor %}</tr></thead>
      <tbody>
      {% for row in block.rows %}
      {% set number = loop.index0 %}
      <tr>{% for cell in row %}
        <td{% if loop.index > block.text_columns %} class="number"{% endif %}>
          {%- if (number, loop.index0) in block.bold %}<b>{{ cell }}</b>{% else %}{{ cell }}{% endif -%}
        </td>{% endfor %}</tr>
      {% endfor %}
      </tbody>
    </table></div>
    {% if block.caption %}<p class="caption">{{ block.caption }}</p>{% endif %}
  {% if block.folded %}</details>{% else %}</div>{% endif %}
  {% elif block.kind == "charts" %}
  <div class="charts">
    {% for chart in block.charts %}
    <figure class="card{% if chart.wide %} wide{% endif %}">
      <h3>{{ chart.title }}</h3>
      <img alt="{{ chart.title }}" src="data:image/svg+xml;base64,{{ chart.svg() | base64 }}">
      {% if chart.keys %}
      <ul class="legend">
        {% for key in chart.keys %}
        <li><svg viewBox="0 0 24 4" aria-hidden="true"><path d="M0 2H24" stroke="{{ key.colour }}" stroke-width="1.6"
          stroke-dasharray="{{ key.dash_array }}"/></svg><b
          style="color: {{ key.colour }}">{{ key.glyph }}</b>{{ key.label }}</li>
        {% endfor %}
      </ul>
      {% endif %}
      <figcaption class="caption">{{ chart.caption }}</figcaption>
    </figure>
    {% endfor %}
  </div>
  {% endif %}
  {% endfor %}
</section>
{% endfor %}
</main>
<footer>Written by fedalign {{ version }}.</footer>
</body>
</html>
"""
