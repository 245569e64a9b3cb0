"""Federated-learning experiments on a typed federated runtime.

Names are imported on first use, so that `import fedexp` imports neither TensorFlow nor JAX.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_EXPORTS = {
    "core.types.definitions": """
        AbstractType CLIENTS FederatedType FunctionType PlacementType SERVER SequenceType
        StructType TensorType Type to_type""",
    "core.types.struct_with_python_type": "StructWithPythonType",
    "core.types.notation": "parse_type",
    "core.types.values": "Stacked",
    "core.tracing.tracer": "Value to_value",
    "core.errors": """
        ComputationError TracingError TypeNotAssignableError TypesNotEquivalentError UsageError""",
    "core.tracing.computation": "Computation",
    "core.tracing.decorators": "federated_computation local_computation tf_computation",
    "core.intrinsics.placement": """
        federated_broadcast federated_eval federated_map federated_map_all_equal
        federated_secure_select federated_select federated_value federated_zip""",
    "core.intrinsics.aggregations": """
        federated_aggregate federated_collect federated_max federated_mean federated_min
        federated_secure_modular_sum federated_secure_sum
        federated_secure_sum_bitwidth federated_sum""",
    "core.intrinsics.sequences": "read_batches sequence_map sequence_reduce sequence_sum",
    "core.tracing.iterative_process": "IterativeProcess",
    "core.intrinsics.dataset_composition": """
        MultipleMatchingSequenceTypesError SequenceTypeNotAssignableError SequenceTypeNotFoundError
        compose_dataset_computation_with_computation
        compose_dataset_computation_with_iterative_process""",
    "backends.tensorflow.serialization": "load save",
    "compiler.canonical_form": "CanonicalForm",
    "compiler.canonical_form_compiler": "CanonicalFormCompilationError to_canonical_form",
    "runtime.reference.executor_stack": "Reference",
    "core.context": "using",
    "core.backend": "set_backend",
    "runtime.engine.engine": "Engine",
    "runtime.jax_engine.jax_executor": "JaxEngine",
    "experiment.run.api": "run",
    "experiment.artifacts.prediction": "predict",
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name in _TFF_PACKAGES:
        return import_module(f"fedexp.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'fedexp' has no attribute '{name}'")
    globals()[name] = getattr(import_module(f"fedexp.{_MODULE_BY_NAME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_TFF_PACKAGES, *_NAMESPACES]


# Not in __all__, so that `from fedexp import *` does not rebind `tensorflow` or `types`.
_TFF_PACKAGES = "backends", "simulation"
_NAMESPACES = import_module("fedexp.core.tff_namespaces").register_namespaces(__name__, __getattr__)
globals().update(_NAMESPACES)
