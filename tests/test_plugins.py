"""An edit to the user's own code is noticed and named."""

import json
import sys
from pathlib import Path

import pytest

import fedalign
from fedalign.comparison import compare
from fedalign.errors import InputError, RunError
from fedalign.runs.experiment import Experiment
from fedalign.runs.plugins import forget_edited_plugins, plugin_digests
from tests import toys
from tests.processes import family

METHOD = """
from fedalign.methods import LocalMethod


class Scaled(LocalMethod):
    def begin(self, client):
        from own_parts.factor import FAILS_AT

        assert client.round != FAILS_AT

    def loss(self, step, loss):
        from own_parts import factor

        return factor.FACTOR * loss
"""
READER = """
from pathlib import Path
from fedalign.methods import LocalMethod

SCALE, CACHE = 1, {}


class Scaled(LocalMethod):
    def loss(self, step, loss):
        if not CACHE:
            CACHE["scale"] = float(Path("scale.txt").read_text())
        return SCALE * CACHE["scale"] * loss
"""
DATA = """
from pathlib import Path
from tests import toys


def load(root):
    train, test = toys.blobs()
    return (test, train) if Path(root).name == "swapped" else (train, test)
"""
OWN = {"local.name": "own_method:Scaled", "output.checkpoint_seconds": 0}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the module that the method's own imports in turn."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("fedalign.runs.plugins._loaded", {})
    (tmp_path / "own_parts").mkdir()
    (tmp_path / "own_parts/__init__.py").touch()
    (tmp_path / "own_method.py").write_text(METHOD)

    def write(factor=1, fails_at=0):
        (tmp_path / "own_parts/factor.py").write_text(f"FACTOR, FAILS_AT = {factor}, {fails_at}\n")

    write()
    yield write
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_a_resume_names_the_edited_module_and_a_comment_is_no_edit(tmp_path, edit):
    toys.run("run", OWN, {"rounds": 1})
    (tmp_path / "own_method.py").write_bytes(f"# A note.\n{METHOD}".replace("\n", "\r\n").encode())
    assert "code_changes" not in toys.run("run", OWN, {"rounds": 2}, resume=True).summary
    edit(factor=0)
    for rounds in (2, 3):
        with pytest.raises(InputError, match=r"the code of own_parts\.factor has changed.*--allow-changed-code"):
            toys.run("run", OWN, {"rounds": rounds}, resume=True)
    result = fedalign.run(toys.config(OWN), out="run", resume=True, allow_changed_code=True)
    assert result.summary["code_changes"] == [{"after_round": 2, "modules": "the code of own_parts.factor has changed"}]
    # This process had the old code loaded, and has taken up the new.
    assert result.metrics[2]["update_norm"] < result.metrics[1]["update_norm"] / 50


@pytest.mark.parametrize("changed", ["own_reader.SCALE", "the file scale.txt"])
def test_a_resume_names_what_a_module_reads_from_elsewhere(tmp_path, edit, monkeypatch, changed):
    (tmp_path / "own_reader.py").write_text(READER)
    (tmp_path / "scale.txt").write_text("1")
    settings = {"local.name": "own_reader:Scaled"}
    toys.run("run", settings, {"rounds": 1})
    toys.run("run", settings, {"rounds": 2}, resume=True)
    if "file" in changed:
        (tmp_path / "scale.txt").write_text("2")
    else:
        monkeypatch.setattr(changed, 2)
    with pytest.raises(InputError, match=f"{changed} has changed"):
        toys.run("run", settings, resume=True)


def test_a_failed_run_resumes_once_its_code_is_mended(edit):
    edit(fails_at=3)
    with pytest.raises(RunError, match=r"(?s)AssertionError.*own_method\.py"):
        toys.run("run", OWN)
    edit()
    with pytest.raises(InputError, match=r"own_parts\.factor has changed"):
        toys.run("run", OWN, resume=True)
    mended = fedalign.run(toys.config(OWN), out="run", resume=True, allow_changed_code=True)
    toys.assert_same(mended, toys.run("whole", OWN))
    assert mended.summary["code_changes"][0]["after_round"] == 2


