import json

import pytest
import safetensors.torch
import torch
from torch import nn

from fedalign.config.loading import dump_config, load_config
from fedalign.config.plasticity import ACTIONS, RESETS
from fedalign.errors import InputError, RunError
from tests.neurons.nets import Net, built_in
from tests.resets.rig import Rig, counts, one_layer

EAGER = {"snr.grace_examples": 1, "cbp": {"maturity": 1, "fraction": 0.3}, "interpolate.fraction": 0.5}
ALL = list(RESETS[1:])


def small_resnet():
    return built_in("resnet20", width=8)


def halve_rare_units(step, below):
    step.memory["calls"] = step.memory.get("calls", torch.zeros(())) + 1
    step.details["calls"] = int(step.memory["calls"])
    step.state["3.bias"] /= 2
    step.recycle({group.name: step.activity(group.name).fired < below for group in step.neurons.free})


def returns_a_state(step):
    return step.state


@pytest.mark.parametrize(
    "reset",
    [{"name": name} for name in [*ALL, ALL]] + [{"name": "cbp", "cbp.action": action} for action in ACTIONS[1:3]],
    ids=str,
)
def test_a_fixed_mask_survives_every_reset(reset):
    rig = Rig(small_resnet, EAGER | reset)
    rig.state["stage1.0.branch.norm1.bias"][0] = -1e3
    protected = {name: torch.rand(tensor.shape) < 0.4 for name, tensor in rig.model.named_parameters()}
    outcome = rig.apply(protected=protected)
    assert outcome.units_reset and outcome.cleared and json.dumps(outcome.details)
    for name, mask in protected.items():
        changed = outcome.state[name].view(torch.int32) != rig.state[name].view(torch.int32)
        cleared = outcome.cleared.get(name, torch.zeros_like(mask))
        assert not (cleared & mask).any() and not (changed & ~cleared).any()
    assert {name: tensor.dtype for name, tensor in outcome.state.items()} == {
        name: tensor.dtype for name, tensor in rig.state.items()
    }


def test_a_resumed_run_resets_the_same_bytes():
    def run(interrupted):
        reset = EAGER | {"name": ALL, "snr.min_rounds": 2, "cbp": {"maturity": 2, "fraction": 0.13}}
        rig, state, seen = Rig(lambda: one_layer(8), reset), None, []
        for round in range(1, 7):
            if interrupted:
                saved = safetensors.torch.save(rig.resets.state_dict())
                rig = Rig(lambda: one_layer(8), reset)
                rig.resets.load_state_dict(safetensors.torch.load(saved))
                torch.manual_seed(round)
            sums = counts([50 * (round == 1), 9, 9, 9, 9, 9, 9, 9], [5.0, 6, 7, 8, 9, 10, 11, 12])
            generator = torch.get_rng_state()
            outcome = rig.resets.apply(round, state or rig.state, sums, ends_task=round == 5)
            assert torch.equal(generator, torch.get_rng_state())
            state = outcome.state
            seen.append(outcome.details)
        return safetensors.torch.save(state), seen

    assert run(True) == run(False)


