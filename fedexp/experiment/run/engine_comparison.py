"""Runs round 1 on the other backend's engine. That takes a child: a process has one backend."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedexp.core.backend import get_backend_name
from fedexp.core.errors import UsageError
from fedexp.core.types.containers import unpack_struct
from fedexp.core.types.values import Array
from fedexp.experiment.config.options import GROUPS
from fedexp.experiment.config.resolved_config import Component, Config
from fedexp.runtime.machine import pin
from fedexp.runtime.outcome import DeviceRuntime
from fedexp.simulation.cohort_schedulers import Cohort

if TYPE_CHECKING:  # the child must select its backend before it imports Keras
    from fedexp.experiment.build.experiment import Experiment

_ENGINE_OPTIONS = {"tensorflow": "local", "jax": "jax"}
_RANDOM_OPERATION_PARTS = "Random", "TruncatedNormal", "Multinomial", "Shuffle"
_RESULTS_FILE, _LOG_FILE = "results.pickle", "stderr.txt"


class FirstRound(NamedTuple):
    """Round 1 of `experiment`, from the server's `state`, for the client indices `clients`."""

    experiment: "Experiment"
    state: Any
    clients: Array

    def build_arguments(self) -> tuple[Any, ...]:
        """Returns the arguments of `process.next`."""
        cohort, states = Cohort.from_clients(self.clients), self.experiment.create_client_states()
        return self.state, *self.experiment.build_round_arguments(1, cohort, states)


class EngineResult(NamedTuple):
    """A round's `value`, as `to_plain_value` returns it, or the reason why there is none."""

    value: Any = None
    skip_reason: str = ""


class _RoundRequest(NamedTuple):
    """A `FirstRound` that can be pickled. `weights` are all of the Keras model's, frozen or not."""

    config: Config
    fingerprint: str
    weights: Sequence[Array] | None
    state: Any
    clients: Array


def get_other_backend_name() -> str:
    return "jax" if get_backend_name() == "tensorflow" else "tensorflow"


def to_plain_value(value: Any) -> Any:
    """Converts `value` to nested dicts and lists of NumPy arrays."""
    if (struct := unpack_struct(value)) is None:
        return np.asarray(value)
    names, members = struct[0], list(map(to_plain_value, struct[1]))
    return dict(zip(names, members, strict=True)) if names and all(names) else members


class OtherEngineProcess:
    """A child process that runs `rounds`, while the caller does other work.

    Args:
        rounds: The rounds to run. The child starts only if one of them can be compared.
        directory: An empty directory for the child's files.
    """

    def __init__(self, rounds: Sequence[FirstRound], directory: Path) -> None:
        self._directory = directory
        self._skip_reasons = [_find_skip_reason(round_.experiment) for round_ in rounds]
        pairs = zip(rounds, self._skip_reasons, strict=True)
        requests = [_create_request(round_) for round_, reason in pairs if not reason]
        self._child = self._start_child(requests) if requests else None

    def wait_for_results(self, timeout: float | None = None) -> list[EngineResult]:
        """Returns a result for each round.

        Raises:
            subprocess.TimeoutExpired: If the child is still running after `timeout` seconds.
        """
        results_path, child_results = self._directory / _RESULTS_FILE, []
        if self._child and self._child.wait(timeout) == 0 and results_path.exists():
            child_results = [EngineResult(*x) for x in pickle.loads(results_path.read_bytes())]
        elif self._child:
            log_lines = (self._directory / _LOG_FILE).read_text("utf-8", "replace").splitlines()
            reason = f"its process exited with status {self._child.returncode}"
            failure = EngineResult(skip_reason=": ".join([reason, *log_lines[-1:]]))
            child_results = [failure] * len(self._skip_reasons)
        remaining = iter(child_results)
        return [
            EngineResult(skip_reason=reason) if reason else next(remaining)
            for reason in self._skip_reasons
        ]

    def close(self) -> None:
        """Kills the child, if it is still running."""
        if self._child:
            self._child.kill()
            self._child.wait()

    def _start_child(self, requests: Sequence[_RoundRequest]) -> "subprocess.Popen[bytes]":
        # By default, JAX would allocate most of each GPU's memory.
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, "-m", __name__, str(self._directory / _RESULTS_FILE)]
        # The requests may have secrets from the environment, so their file is unlinked.
        with tempfile.TemporaryFile() as stdin, (self._directory / _LOG_FILE).open("wb") as log:
            pickle.dump(list(map(tuple, requests)), stdin)
            stdin.seek(0)
            return subprocess.Popen(
                command, stdin=stdin, stdout=subprocess.DEVNULL, stderr=log, env=environment
            )


