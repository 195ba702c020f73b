import pytest
import torch

from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from tests import toys

# With tanh and weight decay, every weight that may move does.
PFN = {"strategy.name": "fedpfn", "output.keep_clients": True, "model.activation": "tanh", "client.weight_decay": 0.1}


def unmoved(before, after):
    return torch.cat([(toys.bits(before[name]) == toys.bits(after[name])).flatten() for name in sorted(before)])


def initial(*changes):
    return Experiment(toys.config(*changes)).seeded_model().state_dict()


def test_a_ratio_of_zero_is_fedavg(tmp_path):
    masked = toys.run(tmp_path / "a", {"strategy.name": "fedpfn", "strategy.mask_ratio": 0.0})
    assert masked.model_path.read_bytes() == toys.run(tmp_path / "b").model_path.read_bytes()


def test_a_rounds_clients_share_one_mask_and_the_next_round_has_another(tmp_path):
    before, masks = initial(PFN), []
    for rounds in (1, 2):
        result = toys.run(tmp_path, PFN, {"rounds": rounds}, resume=True)
        masks.append(unmoved(before, toys.weights(result)))
        assert masks[-1].float().mean().item() == pytest.approx(0.4, abs=0.06)
        clients = toys.client_weights(result)
        assert len(clients) == 4
        assert all(torch.equal(unmoved(before, state), masks[-1]) for state in clients.values())
        before = toys.weights(result)
    assert (masks[0] & masks[1]).float().mean().item() == pytest.approx(0.16, abs=0.05)


def test_under_fedpnu_every_weight_trains(tmp_path):
    result = toys.run(tmp_path, PFN, {"strategy.name": "fedpnu", "rounds": 1, "client.steps": 4})
    assert not unmoved(initial(PFN), toys.weights(result)).any()


def test_pruning_zeroes_the_weights_that_a_fixed_mask_holds(tmp_path):
    fixed = PFN | {"strategy.mask_every": 0}
    held = unmoved(initial(PFN), toys.weights(toys.run(tmp_path / "a", fixed)))
    pruned = toys.weights(toys.run(tmp_path / "b", fixed, {"strategy.prune": True}))
    assert torch.equal(unmoved({name: torch.zeros_like(tensor) for name, tensor in pruned.items()}, pruned), held)


def test_a_mask_on_chosen_layers_leaves_the_others_free(tmp_path):
    before, after = initial(PFN), toys.weights(toys.run(tmp_path, PFN, {"strategy.mask_layers": "fc2", "rounds": 1}))
    assert {name for name in before if (before[name] == after[name]).any()} == {"fc2.weight", "fc2.bias"}
    with pytest.raises(InputError, match="'fc9' matches no parameter"):
        toys.run(tmp_path / "other", PFN, {"strategy.mask_layers": "fc9"})


@pytest.mark.parametrize("strategy", ["fedavg", "fedpfn"])
def test_independent_initialisations_differ_and_fuse_to_their_mean(tmp_path, strategy):
    settings = {"client.independent_init": True, "rounds": 1, "partition.name": "shared", "client.lr": 1e-6}
    result = toys.run(tmp_path, PFN, settings, {"strategy.name": strategy})
    own = torch.stack([state["fc1.weight"] for state in toys.client_weights(result).values()])
    assert (own[0] - own[1]).abs().mean() > 0.05
    torch.testing.assert_close(toys.weights(result)["fc1.weight"], own.mean(0))


@pytest.mark.parametrize("reset", ["snr", "redo", "cbp", "interpolate", "shrink-perturb", "head"])
def test_a_fixed_mask_survives_every_reset(tmp_path, reset):
    settings = {"strategy.name": "fedpfn", "strategy.mask_every": 0, "client.weight_decay": 0.1}
    eager = {"cbp": {"maturity": 1, "fraction": 0.3}, "snr": {"select": "random"}, "redo": {"tau": 0.9}}
    chosen = {"reset.name": reset} | {f"reset.{reset}.{key}": value for key, value in eager.get(reset, {}).items()}
    plain = toys.weights(toys.run(tmp_path / "plain", settings))
    after = toys.weights(toys.run(tmp_path / "reset", settings, chosen))
    assert not unmoved(plain, after).all()
    assert torch.equal(unmoved(initial(), after), unmoved(initial(), plain))


def test_tied_unused_and_untrained_parameters(tmp_path):
    settings = {"model.name": "tests.toys:Awkward", "strategy.name": "fedpfn", "strategy.aggregator": "fedadam"}
    before, after = initial(settings), toys.weights(toys.run(tmp_path, settings))
    assert torch.equal(after["first.weight"], after["second.weight"])
    assert {name for name in before if torch.equal(before[name], after[name])} == {"unused", "conv.bias", "floor"}
