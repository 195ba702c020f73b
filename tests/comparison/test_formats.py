import csv
import io
import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedalign.report.formats import comma_separated, latex, markdown
from fedalign.report.text import TextTable

LABELS = st.text("=+-@ \t\r\n,\"'\\{}$&%#_^~<>|[]()*`a1", max_size=12)


def table(label, figure="1"):
    return [TextTable("Title", ["Arm", "Figure"], [[label, figure]], "Caption.", 1)]


@given(LABELS)
def test_csv_text_is_never_a_formula_and_numbers_stay_numbers(label):
    _, (text, number, missing) = csv.reader(io.StringIO(comma_separated([{"a": label, "b": -0.5, "c": None}])))
    assert not text.lstrip().startswith(tuple("=+-@"))
    assert text.endswith(re.sub(r"\s", " ", label))
    assert (number, missing) == ("-0.5", "")


@given(LABELS)
def test_latex_labels_hold_only_commands_that_print_a_character(label):
    row = latex(table(label)).split("\\midrule\n")[1].split(" & 1 \\\\\n")[0]
    rest = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[][*]?\}|\$-\$", "", row)
    assert not set(rest) & set("\\{}$&%#_^~<>|[]*\n")


def test_latex_sets_signs_as_mathematics():
    text = latex(table("0.6× ρ \\input{x}", "-1.5 ± 0.2†"))
    assert r"0.6$\times$ $\rho$ \textbackslash{}input\{x\} & $-$1.5 $\pm$ 0.2$^\dagger$ \\" in text


def test_latex_keeps_a_range_an_option_and_a_comparison_apart_from_a_minus():
    text = latex(table("0.1–0.5 --seeds Δ ≥ λ", "1‡"))
    assert r"0.1\textendash{}0.5 -{}-seeds $\Delta$ $\geq$ $\lambda$ & 1$^\ddagger$ \\" in text


def test_markdown_labels_make_no_column_link_or_tag():
    assert r"| a\|b \<i\> [x]\(y) \*z | 1 |" in markdown(table("a|b <i>\n[x](y) *z"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_a_wide_table_fits_the_page(tmp_path):
    label = "αβγδεζηθικλμνξπρστυφχψω ΓΔΘΛΞΠΣΦΨΩ ≤≥≈±×†‡§ &%$#_{}~^<>|[]*\\" * 3
    tables = latex(table(label), [f"{label}\n\\undefined"])
    preamble = "\\documentclass{article}\\usepackage{booktabs,graphicx}\\begin{document}\n"
    (tmp_path / "paper.tex").write_text(preamble + tables + "\\end{document}\n", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0, result.stdout
    assert b"Overfull" not in result.stdout