@contextmanager
def start_other_engine(rounds: Sequence[FirstRound]) -> Iterator[OtherEngineProcess]:
    """Yields the process that runs `rounds`, and ends it on exit."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(OtherEngineProcess(rounds, Path(directory))) as process,
    ):
        yield process


def _find_skip_reason(experiment: "Experiment") -> str:
    """Returns why the two engines cannot be compared on `experiment`, or an empty string."""
    if find_spec(other_backend := get_other_backend_name()) is None:
        return f"{other_backend} is not installed"
    if experiment.config.precision == "mixed_bfloat16":
        return "with precision=mixed_bfloat16, each backend rounds at different operations"
    return _find_random_draw(experiment)


def _find_random_draw(experiment: "Experiment") -> str:
    """Describes a use of the framework's generator. Only TensorFlow's process looks for one."""
    if get_backend_name() != "tensorflow":
        return ""
    from fedexp.backends.tensorflow.graphs import iterate_trace_nodes

    for function in experiment.process.next.program.functions:
        operations = {node.op for node in iterate_trace_nodes(function.traced)}
        if any(part in name for name in operations for part in _RANDOM_OPERATION_PARTS):
            return f"{function.name} draws random numbers, which differ between the backends"
    return ""


def _create_request(round_: FirstRound) -> _RoundRequest:
    experiment, config = round_.experiment, round_.experiment.config
    option = GROUPS["executor"][_ENGINE_OPTIONS[get_other_backend_name()]]
    executor = Component("executor", option.name, f"fedexp.{option.factory}", option.defaults)
    components = {**config.components, "executor": executor}
    return _RoundRequest(
        replace(config, precision="float32", components=components),
        experiment.fingerprint,
        experiment.model.keras.get_weights() if experiment.model else None,
        to_plain_value(round_.state),
        round_.clients,
    )


def _run_request(request: _RoundRequest) -> EngineResult:
    """Runs in the child. A failure there does not show that the engines differ."""
    config = request.config
    try:
        pin(*config.process_settings)
        from fedexp.experiment.build.builder import build_experiment

        experiment = build_experiment(config, initial_weights=request.weights)
        with closing(experiment.runtime) as runtime:
            if reason := _find_child_skip_reason(experiment, request.fingerprint):
                return EngineResult(skip_reason=reason)
            arguments = FirstRound(experiment, request.state, request.clients).build_arguments()
            value = runtime.run(experiment.process.next, arguments).value
        return EngineResult(to_plain_value(value))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        prefix = "" if isinstance(error, UsageError) else f"it raised {type(error).__name__}: "
        return EngineResult(skip_reason=config.redact_secrets(prefix + first_line))


def _find_child_skip_reason(experiment: "Experiment", expected_fingerprint: str) -> str:
    runtime, computation = experiment.runtime, experiment.process.next
    if experiment.fingerprint != expected_fingerprint:
        return "a second process loads different rows from the dataset"
    if isinstance(runtime, DeviceRuntime) and (reason := runtime.find_incompatibility(computation)):
        return describe_fallback(reason)
    return _find_random_draw(experiment)


def describe_fallback(reason: str) -> str:
    """Returns the detail of a finding for a program that `JaxEngine` cannot compile."""
    return f"it falls back to the reference executor: {reason}"


if __name__ == "__main__":
    _results = [tuple(_run_request(_RoundRequest(*x))) for x in pickle.load(sys.stdin.buffer)]
    Path(sys.argv[1]).write_bytes(pickle.dumps(_results))
