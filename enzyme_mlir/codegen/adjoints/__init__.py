"""Passes on the loops of generated functions. They rely on what is true of derivatives alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.dialect.callees import module_of
from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.ir import walk


def generated_loops(
    module: ir.Operation, wanted: Callable[[ir.Operation], object]
) -> Iterator[tuple[Aliasing, list[ir.Operation]]]:
    """Yield the `wanted` loops of each generated function that has any, with its memories."""
    scopes: dict[ir.Operation, ModuleAliasing] = {}
    for function in generated_functions(module):
        if loops := list(filter(wanted, walk.named(function, "scf.for"))):
            if (scope := module_of(function)) not in scopes:
                scopes[scope] = ModuleAliasing(Symbols(scope))
            yield scopes[scope].of(function), loops
