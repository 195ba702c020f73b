import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedalign.config.model import MODELS
from fedalign.errors import InputError
from tests.neurons.nets import built_in, outputs
from tests.resets.rig import Rig, counts, one_layer


@pytest.mark.parametrize("norm", ["none", "batch"])
@pytest.mark.parametrize("name", MODELS)
def test_recycling_dead_units_leaves_the_function_unchanged(name, norm):
    rig = Rig(lambda: built_in(name, norm=norm), {"name": "redo", "redo.tau": 0})
    groups = rig.neurons.groups
    for group in groups:
        for site in group.affine:
            rig.state[site.bias][1] = -1e3
    outcome = rig.apply()
    assert outcome.units_reset >= len(groups) == len(outcome.details["redo"]["units"])
    for site in (site for group in groups for site in group.affine):
        assert outcome.state[site.bias][1] == 0
    torch.testing.assert_close(outputs(rig.model, outcome.state, rig.inputs), outputs(rig.model, rig.state, rig.inputs))


def test_recycling_entry_by_entry():
    def make():
        hidden = [nn.Conv2d(3, 3, 17), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 4), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(4, 2))

    rig = Rig(make, {"name": "redo"})
    rig.state["6.weight"][:, 2] = 0
    before = {name: tensor.clone() for name, tensor in rig.state.items()}
    sums = {"examples": torch.ones(1), "fired/0": torch.ones(3), "fired/4": torch.ones(4)}
    outcome = rig.apply(1, sums | {"magnitude/0": torch.tensor([1, 0, 1]), "magnitude/4": torch.tensor([1, 1, 0, 1])})
    torch.testing.assert_close(dict(rig.state), before, rtol=0, atol=0)

    expected = {name: torch.zeros_like(tensor, dtype=torch.bool) for name, tensor in rig.model.named_parameters()}
    for name in ("0.weight", "0.bias", "1.weight", "1.bias"):
        expected[name][1] = True
    expected["4.weight"][:, 4:8] = expected["4.weight"][2] = expected["4.bias"][2] = expected["6.weight"][:, 2] = True
    for name, mask in expected.items():
        assert torch.equal(outcome.state[name][~mask], before[name][~mask])
    del expected["6.bias"]
    torch.testing.assert_close(outcome.cleared, expected)

    new = outcome.state
    assert [new[f"1.{key}"][1] for key in ("weight", "bias", "running_mean", "running_var")] == [1, 0, 0, 1]
    assert new["0.bias"][1] == new["4.bias"][2] == 0 and not new["4.weight"][:, 4:8].any()
    drawn = new["4.weight"][2, :4]
    assert drawn.all() and drawn.abs().max() <= 12**-0.5 and (drawn != before["4.weight"][2, :4]).all()
    assert (drawn != rig.initial["4.weight"][2, :4]).all()
    assert outcome.units_reset == 2


