from pathlib import Path

import numpy as np
import pytest
from support import get_client_rows, load_test_population

from fedexp import UsageError

X = np.arange(20.0).reshape(10, 2)


def test_arrays_from_npz_or_npy_directory_give_same_rows(working_directory):
    arrays = {"X": X, "y": np.array(["dog", "cat"] * 5), "client": np.repeat(["007", "7"], 5)}
    np.savez("a.npz", **arrays)
    Path("loose").mkdir()
    for name, array in arrays.items():
        np.save(f"loose/{name}.npy", array)
    from_npz, from_npy = (
        load_test_population(f"dataset=arrays dataset.path={path}") for path in ("a.npz", "loose")
    )
    assert from_npz.train.fingerprint == from_npy.train.fingerprint
    x, y = get_client_rows(from_npz)["7"]
    assert (len(x), x.min() >= 10) == (4, True)
    assert list(y) == list(1 - x[:, 0] / 2 % 2)
    np.savez("a.npz", x_train=X, y_train=X[:, 0], x_test=X[:3], y_test=X[:3, 0])
    assert load_test_population("dataset=arrays dataset.path=a.npz").stores["test"].sizes.sum() == 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": X, "y": X[:, 0]}, "no array 'x'.*data, y"),
        ({"x": np.where(X == 7, np.nan, X), "y": X[:, 0]}, r"x\[3\] has NaN"),
        (
            {"x": X.astype(int), "y": X[:, 0], "x_test": X, "y_test": X[:, 0]},
            "test rows have float",
        ),
        ({"x": X, "y": X[:4, 0]}, "equally long"),
        ({"x": np.array([{}, {}]), "y": X[:2, 0]}, "cannot be read.*pickle"),
        ({"x": X, "y": X[:, 0], "x_test": X[:, :1], "y_test": X[:, 0]}, "test rows have"),
    ],
)
def test_arrays_with_invalid_content_raise_usage_error(working_directory, arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        load_test_population("dataset=arrays dataset.path=a.npz partition.clients=2")
