"""What every method promises, with BatchNorm, unequal clients and partial participation."""

import pytest
import torch

from fedalign.config.local import CORRECTIONS
from fedalign.config.training import AGGREGATORS
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.strategies import FedPFN
from tests import toys

FLOWERS = [f"flwr.serverapp.strategy:{name}" for name in ("FedAvgM", "FedAdam", "FedProx", "Krum", "QFedAvg")]
ARGUMENTS = {
    "FedAvgM": {"server_momentum": 0.9},
    "FedProx": {"proximal_mu": 0.1},
    "QFedAvg": {"client_learning_rate": 1},
}
METHODS = [{"local.name": name} for name in ("none", *CORRECTIONS)]
METHODS += [{"strategy.aggregator": name, "strategy.trim": 0.4} for name in AGGREGATORS[1:]]
METHODS += [{"strategy.aggregator": name, "strategy.aggregator_args": ARGUMENTS.get(name[24:], {})} for name in FLOWERS]
METHODS += [{"local.name": "feddyn", "strategy.aggregator": "fedyogi"}]
COMMON = {"model.name": "tests.toys:normalised_convnet", "strategy.name": "fedpfn", "strategy.fraction": 0.75}


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_contract(tmp_path, method):
    folder = tmp_path / "extended"
    before = toys.weights(toys.run(folder, COMMON, method, {"rounds": 2}))
    memory_before = read_checkpoint(folder / "checkpoint.safetensors").parts
    result = toys.run(folder, COMMON, method, resume=True)
    after, memory_after = toys.weights(result), read_checkpoint(folder / "checkpoint.safetensors").parts

    assert [line["clients"] for line in result.metrics] == [3, 3, 3]
    assert after["1.num_batches_tracked"].dtype == torch.int64
    assert after["0.weight"].dtype == torch.float32
    assert (after["1.running_var"] > 0).all()
    assert not (after["1.running_mean"] == before["1.running_mean"]).any()

    parameters = {name: tensor for name, tensor in before.items() if name.endswith(("weight", "bias"))}
    frozen = FedPFN().mask(3).frozen(parameters)
    assert (after["5.weight"] != before["5.weight"])[~frozen["5.weight"]].float().mean() > 0.9
    kept = [(memory_before[key], memory_after[key]) for key in memory_before if "/" in key]
    for old, new in [(before, after), *kept]:
        assert all(torch.equal(old[name][mask], new[name][mask]) for name, mask in frozen.items())

    straight = toys.run(tmp_path / "straight", COMMON, method)
    assert straight.model_path.read_bytes() == result.model_path.read_bytes()


@pytest.mark.parametrize("aggregator", ["fedavgm", "fedadam", FLOWERS[0], FLOWERS[1]])
def test_a_server_optimiser_does_not_undo_a_reset(tmp_path, aggregator):
    settings = {"strategy.aggregator": aggregator, "strategy.aggregator_args": ARGUMENTS.get(aggregator[24:], {})}
    # From round 2 on the clients barely move, so any large step would come from the server's memory.
    settings |= {"reset.name": "head", "local.name": "scaffold", "client.lr_decay": 1e-9}
    before_reset = toys.weights(toys.run(tmp_path, settings, {"rounds": 1}))
    parts = read_checkpoint(tmp_path / "checkpoint.safetensors").parts
    kept = [tensors for key, tensors in parts.items() if "/" in key]
    assert len(kept) >= 6
    assert all(tensors["fc1.weight"].any() and not tensors["head.weight"].any() for tensors in kept)
    after = toys.weights(toys.run(tmp_path, settings, {"rounds": 2}, resume=True))
    assert not torch.allclose(after["head.weight"], before_reset["head.weight"], atol=0.01)
    torch.testing.assert_close(after["head.weight"], parts["model"]["head.weight"], rtol=0, atol=1e-4)


def test_flowers_fedprox_by_path_equals_ours(tmp_path):
    theirs = toys.run(tmp_path / "a", {"strategy.name": FLOWERS[2], "strategy.args": {"proximal_mu": 0.5}})
    ours = toys.run(tmp_path / "b", {"strategy.name": "fedprox", "local.fedprox.mu": 0.5})
    torch.testing.assert_close(toys.weights(theirs), toys.weights(ours))


def test_batchnorm_trains_on_a_batch_of_one(tmp_path):
    settings = {"partition.name": "iid", "client.batch_size": 29, "model.name": "tests.toys:normalised_convnet"}
    result = toys.run(tmp_path, settings, {"rounds": 1})
    assert "rejected" not in result.metrics[0]
    counts = toys.weights(result)
    assert (counts["1.num_batches_tracked"], counts["6.num_batches_tracked"]) == (2, 1)
