"""Redundant load elimination within a block. MLIR's `cse` stops at any store and at any check.

    %i = load %node[%e]; assert %i < %n; %a = load %f[%i]        %i = load %node[%e]; assert %i < %n
    %j = load %node[%e]; assert %j < %n; store %a + %t, %f[%j]   =>   %f[%i] += %t

A C front end loads a subscript at each use. Only with one name for it is an update seen as such.
A branch that only loads an element again becomes a `select`, whose adjoint needs no masked store.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import chain

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, Memory, ModuleAliasing
from enzyme_mlir.ir import walk


def reuse_loads(function: ir.Operation, module: ModuleAliasing) -> bool:
    """Merge the loads that must be equal, and what follows from them. Return whether any were."""
    seen, blocks = set[object](), dict[ir.Block, None]()
    for load in walk.named(function, "memref.load"):
        block = choice.block if _is_choice(choice := load.block.owner.operation) else load.block
        if (place := (block, *load.operands)) in seen:
            blocks[block] = None
        seen.add(place)
    if not blocks:
        return False
    aliasing = module.of(function)
    repeats = [op for block in blocks for op in _merge(block, aliasing)]
    for op in repeats:
        op.erase()
    return bool(repeats)


def _is_choice(op: ir.Operation) -> bool:
    """Whether this is a branch that only picks an element, as `if (x[i] > m) m = x[i]` does."""
    blocks = walk.blocks(op) if op.name == "scf.if" else []
    names = (x.name for block in blocks for x in block.operations)
    return bool(blocks) and all(x in ("memref.load", "scf.yield") for x in names)


def _merge(block: ir.Block, aliasing: Aliasing) -> list[ir.Operation]:
    """Give the users of each op that repeats an earlier one to that one. Return the repeats."""
    known: dict[object, dict[object, ir.Operation]] = defaultdict(dict)
    repeats = []

    def group(memory: Memory) -> Memory | None:
        return None if memory.shared else memory

    ops = (walk.named(x, "memref.load") if _is_choice(x) else [x] for x in walk.ops(block))
    for op in chain.from_iterable(ops):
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
        find = table.setdefault if op.block == block else table.get
        if (first := find((*op.operands, *details), op)) != op:
            for ours, theirs in zip(op.results, first.results, strict=True):
                ours.replace_all_uses_with(theirs)
            repeats.append(op)
    return repeats
