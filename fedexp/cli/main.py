"""Runs a command, and maps its errors to messages and exit statuses."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from fedexp.cli.argument_parsing import parse_arguments
from fedexp.core.errors import ComputationError, TracingError, UsageError
from fedexp.experiment.storage.disk_space import create_disk_full_error, is_disk_full
from fedexp.experiment.storage.results import RunFailedError

_EXIT_FAILURE, _EXIT_USAGE_ERROR, _EXIT_INTERRUPTED = 1, 2, 130


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not Unicode
    try:
        exit_status = run_command(sys.argv[1:])
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr, flush=True)
        os._exit(_EXIT_INTERRUPTED)  # `sys.exit` would wait for the worker threads
    sys.exit(exit_status)


def run_command(arguments: Sequence[str]) -> int:
    """Runs the command line `arguments`, without the program name, and returns the exit status."""
    try:
        options = parse_arguments(arguments)
        # Importing only this command's module keeps `--help` and usage errors fast.
        exit_status: int = import_module(f"fedexp.cli.{options.command}").main(options)
    except (UsageError, TracingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return _EXIT_USAGE_ERROR
    except (RunFailedError, ComputationError) as error:
        print(f"The run failed: {error}", file=sys.stderr)
        return _EXIT_FAILURE
    except MemoryError as error:
        print(f"The run failed: it is out of memory. {error}", file=sys.stderr)
        return _EXIT_FAILURE
    except OSError as error:
        if not is_disk_full(error):
            raise
        path = Path(error.filename or "The output")
        print(f"Error: {create_disk_full_error(path, error)}", file=sys.stderr)
        return _EXIT_FAILURE
    return exit_status
