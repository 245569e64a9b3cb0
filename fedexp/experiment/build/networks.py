"""Builds the group `model` for the data, and checks that they are compatible."""

import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras

from fedexp.core.backend import get_backend
from fedexp.core.errors import UsageError
from fedexp.core.prng import derive_keys
from fedexp.core.tracing.computation import Computation
from fedexp.core.types.definitions import Type
from fedexp.data.population import Population
from fedexp.data.preprocessing.batch_transforms import RANDOM_TRANSFORMS
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.data.text import PADDING
from fedexp.experiment.build.client_inputs import get_batch_type
from fedexp.experiment.build.component_factory import ComponentFactory
from fedexp.experiment.config.resolved_config import Component, Config, to_providers
from fedexp.learning.models import model_loading
from fedexp.learning.models.keras_adapter import Model, create_sample_batch
from fedexp.learning.models.memory_limit import limit_weight_memory
from fedexp.learning.models.task import Task
from fedexp.learning.models.task_inference import infer_task


class CompiledNetwork(NamedTuple):
    """A compiled Keras model, the task that its loss defines, and its function's arguments."""

    keras: Any
    task: Task
    arguments: Mapping[str, Any]


def is_user_model(component: Component) -> bool:
    """Whether the group `model` is the user's function or file, not a built-in architecture."""
    return component.is_custom or component.traits.loads_model_file


def build_network(
    factory: ComponentFactory, population: Population, reader: Computation
) -> CompiledNetwork:
    """Builds and compiles the group `model` for the batches of `reader`."""
    config, component = factory.config, factory.config["model"]
    if population.train.labels is None:
        raise UsageError(
            "dataset.label needs a value. `fedexp data` lists the columns. To predict the next "
            "token of a text instead, set dataset.types={COLUMN:text}."
        )
    sample, tokens = create_sample_batch(get_batch_type(reader)), population.encoder.token_encoder
    is_nested = any(map(keras.tree.is_nested, sample.values()))
    if tokens and not (component.is_custom or component.traits.accepts_tokens):
        raise UsageError("The features are text, which needs model=lstm or a model of your own.")
    if is_nested and not is_user_model(component):
        raise UsageError("The data has several inputs or outputs, so it needs a model of your own.")
    shapes = keras.tree.map_structure(lambda column: column.shape[1:], sample)
    arguments = {
        "input_shape": shapes["x"],
        "label_shape": shapes["y"],
        "classes": population.class_count,
        "vocabulary": tokens and tokens.vocabulary_size,
    }

    def create_network() -> Any:
        padding = PADDING if tokens and tokens.predicts_next else None
        with limit_weight_memory():
            network = factory.build_component("model", object, **to_providers(arguments))
            return model_loading.prepare_model(
                network, sample["x"], population.class_count, padding
            )

    network = _build_from_seed(create_network, config)
    if factory.initial_weights:
        network.set_weights(factory.initial_weights)
    task = infer_task(network, sample, population.class_count)
    if config.precision == "mixed_bfloat16":
        model_loading.set_precision(network, config.precision)
    return CompiledNetwork(network, task, arguments)


def build_model(
    config: Config,
    network: CompiledNetwork,
    batch_type: Type,
    population: Population,
    steps: Sequence[TransformStep],
) -> Model:
    """Wraps `network` as a `Model`, and checks the labels of `population` against its task."""
    model = Model(network.keras, batch_type, network.task)
    if not config["composition"].is_custom:  # a user's composition may change the labels
        _check_augmentation(steps, population, create_sample_batch(batch_type))
        for store in population.stores.values():
            assert store.labels is not None
            network.task.check_labels(network.keras.name, store.labels)
    return model


def derive_model_seed(seed: int) -> int:
    """Returns the seed that Keras has while the model is built, from the run's `seed`."""
    return int(derive_keys(seed, "model")[0]) % 2**32


def _check_augmentation(
    steps: Sequence[TransformStep], population: Population, sample: Mapping[str, Any]
) -> None:
    """Raises `UsageError` if a random transform would misalign images and per-pixel labels."""
    if not (random_steps := [step.name for step in steps if step.name in RANDOM_TRANSFORMS]):
        return
    image_sizes = [x.shape[1:3] for x in (population.train.features, sample["x"])]
    if any(y.shape[1:3] in image_sizes for y in keras.tree.flatten(sample["y"])):
        raise UsageError(
            f"The transform {random_steps[0]} would move the pixels of each image but not those of "
            "its label. Remove it, or transform both in a composition of your own."
        )


def _build_from_seed(create_network: Callable[[], Any], config: Config) -> Any:
    """Returns `create_network()`, seeded, and unaffected by Keras state from an earlier job."""
    # Loading the backend sets JAX's matmul precision, which an initializer may depend on.
    backend, seed = get_backend(), derive_model_seed(config.seed)
    if config.user_targets or config["model"].traits.loads_model_file:
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(seed)
        network = create_network()
        # With a global seed, every unkeyed draw of a user's process would repeat one sequence.
        backend.clear_global_seed()
        return network
    # The calls above would make TensorFlow instantiate each function of a sweep again. Built-in
    # initializers take their seeds from `random`, and Keras's names and settings are thread-local.
    random.seed(seed)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create_network).result()
