"""Rejects a model that is too large to train, before its weights are allocated."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedexp.core.errors import UsageError
from fedexp.core.model_support import get_model_support
from fedexp.core.resource_limits import get_memory_limit

# The Keras variables, the initial weights, the old and the new server state, the sum of updates,
# and a client's weights, gradients and update.
MIN_WEIGHT_COPIES = 8


@contextmanager
def limit_weight_memory() -> Iterator[None]:
    """Raises `UsageError` at the first variable that takes this thread's total over the limit."""
    memory_limit, total_bytes = get_memory_limit(), 0
    limit_error: UsageError | None = None

    def check_allocation(byte_count: int) -> None:
        nonlocal total_bytes, limit_error
        total_bytes += byte_count
        if total_bytes * MIN_WEIGHT_COPIES > memory_limit:
            limit_error = UsageError(
                f"The model's weights take at least {total_bytes / 1e9:,.1f} GB, and the limit is "
                f"{memory_limit / MIN_WEIGHT_COPIES / 1e9:,.1f} GB: training holds "
                f"{MIN_WEIGHT_COPIES} copies, and this process may use {memory_limit / 1e9:,.1f} "
                "GB of memory. Use a smaller model."
            )
            raise limit_error

    try:
        with get_model_support().observe_allocations(check_allocation):
            yield
    except Exception:
        if limit_error:  # Keras may have wrapped it in another exception
            raise limit_error from None
        raise
