"""A run that is carried on later: after its state was deleted, after a file was damaged, or in another place."""

import json
import shutil
import stat

import numpy as np
import pytest

import fedalign
from fedalign.errors import InputError, RunError
from fedalign.runs.model_files import check_model_files
from fedalign.runs.moved import load_moved
from fedalign.simulation.server import Server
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


def run_until(stop, monkeypatch, *arguments, **options):
    """Run, with a checkpoint in every round, and press Ctrl-C in the round after `stop`."""
    play = Server.play_round

    def interrupted(server, *others):
        if server.finished_rounds == stop:
            raise KeyboardInterrupt
        return play(server, *others)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Server, "play_round", interrupted)
        toys.run(*arguments, {"output.checkpoint_seconds": 0}, **options)
    return fedalign.load_run(arguments[0])


@pytest.mark.parametrize("model", ["mlp", "tests.toys:Awkward"])
def test_a_finished_model_stays_until_its_extension_finishes(tmp_path, monkeypatch, model):
    settings = {"model.name": model, "model.width": None, "rounds": 5}
    finished = toys.run(tmp_path / "a", settings, {"rounds": 2}).model_path.read_bytes()
    for stop in (3, 4):
        stopped = run_until(stop, monkeypatch, tmp_path / "a", settings, resume=True)
        assert stopped.model_path.read_bytes() == finished
    with pytest.warns(UserWarning, match="interrupted, so this is the model of round 2"):
        check_model_files(stopped)
    toys.assert_same(toys.run(tmp_path / "a", settings, resume=True), toys.run(tmp_path / "whole", settings))


@pytest.mark.parametrize("settings", [{"reset.name": "head", "reset.every": 1}, {"model.name": "tests.toys:Awkward"}])
def test_lost_and_damaged_model_files_are_named_and_a_resume_restores_them(tmp_path, settings):
    settings = settings | {"rounds": 2, "eval.ema": 0.5, "model.width": None}
    run = toys.run(tmp_path, settings)
    for name in ("model.safetensors", "ema.safetensors", "model.json"):
        whole = (tmp_path / name).read_bytes()
        for content, problem in ((None, "missing"), (whole[:-64] + bytes(64), "damaged")):
            (tmp_path / name).write_bytes(content) if content else (tmp_path / name).unlink()
            with pytest.raises(InputError, match=f"{name} is {problem}.*--resume"):
                check_model_files(run)
            assert toys.run(tmp_path, settings, resume=True).summary == run.summary
            assert (tmp_path / name).read_bytes() == whole
    assert len(list(tmp_path.glob("*.damaged"))) == 3


def test_a_stopped_stream_keeps_the_classes_of_the_task_that_it_stopped_in(tmp_path, monkeypatch):
    settings = {"seed": 1, "stream.name": "shuffled", "stream.rounds_per_task": 2, "rounds": 6}
    stopped = run_until(3, monkeypatch, tmp_path / "a", settings)
    runs = [stopped, *(toys.run(tmp_path / str(rounds), settings, {"rounds": rounds}) for rounds in (3, 6))]
    classes = [json.loads((run.path / "model.json").read_text())["classes"] for run in runs]
    assert classes[0] == classes[1] != classes[2]


def test_a_private_run_writes_nothing_about_its_clients_beside_the_model(tmp_path):
    settings = {"privacy.noise_multiplier": 1.0, "data.normalize": False}
    toys.run(tmp_path, settings, {"rounds": 2})
    run = toys.run(tmp_path, settings, resume=True)
    assert not run.summary.keys() & {"data_fingerprint", "plugins", "seconds", "first_round_at", "test_examples"}
    assert not (tmp_path / "partition.json").exists()
    assert stat.S_IMODE((tmp_path / "checkpoint.safetensors").stat().st_mode) == 0o600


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
