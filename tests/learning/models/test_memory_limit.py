"""The limit on a model's size."""

import pytest
from support import build_dense_model

import fedexp as fx
from fedexp.learning.models import memory_limit


@pytest.mark.jax
def test_limit_weight_memory_over_limit_raises_before_allocation(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 8e9)
    with memory_limit.limit_weight_memory():
        build_dense_model()
    with (
        pytest.raises(fx.UsageError, match=r"at least 16,000\.0 GB, and the limit is 1\.0 GB"),
        memory_limit.limit_weight_memory(),
    ):
        build_dense_model(classes=10**12)
