"""Seeded random number generators that leave the caller's global state unchanged."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def make_generator(*key: int, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator whose stream is determined by `key`, and is independent of every other key's."""
    seed_sequence = np.random.SeedSequence([part % 2**64 for part in key])
    seed = int(seed_sequence.generate_state(1)[0])
    return torch.Generator(device).manual_seed(seed)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which layers such as dropout sample from, and restore their state on exit."""
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices):
        torch.default_generator.manual_seed(seed)
        if cuda_devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def seed_cpu_rngs(seed: int) -> None:
    """Seed the global generators of torch on the CPU, of NumPy and of `random`."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def fork_all_rngs(seed: int, device: torch.device) -> Iterator[None]:
    """As `fork_seeded_rng`, and also for NumPy and `random`, which a user's function may sample from."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with fork_seeded_rng(seed, device):
            seed_cpu_rngs(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
