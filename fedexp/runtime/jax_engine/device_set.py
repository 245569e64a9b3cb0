"""The devices that share a cohort, and the settings with which programs are compiled for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedexp.core.errors import UsageError
from fedexp.core.resource_limits import get_memory_limit
from fedexp.core.types.values import Tensor

CLIENT_AXIS = "clients"
_GPU_COMPILER_OPTIONS = {"xla_gpu_deterministic_ops": True}


@dataclass(frozen=True)
class DeviceSet:
    """JAX `devices`, each with `memory_limit` bytes. `matmul_precision` is JAX's name for it."""

    devices: tuple[Any, ...]
    memory_limit: int
    matmul_precision: str

    @classmethod
    def select_devices(cls, count: int | None, memory_gb: float | None, precision: str) -> Self:
        """Takes the first `count` local devices, or all. See `JaxEngine` for the arguments."""
        devices = jax.local_devices()
        if count is not None and not 1 <= count <= len(devices):
            raise UsageError(f"executor.devices={count}, but JAX has only {devices}.")
        default_limit = (devices[0].memory_stats() or {}).get("bytes_limit") or get_memory_limit()
        memory_limit = int(memory_gb * 1e9 if memory_gb else default_limit)
        matmul_precision = "tensorfloat32" if precision == "tf32" else "highest"
        return cls(tuple(devices[:count]), memory_limit, matmul_precision)

    @property
    def count(self) -> int:
        return len(self.devices)

    @property
    def is_cpu(self) -> bool:
        return bool(self.devices[0].platform == "cpu")

    @property
    def compiler_options(self) -> dict[str, Any]:
        return _GPU_COMPILER_OPTIONS if self.devices[0].platform == "gpu" else {}

    @cached_property
    def mesh(self) -> Any:
        return Mesh(self.devices, CLIENT_AXIS)

    @cached_property
    def replicated(self) -> Any:
        """The sharding with a whole copy on each device."""
        return NamedSharding(self.mesh, PartitionSpec())

    def put_array(self, array: Any) -> Tensor:
        """Returns `array` on every device. Unlike `jax.device_put`, it keeps 64-bit dtypes."""
        if isinstance(array, jax.Array):
            if array.sharding == self.replicated:
                return array
        elif array.dtype.itemsize >= 8:
            array = jnp.asarray(array, array.dtype)
        return jax.device_put(array, self.replicated)

    def check_memory(self, byte_counts: Mapping[str, int]) -> None:
        """Raises `UsageError` if `byte_counts`, by what they hold, exceed a device's memory."""
        if (total := sum(byte_counts.values())) > self.memory_limit:
            sizes = ", ".join(f"{size / 1e9:.3g} GB of {use}" for use, size in byte_counts.items())
            raise UsageError(
                f"executor=jax needs {total / 1e9:.3g} GB on each device, but the limit is "
                f"{self.memory_limit / 1e9:.3g} GB: {sizes}. Use a smaller model, "
                "composition.batch_size or sampler.clients."
            )
