"""Which of two classes a metric scores is never guessed from the order of their names."""

import pytest

from fedalign import InputError, load_config
from fedalign.training.metric_choices import check_positive_class


def check(classes, counts, **settings):
    check_positive_class(load_config({"eval": {"metrics": ["f1"]} | settings}), classes, counts)


def test_a_commoner_class_that_only_sorts_last_is_refused_as_the_positive_class():
    with pytest.raises(InputError, match=r'eval\.positive = "cancer" or "normal"'):
        check(["cancer", "normal"], [5, 95])
    check(["cancer", "normal"], [5, 95], positive="cancer")
    check(["cancer", "normal"], [5, 95], metrics=["auroc"])
    check(["benign", "malignant"], [95, 5])
    check(["no", "yes"], [5, 95])
