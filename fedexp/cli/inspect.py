"""`fedexp inspect`: shows the types, program and stages of an experiment, without training."""

import json
from argparse import Namespace

from rich.filesize import decimal

from fedexp.cli.output import create_console, create_table
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.runtime.machine import pin


def main(options: Namespace) -> int:
    config = compose_config(options.overrides)
    pin(*config.process_settings)
    from fedexp.compiler.process_summary import describe_process_types, summarize_stages
    from fedexp.experiment.build.builder import build_experiment

    experiment = build_experiment(config)
    types = describe_process_types(experiment.process)
    if options.json:
        print(json.dumps(types, indent=2))
        return 0

    cohort_size = len(experiment.sample_first_cohort())
    stage_table = create_table("stage", "where", "what")
    for number, stage in enumerate(summarize_stages(experiment.process.next.program), start=1):
        stage_table.add_row(str(number), "server", ", ".join(stage.server) or "nothing")
        if stage.clients or stage.aggregations:
            stage_table.add_row("", "down", _format_transfer_size(stage.bytes_down, cohort_size))
            stage_table.add_row("", "clients", ", ".join(stage.clients) or "nothing")
            stage_table.add_row("", "up", _format_transfer_size(stage.bytes_up, cohort_size))
    canonical_form = types["canonical_form"] or {"None.": types["no_canonical_form"]}
    sections = {
        "Types": f"initialize: {types['initialize']}\nnext: {types['next']}",
        "Program": str(experiment.process.next.program),
        "Canonical form": "\n".join(f"{label:16}{text}" for label, text in canonical_form.items()),
        "Stages": stage_table,
    }
    console = create_console()
    for title, body in sections.items():
        console.print(title, style="bold")
        console.print(body, soft_wrap=isinstance(body, str))
        console.print()
    return 0


def _format_transfer_size(bytes_per_client: int | None, cohort_size: int) -> str:
    if bytes_per_client is None:
        return "a size that depends on the data"
    total = decimal(bytes_per_client * cohort_size)
    return f"{decimal(bytes_per_client)} per client; {total} for a round of {cohort_size:,}"
