"""Times Dask's workers, large populations and large cohorts, and trains under a memory cap.

    python benchmarks/scale.py [dask] [costs] [population] [cap]

`cap` requires Linux, and permission to create a control group below that of this process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from limits import report_measurements

CNN = """dataset=fashion_mnist partition.clients=1000 sampler.clients=20 composition.batch_size=20
    model=cnn model.filters=[32,64] model.hidden=[128]"""
TWO_WORKERS = "executor=dask executor.workers=2"
CAP_BYTES = 1.25e9
# Runs an experiment, and prints each round's end time and metrics, and the peak memory.
INSTRUMENTED_SCRIPT = """
import json, resource, sys, time
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.launch import launch_run
from fedexp.experiment.run.progress import ProgressObserver

class RoundRecorder(ProgressObserver):
    rounds = []
    def report_round(self, round_, metrics):
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self.rounds.append({"end_time": time.time(), "peak_bytes": peak_bytes, **metrics})

with RoundRecorder() as recorder:
    launch_run(compose_config(sys.argv[1:]), recorder)
print(json.dumps([recorder.rounds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))
"""


def run_experiment(overrides, directory, round_count=8, **settings):
    """Runs in a new process. Returns each round's metrics, and the peak memory in bytes."""
    arguments = f"{overrides} rounds={round_count} evaluation.every={round_count}".split()
    environment = os.environ | {"FEDEXP_CACHE": str(Path(directory, "cache"))}
    command = [sys.executable, "-c", INSTRUMENTED_SCRIPT, *arguments]
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, **settings
    )
    assert process.returncode == 0, process.stderr.decode()[-2000:]
    return json.loads(process.stdout)


def time_round(overrides, directory, round_count=8):
    return get_steady_round_seconds(run_experiment(overrides, directory, round_count)[0])


def get_steady_round_seconds(rounds):
    return median(metrics["time/round_s"] for metrics in rounds[2:])


def measure_dask(directory):
    repeats = [
        [time_round(f"{CNN} {executor}", directory, 20) for executor in ("", TWO_WORKERS)]
        for _ in range(2)
    ]
    local_seconds, dask_seconds = np.min(repeats, axis=0).tolist()
    yield "`cnn` on `local`: seconds per round", local_seconds, None
    yield "on two one-core Dask workers, relative to `local`", dask_seconds / local_seconds, 1 / 0.8


def measure_costs(directory):
    """Measures the terms of the cost model in docs/scale.md."""
    data = f"{write_rows(Path(directory, 'rows'), 250_000, 16, 50_000)} executor.lowering=graph"

    def time_overhead(overrides):
        dask_seconds = time_round(f"{overrides} {TWO_WORKERS}", directory, 12)
        return dask_seconds - time_round(overrides, directory, 12)

    fixed_overhead = time_overhead(data)
    yield "seconds that Dask adds to a round of 8 tasks", fixed_overhead, None
    transfer_overhead = time_overhead(f"{data} model=mlp model.hidden=[60000]") - fixed_overhead
    yield "and for each MB of a model of 4.6 MB", transfer_overhead / 4.56, None
    threaded = (
        f"{data} sampler=all {TWO_WORKERS} +executor.cluster._target_=distributed.LocalCluster "
        "+executor.cluster={host:127.0.0.1,dashboard_address:null,n_workers:2,memory_limit:0}"
    )
    single_thread_seconds, multithread_seconds = (
        time_round(f"{threaded} +executor.cluster.threads_per_worker={n}", directory, 6)
        for n in (1, 50)
    )
    task_overhead = (multithread_seconds - single_thread_seconds) / (4 * 100 - 8)
    yield "and for each additional task, with 100 threads", task_overhead, None


def measure_population(directory):
    round_seconds = {}
    for client_count in (10**5, 10**6):
        data = write_rows(Path(directory, str(client_count)), 10 * client_count, 16, client_count)
        start_time = time.time()
        rounds, peak_bytes = run_experiment(f"{data} sampler.clients=10000", directory, 22)
        round_seconds[client_count] = get_steady_round_seconds(rounds)
    name = "a million clients, 10,000 per round"
    yield f"{name}: seconds to the end of round 1, uncached", rounds[0]["end_time"] - start_time, 30
    yield "its peak memory in GB by then, with mapped files", rounds[0]["peak_bytes"] / 1e9, 2
    yield (
        "and by the end, with the whole store mapped and `clients.csv` written",
        peak_bytes / 1e9,
        None,
    )
    yield "seconds per round", round_seconds[10**6], None
    yield "relative to 100,000 clients", round_seconds[10**6] / round_seconds[10**5], 1.2
    large_cohort_seconds = time_round(f"{data} sampler.clients=100000", directory, 5)
    yield (
        "with 100,000 per round, relative to 10,000",
        large_cohort_seconds / round_seconds[10**6],
        11,
    )


def measure_memory_cap(directory):
    width = 1024
    row_count = int(4 * CAP_BYTES / (4 * width) / 0.8) + 1  # a fifth is held out
    data = write_rows(Path(directory, "large"), row_count, width, 1000)
    with create_memory_cap(CAP_BYTES) as enter_cgroup:
        rounds, _ = run_experiment(
            f"{data} sampler=all composition.batch_size=64", directory, 3, preexec_fn=enter_cgroup
        )
    assert rounds[-1]["train/accuracy"] > 0.8, rounds
    size = f"{row_count * width * 4 / 1e9:.1f} GB under a cap of {CAP_BYTES / 1e9} GB"
    yield (
        f"{size}: seconds for a round over all its training rows",
        get_steady_round_seconds(rounds),
        None,
    )


def write_rows(directory, row_count, width, client_count):
    """Writes a dataset, and returns its overrides. The label is the first feature's sign."""
    directory.mkdir()
    rng, labels = np.random.default_rng(0), []
    with (directory / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, width)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, row_count, 2**15):
            rows = rng.random((min(2**15, row_count - start), width), np.float32) - 0.5
            labels.append(rows[:, 0] > 0)
            file.write(rows)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # so that the cap counts it
    np.save(directory / "y.npy", np.concatenate(labels))
    client_indices = np.arange(row_count) * client_count // row_count
    np.save(directory / "client.npy", client_indices.astype(np.int32))
    time.sleep(2)  # the cache does not rely on a very recent modification time
    return f"dataset=arrays dataset.path={directory} model=linear client_optimizer.lr=0.5"


@contextmanager
def create_memory_cap(max_bytes):
    """Yields a function that limits its process to `max_bytes`, including mapped files."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    kind, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    group = Path("/sys/fs/cgroup", kind, groups[kind].lstrip("/"), f"fedexp{os.getpid()}")
    group.mkdir()
    try:
        (group / limit).write_text(str(int(max_bytes)))
        yield lambda: (group / "cgroup.procs").write_text("0")
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


def measure_all():
    parts = {
        "dask": measure_dask,
        "costs": measure_costs,
        "population": measure_population,
        "cap": measure_memory_cap,
    }
    for name, measure_part in parts.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as directory:
                yield from measure_part(directory)


if __name__ == "__main__":
    report_measurements(measure_all())
