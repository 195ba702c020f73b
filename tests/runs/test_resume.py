import errno
import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import fedalign
from fedalign import load_run
from fedalign.errors import InputError, RunError
from fedalign.runs import folder as folder_module
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.simulation.server import Server
from tests import toys
from tests.processes import FEDALIGN, config_file, family, rounds_logged, wait_until

EVERY_ROUND = {"output.checkpoint_seconds": 0}


def assert_same(first, second):
    assert first.model_path.read_bytes() == second.model_path.read_bytes()
    assert toys.without_times(first.metrics) == toys.without_times(second.metrics)
    assert first.summary["status"] == second.summary["status"] == "completed"
    assert first.summary["accuracy_last5"] == second.summary["accuracy_last5"]


def snapshot(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file() and file.name != ".lock"}


def test_a_kill_around_any_write_loses_nothing(tmp_path, monkeypatch):
    """Copies the folder just before and after each rename, which is all that a kill could leave."""
    copies, replace = [], Path.replace

    def copy_folder():
        copies.append(shutil.copytree(tmp_path / "whole", tmp_path / f"killed-{len(copies)}"))

    def spying_replace(source, target):
        watched = target.parent == tmp_path / "whole"
        if watched:
            copy_folder()
        replace(source, target)
        if watched and target.name == "summary.json":
            copy_folder()

    settings = toys.DEMANDING | EVERY_ROUND | {"rounds": 2}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", spying_replace)
        whole = toys.run(tmp_path / "whole", settings)
    assert len(copies) >= 12
    for copy in copies:
        assert_same(toys.run(copy, settings, resume=True), whole)
        assert snapshot(copy).keys() == snapshot(whole.path).keys()


@pytest.mark.parametrize(
    ("reset", "strategy"),
    list(zip(["snr", "redo", "cbp", "interpolate", "shrink-perturb", "head"], itertools.cycle(["fedpfn", "feddyn"]))),
)
def test_every_reset_resumes_inside_a_task(tmp_path, monkeypatch, reset, strategy):
    settings = EVERY_ROUND | {"rounds": 8, "stream.name": "permuted", "stream.rounds_per_task": 2, "client.lr": 0.3}
    settings |= {"reset.name": reset, "reset.cbp.fraction": 0.1, "reset.cbp.maturity": 2, "reset.snr.grace_examples": 1}
    settings |= {"strategy.name": strategy, "strategy.fraction": 0.5, "local.name": "l2-init"}
    settings |= {"client.steps": 2, "client.batch_size": 2, "reset.snr.eta": 0.5}
    whole = toys.run(tmp_path / "whole", settings)
    assert any(line.get("reset", {}).get("loss_jump") for line in whole.metrics[3:])
    play = Server.play_round

    def interrupted(server, *arguments):
        line = play(server, *arguments)
        if line["round"] == 4:
            raise KeyboardInterrupt
        return line

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Server, "play_round", interrupted)
        toys.run(tmp_path / "broken", settings)
    assert load_run(tmp_path / "broken").summary["status"] == "interrupted"
    with (tmp_path / "broken/metrics.jsonl").open("a") as file:
        file.write('{"round": 4, "seco')
    assert_same(toys.run(tmp_path / "broken", settings, resume=True), whole)


def test_real_signals_stop_the_run_and_its_workers(tmp_path):
    settings = toys.DEMANDING | EVERY_ROUND | {"rounds": 30, "engine.workers": 2}
    out = tmp_path / "the run"
    command = [*FEDALIGN, "run", config_file(tmp_path, settings), "--out", out, "--resume"]
    with family() as members:
        for stop, after in ((signal.SIGKILL, 2), (signal.SIGTERM, 5)):
            target = rounds_logged(out) + after
            process = members.start(command)
            wait_until(lambda target=target, process=process: rounds_logged(out) >= target or process.poll())
            process.send_signal(stop)
            output, _ = process.communicate()
            wait_until(lambda: not members.alive(), 10)
    assert process.returncode == 130
    assert f"--out '{out}' --resume" in output
    assert_same(toys.run(out, settings, resume=True), toys.run(tmp_path / "whole", settings))


def test_a_disk_that_fills_at_any_write_names_the_checkpoint_that_there_is(tmp_path, monkeypatch):
    settings, fsync, told = EVERY_ROUND | {"rounds": 2}, os.fsync, []
    whole = toys.run(tmp_path / "whole", settings)
    for room in itertools.count():
        out, writes = tmp_path / str(room), itertools.count()

        def fill_up(descriptor, out=out, room=room, writes=writes):
            if out.exists() and next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fill_up)
        try:
            toys.run(out, settings)
            break
        except RunError as error:
            told.append(re.search(r"No space left.*?(No checkpoint|round \d)", str(error))[1])
        file = out / "checkpoint.safetensors"
        assert told[-1] == (f"round {read_checkpoint(file).round}" if file.exists() else "No checkpoint")
        if told.count(told[-1]) == 1:
            monkeypatch.setattr(os, "fsync", fsync)
            assert_same(toys.run(out, settings, resume=True), whole)
    assert set(told) == {"No checkpoint", "round 1", "round 2"}


