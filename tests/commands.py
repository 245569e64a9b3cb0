"""Helpers that run fedexp and servers in child processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

FEDEXP_COMMAND = [sys.executable, "-m", "fedexp"]


def get_clean_environment():
    """Returns `os.environ` without the TensorFlow and MLflow variables of the test session."""
    prefixes = ("TF_", "MLFLOW_")
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


@contextmanager
def start_process(arguments, working_directory, program=FEDEXP_COMMAND, **variables):
    """Yields `program` running with extra environment `variables`, and kills its group on exit."""
    # A child inherits an ignored SIGINT. Resetting it in the child would need a slow fork.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        [*program, *arguments],
        cwd=working_directory,
        env=get_clean_environment() | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    signal.signal(signal.SIGINT, previous_handler)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_until(get_value):
    """Polls `get_value` for a minute, ignoring `OSError`, and returns its first true value."""
    for _ in range(600):
        with suppress(OSError):
            if value := get_value():
                return value
        time.sleep(0.1)
    raise AssertionError(f"{get_value!r} returned no true value in 600 attempts.")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_server(port):
    opener = build_opener(ProxyHandler({}))
    wait_until(lambda: opener.open(f"http://127.0.0.1:{port}/health").read())
