"""Task arithmetic, TIES and DARE, on cases that are worked out on paper."""

import copy
import math

import pytest
import torch
from safetensors.torch import save_file

from fedalign import fusion
from fedalign.errors import InputError
from tests.fusion.nets import assert_same

BASE = {"w": torch.tensor([10.0, 20.0, 30.0, 40.0])}
DELTAS = [[4.0, -1.0, -6.0, 0.5], [2.0, 3.0, 1.0, -0.5], [-5.0, 0.0, 2.0, 1.0]]
STATES = [{"w": BASE["w"] + torch.tensor(delta)} for delta in DELTAS]
METHODS = [fusion.task_arithmetic, fusion.ties, fusion.dare]


def moved(state):
    return pytest.approx((state["w"] - BASE["w"]).tolist(), abs=1e-5)


def test_task_arithmetic():
    assert moved(fusion.task_arithmetic(BASE, STATES)) == [1, 2, -3, 1]
    assert moved(fusion.task_arithmetic(BASE, STATES, [1, -2, 0], scale=0.5)) == [0, -3.5, -4, 0.75]
    torch.testing.assert_close(fusion.task_arithmetic(BASE, STATES, scale=1 / 3), fusion.average(STATES))


def test_ties():
    # Trimmed to two entries each: [4, 0, −6, 0], [2, 3, 0, 0] and [−5, 0, 2, 0]. The signs are +, +, − and none.
    assert moved(fusion.ties(BASE, STATES, density=0.5)) == [3, 3, -6, 0]
    assert moved(fusion.ties(BASE, STATES, density=1, scale=2)) == [6, 6, -12, 1.5]
    # The third model now outweighs the others in the first entry, but not in the third.
    assert moved(fusion.ties(BASE, STATES, [1, 1, 2], density=0.5)) == [-5, 3, -6, 0]
    assert moved(fusion.ties(BASE, STATES, [3, 1, 1], density=0.5)) == [3.5, 3, -6, 0]
    assert moved(fusion.ties(BASE, STATES, density=0.01)) == [-5, 3, -6, 0]


def test_ties_trims_each_tensor_on_its_own():
    state = {"large": torch.tensor([[100.0, 200.0]]), "small": torch.tensor([2.0, 1.0])}
    merged = fusion.ties({name: 0 * one for name, one in state.items()}, [state], density=0.5)
    assert merged["large"].tolist() == [[0, 200]] and merged["small"].tolist() == [2, 0]


def test_dare_drops_each_delta_on_its_own_and_keeps_the_expected_sum():
    base = {"w": torch.zeros(8, 4, 25, 25)}
    states = [{"w": base["w"] + value} for value in (1, -3)]
    for elect_signs, both in ((False, -8), (True, -12)):
        merged = fusion.dare(base, states, density=0.25, elect_signs=elect_signs)["w"]
        chances = {0: 9 / 16, 4: 3 / 16, -12: 3 / 16}
        chances[both] = chances.get(both, 0) + 1 / 16
        assert {value: (merged == value).float().mean().item() for value in merged.unique().tolist()} == pytest.approx(
            chances, abs=0.01
        )
    assert_same(fusion.dare(base, states), fusion.dare(base, states))
    assert not torch.equal(fusion.dare(base, states)["w"], fusion.dare(base, states, seed=1)["w"])
    assert_same(fusion.dare(BASE, STATES, density=1), fusion.task_arithmetic(BASE, STATES))


@pytest.mark.parametrize("method", METHODS)
def test_awkward_tensors_from_memory_and_from_the_disk(tmp_path, method):
    def state(seed):
        weight = torch.randn(6, 5, generator=torch.Generator().manual_seed(seed))
        constant = {"mask": torch.tensor([0, -math.inf]), "empty": torch.zeros(0), "count": torch.tensor(seed)}
        statistics = {"norm.running_var": torch.tensor([9.0, 1.0, 2.0][seed])}
        return {"a": weight, "tied": weight.clone(), "half": weight.bfloat16(), **constant, **statistics}

    given = [state(seed) for seed in range(3)]
    before, merged = copy.deepcopy(given), method(given[0], given[1:])
    assert torch.equal(merged["a"], merged["tied"]) and merged["half"].dtype == torch.bfloat16
    assert (merged["mask"].tolist(), merged["count"], merged["norm.running_var"]) == ([0, -math.inf], 1, 1.5)
    torch.testing.assert_close(given, before, rtol=0, atol=0)
    for index, one in enumerate(given):
        save_file(one, tmp_path / str(index))
    base, *stored = (fusion.StoredState(tmp_path / str(index)) for index in range(3))
    assert_same(method(base, stored), merged)
    assert_same(fusion.average(stored), fusion.average(given[1:]))


@pytest.mark.parametrize(
    ("merge", "message"),
    [
        (lambda: fusion.ties(BASE, []), "at least one model"),
        (lambda: fusion.ties({"w": torch.zeros(1)}, STATES), "has shape"),
        (lambda: fusion.ties({"v": BASE["w"]}, STATES), "in one model and not in another"),
        (lambda: fusion.ties(BASE, STATES, density=0), "density"),
        (lambda: fusion.dare(BASE, STATES, density=1.5), "density"),
        (lambda: fusion.ties(BASE, STATES, [1, 1, -1]), "no weight may be negative"),
        (lambda: fusion.task_arithmetic(BASE, STATES, [1, 1]), "3 models need 3 weights"),
        (lambda: fusion.task_arithmetic(BASE, STATES, [1, 1, math.nan]), "finite"),
        (lambda: fusion.task_arithmetic(BASE, STATES, scale=math.inf), "finite"),
        (lambda: fusion.merge_deltas(lambda deltas, weights: deltas[0].sum(), BASE, STATES), "of its shape"),
        (lambda: fusion.StoredState(__file__), "cannot be read as a safetensors file"),
    ],
)
def test_bad_input_is_named(merge, message):
    with pytest.raises(InputError, match=message):
        merge()
