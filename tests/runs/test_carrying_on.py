"""A run that is carried on later: after its state was deleted, by a newer release, or in another place."""

import shutil

import numpy as np
import pytest

import fedalign
from fedalign.errors import InputError, RunError
from fedalign.runs.resuming import load_moved
from tests import toys


def test_an_extension_that_cannot_start_leaves_the_run_as_it_was(tmp_path):
    settings = {"strategy.name": "scaffold", "engine.state_mb": 0}
    toys.run(tmp_path, settings)
    shutil.rmtree(tmp_path / "state")
    before = {file.name: file.read_bytes() for file in tmp_path.glob("[a-z]*")}
    with pytest.raises(RunError, match="is missing"):
        toys.run(tmp_path, settings, {"rounds": 5}, resume=True)
    assert {file.name: file.read_bytes() for file in tmp_path.glob("[a-z]*")} == before


@pytest.mark.parametrize("pattern", ["state/*/2-*", "checkpoint.safetensors"])
def test_a_file_whose_tail_is_zeroed_is_refused_before_any_write(tmp_path, pattern):
    settings = {"strategy.name": "scaffold", "engine.state_mb": 0, "rounds": 2}
    toys.run(tmp_path, settings)
    [file] = tmp_path.glob(pattern)
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    before = {file: file.read_bytes() for file in tmp_path.rglob("[!.]*.*") if file.is_file()}
    with pytest.raises((InputError, RunError), match=f"{file.name} is damaged"):
        toys.run(tmp_path, settings, {"rounds": 3}, resume=True)
    assert {file: file.read_bytes() for file in before} == before


def test_the_default_that_an_old_run_saved_does_not_stop_it_at_an_empty_round():
    assert "min_replies = 1" in (toys.ROOT / "tests/released/3b8e727/scaffold/config.toml").read_text()
    assert fedalign.load_config(toys.ROOT / "tests/released/3b8e727/scaffold").strategy.min_replies is None


def test_a_runs_config_finds_the_data_that_moved_with_it(tmp_path):
    (tmp_path / "old").mkdir()
    images, labels = np.zeros((8, 4, 4), np.uint8), np.arange(8) % 2
    np.savez(tmp_path / "old/d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    toys.run(tmp_path / "old/run", {"data.name": "npz", "data.root": str(tmp_path / "old/d.npz"), "rounds": 1})
    (tmp_path / "old").rename(tmp_path / "new")
    assert load_moved(tmp_path / "new/run").data.root == str(tmp_path / "new/d.npz")
