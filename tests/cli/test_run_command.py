import io
import resource
import subprocess
import sys

import pytest

from fedalign.cli import main
from tests.processes import FEDALIGN, config_file, family


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in arguments])
    return stop.value.code


def test_a_run_prints_its_accuracy_and_report(tmp_path, capsys):
    file = config_file(tmp_path, {"barrier.every": 1, "output.report": True})
    assert exit_status("run", file, "--set", "strategy=FedPNU", "--out", tmp_path / "run") == 0
    printed = capsys.readouterr()
    assert "after 3 rounds of fedpnu" in printed.out
    assert str(tmp_path / "run/report.html") in printed.out
    assert "round 3/3" in printed.err
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize(
    ("setting", "status", "message"),
    [
        ("client.epoch=1", 2, "did you mean 'client.epochs'"),
        ("rounds=0", 2, "rounds = 0"),
        ("client.lr=1e20", 1, "round 1"),
    ],
)
def test_failures_have_a_status_and_one_message(tmp_path, capsys, setting, status, message):
    assert exit_status("run", config_file(tmp_path), "--set", setting, "--out", tmp_path / "run") == status
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_list_shows_experiments_and_choices(capsys):
    assert exit_status("list") == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("quickstart", "tiny-imagenet", "fedpnu", "shrink-perturb"))


def test_output_survives_a_terminal_that_is_not_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert exit_status("run", config_file(tmp_path), "--out", tmp_path / "café") == 0
    assert sys.stdout.buffer.getvalue().endswith(b"caf?\n")


def test_help_needs_no_heavy_library():
    script = "import sys, fedalign.cli as c; c.build_app(); print({'torch', 'flwr', 'numpy'} & set(sys.modules))"
    with family() as members:
        assert members.finish([sys.executable, "-c", script]) == (0, "set()\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_does_not_fit_is_a_plain_failure(tmp_path, unbuffered):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    with family() as members, (tmp_path / "out").open("w") as file:
        members.environment |= {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
        process = members.start([*FEDALIGN, "list"], stdout=file, stderr=subprocess.PIPE, preexec_fn=limit_files)
        assert process.communicate()[1] == "error: cannot write to standard output: File too large\n"
    assert process.returncode == 1
