"""`InferenceTrace` on JAX, read from a jaxpr. Its answers match those of TensorFlow's graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun
from keras import tree

from fedexp.core.model_support import OutputActivation, raise_hidden_state_error
from fedexp.core.types.values import Array, Tensor

_LINEAR_PRIMITIVES = {"dot_general", "conv_general_dilated"}
_LAYOUT_PRIMITIVES = {
    *("broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "reshape", "slice"),
    *("squeeze", "transpose"),
}
_PREPROCESSING_END_NAMES = {*_LINEAR_PRIMITIVES, "scan", "while", "_take", "take_along_axis"}
_CALL_PARAMETERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_GLOBAL_GENERATOR_MESSAGE = "[JAX RNG]"  # the start of Keras's error
_RESIZE_FUNCTION = "_resize"  # it multiplies by interpolation matrices, which are not kernels


@dataclass(frozen=True, eq=False)
class _Expression:
    """A value in a jaxpr whose calls are inlined. A constant depends on no input or weight."""

    primitive: str
    operands: Sequence["_Expression"] = ()
    is_constant: bool = False


class JaxprTrace:
    def __init__(self, model: Any, sample_inputs: Any) -> None:
        self._model, self._sample_inputs = model, sample_inputs
        self._weights = [variable.value for variable in model.weights]
        self._jaxprs: dict[int, Any] = {}  # by row count

    @property
    def output_activation(self) -> OutputActivation:
        jaxpr = self._trace_model(tree.flatten(self._sample_inputs))
        outputs = _build_expressions(jaxpr, [_Expression("input") for _ in jaxpr.invars])
        return _find_activation(outputs[0]) if outputs else "other"

    def compute_kernel_input(self, inputs: Sequence[Array], input_index: int) -> Array:
        jaxpr = self._trace_model(inputs)
        derived_variables = {jaxpr.invars[input_index]}
        for index, equation in enumerate(jaxpr.eqns):
            operands = (x for x in equation.invars if not isinstance(x, Literal))
            operand = next((x for x in operands if x in derived_variables), None)
            if operand is None:
                continue
            if _ends_preprocessing(equation):
                if not jnp.issubdtype(operand.aval.dtype, jnp.floating):
                    break
                prefix = jaxpr.replace(eqns=jaxpr.eqns[:index], outvars=[operand])
                arguments = *map(jnp.asarray, inputs), *self._weights
                return np.asarray(jaxpr_as_fun(prefix)(*arguments)[0])
            derived_variables.update(equation.outvars)
        return inputs[input_index]

    def _trace_model(self, inputs: Sequence[Array]) -> Any:
        """Returns a jaxpr from `inputs` and the weights to the output, unless that is nested."""

        def call_model(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
            state = list(zip(self._model.weights, weights, strict=True))
            with reject_global_generator(self._model), keras.StatelessScope(state):
                structure = tree.pack_sequence_as(self._sample_inputs, inputs)
                output = self._model(structure, training=False)
            return [] if tree.is_nested(output) else [output]

        if (row_count := len(inputs[0])) not in self._jaxprs:
            self._jaxprs[row_count] = jax.make_jaxpr(call_model)(list(inputs), self._weights)
        return self._jaxprs[row_count]


@contextmanager
def reject_global_generator(model: Any) -> Iterator[None]:
    """Raises `UsageError` if `model` draws random numbers without a seed while it is traced."""
    try:
        yield
    except ValueError as error:
        if _GLOBAL_GENERATOR_MESSAGE in str(error):
            raise_hidden_state_error(model.name, "the global seed generator")
        raise


def _get_callee(equation: Any) -> Any:
    """Returns the jaxpr that `equation` calls, or `None` if it is not a call to look into."""
    if equation.params.get("name") == _RESIZE_FUNCTION:
        return None
    return equation.params.get(_CALL_PARAMETERS.get(equation.primitive.name))


def _ends_preprocessing(equation: Any) -> bool:
    if {equation.primitive.name, equation.params.get("name")} & _PREPROCESSING_END_NAMES:
        return True
    callee = _get_callee(equation)
    return callee is not None and any(map(_ends_preprocessing, callee.eqns))


def _build_expressions(jaxpr: Any, arguments: Sequence[_Expression]) -> list[_Expression]:
    """Returns the expression of each output of `jaxpr`, in terms of `arguments`."""
    expressions = dict(zip(jaxpr.invars, arguments, strict=True))
    constant = _Expression("constant", is_constant=True)

    def get_expression(atom: Any) -> _Expression:
        return constant if isinstance(atom, Literal) else expressions.get(atom, constant)

    for equation in jaxpr.eqns:
        operands = list(map(get_expression, equation.invars))
        if (callee := _get_callee(equation)) is not None:
            results = _build_expressions(callee, operands)
        else:
            is_constant = all(operand.is_constant for operand in operands)
            expression = _Expression(equation.primitive.name, operands, is_constant)
            results = [expression] * len(equation.outvars)
        expressions.update(zip(equation.outvars, results, strict=True))
    return list(map(get_expression, jaxpr.outvars))


def _skip_layout(expression: _Expression) -> _Expression:
    while expression.primitive in _LAYOUT_PRIMITIVES:
        expression = expression.operands[0]
    return expression


def _find_activation(expression: _Expression) -> OutputActivation:
    expression = _skip_layout(expression)
    operands = list(map(_skip_layout, expression.operands))
    match expression.primitive, *(operand.primitive for operand in operands):
        case "logistic", _:
            return "sigmoid"
        case "div", "exp", "reduce_sum" if _skip_layout(operands[1].operands[0]) is operands[0]:
            return "softmax"
        case "div", "reduce_sum", _ if operands[1].is_constant:  # a mean
            return _find_activation(operands[0].operands[0])
        case "add", _, _ if not any(operand.is_constant for operand in operands):
            # A constant offset would mean that the model already converts to the label's units.
            return "linear" if "linear" in map(_find_activation, operands) else "other"
        case "conv_general_dilated", _, "rev":  # transposed, which `GraphTrace` does not count
            return "other"
    return "linear" if expression.primitive in _LINEAR_PRIMITIVES else "other"
