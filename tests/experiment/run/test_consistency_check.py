"""`fedexp check`."""

import json

from fedexp.cli.main import run_command


def test_check_command_on_fedavg_reports_agreeing_modes(project, capsys):
    overrides = "dataset._target_=own.load_sites sampler=all rounds=2 model=linear"
    assert run_command(["check", *overrides.split(), "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)["findings"]
    agreeing = {(row["subject"], row["way"]) for row in findings if row["verdict"] == "agrees"}
    expected = {("train_step", "xla"), ("train_step", "saved"), ("round", "local, vectorized")}
    assert expected <= agreeing


def test_check_command_with_unkeyed_randomness_reports_difference(project, capsys):
    overrides = ["+experiment=canonical_sum", "process._target_=own.build_unkeyed_process"]
    assert run_command(["check", *overrides]) == 1
    assert "differs" in capsys.readouterr().out
