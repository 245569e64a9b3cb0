"""Generates docs/api.md from docstrings: python docs/generate_api_reference.py"""

import ast
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from textwrap import dedent
from typing import Any

import fedexp
import fedexp.testing

PAGE_PATH = Path(__file__).with_name("api.md")
PUBLIC_NAMES = {
    "fedexp": " ".join(fedexp.__all__),
    "fedexp.testing": " ".join(fedexp.testing.__all__),
    "fedexp.learning.rounds": """
        algorithm Algorithm Recipe AlgorithmComponents ServerState AggregationResult""",
    "fedexp.learning.local_training": "Learner ClientInput ClientRoundInfo ClientInfo Trained",
    "fedexp.learning.optimizers": "Optimizer sgd adam yogi adagrad each minus plus",
    "fedexp.aggregators.base": "Aggregator Aggregate",
    "fedexp.aggregators.robust": "robust",
    "fedexp.aggregators.attacks": "Attack",
    "fedexp.data.dataset": "Dataset Examples",
    "fedexp.data.partition": "Partition",
    "fedexp.data.batches": "batches",
    "fedexp.data.store": "Store",
    "fedexp.runtime.machine": "pin",
}
_INTRODUCTION = """\
# API reference

`python docs/generate_api_reference.py` generates this page from docstrings. Do not edit it.
[The core](core.md) explains the concepts. The [config reference](config.md) lists the keys."""
_MAX_LINE_LENGTH = 100
_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.M)


def iterate_public_objects(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yields the name and the value of each entry of `PUBLIC_NAMES[module_name]`."""
    module = import_module(module_name)
    for name in PUBLIC_NAMES[module_name].split():
        yield name, getattr(module, name)


def parse_definition(value: Any) -> Any:
    """Returns the syntax tree of a function or class, or of the class of any other `value`.

    Unlike `__doc__` and `inspect.signature`, the source does not depend on the Python version,
    and has no inherited or generated docstring.
    """
    is_definition = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
    return ast.parse(dedent(inspect.getsource(value if is_definition else type(value)))).body[0]


def format_call(name: str, parameters: list[str], suffix: str = "") -> str:
    """Formats a signature on one line if it fits, and otherwise with one parameter per line."""
    line = f"{name}({', '.join(parameters)}){suffix}"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    return "".join([f"{name}(\n", *(f"    {item},\n" for item in parameters), f"){suffix}"])


def format_parameters(function: ast.FunctionDef) -> list[str]:
    """Returns the source of each parameter of `function`, except `self` and `cls`."""
    source = ast.unparse(function.args)
    parameters, start, depth = [], 0, 0
    for index, character in enumerate(f"{source},"):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            parameters.append(re.sub(r"(: [^=]+)=", r"\1 = ", source[start:index].strip()))
            start = index + 1
    return [parameter for parameter in parameters if parameter not in ("", "self", "cls")]


def format_signature(name: str, node: Any) -> str:
    """Returns the signature of a function, a property, or a class's constructor."""
    if isinstance(node, ast.FunctionDef):
        result_type = ast.unparse(node.returns).strip("'") if node.returns else "Any"
        if any(ast.unparse(item).endswith("property") for item in node.decorator_list):
            return f"{name}: {result_type}"
        return format_call(name, format_parameters(node), f" -> {result_type}")
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name in ("__init__", "__new__"):
            return format_call(f"class {name}", format_parameters(member))
    if fields := [ast.unparse(item) for item in node.body if isinstance(item, ast.AnnAssign)]:
        return format_call(f"class {name}", fields)
    return format_call(f"class {name}", list(map(ast.unparse, node.bases))).removesuffix("()")


def format_section(match: re.Match[str]) -> str:
    """Converts one section of a Google-style docstring to Markdown."""
    title, body = match[1], dedent(match[2]).strip()
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n"
    entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?! )", body))
    return f"**{title}**\n\n" + "".join(f"- `{key}`: {text}\n" for key, _, text in entries)


def format_definition(name: str, node: Any, level: int = 3) -> Iterator[str]:
    """Yields the Markdown blocks of a definition, and of a class's documented public methods."""
    yield f"{'#' * level} `{name}`"
    yield f"```python\n{format_signature(name, node)}\n```"
    yield _SECTION_PATTERN.sub(format_section, ast.get_docstring(node) or "").strip()
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        is_public_method = isinstance(member, ast.FunctionDef) and member.name[0] != "_"
        if is_public_method and ast.get_docstring(member):
            yield from format_definition(f"{name}.{member.name}", member, level + 1)


def generate_page() -> str:
    """Returns the text of docs/api.md."""
    links = (f"- [`{name}`](#{name.replace('.', '')})" for name in PUBLIC_NAMES)
    blocks = [_INTRODUCTION, "\n".join(links)]
    for module_name in PUBLIC_NAMES:
        blocks.append(f"## `{module_name}`")
        for name, value in iterate_public_objects(module_name):
            node = parse_definition(value)
            if callable(value):
                blocks.extend(format_definition(name, node))
            else:
                blocks += [f"### `{name}`", f"A `{node.name}`. {ast.get_docstring(node)}"]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), "utf-8")
