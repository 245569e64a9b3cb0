"""The locations of config files, and of an experiment's run directories."""

import re
from itertools import takewhile
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# conf/ and experiments/ are inside the package in a wheel, and beside it in a checkout.
SHIPPED_DIRECTORY = (
    _PACKAGE_DIRECTORY / "shipped"
    if (_PACKAGE_DIRECTORY / "shipped").is_dir()
    else _PACKAGE_DIRECTORY.parent
)


def find_config_files(subdirectory: str, project_directory: Path) -> dict[str, Path]:
    """Returns the YAML files under `subdirectory`, such as `conf/model`, by config name.

    A file in `project_directory` overrides a shipped file of the same name.
    """
    return {
        path.relative_to(root / subdirectory).with_suffix("").as_posix(): path
        for root in (SHIPPED_DIRECTORY, project_directory)
        for path in sorted((root / subdirectory).glob("**/*.yaml"))
    }


def read_description(path: Path) -> str:
    """Returns the leading comment of the file at `path`, without Hydra's directives."""
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    comments = (line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines))
    return " ".join(line for line in comments if not line.startswith("@"))


def get_experiment_directory(output_dir: Path, name: str) -> Path:
    """Returns the parent of the run directories of the experiment `name`."""
    return output_dir / re.sub(r"[^\w-]+", "_", name)[:60]
