import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import load_test_population

from fedexp import UsageError
from fedexp.backends.tensorflow.tensor_conversion import to_shared_tensor
from fedexp.data.io import cache

TABLE = "dataset=table dataset.path=a.csv dataset.label=y partition.clients=2"


def write_table(scale=1):
    Path("a.csv").write_text("x,y\n" + "".join(f"{i * scale % 10},{i % 2}\n" for i in range(50)))


@pytest.fixture
def list_entries(working_directory, monkeypatch):
    """Returns a function that lists the entries of a new cache, which needs no timestamp delay."""
    monkeypatch.setenv("FEDEXP_CACHE", str(working_directory / "cache"))
    monkeypatch.setattr(cache, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    write_table()
    return lambda: {path for path in Path("cache/entries").iterdir() if path.is_dir()}


def test_cache_entry_is_private_memory_mapped_and_reused(list_entries):
    population, initial_entries = load_test_population(TABLE), list_entries()
    reloaded = load_test_population(f"{TABLE} client_optimizer.lr=1")
    assert reloaded.train.fingerprint == population.train.fingerprint
    assert list_entries() == initial_entries
    assert Path("cache/entries").stat().st_mode & 0o077 == 0
    column = population.train.columns[0]
    assert isinstance(column.base, np.memmap)
    assert np.from_dlpack(to_shared_tensor(column)).ctypes.data == column.ctypes.data
    load_test_population(f"{TABLE} seed=1")
    assert len(list_entries() - initial_entries) == 1  # the table is not parsed again


def test_cache_with_unchanged_size_and_mtime_detects_a_modified_file(list_entries):
    original, stat = load_test_population(TABLE), Path("a.csv").stat()
    time.sleep(0.02)
    write_table(scale=3)
    os.utime("a.csv", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Path("a.csv").stat().st_size == stat.st_size
    assert load_test_population(TABLE).train.fingerprint != original.train.fingerprint


def test_cache_with_recently_modified_file_creates_no_entry(list_entries, monkeypatch):
    monkeypatch.setattr(cache, "TIMESTAMP_RESOLUTION_SECONDS", 1000)
    assert load_test_population(TABLE).train.columns[1].sum() > 0
    assert not list_entries()


def test_cache_with_truncated_entry_rebuilds_it_and_removes_partial_directories(list_entries):
    expected, initial_entries = load_test_population(TABLE).train.columns[0].copy(), list_entries()
    for entry in initial_entries:
        os.truncate(max(entry.iterdir(), key=lambda path: path.stat().st_size), 10)
    Path("cache/entries/killed.partial").mkdir()
    assert np.array_equal(load_test_population(TABLE).train.columns[0], expected)
    assert list_entries() == initial_entries


@pytest.mark.parametrize("hides_timestamps", [False, True])
def test_entry_with_overwritten_array_is_rebuilt(list_entries, hides_timestamps):
    expected = load_test_population(TABLE).train.columns[0].copy()
    time.sleep(0.02)
    for entry in list_entries():
        manifest = json.loads((entry / "manifest.json").read_text())
        for path in entry.glob("*.npy"):
            np.load(path, "r+")[:] = 0
            if hides_timestamps:  # as when the disk, and not a program, damages the file
                manifest[path.name][1:3] = path.stat().st_mtime_ns, path.stat().st_ctime_ns
        (entry / "manifest.json").write_text(json.dumps(manifest))
    assert np.array_equal(load_test_population(TABLE).train.columns[0], expected)


def test_large_entry_is_verified_without_being_read_in_full(list_entries):
    def build_entry(directory):
        with (directory / "store").open("wb") as file:
            file.truncate(2**28)
        built_directories.append(directory)

    built_directories = []
    store = cache.open_cached([], "large", build_entry, lambda directory: directory / "store")
    bytes_read = psutil.Process().io_counters().read_chars
    cache.open_cached([], "large", build_entry, str)
    assert len(built_directories) == 1
    assert psutil.Process().io_counters().read_chars - bytes_read < 2**24
    time.sleep(0.02)
    with store.open("r+b") as file:
        file.seek(2**17 + 5)  # between the sampled blocks
        file.write(b"x")
    cache.open_cached([], "large", build_entry, str)
    assert len(built_directories) == 2


def test_cache_over_budget_evicts_an_open_entry_that_stays_readable(list_entries, monkeypatch):
    monkeypatch.setenv("FEDEXP_CACHE_GB", "0")
    population = load_test_population(TABLE)
    expected = population.train.columns[0].copy()
    load_test_population(f"{TABLE} seed=1")
    assert len(list_entries()) == 1
    assert np.array_equal(population.train.columns[0], expected)


def test_cache_with_full_disk_raises_usage_error_and_creates_no_entry(list_entries, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UsageError, match="FEDEXP_CACHE"):
        load_test_population(TABLE)
    assert not list_entries()


def test_cache_with_concurrent_processes_builds_one_entry(list_entries):
    command = [sys.executable, "-m", "fedexp", "data", "--json"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({json.loads(process.communicate()[0])["fingerprint"] for process in processes}) == 1
    assert len(list_entries()) == 1
