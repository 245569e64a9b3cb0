"""`personal.npz`: the weights in which each client's model differs from `model.keras`.

`clients` lists the client ids. The array `C/W` is the weight at index W of the Keras model, for the
client at index C of that list.

`model.keras` has each LoRA update merged into its kernel, but a client's factors apply to the
unmerged kernel. So `shared/W` has those weights of LoRA layers that all clients have in common.
"""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from fedexp.core.errors import UsageError, suggest_name
from fedexp.experiment.artifacts.model_layout import PERSONAL_MODELS_FILE
from fedexp.experiment.storage.npz import write_array
from fedexp.learning.models.model_loading import get_lora_layers

if TYPE_CHECKING:  # prediction needs neither, and they are slow to import
    from fedexp.experiment.build.client_states import ClientStateStore
    from fedexp.experiment.build.experiment import Experiment

_SHARED_PREFIX = "shared"


def write_personal_models(
    directory: Path, experiment: "Experiment", server_weights: Any, states: "ClientStateStore"
) -> None:
    """Writes the personal weights of each client that has an entry in `states`."""
    model, recipe = experiment.model, experiment.recipe
    merge_weights = recipe.personal if recipe else None
    assert model is not None
    assert merge_weights is not None
    indices_by_id = {id(variable): index for index, variable in enumerate(model.keras.weights)}
    weight_indices = [indices_by_id[id(variable)] for variable in model.variables]
    lora_indices = {
        indices_by_id[id(variable)]
        for layer in get_lora_layers(model.keras)
        for variable in layer.weights
    }
    with zipfile.ZipFile(directory / PERSONAL_MODELS_FILE, "w") as archive:
        client_ids = [experiment.client_ids[client] for client in states.clients]
        write_array(archive, "clients", np.array(client_ids, str))
        for position, client in enumerate(states.clients):
            state = states.get_state(client)
            personal_ids = set(map(id, keras.tree.flatten(state)))
            weights = keras.tree.flatten(merge_weights(server_weights, state))
            for index, weight in zip(weight_indices, weights, strict=True):
                if id(weight) in personal_ids:
                    write_array(archive, f"{position}/{index}", weight)
                elif position == 0 and index in lora_indices:
                    write_array(archive, f"{_SHARED_PREFIX}/{index}", np.asarray(weight))
        for index in sorted(lora_indices.difference(weight_indices)):
            write_array(archive, f"{_SHARED_PREFIX}/{index}", model.keras.weights[index].numpy())


def load_personal_weights(
    network: Any, directory: Path, client: str | None, has_shared_model: bool
) -> None:
    """Assigns the weights of `client` to `network`.

    Args:
        network: The Keras model in `directory`.
        directory: A run's directory, or the data directory of its logged model.
        client: A client id, or `None` for the shared model.
        has_shared_model: Whether `network` is complete without a client's weights.
    """
    if not (directory / PERSONAL_MODELS_FILE).exists():
        if not has_shared_model:
            raise UsageError(
                f"The model needs a client's own layers, but {PERSONAL_MODELS_FILE} is missing. A "
                "private run omits it from its logged model; predict from the run's directory."
            )
        if client is not None:
            raise UsageError(f"client is '{client}', but the run has one model for all clients.")
        return
    with np.load(directory / PERSONAL_MODELS_FILE) as archive:
        client_ids = archive["clients"].tolist()
        if client is None and has_shared_model:
            return
        if client not in client_ids:
            hint = suggest_name(client or "", client_ids)[:300]
            raise UsageError(
                f"The run has a model for each client that trained. Set client to an id. {hint}"
            )
        prefixes = (_SHARED_PREFIX, client_ids.index(client))
        for index, variable in enumerate(network.weights):
            for name in (f"{prefix}/{index}" for prefix in prefixes):
                if name in archive:
                    variable.assign(archive[name])
