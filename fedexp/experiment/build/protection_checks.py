"""Rejects a run that would bypass its aggregator's protection, or report an invalid epsilon."""

from pathlib import Path

import fedexp
from fedexp.compiler.information_flow import count_label_uses, find_unprotected_aggregation
from fedexp.core.errors import UsageError
from fedexp.core.ir.labels import Label
from fedexp.core.ir.program import Operation
from fedexp.core.types.definitions import StructType, flatten_type
from fedexp.data.population import Population
from fedexp.experiment.build.client_inputs import STATES_PARAMETER, get_client_parameters
from fedexp.experiment.build.dataset_builder import get_transforms
from fedexp.experiment.build.process_builder import TrainingSetup
from fedexp.experiment.config.resolved_config import Config
from fedexp.simulation.poisoning import Backdoor


def check_protection(
    config: Config, training: TrainingSetup, population: Population | None
) -> None:
    """Raises `UsageError` if client data would bypass a private or robust aggregator."""
    program, process_name = training.process.next.program, config["process"].label
    state_leaf_count = len(flatten_type(training.process.state_type))
    if training.accountant:
        _check_private_process(training)
        _check_private_preprocessing(config, population)
        if operation := find_unprotected_aggregation(
            program, state_leaf_count, [Label.PRIVATE], to_clients=True
        ):
            raise UsageError(
                f"Epsilon would be invalid: {_describe_aggregation(operation)} reaches the "
                f"server's state or other clients without noise. So process={process_name} cannot "
                "be private with this aggregator and attack."
            )
    elif count_label_uses(program, Label.ROBUST) and (
        operation := find_unprotected_aggregation(
            program, state_leaf_count, [Label.ROBUST], to_clients=False
        )
    ):
        raise UsageError(
            f"A corrupt client could bypass the aggregator: {_describe_aggregation(operation)} "
            f"reaches the server's state unprotected. Use process={process_name} with "
            "aggregator=mean, or choose an algorithm that sends only its update, such as fedavg or "
            "fedprox."
        )


def _check_private_process(training: TrainingSetup) -> None:
    """Raises `UsageError` if the process violates an assumption of the privacy accountant."""
    if (sum_count := count_label_uses(training.process.next.program, Label.PRIVATE)) != 1:
        raise UsageError(
            f"Epsilon accounts for one private sum per round, but the process has {sum_count}."
        )
    if training.recipe and training.recipe.max_staleness:
        raise UsageError(
            "Epsilon is undefined for asynchronous clients: their arrival order depends on their "
            "data."
        )
    if training.recipe and training.recipe.pools_clients:
        raise UsageError("Epsilon is undefined for a process that pools the clients' rows.")
    if isinstance(training.poisoning, Backdoor):
        raise UsageError(
            "Epsilon would be invalid: the trigger of attack=backdoor is the maximum over all "
            "clients' rows."
        )
    has_client_state = STATES_PARAMETER in get_client_parameters(training.process)
    if has_client_state and training.sampler.get_privacy_sampling().kind != "poisson":
        raise UsageError(
            "Epsilon is undefined for clients that keep a state in cohorts of a fixed size: one "
            "client's state reveals another's participation. Use sampler=poisson."
        )


def _check_private_preprocessing(config: Config, population: Population | None) -> None:
    """Raises `UsageError` if parsing, encoding or a transform is fitted to the private rows."""
    if population and (key := _find_inferred_format_key(config, population)):
        raise UsageError(
            f"With {key}=auto the format is inferred from private rows, which invalidates epsilon: "
            f"one cell could change how all are parsed. Set {key}."
        )
    if population and (fitted_columns := population.encoder.fitted_columns):
        raise UsageError(
            f"Epsilon would be invalid: the encoding of {', '.join(fitted_columns)[:500]} would be "
            "fitted to the clients' rows. Supply public values in dataset.known, as in "
            "{age:{mean:50,deviation:20},ward:[ICU,day],outcome:[ill,well]}."
        )
    if get_transforms(config).needs_fitting:
        raise UsageError(
            "Epsilon would be invalid: normalize would be fitted to the clients' rows. Give it "
            "public values, as in {normalize:{mean:0.5,deviation:0.25}}, or use standardize."
        )


def _find_inferred_format_key(config: Config, population: Population) -> str | None:
    """Returns the config key of a decimal mark or date order that was inferred from the rows."""
    settings = config["dataset"].settings
    for parser_spec in population.encoder.parser_specs.values():
        if parser_spec.get("decimal") == "," and settings.get("decimal", "auto") == "auto":
            return "dataset.decimal"
        date_format = parser_spec.get("format", "")
        is_ambiguous = date_format[:2] in ("%d", "%m") and "%m" in date_format
        if is_ambiguous and settings.get("dates", "auto") == "auto":
            return "dataset.dates"
    return None


def _describe_aggregation(operation: Operation) -> str:
    """Names what `operation` aggregates and, if it is in the user's code, its source line."""
    member, source = operation.result.member, operation.source
    names = [name for name in member.names if name] if isinstance(member, StructType) else []
    description = f"the {operation.kind} of the clients' {', '.join(names) or str(member)[:80]}"
    is_built_in = source is None or Path(source.file).is_relative_to(Path(fedexp.__file__).parent)
    return description if is_built_in else f"{description}, at {source},"
