import pytest
import torch

from tests.resets.rig import Rig, counts, one_layer


def test_snr_resets_a_busy_unit_that_falls_silent_and_spares_a_rare_one():
    rig = Rig(one_layer, {"name": "snr"})
    assert rig.chosen(1, counts([50, 1, 50, 50])) == []
    assert rig.chosen(2, counts([0, 0, 50, 50])) == [0]
    # At p = 0.01 the silence must last ln 0.01 / ln 0.99 = 459 examples: the fifth round of 100.
    assert [rig.chosen(round, counts([50, 0, 50, 50])) for round in (3, 4, 5, 6)] == [[], [], [], [1]]


def test_snr_measures_the_rate_over_its_window_only():
    for window, expected in ((1, []), (2, [0])):
        rig = Rig(one_layer, {"name": "snr", "snr.window": window})
        history = [rig.chosen(round, counts([fired, 9, 9, 9])) for round, fired in enumerate([90, 1, 0], start=1)]
        assert history == [[], [], expected]


def test_snr_waits_for_absent_clients():
    rig = Rig(one_layer, {"name": "snr"}, fraction=0.4)
    history = [rig.chosen(round, counts([fired, 9, 9, 9])) for round, fired in enumerate([90, 0, 0, 90, 0, 0, 0], 1)]
    assert history == [[]] * 6 + [[0]]


def test_snr_gives_a_unit_that_never_fired_its_grace_in_each_life():
    rig = Rig(one_layer, {"name": "snr", "snr.grace_examples": 250})
    assert [rig.chosen(round, counts([0, 9, 9, 9])) for round in range(1, 7)] == [[], [], [0]] * 2


def test_snr_observes_between_its_resets():
    rig = Rig(one_layer, {"name": "snr", "snr.every": 2})
    assert rig.resets.needs_activations(1, False)
    assert rig.apply(1, counts([50, 50, 50, 50])) is None
    assert rig.chosen(2, counts([50, 0, 50, 50])) == [1]


def test_redo_compares_with_the_layer_mean():
    rig = Rig(one_layer, {"name": "redo"})
    assert rig.chosen(1, counts(magnitude=[0.9, 1.1, 38.0, 0.0])) == [0, 3]
    assert rig.chosen(2, counts(magnitude=[0.0] * 4)) == [0, 1, 2, 3]


def test_cbp_waits_for_maturity_carries_the_remainder_and_weighs_outgoing_weights():
    rig = Rig(one_layer, {"name": "cbp", "cbp": {"fraction": 0.15, "maturity": 3}})
    rig.state["3.weight"].copy_(torch.tensor([[1.0, 1.0, -0.1, 1.0]] * 2))
    # Utilities are 1, 2, 0.3 and 4. From round 3 it owes 0.6, 1.2, then with three mature units 0.65, 1.1.
    history = [rig.chosen(round, counts(magnitude=[1.0, 2.0, 3.0, 4.0])) for round in range(1, 7)]
    assert history == [[], [], [], [2], [], [0]]


def test_cbp_corrects_the_bias_against_young_units():
    rig = Rig(one_layer, {"name": "cbp", "cbp": {"fraction": 0.25, "maturity": 1, "score": "activation"}})
    assert rig.chosen(1, counts(magnitude=[0.1, 2.0, 9.0, 9.0])) == [0]
    # Uncorrected, the new unit's 0.3 would be under its neighbour's 0.38.
    assert rig.chosen(2, counts(magnitude=[3.0, 2.0, 9.0, 9.0])) == [1]


def test_a_unit_that_another_reset_recycled_is_young_again():
    rig = Rig(one_layer, {"name": ["redo", "cbp"], "cbp": {"fraction": 0.5, "maturity": 2, "score": "activation"}})
    assert rig.chosen(1, counts(magnitude=[0.0, 2.0, 3.0, 4.0])) == [0]
    assert rig.chosen(2, counts(magnitude=[1.0, 2.0, 3.0, 4.0])) == [1]


@pytest.mark.parametrize(
    ("select", "score", "expected"),
    [("top", "activation", [2, 3]), ("bottom", "activation", [0, 1]), ("top", "utility", [1, 3])],
)
def test_rankings(select, score, expected):
    options = {"select": select, "score": score, "fraction": 0.5, "action": "recycle"}
    rig = Rig(one_layer, {"name": "interpolate", "interpolate": options})
    rig.state["3.weight"].copy_(torch.tensor([[1.0, 1.0, -0.1, 1.0]] * 2))
    assert rig.chosen(1, counts(magnitude=[1.0, 2.0, 3.0, 4.0])) == expected


def test_random_choices_need_no_counts_and_follow_the_round():
    rig = Rig(lambda: one_layer(40), {"name": "redo", "redo.select": "random"})
    assert not rig.resets.needs_activations(1, False)
    first, again, second = (rig.chosen(round, None) for round in (1, 1, 2))
    assert len(first) == 8 and first == again != second


def test_snr_by_percentile_spares_a_unit_whose_silences_are_usual():
    rig = Rig(one_layer, {"name": "snr", "snr.percentile": 90, "snr.every": 8})
    # By round 8, unit 0 has ended silences of 0, 2 and 2 rounds, unit 1 of 0 only, and unit 2 of 0, 0, 0 and 1.
    fired = zip([9, 0, 0, 9, 0, 0, 9, 0], [9, 9, 9, 9, 9, 9, 9, 0], [9, 9, 9, 0, 9, 0, 0, 0], strict=True)
    *early, last = [counts([*units, 9]) for units in fired]
    assert [rig.apply(round, one) for round, one in enumerate(early, start=1)] == [None] * 7
    assert rig.chosen(8, last) == [1, 2]


def test_snr_thresholds_grow_after_resets_and_fall_to_the_usual_silence():
    rig = Rig(one_layer, {"name": "snr", "snr.threshold_percentile": 99, "snr.window": 4})
    # Unit 0 never fires: it is reset after 1 round of silence, then after 2, then after 4.
    # Unit 1 is reset once, so its threshold doubles. A silence of 1 is spared, and brings it back to 1.
    # Unit 2 is never silent in the first two windows, so its first silence is too long.
    rows = [0] * 12, [0, 9, 9, 9, 0, 9, 9, 9, 0, 9, 9, 9], [9] * 9 + [0, 9, 9]
    history = [rig.chosen(round, counts([*fired, 9])) for round, fired in enumerate(zip(*rows, strict=True), 1)]
    resets = [[round for round, units in enumerate(history, 1) if unit in units] for unit in range(4)]
    assert resets == [[1, 2, 3, 4, 6, 8, 12], [1, 9], [10], []]


@pytest.mark.parametrize(("percentile", "last"), [(50, [0]), (51, [])])
def test_snr_thresholds_take_the_percentile_of_real_silences_only(percentile, last):
    options = {"snr.threshold_percentile": percentile, "snr.window": 8, "snr.threshold_growth": 4}
    rig = Rig(one_layer, {"name": "snr"} | options)
    # The first window raises the threshold to 4. The second holds silences of 2 and 3, and a last one lasts 2.
    fired = [0] + [9] * 7 + [0, 0, 9, 0, 0, 0, 9, 9] + [0, 0]
    history = [rig.chosen(round, counts([one, 9, 9, 9])) for round, one in enumerate(fired, 1)]
    assert history == [[0]] + [[]] * 16 + [last]
