"""The noise generator of differential privacy, against `cryptography` and SciPy."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

import fedexp as fx
from fedexp.aggregators.secure_noise import draw_secure_normal, generate_key_stream

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("on_each_runtime")]

KEY = np.array([-(2**62) + 12345, 987654321], np.int64)


def compute_reference_key_stream(block_count):
    cipher = Cipher(algorithms.ChaCha20(KEY.tobytes() + bytes(16), bytes(16)), None)
    return cipher.encryptor().update(bytes(64 * block_count))


def test_key_stream_equals_chacha20():
    generate_words = fx.local_computation(lambda key_words: generate_key_stream(key_words, 5))
    assert generate_words(KEY.view(np.uint32)).T.tobytes() == compute_reference_key_stream(5)


def test_secure_normal_equals_box_muller_of_key_stream_in_float64():
    normal, next_key = fx.local_computation(lambda key: draw_secure_normal(key, 800))(KEY)
    key_stream = compute_reference_key_stream(101)
    assert next_key.tobytes() == key_stream[:16]
    words = np.frombuffer(key_stream, "<u4").reshape(-1, 16).T[:, 1:].astype(np.int64)
    high_words, low_words, angle_words, _ = words.reshape(4, -1)
    radii = np.sqrt(-2 * np.log(((high_words >> 11 << 32) + low_words + 1) / 2**53))
    directions = normal.reshape(2, -1) / radii
    angles = angle_words * (2 * np.pi / 2**32)
    np.testing.assert_allclose(directions, [np.cos(angles), np.sin(angles)], atol=1e-6)
    # The sines and cosines are float32, so this fails unless the radii have float64 precision.
    np.testing.assert_allclose(directions, directions.astype(np.float32), rtol=1e-13)


def test_secure_normal_is_standard_normal_and_independent_across_draws():
    draw_normal = fx.local_computation(lambda key: draw_secure_normal(key, 100_001))
    samples, next_key = draw_normal(KEY)
    next_samples, _ = draw_normal(next_key)
    assert stats.kstest(samples, "norm").pvalue > 0.01
    assert stats.kurtosis(samples) == pytest.approx(0, abs=0.05)
    # The two halves are the cosines and the sines of the same radii.
    squared_halves = samples[:49_985] ** 2, samples[50_016:] ** 2
    for left, right in ((samples, next_samples), squared_halves):
        assert abs(stats.pearsonr(left, right).statistic) < 0.015
