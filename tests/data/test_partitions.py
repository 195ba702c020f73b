import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedalign.config.data import PartitionSettings, StreamSettings
from fedalign.data import Federation
from fedalign.data.partitions.schemes import divide
from fedalign.errors import InputError
from tests.data.layouts import in_memory, write

LABELS = np.arange(5_000) % 10


def table(labels=LABELS, seed=0, **settings):
    """Clients × classes."""
    shares = divide(labels, PartitionSettings(**settings), np.random.default_rng(seed))
    return np.array([np.bincount(labels[shares.of(client)], minlength=10) for client in range(len(shares.sizes))])


@pytest.mark.parametrize("name", ["dirichlet", "iid", "quantity", "shards", "labels"])
@given(
    labels=st.lists(st.integers(0, 4), min_size=5, max_size=80),
    alpha=st.sampled_from([5e-324, 1e-3, 0.5, 1e308]),
    balanced=st.booleans(),
    fullness=st.floats(0, 1),
)
def test_every_example_has_one_owner_and_every_client_an_example(name, labels, alpha, balanced, fullness):
    clients = max(5, int(fullness * len(labels)))
    options = {"alpha": alpha, "balanced": balanced, "shards_per_client": 1, "labels_per_client": 1}
    shares = divide(
        np.array(labels), PartitionSettings(name=name, clients=clients, **options), np.random.default_rng(0)
    )
    held = [shares.of(client) for client in range(clients)]
    assert all(map(len, held))
    assert sorted(np.concatenate(held)) == list(range(len(labels)))


@pytest.mark.parametrize("balanced", [False, True])
def test_a_thousand_very_skewed_clients_all_get_data(balanced):
    counts = table(np.arange(50_000) % 10, clients=1_000, alpha=0.05, balanced=balanced)
    assert counts.sum(1).min() >= 1
    assert (counts.max(1) / counts.sum(1)).mean() > 0.7


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    shares = np.array([table(seed=seed, clients=5, alpha=alpha) for seed in range(60)]) / 500
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.1)


def test_balanced_gives_nothing_to_a_client_that_holds_an_even_share():
    def given_to_full_clients(counts):
        return counts[counts.cumsum(1) - counts >= 500].sum()

    assert given_to_full_clients(table(clients=10, balanced=True)) == 0
    assert given_to_full_clients(table(clients=10)) > 0


def test_each_rule_has_its_shape():
    iid, quantity = table(name="iid", clients=7), table(name="quantity", clients=7)
    assert np.ptp(iid.sum(1)) == 1 and iid.min() > 40
    assert quantity.sum(1).max() > 3 * quantity.sum(1).min() and quantity[quantity.sum(1).argmax()].min() > 70
    shards = table(name="shards", clients=10)
    assert set(shards.sum(1)) == {500} and set(shards.ravel()) <= {0, 250, 500}
    labels = table(name="labels", clients=20, labels_per_client=3) > 0
    assert set(labels.sum(1)) == {3} and set(labels.sum(0)) == {6}
    assert (table(name="shared", clients=3) == 500).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 5_001}, "5,001 is more than the 5,000 training examples"),
        ({"name": "shards", "clients": 3_000}, "6,000 shards"),
        ({"name": "labels", "labels_per_client": 11}, "more than the 10 classes"),
        ({"name": "labels", "clients": 4}, "use at least 3"),
    ],
)
def test_an_impossible_partition_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        table(**settings)


def from_file(tmp_path, content, clients=2, stream="none", **data_settings):
    """Each client's source indices, read from the images that it is given."""
    part = np.arange(12, dtype=np.float32).reshape(12, 1, 1, 1), np.arange(12) % 3
    path = write(tmp_path / "split.json", content if isinstance(content, bytes) else json.dumps(content).encode())
    partition = PartitionSettings(name="file", file=str(path), clients=clients)
    data = in_memory(part, part, normalize=False, **data_settings)
    federation, rng = Federation(data, partition, StreamSettings(name=stream), 0), np.random.default_rng(0)
    batches = [next(federation.client_batches(client, 0, batch_size=12, steps=1, rng=rng)) for client in range(clients)]
    assert federation.class_counts(0).tolist() == [y.bincount(minlength=len(data.classes)).tolist() for _, y in batches]
    return [sorted(inputs.flatten().tolist()) for inputs, _ in batches]


@pytest.mark.parametrize(
    "content",
    [
        [[0, 5, 11], [1, 2]],
        {"1": [2, 1], "0": [0, 5.0, "11"]},
        {"client_10": [1, 2], "client_9": [0, 5, 11]},
        {"seed": 3, "clients": [[0, 5, 11], [1, 2]]},
        "[[0, 5, 11],\r\n [1, 2]]".encode("utf-8-sig"),
        "[[0, 5, 11], [1, 2]]".encode("utf-16"),
    ],
)
def test_a_split_file_indexes_the_source(tmp_path, content):
    assert from_file(tmp_path, content) == [[0, 5, 11], [1, 2]]


def test_selection_drops_examples_from_a_split_file_and_moves_none(tmp_path):
    split = [list(range(6)), list(range(6, 12))]
    assert from_file(tmp_path, split, classes=[0, 2]) == [[0, 2, 3, 5], [6, 8, 9, 11]]
    low, high = from_file(tmp_path, split, validation=3)
    assert len(low + high) == 9 and max(low) < 6 <= min(high)


def test_a_selection_that_thins_a_split_file_is_named(tmp_path, recwarn):
    assert sum(map(len, from_file(tmp_path, [list(range(6)), list(range(6, 12))], train_size=9))) == 9
    assert from_file(tmp_path, [[0, 1, 2], [3, 4, 5]]) == [[0, 1, 2], [3, 4, 5]]
    assert not recwarn.list
    kept = sum(map(len, from_file(tmp_path, [[0, 1, 2, 3], [4, 5, 6, 7]], train_size=8)))
    assert kept < 8
    assert f"8 examples, but the clients train on {kept}: the rest are removed by data.train_size," in str(
        recwarn.pop()
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ([[0], [12]], {}, "index 12, outside 0 to 11"),
        ([[0], [-1]], {}, "index -1"),
        ([[0, 1], [1]], {}, "index 1 is given twice"),
        ([[0], [1.5]], {}, "1.5, which is not an index"),
        ([[0], [True]], {}, "true, which is not an index"),
        ([[0], []], {}, "client '1' has no examples"),
        ([[0], [1]], {"classes": [0, 2]}, "left by data.classes"),
        ([[0], [1]], {"clients": 3}, "has 2 clients"),
        ([[0], [1]], {"stream": "class-pairs"}, "divides each task anew"),
        ([0, 1], {}, "should be a list"),
        (b'{"0": [0], "0": [1]}', {}, "appears twice"),
        (b"[[0], [1]", {}, "not valid JSON.*line 1"),
        pytest.param(b"[" * 100_000, {}, "not valid JSON", id="nested"),
    ],
)
def test_a_bad_split_file_is_explained(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, content, **options)
