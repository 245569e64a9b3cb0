"""Builds a config into an `Experiment`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fedexp.core.ir.local_function import reuse_traces
from fedexp.core.types.values import Array
from fedexp.data.dataset import InlineDataset
from fedexp.data.io.cache import get_cache_directory
from fedexp.data.population import Population
from fedexp.data.preprocessing.label_encoding import ModelEncoding
from fedexp.data.preprocessing.transform_config import TransformStep, fit_transform_steps
from fedexp.experiment.build.client_inputs import get_batch_type, get_client_parameters
from fedexp.experiment.build.component_factory import ComponentFactory
from fedexp.experiment.build.dataset_builder import get_transforms, load_clients
from fedexp.experiment.build.evaluations import build_evaluations
from fedexp.experiment.build.experiment import Experiment
from fedexp.experiment.build.model_encoding import choose_encoding
from fedexp.experiment.build.networks import CompiledNetwork, build_network, is_user_model
from fedexp.experiment.build.participation import build_participation
from fedexp.experiment.build.process_builder import build_inline_process, build_process_on_rows
from fedexp.experiment.build.protection_checks import check_protection
from fedexp.experiment.build.tensorflow_errors import translate_tensorflow_errors
from fedexp.experiment.build.trace_cache import get_trace_cache
from fedexp.experiment.build.unused_settings import check_lowering, check_unused_settings
from fedexp.experiment.config.resolved_config import Component, Config
from fedexp.learning.models.keras_adapter import create_sample_batch
from fedexp.simulation.system_model import SystemModel


class PreparedData(NamedTuple):
    """The clients' data, its fitted transforms, and the network that chose its encoding, if any."""

    source: Population | InlineDataset
    steps: Sequence[TransformStep] = ()
    network: CompiledNetwork | None = None


def build_experiment(
    config: Config,
    source: Population | InlineDataset | None = None,
    initial_weights: Sequence[Array] | None = None,
) -> Experiment:
    """Loads the data, traces the programs and builds the executor that `config` describes.

    A group is built only if another component has a parameter for it.

    Args:
        config: A validated config.
        source: The result of `load_clients(config)`, if the caller already has it.
        initial_weights: Values for all weights of the Keras model, in place of its initializers'.

    Raises:
        UsageError: If components are incompatible, if the process would bypass its aggregator's
            protection, if a group is set but never built, or if the backend is jax and a user's
            component needs TensorFlow.
    """
    with translate_tensorflow_errors(config):
        return _build_components(ComponentFactory(config, initial_weights), source)


def _build_components(
    factory: ComponentFactory, source: Population | InlineDataset | None
) -> Experiment:
    config = factory.config
    system_model: SystemModel = factory.build_component("conditions", SystemModel)
    is_partial = system_model.has_partial_work
    source, steps, network = prepare_data(factory, source or load_clients(config), is_partial)
    population = source if isinstance(source, Population) else None
    # A trace captures the frozen weights, which are not in the cache's key.
    traces = {} if factory.initial_weights else get_trace_cache(config, population, steps)
    with reuse_traces(traces):
        if isinstance(source, InlineDataset):
            training = build_inline_process(factory, source)
        else:
            training = build_process_on_rows(factory, source, steps, network, is_partial)
        client_parameters = get_client_parameters(training.process)
        check_protection(config, training, population)
        participation = build_participation(config, training, system_model)
        evaluations = build_evaluations(factory, training, population, steps) if population else []
    stores = [training.train] if training.train else []
    stores += [store for evaluation in evaluations for store in evaluation.stores]
    runtime = factory.build_component(
        "executor",
        object,
        stores=lambda: stores,
        precision=lambda: config.precision,
        cache_directory=lambda: get_cache_directory() / "xla",
    )
    data_groups = {"dataset", "partition"} if population else {"dataset"}
    used_groups = frozenset(factory.built_groups | data_groups)
    check_unused_settings(config, used_groups, training.process)
    check_lowering(config, runtime, training.process)
    return Experiment(
        config=config,
        used_groups=used_groups,
        fingerprint=source.fingerprint,
        population=population,
        steps=steps,
        train=training.train,
        reader=training.reader,
        stores=stores,
        process=training.process,
        client_parameters=client_parameters,
        feed=training.feed,
        recipe=training.recipe,
        accountant=training.accountant,
        model=training.model,
        model_arguments=training.model_arguments,
        participation=participation,
        evaluations=evaluations,
        runtime=runtime,
    )


def prepare_data(
    factory: ComponentFactory, source: Population | InlineDataset, is_partial: bool = False
) -> PreparedData:
    """Fits the transforms to `source`, and encodes it again if a user's model requires that.

    A user's model is built on the default encoding, since its loss and its own preprocessing
    layers decide the final one.
    """
    if isinstance(source, InlineDataset):
        return PreparedData(source)
    config = factory.config
    steps = fit_transform_steps(get_transforms(config).steps, source.train.features)
    if not (is_user_model(config["model"]) and _accepts_model(config["process"])):
        return PreparedData(source, steps)
    reader = factory.build_reader(source.train, steps, training=True, is_partial=is_partial)
    network = build_network(factory, source, reader)
    sample = create_sample_batch(get_batch_type(reader))
    encoding = choose_encoding(network.keras, network.task, sample, source, steps)
    population = source if encoding == ModelEncoding() else load_clients(config, encoding)
    assert isinstance(population, Population)
    if network.task.kind == "regression":
        population = replace(population, class_count=None)
    return PreparedData(population, steps, network)


def _accepts_model(component: Component) -> bool:
    """Whether `component`, or one nested in its settings, takes `model` or `parts`."""
    return any(
        nested.accepts_argument("model") or nested.accepts_argument("parts")
        for nested in component.walk_components()
    )
