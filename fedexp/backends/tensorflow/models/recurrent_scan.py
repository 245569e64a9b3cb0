"""A faster loop for Keras's built-in LSTM and GRU layers, with the same weights and results.

Only the product with the previous state has to be inside the loop over time. The input projection
precedes it and the weight gradients follow it, each as one large product, and XLA compiles it all.
Inside the scan, tensors are time-major, and `d_x` is the gradient of the loss with respect to `x`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedexp.backends.keras_private_api import (
    list_layers,
    override_recurrent_loop,
    run_recurrent_loop,
)
from fedexp.backends.tensorflow.models.recurrent_cells import GRU_CELL, LSTM_CELL, RecurrentCell
from fedexp.backends.tensorflow.private_api import (
    count_watching_tapes,
    insert_optimization_barrier,
    is_any_tape_active,
    pause_tapes,
)
from fedexp.backends.tensorflow.xla import compile_with_xla, round_up_to_bucket
from fedexp.core.types.values import Leaves, Tensor

_CACHE_LINE_FLOATS = 16
_STRIP_WIDTH = 64  # the columns that XLA's matrix product reads at a time
_MIN_STRIPED_SIZE = 3 * 2**16  # a matrix with fewer elements fits in the cache
_BATCH_SIZE_BUCKETS = np.array(
    [1, 2, 3, *(base << shift for shift in range(1, 29) for base in (2, 3))], np.int32
)
_CELLS = {keras.layers.LSTM: LSTM_CELL, keras.layers.GRU: GRU_CELL}


@contextmanager
def use_fast_recurrence(model: Any) -> Iterator[None]:
    """Makes the supported recurrent layers of `model` use the faster loop within the context."""
    outer_tape_count = int(is_any_tape_active())  # the caller's, if it takes a gradient
    with ExitStack() as stack:
        for layer in filter(_is_supported_layer, list_layers(model)):
            loop = partial(_run_fast_loop, outer_tape_count)
            stack.enter_context(override_recurrent_loop(layer, loop))
        yield


def _is_supported_layer(layer: Any) -> bool:
    return (
        type(layer) in _CELLS
        and type(layer.cell) in (keras.layers.LSTMCell, keras.layers.GRUCell)
        and layer.activation is keras.activations.tanh
        and layer.recurrent_activation is keras.activations.sigmoid
        and layer.use_bias
        and getattr(layer, "reset_after", True)
        and not (layer.dropout or layer.recurrent_dropout or layer.stateful)
        and layer.compute_dtype == "float32"
    )


def _has_supported_inputs(sequences: Tensor, initial_state: Leaves, mask: Any) -> bool:
    return bool(
        sequences.shape[1]  # XLA would compile again for each length
        and sequences.dtype == tf.float32
        and (mask is None or mask.shape.rank == 2)
        # Keras broadcasts an initial state of one row.
        and all(state.shape[0] != 1 or sequences.shape[0] == 1 for state in initial_state)
    )


def _run_fast_loop(
    outer_tape_count: int,
    layer: Any,
    sequences: Tensor,
    initial_state: Leaves,
    mask: Any,
    training: bool = False,
) -> Any:
    """Replaces `run_recurrent_loop`, and falls back to it for unsupported inputs."""
    variables = layer.cell.kernel, layer.cell.recurrent_kernel, layer.cell.bias
    weights = list(map(tf.convert_to_tensor, variables))
    mask = mask[0] if keras.tree.is_nested(mask) else mask
    # A tape that the model opens itself may ask for a second derivative or a Jacobian.
    has_inner_tape = count_watching_tapes([sequences, *weights, *initial_state]) > outer_tape_count
    if has_inner_tape or not _has_supported_inputs(sequences, initial_state, mask):
        return run_recurrent_loop(layer, sequences, initial_state, mask, training)

    # The batch is padded, so that XLA compiles for only a few sizes.
    row_count = tf.shape(sequences)[0]
    padding_count = round_up_to_bucket(_BATCH_SIZE_BUCKETS, row_count) - row_count

    def pad_rows(batch: Tensor) -> Tensor:
        return tf.pad(batch, [[0, padding_count]] + [[0, 0]] * (batch.shape.rank - 1))

    def to_time_major(batch: Tensor) -> Tensor:
        return tf.transpose(pad_rows(batch[:, ::-1] if layer.go_backwards else batch), [1, 0, 2])

    step_mask = None if mask is None else to_time_major(tf.cast(mask, tf.bool)[..., None])
    outputs, *final_states = _create_differentiable_scan(_CELLS[type(layer)], step_mask)(
        to_time_major(sequences), *weights, *map(pad_rows, initial_state)
    )
    if step_mask is not None:
        has_started = tf.cumsum(tf.cast(step_mask, tf.int32)) > 0
        outputs = tf.where(step_mask if layer.zero_output_for_mask else has_started, outputs, 0.0)
    all_outputs = tf.slice(tf.transpose(outputs, [1, 0, 2]), [0, 0, 0], [row_count, -1, -1])
    all_outputs.set_shape([None, sequences.shape[1], layer.units])
    return outputs[-1, :row_count], all_outputs, [state[:row_count] for state in final_states]


def _create_differentiable_scan(cell: RecurrentCell, mask: Tensor | None) -> Any:
    """Returns a function whose results are the outputs of all steps, and then the final states."""

    def run_scan(
        inputs: Tensor, kernel: Tensor, recurrent: Tensor, bias: Tensor, *initial_states: Tensor
    ) -> Any:
        weights = kernel, recurrent, bias
        with pause_tapes():
            gates, histories = _forward_propagate(cell, inputs, mask, weights, list(initial_states))

        def compute_gradients(d_outputs: Tensor, *d_final: Tensor) -> Any:
            sources, upstream = [inputs, *weights, *initial_states], [d_outputs, *d_final]
            if count_watching_tapes([*sources, *upstream]):  # a second derivative
                return _compute_differentiable_gradients(cell, mask, sources, upstream)
            saved = inputs, mask, gates, histories
            return _backward_propagate(cell, saved, weights, d_outputs, list(d_final))

        return [histories[0][1:], *(history[-1] for history in histories)], compute_gradients

    return tf.custom_gradient(run_scan)


def _compute_differentiable_gradients(
    cell: RecurrentCell, mask: Tensor | None, sources: Leaves, upstream: Leaves
) -> Any:
    """As `_backward_propagate`, by automatic differentiation of the unrolled loop."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        # One tensor may be passed twice, and each use needs its own gradient.
        inputs, kernel, recurrent, bias, *states = copies = list(map(tf.identity, sources))
        outputs = []
        for step, step_inputs in enumerate(tf.unstack(inputs)):
            gates = cell.compute_gates(step_inputs @ kernel, states[0] @ recurrent, bias)
            states = _select_unmasked(mask, step, cell.compute_states(gates, states), states)
            outputs.append(states[0])
        results = [tf.stack(outputs), *states]
    return tape.gradient(results, copies, upstream)


