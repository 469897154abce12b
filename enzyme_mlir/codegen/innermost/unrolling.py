"""Unrolls short loops, so that the long loop around them is an innermost one for the other stages.

    for %i, for %k = 0 to 2:              for %i:
      dx[i + k] += dy[i] * w[k]    =>       dx[i] += dy[i] * w[0];  dx[i + 1] += dy[i] * w[1]
      dw[k] += dy[i] * x[i + k]             dw[0] += dy[i] * x[i];  dw[1] += dy[i] * x[i + 1]

LLVM unrolls too, but too late to keep such sums in registers, or to spare a tape.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlir import ir

from enzyme_mlir.analysis.indices import Element, Sum
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.loop_candidates import MAX_ACCESSES, SCALAR_ACCESSES, has_only
from enzyme_mlir.analysis.reductions import accesses_in, commuting_additions
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.ir import build, remarks, rewrite, walk
from enzyme_mlir.ir.loops import inits_of

_MAX_OPS = 1000
_MAX_COORDINATES = 4


def unroll_coordinates(module: ir.Operation) -> None:
    """Unroll the loops over the coordinates of a point, in a loop over pairs of points.

    Before differentiation this saves the tape of each such loop's result, and lets the loops share
    their loads. A single loop over points is left alone, since only nests are threaded.
    """

    def is_coordinate(inner: ir.Operation) -> bool:
        users = walk.users(walk.body(inner).arguments[0])
        return _count(inner) <= _MAX_COORDINATES and all(map(Element.of, users))

    for inner in [x for loop, x in _nests(module) if _pairs_points(loop, x)]:
        if all(map(is_coordinate, inner)):
            _unroll(inner)


def unroll_windows(module: ir.Operation) -> None:
    """Unroll a small window that slides along a row and adds to it, as a filter's adjoint does."""
    functions: dict[ir.Operation, None] = {}
    for loop, inner in [x for x in _nests(module) if _slides(*x)]:
        if (function := walk.function_of(loop)) is not None:
            functions[function] = None
            _unroll(inner)
    for function in functions:
        simplify(function)
        hoist_invariants(function)


def _count(loop: ir.Operation) -> int:
    return Range.of(loop).static_count() or 0


def _pairs_points(loop: ir.Operation, inner: list[ir.Operation]) -> bool:
    """Whether the short loops also read a point that the loop around `loop` has picked."""
    outer = loop.block.owner.operation
    if outer.name != "scf.for" or Range.of(outer).is_short():
        return False
    ours, theirs = (walk.body(x).arguments[0] for x in (loop, outer))
    users = (op for x in inner for op in walk.users(walk.body(x).arguments[0]))
    return any(theirs in (operands := list(op.operands)) and ours not in operands for op in users)


def _nests(module: ir.Operation) -> Iterator[tuple[ir.Operation, list[ir.Operation]]]:
    """Yield each long loop that holds only short ones and few ops in all, with those loops."""
    sizes: dict[ir.Operation, int] = {}
    for op in walk.named(module, "scf.for", "scf.if"):
        ops = [x for block in walk.blocks(op) for x in walk.ops(block)]
        size = sum(sizes.get(x, _MAX_OPS) if len(x.regions) else 1 for x in ops)
        if op.name == "scf.if":
            sizes[op] = size
        elif Range.of(op).is_short() and not len(op.attributes):
            sizes[op] = size * max(_count(op), 1)
        elif size <= _MAX_OPS and (inner := walk.named(op, "scf.for")[:-1]):
            yield op, inner


def _slides(loop: ir.Operation, inner: list[ir.Operation]) -> bool:
    accesses, iv = accesses_in(loop), walk.body(loop).arguments[0]
    if not has_only(loop, SCALAR_ACCESSES):
        return False
    around = ([x for x in walk.around(op, loop) if x in inner] for op in accesses)
    if sum(math.prod(map(_count, x)) for x in around) > MAX_ACCESSES:
        return False
    short = {walk.body(x).arguments[0] for x in inner}
    columns = (x for addition in commuting_additions(loop) for x in addition.element.indices[-1:])
    return any((iv, 1) in x.terms and short & dict(x.terms).keys() for x in map(Sum.of, columns))


def _unroll(loops: list[ir.Operation]) -> None:
    for loop in loops:
        remarks.on_loop(loop, "unrolled completely")
        bounds, carries = Range.of(loop), inits_of(loop)
        with build.before(loop):
            lower, step = (walk.constant_int(x) or 0 for x in (bounds.lower, bounds.step))
            for k in range(_count(loop)):
                iv = build.constant(lower + k * step, bounds.lower.type)
                carries = rewrite.clone_block(walk.body(loop), [iv, *carries])
        rewrite.replace(loop, carries)
