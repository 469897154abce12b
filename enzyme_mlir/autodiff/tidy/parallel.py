"""Turns the loops that stand for parallel ones back into `scf.parallel`, where that is safe.

The transforms see only sequential loops. A tangent touches memory as its primal does, so it may run
in parallel too. An adjoint adds into the shadows of what its primal read, and iterations may share
those elements, so it needs proof that they don't. A loop that cannot be proved safe stays
sequential.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import PARALLEL_MARK, reduction_of
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import build, rewrite, types, walk

_COMBINERS = frozenset(
    f"arith.{name}"
    for name in "addf addi mulf muli maximumf minimumf maxnumf minnumf maxsi minsi".split()
)


def adjoint_mark() -> ir.Attribute:
    """Return the value of `PARALLEL_MARK` on the adjoint of a parallel loop."""
    return ir.StringAttr.get("adjoint")


def unproved_mark() -> ir.Attribute:
    """Return the value of `PARALLEL_MARK` on a loop whose iterations may share any element."""
    return ir.StringAttr.get("unproved")


def is_independent(loop: ir.Operation) -> bool:
    """Whether the iterations of a marked loop are known to share no element that one of them
    writes.
    """
    return isinstance(loop.attributes[PARALLEL_MARK], ir.UnitAttr)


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
    if effects.opaque or len(_combiners(loop)) != len(loop.results):
        return False
    if any(types.is_stack(x.type) for memory in effects.writes for x in memory.values):
        return False
    if is_independent(loop):
        return True
    accesses = [(op, aliasing.own_effects(op)) for op in walk.nested(loop)]
    for memory in effects.writes:
        sharing = [op for op, x in accesses if any(map(memory.may_alias, x.reads | x.writes))]
        places = [
            element.private_axes(loop) if element else set() for element in map(Element.of, sharing)
        ]
        if not set.intersection(*places):
            return False
    return True


def _combiners(loop: ir.Operation) -> list[ir.Operation]:
    """Return the ops that make carries of `loop` reductions, for those carries that are."""
    found = (reduction_of(loop, position) for position in range(len(loop.results)))
    return [x for x in found if x and x.name in _COMBINERS and not types.is_tensor(x.result.type)]


def _rebuild(loop: ir.Operation) -> None:
    body, count = walk.body(loop), len(loop.results)
    combiners = _combiners(loop)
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
