"""Turns the loops that stand for parallel ones back into `scf.parallel`, where that is safe.

The transforms see only sequential loops. A tangent touches memory as its primal does, so it may run
in parallel too. An adjoint adds into the shadows of what its primal read, and trips may share those
cells, so it needs proof that they don't. A loop that cannot be proved safe stays sequential.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.joins import PARALLEL_MARK, joins
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.transforms.workspace import Workspace

_COMBINERS = frozenset(
    f"arith.{name}"
    for name in "addf addi mulf muli maximumf minimumf maxnumf minnumf maxsi minsi".split()
)


def adjoint_mark() -> ir.Attribute:
    """Return the value of `PARALLEL_MARK` on the adjoint of a parallel loop."""
    return ir.StringAttr.get("adjoint")


def restore_parallel_loops(workspace: Workspace, functions: Sequence[ir.Operation]) -> None:
    safe = []
    for function in functions:
        marked = [x for x in walk.named(function, "scf.for") if PARALLEL_MARK in x.attributes]
        if marked:
            aliasing = workspace.aliasing.of(function)
            safe += [loop for loop in marked if _is_safe(aliasing, loop)]
        for loop in marked:
            del loop.attributes[PARALLEL_MARK]
    for loop in safe:
        _rebuild(loop)


def _is_safe(aliasing: Aliasing, loop: ir.Operation) -> bool:
    effects = aliasing.effects(loop)
    if loop.operands[0].type != types.index() or "unsignedCmp" in loop.attributes:
        return False
    if effects.opaque or any(op is None for op in _combiners(loop)):
        return False
    if any(types.is_stack(x.type) for memory in effects.writes for x in memory.values):
        return False
    if loop.attributes[PARALLEL_MARK] != adjoint_mark():
        return True
    accesses = [(op, aliasing.own_effects(op)) for op in walk.nested(loop)]
    for memory in effects.writes:
        sharing = [op for op, x in accesses if any(map(memory.may_alias, x.reads | x.writes))]
        places = [_places(op, loop) for op in sharing]
        if not set.intersection(*places):
            return False
    return True


def _combiners(loop: ir.Operation) -> list[ir.Operation | None]:
    """Return, for each carry, the op that makes it a reduction, or None if it is not one."""
    found: list[ir.Operation | None] = []
    for join in joins(loop):
        carry, result = join.targets[0], join.sources[1].value
        op = walk.definer(result)
        is_reduction = (
            op is not None
            and op.name in _COMBINERS
            and op.block == walk.body(loop)
            and not types.is_tensor(carry.type)
            and walk.users(carry) == [op]
            and len(walk.users(result)) == 1
        )
        found.append(op if is_reduction else None)
    return found


def _places(op: ir.Operation, loop: ir.Operation) -> set[tuple[ir.Value, int, ir.Value]]:
    """Return each buffer, axis and index of this access that no two trips have in common."""
    if op.name in ("memref.load", "enzyme.read"):
        buffer, *indices = op.operands
    elif op.name in ("memref.store", "enzyme.write"):
        _, buffer, *indices = op.operands
    else:
        return set()
    if not _is_invariant(buffer, loop):
        return set()
    axes = enumerate(reversed(indices))
    return {(buffer, axis, index) for axis, index in axes if _is_injective(index, loop)}


def _is_invariant(value: ir.Value, loop: ir.Operation) -> bool:
    owner = walk.block_of(value).owner.operation
    if owner != loop and loop not in walk.ancestors(owner):
        return True
    op = walk.definer(value)
    if op is None or len(op.regions) or not behaviour.is_pure(op):
        return False
    return all(_is_invariant(operand, loop) for operand in op.operands)


def _is_injective(index: ir.Value, loop: ir.Operation) -> bool:
    op = walk.definer(index)
    if op is None:
        return index == walk.body(loop).arguments[0]
    if op.name not in ("arith.addi", "arith.subi", "arith.muli"):
        return False
    for varying, fixed in (op.operands, reversed(op.operands)):
        harmless = walk.constant_int(fixed) if op.name == "arith.muli" else _is_invariant(fixed, loop)
        if harmless and _is_injective(varying, loop):
            return True
    return False


def _rebuild(loop: ir.Operation) -> None:
    body, count = walk.body(loop), len(loop.results)
    combiners = [op for op in _combiners(loop) if op is not None]
    attributes = {name: x for name, x in loop.attributes.items() if name.startswith("enzyme.")}
    attributes.update(build.segment_sizes(1, 1, 1, count))
    with build.before(loop):
        made = build.op("scf.parallel", list(loop.operands), loop.results.types, attributes, 1)
    build.move_regions(loop, made)
    end = walk.terminator(body)
    terms = [
        op.operands[op.operands[0] == carry]
        for op, carry in zip(combiners, list(body.arguments)[1:], strict=True)
    ]
    with build.before(end):
        reduce = build.op("scf.reduce", terms, regions=count)
    end.erase()
    for region, combiner in enumerate(combiners):
        block = build.block(reduce, [combiner.result.type] * 2, region)
        block.append(combiner)
        for position, argument in enumerate(block.arguments):
            combiner.operands[position] = argument
        with ir.InsertionPoint(block), combiner.location:
            build.op("scf.reduce.return", [combiner.result])
        body.erase_argument(1)
    rewrite.replace(loop, list(made.results))
