import numpy as np
import pytest
from keras import ops

from fedexp.testing import difference

pytestmark = pytest.mark.jax


@pytest.mark.parametrize(
    ("left", "right", "is_equal"),
    [
        (ops.array(9), 9.0, True),
        ([1, (2, 3)], (1, [2, 3]), True),
        ([1, 2], [1, 2, 3], False),
        ({"a": np.ones(2)}, {"a": ops.ones(2)}, True),
        ({"a": np.ones(2)}, {"a": np.zeros(2)}, False),
        ({"a": np.ones(2)}, {"b": np.ones(2)}, False),
        (ops.ones(2), ops.ones(2), True),
        (ops.ones(2), ops.zeros(2), False),
        (ops.ones(2), ops.ones((1, 2)), False),
        (ops.ones(2), [1, 1], True),
        (np.ones(2), 1, False),
        (np.nan, ops.array(np.nan), True),
        (np.float32(0.1), 0.1, False),
        (np.int64(2**62), 2**62 + 1, False),
        ("a", "a", True),
        (None, 0, False),
    ],
)
def test_difference_in_either_order_is_none_only_for_equal_values(left, right, is_equal):
    assert (difference(left, right) is None) is is_equal
    assert (difference(right, left) is None) is is_equal


def test_difference_with_tolerance_scales_it_and_reports_the_index():
    actual, expected = ({"a": ops.array([100.0, value])} for value in (1.5, 1.0))
    assert difference(actual, expected, tolerance=0.01) is None
    assert difference(actual, expected, tolerance=0.001) == "result['a'][1] is 1.5, not 1.0"
