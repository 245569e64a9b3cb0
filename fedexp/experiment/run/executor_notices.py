"""One-line notices about a run that a GPU, or the JAX engine, could make much faster."""

import subprocess
from collections.abc import Iterator

from fedexp.experiment.build.experiment import Experiment
from fedexp.runtime.outcome import DeviceRuntime

_GPU_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu,name", "--format=csv,noheader,nounits"]
_GPU_QUERY_TIMEOUT_SECONDS = 2


def generate_executor_notices(experiment: Experiment) -> Iterator[str]:
    runtime = experiment.runtime
    if isinstance(runtime, DeviceRuntime):
        programs = {"training": experiment.process.next}
        programs |= {f"{plan.prefix}/*": plan.program for plan in experiment.evaluations}
        for name, program in programs.items():
            if reason := runtime.find_incompatibility(program):
                yield f"executor=jax runs {name} one client at a time, which is slow: {reason}."
        return
    could_use_gpu = experiment.model and not experiment.config.process_settings.gpus
    if could_use_gpu and (gpu_name := _find_idle_gpu()):
        yield f"{gpu_name} is idle. To use it, install the extra `gpu` and add executor=jax."


def _find_idle_gpu() -> str | None:
    try:
        lines = subprocess.check_output(
            _GPU_QUERY, text=True, stderr=subprocess.DEVNULL, timeout=_GPU_QUERY_TIMEOUT_SECONDS
        ).splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return next((line.removeprefix("0, ") for line in lines if line.startswith("0, ")), None)
