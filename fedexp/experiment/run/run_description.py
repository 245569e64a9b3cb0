"""A run's MLflow parameters, tags and dataset, and its one-line summary."""

import json
import os
import platform
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedexp import __version__
from fedexp.compiler.process_summary import describe_process_types
from fedexp.core.backend import get_backend_name
from fedexp.data.population import Population
from fedexp.experiment.artifacts.run_artifacts import DESCRIPTION_FILES, write_description
from fedexp.experiment.build.experiment import Experiment
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.config.run_identity import INPUTS_PARAMETER, compute_inputs_digest
from fedexp.experiment.tracking.tracker import Tracker
from fedexp.runtime.outcome import DeviceRuntime

if TYPE_CHECKING:
    from fedexp.aggregators.accounting import Accountant

UNPROTECTED_OUTPUTS = (
    "every metric but privacy/*, clients.csv, personal.npz, checkpoints, "
    "inputs and data.fingerprint"
)
SIMULATION_NOTICE = (
    "This is a simulation, and its model is not private: aggregator.noise_seed reveals the noise."
)


def log_run_description(experiment: Experiment, tracker: Tracker, run_directory: Path) -> None:
    """Writes `DESCRIPTION_FILES`, and logs them with the run's parameters, tags and dataset."""
    types = describe_process_types(experiment.process)
    write_description(run_directory, experiment.process, types)
    tracker.log_params_and_tags(
        _create_parameters(experiment), _create_tags(experiment, types, run_directory)
    )
    tracker.upload_files(*DESCRIPTION_FILES)
    if experiment.population:
        _log_dataset(tracker, experiment.config, experiment.population)


def describe_privacy(accountant: "Accountant") -> dict[str, str]:
    """Returns the assumptions under which the epsilon of `accountant` holds."""
    sampling = accountant.sampling
    return {
        "unit": "client",
        "delta": f"{accountant.delta:g}",
        "sampler": f"{sampling.kind}, {sampling.clients:g} of {sampling.population}",
        "neighbours": sampling.neighbours,
        "accountant": accountant.method,
        "noise_multiplier": f"{accountant.noise_multiplier:.6g}",
        "randomness": "simulation" if accountant.simulation_key else "secret",
        "outside_bound": UNPROTECTED_OUTPUTS,
    }


def summarize_experiment(experiment: Experiment) -> str:
    """Returns one line with the algorithm, the dataset, the clients' sizes and the model."""
    config, population, model = experiment.config, experiment.population, experiment.model
    summary = f"{config['process'].label} on {config['dataset'].label}, "
    summary += f"{len(experiment.client_ids):,} client{'s' * (len(experiment.client_ids) > 1)}"
    if experiment.train:
        sizes = experiment.train.sizes
        row_range = f"{sizes.min():,} to {sizes.max():,}" if len(sizes) > 1 else f"{sizes[0]:,}"
        summary += f" of {row_range} rows"
    if population and model:
        class_count = population.class_count
        summary += f", {class_count:,} classes" if class_count else ", a regression target"
        summary += f", {config['model'].label} with {model.keras.count_params():,} weights"
    if isinstance(experiment.runtime, DeviceRuntime):
        summary += f", in {config.precision} on {experiment.runtime.device_description}"
    return summary


def _create_parameters(experiment: Experiment) -> dict[str, str]:
    """Returns the config's flat keys without the unused groups, and a digest of its inputs."""
    config, population = experiment.config, experiment.population
    unused_groups = config.components.keys() - experiment.used_groups
    parameters = {
        key: value
        for key, value in config.parameters.items()
        if key.partition(".")[0] not in unused_groups
    }
    data_digest = population.report.get("digest") if population else None
    return parameters | {INPUTS_PARAMETER: compute_inputs_digest(config, data_digest)}


def _create_tags(
    experiment: Experiment, types: Mapping[str, Any], run_directory: Path
) -> dict[str, str]:
    note_sections = [
        f"**{name}**\n\n{_format_code_block(types[name])}" for name in ("next", "initialize")
    ]
    libraries = (get_backend_name(), "keras", "numpy")
    tags = {
        "types.initialize": types["initialize"],
        "types.next": types["next"],
        "data.fingerprint": experiment.fingerprint,
        "folder": str(run_directory),
        "rounds": str(experiment.config.rounds),  # a resumed run may have more than its parameter
        "version.fedexp": __version__,
        "version.python": platform.python_version(),
        **{f"version.{name}": sys.modules[name].__version__ for name in libraries},
    }
    if isinstance(experiment.runtime, DeviceRuntime):
        tags["device"] = experiment.runtime.device_description
    if accountant := experiment.accountant:
        tags |= {f"privacy.{name}": text for name, text in describe_privacy(accountant).items()}
        notice = f" {SIMULATION_NOTICE}" if accountant.simulation_key else ""
        note_sections.append(f"**privacy**\n\nOutside the bound: {UNPROTECTED_OUTPUTS}.{notice}")
    return tags | {"mlflow.note.content": "\n\n".join(note_sections)}


def _log_dataset(tracker: Tracker, config: Config, population: Population) -> None:
    dataset, files, train = config["dataset"], population.report.get("files"), population.train
    tracker.log_dataset(
        name=dataset.label,
        digest=population.fingerprint,
        source=config.redact_secrets(os.path.commonpath(files)) if files else dataset.target,
        profile=json.dumps({"num_rows": int(train.sizes.sum()), "clients": len(train.ids)}),
    )


def _format_code_block(signature: str) -> str:
    """Wraps `signature` as Markdown code. One long line would overflow MLflow's page."""
    lines = textwrap.wrap(signature.replace(",", ", "), 72, break_long_words=False)
    return textwrap.indent("\n".join(lines).replace(", ", ","), "    ")
