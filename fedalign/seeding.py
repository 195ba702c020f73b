"""Addressed randomness: a draw depends on (seed, purpose, round, client...), never on earlier draws."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, *address: int | str) -> int:
    """Hash an address to 63 bits, the same in every process and on every machine."""
    text = "\x1f".join(str(part) for part in (seed, *address))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1


def numpy_rng(seed: int, *address: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *address))


def torch_rng(seed: int, *address: int | str) -> torch.Generator:
    """A CPU generator, so that draws do not depend on the device."""
    return torch.Generator().manual_seed(derive_seed(seed, *address))


@contextmanager
def seeded_globals(seed: int, *address: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for code that takes none (dropout, initialisers), then put them back."""
    value = derive_seed(seed, *address)
    accelerator = device if device is not None and device.type != "cpu" else None
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices, device_type = ([accelerator], accelerator.type) if accelerator else ([], "cuda")
    with torch.random.fork_rng(devices, device_type=device_type):
        torch.default_generator.manual_seed(value)
        if accelerator:
            state = torch.Generator(accelerator).manual_seed(value).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        random.seed(value)
        np.random.seed(value % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
