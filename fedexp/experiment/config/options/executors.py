"""The options of the group `executor`."""

import re
from typing import Annotated, Any, Literal, get_args

from annotated_types import Interval

from fedexp.experiment.config.declarations import Key, Option, Traits, index_options
from fedexp.experiment.config.value_types import Constraint, Count, SmallPositive

_LoweringName = Literal["graph", "xla", "vectorized"]
LOWERINGS: tuple[str, ...] = get_args(_LoweringName)

THREADS_KEY = Key(
    "threads",
    Annotated[int, Interval(ge=1, le=1024)],
    "Intra-op threads of each worker. The count affects floating-point rounding",
    1,
)
BACKEND_KEY = Key(
    "backend",
    Literal["tensorflow", "jax"],
    "Framework that traces and runs local functions. jax needs the extra `jax`",
    "tensorflow",
)
_ENGINE_KEYS = (
    THREADS_KEY,
    Key(
        "lowering",
        Literal["auto", _LoweringName],
        "How client work is compiled. With auto, the engine selects it",
        "auto",
    ),
)
_WORKERS = Key(
    "workers",
    Count | None,
    "Worker threads, at most one per core. With null, one per core, or one for a very small round",
    None,
    affects_result=False,
)
_FANOUT = Key(
    "fanout",
    Annotated[int, Interval(ge=2, le=10**9)],
    "Maximum number of children of a node in the aggregation tree",
    100,
)
_IS_ADDRESS = Constraint(
    lambda address: bool(re.fullmatch(r"\S+:\d+", address)), "of the form tcp://HOST:PORT"
)
_CLUSTER_KEYS = (
    Key(
        "address",
        Annotated[str, _IS_ADDRESS] | None,
        "Address of a Dask scheduler. With null, worker processes start on this machine",
        None,
        affects_result=False,
    ),
    Key("cluster", dict[str, Any], "A Dask cluster class as `_target_`, with its arguments", {}),
    _WORKERS._replace(
        description="Dask workers to start, or to wait for. "
        "With null, it starts one per core, or waits for any"
    ),
    Key(
        "timeout",
        SmallPositive,
        "Seconds without progress after which a worker counts as hung",
        120,
        affects_result=False,
    ),
)

EXECUTORS = index_options(
    Option(
        "local",
        "The engine, on this machine's cores",
        "runtime.engine.engine.Engine",
        (_WORKERS, *_ENGINE_KEYS),
    ),
    Option(
        "jax",
        "One XLA program a round, on a GPU if there is one; needs the extra `gpu` or `jax`",
        "runtime.jax_engine.jax_executor.JaxEngine",
        (
            Key(
                "devices",
                Count | None,
                "Number of devices that share a cohort. With null, all",
                None,
            ),
            Key(
                "memory_gb",
                SmallPositive | None,
                "Memory of each device to plan for, in GB. With null, what JAX may allocate",
                None,
            ),
        ),
        traits=Traits(backend="jax"),
    ),
    Option(
        "reference",
        "The unoptimised interpreter that defines a program's semantics",
        "runtime.reference.executor_stack.Reference",
        (_FANOUT, BACKEND_KEY),
    ),
    Option(
        "tree",
        "The engine, with an aggregation tree that reports the bytes at each level",
        "runtime.engine.engine.Engine",
        (_FANOUT, _WORKERS, *_ENGINE_KEYS),
    ),
    Option(
        "devices",
        "The engine, with one worker per TensorFlow logical device",
        "runtime.engine.device_engine.create_device_engine",
        (
            Key(
                "devices",
                list[str] | None,
                "Device names, such as [GPU:0, GPU:1]. "
                "With null, every GPU, or else every logical CPU",
                None,
            ),
            *_ENGINE_KEYS,
        ),
        traits=Traits(uses_gpus=True),
    ),
    Option(
        "dask",
        "The engine, on the workers of a Dask cluster; needs the extra `dask`",
        "runtime.cluster.cluster_engine.ClusterEngine",
        (*_CLUSTER_KEYS, *_ENGINE_KEYS),
    ),
    Option(
        "debug",
        "The reference executor in eager mode, so that breakpoints work",
        "runtime.reference.executor_stack.create_debug_runtime",
        (BACKEND_KEY,),
    ),
)
