"""Variables that a local function creates. Each call creates and initializes its own."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from fedexp.backends.keras_private_api import allow_tensor_learning_rates
from fedexp.backends.tensorflow.private_api import (
    InaccessibleTensorError,
    create_unlifted_variable,
    get_created_variables,
    get_tf_function_creators,
)
from fedexp.core.errors import TracingError


@contextmanager
def local_variable_scope() -> Iterator[None]:
    """Keeps new variables in the function being traced. TensorFlow would lift them out."""
    graph = tf.compat.v1.get_default_graph()
    is_eager, enclosing_creators = tf.executing_eagerly(), get_tf_function_creators()

    def create_in_computation(initial_value: Any, settings: dict[str, Any]) -> Any:
        with tf.init_scope() if is_eager else graph.as_default():
            return create_unlifted_variable(initial_value, settings)

    def create_variable(_next_creator: Any, initial_value: Any = None, **settings: Any) -> Any:
        if tf.executing_eagerly():
            # Keras runs the initializers of an optimizer's slots under tf.init_scope. Any other
            # variable there, such as a global generator's, stays outside, and its use is refused.
            creator = create_in_computation if callable(initial_value) else create_unlifted_variable
            return creator(initial_value, settings)
        nested_creators = get_tf_function_creators()[len(enclosing_creators) :]
        created_variables = get_created_variables(nested_creators[-1]) if nested_creators else None
        if created_variables is None:
            return create_unlifted_variable(initial_value, settings)
        # This is the first trace of a nested tf.function. Registering the variable makes it trace
        # again, and discard this graph. A variable created only now is thus shared by its calls.
        try:
            variable = create_in_computation(_fold_constant(initial_value), settings)
        except (TypeError, InaccessibleTensorError):  # it depends on the nested graph
            variable = create_unlifted_variable(initial_value, settings)
        created_variables.append(weakref.ref(variable))
        return variable

    with tf.variable_creator_scope(create_variable), allow_tensor_learning_rates():
        try:
            yield
        except InaccessibleTensorError as error:
            if "dtype=resource" not in str(error):
                raise
            raise TracingError(
                "A variable is used outside the branch, loop or tf.function call that created it.",
                hint="Create the variable in the computation's own body, and pass it in.",
            ) from error


def _fold_constant(value: Any) -> Any:
    """Returns a symbolic constant as an array, which any graph can use, and else `value`."""
    constant = tf.get_static_value(value) if tf.is_symbolic_tensor(value) else None
    return value if constant is None else constant
