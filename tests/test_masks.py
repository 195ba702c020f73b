import pytest
import torch
from flwr.app import ArrayRecord
from hypothesis import given
from hypothesis import strategies as st

from fedalign.clients.messages import decode, encode
from fedalign.masks import Mask, select_layers
from fedalign.seeding import seeded_globals


@given(st.integers(0, 2**62), st.floats(0, 1))
def test_the_frozen_share_is_the_ratio(seed, ratio):
    frozen = Mask(seed, ratio).frozen({"w": torch.empty(200, 201)})["w"]
    assert frozen.float().mean().item() == pytest.approx(ratio, abs=0.0125)


def test_the_ratios_ends_freeze_nothing_and_everything():
    tensors = {"w": torch.empty(999), "scalar": torch.empty(())}
    assert not any(frozen.any() for frozen in Mask(1, 0.0).frozen(tensors).values())
    assert all(frozen.all() for frozen in Mask(1, 1.0).frozen(tensors).values())


def test_a_mask_depends_on_its_seed_and_the_name_alone():
    weight = torch.empty(8, 4, 3, 3)
    mask = Mask(5, 0.4).frozen({"a": weight, "b": weight})
    assert torch.equal(mask["b"], Mask(5, 0.4).frozen({"b": weight.to(memory_format=torch.channels_last)})["b"])
    assert not torch.equal(mask["a"], mask["b"])
    assert not torch.equal(mask["a"], Mask(6, 0.4).frozen({"a": weight})["a"])


def test_a_layers_name_selects_its_own_parameters_only():
    names = ["fc1.weight", "fc1.bias", "fc10.weight", "head.bias"]
    assert select_layers(names, ["fc1"]) == ["fc1.weight", "fc1.bias"]
    assert select_layers(names, ["*.bias"]) == ["fc1.bias", "head.bias"]


def test_the_fast_codec_writes_and_reads_flowers_own_bytes():
    state = {
        "conv": torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
        "count": torch.tensor(3),
        "flags": torch.tensor([True, False]),
        "empty": torch.zeros(0, 2),
    }
    flowers = ArrayRecord({name: tensor.contiguous() for name, tensor in state.items()})
    assert dict(encode(state)) == dict(flowers)
    torch.testing.assert_close(decode(flowers), state, rtol=0, atol=0)
    transposed = {"w": torch.randn(3, 4).T}
    torch.testing.assert_close(decode(ArrayRecord(transposed)), transposed, rtol=0, atol=0)


def test_seeded_code_leaves_the_global_generator_as_it_was():
    before = torch.get_rng_state()
    with seeded_globals(1, "a"):
        first = torch.rand(3)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(5)
    with seeded_globals(1, "a"):
        assert torch.equal(torch.rand(3), first)
