"""What every method promises, with BatchNorm, unequal clients and partial participation."""

import pytest
import torch

from fedalign.config.local import LOCAL_METHODS, PERSONAL_METHODS, REGULARIZERS
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.strategies import FedPFN
from tests import toys

LORA = {"model.lora_rank": 2, "model.lora_layers": ["0", "5"]}
LORA_METHODS = ("ffa-lora", "rolora", "flexlora", "fedrot")
# Each method's settings, and those that make it do nothing. SCAFFOLD, FedDyn and FedNova have none.
METHODS = {
    "logit-adjust": ({"local.name": "logit-adjust"}, {"local.logit_adjust.tau": 0}),
    "centre": ({"local.name": "centre"}, {"local.centre.exclude": "*"}),
    "ntd": ({"local.name": "ntd"}, {"local.ntd.beta": 0}),
    "sam": ({"local.name": "sam"}, {"local.sam.rho": 0}),
    "fedacg": ({"local.name": "fedacg"}, {"local.fedacg.momentum": 0, "local.fedacg.mu": 0}),
    "kept-adam": ({"client.keep_optimizer": True, "client.optimizer": "adamw"}, None),
    "ditto": ({"local.name": "ditto"}, None),
    "fedrep": ({"local.name": "fedrep"}, None),
    "fedbabu": ({"local.name": "fedbabu", "local.fedbabu.epochs": 1}, None),
    "power-of-choice": ({"strategy.sampler": "power-of-choice"}, None),
    "ema": ({"eval.ema": 0.7}, {}),
    "matched": ({"strategy.aggregator": "matched"}, {}),
    "regmean": ({"strategy.aggregator": "regmean"}, None),
    "matched-regmean": ({"strategy.aggregator": "matched-regmean"}, None),
    "fedprox": ({"local.name": "fedprox"}, {"local.fedprox.mu": 0}),
    "moon": ({"local.name": "moon"}, {"local.moon.mu": 0}),
    "fednova": ({"local.name": "fednova"}, None),
    "scaffold": ({"local.name": "scaffold"}, None),
    "feddyn": ({"local.name": "feddyn"}, None),
    **{name: ({"local.name": name}, {f"local.{name}.strength": 0}) for name in REGULARIZERS},
    "together": (
        {
            "local.name": [name for name in LOCAL_METHODS if name not in (*LORA_METHODS, *PERSONAL_METHODS, "fednova")],
            "strategy.aggregator": "fedavgm",
        },
        None,
    ),
}
COMMON = {"model.name": "tests.toys:normalised_convnet", "strategy.name": "fedpfn", "strategy.fraction": 0.75}


def test_no_method_is_left_out():
    assert set(LOCAL_METHODS) - {"none"} <= {*METHODS, *LORA_METHODS, "fine-tune"}  # FedBABU fine-tunes too.


@pytest.mark.parametrize("name", METHODS)
def test_engines_lanes_and_a_resume_agree(tmp_path, name):
    settings = COMMON | METHODS[name][0] | {"reset.name": "redo", "reset.redo.tau": 0.8}
    whole = toys.run(tmp_path / "whole", settings)
    toys.run(tmp_path / "parts", settings, {"rounds": 2, "engine.lanes": 3})
    resumed = toys.run(tmp_path / "parts", settings, {"engine.workers": 2}, resume=True)
    # Round 2 was once the last, which lists each client's score.
    resumed.metrics[1].pop("by_client", None)
    toys.assert_same(whole, resumed)
    parts = [read_checkpoint(run.path / "checkpoint.safetensors").parts for run in (whole, resumed)]
    torch.testing.assert_close(*parts, rtol=0, atol=0)


@pytest.mark.parametrize("name", METHODS)
def test_frozen_weights_keep_their_bits(tmp_path, name):
    before = toys.weights(toys.run(tmp_path, COMMON, METHODS[name][0], {"rounds": 2}))
    after = toys.weights(toys.run(tmp_path, COMMON, METHODS[name][0], resume=True))
    frozen = FedPFN().mask(3).frozen({key: one for key, one in before.items() if key.endswith(("weight", "bias"))})
    assert all(torch.equal(toys.bits(before[key])[mask], toys.bits(after[key])[mask]) for key, mask in frozen.items())
    assert (after["5.weight"] != before["5.weight"])[~frozen["5.weight"]].float().mean() > 0.9


@pytest.mark.parametrize("name", [name for name, (_, neutral) in METHODS.items() if neutral is not None])
def test_a_neutral_setting_equals_fedavg(tmp_path, name):
    settings, neutral = METHODS[name]
    common = {"model.norm": "batch", "strategy.fraction": 0.75}
    plain = toys.run(tmp_path / "plain", common).model_path.read_bytes()
    assert toys.run(tmp_path / "neutral", common, settings, neutral).model_path.read_bytes() == plain
    if neutral:
        assert toys.run(tmp_path / "active", common, settings).model_path.read_bytes() != plain


class TestFederatedLora:
    """The same promises, on a model with adapters. The methods that turn an adapter refuse a mask on it."""

    @pytest.fixture(autouse=True)
    def _peft(self):
        pytest.importorskip("peft")

    @pytest.mark.parametrize("name", LORA_METHODS)
    def test_engines_lanes_and_a_resume_agree_under_a_mask(self, tmp_path, name):
        layers = ["8"] if name in ("flexlora", "fedrot") else []
        settings = COMMON | LORA | {"local.name": name, "strategy.mask_layers": layers, "reset.name": "shrink-perturb"}
        whole = toys.run(tmp_path / "whole", settings)
        toys.run(tmp_path / "parts", settings, {"rounds": 2, "engine.lanes": 3})
        start = read_checkpoint(tmp_path / "parts/checkpoint.safetensors").parts["model"]
        resumed = toys.run(tmp_path / "parts", settings, {"engine.workers": 2}, resume=True)
        toys.assert_same(whole, resumed)
        trainable = {key: one for key, one in start.items() if "lora_" in key or key.startswith("8.")}
        frozen, after = FedPFN(mask_layers=layers).mask(3).frozen(trainable), toys.weights(resumed)
        assert all(
            torch.equal(toys.bits(start[key])[mask], toys.bits(after[key])[mask]) for key, mask in frozen.items()
        )
        assert not any(start[key].equal(after[key]) for key in trainable if "lora_B" in key)

    def test_fedrot_at_no_strength_is_plain_lora(self, tmp_path):
        changes = [{}, {"local.name": "fedrot", "local.fedrot.strength": 0}, {"local.name": "fedrot"}]
        runs = [toys.run(tmp_path / str(at), {"model.lora_rank": 2}, one) for at, one in enumerate(changes)]
        plain, neutral, active = (run.model_path.read_bytes() for run in runs)
        assert plain == neutral != active
