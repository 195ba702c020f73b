"""Comparisons that really train."""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest
import tomli_w
import torch

import fedalign
from fedalign.cli import main
from fedalign.comparison import compare, load_comparison
from tests import toys
from tests.comparison.conftest import TINY

pytestmark = pytest.mark.usefixtures("undrawn")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_demo_runs_twice_and_trains_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = ["rounds=1", "data.train_size=200", "data.test_size=50", "model.width=8", "client.epochs=1"]
    outputs = []
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["demo", "--seeds", "1", *(word for setting in small for word in ("--set", setting))])
        outputs.append(capsys.readouterr())
    assert outputs[0].out == outputs[1].out
    assert [output.err.count("done in") for output in outputs] == [10, 0]
    [run] = load_comparison(tmp_path / "runs/demo/barrier").arms[1].runs
    assert f"loss barrier {run.metrics[-1]['barrier']['pairs']['loss']:.3f}" in outputs[0].out.split("Under a mask")[1]
    assert "Combination: " in outputs[0].out and "Anchored: " in outputs[0].out
    pictures = sorted(file.name for file in tmp_path.glob("runs/demo/*.png"))
    assert pictures == ["demo-anchors.png", "demo-barrier.png", "demo-skew.png"]
    assert (tmp_path / outputs[0].out.split()[-1]).is_file()


def test_a_cell_that_was_extended_by_hand_is_not_compared(tmp_path):
    cell = compare(TINY, ["rounds=1"], seeds=1, out=tmp_path).arms[0].runs[0].path
    fedalign.run(cell, ["rounds=2", "engine.workers=0"], out=cell, resume=True)
    opened = load_comparison(tmp_path)
    assert (opened.arms[0].verdict(), opened.arms[0].estimate()) == ("failed", None)
    assert "other settings than planned" in opened.warnings()[0]
    [again] = compare(TINY, ["rounds=1"], seeds=1, out=tmp_path).arms[0].runs
    assert len(again.metrics) == 1
    assert len(fedalign.load_run(cell).metrics) == 2


def test_a_timeout_holds_on_one_core(tmp_path):
    comparison = compare(TINY, ["engine.workers=1", "strategy.timeout=1e-9"], seeds=1, out=tmp_path)
    assert comparison.arms[0].verdict() == "failed"


def test_test_images_cannot_steer_tuning_and_linked_data_is_reused(tmp_path):
    random = np.random.default_rng(0)
    labels = np.arange(200) % 2
    images = (random.normal(size=(200, 4, 4)) + labels[:, None, None]).astype(np.float32)
    overflowing = np.float32(3e38) * random.choice(np.float32([-1, 1]), size=(200, 4, 4))
    scores = []
    for name, test_images in (("sound", images), ("overflowing", overflowing)):
        np.savez(tmp_path / f"{name}.npz", x_train=images, y_train=labels, x_test=test_images, y_test=labels)
        link = tmp_path / f"{name}-link.npz"
        link.symlink_to(f"{name}.npz")
        config = TINY | {"rounds": 2, "data": {"name": "npz", "root": str(link)}}
        arm = compare(config, tune={"client.lr": [1e-4, 0.3]}, tune_steps=0, seeds=1, out=tmp_path / name).arms[0]
        scores.append([trial.score for trial in arm.tuning.trials])
    assert scores[0] == scores[1]
    assert scores[0][0] < scores[0][1]
    assert arm.verdict() == "diverged"


def test_spawned_workers_give_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr("fedalign.comparison.schedule._can_fork", lambda has_gpu: False)
    cell = compare(TINY, ["engine.workers=1"], seeds=1, out=tmp_path / "out").arms[0].runs[0]
    alone = fedalign.run(TINY, ["engine.workers=0", "output.report=false"], out=tmp_path / "alone")
    assert cell.model_path.read_bytes() == alone.model_path.read_bytes()


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks the command")
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_comparison_leaves_no_worker_and_resumes_to_the_same_models(tmp_path, monkeypatch, stop):
    from fedalign.runs.folder import RunFolder

    config, out = tmp_path / "tiny.toml", tmp_path / "my runs"
    config.write_text(tomli_w.dumps(TINY | {"output": {"checkpoint_seconds": 0}}))
    arguments = ["compare", str(config), "--seeds", "2", "--out", str(out)]
    log = RunFolder.log

    def hang_in_round_three(folder, line):
        log(folder, line)
        if line["round"] == 3:
            (tmp_path / f"hung-{os.getpid()}").touch()
            time.sleep(120)

    def command():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.argv, sys.stderr = ["fedalign", *arguments], (tmp_path / "stderr").open("w", buffering=1)
        monkeypatch.setattr(RunFolder, "log", hang_in_round_three)
        main()

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    try:
        wait_until(lambda: len(list(tmp_path.glob("hung-*"))) == 2)
        workers = psutil.Process(process.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        process.join(60)
    finally:
        process.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    if stop != signal.SIGKILL:
        assert process.exitcode == 130
        assert f"fedalign compare {config} --seeds 2 --out '{out}'" in (tmp_path / "stderr").read_text()
    assert load_comparison(out).arms[0].verdict() == "unfinished"

    resumed = compare(config, seeds=2, out=out).arms[0].runs[1]
    alone = fedalign.run(config, ["seed=1", "engine.workers=0", "output.report=false"], out=tmp_path / "alone")
    assert resumed.model_path.read_bytes() == alone.model_path.read_bytes()
    assert [line["accuracy"] for line in resumed.metrics] == [line["accuracy"] for line in alone.metrics]


@pytest.mark.filterwarnings("ignore:client.momentum")
def test_arms_that_train_the_same_model_are_called_identical(tmp_path, undrawn):
    config = toys.config({"client.optimizer": "torch.optim:Adam", "rounds": 1, "engine.workers": 1})
    comparison = compare(config, vary={"client.momentum": [0.0, 0.9]}, seeds=2, out=tmp_path)
    assert comparison.arms[1].verdict() == "identical to baseline"


def test_centralised_training_resets_alike_at_any_fraction(tmp_path):
    settings = {"strategy.name": "centralised", "reset.name": "snr", "reset.snr.grace_examples": 1, "model.depth": 4}
    whole, part = (toys.run(tmp_path / str(share), settings, {"strategy.fraction": share}) for share in (1.0, 0.1))
    assert sum(line["units_reset"] for line in whole.metrics) > 0
    toys.assert_same(whole, part)
