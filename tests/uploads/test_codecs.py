"""The built-in codecs alone, against cases worked out on paper and their defining properties."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedalign.codecs import CodecContext, Quantise, TopK


def through(codec, update, seed=0):
    context = CodecContext(1, 0, len(update), {"weight": len(update)}, seed)
    encoded = codec.encode(update.clone(), context)
    return codec.decode(encoded, context), sum(part.nbytes for part in encoded.values())


def test_values_on_the_levels_come_back_exactly_and_each_block_has_its_own():
    update = torch.cat([torch.tensor([-1.0, 0, 1, 2]).repeat(64), torch.tensor([100.0, 400, 300])])
    decoded, size = through(Quantise(2), update)
    assert torch.equal(decoded, update)
    assert size == 2 * 33 + 2 * 8
    assert torch.equal(through(Quantise(1), torch.full((5,), 0.3))[0], torch.full((5,), 0.3))


@given(st.integers(1, 700), st.integers(1, 8), st.integers(0, 99))
def test_quantise_takes_one_of_the_two_nearest_levels(size, bits, seed):
    update = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    decoded, sent = through(Quantise(bits), update, seed)
    assert sent == bits * -(-size // 8) + 8 * -(-size // 256)
    for block, rounded in zip(update.split(256), decoded.split(256), strict=True):
        gap = (block.max() - block.min()) / (2**bits - 1)
        assert ((rounded - block).abs() <= gap + 1e-5).all()
        levels = (rounded - block.min()) / gap.clamp(min=1e-9)
        torch.testing.assert_close(levels, levels.round(), rtol=0, atol=0.01)


def test_quantise_is_right_on_average():
    update = torch.tensor([0.0, 0.1, 0.5, 0.8, 1.0]).repeat(51)
    mean = torch.stack([through(Quantise(1), update, seed)[0] for seed in range(200)]).view(-1, 5).mean(0)
    # Four standard errors of 10,200 coin tosses.
    torch.testing.assert_close(mean, update[:5], rtol=0, atol=0.02)


def test_top_k_sends_the_largest_in_size_with_their_indices():
    update = torch.tensor([1.0, -5, 2, 4, -3])
    decoded, size = through(TopK(0.4), update)
    assert (decoded.tolist(), size) == ([0, -5, 0, 4, 0], 2 * 8)
    assert through(TopK(0.001), update)[0].tolist() == [0, -5, 0, 0, 0]


@pytest.mark.parametrize("codec", [Quantise(), TopK()])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_diverged_update_is_not_hidden(codec, value):
    assert not through(codec, torch.arange(300.0).index_fill(0, torch.tensor(7), value))[0].isfinite().all()
