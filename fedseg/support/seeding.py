"""Derive each random stream from its purpose, so that no result depends on the worker or on global state."""

import hashlib

import numpy as np


def derive_seed(*purpose: int | str) -> int:
    """Return a 63-bit hash of `purpose`, such as (seed, "patches", round_number), identical on every machine."""
    digest = hashlib.sha256(repr(purpose).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def derive_rng(*purpose: int | str) -> np.random.Generator:
    """Return a NumPy generator seeded with `derive_seed(*purpose)`."""
    return np.random.default_rng(derive_seed(*purpose))
