"""Whole private runs: a plain loop, the contract, faults and extensions."""

import copy
import json

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fedalign
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies import FedPFN
from fedalign.strategies.privacy.accounting import epsilon
from fedalign.strategies.privacy.mechanism import PrivateMean
from tests import toys
from tests.privacy.parts import ADAPTIVE, PRIVATE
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


@pytest.mark.filterwarnings("ignore:model.lora_rank freezes")
@pytest.mark.parametrize("settings", [CASES["adaptive"], CASES["uploads"], LORA], ids=["adaptive", "uploads", "lora"])
def test_one_client_moves_a_whole_round_by_just_the_clip(tmp_path, monkeypatch, settings):
    """It would be more if that client's presence changed another's steps, dropout, batches or upload."""
    if settings is LORA:
        pytest.importorskip("peft")

    def after(cohort):
        monkeypatch.setattr(PrivateMean, "sample", lambda private, number: cohort)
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
    monkeypatch.setattr(PrivateMean, "sample", lambda private, number: [0, 2, 3])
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


def test_rounds_without_a_good_reply_all_look_alike(tmp_path):
    # FedACG's look-ahead and the server's momentum must go on too, and a barrier has no client to measure.
    common = PRIVATE | {"strategy.aggregator": "fedavgm", "barrier.every": 1, "strategy.fraction": 0.3, "rounds": 4}
    common |= {"local.name": ["fedacg", f"{PARTS}:Broken"]}
    not_finite = toys.run(tmp_path / "nan", common)
    assert [len(line.get("rejected", [])) for line in not_finite.metrics] == [0, 0, 1, 2]
    assert all(line["update_norm"] > 0.5 and line["epsilon"] for line in not_finite.metrics)
    # With more clients at a lower rate, the same noise meets other cohorts.
    other = toys.run(tmp_path / "other", common, {"partition.clients": 12, "strategy.fraction": 0.1})
    assert [bool(line.get("rejected")) for line in other.metrics] != [False, False, True, True]
    torch.testing.assert_close(toys.weights(other), toys.weights(not_finite))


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
        patch.setattr("fedalign.simulation.progress.RoundProgress.round_done", interrupt)
        toys.run(folder, TARGET, {"output.checkpoint_seconds": 0})
    logged = (folder / "metrics.jsonl").read_text()
    (folder / "metrics.jsonl").write_text(json.dumps(json.loads(logged) | {"noise_multiplier": 0.1}) + "\n")
    with pytest.raises(InputError, match=r"its noise multiplier was 0\.1"):
        toys.run(folder, TARGET, resume=True)
    (folder / "metrics.jsonl").write_text(logged)
    toys.assert_same(whole, toys.run(folder, TARGET, resume=True))
