"""What every protocol promises, with BatchNorm, a mask, a clock and unequal clients; and what each refuses."""

from dataclasses import replace

import pytest
import torch

from fedalign.config.protocol import PROTOCOLS
from fedalign.errors import InputError
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.strategies import FedPFN, Protocol
from tests import toys
from tests.strategies.test_masked import initial
from tests.training.test_captured import CUDA, eagerly

COMMON = {"model.name": "tests.toys:normalised_convnet", "strategy.name": "fedpfn", "clock.megabits_up": 0.5}
CASES = {
    "sync": {"strategy.fraction": 0.75},
    "fedbuff": {"protocol.buffer": 2, "strategy.aggregator": "fedavgm", "upload.name": "top-k", "barrier.every": 3},
    "fedasync": {"strategy.fraction": 0.75, "local.name": "moon", "stragglers.share": 0.5},
    "gossip": {"protocol.rescale": True, "strategy.fraction": 0.75, "barrier.every": 3},
}


def case(name):
    return COMMON | CASES[name] | {"protocol.name": name}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_workers_lanes_the_disk_and_a_resume_change_nothing(tmp_path, name):
    whole = toys.run(tmp_path / "whole", case(name), {"rounds": 4})
    toys.run(tmp_path / "parts", case(name), {"engine.lanes": 3, "engine.state_mb": 0.001})
    in_flight = list((tmp_path / "parts" / "state" / "protocol").glob("*"))
    assert len(in_flight) == {"sync": 0, "fedbuff": 2, "fedasync": 2, "gossip": 4}[name]
    toys.assert_same(whole, toys.run(tmp_path / "parts", case(name), {"rounds": 4, "engine.workers": 2}, resume=True))


@pytest.mark.parametrize("name", list(PROTOCOLS)[1:])
def test_frozen_weights_keep_their_bits_and_do_not_travel(tmp_path, name):
    settings = {"protocol.name": name, "strategy.name": "fedpfn", "strategy.mask_every": 0, "strategy.mask_ratio": 0.7}
    settings |= {"fedbuff": {"protocol.buffer": 2}, "gossip": {"protocol.rescale": True}}.get(name, {})
    result, first = toys.run(tmp_path, settings), initial()
    frozen = FedPFN(mask_ratio=0.7).mask(1).frozen(first)
    nodes = read_checkpoint(tmp_path / "checkpoint.safetensors").under("protocol") if name == "gossip" else {}
    for model in (toys.weights(result), *nodes.values()):
        assert all(
            torch.equal(toys.bits(first[key])[mask], toys.bits(model[key])[mask]) for key, mask in frozen.items()
        )
        assert (model["fc1.weight"] != first["fc1.weight"])[~frozen["fc1.weight"]].all()
    # An array has a header of 128 bytes. The free entries travel as one array.
    whole = sum(128 + 4 * tensor.numel() for tensor in first.values())
    free = 128 + 4 * sum(int((~mask).sum()) for mask in frozen.values())
    expected = {
        "fedbuff": [(4 * whole, 2 * free), (2 * whole, 2 * free), (2 * whole, 2 * free)],
        "fedasync": [(4 * whole, free), (whole, free), (whole, free)],
        "gossip": [(8 * free, 8 * free)] * 3,
    }
    assert [(line["bytes_down"], line["bytes_up"]) for line in result.metrics] == expected[name]


@pytest.mark.parametrize("name", ["fedbuff", "gossip"])
def test_captured_lanes_give_an_eager_steps_bytes(tmp_path, card, name):
    settings = case(name) | CUDA | {"client.epochs": 1, "barrier.every": 0, "rounds": 2, "engine.state_mb": 0.001}
    captured = toys.run(tmp_path / "captured", settings)
    assert captured.summary["hardware"]["captured"]
    toys.assert_same(captured, eagerly(tmp_path / "eager", settings))


@pytest.mark.parametrize("name", ["fedasync", "gossip"])
def test_tied_weights_stay_tied_and_an_infinite_buffer_stays(tmp_path, name):
    settings = {"protocol.name": name, "model.name": "tests.toys:Awkward", "rounds": 2}
    model = toys.weights(toys.run(tmp_path, settings, {"protocol.rescale": True} if name == "gossip" else {}))
    assert torch.equal(model["first.weight"], model["second.weight"])
    assert model["floor"] == -torch.inf


class Deadline(Protocol):
    """Ends each round after `seconds`, without the clients that are late."""

    needs_clock = True

    def __init__(self, seconds):
        self.seconds = seconds

    def deliver(self, current, updates):
        current.ended = current.number * self.seconds
        return (replace(update) for update in updates if current.arrival(update.client) <= current.ended)


def test_a_protocol_by_path_gets_its_arguments_and_the_clock(tmp_path):
    settings = {"protocol.name": f"{__name__}:Deadline", "protocol.args": {"seconds": 1e-3}}
    late = toys.run(tmp_path / "late", settings)
    assert [line["clock"] for line in late.metrics] == pytest.approx([1e-3, 2e-3, 3e-3])
    torch.testing.assert_close(toys.weights(late), dict(initial()), rtol=0, atol=0)
    in_time = toys.run(tmp_path / "in-time", settings, {"protocol.args": {"seconds": 1e3}})
    assert in_time.model_path.read_bytes() == toys.run(tmp_path / "sync").model_path.read_bytes()


PRIVATE = {"privacy.noise_multiplier": 1.0, "privacy.clip": 1.0, "data.normalize": False}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fedbuff", {}, "protocol.buffer is 5, and strategy.fraction puts 4 client"),
        ("fedbuff", {"local.name": "scaffold"}, '"scaffold" has a server half'),
        ("fedbuff", {"client.independent_init": True}, "client.independent_init"),
        ("fedbuff", {"strategy.aggregator": "regmean"}, '"regmean" needs clients that start from one model'),
        ("fedasync", {"strategy.aggregator": "median"}, "nothing for strategy.aggregator"),
        ("fedasync", {"strategy.min_replies": 2}, "strategy.min_replies is 2"),
        ("fedasync", {"attack.name": "alie"}, 'attack.name = "alie"'),
        ("fedasync", {"strategy.name": "fedper"}, "personal models"),
        ("fedasync", {"reset.name": "head"}, 'reset.name = "head"'),
        ("fedasync", PRIVATE, 'ε covers protocol.name = "sync" alone'),
        ("sync", PRIVATE | {"clock.spread": 1}, r"\[clock\] would write figures of clients"),
        ("gossip", {"strategy.name": "centralised"}, "needs clients"),
        ("gossip", {"strategy.aggregator": "fedadam"}, "no server to aggregate"),
        ("gossip", {"strategy.aggregator": "matched", "strategy.name": "fedpfn"}, "a neighbour's frozen entries"),
        ("gossip", {"upload.name": "quantise"}, 'upload.name = "quantise"'),
        ("gossip", {"eval.ema": 0.9}, "eval.ema"),
        ("gossip", {"client.independent_init": True, "strategy.dropout": 0.1}, "needs every node in round 1"),
        ("tests.toys:Awkward", {}, "not a subclass of fedalign.strategies.Protocol"),
        (f"{__name__}:Deadline", {}, "cannot make Deadline"),
        (f"{__name__}:Deadline", {"protocol.buffer": 2}, "protocol.buffer does nothing"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_by_name(tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path / "run", {"protocol.name": name}, settings)
    assert not (tmp_path / "run").exists()
