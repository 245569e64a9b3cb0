"""`fedexp ui`: runs MLflow's server on the store in the output directory."""

import os
from argparse import Namespace
from pathlib import Path

from fedexp.experiment.storage.run_directory import (
    MLFLOW_LINK_FILE,
    find_linked_runs,
    read_mlflow_link,
)
from fedexp.experiment.tracking.mlflow_private_api import ARTIFACTS_DIRECTORY
from fedexp.experiment.tracking.mlflow_store import get_mlflow_environment, prepare_existing_store


def main(options: Namespace) -> int:
    output_directory = Path(options.output_dir).absolute()
    tracking_uri = prepare_existing_store(output_directory)
    if tracking_uri.startswith(("http:", "https:")):
        print("The runs are on the server in MLFLOW_TRACKING_URI. Open that address in a browser.")
        return 0
    url = f"http://{options.host}:{options.port}/#{_get_latest_experiment_page(output_directory)}"
    # Without `workflowType`, the UI opens on its GenAI pages.
    print(f"MLflow's UI is starting on {url}?workflowType=machine_learning", flush=True)
    artifact_root = str(output_directory / ARTIFACTS_DIRECTORY)
    arguments = ["server", "--host", options.host, "--port", str(options.port), "--workers", "1"]
    arguments += ["--no-serve-artifacts", "--default-artifact-root", artifact_root]
    arguments += ["--uvicorn-opts", "--log-level warning"]
    os.environ.update(get_mlflow_environment(), MLFLOW_BACKEND_STORE_URI=tracking_uri)
    from mlflow.cli import cli  # it reads those variables on import

    return int(cli.main(arguments, "mlflow") or 0)


def _get_latest_experiment_page(output_directory: Path) -> str:
    """Returns the UI route of the experiment that ran last, or of the list of experiments."""
    if not (runs := find_linked_runs(output_directory)):
        return "/experiments"
    latest_run = max(runs, key=lambda run: (run / MLFLOW_LINK_FILE).stat().st_mtime)
    return f"/experiments/{read_mlflow_link(latest_run)['experiment']}/runs"
