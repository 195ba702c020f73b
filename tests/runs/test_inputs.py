"""A run is carried on in its own folder, and knows its inputs by their content."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fedalign
from fedalign.cli import main
from fedalign.comparison import compare, load_comparison
from fedalign.errors import InputError
from fedalign.runs.identity import Fingerprints, find_changes
from fedalign.simulation.engines.local import run_local
from tests import toys
from tests.processes import config_file

CONFIG = """\
rounds = 1
data = { name = "npz", root = "data/set.npz" }
partition = { name = "file", file = "split.json" }
model = { name = "mlp", width = 4, depth = 1, init = "init.safetensors" }
client = { epochs = 1 }
barrier = { every = 0 }
engine = { workers = 0, device = "cpu" }
output = { report = false }
"""


def write_init(file, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"fc1.weight": (4, 16), "fc1.bias": (4,), "head.weight": (2, 4), "head.bias": (2,)}
    save_file({name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}, file)


def forget_init(folder):
    """Make the runs in `folder` look like those from before summaries had the digest."""
    for file in Path(folder).rglob("summary.json"):
        summary = json.loads(file.read_text())
        del summary["init_fingerprint"]
        file.write_text(json.dumps(summary))


@pytest.fixture
def rename(tmp_path, monkeypatch):
    """Work in a project with its own data, split and first weights. Calling this renames its folder."""
    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("fedalign.comparison.launch.write_results", lambda comparison: None)
    images, labels = np.random.default_rng(0).normal(size=(20, 4, 4)).astype(np.float32), np.arange(20) % 2
    np.savez("data/set.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    Path("split.json").write_text(json.dumps([list(range(12)), list(range(12, 20))]))
    Path("mine.toml").write_text(CONFIG)
    write_init("init.safetensors", 0)
    return lambda: (tmp_path / "project").rename(tmp_path / "renamed")


def by_command(folder):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["run", folder, "--resume", "--set", "rounds=3"])


def by_function(folder):
    fedalign.run(Path(folder, "config.toml"), {"rounds": 3}, resume=True)


def by_flowers_run_config(folder):
    run_local({"experiment": folder, "set": "rounds=3", "out": "", "resume": True}, 0, torch.device("cpu"))


def by_the_config(folder):
    fedalign.run("mine.toml", {"rounds": 3}, out=folder, resume=True)


@pytest.mark.parametrize("resume", [by_command, by_function, by_flowers_run_config, by_the_config])
def test_a_run_is_carried_on_in_its_folder_after_the_project_is_renamed(rename, resume):
    first = fedalign.run("mine.toml", out="runs/a")
    rename()
    resume("runs/a")
    resumed = fedalign.load_run("runs/a")
    assert [path.name for path in Path("runs").iterdir()] == ["a"]
    assert resumed.metrics[:1] == first.metrics
    toys.assert_same(resumed, fedalign.run("mine.toml", {"rounds": 3}, out="whole"))


def test_the_default_folder_is_found_after_a_rename_unless_the_inputs_differ(rename):
    name = fedalign.run("mine.toml").path.name
    rename()
    write_init("other.safetensors", 1)
    assert fedalign.run("mine.toml", {"model.init": "other.safetensors"}, resume=True).path.name != name
    assert fedalign.run("mine.toml", {"rounds": 2}, resume=True).path.name == name


def test_a_run_folder_is_not_resumed_with_other_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.run("a", {"rounds": 1})
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        fedalign.run("a", {"seed": 1}, resume=True)
    assert not Path("runs").exists()


def test_a_folder_that_only_holds_a_config_is_not_written_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_file(tmp_path, {"rounds": 1}).rename("config.toml")
    assert fedalign.run(tmp_path, resume=True).path.parent.name == "runs"


@pytest.mark.parametrize("is_old", [False, True])
def test_first_weights_may_move_or_change_format_and_a_change_is_noticed(rename, is_old):
    whole = fedalign.run("mine.toml", {"rounds": 3}, out="whole")
    fedalign.run("mine.toml", out="a")
    if is_old:
        forget_init("a")
    shutil.copytree("a", "b")
    torch.save(load_file("init.safetensors"), "same.pt")
    toys.assert_same(fedalign.run("b", {"rounds": 3, "model.init": "same.pt"}, resume=True), whole)
    write_init("other.safetensors", 1)
    with pytest.raises(InputError, match=r"model\.init, .*other\.safetensors, has changed"):
        fedalign.run("a", {"model.init": "other.safetensors"}, resume=True)
    write_init("init.safetensors", 1)
    with pytest.raises(InputError, match=r"init\.safetensors, has changed"):
        fedalign.run("a", {"rounds": 3}, resume=True)
    toys.assert_same(fedalign.run("a", {"rounds": 3}, resume=True, allow_changed_code=True), whole)


def test_changed_pretrained_weights_are_neither_resumed_nor_reused(rename):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **sizes))
    model.save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 4, "width": 4}).save_pretrained("vit")
    config = toys.config({"rounds": 1, "model.name": "huggingface", "model.pretrained": "vit", "model.width": None})
    run = fedalign.run(config, out="a")
    assert find_changes(run.path, config, Fingerprints()) == []
    # Neither a shape nor a norm shows this change.
    model.vit.embeddings.cls_token.data.neg_()
    model.save_pretrained("vit")
    assert [change.kind for change in find_changes(run.path, config, Fingerprints())] == ["weights"]
    with pytest.raises(InputError, match=r"model\.pretrained, vit, has changed"):
        fedalign.run("a", {"rounds": 2}, resume=True)


@pytest.mark.parametrize("record", ["digest", "checkpoint"])
def test_a_renamed_comparison_keeps_each_arms_cells(rename, record):
    Path("second").mkdir()
    write_init("second/init.safetensors", 1)
    options = {"vary": {"model.init": ["init.safetensors", "second/init.safetensors"]}, "out": "out"}
    first = [arm.runs[0] for arm in compare("mine.toml", seeds=1, **options).arms]
    if record != "digest":
        forget_init("out")
    rename()
    for arm, run in zip(compare("mine.toml", seeds=1, **options).arms, first, strict=True):
        assert (arm.runs[0].path.name, arm.runs[0].summary["seconds"]) == (run.path.name, run.summary["seconds"])
    assert len(list(Path("out/cells").iterdir())) == 2
    assert [arm.problem for arm in load_comparison("out").arms] == ["", ""]


def test_an_unfinished_cell_resumes_after_a_rename_and_new_first_weights_retrain_it(rename):
    cell = compare("mine.toml", seeds=1, out="out").arms[0].runs[0]
    model, summary = cell.model_path.read_bytes(), cell.path / "summary.json"
    summary.write_text(summary.read_text().replace("completed", "running"))
    rename()
    [resumed] = compare("mine.toml", seeds=1, out="out").arms[0].runs
    assert (resumed.path, resumed.metrics) == (cell.path, cell.metrics)

    compare("mine.toml", seeds=1, out="new")
    write_init("init.safetensors", 1)
    changed = compare("mine.toml", seeds=1, out="new")
    assert "init.safetensors, has changed" in changed.warnings()[0]
    assert changed.arms[0].runs[0].model_path.read_bytes() != model
    assert [file.read_bytes() for file in Path("new/outdated").glob("*/model.safetensors")] == [model]
