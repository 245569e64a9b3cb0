"""`RowMasking` on JAX: checks in a jaxpr that padded rows cannot affect the results.

The function is traced with a symbolic row count `n`, so a value's shape shows its row axis. Every
live equation must preserve this invariant: a value either has no row axis and depends on neither
the rows nor `n`, or has one of size `k * n`, whose block `i` depends only on row `i`. The exception
is `_sum_unpadded_rows`, the one operation that may remove a row axis.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim, symbolic_shape
from jax.extend.core import Literal, jaxprs_in_params

from fedexp.backends.jax.assertions import collect_assertions
from fedexp.backends.jax.jax_backend import create_shape_struct
from fedexp.core.model_support import RowMasking
from fedexp.core.types.definitions import Type, get_tensor_types
from fedexp.core.types.values import Tensor

# These mix rows only by removing or duplicating the row axis, which the shapes show.
_SHAPE_CHECKED_PRIMITIVES = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp convert_element_type copy cos cosh digamma div dot_general eq
    erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow iota is_finite le lgamma log log1p
    logistic lt max min mul ne neg nextafter not or pow reduce_and reduce_max reduce_min reduce_or
    reduce_precision reduce_prod reduce_sum rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square squeeze stack stop_gradient
    sub tan tanh transpose unstack xor""".split()  # noqa: SIM905
)
# The parameter that names the axes along which each primitive moves or combines elements.
_AXIS_PARAMETERS = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    **dict.fromkeys(("split", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
}
# A custom gradient is not in the jaxpr, so only JAX's own, such as ReLU's, are accepted.
_CALL_PRIMITIVES = {"checkpoint", "closed_call", "cond", "custom_jvp_call", "jit", "scan", "while"}


class JaxRowMasking(RowMasking):
    def sum_rows(self, values: Tensor, row_mask: Tensor) -> Tensor:
        block_size, remainder = divmod(values.shape[0], row_mask.shape[0])
        if remainder != 0:
            raise ValueError(
                f"values has the shape {values.shape}, which lacks a leading row axis."
            )
        blocks = values.reshape(row_mask.shape[0], block_size, *values.shape[1:])
        return jax.jit(_sum_unpadded_rows)(blocks, row_mask)  # one equation, with its name

    def is_padding_invariant(self, function: Callable[..., Any], parameter: Type) -> bool:
        (row_count,) = symbolic_shape("n")
        leaves = [create_shape_struct(leaf, row_count) for leaf in get_tensor_types(parameter)]

        def call_function(*leaves: Tensor) -> Any:
            return collect_assertions(partial(function, *leaves))[0]

        try:
            jaxpr = jax.make_jaxpr(call_function)(*leaves)
        except Exception:  # any code that needs a concrete row count, in whichever way it fails
            return False
        return _is_rowwise_jaxpr(jaxpr)


def _sum_unpadded_rows(blocks: Tensor, row_mask: Tensor) -> Tensor:
    is_real = jnp.expand_dims(row_mask, range(1, blocks.ndim))
    return jnp.sum(blocks, (0, 1), where=is_real)


def _is_rowwise_jaxpr(jaxpr: Any) -> bool:
    return all(map(_is_rowwise_equation, _iterate_live_equations(jaxpr)))


def _iterate_live_equations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations on which an output of `jaxpr` depends."""
    live_variables = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    for equation in reversed(jaxpr.eqns):
        if not live_variables.isdisjoint(equation.outvars):
            live_variables.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            yield equation


def _find_row_axes(atom: Any) -> list[int]:
    return [axis for axis, size in enumerate(atom.aval.shape) if is_symbolic_dim(size)]


def _is_valid_shape(atom: Any) -> bool:
    """Whether `atom` has at most one symbolic size, which is a constant multiple of `n`."""
    sizes = [str(atom.aval.shape[axis]) for axis in _find_row_axes(atom)]
    return not sizes or (len(sizes) == 1 and sizes[0].lstrip("0123456789") in ("n", "*n"))


def _is_rowwise_equation(equation: Any) -> bool:
    name, parameters = equation.primitive.name, equation.params
    if not all(map(_is_valid_shape, equation.outvars)):
        return False
    if name == "jit" and parameters["name"] == _sum_unpadded_rows.__name__:
        return True
    if name == "custom_jvp_call" and not _is_defined_by_jax(parameters["call_jaxpr"]):
        return False
    if name in _CALL_PRIMITIVES:
        is_scan_over_rows = is_symbolic_dim(parameters.get("length", 0))
        return not is_scan_over_rows and all(map(_is_rowwise_jaxpr, jaxprs_in_params(parameters)))
    has_row_output = [bool(_find_row_axes(variable)) for variable in equation.outvars]
    if any(map(_find_row_axes, equation.invars)):
        return all(has_row_output) and _preserves_rows(equation)
    if name == "random_bits" and all(has_row_output):
        # A partitionable draw is a function of the element's flat index.
        is_indexed = jax.config.jax_threefry_partitionable and "fry" in str(equation.invars[0].aval)
        return is_indexed and _count_outer_elements(equation.outvars[0]) == 1
    if name == "tile" and all(has_row_output):
        return bool(equation.invars[0].aval.shape[_find_row_axes(equation.outvars[0])[0]] == 1)
    if any(has_row_output):
        return name in ("broadcast_in_dim", "iota")
    return name != "dim_as_value" and not list(jaxprs_in_params(parameters))


def _is_defined_by_jax(jaxpr: Any) -> bool:
    return Path(jaxpr.debug_info.func_filename or "").is_relative_to(Path(jax.__file__).parent)


def _count_outer_elements(atom: Any) -> int:
    """Returns the product of the sizes before the row axis of `atom`."""
    return int(prod(atom.aval.shape[: _find_row_axes(atom)[0]]))


def _preserves_rows(equation: Any) -> bool:
    """Checks an `equation` that has a row axis in an operand and in every result."""
    name, parameters = equation.primitive.name, equation.params
    if name in _SHAPE_CHECKED_PRIMITIVES:
        return True
    operand, result = equation.invars[0], equation.outvars[0]
    if not (row_axes := _find_row_axes(operand)):
        return bool(name == "gather")  # a lookup in a shared table
    (axis,) = row_axes
    size = operand.aval.shape[axis]
    if name in _AXIS_PARAMETERS:
        return axis not in jax.tree.leaves(parameters[_AXIS_PARAMETERS[name]])
    match name:
        case "reshape" if parameters["dimensions"] is None:
            return _count_outer_elements(operand) == _count_outer_elements(result)
        case "slice" | "dynamic_slice":
            return bool(result.aval.shape[axis] == size)
        case "dynamic_update_slice":
            return bool(equation.invars[1].aval.shape[axis] == size)
        case "tile":
            return bool(parameters["reps"][axis] == 1)
        case "pad":
            return not any(parameters["padding_config"][axis])
        case "gather":
            is_batched = axis in parameters["dimension_numbers"].operand_batching_dims
            return is_batched or bool(parameters["slice_sizes"][axis] == size)
        case "scatter" | "scatter-add":
            _, indices, updates = equation.invars
            numbers = parameters["dimension_numbers"]
            is_window = any(updates.aval.shape[i] == size for i in numbers.update_window_dims)
            is_indexed = _find_row_axes(indices) or axis in numbers.scatter_dims_to_operand_dims
            return bool(is_window and not is_indexed)
        case "conv_general_dilated":
            is_batch_axis = bool(axis == parameters["dimension_numbers"].lhs_spec[0])
            has_shared_kernel = not _find_row_axes(equation.invars[1])
            return bool(
                is_batch_axis and has_shared_kernel and parameters["batch_group_count"] == 1
            )
        case "reduce_window_max" | "reduce_window_min" | "reduce_window_sum":
            steps = "window_dimensions", "window_strides", "base_dilation"
            is_unpadded = not any(parameters["padding"][axis])
            return is_unpadded and all(parameters[step][axis] == 1 for step in steps)
    return False
