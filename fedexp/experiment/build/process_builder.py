"""Builds the group `process`, and the groups that it has parameters for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from fedexp.aggregators.attacks import Attack, build_scaling_attack
from fedexp.aggregators.base import Aggregator
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.dataset_composition import (
    compose_dataset_computation_with_iterative_process,
)
from fedexp.core.prng import create_generator
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.types.definitions import Type
from fedexp.core.types.values import Array
from fedexp.data.dataset import InlineDataset
from fedexp.data.population import Population
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.data.store import Store
from fedexp.experiment.build.client_inputs import (
    ClientFeed,
    create_id_feed,
    create_inline_feed,
    get_batch_type,
)
from fedexp.experiment.build.component_factory import ComponentFactory
from fedexp.experiment.build.lazy_sampler import LazySampler
from fedexp.experiment.build.networks import CompiledNetwork, build_model, build_network
from fedexp.experiment.config.resolved_config import Config
from fedexp.learning.models.keras_adapter import Model, create_sample_batch
from fedexp.learning.rounds import Algorithm, AlgorithmComponents, Recipe
from fedexp.simulation.poisoning import Backdoor, LabelFlip, draw_corrupt_mask

if TYPE_CHECKING:
    from fedexp.aggregators.accounting import Accountant

_MAX_SAMPLED_ROWS = 10_000
# The arguments of a process that only a dataset with rows can provide.
_ROW_ARGUMENTS = ("model", "batch_type", "feature_names", "sample_rows")


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingSetup:
    """A traced process, its clients, and the components that were built for it.

    Attributes:
        is_corrupt: Whether each of `client_ids` takes part in the attack.
        poisoning: The attack, if it changes the corrupt clients' rows.

    `Experiment` describes the other fields.
    """

    process: IterativeProcess
    feed: ClientFeed
    client_ids: Sequence[str]
    is_corrupt: Array
    sampler: LazySampler
    recipe: Recipe | None
    accountant: "Accountant | None"
    poisoning: LabelFlip | Backdoor | None
    train: Store | None = None
    reader: Computation | None = None
    model: Model | None = None
    model_arguments: Mapping[str, Any] = field(default_factory=dict)


class _ProcessComponents(NamedTuple):
    process: IterativeProcess
    recipe: Recipe | None
    accountant: "Accountant | None"
    poisoning: LabelFlip | Backdoor | None
    is_corrupt: Array


def build_inline_process(factory: ComponentFactory, dataset: InlineDataset) -> TrainingSetup:
    """Builds the process for clients whose values are listed in the config."""

    def reject_argument(name: str) -> NoReturn:
        raise UsageError(f"dataset=inline has no rows, but the process has a parameter `{name}`.")

    client_ids = list(map(str, range(len(dataset.clients))))
    sampler = LazySampler(factory, len(client_ids))
    providers = {name: partial(reject_argument, name) for name in _ROW_ARGUMENTS}
    components = _build_process(factory, sampler, len(client_ids), providers)
    feed = create_inline_feed(dataset.clients, components.process)
    return TrainingSetup(**components._asdict(), feed=feed, client_ids=client_ids, sampler=sampler)


def build_process_on_rows(
    factory: ComponentFactory,
    population: Population,
    steps: Sequence[TransformStep],
    network: CompiledNetwork | None,
    is_partial: bool,
) -> TrainingSetup:
    """Builds the process, and composes it with the reader of the training rows.

    Args:
        factory: Builds the config's groups.
        population: The rows, in their final encoding.
        steps: The fitted transforms.
        network: The group `model`, if it has already been built.
        is_partial: Whether a straggler reads only a share of its batches.
    """
    config, client_count = factory.config, len(population.train.client_names)
    build_reader = partial(factory.build_reader, steps=steps, training=True, is_partial=is_partial)
    original_reader, sampler = build_reader(population.train), LazySampler(factory, client_count)
    get_network = cache(lambda: network or build_network(factory, population, original_reader))
    get_model = cache(
        lambda: build_model(
            config, get_network(), get_batch_type(original_reader), population, steps
        )
    )
    providers: dict[str, Callable[[], Any]] = {
        "model": get_model,
        "batch_type": lambda: get_batch_type(original_reader),
        "feature_names": lambda: get_feature_names(population, get_batch_type(original_reader)),
        "sample_rows": lambda: _sample_rows(config, population.train, steps),
    }
    components = _build_process(factory, sampler, client_count, providers)

    train = population.train
    if components.poisoning:
        train = _poison_rows(components.poisoning, population, components.is_corrupt, config.seed)
    if components.recipe and components.recipe.pools_clients:
        train = train.regroup_rows(train.sizes.sum(keepdims=True), ["pooled"])
        sampler = LazySampler(factory, 1)
        components = components._replace(is_corrupt=np.zeros(1, bool))
    reader = original_reader if train is population.train else build_reader(train)
    feed = create_id_feed(reader, train.id_index, config.seed)
    try:
        process = compose_dataset_computation_with_iterative_process(reader, components.process)
    except TypeError as error:
        raise UsageError(f"The composition does not fit the process. {error}") from error

    has_model = "model" in factory.built_groups
    return TrainingSetup(
        **components._replace(process=process)._asdict(),
        feed=feed,
        client_ids=train.client_names,
        sampler=sampler,
        train=train,
        reader=reader,
        model=get_model() if has_model else None,
        model_arguments=get_network().arguments if has_model else {},
    )


def get_feature_names(population: Population, batch_type: Type) -> list[str]:
    """Returns a name for each element of a flattened row of `batch_type`."""
    return population.encoder.get_feature_names(create_sample_batch(batch_type)["x"][0].size)


def _build_process(
    factory: ComponentFactory,
    sampler: LazySampler,
    client_count: int,
    row_providers: Mapping[str, Callable[[], Any]],
) -> _ProcessComponents:
    """Builds the group `process`. `row_providers` has a function for each of `_ROW_ARGUMENTS`."""
    config = factory.config
    accountant: Accountant | None = None
    poisoning: LabelFlip | Backdoor | None = None
    is_corrupt: Array = np.zeros(client_count, bool)

    def register_accountant(new_accountant: "Accountant") -> None:
        nonlocal accountant
        accountant = new_accountant

    def build_aggregator() -> Any:
        return factory.build_component(
            "aggregator",
            Aggregator,
            rounds=lambda: config.rounds,
            sampling=sampler.get_privacy_sampling,
            most_clients=sampler.get_max_cohort_size,
            account=lambda: register_accountant,
        )

    def build_attack() -> Attack:
        nonlocal poisoning, is_corrupt
        attack = factory.build_component("attack", (Attack, LabelFlip, Backdoor))
        is_corrupt = draw_corrupt_mask(client_count, attack.share, config.seed)
        if isinstance(attack, Attack):
            return attack
        poisoning = attack
        return build_scaling_attack(attack.share, attack.factor)

    def build_algorithm_components() -> AlgorithmComponents:
        names = (component.name for component in fields(AlgorithmComponents))
        return AlgorithmComponents(**{name: providers[name]() for name in names})

    providers: dict[str, Callable[[], Any]] = {
        **row_providers,
        "client_optimizer": partial(factory.build_optimizer, "client_optimizer"),
        "server_optimizer": partial(factory.build_optimizer, "server_optimizer"),
        "aggregator": build_aggregator,
        "attack": build_attack,
        "population": lambda: client_count,
    }
    result = factory.build_component(
        "process", (IterativeProcess, Algorithm), parts=build_algorithm_components, **providers
    )
    process, recipe = result if isinstance(result, Algorithm) else (result, None)
    return _ProcessComponents(process, recipe, accountant, poisoning, is_corrupt)


def _poison_rows(
    poisoning: LabelFlip | Backdoor, population: Population, is_corrupt: Array, seed: int
) -> Store:
    """Returns the training store, with `poisoning` applied to the corrupt clients' rows."""
    columns = population.train.columns_by_name
    if not (population.class_count and {"x", "y"} <= set(columns) and columns["y"].ndim == 1):
        raise UsageError("This attack needs one input, and one class label for each row.")
    return poisoning.poison_store(population.train, is_corrupt, population.class_count, seed)


def _sample_rows(config: Config, train: Store, steps: Sequence[TransformStep]) -> Array:
    """Returns the features of at most `_MAX_SAMPLED_ROWS` random rows, in stored order."""
    if steps or config["composition"].is_custom:
        raise UsageError(
            f"process={config['process'].label} is initialized from stored rows, so it takes no "
            "transforms and no composition._target_."
        )
    row_count = len(train.features)
    generator = create_generator(config.seed, "rows")
    indices = generator.choice(row_count, min(row_count, _MAX_SAMPLED_ROWS), replace=False)
    return np.asarray(train.features[np.sort(indices)])
