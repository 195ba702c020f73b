"""The C kernels against autograd, and their cache.

On a machine with AVX-512, `ATEN_CPU_CAPABILITY=avx2` before the command tests the AVX2 build. Under AddressSanitizer:

    CC="cc -g -fsanitize=address" LD_PRELOAD=$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
        pytest tests/training/test_cpu_kernels.py -k autograd

`FEDALIGN_TEST_SHAPES=1000` draws that many shapes for each property.
"""

import math
import os
import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedalign.config.model import ModelSettings
from fedalign.models import build_model
from fedalign.training.cpu import library, using
from fedalign.training.cpu.block import Block

many_shapes = settings(max_examples=int(os.environ.get("FEDALIGN_TEST_SHAPES", 60)))
# On both sides of one, two and more vectors of 4, 8 and 16 lanes.
counts = st.sampled_from([1, 2, 3, 4, 6, 8, 15, 16, 17, 24, 32, 33, 48, 64, 70])


@pytest.fixture(scope="module", autouse=True)
def compiled(private_cache):
    if "no C compiler" in library.fault() or "they need" in library.fault():
        pytest.skip(library.fault())


@st.composite
def layers(draw):
    """A block, the shapes of its tensors, how its inputs lie in memory, and a seed."""
    kind = draw(st.sampled_from(["convolution", "normalised", "linear"]))
    rest = draw(st.sampled_from(["last", "first", "cropped"])), draw(st.integers(0, 2**16))
    if kind == "linear":
        images, inputs, units = draw(st.integers(1, 140)), draw(counts | st.integers(500, 1_100)), draw(counts)
        return Block(), [(images, inputs), (units, inputs), (units,)], *rest
    side, pool, channels = draw(st.sampled_from([3, 5, 1, 2])), draw(st.sampled_from([2, 1])), draw(counts)
    groups = draw(st.integers(1, 2)) if kind == "normalised" else 0
    units = draw(st.sampled_from([16, 32, 48]) if groups else counts)
    inputs = draw(st.integers(1, 7)), channels, *(side + pool - 1 + draw(st.integers(0, 9)) for _ in range(2))
    return Block(pool, groups), [inputs, (units, channels, side, side), *[(units,)] * (3 if groups else 1)], *rest


def whole_numbers(shapes, seed):
    """Small enough for every sum to be exact, and for many to tie or be zero."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-2, 3, shape, generator=generator).float() for shape in shapes]


def placed(inputs, layout):
    if layout == "first":
        return inputs
    margin = (0, 3, 0, 1)[: inputs.ndim] if layout == "cropped" else (0, 0)
    # A read outside the crop would spoil the result.
    larger = functional.pad(inputs, margin, value=math.nan)
    larger = larger.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else larger
    return larger[tuple(map(slice, inputs.shape))]


def by_autograd(block, tensors, gradient):
    """The outputs and gradients from PyTorch's layers, in their usual order."""
    inputs, weight, bias, *affine = tensors = [one.detach().requires_grad_() for one in tensors]
    sums = functional.linear(inputs, weight, bias) if weight.ndim == 2 else functional.conv2d(inputs, weight, bias)
    sums = functional.group_norm(sums, block.groups, *affine) if block.groups else sums
    outputs = (functional.max_pool2d(sums, 2) if block.pool == 2 else sums).relu()
    return [outputs, *torch.autograd.grad(outputs, tensors, gradient.to(outputs.dtype))]


def refuse(*arguments):
    raise AssertionError("PyTorch did the work")


@many_shapes
@given(layers(), st.booleans())
def test_outputs_and_gradients_are_autograds_with_ties_and_odd_sides(layer, wants_inputs):
    block, shapes, layout, seed = layer
    tensors = whole_numbers(shapes, seed)
    if block.groups:
        # Off zero, so that rounding cannot decide whether a unit fires.
        tensors[-1] += 0.3137
    tensors[0] = placed(tensors[0], layout)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(Block, "in_pytorch", refuse)
        outputs, kept = block.forward(tensors)
        [gradient] = whole_numbers([outputs.shape], seed + 1)
        found = [outputs, *block.backward(tensors, kept, gradient, wants_inputs=wants_inputs)]
        assert torch.equal(block(*tensors), outputs)
    assert (found[1] is not None) == wants_inputs
    for own, expected in zip(found, by_autograd(block, [one.double() for one in tensors], gradient), strict=True):
        tolerance = 1e-4 * (1 + expected.abs().max().item()) if block.groups else 0
        if own is not None:
            torch.testing.assert_close(own.double(), expected, rtol=0, atol=tolerance)


