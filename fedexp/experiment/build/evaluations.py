"""Builds an experiment's evaluations, and converts their results to metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.prng import derive_keys
from fedexp.core.tracing.computation import Computation
from fedexp.core.types.values import Array, Stacked
from fedexp.data.batches import batches
from fedexp.data.population import Population
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.data.store import Store
from fedexp.experiment.build.baselines import BASELINE_ACCURACY, compute_majority_accuracy
from fedexp.experiment.build.client_inputs import create_id_feed, get_batch_type
from fedexp.experiment.build.client_states import ClientStateStore
from fedexp.experiment.build.component_factory import ComponentFactory
from fedexp.experiment.build.model_encoding import has_stored_labels
from fedexp.experiment.build.process_builder import TrainingSetup
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.storage.results import Metrics, is_lower_better
from fedexp.learning.evaluation import FineTuning, build_federated_evaluation, build_metrics
from fedexp.learning.local_training import ClientInfo, Learner
from fedexp.learning.metrics.task_metrics import Metric
from fedexp.learning.models.keras_adapter import Model, create_sample_batch
from fedexp.learning.rounds import Recipe
from fedexp.simulation.cohort_schedulers import Cohort
from fedexp.simulation.poisoning import Backdoor

MAX_BATCH_SIZE = 128
MIN_CLIENTS_TO_COMPILE = 20_000  # with this many, one evaluation amortizes XLA's compilation
ATTACK_PREFIX = "attack"


@dataclass(frozen=True)
class EvaluationPlan:
    """A federated evaluation and its inputs.

    Attributes:
        prefix: The prefix of its metrics' names, such as "eval".
        program: Takes the model's weights and the result of `build_argument`.
        stores: The stores that `program` reads.
        client_ids: The clients that have rows to evaluate.
        columns: The clients' inputs other than their states, with a leading client axis.
        train_indices: The index of each client among the training clients, or -1. It is `None`
            unless the evaluation uses personal models.
        baseline_accuracy: The accuracy of predicting the majority class, if it is logged.
    """

    prefix: str
    program: Computation
    stores: Sequence[Store]
    client_ids: Sequence[str]
    columns: dict[str, Any]
    train_indices: Array | None
    baseline_accuracy: float | None = None

    def build_argument(self, states: ClientStateStore) -> Stacked:
        """Returns the clients' argument of `program`. Personal models come from `states`."""
        columns = self.columns
        if self.train_indices is not None:
            columns = columns | {"state": states.get_stacked_states(self.train_indices).value}
        return Stacked(columns, len(self.client_ids))

    def compute_metrics(self, pooled: dict[str, Any], per_client: dict[str, Array]) -> Metrics:
        """Returns the `pooled` scores, and the mean and the worst of each `per_client` score.

        A client whose score is undefined, as AUC is with one class, is excluded from that metric.
        """
        if self.prefix == ATTACK_PREFIX:
            return {"attack/success_rate": float(pooled["accuracy"])}
        metrics = {f"{self.prefix}/{name}": float(value) for name, value in pooled.items()}
        for name, scores in per_client.items():
            defined = scores if name == "loss" else scores[~np.isnan(scores)]
            if len(defined):
                worst = defined.max() if is_lower_better(name) else defined.min()
                metrics[f"{self.prefix}/client_mean/{name}"] = float(defined.mean())
                metrics[f"{self.prefix}/client_worst/{name}"] = float(worst)
        if self.baseline_accuracy is not None:
            metrics[BASELINE_ACCURACY] = self.baseline_accuracy
        return metrics


def build_evaluations(
    factory: ComponentFactory,
    training: TrainingSetup,
    population: Population,
    steps: Sequence[TransformStep],
) -> list[EvaluationPlan]:
    """Returns the evaluations of `training.model` on the held-out splits of `population`."""
    config, model, recipe = factory.config, training.model, training.recipe
    if model is None or training.reader is None:
        return []
    label, sample = (
        population.encoder.label_encoder,
        create_sample_batch(get_batch_type(training.reader)),
    )
    is_stored = has_stored_labels(sample, population)
    label_scale = (label.mean, label.deviation) if label and is_stored else (0.0, 1.0)
    metrics = build_metrics(model, config.evaluation["metrics"], label_scale)
    personal_recipe = recipe if recipe and recipe.personal else None
    build_plan = _PlanBuilder(factory, model, population.train, steps).build_plan
    plans = []
    for prefix, split in (("eval", "test"), ("validation", "validation")):
        if not (store := population.stores.get(split)):
            continue
        plan = build_plan(prefix, store, metrics, personal_recipe)
        if split == "test":
            baseline = _compute_baseline(config, model, population.train, store)
            plan = replace(plan, baseline_accuracy=baseline)
        plans.append(plan)
        if personal_recipe and personal_recipe.weights is None:
            plans.append(build_plan(f"{prefix}/global", store, metrics, None))
        if epochs := config.evaluation["fine_tune"]:
            plans.append(
                build_plan(f"{prefix}/fine_tuned", store, metrics, personal_recipe, epochs)
            )
    if isinstance(backdoor := training.poisoning, Backdoor):
        triggered = backdoor.create_triggered_store(population.stores["test"], population.train)
        plans.append(build_plan(ATTACK_PREFIX, triggered, [], personal_recipe))
    return plans


