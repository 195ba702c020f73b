"""Tables as Markdown, LaTeX and CSV. In each, a user's label stays plain text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from fedalign.report.text import TextTable, printable

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδεζηθικμνξπρστυφχψω"}
    | {letter: f"$\\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as arguments of the command before it.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "λ": r"$\lambda$",
        "Λ": r"$\Lambda$",
        "±": r"$\pm$",
        "×": r"$\times$",
        "†": r"$^\dagger$",
        "‡": r"$^\ddagger$",
        "§": r"\S{}",
        "¶": r"\P{}",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "∞": r"$\infty$",
        "≈": r"$\approx$",
        "−": "$-$",
        "–": r"\textendash{}",
    }
)
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def markdown(tables: Sequence[TextTable], warnings: Sequence[str] = ()) -> str:
    def escape(text: str) -> str:
        # Brackets are harmless unless a link's address follows them.
        return re.sub(r"[\\`*_|<>&~$]|(?<=\])[(\[]", r"\\\g<0>", printable(text))

    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = [f"**Warning.** {escape(warning)}" for warning in warnings]
    for table in tables:
        rule = "|" + "---|" * table.text_columns + "---:|" * (len(table.header) - table.text_columns)
        header, *body = map(row, _marked_up(table, escape, "**{}**"))
        lines = [header, rule, *body]
        blocks += [f"### {escape(table.title)}", "\n".join(lines), escape(table.caption)]
    return "\n\n".join(blocks) + "\n"


def latex(tables: Sequence[TextTable], warnings: Sequence[str] = ()) -> str:
    def escape(text: str) -> str:
        escaped = re.sub(r"(?<![\w-])-(?=\d)", "−", printable(text)).translate(_LATEX)
        # TeX would join the hyphens of an option's name into a dash.
        return re.sub(r"-(?=-)", "-{}", escaped)

    def row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% Warning. {escape(warning)}" for warning in warnings)]
    for table in tables:
        alignment = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
        caption = escape(f"{table.title}. {table.caption}")
        lines += ["", r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
        lines += [rf"\label{{{table.label}}}"] if table.label else []
        header, *body = map(row, _marked_up(table, escape, r"\textbf{{{}}}"))
        lines += [_SHRINK_TO_FIT, rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
        lines += [*body, r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _marked_up(table: TextTable, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header and the rows, escaped, with each stressed cell put into the template `bold`."""
    return [
        [
            bold.format(escape(text)) if (row, column) in table.bold else escape(text)
            for column, text in enumerate(cells)
        ]
        for row, cells in enumerate([table.header, *table.rows], start=-1)
    ]


def comma_separated(records: Sequence[Mapping[str, object]]) -> str:
    """Numbers are unrounded, and a missing one is an empty field."""
    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, list(dict.fromkeys(key for record in records for key in record)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: _not_a_formula(value) for key, value in record.items()} for record in records)
    return buffer.getvalue()


def _not_a_formula(value: object) -> object:
    """A spreadsheet runs text that starts with one of these signs, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
