"""The client stores of an engine, and their columns as tensors."""

from collections.abc import Sequence

import numpy as np

from fedexp.backends.tensorflow.tensor_conversion import to_shared_tensor
from fedexp.core.client_store import ClientStore, find_store
from fedexp.core.ir.program import Operation
from fedexp.core.types.values import Tensor


class BoundStores:
    """Resolves a `read_batches` operation to one of `stores`, by its fingerprint."""

    def __init__(self, stores: Sequence[ClientStore]) -> None:
        self._stores = tuple(stores)
        self._columns: dict[str, list[Tensor]] = {}

    def get_store(self, read: Operation) -> ClientStore:
        return find_store(self._stores, read.attributes["store"])

    def get_columns(self, read: Operation) -> list[Tensor]:
        """Returns the columns of the store of `read`, without a copy where possible."""
        store = self.get_store(read)
        if store.fingerprint not in self._columns:
            # Padding reads row 0, so there must be one.
            columns = (c if len(c) else np.zeros((1, *c.shape[1:]), c.dtype) for c in store.columns)
            self._columns[store.fingerprint] = list(map(to_shared_tensor, columns))
        return self._columns[store.fingerprint]
