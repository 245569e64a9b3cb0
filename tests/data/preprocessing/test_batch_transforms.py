import numpy as np
import pytest
from keras import ops

import fedexp as fx
from fedexp.core.prng import derive_keys, fold_in
from fedexp.data.batches import batches
from fedexp.data.preprocessing.batch_transforms import apply_transforms
from fedexp.data.preprocessing.transform_config import fit_transform_steps, parse_transforms
from fedexp.data.store import Store
from fedexp.testing import difference

pytestmark = pytest.mark.jax

IMAGE = np.arange(12, dtype="float32").reshape(1, 3, 4, 1)
KEYS = derive_keys(0, "test", np.arange(20))


def run_transforms(entries, x, keys=None):
    """Fits the transforms `entries` on `x`, and applies them to it."""
    steps = fit_transform_steps(parse_transforms(entries).steps, x)
    key_tensor = None if keys is None else ops.convert_to_tensor(keys, "int64")
    return np.asarray(apply_transforms(steps, ops.convert_to_tensor(x, x.dtype.name), key_tensor))


def generate_images(row_shape, dtype="float32"):
    return np.random.default_rng(0).uniform(1, 255, (len(KEYS), *row_shape)).astype(dtype)


def draw_integers(stream, upper_bound):
    random_bits = fold_in(KEYS.view(np.uint64), np.full(1, stream, np.uint64))
    return (random_bits % upper_bound).astype(int)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "float64"])
@pytest.mark.parametrize("row_shape", [(5, 7), (5, 7, 3)])
def test_crop_and_flip_with_keys_match_numpy_bitwise(row_shape, dtype):
    x = generate_images(row_shape, dtype)
    padded = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)][: x.ndim])
    draws = zip(padded, draw_integers(1, 6), draw_integers(2, 6), draw_integers(0, 2), strict=True)
    expected = [
        image[top : top + 4, left : left + 6][:, :: -1 if is_flipped else 1]
        for image, top, left, is_flipped in draws
    ]
    actual = run_transforms([{"crop": {"size": [4, 6], "padding": 2}}, "flip"], x, KEYS)
    np.testing.assert_array_equal(actual, np.array(expected), strict=True)


def test_crop_and_flip_with_keys_draw_every_case_uniformly():
    actual = run_transforms([{"crop": [2, 3]}, "flip"], IMAGE.repeat(800, axis=0), np.arange(800))
    cases, counts = np.unique(actual, axis=0, return_counts=True)
    crops = [IMAGE[0, top : top + 2, left : left + 3] for top in (0, 1) for left in (0, 1)]
    expected = [crop[:, ::stride].tolist() for crop in crops for stride in (1, -1)]
    assert sorted(cases.tolist()) == sorted(expected)
    assert 70 < counts.min() <= counts.max() < 130


def test_crop_and_flip_without_keys_return_the_centre():
    assert difference(run_transforms([{"crop": [1, 2]}, "flip"], IMAGE), IMAGE[:, 1:2, 1:3]) is None


def test_normalize_with_arguments_matches_numpy():
    x = generate_images((4, 4, 2), "uint8")
    actual = run_transforms([{"normalize": {"mean": [1, 100], "deviation": [2, 5]}}], x)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, (x - np.array([1, 100])) / [2, 5], rtol=1e-6)


def test_reshape_and_standardize_match_numpy():
    x = generate_images((4, 4, 2))
    rows = x.reshape(-1, 32).astype(np.float64)
    expected = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-6)
    assert difference(run_transforms([{"reshape": 32}, "standardize"], x), expected, 1e-6) is None


def test_normalize_is_per_channel_and_standardize_is_per_row():
    x = np.random.default_rng(0).normal([1, 100], [1, 5], (50, 4, 4, 2)).astype("float32")
    pixels = run_transforms(["normalize"], x).reshape(-1, 2)
    assert difference((pixels.mean(0), pixels.std(0)), (np.zeros(2), np.ones(2)), 1e-4) is None
    rows = run_transforms([{"reshape": 32}, "standardize"], x)
    assert difference((rows.mean(1), rows.std(1)), (np.zeros(50), np.ones(50)), 1e-4) is None


def test_batches_with_traced_transforms_return_windows_of_their_rows():
    x = generate_images((3, 4, 1))
    store = Store.from_clients({"a": {"x": x, "y": np.arange(len(x), dtype="int32")}})
    computation = batches(store, 8, steps=parse_transforms([{"crop": [2, 3]}, "flip"]).steps)
    sequence = list(fx.Reference(stores=[store]).invoke(computation, ("a", KEYS[0])))
    assert [batch["x"].shape for batch in sequence] == [(8, 2, 3, 1), (8, 2, 3, 1), (4, 2, 3, 1)]
    for batch in sequence:
        for crop, row in zip(batch["x"], batch["y"], strict=True):
            windows = [x[row, top : top + 2, left : left + 3] for top in (0, 1) for left in (0, 1)]
            assert any(np.array_equal(crop, w[:, ::stride]) for w in windows for stride in (1, -1))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["normalise"], "Did you mean 'normalize'"),
        (["crop"], "needs its size"),
        ([{"crop": 0}], "crop.size must be"),
        ([{"crop": 9}], "composition.transforms has crop, .* cannot be cropped to 9"),
        ([{"crop": {"size": 2, "paddin": 1}}], "Did you mean 'padding'"),
        ([{"flip": True}], "flip takes no"),
        ([{"reshape": [5]}], "composition.transforms has reshape, .* cannot be reshaped"),
        ([{"reshape": 12}, "flip"], "needs images"),
        ([{"normalize": {"mean": 1}}], "both mean and deviation"),
        (["flip", "flip"], "twice"),
    ],
)
def test_transforms_with_invalid_entries_raise_usage_error(entries, message):
    with pytest.raises(fx.UsageError, match=message):
        run_transforms(entries, IMAGE)
