"""The UCI handwritten digits of Alpaydin and Kaynak, from the copy inside scikit-learn."""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from fedexp.data.dataset import Dataset, DatasetSource, Examples


def read_digits() -> DatasetSource:
    """Returns the source of 1,797 images of 8×8 pixels in [0, 1]."""
    # The file is located without importing scikit-learn, which takes about a second.
    file = Path(
        str(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz"))
    )

    def load_dataset() -> Dataset:
        rows = np.loadtxt(file, np.float32, delimiter=",")
        return Dataset(
            Examples(rows[:, :-1].reshape(-1, 8, 8, 1) / 16, rows[:, -1].astype(np.int32))
        )

    return DatasetSource([file], load_dataset)