@pytest.mark.parametrize(
    ("reset", "has_tasks", "due"),
    [
        ({"name": "none"}, True, []),
        ({"name": "redo"}, True, [1, 2, 3, 4, 5, 6]),
        ({"name": "redo", "every": "Task"}, True, [3, 6]),
        ({"name": "redo", "every": "task", "redo.every": 2}, True, [2, 4, 6]),
        ({"name": "interpolate"}, True, [3, 6]),
        ({"name": "interpolate"}, False, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_schedules(reset, has_tasks, due):
    rig = Rig(lambda: one_layer(20), reset, has_tasks=has_tasks)
    ends = {round: has_tasks and round % 3 == 0 for round in range(1, 7)}
    assert [round for round in ends if rig.apply(round, ends_task=ends[round])] == due
    assert [round for round in ends if rig.resets.needs_activations(round, ends[round])] == due


def test_a_unit_that_two_resets_take_counts_once():
    outcome = Rig(one_layer, EAGER | {"name": ["snr", "redo"]}).apply(1, counts([0, 9, 9, 9]))
    assert outcome.units_reset == 1 and outcome.details == {"snr": {"units": {"1": 1}}, "redo": {"units": {"1": 1}}}


def test_tied_weights_stay_tied_and_frozen_ones_stay_put():
    def make():
        shared = nn.Linear(4, 4)
        return nn.Sequential(*one_layer()[:3].requires_grad_(False), shared, nn.ReLU(), shared, nn.Linear(4, 2))

    rig = Rig(make, {"name": ["redo", "shrink-perturb"], "redo": {"select": "top", "action": "noise"}})
    state = rig.apply().state
    assert torch.equal(state["3.weight"], state["5.weight"]) and (state["3.weight"] != rig.state["3.weight"]).all()
    assert torch.equal(state["1.weight"], rig.state["1.weight"])


@pytest.mark.parametrize("activation", ["tanh", "leaky-relu", "identity", "crelu"])
def test_snr_is_refused_where_no_unit_can_fall_silent(activation):
    with pytest.raises(InputError, match=r"snr would do nothing in any layer \(fc1, fc2\)"):
        Rig(lambda: built_in("mlp", activation=activation), EAGER | {"name": "snr"})


def test_a_reset_waits_for_a_round_in_which_clients_trained():
    rig, resumed = (Rig(one_layer, {"name": "redo", "every": 5}) for _ in range(2))
    assert rig.resets.apply(5, rig.state, None).details == {"redo": {"postponed": "no client trained"}}
    resumed.resets.load_state_dict(rig.resets.state_dict())
    assert resumed.resets.needs_activations(6, False)
    sums = counts(magnitude=[1.0, 0.0, 1.0, 1.0])
    assert (resumed.chosen(6, sums), resumed.apply(7, sums)) == ([1], None)


def test_resets_that_cannot_act_say_so():
    def held():
        return Net(lambda m, x: m.b(m.a(x).cumsum(1)), a=one_layer(), b=nn.Linear(2, 2))

    with pytest.warns(UserWarning, match=r"leaves some units alone \(a.3: .*`cumsum`"):
        Rig(held, {"name": "redo"})
    with pytest.raises(InputError, match="no hidden units"):
        Rig(lambda: one_layer()[:2], {"name": "redo"})
    with pytest.raises(InputError, match="without a stream"):
        Rig(one_layer, {"name": "head", "head.every": "task"}, has_tasks=False)
    rig = Rig(one_layer, {"name": "redo"})
    with pytest.raises(RunError, match="redo needs the clients' activation counts"):
        rig.resets.apply(1, rig.state, None, trained=True)


def test_only_shrink_and_perturb_works_without_a_trace():
    def make():
        return Net(lambda m, x: m.a(x) if x.sum() > 0 else -m.a(x), a=one_layer())

    rig = Rig(make, {"name": "shrink-perturb"})
    assert len(rig.resets.apply(1, rig.state, None, ends_task=True).cleared) == 4
    for name in ("snr", "head"):
        with pytest.raises(InputError, match=f'reset.name = "{name}".*cannot be traced'):
            Rig(make, {"name": name})


def test_a_users_own_reset():
    path = f"{__name__}:halve_rare_units"
    rig = Rig(one_layer, {"name": path, "args": {"below": 5}})
    assert rig.chosen(1, counts([9, 2, 9, 4])) == [1, 3]
    outcome = rig.apply(2, counts([9, 9, 9, 9]), protected={"3.bias": torch.tensor([True, False])})
    assert torch.equal(outcome.state["3.bias"], rig.state["3.bias"] * torch.tensor([1, 0.5]))
    assert list(outcome.cleared) == ["3.bias"] and outcome.details[path]["calls"] == 2
    assert rig.resets.state_dict() == {f"{path}/calls": 2}
    with pytest.raises(InputError, match=r"reset\.args.*below"):
        Rig(one_layer, {"name": path})
    with pytest.raises(RunError, match=r"returns_a_state failed in round 1.*edits step\.state"):
        Rig(one_layer, {"name": f"{__name__}:returns_a_state"}).apply()


def test_settings(tmp_path):
    config = load_config({}, ["reset=[SNR, shrink_perturb]", "reset.shrink-perturb.every=3", "reset.snr.every=task"])
    assert (config.reset.chosen, config.reset.shrink_perturb.every) == (["snr", "shrink-perturb"], 3)
    (tmp_path / "config.toml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.toml") == config
    for setting, message in (("reset.every=0", 'or "task"'), ("reset=[snr, snr]", "twice"), ("reset.snr.eta=1", "eta")):
        with pytest.raises(InputError, match=message):
            load_config({}, [setting])
