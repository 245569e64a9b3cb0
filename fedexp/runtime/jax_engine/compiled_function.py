"""Compiles a JAX function so that a call makes one small transfer in each direction."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr

from fedexp.core.types.values import Array, Leaves, Tensor
from fedexp.runtime.jax_engine.device_set import DeviceSet

_MAX_PACKED_BYTES = 2**20  # a larger array is transferred by itself


class WordBuffer:
    """The layout of several arrays in one vector of 32-bit words."""

    def __init__(self, specs: Sequence[Any]) -> None:
        self._specs = [(spec.shape, spec.dtype, _get_storage_dtype(spec.dtype)) for spec in specs]
        sizes = (prod(shape) * storage.itemsize // 4 for shape, _, storage in self._specs)
        offsets = list(accumulate(sizes, initial=0))
        self._slices = list(map(slice, offsets, offsets[1:]))
        self.word_count = offsets[-1]

    def pack_on_host(self, arrays: Sequence[Array]) -> Array:
        words = np.empty(self.word_count, np.uint32)
        for array, section, (_, _, storage) in zip(arrays, self._slices, self._specs, strict=True):
            words[section].view(storage)[:] = array.ravel()
        return words

    def unpack_on_host(self, words: Array) -> list[Array]:
        return [
            words[section].view(storage).astype(dtype).reshape(shape)
            for section, (shape, dtype, storage) in zip(self._slices, self._specs, strict=True)
        ]

    def pack_on_device(self, tensors: Sequence[Tensor]) -> Tensor:
        sections = [
            jax.lax.bitcast_convert_type(tensor.astype(storage), np.uint32).ravel()
            for tensor, (_, _, storage) in zip(tensors, self._specs, strict=True)
        ]
        return jnp.concatenate([jnp.zeros(0, np.uint32), *sections])

    def unpack_on_device(self, words: Tensor) -> Leaves:
        def unpack_section(section: slice, spec: Any) -> Tensor:
            shape, dtype, storage = spec
            grouped = words[section].reshape((*shape, 2) if storage.itemsize == 8 else shape)
            return jax.lax.bitcast_convert_type(grouped, storage).astype(dtype)

        return list(map(unpack_section, self._slices, self._specs))


class CompiledFunction:
    """An executable for `function`, whose captured arrays are arguments and not part of its code.

    Args:
        function: From a tree like `example` to two lists: results for the host, and results that
            stay on the device.
        example: Its NumPy leaves are packed into one transfer. Its JAX leaves are on the device.
        devices: Each has a copy of every argument and result.
    """

    def __init__(
        self,
        function: Callable[[Any], tuple[Leaves, Leaves]],
        example: Any,
        devices: DeviceSet,
    ) -> None:
        leaves, structure = jax.tree.flatten(example)
        is_on_host = [not isinstance(leaf, jax.Array) for leaf in leaves]
        host_leaves, device_leaves = _split_by_location(leaves)
        self._input_buffer = WordBuffer(host_leaves)

        def call_packed(words: Tensor, tensors: Leaves) -> tuple[Tensor, Leaves]:
            unpacked, remaining = iter(self._input_buffer.unpack_on_device(words)), iter(tensors)
            arguments = [next(unpacked if flag else remaining) for flag in is_on_host]
            host_results, device_results = function(jax.tree.unflatten(structure, arguments))
            self._output_buffer = WordBuffer(host_results)
            return self._output_buffer.pack_on_device(host_results), device_results

        words = np.zeros(self._input_buffer.word_count, np.uint32)
        closed_jaxpr = jax.make_jaxpr(call_packed)(words, device_leaves)
        self._captures = list(map(devices.put_array, closed_jaxpr.consts))
        jitted = jax.jit(
            lambda captures, *arguments: eval_jaxpr(closed_jaxpr.jaxpr, captures, *arguments),
            in_shardings=devices.replicated,
            out_shardings=devices.replicated,
        )
        lowered = jitted.lower(self._captures, words, *device_leaves)
        self._executable = lowered.compile(devices.compiler_options)

    def get_memory_usage(self) -> Any:
        """Returns XLA's sizes of the arguments, the results and the temporary buffers."""
        return self._executable.memory_analysis()

    def start_call(self, leaves: Leaves) -> tuple[Callable[[], list[Array]], Leaves]:
        """Enqueues a call on the leaves of a tree like the example.

        Returns:
            A function that waits for the host's results, and the device's results.
        """
        host_leaves, device_leaves = _split_by_location(leaves)
        words = self._input_buffer.pack_on_host(host_leaves)
        result_words, *device_results = self._executable(self._captures, words, *device_leaves)
        result_words.copy_to_host_async()
        return lambda: self._output_buffer.unpack_on_host(np.asarray(result_words)), device_results


def is_packable(array: Array) -> bool:
    return array.dtype.kind != "c" and array.nbytes <= _MAX_PACKED_BYTES


def _split_by_location(leaves: Leaves) -> tuple[Leaves, Leaves]:
    host_leaves = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
    return host_leaves, [leaf for leaf in leaves if not isinstance(leaf, np.ndarray)]


def _get_storage_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.int32 if dtype.kind in "biu" else np.float32)
