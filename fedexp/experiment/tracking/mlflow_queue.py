"""The writer process of `Tracker`: reads requests as JSON lines, and executes them in order.

Requests stay queued during a server outage. If the input ends while a run is open, the sending
process was killed, and the run gets the status KILLED.
"""

import json
import logging
import os
import re
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from fedexp.experiment.tracking.mlflow_writer import MlflowWriter

_FLUSH_INTERVAL_SECONDS = 1.0
_OUTAGE_TIMEOUT_SECONDS = float(os.environ.get("FEDEXP_MLFLOW_PATIENCE", 30))


class WriteRequest(NamedTuple):
    """A call of the `MlflowWriter` method named `action`."""

    action: str
    run_directory: str
    arguments: dict[str, Any]


class RequestQueue:
    """Queues requests on one thread, and executes them on another."""

    def __init__(self) -> None:
        self._writer = MlflowWriter()
        self._pending: deque[WriteRequest] = deque()
        self._condition = threading.Condition()
        self._outage_message = self._error_message = self._tracking_uri = ""
        self._verified_experiments: set[tuple[str, str]] = set()

    def add_request(self, request: WriteRequest) -> None:
        with self._condition:
            self._pending.append(request)
            self._tracking_uri = request.arguments.get("tracking_uri", self._tracking_uri)
            if request.action != "log_metrics":  # metrics wait for the next batch
                self._condition.notify_all()

    def process_requests(self) -> None:
        """Executes requests and flushes metrics until the process exits."""
        while True:
            with self._condition:
                if self._outage_message or not self._pending:
                    self._condition.wait(_FLUSH_INTERVAL_SECONDS)
            while self._pending and self._execute_request(self._pending[0]):
                with self._condition:
                    self._pending.popleft()
                    self._condition.notify_all()
            self._writer.flush_metrics()

    def wait_until_empty(self, outage_timeout: float) -> str:
        """Waits for every pending request; during an outage, at most `outage_timeout` seconds.

        Returns:
            The first error since the previous call, or an empty string.
        """
        deadline = time.monotonic() + outage_timeout
        with self._condition:
            while self._pending and not (self._outage_message and time.monotonic() > deadline):
                self._condition.wait(0.1)
            error_message, self._error_message = self._error_message, ""
            return error_message or (self._outage_message if self._pending else "")

    def prepare_run(self, run_directory: str, experiment_name: str) -> str:
        """Locks `run_directory` and verifies the experiment. Returns an error or an empty string.

        It blocks only for a store and experiment that are not yet verified, to detect a wrong URI.
        """
        if error_message := self._writer.lock_run(run_directory):
            return error_message
        if (key := (self._tracking_uri, experiment_name)) not in self._verified_experiments:
            arguments = {"experiment_name": experiment_name}
            self.add_request(WriteRequest("get_or_create_experiment", run_directory, arguments))
            if error_message := self.wait_until_empty(0):
                self._writer.release_run(run_directory)
            else:
                self._verified_experiments.add(key)
        return error_message

    def end_open_runs(self) -> None:
        """Marks every run that has not ended as KILLED, and waits for the pending requests."""
        for run_directory in self._writer.locked_directories:
            self.add_request(WriteRequest("end_run", run_directory, {"status": "KILLED"}))
        self.wait_until_empty(0)

    def _execute_request(self, request: WriteRequest) -> bool:
        """Returns false if `request` met an outage and must be retried."""
        try:
            getattr(self._writer, request.action)(request.run_directory, **request.arguments)
        except Exception as error:
            if self._writer.is_outage(error) and request.action != "get_or_create_experiment":
                detail = str(error).strip()[:300]
                self._outage_message = f"The MLflow server does not respond: {detail}"
                return False
            self._error_message = self._error_message or _describe_error(error)
            self._writer.mark_incomplete(request.run_directory)
        self._outage_message = ""
        return True


def _describe_error(error: Exception) -> str:
    """Returns a one-line message for `error`, without the SQL that SQLAlchemy appends."""
    if re.search("No space left|disk is full|quota exceeded", str(error)):
        return (
            "No space left on device, so MLflow lacks some files, metrics or logged models. "
            "Free some space."
        )
    return f"MLflow error: {str(error).strip().partition('\n')[0][:600]}"


def serve_requests(requests: TextIO, responses: TextIO) -> None:
    """Reads `requests` to their end, and writes a line to `responses` for each blocking one."""
    queue = RequestQueue()
    threading.Thread(target=queue.process_requests, daemon=True).start()
    for line in requests:
        if not line.endswith("\n"):  # the sender was killed in the middle of a request
            continue
        request = WriteRequest(*json.loads(line))
        if request.action == "prepare_run":
            error_message = queue.prepare_run(request.run_directory, **request.arguments)
        elif request.action == "wait_for_writes":
            error_message = queue.wait_until_empty(_OUTAGE_TIMEOUT_SECONDS)
        else:
            queue.add_request(request)
            continue
        response = [[request.action, request.run_directory], error_message]
        with suppress(BrokenPipeError):
            print(json.dumps(response), file=responses, flush=True)
    queue.end_open_runs()


def main() -> None:
    logging.disable()  # MLflow logs a traceback for each error, which the responses report
    # MLflow prints links to standard output, which is reserved for the responses.
    responses, sys.stdout = sys.stdout, Path(os.devnull).open("w")  # noqa: SIM115
    serve_requests(sys.stdin, responses)
    os._exit(0)
