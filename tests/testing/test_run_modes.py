import tempfile

import numpy as np
import pytest
import tensorflow as tf

from fedexp import testing
from fedexp.testing import Example, RunMode, check_consistency, difference

RAW, FUNCTION, SAVED, XLA = RunMode
TRACED_MODES = [FUNCTION, XLA, SAVED]
NOT_RESTORED = {SAVED: "Found zero restored functions"}


class PlainObject:
    value = 3.0


def create_tensor_array():
    return tf.TensorArray(tf.float32, 2).write(0, 1.0).write(1, 2.0)


def compute_square(x):
    return x * x


def test_run_mode_has_documented_values_and_order():
    assert [mode.value for mode in (RAW, FUNCTION, SAVED, XLA)] == [0, 1, 2, 3]
    assert testing.run_modes.RUN_ORDER == (RAW, FUNCTION, XLA, SAVED)


OBJECT = PlainObject()
CASES = {
    "python float": (compute_square, Example((3.2,), 10.240000000000002, TRACED_MODES), {}),
    "python float, traced": (compute_square, Example((3.2,), 10.239999771118164, [RAW]), {}),
    "float32": (compute_square, Example((tf.constant(3.2),), 10.24000072479248), {}),
    "attribute": (lambda o: tf.constant(o.value), Example((OBJECT,), 3.0, NOT_RESTORED), {}),
    "array argument": (
        lambda a: a.stack(), Example((create_tensor_array(),), [1, 2], NOT_RESTORED), {},
    ),
    "object result": (
        lambda _: OBJECT,
        Example(
            (1,), OBJECT, dict.fromkeys([FUNCTION, XLA],
            "must return zero or more Tensors") | NOT_RESTORED,
        ),
        {},
    ),
    "array result": (
        create_tensor_array,
        Example((), [1, 2], {FUNCTION: "", XLA: "TensorList crossing the XLA/TF boundary"}),
        {"skip_modes": [SAVED]},
    ),
    "array signature": (
        lambda a: a.stack(),
        Example((create_tensor_array(),), [1, 2], dict.fromkeys([FUNCTION, XLA], "ValueError")),
        {"skip_modes": [SAVED], "input_signature": [tf.TensorArraySpec([], tf.float32)]},
    ),
    "new variable": (
        lambda: tf.Variable(1.0) + 1,
        Example((), 2, dict.fromkeys([FUNCTION, XLA], "singleton tf.Variables")),
        {"skip_modes": [SAVED]},
    ),
    "index": (
        lambda i: tf.gather([1.0, 2.0, 3.0], i),
        Example(
            (tf.constant(5),), 3.0, dict.fromkeys([RAW, FUNCTION, SAVED], r"is not in \[0, 3\)"),
        ),
        {},
    ),
    "string": (
        lambda text: tf.strings.length(text),
        Example((tf.constant("abc"),), 3, {XLA: "Detected unsupported operations"}),
        {},
    ),
    "wrong everywhere": (lambda: 0, Example((), 1, list(RunMode), bugs=["b/1"]), {}),
    "no traces": (
        compute_square, Example((tf.constant(2),), 4, [SAVED]), {"skip_modes": [FUNCTION]},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_check_consistency_with_declared_failures_returns_record(name):
    function, example, settings = CASES[name]
    record = check_consistency(function, [example], **settings)
    assert record.examples == [example]
    assert record.source


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (Example((2,), 5), "RAW, example 0 failed: result is 4, not 5"),
        (Example((2,), 4, [XLA]), "XLA, example 0 was expected to fail"),
        (Example(("a",), 4, {RAW: "other text"}), "did not fail with 'other text'"),
    ],
)
def test_check_consistency_with_wrong_expectation_raises_assertion_error(example, message):
    with pytest.raises(AssertionError, match=message):
        check_consistency(compute_square, [example])


def test_check_consistency_with_error_in_saving_propagates_it():
    example = Example((), 2, TRACED_MODES)
    with pytest.raises(ValueError, match=r"singleton tf\.Variables"):
        check_consistency(lambda: tf.Variable(1.0) + 1, [example])


def test_check_consistency_with_keyboard_interrupt_propagates_it():
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check_consistency(raise_interrupt, [Example((), 0, list(RunMode))])


def test_check_consistency_removes_its_saved_model(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    check_consistency(compute_square, [Example((tf.constant(2),), 4)])
    assert [path for path in tmp_path.iterdir() if "autograph" not in path.name] == []


def create_sparse_tensor(value):
    return tf.SparseTensor([[0, 1]], [value], [2, 2])


@pytest.mark.parametrize(
    ("left", "right", "is_equal"),
    [
        (create_tensor_array(), np.array([1, 2]), True),
        (create_sparse_tensor(1), create_sparse_tensor(1), True),
        (create_sparse_tensor(1), create_sparse_tensor(2), False),
    ],
)
def test_difference_with_tensor_arrays_and_sparse_tensors_compares_elements(left, right, is_equal):
    assert (difference(left, right) is None) is is_equal
    assert (difference(right, left) is None) is is_equal
