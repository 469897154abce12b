"""Loop-invariant code motion for StableHLO, which neither MLIR nor XLA does on the CPU.

    scf.for {                              %s = exponential %w
      %s = exponential %w          ==>     scf.for {
      %y = multiply %s, %x }                 %y = multiply %s, %x }

Before reverse mode, that also keeps the invariant off the tape, and its adjoint out of the loop.
"""

from __future__ import annotations

import math

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.dialect.marks import ADDITIVE
from enzyme_mlir.ir import build, hlo, rewrite, types, walk

_FUSED = frozenset(f"stablehlo.{name}" for name in "broadcast_in_dim constant iota reshape".split())
"""These cost nothing where they are used. Outside the loop they would take memory."""
_MAX_FOLDED = 16
_MAX_DEPTH = 6


def hoist_from(loop: ir.Operation) -> None:
    """Hoist from an `scf.for`, if it is known to run."""
    if not (Range.of(loop).static_count() and hlo.holds_hlo(loop)):
        return
    body, sources = walk.body(loop), dict[ir.Operation, list[ir.Operation]]()
    for op in walk.ops(body)[:-1]:
        inside = [walk.definer(x) for x in walk.inputs(op) if walk.block_of(x) == body]
        if all(x in sources for x in inside) and all(map(_can_move, walk.nested(op))):
            sources[op] = list(filter(None, inside))
    wanted, outside = [op for op in sources if op.name not in _FUSED], rewrite.ValueMap()
    with build.before(loop):
        for op in post_order(wanted, sources.__getitem__):
            if op.name in _FUSED:
                rewrite.clone(op, outside)
            else:
                rewrite.substitute(op, outside)
                rewrite.move_here(op)


def _can_move(op: ir.Operation) -> bool:
    """Outside the loop, an op gets the sum of its adjoints, which is taken in its own precision."""
    if op.name == "stablehlo.custom_call" and ADDITIVE not in op.attributes:
        return False
    if op.name == "stablehlo.convert" and types.is_differentiable(op.operands[0].type):
        before, after = (types.byte_size(hlo.element_type(x)) for x in (op.operands[0], op.result))
        return (after or 0) >= (before or 0)
    return behaviour.is_pure(op)


def follows_from_constants(value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether `value` is a few numbers that XLA can compute beforehand, as a window's start is."""
    op = walk.definer(value)
    if op is None or not depth or math.prod(hlo.shape(value)) > _MAX_FOLDED:
        return False
    is_plain = hlo.is_hlo(op) and behaviour.is_speculatable(op) and len(op.results) == 1
    return is_plain and all(follows_from_constants(x, depth - 1) for x in walk.inputs(op))


def sink_constants(function: ir.Operation) -> None:
    """XLA would carry such a value through a loop, and so index at run time where it need not."""
    for loop in walk.named(function, "stablehlo.while"):
        body = walk.body(loop, 1)
        known = [x for x in walk.captured(loop) if follows_from_constants(x)]
        ops, copies = walk.ops(body), rewrite.ValueMap()
        with build.at_start(body):
            for value in post_order(known, lambda x: walk.inputs(x.owner.operation)):
                rewrite.clone(value.owner.operation, copies)
        for op in ops if copies else ():
            rewrite.substitute(op, copies)
