import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from fedalign.comparison.statistics import Difference, paired_difference


def test_an_interval_worked_on_paper():
    # Differences 1, 2, 3: mean 2, standard deviation 1, and t(0.975, 2) = 4.3027.
    difference = paired_difference([11, 22, 33], [10, 20, 30])
    assert (difference.low, difference.high) == pytest.approx((2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-4)
    assert not difference.is_clear


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=9), st.integers(1, 30))
def test_intervals_agree_with_a_paired_t_test(pairs, count):
    assume(len({a - b for a, b in pairs}) > 1)
    arm, baseline = zip(*pairs, strict=True)
    difference, test = paired_difference(arm, baseline, comparisons=count), ttest_rel(arm, baseline)
    assert (difference.low, difference.high) == pytest.approx(tuple(test.confidence_interval(1 - 0.05 / count)))
    assert difference.is_clear == (test.pvalue * count < 0.05)


def test_twelve_placebos_give_a_false_claim_in_at_most_one_comparison_of_twenty():
    def has_claim(scores):
        return any(paired_difference(arm, scores[0], comparisons=12).is_clear for arm in scores[1:])

    # Uncorrected, about 140 of the 400 have one.
    assert sum(map(has_claim, np.random.default_rng(0).normal(size=(400, 13, 3)).tolist())) <= 25


def test_nothing_is_claimed_from_one_seed_no_difference_or_survivors():
    assert (paired_difference([3], [1]), paired_difference([3, 4], [3, 4])) == (Difference(2), Difference(0))
    assert not Difference(2).is_clear
    assert paired_difference([3, 5, None], [1, 2, 3]) is None


def test_equal_differences_are_judged_as_if_one_seed_differed_by_a_step():
    equal, nudged = paired_difference([0.5] * 5, [1.0] * 5, step=0.01), paired_difference([0.51] + [0.5] * 4, [1.0] * 5)
    assert equal.is_clear and equal.high - equal.low == pytest.approx(nudged.high - nudged.low)
    # One more test example right on each of three seeds may be chance.
    assert not paired_difference([0.51, 0.61, 0.71], [0.5, 0.6, 0.7], step=0.01).is_clear
    assert [paired_difference([0.5] * seeds, [1.0] * seeds).is_clear for seeds in (3, 5)] == [False, True]
