import subprocess
import sys


def test_core_and_compiler_import_with_frameworks_blocked():
    code = """if True:
        import importlib, pkgutil, sys
        sys.modules.update(tensorflow=None, keras=None, jax=None)
        import fedexp.compiler, fedexp.core
        for package in (fedexp.core, fedexp.compiler):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                print(importlib.import_module(module.name).__name__)
    """
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"fedexp.core.ir.program", "fedexp.compiler.reducers"} <= set(imported)
