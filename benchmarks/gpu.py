"""Runs the tests on a GPU, compares fedexp with its peers there, and times a sweep.

    python benchmarks/gpu.py [tests] [peers] [sweep]

It needs JAX with CUDA, pytest-xdist and hypothesis, but not TensorFlow. The part `peers` also
needs PyTorch and the packages in peers/requirements-gpu.txt.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from limits import report_measurements, time_call

ROOT = Path(__file__).parents[1]
SWEEP_JOB_COUNT = 16

os.environ |= {"PEER_DEVICE": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
sys.path.append(str(ROOT / "benchmarks" / "peers"))


def run_tests():
    command = [sys.executable, "-m", "pytest", "--backend=jax", "--numprocesses=12", "--dist=load"]
    return subprocess.run(command, cwd=ROOT).returncode


def compare_peers():
    return subprocess.run([sys.executable, ROOT / "benchmarks/peers/compare_gpu.py"]).returncode


def time_command(data_path, job_count):
    """Returns the seconds of one `fedexp run` of the workload mlp, with an empty cache."""
    rates = ",".join(f"{rate:.4g}" for rate in np.geomspace(0.05, 0.005, job_count))
    overrides = f"""
        executor=jax precision=tf32 dataset=arrays dataset.path={data_path} model.hidden=[200,200]
        composition.batch_size=10 rounds=20 evaluation.every=20 client_optimizer.lr={rates}"""
    command = [sys.executable, "-m", "fedexp", "run", *["-m"] * (job_count > 1), *overrides.split()]
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"FEDEXP_CACHE": str(Path(directory, "cache"))}
        run = partial(subprocess.run, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
        return time_call(partial(run, command, check=True))[0]


def measure_sweep():
    import workloads

    workload = workloads.WORKLOADS["mlp"]
    x, y = map(np.concatenate, zip(*workloads.load_clients(workload), strict=True))
    x_test, y_test = workloads.load_test_examples(workload)
    clients = np.repeat(np.arange(workload.population), len(x) // workload.population)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mlp.npz")
        test = {"x_test": x_test, "y_test": y_test, "client_test": np.zeros(len(x_test), int)}
        np.savez(path, x_train=x, y_train=y, client_train=clients, **test)
        job_seconds, sweep_seconds = (time_command(path, count) for count in (1, SWEEP_JOB_COUNT))
    report_measurements(
        [
            ("one job of mlp: seconds", job_seconds, None),
            (f"{SWEEP_JOB_COUNT} learning rates, over that", sweep_seconds / job_seconds, 4),
        ]
    )


def main():
    parts = {"tests": run_tests, "peers": compare_peers, "sweep": measure_sweep}
    exit_codes = [run() for name, run in parts.items() if name in (sys.argv[1:] or parts)]
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
