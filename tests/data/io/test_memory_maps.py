import sys

import numpy as np
import psutil
import pytest

from fedexp.data.io.memory_maps import release_mapped_pages

FILE_BYTES = 2**24


@pytest.mark.skipif(sys.platform != "linux", reason="It measures Linux's resident set.")
def test_release_mapped_pages_with_a_view_shrinks_the_resident_set(tmp_path):
    """It also fails if NumPy's private `memmap._mmap` changes."""
    np.save(tmp_path / "x.npy", np.ones(FILE_BYTES, np.uint8))
    view = np.asarray(np.load(tmp_path / "x.npy", "r"))[1:]
    assert view.min() == 1
    resident_bytes = psutil.Process().memory_info().rss
    release_mapped_pages(view)
    assert resident_bytes - psutil.Process().memory_info().rss > FILE_BYTES / 2
    assert view.min() == 1
