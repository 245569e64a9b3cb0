"""The built-in dataset computation, which `composition=batches` selects."""

from collections.abc import Sequence
from typing import Any

from keras import tree

from fedexp.core.client_store import ClientStore
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.sequences import CLIENT_ID, KEY, SHARE, read_batches, sequence_map
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.decorators import federated_computation
from fedexp.core.tracing.tracer import Value
from fedexp.data.preprocessing.batch_transforms import RANDOM_TRANSFORMS, apply_transforms
from fedexp.data.preprocessing.transform_config import TransformStep


def batches(
    store: ClientStore,
    batch_size: int,
    epochs: int = 1,
    shuffle: bool = True,
    steps: Sequence[TransformStep] = (),
    training: bool = True,
    is_partial: bool = False,
) -> Computation:
    """Builds the computation that reads one client's rows from `store` as a sequence of batches.

    Args:
        store: The rows of all clients. The executor must be given the same store.
        batch_size: The number of rows in a batch. The last batch of an epoch may be smaller.
        epochs: The number of passes over the client's rows.
        shuffle: Whether each epoch reads the rows in a new random order.
        steps: The transforms to apply to the column `x` of each batch.
        training: Whether `crop` and `flip` are random. If false, `crop` takes the centre and
            `flip` does nothing.
        is_partial: Whether the client may read only a fraction of its batches, as a straggler does.

    Returns:
        A computation whose parameter is the client id, or a struct of `id` and further members:
        `key` (int64) if it shuffles or augments, and `share` (float32) if `is_partial` is true.

    Raises:
        UsageError: If `steps` do not fit the shape of `x`, or `x` has several members.
    """
    is_augmented = training and any(step.name in RANDOM_TRANSFORMS for step in steps)
    operand_types = {"key": KEY} if shuffle or is_augmented else {}
    operand_types |= {"share": SHARE} if is_partial else {}
    parameter_type = {"id": CLIENT_ID, **operand_types} if operand_types else CLIENT_ID

    def transform_batch(batch: Any) -> Any:
        if tree.is_nested(batch["x"]):
            raise UsageError(
                "composition.transforms does not support a model with several inputs. "
                "Remove the transforms."
            )
        columns = {name: column for name, column in batch.items() if name != "key"}
        return columns | {"x": apply_transforms(steps, batch["x"], batch.get("key"))}

    def read_client_batches(client: Value) -> Value:
        options: dict[str, Any] = {name: client[name] for name in operand_types}
        options |= {"shuffle": shuffle, "row_keys": True} if is_augmented else {}
        client_id = client.id if operand_types else client
        sequence = read_batches(store, client_id, batch_size=batch_size, epochs=epochs, **options)
        return sequence_map(transform_batch, sequence, rowwise=True) if steps else sequence

    computation: Computation = federated_computation(read_client_batches, parameter_type)
    return computation
