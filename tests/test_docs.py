"""The docs' examples run, and their links lead somewhere."""

import importlib
import inspect
import re
import shlex
import sys

import pytest

from fedalign import load_comparison
from fedalign.cli import main
from fedalign.simulation.result import load_run
from tests.texts import PLAY
from tests.toys import ROOT

SHORT = ["rounds=2", "data.train_size=200", "data.test_size=50", "model.width=8", "engine.workers=0"]
SHORT += ["barrier.points=3", "barrier.pairs=1", "barrier.to_global=0", "output.report=false"]


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Saves a page's named files in the working directory, and returns its commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])

    def read(name):
        text = (ROOT / "docs" / name).read_text(encoding="utf-8")
        for content, file in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", text, re.DOTALL):
            (tmp_path / file).write_text(content, encoding="utf-8")
        return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("fedalign ")]

    return read


def succeed(arguments, *more):
    has_own_model = any(re.match(r"model\.(name=.*:|pretrained)", word) for word in (*arguments, *more))
    short = [setting for setting in SHORT if not (has_own_model and setting.startswith("model."))]
    with pytest.raises(SystemExit) as stop:
        main([*arguments, *(word for setting in (*short, *more) for word in ("--set", setting))])
    assert stop.value.code == 0


def test_each_extension_runs_and_changes_the_model(page, tmp_path):
    commands = [["run", "quickstart"], *page("extending.md")]
    for index, command in enumerate(commands):
        succeed([*command, "--out", str(index)])
    assert len({load_run(tmp_path / str(index)).model_path.read_bytes() for index in range(len(commands))}) == 5


@pytest.mark.parametrize(("name", "examples"), [("local-methods.md", 1), ("uploads.md", 3)])
def test_each_example_runs_and_changes_the_model(page, name, examples):
    commands = [["run", "quickstart"], *page(name)]
    for index, command in enumerate(commands):
        succeed([*command, "--out", str(index)], "barrier.every=0")
    assert len({load_run(str(index)).model_path.read_bytes() for index in range(len(commands))}) == 1 + examples


def test_the_tutorial_ends_in_a_table(page, tmp_path, undrawn):
    *commands, carry_on = page("tutorial.md")
    shorter = ["--seeds", "1", "--tune-steps", "1", "--set", "barrier.every=0"]
    for command in commands:
        succeed(command + (shorter if command[0] == "compare" else []))
    with pytest.raises(SystemExit, match="0"):
        main([*carry_on[:-1], "2"])
    assert "Shift (ours) &" in (tmp_path / "runs/study/paper.tex").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.DOTALL)[-1], {})
    assert len(load_comparison("runs/study").frame()) == 2 * 4 * 2


def test_the_python_page(page, capsys, undrawn):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(blocks), {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines()[-1].startswith("Slow [0.")


def test_the_data_guide_loads_a_federation(capsys):
    *_, code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code, names := {})
    assert names["federation"].class_counts(0).shape == (5, 10) and "[64, 1, 28, 28]" in capsys.readouterr().out


def test_the_notebook_runs_and_shows_its_reports(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    run, comparison = [one.data["text/html"] for one in outputs if "text/html" in one.get("data", {})]
    assert "Run: notebook" in run and "has the highest accuracy" in comparison
    accuracy = load_run(tmp_path / "runs/notebook").metrics[-1]["accuracy"]
    assert accuracy > 0.5 and any(f"{accuracy:.1%} of the test" in one.get("text", "") for one in outputs)


def test_the_text_recipes(page, tmp_path):
    (tmp_path / "play.txt").write_text(PLAY * 10)
    *plays, own = (one for one in page("text.md") if "gsm8k" not in " ".join(one))
    for command in plays:
        succeed(command, "data.root=play.txt", "data.context=8")
        assert load_run(command[-1]).metrics[-1]["perplexity"] > 1
    succeed(own)
    assert load_run(own[-1]).summary["status"] == "completed"


@pytest.mark.filterwarnings("ignore:model.width does nothing")
def test_the_pretrained_recipes(page):
    timm, _ = pytest.importorskip("timm"), pytest.importorskip("peft")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet.r160_in1k"), "resnet", safe_serialization=True)
    tiny = ["model.pretrained=local-dir:resnet", "data.resize=16", "barrier.every=0"]
    for command in (one for one in page("pretrained.md") if "finetune.toml" in one):
        succeed(command, *tiny)
    assert load_run("runs/lora").metrics[0]["bytes_up"] < load_run("runs/whole").metrics[0]["bytes_up"] / 10


def test_the_transformer_recipe(page, capsys):
    for command in (one for one in page("fusion.md") if "tna-vit" in one):
        succeed(command, "data.name=fashion-mnist-sample", "model.patch=7", "barrier.every=0")
    printed = capsys.readouterr()
    assert "aligned" in printed.out and "only permuted" not in printed.err


def test_links_lead_to_files_and_the_index_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for file in [*ROOT.glob("*.md"), ROOT / "benchmarks/README.md", *pages]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", file.read_text(encoding="utf-8")):
            assert (file.parent / target).exists(), f"{file.name} links to {target}"
    index = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    assert [file.name for file in pages if f"({file.name})" not in index] == ["index.md"]


def test_the_api_reference_lists_real_names_and_every_name_that_the_guides_import():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    sections = re.findall(r"::: (\S+)\n.*? members: \[(.*?)\]", text, re.DOTALL)
    listed = {(module, name) for module, names in sections for name in re.findall(r"\w+", names)}
    assert [entry for entry in listed if not getattr(importlib.import_module(entry[0]), entry[1]).__doc__] == []
    guides = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    imports = re.findall(r"^from (fedalign\S*) import (.+)", guides, re.MULTILINE)
    used = {getattr(importlib.import_module(module), name) for module, names in imports for name in names.split(", ")}
    known = {getattr(importlib.import_module(module), name) for module, name in listed}
    assert {one for one in used - known if not inspect.ismodule(one)} == set()
