"""Merges into its one caller each function on large tensors, so that ops fuse across the call.

    %y = call @f(%x) : (tensor<?xf64>) -> tensor<?xf64>   ==>   %y = linalg.generic ins(%x) ...

A function that takes buffers is left for LLVM to inline, which keeps its alias facts.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, rewrite, symbols, types, walk

_MAX_INLINED_CALLS = 32
"""Bufferization takes more than linear time in the size of a function."""


def inline_tensor_functions(module: ir.Operation) -> None:
    table, uses = Symbols(module), dict[str, list[ir.Operation]]()
    functions = [op for op in walk.ops(walk.body(module)) if op.name == "func.func"]
    pending = [
        call for f in functions if symbols.is_public(f) for call in walk.named(f, "func.call")
    ]
    visited, budget = set(), _MAX_INLINED_CALLS
    while pending and budget:
        call = pending.pop()
        callee = table.callee(call)
        if callee is None or symbols.is_public(callee) or walk.symbol_name(callee) in visited:
            continue
        visited.add(name := walk.symbol_name(callee))
        pending += walk.named(callee, "func.call")
        signature = [value.type for value in (*call.operands, *call.results)]
        if any(map(types.is_handle, signature)) or not any(map(_is_large_tensor, signature)):
            continue
        uses = uses or symbols.references(module)
        if len(uses[name]) == 1 and len(callee.regions[0].blocks) == 1:
            budget -= 1
            with build.before(call):
                rewrite.replace(call, rewrite.move_block(walk.body(callee), list(call.operands)))
            callee.erase()


def _is_large_tensor(type_: ir.Type) -> bool:
    return types.is_tensor(type_) and not simd.fits(type_)
