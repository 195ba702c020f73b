"""Stored runs that need more than their keys renamed. Most are edited copies of a released run."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

import fedalign
from fedalign.config.identity import signature
from fedalign.config.ignored import ignored_settings
from fedalign.errors import InputError
from fedalign.report.runs import build_page
from fedalign.runs.identity import Fingerprints, find_changes, find_flaws
from fedalign.runs.migrations.faults import training_faults
from fedalign.runs.record import read_json
from fedalign.runs.trained import Trained
from tests.released.recording import ROOT, stored_runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
THIRD = ROOT / "4f246c3"
TOKEN = "hf_" + "a" * 34


@pytest.fixture
def edited(tmp_path):
    """Copies a run of 4f246c3, and makes each change: a file's name, a text in it, and the text's replacement."""

    def copy(name, *changes):
        folder = shutil.copytree(THIRD / name, tmp_path / name)
        for file, old, new in changes:
            text = (folder / file).read_text()
            assert old in text
            (folder / file).write_text(text.replace(old, new))
        return folder

    shutil.copytree(THIRD / "inputs", tmp_path / "inputs")
    return copy


def trimmed(share):
    return ("config.toml", '"mean"', '"trimmed-mean"'), ("config.toml", "trim = 0.2", f"trim = {share}")


def methods(*names):
    return ("config.toml", '[local]\nname = [\n    "none",\n]', f"[local]\nname = {json.dumps(names)}")


def logged(**entries):
    return "metrics.jsonl", '"round": 2,', f'"round": 2, {json.dumps(entries)[1:-1]},'


def diverged(count):
    return logged(rejected=[{"client": client, "reason": "its update is not finite"} for client in range(count)])


# Each round of the run has 3 good replies.
@pytest.mark.parametrize(
    ("changes", "faults"),
    [
        (trimmed(0.2), ["the trimmed mean cut one reply too few from each end"]),
        (trimmed(0.1), []),
        (trimmed(0.34), []),
        ([methods("fednova", "fedprox")], ["fednova did not allow for its proximal term or for Nesterov's momentum"]),
        ([methods("fednova")], []),
        ([diverged(4)], ["it went on after most of its clients diverged in round 2"]),
        ([diverged(3)], []),
        ([logged(reset={"details": {"redo": {"skipped": "no activation counts"}}})], ["it skipped a reset in round 2"]),
        ([logged(reset={"details": {"interpolate": {"skipped": ["fc1"]}}})], []),
    ],
)
def test_only_the_runs_that_a_fault_touched_are_called_wrong(edited, changes, faults):
    folder = edited("top-k", *changes)
    assert training_faults(folder, fedalign.load_config(folder)) == faults


def test_a_private_run_is_told_that_its_noise_was_no_secret(edited):
    with pytest.raises(InputError, match=r"drew its noise from its seed.*privacy\.public_data=true"):
        fedalign.run(edited("private"), {"rounds": 3}, resume=True)


def test_a_finished_run_whose_data_was_misread_is_not_told_that_its_data_changed(edited):
    with pytest.raises(InputError, match="its rows of numbers were misread as images"):
        fedalign.run(edited("rows"), resume=True)


def test_a_run_with_a_training_file_in_its_test_split_predicts_and_is_not_extended(tmp_path):
    pytest.importorskip("datasets")
    folder = shutil.copytree(ROOT / "fd8f702/overlap", tmp_path / "overlap") / "run"
    logits = fedalign.load_run(folder).predict(np.full((1, 4, 4), 200, np.uint8))
    # As release 4f246c3 printed them.
    torch.testing.assert_close(logits, torch.tensor([[-0.6838, 0.8363]]), rtol=0, atol=1e-4)
    with pytest.raises(InputError, match=r"train-test-1\.parquet is in both the train and the test split"):
        fedalign.run(folder, {"rounds": 3}, resume=True)


def test_an_interrupted_stream_has_the_classes_of_the_task_that_it_stopped_in(edited):
    folder = edited("stream", ("config.toml", "\nrounds = 2", "\nrounds = 5"), ("summary.json", "completed", "running"))
    description = read_json(folder / "model.json")
    (folder / "model.json").write_text(json.dumps(description | {"classes": ["of the", "last task"]}))
    assert Trained(folder).description.classes == description["classes"]


@pytest.mark.parametrize("release", ["3b8e727", "fd8f702", "4f246c3"])
def test_a_summary_keeps_its_figures_unless_they_were_of_a_model_that_no_client_uses(release):
    for name in stored_runs(release):
        run, saved = fedalign.load_run(ROOT / release / name), read_json(ROOT / release / name / "summary.json")
        if run.config.strategy.kept_local:
            assert run.summary["accuracy"] == run.metrics[-1]["client_accuracy"]["mean"]
            assert run.metrics[-1]["averaged_model_accuracy"] == saved["accuracy"]
        else:
            assert run.summary.items() >= saved.items()
        assert run.summary["closing_rounds"] == 1


def test_a_saved_token_is_neither_loaded_nor_shown(edited, undrawn):
    failed = ("summary.json", '"error": null', f'"error": "401 for {TOKEN}"'), ("summary.json", "completed", "failed")
    run = fedalign.load_run(
        edited("top-k", ("config.toml", "[model.args]", f'[model.args]\ntoken = "{TOKEN}"'), *failed)
    )
    assert (run.config.model.args, run.summary["error"]) == ({}, "401 for ***")
    assert TOKEN not in build_page([run]).embedded()


@pytest.mark.parametrize(("name", "is_default"), [("top-k", True), ("table", True), ("lora-notes", False)])
def test_the_text_length_that_every_run_saved_counts_only_where_the_default_has_changed(name, is_default):
    saved = fedalign.load_config(THIRD / name)
    assert saved.data.context == 128 and ignored_settings([saved], THIRD / name, ()) == []
    assert (signature(saved) == signature(fedalign.load_config(saved, {"data.context": None}))) == is_default


def test_a_comparison_does_not_reuse_a_run_with_no_record_of_what_its_code_read(edited, tmp_path, monkeypatch):
    (tmp_path / "old_plugin.py").write_text("RATE = 1\ndef fixed(*_): return 1\ndef scaled(*_): return RATE")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("fedalign.runs.plugins._loaded", {})
    folder, configs = edited("top-k"), [{"client.schedule": f"old_plugin:{name}"} for name in ("fixed", "scaled")]
    flaws = [list(map(str, find_flaws(folder, fedalign.load_config(folder, one)))) for one in configs]
    del sys.modules["old_plugin"]
    assert flaws == [[], ["it has no record of what your code read, such as old_plugin.RATE"]]


def test_a_run_that_was_given_objects_is_not_told_that_they_have_changed(edited):
    folder = edited("top-k", ("summary.json", '"plugins": {', '"plugins": {"the object Slow": "0",'))
    [change] = find_changes(folder, fedalign.load_config(folder), Fingerprints())
    assert "no record" in change.text and not change.is_certain
