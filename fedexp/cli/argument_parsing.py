"""The commands and their flags."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from typing import Any

from fedexp import __version__
from fedexp.core.errors import UsageError, suggest_name

_HELP_FLAGS = ("-h", "--help")
_GLOBAL_FLAGS = (*_HELP_FLAGS, "--version")
_SUMMARIES = {
    "run": "Run an experiment",
    "inspect": "Show an experiment's types, program and stages, without training",
    "data": "Show and plot a dataset and its partition among clients",
    "check": "Check that run modes, lowerings and executors agree on an experiment",
    "resume": "Resume a run from its checkpoint",
    "compare": "Tabulate and plot an experiment's runs, averaged over seeds",
    "predict": "Apply a run's model to raw rows, and print the predictions as CSV",
    "init": "Write a starter project",
    "list": "List the experiments and options",
    "ui": "Start the MLflow UI for the runs",
}
_EXAMPLES = """examples:
  fedexp run +experiment=quickstart
  fedexp run +experiment=quickstart model=cnn client_optimizer.lr=0.1 rounds=100
  fedexp run +experiment=quickstart --cfg job      (print the config, without running)
  fedexp run -m +experiment=quickstart seed=0,1,2  (one run for each value)
  fedexp compare quickstart                        (their mean and standard deviation)

`fedexp list` shows the experiments, groups and keys."""


class _CommandParser:
    """A command's `parser` and its `flags`, which argparse does not expose."""

    def __init__(self, parser: ArgumentParser) -> None:
        self.parser, self.flags = parser, list(_HELP_FLAGS)

    def add_argument(self, *names: str, group: Any = None, **settings: Any) -> None:
        self.flags += (group or self.parser).add_argument(*names, **settings).option_strings


def parse_arguments(arguments: Sequence[str]) -> Namespace:
    """Returns the options in `arguments`, with the command's name as `command`.

    For `--help`, `--version` or a malformed value, argparse prints a message and exits.

    Raises:
        UsageError: If the command or a flag is unknown.
    """
    parser, commands = _build_parsers()
    name = arguments[0] if arguments else "--help"
    if name in _GLOBAL_FLAGS:
        parser.parse_args([name])
    if name not in commands:
        suggestion = suggest_name(name, [*commands, *_GLOBAL_FLAGS])
        raise UsageError(f"There is no command '{name}'. {suggestion}")
    options, unknown_arguments = commands[name].parser.parse_known_intermixed_args(arguments[1:])
    if unknown_arguments:
        suggestion = suggest_name(unknown_arguments[0], commands[name].flags)
        raise UsageError(f"fedexp {name} has no option '{unknown_arguments[0]}'. {suggestion}")
    options.command = name
    return options


def _build_parsers() -> tuple[ArgumentParser, dict[str, _CommandParser]]:
    parser = ArgumentParser(
        "fedexp",
        description="Federated-learning experiments: declared in YAML, logged to MLflow.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fedexp {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        name: _CommandParser(
            subparsers.add_parser(
                name, help=summary, description=summary, formatter_class=RawDescriptionHelpFormatter
            )
        )
        for name, summary in _SUMMARIES.items()
    }
    for name in ("run", "inspect", "data", "check"):
        commands[name].add_argument(
            "overrides", nargs="*", metavar="KEY=VALUE", help="overrides, in Hydra's syntax"
        )
    for name in ("inspect", "data", "check"):
        commands[name].add_argument("--json", action="store_true", help="print JSON")
    _add_run_arguments(commands["run"])
    _add_resume_arguments(commands["resume"])
    _add_compare_arguments(commands["compare"])
    _add_predict_arguments(commands["predict"])
    _add_ui_arguments(commands["ui"])
    commands["init"].add_argument(
        "directory", nargs="?", default=".", metavar="DIRECTORY", help="(default: %(default)s)"
    )
    commands["list"].add_argument(
        "--markdown", action="store_true", help="print every key's default and limits"
    )
    return parser, commands


def _add_run_arguments(command: _CommandParser) -> None:
    command.parser.epilog = _EXAMPLES
    group = command.parser.add_argument_group("Hydra's flags")

    def add_flag(short_name: str, name: str, help_text: str, **settings: Any) -> None:
        names = filter(None, (short_name, name))
        command.add_argument(*names, group=group, help=help_text, **settings)

    add_flag("-m", "--multirun", "sweep over the listed values", action="store_true")
    add_flag("-c", "--cfg", "print the config", choices=["job", "hydra", "all"])
    add_flag("", "--resolve", "with --cfg, resolve interpolations", action="store_true")
    add_flag("-p", "--package", "with --cfg, print only this config package")
    add_flag("-i", "--info", "print Hydra's diagnostic information", nargs="?", const="all")
    add_flag("-cd", "--config-dir", "an additional config directory")
    add_flag("-cp", "--config-path", "the directory of the root config, such as a run directory")
    add_flag("-cn", "--config-name", "the name of the root config")


def _add_resume_arguments(command: _CommandParser) -> None:
    command.add_argument("run", metavar="RUN", help="a run directory, or an MLflow run id")
    command.add_argument("overrides", nargs="*", metavar="rounds=N", help="a larger round count")
    _add_output_directory_flag(command)


def _add_compare_arguments(command: _CommandParser) -> None:
    command.add_argument("name", metavar="NAME", help="the experiment name")
    command.add_argument(
        "filters", nargs="*", metavar="KEY=VALUE", help="include only runs with this setting"
    )
    command.add_argument(
        "--metric", action="append", default=[], help="a metric to show; may be repeated"
    )
    command.add_argument(
        "--best",
        action="store_true",
        help="use each run's best round, selected on validation rows if there are any",
    )
    formats = command.parser.add_mutually_exclusive_group()
    command.add_argument(
        "--format", group=formats, choices=["csv", "markdown", "latex"], help="the table format"
    )
    command.add_argument("--json", group=formats, action="store_true", help="print JSON")
    _add_output_directory_flag(command)


def _add_predict_arguments(command: _CommandParser) -> None:
    command.add_argument("run", metavar="RUN", help="a run directory")
    command.add_argument("path", metavar="PATH", help="a table, images or a .npy file")
    command.add_argument("--client", help="the id of the client whose personalised model to use")


def _add_ui_arguments(command: _CommandParser) -> None:
    _add_output_directory_flag(command)
    command.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    command.add_argument(
        "--port", type=int, default=5000, help="the port to listen on (default: %(default)s)"
    )


def _add_output_directory_flag(command: _CommandParser) -> None:
    command.add_argument(
        "--output-dir", default="outputs", help="the directory of the runs (default: %(default)s)"
    )
