"""FedBuff and FedAsync against plain loops, and against the cases in which they are something simpler."""

from statistics import fmean

import pytest
import torch

from fedalign.runs.checkpoint import read_checkpoint
from tests import toys
from tests.protocols.plain_loops import plain_asynchronous

BUSY = {"partition.clients": 8, "strategy.fraction": 0.5, "rounds": 6}
FEDBUFF = {"protocol.name": "fedbuff", "protocol.buffer": 2}


@pytest.mark.parametrize("strategy", ["fedavg", "fedpfn"])
@pytest.mark.parametrize("protocol", [FEDBUFF, {"protocol.name": "fedasync"}], ids=["fedbuff", "fedasync"])
def test_the_model_the_clock_and_the_staleness_are_a_plain_loops(tmp_path, protocol, strategy):
    settings = BUSY | protocol | {"strategy.name": strategy}
    result, (model, log) = toys.run(tmp_path, settings), plain_asynchronous(toys.config(settings))
    torch.testing.assert_close(toys.weights(result), model)
    assert [line["clock"] for line in result.metrics] == pytest.approx([time for time, _ in log])
    logged = [(line["staleness"], line["max_staleness"]) for line in result.metrics]
    assert logged == [(fmean(staleness), max(staleness)) for _, staleness in log]
    assert max(logged)[1] >= 2


def test_fedbuff_that_waits_for_every_client_at_work_is_fedavg(tmp_path):
    settings = BUSY | {"model.name": "tests.toys:normalised_convnet", "clock.megabits_up": 0.1, "rounds": 3}
    buffered = toys.run(tmp_path / "fedbuff", settings, FEDBUFF, {"protocol.buffer": 4})
    assert {(line.pop("staleness"), line.pop("max_staleness")) for line in buffered.metrics} == {(0, 0)}
    plain = toys.run(tmp_path / "fedavg", settings)
    assert buffered.model_path.read_bytes() == plain.model_path.read_bytes()
    for key in ("clock", "bytes_up", "bytes_down", "clients"):
        assert [line[key] for line in buffered.metrics] == [line[key] for line in plain.metrics]


def test_fedasync_with_one_client_and_a_rate_of_one_trains_alone(tmp_path):
    alone = {"partition.clients": 1}
    mixed = toys.run(tmp_path / "fedasync", alone, {"protocol.name": "fedasync", "protocol.mixing_rate": 1})
    assert mixed.model_path.read_bytes() == toys.run(tmp_path / "alone", alone).model_path.read_bytes()


def test_stale_updates_keep_a_variance_positive(tmp_path):
    # Each client takes the variance from 1 to nearly 0, and four such deltas would sum to far under 0.
    settings = {"model.name": "tests.toys:normalised_convnet", "protocol.staleness_power": 0, "client.steps": 15}
    result = toys.run(tmp_path, FEDBUFF, settings, {"protocol.buffer": 1, "clock.spread": 0, "rounds": 2})
    variances = toys.weights(result)["1.running_var"]
    assert 0 < variances.min() < 0.5


@pytest.mark.parametrize("megabytes", [0.001, 100])
def test_only_the_clients_at_work_are_stored(tmp_path, megabytes):
    settings = {"partition.name": "iid", "partition.clients": 40, "strategy.fraction": 0.125, "rounds": 10}
    toys.run(tmp_path, FEDBUFF, settings, {"engine.state_mb": megabytes})
    held = [key for key in read_checkpoint(tmp_path / "checkpoint.safetensors").under("protocol") if key.isdecimal()]
    files = list((tmp_path / "state" / "protocol").glob("*"))
    assert (len(held), len(files)) == ((3, 0) if megabytes > 1 else (0, 3))


def test_a_round_whose_new_clients_all_drop_out_makes_no_step(tmp_path):
    settings = BUSY | {"protocol.name": "fedasync", "strategy.dropout": 0.6, "rounds": 12}
    lines = toys.run(tmp_path, settings).metrics
    empty = [number for number, line in enumerate(lines) if number and not line["clients"]]
    assert empty
    for number in empty:
        assert (lines[number]["clock"], lines[number]["update_norm"]) == (lines[number - 1]["clock"], 0)
        assert "staleness" not in lines[number]
