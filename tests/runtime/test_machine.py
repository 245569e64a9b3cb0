"""Process settings: cgroup limits, XLA's flags, and the visibility of GPUs."""

import os
from pathlib import Path

import pytest
import tensorflow as tf

from fedexp.backends.tensorflow.process_settings import add_default_flags
from fedexp.cli.main import run_command
from fedexp.core import resource_limits
from fedexp.runtime.machine import can_pin


@pytest.mark.parametrize(
    ("membership", "files", "core_count", "memory_limit"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "1000"}, 2, 1000),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        (
            "0::/jobs/7",
            {"jobs/cpu.max": "300000 100000", "jobs/7/cpu.max": "max 100000"},
            3,
            None,
        ),
        (
            "4:memory:/a\n2:cpu,cpuacct:/a",
            {
                "cpu/a/cpu.cfs_quota_us": "50000",
                "cpu/a/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "2000",
            },
            1,
            2000,
        ),
    ],
)
def test_cgroup_limits_bound_cores_and_memory(
    membership, files, core_count, memory_limit, tmp_path, monkeypatch
):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resource_limits, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert resource_limits.count_usable_cores.__wrapped__() == core_count
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert resource_limits.get_memory_limit() == (memory_limit or physical_memory)


@pytest.mark.parametrize(
    ("user_flags", "expected"),
    [
        ("", "--a=1 --b=2"),
        ("--c=3", "--a=1 --b=2 --c=3"),
        ("--b=9 --c", "--a=1 --b=9 --c"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_add_default_flags_keeps_user_flags(user_flags, expected, monkeypatch):
    monkeypatch.setenv("SOME_FLAGS", user_flags)
    add_default_flags("SOME_FLAGS", ["--a=1", "--b=2"])
    assert os.environ["SOME_FLAGS"] == expected


def test_sweep_mixing_cpu_and_gpu_executors_with_gpu_present_is_refused(
    working_directory, monkeypatch, capsys
):
    sweep = ["run", "-m", "+experiment=canonical_sum", "executor=local,devices"]
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda kind: ["GPU:0"])
        assert not can_pin(1, gpus=True)
        assert run_command(sweep) == 2
    assert "executor=devices cannot see the GPUs" in capsys.readouterr().err
    assert not list(Path("outputs").glob("*/job_*"))
    assert run_command(sweep) == 0
