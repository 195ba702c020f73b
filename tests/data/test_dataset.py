import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedalign.config.data import DATA_SETS, DataSettings
from fedalign.data import load_data
from fedalign.data.batching import stratified_order
from fedalign.data.registry import SOURCES
from fedalign.errors import InputError
from tests.data.layouts import TRAIN, examples, in_memory, load, npz

SORTED = examples(200, 4, (2, 2, 3)), examples(80, 4, (2, 2, 3), seed=1)


def counts(data, split, **options):
    return torch.cat([labels for _, labels in data.batches(split, 7, **options)]).bincount().tolist()


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any), st.integers(0, 9))
def test_every_prefix_of_a_stratified_order_is_in_proportion(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    order = stratified_order(labels, np.random.default_rng(seed))
    assert sorted(order) == list(range(len(labels)))
    seen, shares = np.eye(len(sizes))[labels[order]].cumsum(0), np.array(sizes) / len(labels)
    assert (abs(seen - np.outer(seen.sum(1), shares)) <= 0.5 + shares * len(sizes) / 2 + 1e-9).all()


def test_samples_of_a_class_sorted_source_are_representative():
    data = in_memory(*SORTED, train_size=80, test_size=40, validation=0.25)
    assert [counts(data, split) for split in ("train", "validation", "test")] == [[15] * 4, [5] * 4, [10] * 4]
    assert counts(data, "test", limit=8) == [2] * 4
    assert counts(data, "test", limit=1_000) == [10] * 4


def test_validation_comes_out_of_training_and_every_load_gives_the_same_splits(tmp_path):
    settings = DataSettings(name="npz", root=str(npz(tmp_path / "a.npz", *SORTED)), validation=30, test_size=9)
    first, second = load_data(settings), load_data(settings)
    assert first.size("validation") == 30
    assert sorted([*first.examples("train").rows, *first.examples("validation").rows]) == list(range(200))
    for split in ("train", "validation", "test"):
        np.testing.assert_array_equal(first.examples(split).rows, second.examples(split).rows)


def test_default_statistics_are_those_of_the_training_images_whatever_is_selected(tmp_path):
    path, pixels = npz(tmp_path / "a.npz"), TRAIN[0] / 255
    data = load("npz", path, train_size=16, validation=2)
    expected = ((pixels - pixels.mean((0, 1, 2))) / pixels.std((0, 1, 2)))[data.examples("train").rows]
    np.testing.assert_allclose(next(data.batches("train", 16))[0].permute(0, 2, 3, 1), expected, atol=1e-6)
    subset, whole = load("npz", path, train_size=16), load("npz", path)
    assert torch.equal(next(subset.batches("test", 9))[0], next(whole.batches("test", 9))[0])


def test_images_that_are_held_out_for_testing_are_not_in_the_statistics(tmp_path):
    greys = 2 ** np.arange(8)
    for place, grey in enumerate(greys):
        (folder := tmp_path / str(place % 2)).mkdir(exist_ok=True)
        Image.new("L", (2, 2), int(grey)).save(folder / f"{place}.png")
    with pytest.warns(UserWarning, match="no test split"):
        data = load("folder", tmp_path, layout="class", test_share=0.5, validation=2)
    kept = np.delete(np.r_[greys[::2], greys[1::2]], data.examples("test").rows)
    assert data.batcher.recipe["mean"] == pytest.approx([kept.mean() / 255])


def test_a_constant_channel_stays_finite(tmp_path):
    part = np.full((4, 2, 2), 7, np.uint8), np.arange(4) % 2
    assert not next(load("npz", npz(tmp_path / "a.npz", part, part)).batches("train", 4))[0].any()


def test_chosen_classes_are_renumbered_in_the_data_sets_order():
    data = in_memory(*SORTED, classes=["C3", 1])
    held = data.examples("test")
    assert (data.classes, counts(data, "train")) == (["c1", "c3"], [50, 50])
    np.testing.assert_array_equal(SORTED[1][1][held.rows], np.array([1, 3])[held.labels])


def test_the_fingerprint_follows_the_selection_alone():
    selections = [{}, {"train_size": 9}, {"test_size": 9}, {"validation": 9}, {"classes": [0, 1]}, {"classes": [0, 2]}]
    assert len({in_memory(*SORTED, **selection).fingerprint for selection in selections}) == len(selections)
    assert in_memory(*SORTED, train_size=200, augment="flip").fingerprint == in_memory(*SORTED).fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_size": 201}, "train_size = 201 is more than the 200"),
        ({"test_size": 81}, "test_size = 81 is more than the 80"),
        ({"validation": 200}, "leaves none"),
        ({"validation": 2.5}, "whole count"),
        ({"mean": [0.1, 0.2]}, "data.mean has 2 values"),
        ({"mean": [125.3, 123.0, 113.9]}, "divide it and data.std by 255"),
        ({"std": []}, "data.std has 0 values"),
        ({"classes": ["c1", "cc2"]}, "did you mean 'c2'"),
        ({"classes": [0, 4]}, "numbered 0 to 3"),
        ({"classes": [1, "c1"]}, "twice"),
        ({"classes": [1]}, "at least two"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        in_memory(*SORTED, **settings)


def test_every_name_of_a_data_set_has_a_source():
    assert SOURCES.keys() == set(DATA_SETS)
