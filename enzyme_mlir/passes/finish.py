"""The passes that tidy generated functions. They rely on what is true of derivatives alone."""

from __future__ import annotations

from itertools import groupby
from operator import attrgetter
from types import SimpleNamespace

from mlir import ir

from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff.tidy import accumulations, parallel
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.dialect.marks import generated_functions


def _scopes(module):
    for scope, functions in groupby(generated_functions(module), attrgetter("parent")):
        aliasing = ModuleAliasing(Symbols(scope))
        yield SimpleNamespace(aliasing=aliasing, of=aliasing.of), list(functions)


def reorder_accumulations(module: ir.Operation) -> None:
    for aliasing, functions in _scopes(module):
        for function in functions:
            if accumulations.reorder_accumulations(aliasing, function):
                simplify(function)


def restore_parallel_loops(module: ir.Operation) -> None:
    for aliasing, functions in _scopes(module):
        parallel.restore_parallel_loops(aliasing, functions)