@dataclass(frozen=True)
class _PlanBuilder:
    """The inputs that all evaluations of an experiment share."""

    factory: ComponentFactory
    model: Model
    train: Store
    steps: Sequence[TransformStep]

    def build_plan(
        self,
        prefix: str,
        store: Store,
        metrics: Sequence[Metric],
        personal_recipe: Recipe | None,
        tuning_epochs: int = 0,
    ) -> EvaluationPlan:
        """Evaluates on `store` the global model, or the personal models of `personal_recipe`."""
        seed, reader = self.factory.config.seed, self._build_reader(store)
        cohort = Cohort.from_clients(np.flatnonzero(store.sizes))
        client_ids = [store.client_names[index] for index in cohort.clients.tolist()]
        columns = {"data": create_id_feed(reader, store.id_index, seed)(0, cohort).value}
        stores, tuning, train_indices = [store], None, None
        if personal_recipe or tuning_epochs:
            train_indices = self._find_train_indices(client_ids)
            if tuning_epochs:
                missing_ids = [client_ids[index] for index in np.flatnonzero(train_indices < 0)]
                tuning_store = self._add_empty_clients(missing_ids)
                tuning_reader = self._build_tuning_reader(tuning_store, tuning_epochs)
                learner = Learner(self.model, self.factory.build_optimizer("client_optimizer"))
                tuning = FineTuning(learner, tuning_reader)
                tuning_feed = create_id_feed(tuning_reader, store.id_index, seed)
                columns["tuning_data"] = tuning_feed(0, cohort).value
                columns["facts"] = _create_tuning_info(cohort, seed)
                stores.append(tuning_store)
        compiles = len(client_ids) >= MIN_CLIENTS_TO_COMPILE
        program = build_federated_evaluation(
            self.model, reader, metrics, personal_recipe, tuning, compiles=compiles
        )
        state_indices = train_indices if personal_recipe else None
        return EvaluationPlan(prefix, program, stores, client_ids, columns, state_indices)

    def _build_reader(self, store: Store) -> Computation:
        if _has_custom_reader(self.factory.config):
            return self.factory.build_reader(store, self.steps, training=False)
        return batches(store, _choose_batch_size(store), 1, False, self.steps, training=False)

    def _build_tuning_reader(self, store: Store, epochs: int) -> Computation:
        composition = self.factory.config["composition"]
        if not composition.traits.has_fixed_batches:
            raise UsageError("evaluation.fine_tune needs composition=batches.")
        settings = composition.settings
        return batches(store, settings["batch_size"], epochs, settings["shuffle"], self.steps)

    def _find_train_indices(self, client_ids: Sequence[str]) -> Array:
        """Returns the index of each of `client_ids` in the training store, or -1."""
        indices_by_id = {client: index for index, client in enumerate(self.train.client_names)}
        indices = np.array([indices_by_id.get(client, -1) for client in client_ids])
        if indices.max() < 0:
            raise UsageError(
                "A personal or fine-tuned model is evaluated on its own client's held-out rows, "
                "but no client that trains has any. Use dataset.holdout=rows."
            )
        return indices

    def _add_empty_clients(self, client_ids: Sequence[str]) -> Store:
        """Returns the training store, with `client_ids` appended as clients without rows."""
        sizes = np.pad(self.train.sizes, (0, len(client_ids)))
        return self.train.regroup_rows(sizes, [*self.train.client_names, *client_ids])


def _create_tuning_info(cohort: Cohort, seed: int) -> ClientInfo:
    """Returns the round info for fine-tuning: one pass, no staleness, and no corrupt client."""
    keys, client_count = derive_keys(seed, "tuning", cohort.clients), len(cohort.clients)
    return ClientInfo(keys, np.ones(client_count), cohort.staleness, np.zeros(client_count, bool))


def _compute_baseline(config: Config, model: Model, train: Store, test: Store) -> float | None:
    """Returns the majority-class accuracy, or `None` if the scored labels are not in the stores."""
    task = model.task
    if not task.is_classification or task.has_output_mask or _has_custom_reader(config):
        return None
    return compute_majority_accuracy(task, train, test)


def _has_custom_reader(config: Config) -> bool:
    """Whether a user's composition takes `store`, and so also reads the held-out rows."""
    composition = config["composition"]
    return composition.is_custom and composition.accepts_argument("store")


def _choose_batch_size(store: Store) -> int:
    """Rounds the mean client size up to a power of two. More padding would rule out XLA."""
    mean_size = -(-int(store.sizes.sum()) // np.count_nonzero(store.sizes))
    return min(1 << int(mean_size - 1).bit_length(), MAX_BATCH_SIZE)
