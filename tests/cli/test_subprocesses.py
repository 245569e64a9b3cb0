"""Behaviour that needs a separate process: signals, the UI, notebooks and concurrent runs."""

import os
import shutil
import signal
from contextlib import ExitStack

import pytest
from commands import find_free_port, start_process, wait_for_server, wait_until
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

import fedexp as fx
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_ui_in_browser_shows_run_types_and_loss_curve(project):
    fx.run("+experiment=quickstart rounds=10 name=shown")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with (
        start_process(["ui", "--port", str(port := find_free_port())], project) as ui,
        sync_playwright() as driver,
    ):
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        base_url = f"http://127.0.0.1:{port}/"
        page.route(lambda url: not url.startswith(base_url), lambda route: route.abort())
        page.set_default_timeout(60_000)
        wait_for_server(port)
        page.goto(ui.stdout.readline().split()[-1])
        page.get_by_text("fedavg digits rounds=10 seed=0").first.click()
        page.get_by_text("Show more").first.click()
        expect(page.get_by_text("client_data={").first).to_be_visible()
        page.get_by_role("link", name="train/loss").click()
        page.get_by_placeholder("Search metric charts").fill("train/loss")
        expect(page.locator(".scatterlayer .point")).to_have_count(10, timeout=60_000)


def test_run_on_sigint_ends_as_killed_with_metrics_and_model(project):
    with start_process(
        ["run", "+experiment=quickstart", "rounds=1000000", "name=interrupted"], project
    ) as run:
        next(line for line in run.stderr if line.split()[:2] == ["round", "5"])
        os.killpg(run.pid, signal.SIGINT)
        assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 130
    client = MlflowClient(get_tracking_uri(project / "outputs"))
    experiment_id = client.get_experiment_by_name("interrupted").experiment_id
    (killed_run,) = wait_until(
        lambda: client.search_runs(experiment_id, "attributes.status = 'KILLED'")
    )
    assert len(client.get_metric_history(killed_run.info.run_id, "train/loss")) >= 5
    assert "model.keras" in {file.path for file in client.list_artifacts(killed_run.info.run_id)}


def test_run_after_tensorflow_import_uses_child_process(project, monkeypatch):
    monkeypatch.setattr("fedexp.runtime.machine._pinned_settings", None)  # as after a user's import
    monkeypatch.setattr("fedexp.experiment.run.api.launch_run", None)
    assert fx.run("rounds=2 model=linear").history[2]["clients/trained"] == 10


def test_concurrent_runs_on_new_store_all_finish(tmp_path):
    with ExitStack() as stack:
        command = ["run", "+experiment=canonical_sum"]
        processes = [stack.enter_context(start_process(command, tmp_path)) for _ in range(4)]
        assert [process.wait() for process in processes] == [0] * 4
    client = MlflowClient(get_tracking_uri(tmp_path / "outputs"))
    runs = client.search_runs(client.get_experiment_by_name("canonical_sum").experiment_id)
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
