"""Gaussian noise from ChaCha20 (RFC 8439), in tensor operations so that it is part of a program.

The generators of TensorFlow and JAX are not cryptographically secure.
"""

from math import tau

import numpy as np
from keras import ops

from fedexp.core.backend import get_backend
from fedexp.core.types.values import Tensor

_CONSTANT_WORDS = np.frombuffer(b"expand 32-byte k", "<u4")
_DOUBLE_ROUND_COUNT = 10
_KEY_WORD_COUNT = 4

StateRows = tuple[Tensor, ...]  # the ChaCha20 state: four tensors of shape [4, block_count]


def draw_secure_normal(key: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns `count` standard normal float64 values, and the key for the next draw.

    `key` is 128 secret bits, as an int64[2]. The next key comes from the key stream, so it reveals
    no earlier draw.
    """
    pair_count = -(-count // 2)
    block_count = 1 + -(-pair_count // 4)
    key_words = ops.view(key, "uint32")
    # On TensorFlow, compiling the cipher makes it four times as fast.
    words = get_backend().run_compiled(lambda: generate_key_stream(key_words, block_count))
    next_key = ops.view(words[:_KEY_WORD_COUNT, 0], "int64")
    high_words, low_words, angle_words, _ = ops.split(words[:, 1:], 4)
    # The Box-Muller transform. The radius takes 53 bits, in (0, 1], so that the tails are long.
    high_bits = ops.cast(ops.right_shift(high_words, 11), "float64")
    uniform = (high_bits * 2.0**32 + ops.cast(low_words, "float64") + 1) / 2.0**53
    radius = ops.sqrt(-2 * ops.log(uniform))
    angle = ops.cast(angle_words, "float32") * (tau / 2**32)
    normal = radius * ops.cast(ops.stack([ops.cos(angle), ops.sin(angle)]), "float64")
    return ops.reshape(normal, [-1])[:count], next_key


def generate_key_stream(key_words: Tensor, block_count: int) -> Tensor:
    """Returns the key stream as a uint32[16, block_count], with one column for each block.

    `key_words` is a uint32[4], which is padded with zeros to 256 bits. The nonce is zero.
    """
    zeros = ops.zeros([4, block_count], "uint32")
    counter = ops.concatenate([ops.cast(ops.arange(block_count), "uint32")[None], zeros[1:]])
    initial_rows = zeros + _CONSTANT_WORDS[:, None], zeros + key_words[:, None], zeros, counter
    mixed_rows = ops.fori_loop(
        0, _DOUBLE_ROUND_COUNT, lambda _, rows: _apply_double_round(rows), initial_rows
    )
    return ops.concatenate(mixed_rows) + ops.concatenate(initial_rows)


def _apply_double_round(rows: StateRows) -> StateRows:
    """Mixes the columns of the 4×4 state, and then its diagonals."""
    return _shift_rows(_mix_columns(_shift_rows(_mix_columns(rows), 1)), -1)


def _mix_columns(rows: StateRows) -> StateRows:
    """Applies the quarter round to each column. The variable names are those of RFC 8439."""
    a, b, c, d = rows
    for d_rotation, b_rotation in ((16, 12), (8, 7)):
        a += b
        d = _rotate_left(d ^ a, d_rotation)
        c += d
        b = _rotate_left(b ^ c, b_rotation)
    return a, b, c, d


def _shift_rows(rows: StateRows, direction: int) -> StateRows:
    """Rotates row i of the state left by `direction * i` words."""
    shifts = [direction * index % 4 for index in range(4)]
    pairs = zip(rows, shifts, strict=True)
    return tuple(ops.concatenate([row[shift:], row[:shift]]) for row, shift in pairs)


def _rotate_left(word: Tensor, bit_count: int) -> Tensor:
    return ops.left_shift(word, bit_count) | ops.right_shift(word, 32 - bit_count)