@pytest.mark.parametrize("norm", ["none", "batch", "group"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet20"])
def test_interpolate_at_one_leaves_the_function_unchanged(name, norm):
    options = {"weight": 1, "fraction": 0.7}
    rig = Rig(lambda: built_in(name, norm=norm, width=8), {"name": "interpolate", "interpolate": options})
    outcome = rig.apply()
    assert all(not torch.equal(outcome.state[key], rig.state[key]) for key in outcome.cleared)
    assert len(outcome.details["interpolate"]["units"]) == len(rig.neurons.groups)
    torch.testing.assert_close(outputs(rig.model, outcome.state, rig.inputs), outputs(rig.model, rig.state, rig.inputs))


@given(st.integers(3, 12), st.integers(1, 3), st.integers(0, 99))
def test_interpolate_at_a_half_makes_no_twins_and_loses_no_rank(chosen, permutations, seed):
    options = {"fraction": chosen / 12, "permutations": permutations}
    rig = Rig(lambda: one_layer(12), {"name": "interpolate", "interpolate": options}, seed=seed)
    rig.state["1.weight"].copy_(torch.eye(12, 972))
    outcome = rig.apply(1, counts(magnitude=list(range(12, 0, -1))))
    mixing, moved = outcome.state["1.weight"][:, :12], chosen - 1 + chosen % 2
    assert torch.pdist(mixing).min() > 0.1 and torch.linalg.matrix_rank(mixing) == 12
    assert mixing.diag().tolist() == [0.5] * moved + [1] * (12 - moved) and outcome.units_reset == moved
    torch.testing.assert_close(outcome.state["3.weight"], rig.state["3.weight"] @ mixing.T)


def test_interpolate_names_a_layer_that_it_skips_and_refuses_to_skip_all():
    def two_layers():
        return nn.Sequential(*one_layer(10)[:3], nn.Linear(10, 15), nn.ReLU(), nn.Linear(15, 2))

    with pytest.warns(UserWarning, match="will do nothing in 1: reset.interpolate.fraction"):
        outcome = Rig(two_layers, {"name": "interpolate"}).apply()
    assert (outcome.units_reset, outcome.details["interpolate"]["skipped"]) == (3, ["1"])
    for reset in ({"name": "interpolate"}, {"name": "cbp", "cbp.action": "interpolate"}):
        with pytest.raises(InputError, match=r"would do nothing in any layer.*fraction"):
            Rig(lambda: one_layer(10), reset)


def test_restore_and_noise():
    sums = counts(magnitude=[1.0, 0.0, 1.0, 1.0])
    rig = Rig(one_layer, {"name": "redo", "redo.action": "restore"})
    state = rig.apply(1, sums).state
    assert torch.equal(state["1.weight"][1], rig.initial["1.weight"][1])
    assert torch.equal(state["3.weight"][:, 1], rig.initial["3.weight"][:, 1])
    assert torch.equal(state["1.weight"][0], rig.state["1.weight"][0])
    rig = Rig(one_layer, {"name": "redo", "redo": {"action": "noise", "noise": 0.3}})
    change = rig.apply(1, sums).state["1.weight"] - rig.state["1.weight"]
    assert change.std(1).tolist() == pytest.approx([0, 0.3, 0, 0], rel=0.1)


def test_shrink_and_perturb():
    def make():
        return built_in("mlp", norm="batch")

    fresh = Rig(make, {"name": "shrink-perturb", "shrink-perturb": {"shrink": 0, "perturb": 1}}).apply().state
    rig = Rig(make, {"name": "shrink-perturb"})
    outcome = rig.apply()
    assert fresh["fc1.weight"].std() == pytest.approx((3 * 972) ** -0.5, rel=0.05)
    for name, _ in rig.model.named_parameters():
        torch.testing.assert_close(outcome.state[name], 0.8 * rig.state[name] + 0.2 * fresh[name])
        assert outcome.cleared[name].all()
    assert torch.equal(outcome.state["fc_norm1.running_var"], rig.state["fc_norm1.running_var"])


def test_head_reset_redraws_the_classifier_alone():
    rig = Rig(lambda: built_in("cnn"), {"name": "head"})
    outcome = rig.apply()
    changed = [name for name in rig.state if (outcome.state[name] != rig.state[name]).any()]
    assert changed == list(outcome.cleared) == ["head.weight", "head.bias"] and outcome.units_reset == 5


def test_recycling_a_crelu_unit_cuts_both_of_its_halves():
    rig = Rig(lambda: built_in("mlp", activation="crelu", depth=1), {"name": "redo"})
    rig.state["fc1.weight"][2] = rig.state["fc1.bias"][2] = 0
    assert (rig.apply().state["head.weight"] == 0).all(0).nonzero().flatten().tolist() == [2, 8]


@pytest.mark.parametrize("transfers", [True, False])
def test_cbp_can_keep_the_next_layers_mean_input(transfers):
    options = {"fraction": 0.5, "maturity": 1, "select": "top", "transfer_mean": transfers}
    rig = Rig(lambda: one_layer(8), {"name": "cbp", "cbp": options})
    outcome, before = rig.apply(), rig.model(rig.inputs)
    rig.model.load_state_dict(outcome.state)
    after = rig.model(rig.inputs)
    assert outcome.units_reset == 4 and not torch.allclose(after, before, atol=1e-3)
    assert torch.allclose(after.mean(0), before.mean(0), atol=1e-5) == transfers


def test_cbp_refuses_to_transfer_a_mean_where_no_layer_can_take_it():
    def unbiased():
        return nn.Sequential(*one_layer()[:3], nn.Linear(4, 2, bias=False))

    with pytest.raises(InputError, match=r"transfer_mean would do nothing in any layer \(1\): it needs ReLU units"):
        Rig(unbiased, {"name": "cbp", "cbp.transfer_mean": True})
