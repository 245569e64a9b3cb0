"""Times fedexp and its peers on a GPU, side by side, and prints a Markdown table.

    python benchmarks/peers/compare_gpu.py [--workloads mlp,crowd cnn ...] [--systems fedexp ...]

The systems of a group of workloads import, compile and warm up at the same time. Then each runs
its timed rounds alone, while the others sleep. All use TF32 and synthetic data on the device.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from round_timer import SIGNAL_VARIABLE

DIRECTORY = Path(__file__).resolve().parent
STARTUP_TIMEOUT_SECONDS = 240
# A system's script and arguments, and its environment. Each peer keeps its best variant.
SYSTEMS = {
    "fedexp": (["../peer_workload.py", "executor=jax", "precision=tf32"], {}),
    "jax_loop": (["run_jax_loop.py"], {}),
    "jax_loop/groups": (["run_jax_loop.py"], {"GROUP_COUNT": "auto"}),
    "fedjax": (["run_fedjax.py"], {}),
    **{f"pfl/{count}": (["run_pfl.py"], {"PFL_PROCESSES": str(count)}) for count in (1, 2, 5)},
}


class Job:
    """One system's process for one workload."""

    def __init__(self, system, workload, directory):
        self.system, self.workload = system, workload
        self._prefix = Path(directory, f"{workload}-{system.replace('/', '-')}")
        (script, *arguments), variables = SYSTEMS[system]
        environment = {"PEER_DEVICE": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        environment |= os.environ | variables | {SIGNAL_VARIABLE: str(self._prefix)}
        with self._prefix.with_suffix(".log").open("w") as log:
            command = [sys.executable, DIRECTORY / script, workload, *arguments]
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def send_signal(self, name):
        self._prefix.with_suffix(f".{name}").touch()

    def wait_for_signal(self, name):
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while self._process.poll() is None and not self._prefix.with_suffix(f".{name}").exists():
            if time.monotonic() > deadline:
                self._process.terminate()
            time.sleep(0.02)

    def read_report(self):
        """Waits for the process. Returns its report, or `None` if it failed."""
        self._process.wait()
        log = self._prefix.with_suffix(".log").read_text()
        reports = [line for line in log.splitlines() if line.startswith('{"system"')]
        print(self.workload, self.system, reports[-1] if reports else log[-1500:], file=sys.stderr)
        return json.loads(reports[-1]) if reports else None


def measure_workloads(workloads, systems):
    """Returns the seconds for a round, by workload and by system, at its best variant."""
    seconds = {workload: {} for workload in workloads}
    with tempfile.TemporaryDirectory() as directory:
        jobs = [Job(system, workload, directory) for workload in workloads for system in systems]
        for job in jobs:
            job.wait_for_signal("ready")
        for job in jobs:
            job.send_signal("start")
            job.wait_for_signal("timed")
        for job in jobs:
            job.send_signal("finish")
        for job in jobs:
            if report := job.read_report():
                row, name = seconds[job.workload], job.system.partition("/")[0]
                row[name] = min(report["round_s"], row.get(name, float("inf")))
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", default=["mlp,crowd", "cnn,lstm", "resnet", "lora"]
    )
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    options = parser.parse_args()
    columns = list(dict.fromkeys(system.partition("/")[0] for system in options.systems))
    print("| ms a round |", " | ".join(columns), "|\n|" + "---|" * (len(columns) + 1))
    for group in options.workloads:
        for workload, row in measure_workloads(group.split(","), options.systems).items():
            cells = (f"{1000 * row[name]:.4g}" if name in row else "failed" for name in columns)
            print(f"| {workload} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
