"""Whole private runs: a plain loop, the contract, faults and extensions."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fedalign
from fedalign.data import Federation
from fedalign.errors import DivergedError, InputError
from fedalign.report.findings import closing_lines
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies import FedPFN
from fedalign.strategies.privacy.mechanism import PoissonSampler, epsilon
from tests import texts, toys
from tests.privacy.parts import ADAPTIVE, PRIVATE, SECRET
from tests.strategies import plain_loop

pytest.importorskip("dp_accounting")

PARTS = "tests.privacy.parts"
TARGET = {key: value for key, value in PRIVATE.items() if key != "privacy.noise_multiplier"} | {"privacy.epsilon": 3}
CASES = {
    "fixed": {"strategy.name": "fedpfn", "strategy.dropout": 0.2, "strategy.aggregator": "fedadam"},
    "adaptive": ADAPTIVE
    | {"strategy.name": "fedpfn", "local.name": ["centre", "fedacg"], "model.norm": "group", "model.dropout": 0.1},
    "uploads": {"strategy.name": "fedpfn", "upload.name": "top-k", "upload.share": 0.5, "local.name": "moon"}
    | {"stragglers.share": 0.5, "attack.name": "label-flip", "attack.share": 0.5},
}
LORA = {"model.lora_rank": 2, "local.name": "ffa-lora"}


@pytest.mark.parametrize("strategy", ["fedavg", "fedpfn"])
def test_against_a_plain_loop(tmp_path, strategy):
    changes = {"strategy.name": strategy, "privacy.clip": 0.07, "privacy.noise_multiplier": 0.1}
    result, experiment = toys.run(tmp_path, PRIVATE, changes), Experiment(toys.config(PRIVATE, changes))
    server, norms = experiment.seeded_model(), []
    for number in (1, 2, 3):
        start = parameters_to_vector(server.parameters()).detach()
        zeros = {name: torch.zeros_like(weight) for name, weight in server.named_parameters()}
        frozen = FedPFN().mask(number).frozen(zeros)
        total = torch.tensor(numpy_rng(0, "privacy noise", number).normal(0, 0.1 * 0.07, len(start))).float()
        for client in np.flatnonzero(numpy_rng(0, "cohort", number).random(4) < 0.6).tolist():
            model = copy.deepcopy(server)
            plain_loop.train(model, experiment, number, client, frozen, zeros, dict(zeros), zeros, server, None, None)
            delta = parameters_to_vector(model.parameters()).detach() - start
            norms.append(delta.norm().item())
            total += delta * min(1, 0.07 / norms[-1])
        total *= ~parameters_to_vector(frozen.values()) if strategy == "fedpfn" else 1
        vector_to_parameters(start + total / (0.6 * 4), server.parameters())
    assert min(norms) < 0.07 < max(norms)
    torch.testing.assert_close(toys.weights(result), dict(server.state_dict()))
    assert [line["epsilon"] for line in result.metrics] == [epsilon(0.1, 0.6, number, 1e-5) for number in (1, 2, 3)]


@pytest.mark.parametrize("case", CASES)
def test_contract(tmp_path, case):
    settings = PRIVATE | CASES[case]
    before = toys.weights(toys.run(tmp_path / "parts", settings, {"rounds": 2, "engine.lanes": 3}))
    resumed = toys.run(tmp_path / "parts", settings, {"engine.workers": 2}, resume=True)
    toys.assert_same(toys.run(tmp_path / "whole", settings), resumed)
    after = toys.weights(resumed)
    for name, frozen in FedPFN().mask(3).frozen(before).items():
        assert torch.equal(toys.bits(before[name]) == toys.bits(after[name]), frozen)


@pytest.mark.parametrize("settings", [CASES["adaptive"], CASES["uploads"], LORA], ids=["adaptive", "uploads", "lora"])
def test_one_client_moves_a_whole_round_by_just_the_clip(tmp_path, monkeypatch, settings):
    """It would be more if that client's presence changed another's steps, dropout, batches or upload."""
    if settings is LORA:
        pytest.importorskip("peft")

    def after(cohort):
        monkeypatch.setattr(PoissonSampler, "sample", lambda *_: cohort)
        changes = {"rounds": 1, "privacy.clip": 0.002, "privacy.count_noise": None}
        return toys.weights(toys.run(tmp_path / str(cohort), PRIVATE, settings, changes))

    everyone = after([0, 1, 2, 3])
    for cohort in ([1, 2, 3], [0, 1, 3]):
        moved = torch.cat([(everyone[name] - tensor).ravel() for name, tensor in after(cohort).items()])
        assert 0.6 * 4 * moved.norm().item() == pytest.approx(0.002, rel=1e-3)
    if settings is LORA:
        first = Experiment(toys.config(PRIVATE, LORA)).seeded_model().state_dict()
        changed = {name for name in first if not first[name].equal(everyone[name])}
        assert changed == {name for name in first if "lora_B" in name or name.startswith("head")}


def test_a_reply_that_is_not_finite_counts_as_no_reply(tmp_path, monkeypatch):
    settings = PRIVATE | ADAPTIVE | {"local.name": f"{PARTS}:Broken", "local.args.only": 1, "strategy.fraction": 1}
    rejected = toys.run(tmp_path / "rejected", settings)
    assert [line["clients"] for line in rejected.metrics] == [3, 3, 3]
    monkeypatch.setattr(PoissonSampler, "sample", lambda *_: [0, 2, 3])
    assert toys.run(tmp_path / "absent", settings).model_path.read_bytes() == rejected.model_path.read_bytes()


def test_captured_lanes_give_an_eager_steps_bytes(tmp_path, card):
    settings = PRIVATE | CASES["adaptive"] | {"engine.device": "cuda", "engine.workers": "auto"}
    toys.run(tmp_path / "captured", settings, {"rounds": 2})
    captured = toys.run(tmp_path / "captured", settings, resume=True)
    assert captured.summary["hardware"]["captured"]
    toys.assert_same(captured, toys.run(tmp_path / "eager", settings, {"engine.capture": False, "engine.lanes": 1}))
    if card:
        on_cpu = toys.run(tmp_path / "cpu", PRIVATE, CASES["adaptive"])
        torch.testing.assert_close(toys.weights(captured), toys.weights(on_cpu), rtol=1e-3, atol=1e-4)


def test_rounds_without_a_good_reply_all_look_alike(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("secrets.token_bytes", bytes)
    # FedACG's look-ahead and the server's momentum must go on too.
    common = SECRET | {"strategy.aggregator": "fedavgm", "local.name": ["fedacg", f"{PARTS}:Broken"]}

    def with_cohort(cohort, *changes):
        monkeypatch.setattr(PoissonSampler, "sample", lambda *_: cohort)
        return toys.run(tmp_path / str([cohort, len(changes)]), common, *changes)

    empty, not_finite = with_cohort([]), with_cohort([1, 2])
    assert all(line["update_norm"] > 0.2 and line["epsilon"] for line in empty.metrics)
    toys.assert_same(empty, not_finite)
    assert empty.summary == not_finite.summary
    assert "Round 1: at least one client was left out: its update is not finite" in caplog.messages
    # On public data nothing is hidden, so the run says that it diverged.
    assert "barrier" not in with_cohort([], PRIVATE, {"barrier.every": 1}).metrics[-1]
    with pytest.raises(DivergedError):
        with_cohort([1, 2], PRIVATE)


def test_secret_noise_differs_between_runs_and_a_resume_is_exact(tmp_path):
    settings = SECRET | CASES["adaptive"] | {"strategy.dropout": 0.2}
    first, other = (toys.run(tmp_path / name, settings, {"rounds": 1}) for name in ("first", "other"))
    free = ~FedPFN().mask(1).frozen(toys.weights(first))["fc1.weight"]
    assert (toys.weights(first)["fc1.weight"] != toys.weights(other)["fc1.weight"])[free].all()
    secrets = [read_checkpoint(run.path / "checkpoint.safetensors").parts for run in (first, other)]
    assert not secrets[0]["sampler/secret"]["bytes"].equal(secrets[1]["sampler/secret"]["bytes"])
    shutil.copytree(first.path, tmp_path / "copy")
    toys.run(tmp_path / "copy", settings, {"rounds": 2}, resume=True)
    toys.assert_same(*(toys.run(tmp_path / name, settings, resume=True) for name in ("first", "copy")))


@pytest.mark.filterwarnings("ignore:the data has no test split")
def test_a_secret_run_logs_only_what_the_guarantee_covers(tmp_path):
    covered = {"round", "lr", "epsilon", "noise_multiplier", "clip", "update_norm"}
    busy = CASES["uploads"] | {"strategy.dropout": 0.3, "eval.ema": 0.5, "barrier.every": 1}
    with pytest.warns(UserWarning, match=r"\[barrier\] does nothing under"):
        result = toys.run(tmp_path / "images", SECRET, busy)
    assert all(line.keys() == covered | {"loss", "accuracy", "ema_loss", "ema_accuracy"} for line in result.metrics)
    assert not (result.path / "partition.json").exists() and "lanes" not in result.summary["hardware"]

    # Random labels are scored on the training examples.
    result = toys.run(tmp_path / "stream", SECRET, {"stream.name": "random-label", "rounds": 1})
    assert result.metrics[0].keys() == covered | {"task", "task_end"}
    assert closing_lines(result)[-1].startswith("Keep checkpoint.safetensors and state/ secret")


@pytest.mark.filterwarnings("ignore:the data has no test split", "ignore:.*texts were cut")
@pytest.mark.parametrize("kind", ["classes", "regression", "text"])
def test_a_secret_runs_files_tell_of_the_clients_only_through_the_model(tmp_path, monkeypatch, kind):
    # With no client in any round and one secret, the model is the same, so every other file must be too.
    monkeypatch.setattr("secrets.token_bytes", bytes)
    monkeypatch.setattr(PoissonSampler, "sample", lambda *_: [])
    config = {key: value for key, value in toys.BASE.items() if not key.startswith(("partition.", "barrier."))}
    config |= {"data.name": "table", "data.root": str(tmp_path / "rows.csv"), "partition.name": "natural"}
    config |= {"data.task": "regression"} if kind == "regression" else {"data.classes": [0, 1]}
    config |= SECRET | {"rounds": 1, "output.report": kind == "classes"}
    if kind == "text":
        config |= texts.GPT | {"data.text_column": "a", "data.alphabet": "0123456789.", "data.context": 4}
        del config["data.normalize"]

    def files(names, rows, scale):
        lines = [f"{who},{scale * at / 7},{at % scale % 2}\n" for who in names for at in range(rows)]
        (tmp_path / "rows.csv").write_text("client,a,label\n" + "".join(lines))
        folder = fedalign.run(fedalign.load_config(config), out=tmp_path / "run").path
        found = {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        shutil.rmtree(folder)
        del found["checkpoint.safetensors"]
        return found

    first = files(["alice", "bob", "carol"], 10, 2)
    assert first.keys() >= {"config.toml", "metrics.jsonl", "summary.json", "model.json", "model.safetensors"}
    assert first == files(["dave", "erin", "frank"], 17, 3)


def test_secret_noise_is_never_used_again_on_another_partition(tmp_path, monkeypatch):
    toys.run(tmp_path, SECRET, {"rounds": 1})
    counts = Federation.class_counts
    monkeypatch.setattr(Federation, "class_counts", lambda federation, task: counts(federation, task)[::-1])
    with pytest.raises(InputError, match="partition has changed"):
        toys.run(tmp_path, SECRET, resume=True)


def test_an_aggregator_of_the_users_gets_the_noisy_mean_alone(tmp_path):
    own = toys.run(tmp_path / "own", PRIVATE, {"strategy.aggregator": f"{PARTS}:Prying"})
    toys.assert_same(own, toys.run(tmp_path / "mean", PRIVATE))


def test_a_target_is_met_and_the_run_cannot_be_extended(tmp_path):
    result = toys.run(tmp_path, TARGET)
    assert 2.99 < result.metrics[-1]["epsilon"] == result.summary["epsilon"] <= 3
    files = {file: file.read_bytes() for file in tmp_path.iterdir() if file.name != ".lock"}
    with pytest.raises(InputError, match=r"cannot extend .* privacy\.epsilon = 3 in 3 rounds"):
        fedalign.run(tmp_path, {"rounds": 4}, resume=True)
    with pytest.raises(InputError, match=r"privacy\.epsilon was 3\.0 and is now 4\.0"):
        toys.run(tmp_path, TARGET, {"rounds": 4, "privacy.epsilon": 4}, resume=True)
    assert files == {file: file.read_bytes() for file in files}


def test_an_interrupted_run_resumes_with_the_noise_that_it_began_with(tmp_path, monkeypatch):
    def interrupt(progress, line):
        raise KeyboardInterrupt

    whole, folder = toys.run(tmp_path / "whole", TARGET), tmp_path / "parts"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fedalign.simulation.app.RoundProgress.round_done", interrupt)
        toys.run(folder, TARGET, {"output.checkpoint_seconds": 0})
    logged = (folder / "metrics.jsonl").read_text()
    (folder / "metrics.jsonl").write_text(json.dumps(json.loads(logged) | {"noise_multiplier": 0.1}) + "\n")
    with pytest.raises(InputError, match=r"its noise multiplier was 0\.1"):
        toys.run(folder, TARGET, resume=True)
    (folder / "metrics.jsonl").write_text(logged)
    toys.assert_same(whole, toys.run(folder, TARGET, resume=True))
