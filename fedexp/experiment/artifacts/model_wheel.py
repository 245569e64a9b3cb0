"""Packs the running fedexp as a wheel, for a logged model's requirements.

fedexp is on no package index, so a requirement by name would find nothing, or another package.
"""

import base64
import hashlib
import io
import zipfile
from functools import cache
from importlib.metadata import requires
from pathlib import Path

import fedexp
from fedexp.experiment.config.directories import SHIPPED_DIRECTORY

WHEEL_NAME = f"fedexp-{fedexp.__version__}-py3-none-any.whl"
_PACKAGE_DIRECTORY = Path(fedexp.__file__).parent
_DIST_INFO = f"fedexp-{fedexp.__version__}.dist-info"


@cache
def build_wheel() -> bytes:
    """Returns a wheel with the package's modules and shipped configs."""
    files = {
        path.relative_to(_PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes()
        for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))
        if not path.is_relative_to(_PACKAGE_DIRECTORY / "shipped")
    }
    for path in sorted((SHIPPED_DIRECTORY / "conf").rglob("*.yaml")):
        files[f"fedexp/shipped/{path.relative_to(SHIPPED_DIRECTORY).as_posix()}"] = (
            path.read_bytes()
        )
    metadata = ["Metadata-Version: 2.1", "Name: fedexp", f"Version: {fedexp.__version__}"]
    metadata += [f"Requires-Dist: {r}" for r in requires("fedexp") or () if "extra ==" not in r]
    wheel_metadata = [
        "Wheel-Version: 1.0",
        "Generator: fedexp",
        "Root-Is-Purelib: true",
        "Tag: py3-none-any",
    ]
    files[f"{_DIST_INFO}/METADATA"] = _join_lines(metadata)
    files[f"{_DIST_INFO}/WHEEL"] = _join_lines(wheel_metadata)
    record = [
        f"{name},sha256={_encode_digest(content)},{len(content)}" for name, content in files.items()
    ]
    files[f"{_DIST_INFO}/RECORD"] = _join_lines([*record, f"{_DIST_INFO}/RECORD,,"])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _join_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _encode_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
