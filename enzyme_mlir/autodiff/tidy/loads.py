"""Redundant load elimination within a block. MLIR's `cse` stops at any store and at any check.

    %i = load %node[%e]; assert %i < %n; %a = load %f[%i]        %i = load %node[%e]; assert %i < %n
    %j = load %node[%e]; assert %j < %n; store %a + %t, %f[%j]   =>   %f[%i] += %t

A C front end loads a subscript at each use. Only with one name for it is an update seen as such.
"""

from __future__ import annotations

from collections import defaultdict

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, Memory, ModuleAliasing
from enzyme_mlir.ir import walk


def reuse_loads(function: ir.Operation, module: ModuleAliasing) -> bool:
    """Merge the loads that must be equal, and what follows from them. Return whether any were."""
    seen, blocks = set[object](), dict[ir.Block, None]()
    for load in walk.named(function, "memref.load"):
        if (place := (load.block, *load.operands)) in seen:
            blocks[load.block] = None
        seen.add(place)
    if not blocks:
        return False
    aliasing = module.of(function)
    repeats = [op for block in blocks for op in _merge(block, aliasing)]
    for op in repeats:
        op.erase()
    return bool(repeats)


def _merge(block: ir.Block, aliasing: Aliasing) -> list[ir.Operation]:
    """Give the users of each op that repeats an earlier one to that one. Return the repeats."""
    known: dict[object, dict[object, ir.Operation]] = defaultdict(dict)
    repeats = []

    def group(memory: Memory) -> Memory | None:
        return None if memory.shared else memory

    for op in walk.ops(block):
        if op.name == "memref.load":
            table = known[group(aliasing.memory(op.operands[0]))]
        elif op.name == "cf.assert" or (behaviour.is_arithmetic(op.name) and len(op.operands)):
            table = known[op.name]
        else:
            effects = aliasing.effects(op)
            for memory in effects.writes | effects.frees:
                known.pop(group(memory), None)
            if effects.opaque:
                known.clear()
            continue
        details = (*op.results.types, *op.attributes.items()) if len(op.results) else ()
        if (first := table.setdefault((*op.operands, *details), op)) != op:
            for ours, theirs in zip(op.results, first.results, strict=True):
                ours.replace_all_uses_with(theirs)
            repeats.append(op)
    return repeats
