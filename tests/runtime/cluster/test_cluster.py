"""Logical devices, and Dask clusters on loopback or in network namespaces that a test creates."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import dask
import psutil
import pytest
from commands import find_free_port, start_process, wait_until
from distributed import Security
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, load_weights, train_experiment

import fedexp as fx
from fedexp.cli.main import run_command
from fedexp.experiment.run.training import TrainingSession
from fedexp.runtime.cluster import worker_tasks
from fedexp.runtime.engine.execution.worker_pool import WorkerPool
from fedexp.runtime.topology import merge_pairwise, split_in_half
from fedexp.testing import skip_test_for_gpu

SMALL_RUN = "+experiment=quickstart model=linear rounds=3"
DASK_COMMAND = [sys.executable, "-m", "dask"]


@given(st.integers(2, 70))
def test_split_in_half_gives_subtrees_of_pairwise_merge(count):
    def merge_states(states):
        return merge_pairwise(lambda left, right: (left, right), iter(states), len(states))

    assert tuple(map(merge_states, split_in_half(range(count)))) == merge_states(range(count))


@skip_test_for_gpu
def test_device_engine_uses_every_logical_device_and_matches_local(working_directory, monkeypatch):
    used_devices, run_on_thread_device = set(), WorkerPool.run_on_thread_device

    def run_and_record_device(pool, function, job):
        result = run_on_thread_device(pool, function, job)
        used_devices.add(result.state[0].device[-5:])
        return result

    expected = train_experiment(SMALL_RUN)[0].state
    monkeypatch.setattr(WorkerPool, "run_on_thread_device", run_and_record_device)
    training = train_experiment(f"{SMALL_RUN} executor=devices")[0]
    assert_same(training.state, expected)
    assert len(used_devices) == training.experiment.runtime._pool.size
    with pytest.raises(fx.UsageError, match="some of CPU:0"):
        train_experiment("executor=devices executor.devices=[GPU:7]")


def test_engine_without_cpu_rewrites_matches_default(working_directory, monkeypatch):
    cnn = "model=cnn model.filters=[4] model.hidden=[8] rounds=1"
    expected = train_experiment(cnn)[0].state
    monkeypatch.setattr(WorkerPool, "is_on_cpu", property(lambda _: False, lambda *_: None), False)
    assert_same(train_experiment(cnn)[0].state, expected, 1e-5)


def test_local_cluster_with_worker_faults_stays_on_loopback_and_matches_local(
    working_directory,
):
    overrides = f"{SMALL_RUN} process=feddyn aggregator=median composition.transforms=[flip]"
    training = train_experiment(
        f"{overrides} rounds=1 executor=dask executor.workers=2 executor.timeout=25"
    )[0]
    engine, expected = training.experiment.runtime, train_experiment(f"{overrides} rounds=4")[0]
    try:
        client = engine.connection.client
        processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
        assert {c.laddr.ip for p in processes for c in p.net_connections()} == {"127.0.0.1"}
        client.run(worker_tasks.release_engine_data, engine._engine_id)  # simulates a restart
        training.run_round(2)
        engine.connection._timeout = 3
        processes[1].suspend()
        training.run_round(3)
        processes[1].kill()  # its nanny starts another, which joins
        engine.connection._timeout = 60
        wait_until(lambda: len(engine.connection.wait_for_workers()) == 2)
        training.run_round(4)
        assert_same(
            (training.state, training.evaluate_model()), (expected.state, expected.evaluate_model())
        )
    finally:
        engine.close()


@contextmanager
def start_cluster(directory, hosts, port, prefixes, protocol="tcp"):
    """Starts a scheduler on the first of `hosts`, and a worker on each of the others."""
    address, options = f"{protocol}://{hosts[0]}:{port}", ["--no-dashboard", "--protocol", protocol]
    commands = [["scheduler", "--port", str(port)]]
    commands += [["worker", address, "--nthreads", "1", "--no-nanny"]] * (len(hosts) - 1)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                start_process(
                    [*command, "--host", host, *options, "--dashboard-address", f"{host}:0"],
                    directory,
                    [*prefix, *DASK_COMMAND],
                )
            )
            for command, host, prefix in zip(commands, hosts, prefixes, strict=True)
        ]
        yield address, processes


@contextmanager
def configure_tls(directory):
    """Applies Dask's TLS settings from docs/scale.md, with a temporary certificate."""
    security, pem = Security.temporary(), directory / "cluster.pem"
    pem.write_text(security.tls_client_cert + security.tls_client_key)
    keys = "ca_file", "scheduler.cert", "worker.cert", "client.cert"
    settings = {f"distributed.comm.tls.{key}": str(pem) for key in keys}
    with dask.config.set(settings), pytest.MonkeyPatch.context() as patch:
        for key, value in settings.items():
            patch.setenv(f"DASK_{key.replace('.', '__').upper()}", value)
        yield


