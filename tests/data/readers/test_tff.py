from pathlib import Path

import numpy as np
import pytest
from support import load_test_population
from tff_files import serialize_hdf5, write_tff_database

from fedexp import UsageError


def test_tff_with_custom_sqlite_and_hdf5_files_reads_configured_split(working_directory):
    rows = [("all_train", c, {"v": [i / 2, 1.0], "label": [i % 2]}) for c in "ab" for i in range(5)]
    write_tff_database("mine.sqlite", rows)
    with pytest.raises(UsageError, match="Did you mean 'all_train'"):
        load_test_population("dataset=tff dataset.path=mine.sqlite.lzma")
    population = load_test_population(
        "dataset=tff dataset.path=mine.sqlite.lzma dataset.split=all_train dataset.test_split=null"
    )
    assert list(population.train.sizes) == [4, 4]
    Path("mine.h5").write_bytes(serialize_hdf5({"a": {"v": np.eye(5), "label": np.arange(5)}}))
    assert (
        str(load_test_population("dataset=tff dataset.path=mine.h5").train.row_type)
        == "<x=float32[5],y=int32>"
    )
    Path("mine.sqlite.lzma").write_bytes(Path("mine.sqlite.lzma").read_bytes()[:-30])
    with pytest.raises(UsageError, match=r"mine\.sqlite\.lzma cannot be read"):
        load_test_population("dataset=tff dataset.path=mine.sqlite.lzma")
