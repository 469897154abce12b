"""Runs the Python modules in which users register their rules."""

from __future__ import annotations

import importlib
import os
import runpy
import traceback
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata

from enzyme_mlir.compiling import compiling, interruptible
from enzyme_mlir.errors import Error, expect
from enzyme_mlir.pickling import remember

GROUP = "enzyme_mlir.plugins"
"""The group of the entry points that name a module to import."""


def describe(error: Exception) -> str:
    """Return an exception of a user's code in one line, with the place in that code."""
    ours = (os.path.dirname(__file__), os.path.dirname(importlib.__file__), "<frozen")
    frames = [
        x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)
    ]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _load(name: str, run: Callable[[], object]) -> None:
    try:
        with interruptible():
            run()
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot load the plugin '{name}': {describe(error)}") from error


@compiling()
def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a file whose name ends in `.py`, or import a module."""
    expect("plugin", plugin, (str, os.PathLike), "a path or the name of a module")
    name = os.fsdecode(plugin)
    _load(name, partial(runpy.run_path if name.endswith(".py") else importlib.import_module, name))
    remember(partial(load_plugin, os.path.abspath(name) if name.endswith(".py") else name))


@cache
def load_installed_plugins() -> None:
    for point in metadata.entry_points(group=GROUP):
        _load(point.name, point.load)
