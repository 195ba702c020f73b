"""Addressed randomness: a draw depends on (seed, purpose, round, client...), never on earlier draws."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch


def derive_seed(seed: int, *address: int | str) -> int:
    """Hash `seed` and `address` to 63 bits, the same in every process and on every machine."""
    text = "\x1f".join(str(part) for part in (seed, *address))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1


def numpy_rng(seed: int, *address: int | str) -> np.random.Generator:
    """A generator whose draws follow from `seed` and `address` alone, as in `numpy_rng(0, "noise", 3)`."""
    return np.random.default_rng(derive_seed(seed, *address))


def torch_rng(seed: int, *address: int | str) -> torch.Generator:
    """As `numpy_rng`, for PyTorch. It is on the CPU, so that draws do not depend on the device."""
    return torch.Generator().manual_seed(derive_seed(seed, *address))


class GlobalGenerators:
    """Python's, NumPy's and PyTorch's global generators, and the generator of `device` if it is an accelerator."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device if device is not None and device.type != "cpu" else None

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self._device:
            state = torch.Generator(self._device).manual_seed(seed).get_state()
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    def states(self) -> Any:
        on_device = torch.get_device_module(self._device).get_rng_state(self._device) if self._device else None
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device

    def restore(self, states: Any) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if self._device:
            torch.get_device_module(self._device).set_rng_state(states[3], self._device)


@contextmanager
def seeded_globals(seed: int, *address: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for code that takes no generator, such as dropout. Then put them back.

    CUDA's generator is among them, and so is that of any other accelerator given as `device`.
    """
    if (device is None or device.type == "cpu") and torch.cuda.is_initialized():
        device = torch.device("cuda")
    generators, seed = GlobalGenerators(device), derive_seed(seed, *address)
    before, callers_seed = generators.states(), torch.initial_seed()
    # Reading CUDA's generator would start CUDA, so the seed is left for PyTorch to apply if the code starts it.
    may_start_cuda = not torch.cuda.is_initialized() and _has_gpu()
    generators.seed(seed)
    if may_start_cuda:
        torch.cuda.manual_seed_all(seed)
    try:
        yield
    finally:
        generators.restore(before)
        if may_start_cuda:
            torch.cuda.manual_seed_all(callers_seed)


@cache
def _has_gpu() -> bool:
    """Asks the driver's management library, which leaves the process free to fork."""
    return torch.cuda.device_count() > 0
