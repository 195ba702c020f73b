import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fedalign.cli import main
from tests.report.folders import Parsed, write_run


def fedalign(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_report_draws_one_run_in_place_and_overlays_several(tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(tmp_path)
    for name in ("fedavg", "fedpnu"):
        write_run(tmp_path / name, {"strategy.name": name}, [{"accuracy": 0.5}])
    assert fedalign("report", "fedavg") == 0
    assert (tmp_path / "fedavg" / "report.html").exists()
    assert fedalign("report", "fedavg", "fedpnu") == 0
    assert {"2 runs", "FedAvg", "FedPNU"} <= set(Parsed((tmp_path / "runs" / "overlay.html").read_text("utf-8")).texts)


def test_report_refuses_other_folders_and_replaces_only_pages(tmp_path, capsys):
    run = write_run(tmp_path / "run")
    assert fedalign("report", tmp_path) == 2
    assert "is not a run folder" in capsys.readouterr().err
    assert fedalign("report", run.path, "--out", run.path / "config.toml") == 2
    assert "rounds" in (run.path / "config.toml").read_text()


def test_partition_prints_every_example_once(tmp_path, capsys):
    settings = ["--set", "data.train_size=200", "--set", "partition.clients=3"]
    assert fedalign("partition", "quickstart", *settings, "--out", tmp_path / "split.html") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    clients = [list(map(int, row)) for row in rows if len(row) == 12 and row[0].isdigit()]
    assert [row[0] for row in clients] == [0, 1, 2]
    assert [row[1] for row in clients] == [sum(row[2:]) for row in clients]
    assert sum(row[1] for row in clients) == 200
    assert "img" in Parsed((tmp_path / "split.html").read_text("utf-8")).tags


def test_commands_import_nothing_heavy():
    modules = ", ".join(f"fedalign.cli.{name}" for name in ("compare", "demo", "partition", "report"))
    code = f"import sys, {modules}; print(*{{'torch', 'matplotlib', 'numpy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_commands_of_the_manuals_page_run(tmp_path, monkeypatch, undrawn):
    page = (Path(__file__).parents[2] / "docs" / "reports.md").read_text(encoding="utf-8")
    run, report = (shlex.split(line)[1:] for line in page.splitlines() if line.startswith("fedalign "))
    monkeypatch.chdir(tmp_path)
    short = ["rounds=2", "data.train_size=200", "data.test_size=50", "barrier.every=0", "engine.workers=0"]
    assert fedalign(*run, *(f"--set={setting}" for setting in short)) == 0
    Path("runs/first/report.html").unlink()
    assert fedalign(*report) == 0
    assert "Result: the test accuracy is" in Path("runs/first/report.html").read_text(encoding="utf-8")