@many_shapes
@given(layers(), st.sampled_from([math.nan, math.inf, -math.inf]), st.integers(0, 5), st.floats(0, 1))
def test_a_value_that_is_not_finite_spreads_as_in_autograd(layer, value, which, place):
    block, shapes, layout, seed = layer
    tensors = whole_numbers(shapes, seed)
    if block.groups:
        tensors[-1] += 0.3137
    [gradient] = whole_numbers([block.in_pytorch(*tensors).shape], seed + 1)
    spoilt = [gradient, *tensors][which % (1 + len(tensors))].view(-1)
    spoilt[round(place * (len(spoilt) - 1))] = value
    tensors = [one.requires_grad_() for one in (placed(tensors[0], layout), *tensors[1:])]
    outputs = block(*tensors)
    found = [outputs, *torch.autograd.grad(outputs, tensors, gradient)]
    for own, expected in zip(found, by_autograd(block, tensors, gradient), strict=True):
        torch.testing.assert_close(own, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ({"name": "cnn"}, (3, 32, 32)),
        ({"name": "cnn", "width": 5}, (1, 27, 35)),
        ({"name": "cnn", "width": 16, "norm": "group"}, (3, 32, 32)),
        ({"name": "cnn", "width": 8, "norm": "layer"}, (3, 25, 25)),
        ({"name": "lenet"}, (3, 33, 30)),
        ({"name": "mlp", "width": 256}, (1, 28, 28)),
    ],
)
def test_a_whole_model_has_autograds_first_and_second_derivatives(model, shape):
    torch.manual_seed(0)
    model, inputs, labels = build_model(ModelSettings(**model), shape, 4), torch.randn(4, *shape), torch.arange(4)
    weights, results = list(model.parameters()), []
    for kernels in ("c", "pytorch"):
        with using(kernels, model):
            loss = functional.cross_entropy(model(inputs), labels)
        first = torch.autograd.grad(loss, weights, retain_graph=True)
        norm = sum(one.square().sum() for one in torch.autograd.grad(loss, weights, create_graph=True))
        results.append(
            [
                nn.utils.parameters_to_vector(map(torch.Tensor.contiguous, one))
                for one in (first, torch.autograd.grad(norm, weights))
            ]
        )
    assert not torch.equal(results[0][0], results[1][0]) and "forward" not in vars(model)
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


def test_hooks_and_transforms_see_pytorchs_own_layers():
    torch.manual_seed(0)
    model, inputs = build_model(ModelSettings(width=4), (1, 20, 20), 3), torch.randn(2, 1, 20, 20)
    expected = torch.vmap(model)(inputs[:, None])
    with using("c", model), torch.no_grad():
        assert torch.equal(torch.vmap(model)(inputs[:, None]), expected)
        model.pool2.register_forward_hook(lambda layer, inputs, output: output * 0)
        assert torch.equal(model(inputs), model(-inputs))
        with pytest.raises(RuntimeError, match="channels"):
            model(inputs.expand(2, 3, 20, 20))


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Sets up an empty cache, and a quick compiler. Returns a function that gives the commands so far."""
    log, compiler = tmp_path / "log", tmp_path / "quick-cc"
    compiler.write_text(
        f'#!/bin/sh\necho "$@" >> {log}\nfor out; do :; done\necho "int x;" | cc -shared -xc - -o $out\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("FEDALIGN_CACHE", str(tmp_path / "cache"))
    return lambda: log.read_text().splitlines()


def test_a_shared_cache_holds_a_library_for_each_kind_of_machine(tmp_path, compiles, monkeypatch):
    for vectors in ("AVX2", "AVX512", "AVX2", "AVX512"):
        library.load(vectors)
    assert ["-mavx512f" in command for command in compiles()] == [False, True]
    monkeypatch.setattr(platform, "libc_ver", lambda: ("musl", "1"))
    library.load("AVX2")
    monkeypatch.setattr(library, "source", lambda: "edited")
    library.load("AVX2")
    assert len(list(tmp_path.glob("cache/kernels/*.so"))) == 4
    assert not any("native" in command for command in compiles())


def test_a_damaged_or_unwritable_cache_only_costs_a_compile(tmp_path, compiles, monkeypatch):
    library.load("AVX2")
    [file] = tmp_path.glob("cache/kernels/*.so")
    whole = file.read_bytes()
    # A new file, since this process has the old one mapped.
    file.unlink()
    file.write_bytes(whole[:1_000])
    library.load("AVX2")
    assert len(file.read_bytes()) == len(whole)
    monkeypatch.setenv("FEDALIGN_CACHE", str(file))
    library.load("AVX2")
    assert len(compiles()) == 3


@pytest.mark.parametrize(
    ("compiler", "vectors", "cause"),
    [
        ("no-such-cc", "AVX2", "no C compiler called no-such-cc"),
        ("false", "AVX2", "false failed"),
        ("cc", "VSX", "NEON"),
    ],
)
def test_a_machine_that_cannot_build_them_says_why(compiles, monkeypatch, compiler, vectors, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(library.BuildError, match=cause):
        library.load(vectors)
