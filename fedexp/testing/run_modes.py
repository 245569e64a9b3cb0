"""Checks that a TensorFlow function agrees when run eagerly, traced, compiled and saved.

TensorFlow is imported on use, so that `fedexp.testing` can be imported without it.
"""

import inspect
import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from fedexp.testing.equality import difference


class RunMode(IntEnum):
    """A way to run a TensorFlow function.

    Attributes:
        RAW: Called directly, with eager execution.
        FUNCTION: Traced by `tf.function`.
        SAVED: Traced, written as a SavedModel, and loaded again.
        XLA: Traced with `jit_compile=True`.
    """

    RAW = 0
    FUNCTION = 1
    SAVED = 2
    XLA = 3


# SAVED is last because, without an input signature, it has only the traces that FUNCTION created.
RUN_ORDER = (RunMode.RAW, RunMode.FUNCTION, RunMode.XLA, RunMode.SAVED)


@dataclass(frozen=True)
class Example:
    """One call of the function under test, and its expected result.

    Attributes:
        arg: The positional arguments.
        out: The expected result, which is compared by `difference`.
        failure: The modes that must raise or return another result. As a mapping, it gives for
            each mode a regular expression that the failure's message must match.
        bugs: References to the known bugs that explain `failure`.
    """

    arg: tuple[Any, ...]
    out: Any
    failure: Collection[RunMode] | Mapping[RunMode, str] = ()
    bugs: Sequence[str] = ()


@dataclass(frozen=True)
class Record:
    """The result of `check_consistency`.

    Attributes:
        source: The function's source code, or its docstring if the source is unavailable.
        examples: The examples that were checked.
    """

    source: str
    examples: Sequence[Example]


def in_mode(mode: RunMode, function: Callable[..., Any], traced: Any) -> Any:
    """Returns a callable that runs `function` in `mode`.

    Args:
        mode: The run mode.
        function: The undecorated Python function.
        traced: The `tf.function` of `function`. `FUNCTION` and `SAVED` share its traces.
    """
    import tensorflow as tf

    if mode is RunMode.XLA:
        return tf.function(function, input_signature=traced.input_signature, jit_compile=True)
    if mode is not RunMode.SAVED:
        return function if mode is RunMode.RAW else traced
    module = tf.Module()
    module.function = traced
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(module, directory)
        loaded = tf.saved_model.load(directory)
    return lambda *arguments: loaded.function(*arguments)  # keeps `loaded` and its variables alive


def check_consistency(
    function: Callable[..., Any],
    examples: Sequence[Example],
    input_signature: Sequence[Any] | None = None,
    skip_modes: Collection[RunMode] = (),
) -> Record:
    """Runs `function` on each of `examples` in the modes `RAW`, `FUNCTION`, `XLA` and `SAVED`.

    An error in preparing a mode, such as in saving, propagates. Skip that mode to avoid it.

    Args:
        function: A TensorFlow function, without the decorator `tf.function`.
        examples: The arguments, expected results and expected failures.
        input_signature: The input signature for `tf.function`.
        skip_modes: The modes not to run.

    Returns:
        The function's source and `examples`.

    Raises:
        AssertionError: If a mode fails unexpectedly, or does not fail as `Example.failure` states.
    """
    import tensorflow as tf

    traced = tf.function(function, input_signature=input_signature)
    for mode in (mode for mode in RUN_ORDER if mode not in skip_modes):
        mode_function = in_mode(mode, function, traced)
        for index, example in enumerate(examples):
            _check_example(mode_function, example, mode, f"In mode {mode.name}, example {index}")
    try:
        return Record(inspect.getsource(function), examples)
    except (OSError, TypeError):
        return Record(function.__doc__ or "", examples)


def _check_example(
    function: Callable[..., Any], example: Example, mode: RunMode, prefix: str
) -> None:
    cause = None
    try:
        failure = difference(function(*example.arg), example.out)
    except Exception as error:
        failure, cause = f"{type(error).__name__}: {error}", error
    if mode not in example.failure:
        if failure:
            raise AssertionError(f"{prefix} failed: {failure}") from cause
        return
    if not failure:
        raise AssertionError(f"{prefix} was expected to fail, but returned Example.out.")
    pattern = example.failure[mode] if isinstance(example.failure, Mapping) else ""
    if not re.search(pattern, failure):
        raise AssertionError(f"{prefix} did not fail with {pattern!r}, but: {failure}") from cause
