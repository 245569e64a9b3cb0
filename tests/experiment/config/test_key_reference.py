from pathlib import Path

from fedexp.experiment.config.key_reference import render_key_reference


def test_committed_reference_equals_rendered_reference():
    page = Path(__file__).parents[3] / "docs/config.md"
    fix = "Run: fedexp list --markdown > docs/config.md"
    assert page.read_text("utf-8") == render_key_reference(), fix
