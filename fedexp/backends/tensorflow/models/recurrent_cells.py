"""The forward and backward step of an LSTM and of a GRU, with the gates in Keras's order.

`d_x` is the gradient of the loss with respect to `x`. `d_gates` is taken before the activations.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.private_api import insert_optimization_barrier
from fedexp.core.types.values import Leaves, Tensor


class RecurrentCell(NamedTuple):
    """The functions of one time step. The first state is the output.

    Attributes:
        compute_gates: From the projected input, the projected previous output and the bias, to the
            values that the backward step needs. They have four times the width of a state, and the
            projected input is padded to that width.
        compute_states: From the gates and the previous states to the next states.
        compute_gradients: From the gates, the previous and next states and `d_next`, to `d_gates`
            and `d_previous`. The latter excludes the term of the recurrent product.
        get_input_gradient: From `d_gates` to the gradient of the projected input.
        get_recurrent_gradient: From `d_gates` to the gradient of the projected previous output.
    """

    compute_gates: Callable[[Tensor, Tensor, Tensor], Tensor]
    compute_states: Callable[[Tensor, Leaves], Leaves]
    compute_gradients: Callable[[Tensor, Leaves, Leaves, Leaves], tuple[Tensor, Leaves]]
    get_input_gradient: Callable[[Tensor], Tensor] = lambda d_gates: d_gates
    get_recurrent_gradient: Callable[[Tensor], Tensor] = lambda d_gates: d_gates


def _compute_lstm_gates(projected: Tensor, recurrent: Tensor, bias: Tensor) -> Tensor:
    """sigmoid(x) = tanh(x / 2) / 2 + 1 / 2, so one tanh computes all four gates."""
    scale = np.array([0.5, 0.5, 1, 0.5], np.float32).repeat(bias.shape[0] // 4)
    return scale * tf.tanh(scale * (projected + recurrent + bias)) + (1 - scale)


def _compute_lstm_states(gates: Tensor, states: Leaves) -> Leaves:
    input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, axis=-1)
    cell_state = forget_gate * states[1] + input_gate * candidate
    return [output_gate * tf.tanh(cell_state), cell_state]


def _compute_lstm_gradients(
    gates: Tensor, previous_states: Leaves, next_states: Leaves, d_next: Leaves
) -> tuple[Tensor, Leaves]:
    input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, axis=-1)
    cell_tanh = insert_optimization_barrier(tf.tanh(next_states[1]))
    d_output = insert_optimization_barrier(d_next[0])
    d_cell = insert_optimization_barrier(d_next[1] + d_output * output_gate * (1 - cell_tanh**2))
    d_gates = [
        d_cell * candidate * input_gate * (1 - input_gate),
        d_cell * insert_optimization_barrier(previous_states[1]) * forget_gate * (1 - forget_gate),
        d_cell * input_gate * (1 - candidate**2),
        d_output * cell_tanh * output_gate * (1 - output_gate),
    ]
    return tf.concat(d_gates, -1), [0.0, d_cell * forget_gate]


def _compute_gru_gates(projected: Tensor, recurrent: Tensor, bias: Tensor) -> Tensor:
    x_update, x_reset, x_candidate = tf.split(projected[:, : bias.shape[1]] + bias[0], 3, axis=-1)
    h_update, h_reset, h_candidate = tf.split(recurrent + bias[1], 3, axis=-1)
    update, reset = tf.sigmoid(x_update + h_update), tf.sigmoid(x_reset + h_reset)
    return tf.concat([update, reset, tf.tanh(x_candidate + reset * h_candidate), h_candidate], -1)


def _compute_gru_states(gates: Tensor, states: Leaves) -> Leaves:
    update, _, candidate, _ = tf.split(gates, 4, axis=-1)
    return [update * states[0] + (1 - update) * candidate]


def _compute_gru_gradients(
    gates: Tensor, previous_states: Leaves, next_states: Leaves, d_next: Leaves
) -> tuple[Tensor, Leaves]:
    update, reset, candidate, h_candidate = tf.split(gates, 4, axis=-1)
    d_output = insert_optimization_barrier(d_next[0])
    previous_output = insert_optimization_barrier(previous_states[0])
    d_update = d_output * (previous_output - candidate) * update * (1 - update)
    d_candidate = d_output * (1 - update) * (1 - candidate**2)
    d_reset = d_candidate * h_candidate * reset * (1 - reset)
    d_gates = [d_update, d_reset, d_candidate, d_candidate * reset]
    return tf.concat(d_gates, -1), [d_output * update]


def _remove_gate(index: int, d_gates: Tensor) -> Tensor:
    gradients = tf.split(d_gates, 4, axis=-1)
    return tf.concat(gradients[:index] + gradients[index + 1 :], -1)


LSTM_CELL = RecurrentCell(_compute_lstm_gates, _compute_lstm_states, _compute_lstm_gradients)
GRU_CELL = RecurrentCell(
    _compute_gru_gates,
    _compute_gru_states,
    _compute_gru_gradients,
    get_input_gradient=partial(_remove_gate, 3),
    get_recurrent_gradient=partial(_remove_gate, 2),
)