@pytest.mark.parametrize(
    ("settings", "resume", "message"),
    [
        ({}, False, "already holds a run"),
        ({"client.lr": 0.5}, True, "client.lr was 0.03 and is now 0.5"),
        ({"rounds": 2}, True, "rounds was 3 and is now 2"),
        ({"strategy.name": "fedprox"}, True, "strategy.name was 'fedavg'"),
    ],
)
def test_a_run_is_never_overwritten(tmp_path, settings, resume, message):
    toys.run(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, settings, resume=resume)
    toys.run(tmp_path, {"engine.workers": 2, "strategy.mask_ratio": 0.1}, resume=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("names", [["thesis.tex"], ["config.toml", "thesis.tex"]])
def test_someone_elses_folder_is_left_alone(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("")
    with pytest.raises(InputError, match="not a run"):
        toys.run(tmp_path, resume=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == names


def test_changed_data_and_a_damaged_checkpoint_are_refused(tmp_path):
    summary = toys.run(tmp_path).summary
    checkpoint = (tmp_path / "checkpoint.safetensors").read_bytes()
    (tmp_path / "checkpoint.safetensors").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        toys.run(tmp_path, {"rounds": 4}, resume=True)
    (tmp_path / "checkpoint.safetensors").write_bytes(checkpoint)
    file = tmp_path / "summary.json"
    file.write_text(file.read_text().replace(summary["data_fingerprint"], "other"))
    with pytest.raises(InputError, match="data or the split file has changed"):
        toys.run(tmp_path, {"rounds": 4}, resume=True)


def test_a_finished_run_without_its_checkpoint_is_left_alone(tmp_path):
    toys.run(tmp_path)
    (tmp_path / "checkpoint.safetensors").unlink()
    before = snapshot(tmp_path)
    toys.run(tmp_path, resume=True)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is missing"):
        toys.run(tmp_path, {"rounds": 4}, resume=True)
    assert snapshot(tmp_path) == before


def test_a_changed_split_file_or_model_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    split, out = tmp_path / "split.json", tmp_path / "run"
    settings = {"partition.name": "file", "partition.file": split, "partition.clients": 2}
    settings |= {"model.name": "tests.toys:normalised_convnet"}
    split.write_text("[[0, 1, 2], [3, 4, 5]]")
    toys.run(out, settings)
    before = snapshot(out)
    split.write_text("[[0, 2, 1], [3, 4, 5]]")
    with pytest.raises(InputError, match="split file has changed"):
        toys.run(out, settings, {"rounds": 4}, resume=True)
    split.write_text('{"0": [0, 1, 2], "1": [3, 4, 5]}')
    monkeypatch.setattr(toys, "normalised_convnet", toys.Faulty)
    with pytest.raises(InputError, match="had 607 parameters and now has 111"):
        toys.run(out, settings, {"rounds": 4}, resume=True)
    assert snapshot(out) == before


def test_two_writers_cannot_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "_LOCK_SECONDS", 0.01)
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another process"):
        toys.run(tmp_path, resume=True)


def test_default_folders_are_new_and_resume_finds_the_newest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = toys.run(None), toys.run(None)
    assert first.path != second.path
    assert toys.run(None, {"rounds": 4}, resume=True).path == second.path


def test_the_mean_of_the_last_five_needs_all_five(tmp_path):
    result = toys.run(tmp_path / "a", {"rounds": 6, "output.tensorboard": True, "client.lr": 0.003})
    assert result.summary["accuracy_last5"] == pytest.approx(sum(line["accuracy"] for line in result.metrics[1:]) / 5)
    assert toys.run(tmp_path / "b", {"rounds": 6, "eval.every": 2}).summary["accuracy_last5"] is None

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "a/tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("accuracy")}
    assert logged == pytest.approx({line["round"]: line["accuracy"] for line in result.metrics})
    assert events.SummaryMetadata("loss").summary_description == "Loss. Lower is better."


def test_a_folder_of_format_1_opens_and_extends(tmp_path):
    old = load_run(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))
    assert (old.summary["format"], len(old.metrics), len(old.partition()["counts"])) == (1, 2, 3)
    extended = fedalign.run(old.path, {"rounds": 3}, resume=True)
    assert extended.metrics[:2] == old.metrics
    # Another CPU rounds differently, so the old folder's next round is close to a new run's, not equal.
    fresh = fedalign.run(old.path, out=tmp_path / "fresh")
    torch.testing.assert_close(toys.weights(extended), toys.weights(fresh), rtol=1e-3, atol=1e-4)