def test_tls_cluster_with_lost_scheduler_reports_error_and_run_resumes(
    working_directory, monkeypatch, capsys
):
    run_round, port = TrainingSession.run_round, find_free_port()
    cluster = start_cluster(working_directory, ["127.0.0.1"] * 2, port, [[]] * 2, "tls")
    with (
        configure_tls(working_directory),
        cluster as (address, processes),
        monkeypatch.context() as patch,
    ):

        def run_round_without_scheduler(training, round_):
            if round_ == 3:
                processes[0].kill()  # the scheduler
            return run_round(training, round_)

        patch.setattr(TrainingSession, "run_round", run_round_without_scheduler)
        command = f"run {SMALL_RUN} checkpoint.every=1 executor=dask executor.address={address}"
        assert run_command(command.split()) == 1
    assert "scheduler was lost" in capsys.readouterr().err
    (run,) = (working_directory / "outputs/quickstart").iterdir()
    assert run_command(["resume", str(run), "executor.address=null", "executor.workers=1"]) == 0
    assert_same(load_weights(run), load_weights(fx.run(SMALL_RUN)))


@pytest.fixture
def namespace_prefixes():
    """Four hosts on a bridge, which is in the first one's namespace. Nothing else is reachable."""
    names = [f"fedexp{os.getpid()}-{index}" for index in range(4)]

    def run_ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                run_ip(f"netns add {name}")
                stack.callback(run_ip, f"netns delete {name}")
            run_ip(f"-n {names[0]} link add net0 type bridge")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be created here")
        for index, name in enumerate(names):
            if index:
                run_ip(f"-n {names[0]} link add to{index} type veth peer name net0 netns {name}")
                run_ip(f"-n {names[0]} link set to{index} master net0 up")
            run_ip(f"-n {name} address add 10.77.0.{index + 1}/24 dev net0")
            run_ip(f"-n {name} link set net0 up")
            run_ip(f"-n {name} link set lo up")
        yield [[shutil.which("ip"), "netns", "exec", name] for name in names]


def test_multi_host_cluster_with_killed_worker_matches_local(working_directory, namespace_prefixes):
    overrides = "+experiment=quickstart composition.epochs=300 rounds=6 evaluation.every=1"
    (directory := working_directory / "cluster").mkdir()
    hosts = ["10.77.0.2", "10.77.0.3", "10.77.0.4"]
    with start_cluster(directory, hosts, 8786, namespace_prefixes[1:]) as (address, processes):
        executor = f"executor=dask executor.workers=2 executor.address={address}"
        command = f"run {overrides} name=remote {executor}"
        with start_process(
            command.split(),
            working_directory,
            [*namespace_prefixes[0], sys.executable, "-m", "fedexp"],
        ) as run:
            next(line for line in run.stderr if line.split()[:2] == ["round", "2"])
            threading.Event().wait(0.15)  # a round takes several times as long
            os.kill(processes[1].pid, signal.SIGKILL)
            assert run.wait(200) == 0
    (run_directory,) = (working_directory / "outputs/remote").iterdir()
    assert_same(load_weights(run_directory), load_weights(fx.run(overrides)))
