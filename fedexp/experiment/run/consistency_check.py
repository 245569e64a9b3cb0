"""Runs an experiment's first round in each mode and on each executor, and compares the results."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

import numpy as np

from fedexp.compiler.information_flow import count_label_uses
from fedexp.core.backend import get_backend, get_backend_name
from fedexp.core.ir.labels import Label
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.resource_limits import count_usable_cores
from fedexp.core.tracing.computation import Computation, FederatedComputation
from fedexp.core.types.definitions import flatten_type
from fedexp.core.types.values import Leaves, Tensor
from fedexp.data.store import Store
from fedexp.experiment.build.experiment import Experiment
from fedexp.experiment.config.options.executors import LOWERINGS
from fedexp.experiment.run.engine_comparison import (
    EngineResult,
    FirstRound,
    OtherEngineProcess,
    describe_fallback,
    get_other_backend_name,
    start_other_engine,
    to_plain_value,
)
from fedexp.runtime.outcome import DeviceRuntime, Runtime
from fedexp.runtime.reference.executor_stack import Reference
from fedexp.testing import RunMode, difference
from fedexp.testing.run_modes import RUN_ORDER

TOLERANCE = 1e-4
ROUND_TOLERANCE = 1e-2  # rounding differences grow with each training step
MAX_CLIENTS = 10  # the reference executor is slow
_ROUND = "round"
_WORKER_COUNTS = "one worker and all, bit for bit"
_MIN_JAX_TIMEOUT_SECONDS = 20
_NEEDS_TENSORFLOW = "it needs the backend tensorflow"


class ConsistencyFinding(NamedTuple):
    """The result of one comparison. The field names are keys of `fedexp check --json`.

    Attributes:
        subject: The name of a local function, or "round".
        way: The run mode or the executor.
        detail: The first difference, or the reason why `way` is not used.
    """

    subject: str
    way: str
    verdict: Literal["agrees", "differs", "not used"]
    detail: str = ""


def check_experiment(experiment: Experiment) -> Iterator[ConsistencyFinding]:
    """Compares round 1 of `experiment` across run modes, executors and backends."""
    first_round, start_time = create_first_round(experiment), time.monotonic()
    with start_other_engine([first_round]) as other_engine:
        yield from _check_current_backend(first_round)
        # On a CPU, JAX may be far slower than TensorFlow, whose users did not ask for it.
        timeout = max(_MIN_JAX_TIMEOUT_SECONDS, (time.monotonic() - start_time) / 2)
        has_tensorflow = get_backend_name() == "tensorflow"
        result = _wait_for_result(other_engine, timeout if has_tensorflow else None)
    yield compare_engines(first_round, result)


def create_first_round(experiment: Experiment) -> FirstRound:
    """Returns round 1 from the initial state, for at most `MAX_CLIENTS` of its clients."""
    process, clients = experiment.process, experiment.sample_first_cohort()
    if not count_label_uses(process.next.program, Label.ROBUST):  # those need the whole cohort
        clients = clients[:MAX_CLIENTS]
    if not len(clients):  # Poisson's cohort may be empty
        clients = np.zeros(1, np.int64)
    return FirstRound(experiment, experiment.runtime.run(process.initialize).value, clients)


def compare_engines(
    first_round: FirstRound, other_result: EngineResult, tolerance: float = ROUND_TOLERANCE
) -> ConsistencyFinding:
    """Compares this backend's engine with `other_result`: state, metrics and clients' outputs."""
    way = f"the engine of {get_other_backend_name()}"
    if other_result.skip_reason:
        return ConsistencyFinding(_ROUND, way, "not used", other_result.skip_reason)

    def run_engine() -> Any:
        return to_plain_value(_run_round(first_round, _create_engine(first_round.experiment)))

    return _compare_results(_ROUND, way, run_engine, other_result.value, tolerance)


def _wait_for_result(other_engine: OtherEngineProcess, timeout: float | None) -> EngineResult:
    try:
        return other_engine.wait_for_results(timeout)[0]
    except subprocess.TimeoutExpired:
        reason = f"it timed out {timeout:.0f} s after the other checks. Add executor=jax to wait"
        return EngineResult(skip_reason=reason)


def _create_engine(experiment: Experiment) -> Any:
    """Returns this backend's engine. It has no TF32, which the reference executor lacks."""
    if isinstance(experiment.runtime, DeviceRuntime):
        return experiment.config["executor"].build(stores=lambda: experiment.stores)
    class_name = "fedexp:Engine" if get_backend_name() == "tensorflow" else "fedexp:JaxEngine"
    return resolve_name(class_name)(stores=experiment.stores)


def _run_round(first_round: FirstRound, runtime: Runtime) -> Any:
    with closing(runtime):
        return runtime.run(first_round.experiment.process.next, first_round.build_arguments()).value


