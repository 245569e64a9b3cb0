"""Finds the source files that a config's `_target_` functions depend on."""

import ast
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

_DYNAMIC_IMPORTS = {"import_module", "__import__", "spec_from_file_location", "resolve_name"}
_SNAPSHOT_ATTRIBUTE = "fedexp_source"


class SourceFile(NamedTuple):
    """The source of one module.

    Attributes:
        is_installed: Whether it is in the standard library or in site-packages.
        imports: The absolute names of the modules that it imports.
        imports_by_name: Whether it has imports that static analysis cannot find: it uses
            `importlib`, or changes `sys.path` inside a function.
    """

    path: Path
    content: bytes
    is_installed: bool
    imports: tuple[str, ...] = ()
    imports_by_name: bool = False

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def find_user_modules(targets: Iterable[str], project: Path) -> dict[str, SourceFile]:
    """Returns the modules of `targets` and their transitive imports, by module name.

    Imports inside functions count. The standard library, fedexp and installed packages do not,
    except for an installed package that contains a target.
    """
    pending = [target.rpartition(".")[0] for target in targets]
    target_packages = {name.partition(".")[0] for name in pending}
    for name in pending:
        with suppress(ImportError, ValueError):  # building the target reports it
            importlib.import_module(name)  # it may extend sys.path
    modules: dict[str, SourceFile] = {}
    visited = {""}
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name in visited or package == "fedexp":
            continue
        visited.add(name)
        pending.append(name.rpartition(".")[0])
        spec = _find_spec(name)
        if spec is None or not spec.has_location or not Path(path := str(spec.origin)).is_file():
            continue
        is_installed = path.startswith(_get_library_directories())
        if is_installed and package not in target_packages:
            continue
        modules[name] = source = _read_source(spec, is_installed=is_installed)
        pending += source.imports
        if is_installed and name == package and spec.submodule_search_locations:
            modules |= _read_package(name, source.path.parent)
    if any(source.imports_by_name for source in modules.values()):
        # Any project file may be imported. It is named by its path, independently of sys.path.
        imported = {source.path: source for source in modules.values()}
        modules = {
            k: v for k, v in modules.items() if v.is_installed or not v.path.is_relative_to(project)
        } | {
            name: imported.get(path) or SourceFile(path, path.read_bytes(), is_installed=False)
            for name, path in _list_modules(project)
        }
    return dict(sorted(modules.items()))


def _find_spec(name: str) -> ModuleSpec | None:
    """Returns the spec of the module `name`, without importing its parent packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent_name = name.rpartition(".")[0]
    if not parent_name:
        return importlib.util.find_spec(name)
    parent = _find_spec(parent_name)
    if parent is None or parent.submodule_search_locations is None:
        return None
    with suppress(KeyError):  # a namespace package inside a parent that is not imported
        return PathFinder.find_spec(name, list(parent.submodule_search_locations))
    return None


def _read_source(spec: ModuleSpec, *, is_installed: bool) -> SourceFile:
    """Reads the source of `spec` once, since editing a file does not change its loaded module."""
    if _SNAPSHOT_ATTRIBUTE not in vars(spec):
        path = Path(str(spec.origin))
        source = SourceFile(path, path.read_bytes(), is_installed)
        if not is_installed and path.suffix == ".py":
            with suppress(SyntaxError):  # the import reports it
                source = _parse_imports(source, spec.parent or "")
        setattr(spec, _SNAPSHOT_ATTRIBUTE, source)
    snapshot: SourceFile = getattr(spec, _SNAPSHOT_ATTRIBUTE)
    return snapshot


def _parse_imports(source: SourceFile, package: str) -> SourceFile:
    imports, identifiers = [], set()
    for node in ast.walk(ast.parse(source.content)):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Name | ast.Attribute):
            identifiers.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.FunctionDef) and "sys.path." in ast.unparse(node):
            identifiers.add("__import__")
    return source._replace(
        imports=(*imports,), imports_by_name=bool(identifiers & _DYNAMIC_IMPORTS)
    )


def _list_modules(root: Path) -> Iterator[tuple[str, Path]]:
    """Yields the modules under `root`, outside virtual environments, outputs and hidden paths."""
    for directory, subdirectories, files in root.walk():
        if directory != root and {"pyvenv.cfg", "mlflow.db"} & set(files):
            subdirectories.clear()
            continue
        subdirectories[:] = (name for name in subdirectories if "." not in name)
        for path in (directory / file for file in files if file.endswith(".py")):
            yield _to_module_name(path.relative_to(root)), path


def _to_module_name(relative_path: Path) -> str:
    return ".".join(relative_path.with_suffix("").parts).removesuffix(".__init__")


@cache
def _read_package(name: str, directory: Path) -> dict[str, SourceFile]:
    """Reads every module of the installed package `name`, which is faster than parsing imports."""
    return {
        _to_module_name(name / path.relative_to(directory)): SourceFile(
            path, path.read_bytes(), is_installed=True
        )
        for path in directory.rglob("*.py")
    }


@cache
def _get_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), site.getusersitepackages()]
    return tuple(os.path.join(path, "") for path in (*directories, *site.getsitepackages()))
