"""What codecs, stragglers and attacks promise, with BatchNorm, a mask, unequal clients and partial participation."""

import pytest
import torch

from fedalign.config.uploads import ATTACKS, CODECS
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.strategies import FedPFN
from tests import toys
from tests.training.test_captured import CUDA, counted_read_backs, eagerly

COMMON = {"model.name": "tests.toys:normalised_convnet", "strategy.name": "fedpfn", "strategy.fraction": 0.75}
CASES = {
    "quantise": {"upload.name": "quantise", "stragglers.share": 0.5, "local.name": "fednova"},
    "top-k": {"upload.name": "top-k", "upload.share": 0.2, "local.name": "moon"},
    "label-flip": {"attack.name": "label-flip", "attack.share": 0.5, "upload.name": "tests.uploads.parts:RandomK"},
    "sign-flip": {"attack.name": "sign-flip", "strategy.aggregator": "fedavgm"},
    "alie": {"attack.name": "alie", "local.name": "feddyn"},
}


def test_none_is_left_out():
    assert CASES.keys() == {*CODECS, *ATTACKS}


def parts(run):
    return read_checkpoint(run.path / "checkpoint.safetensors").parts


@pytest.mark.parametrize("case", CASES)
def test_engines_lanes_and_a_resume_agree_and_frozen_weights_keep_their_bits(tmp_path, case):
    settings = COMMON | CASES[case]
    whole = toys.run(tmp_path / "whole", settings)
    before = toys.weights(toys.run(tmp_path / "parts", settings, {"rounds": 2, "engine.lanes": 3}))
    resumed = toys.run(tmp_path / "parts", settings, {"engine.workers": 2}, resume=True)
    toys.assert_same(whole, resumed)
    torch.testing.assert_close(parts(whole), parts(resumed), rtol=0, atol=0)
    after = toys.weights(resumed)
    frozen = FedPFN().mask(3).frozen({key: one for key, one in before.items() if key.endswith(("weight", "bias"))})
    assert all(torch.equal(toys.bits(before[key])[mask], toys.bits(after[key])[mask]) for key, mask in frozen.items())
    assert any((after[key] != before[key]).any() for key in frozen)


@pytest.mark.parametrize("case", ["quantise", "top-k", "label-flip"])
def test_captured_lanes_give_an_eager_steps_bytes(tmp_path, card, case):
    settings = (
        COMMON | CUDA | CASES[case] | {"client.epochs": 1} | ({"attack.name": "alie"} if case == "quantise" else {})
    )
    captured = toys.run(tmp_path / "captured", settings)
    used = captured.summary["hardware"]
    assert (used["device"], used["captured"], used["lanes"]) == ("cuda", True, 3)
    toys.assert_same(captured, eagerly(tmp_path / "eager", settings))


def test_a_codec_reads_the_gpu_back_for_no_single_client(tmp_path, simulated, monkeypatch):
    counts = counted_read_backs(simulated, monkeypatch)
    for clients, upload in enumerate(["none", "quantise", "top-k"], start=2):
        settings = {"strategy.name": "fedpfn", "upload.name": upload, "partition.clients": clients}
        toys.run(tmp_path / upload, CUDA, settings, {"client.steps": 1, "engine.capture": False})
    # One more tells whether all of top-k's residuals are finite.
    assert counts[1][0] == counts[3][0] == counts[5][0] - 1
