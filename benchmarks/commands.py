"""Times whole commands, each in a new process and an empty directory."""

import re
import subprocess
import sys
import tempfile
import time
from subprocess import DEVNULL, PIPE

from limits import report_measurements, time_call

# The arguments, the limit in seconds, the expected exit status, and the minimum accuracy.
COMMANDS = [
    ("--help", 1, 0, None),
    ("run +experiment=quickstart model=cn", 1, 2, None),
    ("run +experiment=quickstart client_optimizer.lrr=1", 1, 2, None),
    ("list", 1, 0, None),
    ("inspect +experiment=quickstart", None, 0, None),
    ("check +experiment=quickstart", None, 0, None),
    ("run +experiment=quickstart", 20, 0, 0.9),
    ("run +experiment=fashion_mnist", 120, 0, 0.85),
]
IMPORT_SCRIPT = "import sys, tensorflow, keras; print('imports done', file=sys.stderr)"


def time_command(arguments):
    command = [sys.executable, "-m", "fedexp", *arguments.split()]
    with tempfile.TemporaryDirectory() as directory:
        return time_call(
            lambda: subprocess.run(command, cwd=directory, capture_output=True, text=True)
        )


def time_until_line(prefix, *arguments):
    """Returns the seconds until Python with `arguments` writes `prefix` to stderr: best of 3."""

    def time_process(directory):
        start_time, command = time.perf_counter(), [sys.executable, *arguments]
        child = subprocess.Popen(command, cwd=directory, stdout=DEVNULL, stderr=PIPE, text=True)
        with child:
            next(line for line in child.stderr if line.split()[:2] == prefix.split())
            seconds = time.perf_counter() - start_time
            child.stderr.read()
        return seconds

    with tempfile.TemporaryDirectory() as directory:
        return min(time_process(directory) for _ in range(3))


def measure_all():
    import_seconds = time_until_line("imports done", "-c", IMPORT_SCRIPT)
    yield "importing TensorFlow and Keras", import_seconds, None
    arguments = "-m", "fedexp", "run", "+experiment=quickstart", "evaluation.every=1"
    name = "from the import to the end of round 1 of `quickstart`, with its evaluation"
    yield name, time_until_line("round 1", *arguments) - import_seconds, 2
    for arguments, limit, expected_status, min_accuracy in COMMANDS:
        seconds, process = time_command(arguments)
        assert process.returncode == expected_status, process.stderr
        name = f"`fedexp {arguments}`"
        if min_accuracy:
            accuracy = float(re.search(r"eval/accuracy +(\S+)", process.stdout)[1])
            assert accuracy >= min_accuracy, process.stdout
            name += f", to {accuracy:.1%}"
        yield name, seconds, limit


if __name__ == "__main__":
    report_measurements(measure_all())
