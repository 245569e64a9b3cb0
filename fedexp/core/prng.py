"""Counter-based random numbers: pure functions of (seed, purpose, round, client, step)."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from fedexp.core.backend import get_backend
from fedexp.core.types.values import Array

_SPLITMIX_CONSTANTS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 2**31


def fold_in(key: Any, data: Any) -> Any:
    """Derives a key from `key` and `data` with SplitMix64 (Steele, Lea and Flood, 2014).

    Both are uint64 arrays, or uint64 tensors of any backend. TensorFlow's tensors have no `>>`.
    """
    constants: Iterable[Any] = _SPLITMIX_CONSTANTS
    if not isinstance(key, np.ndarray | np.generic):  # JAX would narrow an untyped constant
        constants = (get_backend().fill((), value, np.uint64) for value in constants)
    increment, first_multiplier, second_multiplier, last_divisor = constants
    mixed = key + (data + 1) * increment
    mixed = (mixed ^ (mixed // 2**30)) * first_multiplier
    mixed = (mixed ^ (mixed // 2**27)) * second_multiplier
    return mixed ^ (mixed // last_divisor)


def derive_keys(seed: int, purpose: str, *indices: int | Array) -> Array:
    """Returns an int64 key for each element of the broadcast `indices`."""
    return _fold_in_indices(_derive_root_key(seed, purpose).copy(), indices).view(np.int64)


def create_generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    return np.random.default_rng(derive_keys(seed, purpose, *indices).view(np.uint64))


def draw_uniform(seed: int, purpose: str, *indices: int | Array) -> Array:
    """Returns a uniform sample from (0, 1) for each element of the broadcast `indices`."""
    return np.asarray(((derive_keys(seed, purpose, *indices).view(np.uint64) >> 12) + 0.5) / 2**52)


@lru_cache
def _derive_root_key(seed: int, purpose: str) -> Array:
    return _fold_in_indices(np.zeros(1, np.uint64), (seed, zlib.crc32(purpose.encode())))


def _fold_in_indices(key: Array, indices: Iterable[int | Array]) -> Array:
    for index in indices:
        key = fold_in(key, np.atleast_1d(index).astype(np.uint64))
    return key
