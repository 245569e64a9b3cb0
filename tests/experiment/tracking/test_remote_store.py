"""A tracking server on loopback, behind a relay that simulates outages."""

import select
import socket
import socketserver
import sys
import threading
import time

import pytest
from commands import find_free_port, start_process, wait_for_server
from mlflow import MlflowClient

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.run.training import TrainingSession
from fedexp.experiment.storage.run_directory import read_mlflow_link
from fedexp.experiment.tracking import tracker as tracker_module
from fedexp.experiment.tracking.mlflow_store import get_mlflow_environment

SMALL_RUN = "+experiment=quickstart model=linear rounds=6"


class RelayHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as upstream:
            peers = {self.request: upstream, upstream: self.request}
            while self.server.is_up:
                for source in select.select(list(peers), [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    if data.startswith(b"PUT ") and b"model.keras" in data[:200]:
                        time.sleep(self.server.upload_delay)
                    peers[source].sendall(data)


@pytest.fixture(name="relay", scope="module")
def start_server_and_relay(project):
    port, program = find_free_port(), [sys.executable, "-m", "mlflow"]
    command = (
        f"server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///remote.db"
    )
    with (
        start_process(command.split(), project, program, **get_mlflow_environment()),
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), RelayHandler) as relay,
        pytest.MonkeyPatch.context() as patch,
    ):
        relay.target_port, relay.is_up, relay.daemon_threads = port, True, True
        relay.upload_delay = 0
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{relay.server_address[1]}")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("FEDEXP_MLFLOW_PATIENCE", "4")
        tracker_module._get_writer_process.cache_clear()
        wait_for_server(port)
        yield relay
        tracker_module._get_writer_process.cache_clear()
        relay.is_up = False
        relay.shutdown()


def disconnect_after_round_two(relay, monkeypatch):
    run_round = TrainingSession.run_round

    def disconnect_and_run_round(training, round_):
        relay.is_up &= round_ != 3
        return run_round(training, round_)

    monkeypatch.setattr(TrainingSession, "run_round", disconnect_and_run_round)


def assert_run_is_complete(run_directory):
    client, run_id = MlflowClient(), read_mlflow_link(run_directory)["id"]
    assert client.get_run(run_id).info.status == "FINISHED"
    steps = sorted(metric.step for metric in client.get_metric_history(run_id, "train/loss"))
    assert steps == [1, 2, 3, 4, 5, 6]
    assert "model.keras" in {artifact.path for artifact in client.list_artifacts(run_id)}


def test_run_with_temporary_outage_loses_no_metric(relay, monkeypatch):
    disconnect_after_round_two(relay, monkeypatch)
    wait_for_writes = tracker_module.Tracker.wait_for_writes

    def reconnect_and_wait(tracker):
        assert not relay.is_up  # training finished during the outage
        threading.Timer(1.5, setattr, (relay, "is_up", True)).start()
        return wait_for_writes(tracker)

    monkeypatch.setattr(tracker_module.Tracker, "wait_for_writes", reconnect_and_wait)
    assert_run_is_complete(fx.run(SMALL_RUN).folder)


def test_upload_slower_than_the_request_timeout_succeeds(relay, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setattr(relay, "upload_delay", 1.5)
    tracker_module._get_writer_process.cache_clear()
    try:
        run_directory = fx.run(SMALL_RUN).folder
    finally:
        tracker_module._get_writer_process.cache_clear()
    assert read_mlflow_link(run_directory)["is_sent"]
    assert_run_is_complete(run_directory)


def test_resume_after_outage_sends_missing_data(relay, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        disconnect_after_round_two(relay, patch)
        run_directory = fx.run(SMALL_RUN).folder
    assert "fedexp resume" in capsys.readouterr().err
    tracker_module._close_writer_input(writer := tracker_module._get_writer_process())
    writer.wait()
    assert not read_mlflow_link(run_directory)["is_sent"]
    assert run_command(["run", "name=unreachable"]) == 2
    relay.is_up = True
    assert run_command(["resume", str(run_directory)]) == 0
    assert_run_is_complete(run_directory)
