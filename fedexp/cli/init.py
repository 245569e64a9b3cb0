"""`fedexp init`: copies the starter project."""

import shutil
from argparse import Namespace
from pathlib import Path
from shlex import quote

from fedexp.core.errors import UsageError
from fedexp.experiment.config.directories import SHIPPED_DIRECTORY


def main(options: Namespace) -> int:
    source, destination = SHIPPED_DIRECTORY / "starter", Path(options.directory)
    relative_paths = sorted(
        path.relative_to(source) for path in source.rglob("*") if path.suffix in (".py", ".yaml")
    )
    for path in relative_paths:
        if (destination / path).exists():
            raise UsageError(
                f"{destination / path} exists, so nothing was written. Pass another directory."
            )
    try:
        for path in relative_paths:
            (destination / path).parent.mkdir(parents=True, exist_ok=True)
            print(f"Wrote {shutil.copyfile(source / path, destination / path)}")
    except OSError as error:
        raise UsageError(f"The project cannot be written to {destination}: {error}.") from error
    cd_prefix = "" if destination == Path() else f"cd {quote(str(destination))} && "
    print(f"Run it with: {cd_prefix}fedexp run +experiment=starter")
    return 0
