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


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=9))
def test_intervals_agree_with_a_paired_t_test(pairs):
    assume(len({a - b for a, b in pairs}) > 1)
    arm, baseline = zip(*pairs, strict=True)
    difference, test = paired_difference(arm, baseline), ttest_rel(arm, baseline)
    assert (difference.low, difference.high) == pytest.approx(tuple(test.confidence_interval()))
    assert difference.is_clear == (test.pvalue < 0.05)


def test_nothing_is_claimed_from_one_seed_equal_differences_or_survivors():
    assert paired_difference([3], [1]) == paired_difference([3, 4], [1, 2]) == Difference(2)
    assert not Difference(2).is_clear
    assert paired_difference([3, 5, None], [1, 2, 3]) is None
