import pytest

from fedexp import UsageError
from fedexp.cli.argument_parsing import parse_arguments


@pytest.mark.parametrize(
    ("arguments", "expected_flag"),
    [
        ("--verison", "--version"),
        ("run --config-pth", "--config-path"),
        ("compare name --fromat", "--format"),
        ("ui --outpt-dir", "--output-dir"),
        ("init --hlep", "--help"),
    ],
)
def test_parse_arguments_with_misspelled_flag_suggests_nearest(arguments, expected_flag):
    with pytest.raises(UsageError, match=f"Did you mean '{expected_flag}'"):
        parse_arguments(arguments.split())
