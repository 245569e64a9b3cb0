"""`fedexp list`: the experiments, and each group's options with their keys."""

from argparse import Namespace
from pathlib import Path

from rich.table import Table
from rich.text import Text

from fedexp.cli.output import create_console, create_table
from fedexp.experiment.config.directories import find_config_files, read_description
from fedexp.experiment.config.options import GROUPS, get_default_option


def main(arguments: Namespace) -> int:
    if arguments.markdown:
        from fedexp.experiment.config.key_reference import render_key_reference

        print(render_key_reference(), end="")
        return 0
    project_directory, console = Path.cwd(), create_console()
    experiments = create_table("+experiment=", "")
    for name, path in find_config_files("experiments", project_directory).items():
        experiments.add_row(name, read_description(path))
    console.print(experiments)
    for group in GROUPS:
        console.print("", _create_option_table(group, project_directory))
    return 0


def _create_option_table(group: str, project_directory: Path) -> Table:
    """Lists the built-in options of `group`, then the user's. A user's file overrides by name."""
    options = GROUPS[group]
    descriptions = {name: option.description for name, option in options.items()}
    for name, path in find_config_files(f"conf/{group}", project_directory).items():
        descriptions[name] = read_description(path)
    table = create_table(f"{group}=".ljust(13), "")
    for name, description in descriptions.items():
        text = Text(description + " (default)" * (name == get_default_option(group).name))
        if name in options and (key_names := options[name].key_names):
            text.append("\n" + " ".join(f"{group}.{key}" for key in key_names), style="dim")
        table.add_row(name, text)
    return table
