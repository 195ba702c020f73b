import numpy as np
import pytest
import torch

from fedalign.config.data import STREAMS, PartitionSettings, StreamSettings
from fedalign.data import Federation
from fedalign.errors import InputError
from tests.data.layouts import in_memory

PIXELS = 12


def federation(stream, classes=5, count=1_800, seed=0, **partition):
    """Each value says where it came from: 100 × image + 2 × pixel + channel. Image i is of class i mod `classes`."""
    images = np.float32(100 * np.arange(count + 200)[:, None] + np.arange(2 * PIXELS)).reshape(-1, 4, 3, 2)
    part = images, np.arange(len(images)) % classes
    data = in_memory(part, [array[:100] for array in part], normalize=False, validation=200)
    return Federation(data, PartitionSettings(**{"clients": 4} | partition), StreamSettings(name=stream), seed)


def read(batches):
    """Each example's image number and label, and the one order of values that all of them have."""
    inputs, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
    values = inputs.permute(0, 2, 3, 1).flatten(1).long()
    (order,) = (values % 100).unique(dim=0)
    return (values[:, 0] // 100).numpy(), labels.numpy(), order.tolist()


def of_split(fed, split, task, **options):
    return read(fed.batches(split, task, 500, **options))


def of_client(fed, client, task):
    return read(fed.client_batches(client, task, batch_size=2_000, steps=1, rng=np.random.default_rng(0)))


@pytest.mark.parametrize("stream", STREAMS)
def test_clients_together_hold_the_tasks_training_split(stream):
    fed = federation(stream)
    for task in (3, 0):
        held, (images, labels, order) = [of_client(fed, c, task) for c in range(4)], of_split(fed, "train", task)
        pooled = [pair for own in held for pair in zip(*own[:2], strict=True)]
        assert sorted(pooled) == sorted(zip(images, labels, strict=True))
        assert all(own[2] == order for own in held)
        assert fed.client_sizes(task).tolist() == [len(own[0]) for own in held]
        assert fed.class_counts(task).tolist() == [
            np.bincount(own[1], minlength=fed.num_classes).tolist() for own in held
        ]
        assert fed.size("train", task) == len(images)


@pytest.mark.parametrize("stream", STREAMS)
def test_a_task_depends_on_the_seed_and_not_on_the_tasks_before(stream):
    travelled = federation(stream)
    for task in range(10):
        of_client(travelled, 1, task)
    np.testing.assert_equal(of_client(travelled, 1, 2), of_client(federation(stream), 1, 2))
    assert set(of_client(travelled, 1, 2)[0]) != set(of_client(federation(stream, seed=1), 1, 2)[0])


@pytest.mark.parametrize("stream", ["none", "permuted", "shuffled", "class-pairs"])
def test_every_split_follows_the_task(stream):
    fed = federation(stream)
    for task in range(3):
        for split in ("train", "validation", "test"):
            images, labels, order = of_split(fed, split, task)
            assert [fed.class_names(task)[label] for label in labels] == [f"c{image % 5}" for image in images]
            assert order == of_split(fed, "train", task)[2]


def test_slices_of_a_sample_add_up_to_it():
    fed = federation("class-pairs")
    parts = [of_split(fed, "test", 1, limit=30, start=start, stop=start + 20)[0] for start in (0, 20)]
    np.testing.assert_array_equal(np.concatenate(parts), of_split(fed, "test", 1)[0][:30])


def test_rounds_map_to_tasks():
    fed, still = federation("permuted"), federation("none")
    assert [fed.task_of(round) for round in range(1, 10)] == [0, 0, 0, 0, 1, 1, 1, 1, 2]
    assert [round for round in range(1, 10) if fed.ends_task(round)] == [4, 8]
    assert (still.task_of(99), still.ends_task(4)) == (0, False)


def test_permuted_moves_whole_pixels_anew_for_the_same_clients():
    fed = federation("permuted")
    orders = [of_split(fed, "test", task)[2] for task in range(3)]
    assert len({tuple(order) for order in orders}) == 3
    for order in orders:
        assert sorted(order) == list(range(2 * PIXELS))
        assert order[1::2] == [value + 1 for value in order[::2]]
    np.testing.assert_array_equal(of_client(fed, 0, 0)[0], of_client(fed, 0, 2)[0])


def test_shuffled_changes_the_labels():
    fed = federation("shuffled", classes=10)
    assert len({tuple(fed.class_names(task)) for task in range(5)}) == 5


def test_random_labels_are_unrelated_and_judged_on_the_training_set():
    fed = federation("random-label")
    images, labels, _ = of_split(fed, "train", 1)
    for other in (images % 5, of_split(fed, "train", 0)[1]):
        assert (labels == other).mean() == pytest.approx(0.2, abs=0.04)
    for split in ("validation", "test"):
        np.testing.assert_equal(of_split(fed, split, 1), of_split(fed, "train", 1))


def test_noise_falls_to_zero_over_ten_disjoint_chunks():
    fed = federation("noisy")
    chunks = [of_split(fed, "train", task) for task in range(10)]
    assert [(labels != images % 5).sum() for images, labels, _ in chunks] == list(range(90, -1, -10))
    assert len({image for images, _, _ in chunks for image in images}) == 1_800
    images, labels, _ = of_split(fed, "test", 0)
    assert (labels == images % 5).all()
    np.testing.assert_array_equal(fed.client_sizes(0), fed.client_sizes(9))
    fed.check_rounds(40)
    with pytest.raises(InputError, match="at most 40 rounds"):
        fed.check_rounds(41)


@pytest.mark.parametrize("classes", [2, 3, 4, 7, 10])
def test_no_pair_of_classes_returns_before_all_have_come(classes):
    fed, pairs = federation("class-pairs", classes), classes * (classes - 1) // 2
    seen = {frozenset(fed.class_names(task)) for task in range(pairs)}
    assert len(seen) == pairs and {len(pair) for pair in seen} == {fed.num_classes} == {2}


def test_a_later_task_too_small_for_the_clients_is_refused_at_the_start():
    fed = federation("noisy", count=45, clients=5)
    fed.check_rounds(20)
    with pytest.raises(InputError, match=r"task 5 .*clients = 5 is more than the 4"):
        fed.check_rounds(21)
