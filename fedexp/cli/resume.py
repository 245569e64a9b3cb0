"""`fedexp resume`: continues a run, in the same directory and the same MLflow run."""

from argparse import Namespace
from pathlib import Path

from fedexp.cli.summary import print_summary
from fedexp.experiment.run.launch import launch_run
from fedexp.experiment.run.progress import ProgressObserver
from fedexp.experiment.storage.stored_runs import find_run_directory, load_saved_config


def main(options: Namespace) -> int:
    run_directory = find_run_directory(options.run, Path(options.output_dir).absolute())
    config, record = load_saved_config(run_directory, options.overrides)
    with ProgressObserver() as progress:
        result = launch_run(config, progress, record, run_directory)
    print_summary(config, result)
    return 0
