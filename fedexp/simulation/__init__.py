"""Client samplers, cohort schedulers, the system model and data poisoning.

The two functions here are at TensorFlow Federated's module path `tff.simulation`.
"""

from fedexp.core.intrinsics.dataset_composition import (
    compose_dataset_computation_with_computation,
    compose_dataset_computation_with_iterative_process,
)

__all__ = [
    "compose_dataset_computation_with_computation",
    "compose_dataset_computation_with_iterative_process",
]