def test_compare_trains_again_only_what_an_edit_touches_and_keeps_the_old_runs(tmp_path, edit, undrawn):
    def compared():
        config = toys.config({"rounds": 1, "engine.workers": 1})
        return compare(config, vary={"local.name": ["none", OWN["local.name"]]}, seeds=1, out="out")

    first = compared()
    old = [(arm.runs[0].summary, arm.runs[0].model_path.read_bytes()) for arm in first.arms]
    edit(factor=3)
    second = compared()
    assert second.arms[0].runs[0].summary == old[0][0]
    assert second.arms[1].runs[0].model_path.read_bytes() != old[1][1]
    assert [file.read_bytes() for file in tmp_path.glob("out/outdated/*/model.safetensors")] == [old[1][1]]
    assert ["own_parts.factor has changed" in warning for warning in second.warnings()] == [True]
    assert compared().warnings() == []


def test_compare_shows_a_failed_cells_traceback(tmp_path, edit, undrawn, capfd):
    edit(fails_at=1)
    comparison = compare(toys.config(OWN, {"engine.workers": 1}), seeds=2, out="out", progress=True)
    assert capfd.readouterr().err.count('own_method.py", line 9') == 1
    assert "AssertionError" in comparison.warnings()[0]
    summary = tmp_path / "out" / comparison.warnings()[0].split()[-1]
    assert "own_method.py" in json.loads(summary.read_bytes())["error"]


def test_cells_that_differ_only_in_their_data_root_are_apart(tmp_path, edit, undrawn):
    (tmp_path / "own_data.py").write_text(DATA)
    config = toys.config({"rounds": 1, "data.name": "own_data:load", "engine.workers": 1})
    comparison = compare(config, vary={"data.root": ["plain", "swapped"]}, seeds=1, out="out")
    assert [sum(map(sum, arm.runs[0].partition()["counts"])) for arm in comparison.arms] == [120, 60]


def test_every_key_that_takes_a_path_is_covered():
    from fedalign.config.reference import render

    table, keys = "", []
    for line in render().splitlines():
        table = line.strip("#[]` ") if line.startswith("## ") else table
        keys += [f"{table}.{line.split('`')[1]}"] if "an import path |" in line else []
    assert len(keys) == 13
    for key in keys:
        assert "tests.toys" in plugin_digests(fedalign.load_config({key: "tests.toys:blobs"})), key


def test_of_a_script_only_the_named_object_counts(monkeypatch):
    config = fedalign.load_config({"model.name": "__main__:model"})
    digests = []
    for model in (toys.normalised_convnet, toys.Awkward, toys.normalised_convnet):
        monkeypatch.setattr(sys.modules["__main__"], "model", model, raising=False)
        digests.append(plugin_digests(config)["__main__:model"])
    assert digests[0] == digests[2] != digests[1]


SCRIPT = """
from fedalign.comparison import compare, schedule
from fedalign.methods import LocalMethod
from tests import toys


class Idle(LocalMethod):
    def loss(self, step, loss):
        return 0 * loss


if __name__ == "__main__":
    schedule._can_fork = lambda has_gpu: False
    config = toys.config({"local.name": "__main__:Idle", "client.weight_decay": 0, "engine.workers": 1, "rounds": 1})
    print("moved", compare(config, seeds=1, out="out").arms[0].runs[0].metrics[0]["update_norm"])
"""


def test_a_method_in_the_script_itself_reaches_a_comparisons_fresh_worker(tmp_path):
    (tmp_path / "study.py").write_text(SCRIPT)
    with family() as members:
        _, output = members.finish([sys.executable, "study.py"], cwd=tmp_path)
    assert "moved 0.0\n" in output


def test_an_edit_to_a_packages_init_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package/nets.py").write_text("from torch.nn import Linear")
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for text in ("SCALE = 1", "SCALE = 2"):
        (tmp_path / "own_package/__init__.py").write_text(text)
        forget_edited_plugins()
        digests.append(plugin_digests(toys.config({"model.name": "own_package.nets:Linear"}))["own_package"])
    assert digests[0] != digests[1]


def test_a_global_that_a_script_sets_is_not_lost_in_a_worker_that_imports_the_module_afresh(edit, monkeypatch):
    Path("own_reader.py").write_text(READER)
    config = toys.config({"local.name": "own_reader:Scaled"})
    monkeypatch.setattr("fedalign.runs.plugins._first_globals", {})
    monkeypatch.setattr(Experiment, "_resident", None)
    as_imported = Experiment(config).entries
    with monkeypatch.context() as patch:
        patch.setattr("own_reader.SCALE", 2)
        as_set = Experiment(config).entries
    assert Experiment.from_entries(as_imported).token == as_imported["token"]
    with pytest.raises(InputError, match=r"own_reader\.SCALE has another value in a worker"):
        Experiment.from_entries(as_set)
