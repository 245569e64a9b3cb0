"""Selects the corrupt clients, and poisons their rows.

An attack's `repr`, with its class and field names, is part of the poisoned store's fingerprint.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.prng import create_generator, draw_uniform
from fedexp.core.types.values import Array
from fedexp.data.store import Store, copy_aligned

_TRIGGER_SIZE = 3


def draw_corrupt_mask(population: int, share: float, seed: int) -> Array:
    """Returns a mask that selects the fraction `share` of `population` clients.

    For one `seed`, the clients of a smaller `share` are a subset of those of a larger one.
    """
    is_corrupt, corrupt_count = np.zeros(population, bool), round(share * population)
    if share and not corrupt_count:
        raise UsageError(
            f"attack.share={share} selects none of the {population:,} clients. Raise it."
        )
    if share:
        order = create_generator(seed, "corrupt").permutation(population)
        is_corrupt[order[:corrupt_count]] = True
    return is_corrupt


@dataclass(frozen=True)
class LabelFlip:
    """Changes the class c of C to C - 1 - c.

    Attributes:
        share: The fraction of clients that are corrupt.
        factor: The factor by which they also scale their updates.
    """

    share: float
    factor: float

    def poison_store(self, store: Store, is_corrupt: Array, class_count: int, seed: int) -> Store:
        """Returns `store` with the labels flipped at the clients that `is_corrupt` selects."""
        y, is_flipped = copy_aligned(store.columns_by_name["y"]), np.repeat(is_corrupt, store.sizes)
        y[is_flipped] = class_count - 1 - y[is_flipped]
        return _replace_columns(store, (self, is_corrupt.tolist()), y=y)


@dataclass(frozen=True)
class Backdoor:
    """Adds a trigger to some rows, and labels them `target` (Gu et al., 2017).

    The trigger is the maximum of the training features, written to an image's bottom right 3×3
    pixels or to a vector's last three elements.

    Attributes:
        share: The fraction of clients that are corrupt.
        factor: The factor by which they also scale their updates.
        target: The class that the trigger is to cause.
        rows: The probability that a corrupt client's row gets the trigger.
    """

    share: float
    factor: float
    target: int
    rows: float

    def poison_store(self, store: Store, is_corrupt: Array, class_count: int, seed: int) -> Store:
        """Returns `store` with triggers in rows of the clients that `is_corrupt` selects."""
        if self.target >= class_count:
            raise UsageError(
                f"attack.target must be a class from 0 to {class_count - 1}, but it is "
                f"{self.target}."
            )
        x, y = (copy_aligned(store.columns_by_name[name]) for name in ("x", "y"))
        rows = np.flatnonzero(np.repeat(is_corrupt, store.sizes))
        rows = rows[draw_uniform(seed, "backdoor", rows) < self.rows]
        x[rows, *_get_trigger_slices(x)], y[rows] = store.features.max(), self.target
        return _replace_columns(store, (self, is_corrupt.tolist(), seed), x=x, y=y)

    def create_triggered_store(self, test: Store, train: Store) -> Store:
        """Returns the rows of `test` of other classes, with the trigger and the label `target`."""
        is_other_class = test.columns_by_name["y"] != self.target
        columns = {
            name: copy_aligned(column[is_other_class])
            for name, column in test.columns_by_name.items()
        }
        columns["x"][:, *_get_trigger_slices(columns["x"])] = train.features.max()
        columns["y"][:] = self.target
        owners = np.repeat(np.arange(len(test.sizes)), test.sizes)[is_other_class]
        return Store(columns, np.bincount(owners, minlength=len(test.sizes)), test.client_names)


def _get_trigger_slices(x: Array) -> list[Any]:
    return [slice(-_TRIGGER_SIZE, None)] * min(x.ndim - 1, 2)


def _replace_columns(store: Store, modification: object, **columns: Array) -> Store:
    fingerprint = store.derive_fingerprint(modification)
    return Store(store.columns_by_name | columns, store.sizes, store.client_names, fingerprint)