def _check_current_backend(first_round: FirstRound) -> Iterator[ConsistencyFinding]:
    """Compares `first_round` with the reference executor's result.

    The reference round also supplies the input on which each local function is compared.
    """
    experiment, run_round = first_round.experiment, partial(_run_round, first_round)
    computation, stores = experiment.process.next, experiment.stores
    inputs: dict[LocalFunction, Leaves] = {}
    recording_round = _record_function_inputs(computation, inputs)
    expected = Reference(stores=stores).run(recording_round, first_round.build_arguments()).value
    has_tensorflow = get_backend_name() == "tensorflow"
    check_function = _check_run_modes if has_tensorflow else _check_eager_call
    for function, leaves in inputs.items():
        yield from check_function(function, leaves)
    if has_tensorflow:
        yield from _check_engine(computation, stores, run_round, expected)
        return
    yield from _check_reference_tree(stores, run_round, expected)
    engine = _create_engine(experiment)
    if reason := engine.find_incompatibility(computation):
        yield ConsistencyFinding(_ROUND, "jax", "not used", describe_fallback(reason))
    else:
        yield _compare_results(_ROUND, "jax", partial(run_round, engine), expected, ROUND_TOLERANCE)


def _check_engine(
    computation: Computation,
    stores: Sequence[Store],
    run_round: Callable[[Runtime], Any],
    expected: Any,
) -> Iterator[ConsistencyFinding]:
    """Compares the TensorFlow engine's lowerings, aggregation tree and worker counts."""
    from fedexp.runtime.engine.engine import Engine

    for lowering in LOWERINGS:
        engine, way = Engine(stores=stores, lowering=lowering), f"local, {lowering}"
        if reason := engine.find_lowering_incompatibility(computation, lowering):
            yield ConsistencyFinding(_ROUND, way, "not used", reason)
        else:
            run_engine = partial(run_round, engine)
            yield _compare_results(_ROUND, way, run_engine, expected, ROUND_TOLERANCE)
    run_tree = partial(run_round, Engine(stores=stores, fanout=2))
    yield _compare_results(_ROUND, "tree", run_tree, expected, ROUND_TOLERANCE)
    run_serially = partial(run_round, Engine(stores=stores, workers=1))
    parallel_result = run_round(Engine(stores=stores, workers=count_usable_cores()))
    yield _compare_results(_ROUND, _WORKER_COUNTS, run_serially, parallel_result, 0)


def _check_reference_tree(
    stores: Sequence[Store], run_round: Callable[[Runtime], Any], expected: Any
) -> Iterator[ConsistencyFinding]:
    """Compares the reference executor's aggregation tree, and lists the engine's as skipped."""
    for lowering in LOWERINGS:
        yield ConsistencyFinding(_ROUND, f"local, {lowering}", "not used", _NEEDS_TENSORFLOW)
    run_tree = partial(run_round, Reference(stores=stores, fanout=2))
    yield _compare_results(_ROUND, "tree", run_tree, expected, ROUND_TOLERANCE)
    yield ConsistencyFinding(_ROUND, _WORKER_COUNTS, "not used", _NEEDS_TENSORFLOW)


def _check_run_modes(function: LocalFunction, leaves: Leaves) -> Iterator[ConsistencyFinding]:
    """Compares each TensorFlow run mode of `function` with its trace, on `leaves`."""
    from fedexp.testing.local_function_modes import create_mode_runner, find_mode_incompatibility

    run_in_mode = create_mode_runner(function)
    expected = _to_host_results(function, function(leaves))

    def compute_results(mode: RunMode) -> Leaves:
        return _to_host_results(function, run_in_mode(mode, leaves))

    for mode in RUN_ORDER:
        way = mode.name.lower()
        if reason := find_mode_incompatibility(function, mode):
            yield ConsistencyFinding(function.name, way, "not used", reason)
        else:
            run_mode = partial(compute_results, mode)
            yield _compare_results(function.name, way, run_mode, expected, TOLERANCE)


def _check_eager_call(function: LocalFunction, leaves: Leaves) -> Iterator[ConsistencyFinding]:
    """Compares an eager call of `function` with its trace, and lists other modes as skipped."""
    expected = _to_host_results(function, function(leaves))

    def compute_results() -> Leaves:
        return _to_host_results(function, function.body(leaves))

    for mode in RUN_ORDER:
        way = mode.name.lower()
        if mode is RunMode.RAW:
            yield _compare_results(function.name, way, compute_results, expected, TOLERANCE)
        else:
            yield ConsistencyFinding(function.name, way, "not used", _NEEDS_TENSORFLOW)


def _to_host_results(function: LocalFunction, results: Sequence[Tensor]) -> Leaves:
    return list(map(get_backend().from_tensor, results, flatten_type(function.type.result)))


def _record_function_inputs(computation: Any, inputs: dict[LocalFunction, Leaves]) -> Any:
    """Returns a copy of `computation` whose local functions add their first call to `inputs`."""

    class RecordingFunction(LocalFunction):
        def __call__(self, leaves: Sequence[Tensor]) -> Leaves:
            inputs.setdefault(originals[self], list(leaves))
            return list(originals[self](leaves))

    program = computation.program
    copies = {
        function: RecordingFunction(function.name, function.type, function.body)
        for function in program.functions
    }
    originals = {copy: original for original, copy in copies.items()}
    operations = tuple(
        replace(operation, functions=tuple(copies[function] for function in operation.functions))
        for operation in program.operations
    )
    return FederatedComputation(replace(program, operations=operations))


def _compare_results(
    subject: str, way: str, compute_actual: Callable[[], Any], expected: Any, tolerance: float
) -> ConsistencyFinding:
    """Compares `compute_actual()` with `expected`. An exception counts as a difference."""
    try:
        mismatch = difference(compute_actual(), expected, tolerance)
    except Exception as error:
        mismatch = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return ConsistencyFinding(subject, way, "differs" if mismatch else "agrees", mismatch or "")
