"""The API reference is up to date, and every public name has a docstring."""

import ast
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

GENERATOR_PATH = Path(__file__).parents[1] / "docs/generate_api_reference.py"


@pytest.fixture(scope="module", name="generator")
def load_generator():
    return SimpleNamespace(**runpy.run_path(str(GENERATOR_PATH)))


def test_api_page_matches_generated_text(generator):
    is_up_to_date = generator.PAGE_PATH.read_text("utf-8") == generator.generate_page()
    assert is_up_to_date, "docs/api.md is stale. Run: python docs/generate_api_reference.py"


def test_public_names_all_have_docstrings(generator):
    undocumented_names = [
        f"{module_name}.{name}"
        for module_name in generator.PUBLIC_NAMES
        for name, value in generator.iterate_public_objects(module_name)
        if not ast.get_docstring(generator.parse_definition(value))
    ]
    assert undocumented_names == []


def test_format_definition_with_google_docstring_yields_markdown(generator):
    source = '''
def scale_values(values: dict[str, int], *, factor: float = 2.0) -> None:
    """Scales `values`.

    Args:
        values: The counts,
            by name.
        factor: The multiplier.

    Raises:
        ValueError: If `factor` is negative.
    """
'''
    heading, signature, text = generator.format_definition("scale", ast.parse(source).body[0])
    assert heading == "### `scale`"
    assert "scale(values: dict[str, int], *, factor: float = 2.0) -> None" in signature
    assert text.split("\n\n") == [
        "Scales `values`.",
        "**Args**",
        "- `values`: The counts, by name.\n- `factor`: The multiplier.",
        "**Raises**",
        "- `ValueError`: If `factor` is negative.",
    ]