@compile_with_xla
def _forward_propagate(
    cell: RecurrentCell,
    inputs: Tensor,
    mask: Tensor | None,
    weights: Leaves,
    initial_states: Leaves,
) -> tuple[Tensor, Leaves]:
    """Returns the gates of every step, and each state's history, from its initial value."""
    kernel, recurrent, bias = weights
    step_count = inputs.shape[0]
    projected = tf.reshape(_flatten_steps(inputs) @ kernel, [step_count, -1, kernel.shape[1]])
    projected = tf.pad(projected, [[0, 0], [0, 0], [0, 4 * recurrent.shape[0] - kernel.shape[1]]])
    multiply_recurrent = _prepare_product(recurrent)

    def run_step(step: Tensor, states: Leaves, gates: Any, histories: Sequence[Any]) -> Any:
        """The gates overwrite the projected input."""
        step_gates = cell.compute_gates(gates.read(step), multiply_recurrent(states[0]), bias)
        gates = gates.write(step, step_gates)
        states = _select_unmasked(mask, step, cell.compute_states(gates.read(step), states), states)
        pairs = zip(histories, states, strict=True)
        histories = [history.write(step + 1, state) for history, state in pairs]
        return step + 1, states, gates, histories

    loop_variables = (
        0,
        initial_states,
        _create_tensor_array(step_count).unstack(projected),
        [_create_tensor_array(step_count + 1).write(0, state) for state in initial_states],
    )
    *_, gates, histories = tf.while_loop(
        lambda step, *_: step < step_count, run_step, loop_variables, parallel_iterations=1
    )
    return gates.stack(), [history.stack() for history in histories]


