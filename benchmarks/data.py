"""Times reading a large CSV file, each time in a new process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv
from limits import report_measurements, time_call

ROWS_PER_CHUNK = 100_000
LOAD_SCRIPT = """
import resource, sys
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.build.dataset_builder import load_clients
load_clients(compose_config(sys.argv[1:]))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def generate_visits(rng):
    """Returns rows of 100 unsorted sites: 12 numbers, some missing; 3 categories; date; label."""
    columns = {"site": np.char.zfill(rng.integers(0, 100, ROWS_PER_CHUNK).astype(str), 3)}
    columns["day"] = np.datetime64("2020-01-01") + rng.integers(0, 2000, ROWS_PER_CHUNK)
    for index in range(12):
        values = rng.normal(50, 20, ROWS_PER_CHUNK).round(index % 4)
        columns[f"lab_{index}"] = pa.array(
            values, mask=rng.random(ROWS_PER_CHUNK) < 0.05 * (index % 3 == 0)
        )
    for name, count in (("sex", 2), ("ward", 8), ("payer", 4)):
        columns[name] = rng.choice(
            [f"{name} {letter}" for letter in "ABCDEFGH"[:count]], ROWS_PER_CHUNK
        )
    return pa.table(columns | {"outcome": rng.choice(["well", "ill"], ROWS_PER_CHUNK)})


def write_csv(path, min_bytes):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < min_bytes:
            settings = pa.csv.WriteOptions(include_header=not file.tell(), quoting_style="none")
            pa.csv.write_csv(generate_visits(rng), file, settings)
    os.sync()
    time.sleep(2)  # the cache does not rely on a very recent modification time


def time_load(path, *extra_overrides):
    """Loads `path` in a new process. Returns the seconds, and the peak memory in GB."""
    overrides = f"dataset=table dataset.path={path} dataset.client=site dataset.label=outcome"
    command = [sys.executable, "-c", LOAD_SCRIPT, *overrides.split(), *extra_overrides]
    environment = os.environ | {"FEDEXP_CACHE": str(path.with_name("cache"))}
    seconds, peak_memory = time_call(lambda: subprocess.check_output(command, env=environment))
    return seconds, int(peak_memory) * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure_all():
    with tempfile.TemporaryDirectory() as directory:
        small, large = Path(directory, "small.csv"), Path(directory, "large.csv")
        write_csv(small, 10**8)
        write_csv(large, 10 * small.stat().st_size)
        size = large.stat().st_size / 1e9
        (small_seconds, _), (seconds, memory) = time_load(small), time_load(large)
        yield f"a CSV file of {size:.2f} GB: seconds until ready", seconds, 60
        yield "its peak memory in GB, with mapped files", memory, 2
        yield (
            "seconds to open it again; the median of five",
            median(time_load(large)[0] for _ in range(5)),
            1,
        )
        yield "seconds to split it with another seed", time_load(large, "seed=1")[0], None
        yield "its time relative to a file a tenth as large", seconds / small_seconds, 10


if __name__ == "__main__":
    report_measurements(measure_all())
