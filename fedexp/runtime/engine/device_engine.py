"""`executor=devices`: the engine, with its blocks distributed over TensorFlow's logical devices."""

from collections.abc import Sequence

import tensorflow as tf

from fedexp.core.client_store import ClientStore
from fedexp.core.errors import UsageError
from fedexp.runtime.engine.engine import Engine


def create_device_engine(
    stores: Sequence[ClientStore] = (), devices: Sequence[str] | None = None, lowering: str = "auto"
) -> Engine:
    """Returns an engine with one worker for each of `devices`.

    Args:
        stores: The client stores that computations may read.
        devices: Names such as "GPU:0". The default is every GPU, or else every logical CPU.
        lowering: As for `Engine`.

    Raises:
        UsageError: If `devices` is empty, or has an unknown or a repeated name.
    """
    available = [x.name.removeprefix("/device:") for x in tf.config.list_logical_devices()]
    gpus = [name for name in available if name.startswith("GPU")]
    selected = (gpus or available) if devices is None else [name.upper() for name in devices]
    if not selected or not set(selected) <= set(available) or len(set(selected)) < len(selected):
        raise UsageError(
            f"executor.devices must list some of {', '.join(available)}, each once, "
            f"but it is {devices}. A GPU requires the extra `gpu`."
        )
    return Engine(stores=stores, lowering=lowering, devices=selected)
