"""`fedexp.run`, for scripts and notebooks."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fedexp.core.errors import UsageError
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.launch import create_run_record, launch_run
from fedexp.experiment.run.progress import ProgressObserver
from fedexp.experiment.storage.results import RunFailedError, RunResult
from fedexp.runtime.machine import can_pin


def run(overrides: str | Sequence[str] = ()) -> RunResult:
    """Runs an experiment, as in `run("+experiment=quickstart rounds=5")`.

    Results depend on settings that the backend reads once, at import. If this process has already
    started a backend with other settings, the experiment runs in a child process.

    Args:
        overrides: The arguments of `fedexp run`, as a list or as one shell-quoted string.

    Returns:
        The run's MLflow id, its directory and its metrics.

    Raises:
        UsageError: If the config or the data is invalid.
        RunFailedError: If the run started but could not finish.
    """
    overrides = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    config = compose_config(overrides)
    if not can_pin(*config.process_settings):
        return _run_in_child(overrides)
    with ProgressObserver() as progress:
        return launch_run(config, progress, create_run_record(config, overrides))


def _run_in_child(overrides: list[str]) -> RunResult:
    """Runs this module as a script, and returns or raises what it reports."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as directory:
        report_path = Path(directory, "report.json")
        command = [sys.executable, "-m", __name__, str(report_path), *overrides]
        child = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        try:
            for line in child.stderr or ():  # a notebook shows only what passes through Python
                print(line, end="", file=sys.stderr)
        finally:
            child.terminate()
            child.wait()
        if not report_path.exists():
            raise RunFailedError("The run failed; its error is printed above.")
        fields = json.loads(report_path.read_text())
    if "usage_error" in fields:
        raise UsageError(fields["usage_error"])
    if "failure" in fields:
        raise RunFailedError(fields["failure"])
    history = {int(step): metrics for step, metrics in fields["history"].items()}
    return RunResult(**fields | {"folder": Path(fields["folder"]), "history": history})


if __name__ == "__main__":
    try:
        outcome = asdict(run(sys.argv[2:]))
    except UsageError as error:
        outcome = {"usage_error": str(error)}
    except RunFailedError as error:
        outcome = {"failure": str(error)}
    Path(sys.argv[1]).write_text(json.dumps(outcome, default=str))
