"""What is specific to the JAX backend: shape inference, 64-bit values and its refusals."""

import sys

import numpy as np
import pytest
from keras import ops

import fedexp as fx

pytestmark = pytest.mark.jax


def test_jax_session_has_not_imported_tensorflow():
    assert sys.modules["tensorflow"] is None


def test_trace_with_unknown_dimension_infers_unknown_result_dimensions():
    @fx.local_computation(fx.parse_type("float32[?,3]"))
    def summarize_rows(rows):
        return {"doubled": ops.concatenate([rows, rows]), "total": ops.sum(rows, 0)}

    assert str(summarize_rows.type_signature.result) == "<doubled=float32[?,3],total=float32[3]>"
    for row_count in (0, 1, 5):
        result = summarize_rows(np.ones((row_count, 3), np.float32))
        assert result["doubled"].shape == (2 * row_count, 3)
        assert result["total"].tolist() == [row_count] * 3


@pytest.mark.parametrize("notation", ["string", "int32*", "'float32'(shape=None)"])
def test_local_function_with_unsupported_parameter_raises_tracing_error(notation):
    with pytest.raises(fx.TracingError, match="numeric tensors of known rank") as caught:
        fx.local_computation(lambda _: 0, fx.parse_type(notation))
    assert caught.value.where.file == __file__


def test_tf_computation_raises_usage_error():
    with pytest.raises(fx.UsageError, match="tf_computation needs the backend tensorflow"):
        fx.tf_computation(lambda: 0)