@compile_with_xla
def _backward_propagate(
    cell: RecurrentCell, saved: Sequence[Any], weights: Leaves, d_outputs: Tensor, d_final: Leaves
) -> Leaves:
    """Returns the gradients of the inputs, the three weights, and the initial states."""
    (inputs, mask, gates, histories), (kernel, recurrent, bias) = saved, weights
    step_count = inputs.shape[0]
    multiply_transposed = _prepare_transposed_product(recurrent)

    def run_step(step: Tensor, d_next: Leaves, gate_buffer: Any) -> Any:
        """The gates' gradients overwrite the gates."""
        d_next = [d_next[0] + d_outputs[step], *d_next[1:]]
        d_unmasked = _select_unmasked(mask, step, d_next, [0.0] * len(d_next))
        states = [[history[index] for history in histories] for index in (step, step + 1)]
        step_gates = insert_optimization_barrier(gate_buffer.read(step))
        d_gates, d_previous = cell.compute_gradients(step_gates, states[0], states[1], d_unmasked)
        d_gates = insert_optimization_barrier(d_gates)
        d_previous[0] += multiply_transposed(cell.get_recurrent_gradient(d_gates))
        for gradient in d_previous:  # broadcasting loses a static width of 1
            gradient.set_shape([None, recurrent.shape[0]])
        d_previous = _select_unmasked(mask, step, d_previous, d_next)
        return step - 1, d_previous, gate_buffer.write(step, d_gates)

    loop_variables = step_count - 1, d_final, _create_tensor_array(step_count).unstack(gates)
    _, d_initial, gate_buffer = tf.while_loop(
        lambda step, *_: step >= 0, run_step, loop_variables, parallel_iterations=1
    )
    d_gates = _flatten_steps(gate_buffer.stack())
    d_projected = cell.get_input_gradient(d_gates)
    d_recurrent = cell.get_recurrent_gradient(d_gates)
    d_biases = [tf.reduce_sum(gradient, 0) for gradient in (d_projected, d_recurrent)]
    return [
        tf.reshape(tf.matmul(d_projected, kernel, transpose_b=True), tf.shape(inputs)),
        _materialize_transpose(_flatten_steps(inputs)) @ d_projected,
        _materialize_transpose(_flatten_steps(histories[0][:-1])) @ d_recurrent,
        d_biases[0] if bias.shape.rank == 1 else tf.stack(d_biases),
        *d_initial,
    ]


def _select_unmasked(
    mask: Tensor | None, step: Tensor, values: Leaves, masked_values: Leaves
) -> Leaves:
    """Returns `values` in the rows where `mask[step]` is true, and `masked_values` elsewhere."""
    if mask is None:
        return values
    return [tf.where(mask[step], *pair) for pair in zip(values, masked_values, strict=True)]


def _create_tensor_array(size: int) -> Any:
    return tf.TensorArray(tf.float32, size, clear_after_read=False)


def _flatten_steps(sequences: Tensor) -> Tensor:
    return tf.reshape(sequences, [-1, sequences.shape[-1]])


def _materialize_transpose(matrices: Tensor) -> Tensor:
    """Transposes in memory, since a product with a transposed operand has a slower kernel.

    The rows are padded first, or the elements of a column would map to only a few cache sets.
    """
    paddings = [[0, 0]] * (matrices.shape.rank - 1) + [[0, _CACHE_LINE_FLOATS]]
    transposed = tf.linalg.matrix_transpose(insert_optimization_barrier(tf.pad(matrices, paddings)))
    return insert_optimization_barrier(transposed[..., :-_CACHE_LINE_FLOATS, :])


def _prepare_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns `rows -> rows @ matrix`. A width such as 1,024 is padded against cache conflicts."""
    width = matrix.shape[1]
    paddings = [[0, 0], [0, _CACHE_LINE_FLOATS * (width % 128 == 0)]]
    padded = insert_optimization_barrier(tf.pad(matrix, paddings))
    return lambda rows: (rows @ padded)[:, :width]


def _prepare_transposed_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns `rows -> rows @ transpose(matrix)`. A large transpose is stored in column strips."""
    width, depth = matrix.shape
    is_striped = width * depth >= _MIN_STRIPED_SIZE and width % _STRIP_WIDTH == 0
    strip_count = width // _STRIP_WIDTH if is_striped else 1
    strips = tf.unstack(_materialize_transpose(tf.reshape(matrix, [strip_count, -1, depth])))
    return lambda rows: tf.concat([rows @ strip for strip in strips], 1)
