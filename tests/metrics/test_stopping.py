"""The best model, `eval.patience` and `on_round`."""

import os

import pytest
import torch

import fedalign
from fedalign.runs.best import BestRound
from tests import toys

SETTINGS = {"rounds": 30, "data.validation": 0.25, "client.lr": 0.1, "output.checkpoint_seconds": 0}
PATIENT = SETTINGS | {"eval.patience": 3, "barrier.every": 100, "eval.clients": True, "output.keep_clients": True}


def best_bytes(run):
    return (run.path / "best.safetensors").read_bytes()


def fail_in(number):
    def on_round(metrics):
        if metrics["round"] == number:
            raise LookupError("enough")

    return on_round


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return fedalign.run(toys.config(PATIENT), out=tmp_path_factory.mktemp("stopped"))


def test_patience_ends_the_run_as_a_shorter_run_would(stopped, tmp_path):
    scores, summary = [line["validation_accuracy"] for line in stopped.metrics], stopped.summary
    best = 1 + scores.index(max(scores))
    assert (summary["status"], summary["stopped_by"]) == ("completed", "patience")
    assert 1 < best == stopped.best["round"] == summary["rounds"] - 3
    impatient = PATIENT | {"eval.patience": None}
    shorter = fedalign.run(toys.config(impatient, {"rounds": best + 3}), out=tmp_path / "shorter")
    toys.assert_same(stopped, shorter)
    assert len(toys.client_weights(stopped)) == 4 and {"barrier", "by_client"} <= stopped.metrics[-1].keys()
    at_best = fedalign.run(toys.config(impatient, {"rounds": best}), out=tmp_path / "best")
    assert best_bytes(stopped) == at_best.model_path.read_bytes()
    assert all(map(torch.equal, stopped.model(best=True).parameters(), at_best.model().parameters()))


def test_a_resume_stops_in_the_same_round_and_then_trains_nothing(stopped, tmp_path):
    with pytest.raises(LookupError):
        fedalign.run(stopped.config, out=tmp_path, on_round=fail_in(stopped.summary["rounds"] - 1))
    assert fedalign.load_run(tmp_path).summary["status"] == "failed"
    for changes in ({}, {}, {"rounds": 40}):
        resumed = fedalign.run(stopped.config, changes, out=tmp_path, resume=True)
        toys.assert_same(stopped, resumed)
        assert best_bytes(resumed) == best_bytes(stopped) and resumed.summary["stopped_by"] == "patience"
        (tmp_path / "best.safetensors").unlink()


def test_patience_never_stops_by_a_score_that_is_undefined():
    best = BestRound(toys.config(PATIENT, {"eval.patience": 1, "eval.by": "auroc"}))
    with pytest.raises(fedalign.InputError, match="validation_auroc, which is undefined"):
        best.ends_with({"round": 1, "validation_auroc": float("nan")})


def test_an_extension_forgets_a_round_that_was_scored_only_for_being_last(tmp_path):
    config = toys.config(SETTINGS, {"eval.every": 2, "eval.by": "loss", "eval.ema": 0.5, "rounds": 3})
    first = fedalign.run(config, out=tmp_path)
    assert first.best["round"] == 3 and best_bytes(first) == (tmp_path / "ema.safetensors").read_bytes()
    best = BestRound(config)
    for number, loss, test_loss in ((2, 0.5, 0.9), (3, 0.1, 0.9), (4, 0.5, 0.0)):
        best.add({"round": number, "ema_validation_loss": loss, "ema_loss": test_loss})
        best.keep(lambda number=number: {"of": number})
    assert best.result({"of": 4}) == (2, {"of": 2})


def test_on_round_stops_a_run_that_a_resume_carries_on(tmp_path):
    config, seen = toys.config(SETTINGS, {"rounds": 5, "eval.every": 0}), []

    def on_round(metrics):
        seen.append(metrics.pop("round"))
        return seen[-1] == 3 or "not True"

    run = fedalign.run(config, out=tmp_path / "run", on_round=on_round)
    assert seen == [1, 2, 3] and (run.summary["status"], run.summary["stopped_by"]) == ("completed", "on_round")
    toys.assert_same(run, fedalign.run(config, {"rounds": 3}, out=tmp_path / "short"))
    resumed, whole = fedalign.run(run.path, resume=True), fedalign.run(config, out=tmp_path / "whole")
    assert resumed.model_path.read_bytes() == whole.model_path.read_bytes() and "stopped_by" not in resumed.summary
    assert best_bytes(resumed) == best_bytes(whole)


@pytest.mark.runtime
def test_flowers_runtime_calls_on_round_in_this_process_with_the_same_metrics(tmp_path):
    config, seen = toys.config(SETTINGS, {"eval.by": "auroc", "engine.workers": 1}), []

    def on_round(metrics):
        seen.append(os.getpid())
        return metrics["round"] == 2

    run = fedalign.run(config, {"engine.name": "flower"}, out=tmp_path / "flower", on_round=on_round)
    assert seen == [os.getpid()] * 2
    toys.assert_same(run, fedalign.run(config, {"engine.workers": 0}, out=tmp_path / "local", on_round=on_round))
