"""Every use of TensorFlow's private modules, attributes and operations.

`pyproject.toml` pins TensorFlow's minor version for these, and
`tests/backends/tensorflow/test_private_api.py` fails when one of them changes.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.atomic_function import from_function_def
from tensorflow.python.framework import errors_impl, op_def_registry
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import control_flow_util, control_flow_util_v2, gradients_util
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

from fedexp.core.types.values import Leaves, Tensor

InaccessibleTensorError: type[Exception] = errors_impl.InaccessibleTensorError

# oneDNN's version of each public operation, and the attributes that select its kernel.
ONEDNN_OPERATIONS = {
    "BatchMatMulV2": "_MklBatchMatMulV2",
    "Conv2D": "_MklNativeConv2D",
    "Conv2DBackpropFilter": "_MklNativeConv2DBackpropFilter",
    "Conv2DBackpropInput": "_MklNativeConv2DBackpropInput",
    "MatMul": "_MklMatMul",
    "MaxPool": "_MklNativeMaxPool",
    "MaxPoolGrad": "_MklNativeMaxPoolGrad",
}
ONEDNN_KERNEL_ATTRIBUTES = {"_kernel": tf.compat.v1.AttrValue(s=b"MklNameChangeOp")}

_TF_FUNCTION_PRIORITY = 50  # of the variable creator that each tf.function installs


@contextmanager
def keep_functional_control_flow() -> Iterator[None]:
    """Traces branches and loops in the form that the single-threaded executor can run.

    The public `function_executor_type` would also tie each nested call to that executor.
    """
    previous = control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE
    control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE = True
    try:
        yield
    finally:
        control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE = previous


def uses_switch_merge(node: Any) -> bool:
    """Whether `node` is a branch or a loop from outside `keep_functional_control_flow`."""
    return _is_flag_set(node, "_lower_using_switch_merge")


def is_xla_call(node: Any) -> bool:
    """Whether `node` calls a function with `jit_compile=True`."""
    return _is_flag_set(node, "_XlaMustCompile")


def _is_flag_set(node: Any, name: str) -> bool:
    return name in node.attr and bool(node.attr[name].b)


def is_colocated(node: Any) -> bool:
    """Whether `node` must run on the same device as another node."""
    return "_class" in node.attr


def get_portable_attributes(op: Any) -> dict[str, Any]:
    """Returns the attributes of `op`, except those that are valid only in its own graph."""
    return {k: v for k, v in op.node_def.attr.items() if k not in ("_class", "_output_shapes")}


def call_flat(traced: Any, inputs: Sequence[Tensor]) -> Leaves:
    """Calls a concrete function eagerly on `inputs`, which end with its captures, unchecked."""
    return list(traced.inference_fn.call_flat(*inputs) or ())


def create_function_def() -> Any:
    return FunctionDef()


def load_function_def(function_def: Any) -> Any:
    """Registers `function_def` under the `name` of the result, for as long as the result lives."""
    return from_function_def(function_def, None)


def register_function(function_def: Any) -> None:
    """Makes a `FunctionDef` callable by its name, unless that name is already registered."""
    if not context.context().has_function(function_def.signature.name):
        context.context().add_function_def(function_def)


def import_functions(source_graph: Any) -> None:
    """Adds the functions that `source_graph` calls to the graph that is being traced."""
    for function in source_graph._functions.values():
        tf.compat.v1.get_default_graph()._add_function_recursive(function)


def is_registered_operation(name: str) -> bool:
    return op_def_registry.get(name) is not None


def create_cpu_tensor(array: Any, dtype: Any = None) -> Tensor:
    """Converts `array` without running an operation. The tensor may share its memory."""
    return EagerTensor(array, "/device:CPU:0", dtype and dtype.as_datatype_enum)


def is_tracing_for_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def insert_optimization_barrier(tensor: Tensor) -> Tensor:
    """Makes XLA write `tensor` to memory, where it would fuse or fold it into slower code."""
    return gen_xla_ops.xla_optimization_barrier([tensor])[0]


@pfor.RegisterPFor("XlaOptimizationBarrier")  # type: ignore[untyped-decorator]
def _vectorize_optimization_barrier(pfor_input: Any) -> Any:
    return pfor.wrap(insert_optimization_barrier(pfor_input.stacked_input(0)), True)


def is_any_tape_active() -> bool:
    return bool(record.could_possibly_record())


def count_watching_tapes(tensors: Sequence[Tensor]) -> int:
    """Returns 0, 1, or 2 for several tapes or a persistent one, that watch any of `tensors`."""
    return int(gradients_util.PossibleTapeGradientTypes(tensors))


def pause_tapes() -> AbstractContextManager[None]:
    scope: AbstractContextManager[None] = record.stop_recording()
    return scope


def create_unlifted_variable(initial_value: Any, settings: dict[str, Any]) -> Any:
    """Creates a variable in the current graph, with no variable creator in between."""
    # TensorFlow accepts a symbolic initial value only from a callable.
    initializer = (lambda: initial_value) if tf.is_tensor(initial_value) else initial_value
    settings = settings | {"experimental_enable_variable_lifting": False}
    return default_variable_creator_v2(initial_value=initializer, **settings)


def get_tf_function_creators() -> list[Callable[..., Any]]:
    """Returns the variable creator of each tf.function that is being traced, outermost first."""
    stack = tf.compat.v1.get_default_graph()._variable_creator_stack
    return [creator for priority, creator in stack if priority == _TF_FUNCTION_PRIORITY]


def get_created_variables(creator: Callable[..., Any]) -> list[Any] | None:
    """Returns a tf.function's list of its variables during its first trace, or else `None`."""
    return inspect.getclosurevars(creator).nonlocals.get("created_variables")
