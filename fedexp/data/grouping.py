"""Groups rows by a small integer key, in time linear in the number of rows."""

import numpy as np

from fedexp.core.types.values import Array


def argsort_stable(keys: Array) -> Array:
    """Returns the stable `argsort` of non-negative `keys`, by NumPy's 16-bit radix sort."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    for shift in range(16, int(keys.max(initial=0)).bit_length(), 16):
        order = order[np.argsort((keys >> shift).astype(np.uint16)[order], kind="stable")]
    return order


def group_rows_by_key(keys: Array) -> dict[int, Array]:
    """Returns the row indices of each distinct value of `keys`, in ascending order of the keys."""
    min_key = int(keys.min(initial=0))
    order = argsort_stable(keys.astype(np.int64) - min_key)
    starts = np.flatnonzero(np.diff(keys[order], prepend=min_key - 1))
    return dict(zip(keys[order[starts]].tolist(), np.split(order, starts[1:]), strict=False))


def draw_ranks_within_groups(keys: Array, rng: np.random.Generator) -> Array:
    """Returns each row's index in a random permutation of the rows that have the same key."""
    permutation, group_sizes = rng.permutation(len(keys)), np.bincount(keys)
    group_starts = np.cumsum(group_sizes) - group_sizes
    sorted_ranks = np.arange(len(keys)) - np.repeat(group_starts, group_sizes)
    ranks = np.empty(len(keys), np.int64)
    ranks[permutation[argsort_stable(keys[permutation])]] = sorted_ranks
    return ranks
