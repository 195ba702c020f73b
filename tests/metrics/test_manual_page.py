"""The commands and the code of docs/metrics.md run, on a small table like the example's."""

import re
import runpy
import shlex
import sys

import numpy as np
import pytest

from fedalign.cli import main
from tests.toys import ROOT

PAGE = (ROOT / "docs/metrics.md").read_text(encoding="utf-8")
EXAMPLE = ROOT / "examples/medical"


@pytest.fixture(autouse=True)
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, positive = np.random.default_rng(0), np.arange(400) % 8 == 0
    rows = [[*rng.normal(one, 1, 6).round(4), "'1'" if one else "'-1'"] for one in positive]
    (tmp_path / "mammography.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    config = (EXAMPLE / "mammography.toml").read_text().replace("rounds = 30", "rounds = 2")
    config = config.replace("clients = 10", "clients = 3")
    small = "[barrier]\npoints = 3\npairs = 1\nto_global = 0\n[engine]\nworkers = 0\n"
    (tmp_path / "mammography.toml").write_text(config + small)


def test_the_commands(tmp_path, monkeypatch, capsys, undrawn):
    run, check, compare = (shlex.split(line)[1:] for line in re.findall(r"^(?:fedalign|python) .*", PAGE, re.MULTILINE))
    with pytest.raises(SystemExit, match="0"):
        main(run)
    assert "AUROC" in (tmp_path / "runs/mammography/report.html").read_text(encoding="utf-8")
    monkeypatch.setattr(sys, "argv", check)
    runpy.run_path(str(EXAMPLE / check[0]))
    assert "auroc: logged 0." in capsys.readouterr().out
    fewer = {compare[compare.index("--tune") + 1]: "client.lr=0.03", "5": "2"}
    with pytest.raises(SystemExit, match="0"):
        main([*(fewer.get(word, word) for word in compare), "--set", "barrier.every=0"])
    assert "AUROC" in capsys.readouterr().out


def test_the_code(capsys, undrawn):
    own_metric, pruning = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(own_metric, names := {"__name__": "__main__"})
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 0.5
    pytest.importorskip("optuna")
    exec(pruning.replace("n_trials=10", "n_trials=1"), names)
    assert 0 < names["study"].best_value <= 1
