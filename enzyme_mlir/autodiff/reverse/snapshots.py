"""Has a loop nest read from a copy the elements that it finds on entry and overwrites later.

                                              old = copy of b
    for i, j, k > i:                    =>    for i, j, k > i:
      b[i, j] += a[k, i] * b[k, j]              b[i, j] += a[k, i] * old[k, j]

The reverse sweep can then load each one again. Otherwise it would be taped each time it is read,
which is a power of n too often in a product, a transform or a filter that works in place.
"""

from __future__ import annotations

from functools import cache
from itertools import islice

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.expansions.memref_expansions import copy_elements
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.ir import buffers, build, remarks, types, walk

_MAX_WRITES = 32
"""A buffer with more is left alone, so that the time stays linear."""


def read_from_snapshots(workspace: Workspace, function: ir.Operation, name: str) -> None:
    """Only the outermost loops of `function` get copies, so a call makes each of those once."""
    facts = cache(lambda: Dependences(workspace.aliasing.of(function)))
    chosen: dict[tuple[ir.Operation, ir.Value], list[ir.Operation]] = {}
    for nest in (op for op in walk.ops(walk.body(function)) if op.name == "scf.for"):
        for load in walk.named(nest, "memref.load"):
            is_worthwhile = _is_repeated(load, nest) and _sweeps(load)
            if is_worthwhile and _is_first_and_lost(facts(), load, nest):
                chosen.setdefault((nest, load.operands[0]), []).append(load)
    for (nest, buffer), loads in chosen.items():
        if walk.definer(buffer) is None and name in workspace.once(_run_many_times):
            continue
        with build.before(nest), remarks.scaffolding(nest):
            copy = buffers.allocate_like(buffer)
            copy_elements(buffer, copy, build.dims(buffer))
        remarks.remark(loads[0], "taped the whole buffer, once: its elements are overwritten later")
        with build.after(nest):
            buffers.free(copy)
        for load in loads:
            load.operands[0] = copy


def _run_many_times(workspace: Workspace) -> set[str]:
    """Name the functions that control flow, a batch or a kernel reaches.

    Each call may work on its own part of an argument. A copy of the whole would cost too much, and
    its adjoint would race with the other calls.
    """
    module = workspace.symbols.module
    symbols = symbols_of(module)
    if module.name == "gpu.module":
        return set(symbols)
    roots = [
        symbols[x.value]
        for op in walk.nested(module)
        for x in walk.attributes(op).values()
        if isinstance(x, ir.FlatSymbolRefAttr) and x.value in symbols
        if op.name == "enzyme.batch" or op.parent != walk.function_of(op)
    ]
    return set(map(walk.symbol_name, reachable(module, roots)))


def _is_repeated(load: ir.Operation, nest: ir.Operation) -> bool:
    """Whether the load lies in more long loops than its buffer of floats has dimensions."""
    buffer, loops = load.operands[0], (op for op in walk.ancestors(load) if op.name == "scf.for")
    depth = sum(not Range.of(x).is_short() for x in loops)
    source = walk.definer(buffer)
    return (
        0 < len(types.shape(buffer.type)) < depth
        and isinstance(load.result.type, ir.FloatType)
        and types.has_identity_layout(buffer.type)
        and (source is None or source.name == "memref.alloc")
        and not is_inside(buffer, nest)
    )


def _sweeps(load: ir.Operation) -> bool:
    """Whether the loops alone say where the load starts, so that no caller picks a slice."""

    def sources(value: ir.Value) -> list[ir.Value]:
        if (op := walk.definer(value)) is not None:
            return list(op.operands)
        owner = walk.block_of(value).owner.operation
        return [owner.operands[0], owner.operands[2]] if _is_iv(value) else []

    every = [post_order([index], sources) for index in list(load.operands)[1:]]
    return all(
        any(map(_is_iv, found)) and all(_is_iv(x) or walk.definer(x) is not None for x in found)
        for found in every
    )


def _is_iv(value: ir.Value) -> bool:
    block = walk.block_of(value)
    return block.owner.name == "scf.for" and value == block.arguments[0]


def _is_first_and_lost(facts: Dependences, load: ir.Operation, nest: ir.Operation) -> bool:
    """Whether something writes what `load` reads after it, and nothing in the nest does before."""
    aliasing = facts.aliasing
    if aliasing.effects(nest).opaque:
        return False
    later = aliasing.writers(aliasing.memory(load.operands[0]), aliasing.position(nest))
    writes = list(islice(later, _MAX_WRITES + 1))
    if len(writes) > _MAX_WRITES or facts.overwriter(load, writes) is None:
        return False
    facts.allow()
    return not any(facts.depends(x, load, nest) for x in writes if nest in walk.ancestors(x))
