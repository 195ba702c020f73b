import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedalign.data import batching
from tests.data.layouts import examples, in_memory


def plain_loop(part, rows, batch_size, steps, rng, augment, pad_mode):
    """One image at a time: pad, crop, flip, scale and standardise."""
    batches = []
    while len(batches) < steps:
        order = rows[rng.permutation(len(rows))]
        corners = rng.integers(0, 9, (len(rows), 2)) if "crop" in augment else np.full((len(rows), 2), 4)
        flips = rng.integers(0, 2, len(rows)) if "flip" in augment else np.zeros(len(rows))
        inputs = []
        for image, (top, left), flip in zip(part[0][order], corners, flips, strict=True):
            padded = np.pad(image, [(4, 4), (4, 4), (0, 0)], "constant" if pad_mode == "zeros" else "reflect")
            cropped = padded[top : top + image.shape[0], left : left + image.shape[1]]
            inputs.append(((cropped[:, ::-1] if flip else cropped).transpose(2, 0, 1) / 255 - 0.5) / 0.25)
        cuts = range(batch_size, len(rows), batch_size)
        batches += zip(np.split(np.array(inputs), cuts), np.split(part[1][order], cuts), strict=True)
    return batches[:steps]


def shuffled(data, batch_size, steps, channels_last, device=None):
    rng = np.random.default_rng(0)
    return list(data.batcher.shuffled(data.examples("train"), batch_size, steps, rng, device, channels_last))


@pytest.mark.parametrize("augment", [[], ["crop"], ["flip"], ["crop", "flip"]])
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3])),
    batch_size=st.integers(1, 15),
    steps=st.integers(0, 9),
    pad_mode=st.sampled_from(["zeros", "reflect"]),
    channels_last=st.booleans(),
)
def test_batches_equal_a_plain_loop(augment, shape, batch_size, steps, pad_mode, channels_last):
    part = examples(13, 3, shape)
    data = in_memory(part, part, augment=augment, pad_mode=pad_mode)
    rows = data.examples("train").rows
    expected = plain_loop(part, rows, batch_size, steps, np.random.default_rng(0), augment, pad_mode)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for (inputs, labels), wanted in zip(shuffled(data, batch_size, steps, channels_last), expected, strict=True):
        assert (inputs.dtype, labels.dtype) == (torch.float32, torch.int64)
        assert inputs.is_contiguous(memory_format=layout)
        np.testing.assert_allclose(inputs, wanted[0], atol=1e-6)
        np.testing.assert_array_equal(labels, wanted[1])


def test_layout_and_piece_size_change_no_bit(monkeypatch):
    part = examples(50, 5, (7, 9, 3))
    data = in_memory(part, part, augment=["crop", "flip"], mean=[0.1, 0.2, 0.3], std=[0.7, 0.3, 0.9])
    whole = shuffled(data, 4, 20, False)
    monkeypatch.setattr(batching, "CPU_PIECE", 1)
    for one, other in zip(whole, shuffled(data, 4, 20, True), strict=True):
        assert all(map(torch.equal, one, other))


def test_scoring_batches_are_never_augmented_and_unnormalised_inputs_span_0_to_1():
    part = examples(9, 3, (6, 6, 3))
    data = in_memory(part, part, augment=["crop", "flip"], normalize=False)
    expected = torch.from_numpy(part[0][data.examples("train").rows]).permute(0, 3, 1, 2) / 255
    assert torch.equal(torch.cat([inputs for inputs, _ in data.batches("train", 4)]), expected)


def test_an_epoch_visits_everything_once_and_cannot_alter_the_store():
    part = np.arange(10, dtype=np.float32).reshape(10, 1, 1, 1), np.arange(10)
    data = in_memory(part, part, normalize=False)
    batches = list(data.training_batches(4, np.random.default_rng(0)))
    assert [len(labels) for _, labels in batches] == [4, 4, 2]
    assert sorted(torch.cat([inputs for inputs, _ in batches]).flatten().tolist()) == list(range(10))
    for tensor in (*batches[0], *next(data.batches("train", 10))):
        tensor.zero_()
    assert [tensor.sum() for tensor in next(data.batches("train", 10))] == [45, 45]


def test_a_device_gets_the_bytes_once_and_no_value_is_read_back():
    """Meta tensors have no values, so any transfer to the host would raise."""
    part, device = examples(9, 3, (6, 6, 3)), torch.device("meta")
    data = in_memory(part, part, augment=["crop", "flip"])
    assert {tensor.device for batch in shuffled(data, 4, 5, True, device) for tensor in batch} == {device}
    images = data.examples("train").images
    assert images.on(device) is images.on(device)
    assert images.on(device).dtype == torch.uint8
