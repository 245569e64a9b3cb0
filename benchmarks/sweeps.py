"""Times a sweep against its jobs as separate commands, and measures memory and checkpoints."""

import subprocess
import sys
import tempfile

from limits import report_measurements, time_call

QUICKSTART = "run +experiment=quickstart"
LEARNING_RATES, SEEDS = (0.05, 0.1, 0.2, 0.3), (0, 1, 2)
# Runs a command. Prints the memory after each job, and the seconds of training and of checkpoints.
INSTRUMENTED_SCRIPT = """
import sys, time
from fedexp.runtime.machine import pin
pin(1)
from fedexp.cli.main import run_command
from fedexp.experiment.run.checkpoints import CheckpointManager
from fedexp.experiment.run.runner import ExperimentRunner

def instrument_method(owner, name, label, get_value=float):
    method = getattr(owner, name)
    def call_and_print(*args, **kwargs):
        start_time = time.perf_counter()
        result = method(*args, **kwargs)
        print("sample", label, get_value(time.perf_counter() - start_time))
        return result
    setattr(owner, name, call_and_print)

def get_resident_bytes(_):
    return int(open("/proc/self/statm").read().split()[1]) * 4096

instrument_method(ExperimentRunner, "run_experiment", "memory", get_resident_bytes)
instrument_method(ExperimentRunner, "_run_rounds", "training")
instrument_method(CheckpointManager, "save_checkpoint", "checkpoint")
sys.exit(run_command(sys.argv[1:]))
"""


def time_command(arguments, directory, program=("-m", "fedexp")):
    command = [sys.executable, *program, *arguments.split()]
    return time_call(
        lambda: subprocess.run(command, cwd=directory, capture_output=True, check=True)
    )


def collect_samples(arguments):
    """Runs `INSTRUMENTED_SCRIPT`, and returns the values that it prints, by label."""
    with tempfile.TemporaryDirectory() as directory:
        _, process = time_command(arguments, directory, ("-c", INSTRUMENTED_SCRIPT))
    lines, samples = process.stdout.decode().splitlines(), {}
    for _, label, value in (line.split() for line in lines if line.startswith("sample ")):
        samples.setdefault(label, []).append(float(value))
    return samples


def join_values(values):
    return ",".join(map(str, values))


def measure_all():
    jobs = [f"client_optimizer.lr={lr} seed={seed}" for lr in LEARNING_RATES for seed in SEEDS]
    with tempfile.TemporaryDirectory() as directory:
        separate_seconds = sum(time_command(f"{QUICKSTART} {job}", directory)[0] for job in jobs)
    with tempfile.TemporaryDirectory() as directory:
        grid = f"client_optimizer.lr={join_values(LEARNING_RATES)} seed={join_values(SEEDS)}"
        sweep_seconds, _ = time_command(f"{QUICKSTART} -m {grid}", directory)
    name = "`quickstart` at four learning rates and three seeds, as 12 commands: seconds"
    yield name, separate_seconds, None
    yield "as one sweep, relative to the 12 commands", sweep_seconds / separate_seconds, 0.25
    sweep = f"{QUICKSTART} -m rounds=10 client_optimizer.lr=0.1,0.2,0.3 seed=range(10)"
    memory = collect_samples(sweep)["memory"]
    yield "memory after job 30 of a sweep, relative to job 10", memory[29] / memory[9], 1.05
    mlp = "run dataset=fashion_mnist partition.clients=100 composition.batch_size=10"
    mlp += " evaluation.every=50"
    for name, arguments in (
        ("`quickstart`", QUICKSTART),
        ("FedAdam on the `mlp` workload", f"{mlp} server_optimizer=adam rounds=200"),
        ("SCAFFOLD on `mlp`, with 80 MB of client state", f"{mlp} process=scaffold rounds=200"),
    ):
        seconds = collect_samples(arguments)
        fraction = sum(seconds["checkpoint"]) / seconds["training"][0]
        yield f"fraction of training time in checkpoints: {name}", fraction, 0.02


if __name__ == "__main__":
    report_measurements(measure_all())
