"""`fedexp check`: verifies that run modes, lowerings and executors agree on an experiment."""

import json
from argparse import Namespace

from rich.text import Text

from fedexp.cli.output import create_console, create_table
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.runtime.machine import pin

_VERDICT_STYLES = {"agrees": "green", "differs": "bold red", "not used": "dim"}


def main(options: Namespace) -> int:
    config = compose_config(options.overrides)
    pin(*config.process_settings)
    from fedexp.experiment.build.builder import build_experiment
    from fedexp.experiment.run.consistency_check import check_experiment

    findings = list(check_experiment(build_experiment(config)))
    mismatch_count = sum(finding.verdict == "differs" for finding in findings)
    if options.json:
        records = [finding._asdict() for finding in findings]
        print(json.dumps({"agree": not mismatch_count, "findings": records}, indent=2))
    else:
        table = create_table("computation", "run as", "", "")
        for subject, run_mode, verdict, detail in findings:
            table.add_row(subject, run_mode, Text(verdict, _VERDICT_STYLES[verdict]), detail)
        conclusion = f"{mismatch_count} differ." if mismatch_count else "All agree."
        create_console().print(table, conclusion)
    return 1 if mismatch_count else 0
