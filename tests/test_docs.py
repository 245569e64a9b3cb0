"""Checks that the docs' examples run, and that their links, paths and module names exist."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import yaml
from support import train_experiment

import fedexp
from fedexp.cli.main import run_command
from fedexp.experiment.config.hydra_composition import compose_config

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The changelog also names paths and modules that were removed.
MANUAL_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]


def read_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks, f"{page} has no {language} block."
    return blocks


def read_commands(page):
    """Returns the arguments of each `fedexp` command in the shell blocks of `page`."""
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedexp ")]


def read_prose(page):
    """Returns the text of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_links(page):
    """Returns the target file and the anchor, which may be empty, of each relative link."""
    links = re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [(page.parent / path if path else page, anchor) for path, anchor in links]


def list_anchors(page):
    """Returns the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {
        f"{slug}-{repeat_count}" if (repeat_count := slugs[:index].count(slug)) else slug
        for index, slug in enumerate(slugs)
    }


def list_defined_names(module_path):
    """Returns the module-level names in the file, without importing it or its backend."""
    names = set()
    for statement in ast.parse(module_path.read_text("utf-8")).body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(statement.name)
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.alias):
                names.add(node.asname or node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
    return names


def is_defined(dotted_path):
    """Whether `dotted_path` is a package, a module, or a module-level name in one."""
    directory = ROOT
    parts = dotted_path.split(".")
    while parts and (directory / parts[0] / "__init__.py").exists():
        directory /= parts.pop(0)
    module_path = directory / "__init__.py"
    if parts and (directory / f"{parts[0]}.py").exists():
        module_path = directory / f"{parts.pop(0)}.py"
    if not parts or parts[0] in list_defined_names(module_path):
        return True
    return module_path == ROOT / "fedexp/__init__.py" and parts[0] in dir(fedexp)


def expand_sweep(arguments):
    """Returns jobs, as values by key, that together cover every value in `arguments`."""
    values_by_key = {
        key: re.split(r",(?![^\[{]*[\]}])", values)
        for key, _, values in (argument.partition("=") for argument in arguments)
        if key != "-m"
    }
    last_values = {key: values[-1] for key, values in values_by_key.items()}
    jobs = [last_values]
    for key, values in values_by_key.items():
        # As in a sweep, the keys of a group do not apply to every one of its options.
        other_values = {k: v for k, v in last_values.items() if not k.startswith(f"{key}.")}
        jobs += [other_values | {key: value} for value in values[:-1]]
    return jobs


def assert_override_applied(config, key, text):
    settings = config.flat_settings
    if key == "+experiment":
        experiment = yaml.safe_load((ROOT / f"experiments/{text}.yaml").read_text("utf-8"))
        assert config.name == experiment["name"]
    elif f"{key}.name" in settings:
        assert settings[f"{key}.name"] == text
    elif isinstance(settings[key], Path):
        assert settings[key] == Path.cwd() / text
    else:
        assert settings[key] == yaml.safe_load(text), key


@pytest.mark.parametrize("page", ["docs/from-tff.md", "docs/checking.md"])
def test_python_examples_in_one_namespace_run(page):
    exec("\n".join(read_code_blocks(page, "python")), {"__name__": "example"})


def test_experiments_page_python_api_and_custom_dataset_run(working_directory, capsys):
    api_example, dataset_module = read_code_blocks("docs/experiments.md", "python")
    exec(api_example, {})
    assert "outputs/quickstart" in capsys.readouterr().out
    (working_directory / "clinics.py").write_text(dataset_module)
    (command,) = read_commands("docs/experiments.md")
    assert run_command(command) == 0


def test_algorithms_page_custom_algorithm_runs(working_directory):
    (working_directory / "mine.py").write_text(read_code_blocks("docs/algorithms.md", "python")[0])
    assert run_command(read_commands("docs/algorithms.md")[0]) == 0


@pytest.mark.parametrize("page", ["docs/aggregation.md", "docs/privacy.md"])
def test_first_command_in_one_round_aggregates_ten_clients(page, working_directory):
    _, *overrides = read_commands(page)[0]
    _, (metrics,) = train_experiment(shlex.join([*overrides, "rounds=1"]))
    assert metrics["clients/aggregated"] >= 10


def test_tutorial_commands_in_order_print_comparison(working_directory, capsys):
    page = "docs/first-experiment.md"
    (working_directory / "experiments").mkdir()
    (working_directory / "experiments/skewed.yaml").write_text(read_code_blocks(page, "yaml")[0])
    for command in read_commands(page):
        assert run_command(command) == 0, command
    assert re.search(r"\| scaffold \|.* ± ", capsys.readouterr().out)


@pytest.mark.parametrize(
    "page", ["README", "docs/data", "docs/results", "docs/scale", "docs/sweeps", "docs/tables"]
)
def test_documented_commands_when_composed_apply_each_override(page, working_directory):
    jobs = [
        job
        for name, *arguments in read_commands(f"{page}.md")
        if name in ("run", "data") and "hydra/sweeper=optuna" not in arguments
        for job in expand_sweep(arguments)
    ]
    assert jobs
    for job in jobs:
        config = compose_config([f"{key}={text}" for key, text in job.items()])
        for key, text in job.items():
            assert_override_applied(config, key, text)


def test_scale_page_cluster_config_when_composed_keeps_arguments(working_directory):
    experiment_path = working_directory / "experiments/cluster.yaml"
    experiment_path.parent.mkdir()
    experiment_path.write_text(read_code_blocks("docs/scale.md", "yaml")[0])
    assert compose_config(["+experiment=cluster"])["executor"].settings["cluster"]["cores"] == 16


def test_links_in_all_pages_target_existing_files():
    broken_links = [
        f"{page.name}: {target.name}"
        for page in PAGES
        for target, _ in list_links(page)
        if not target.exists()
    ]
    assert broken_links == []


def test_links_with_anchor_target_existing_headings():
    broken_links = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in list_links(page)
        if anchor and target.exists() and anchor not in list_anchors(target)
    ]
    assert broken_links == []


def test_source_paths_in_manual_exist():
    missing_paths = [
        f"{page.name}: {path}"
        for page in MANUAL_PAGES
        for path in re.findall(r"(?<![\w/-])fedexp/[\w/]+(?:\.py)?", page.read_text("utf-8"))
        if not (ROOT / path).exists()
    ]
    assert missing_paths == []


def test_dotted_paths_in_manual_are_defined():
    undefined_paths = [
        f"{page.name}: {path}"
        for page in MANUAL_PAGES
        for path in re.findall(r"(?<![\w./-])fedexp(?:\.\w+)+", page.read_text("utf-8"))
        if not is_defined(path)
    ]
    assert undefined_paths == []


@pytest.mark.parametrize(
    "dotted_path",
    [
        "fedexp.absent",
        "fedexp.data.absent",
        "fedexp.data.absent.Dataset",
        "fedexp.data.store.absent",
    ],
)
def test_is_defined_with_unknown_name_returns_false(dotted_path):
    assert not is_defined(dotted_path)
