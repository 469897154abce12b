"""The adjoint of a call that is marked to be computed again, of which only the operands are kept.

    %y = call @f(%x) {enzyme.recompute}          %y, %saved = call @f.recording(%x)
                                          ==>    ...
                                                 %dx = call @f.gradient(%x, %saved, %dy)
                                                           {enzyme.recompute, enzyme.barrier}

The callee may pass values through the custom call `SAVED`. Those are kept too, with an axis for
each loop around them, and the gradient reads them instead of computing them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.joins import Range, static_count
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo.custom_calls import TARGETS, Target
from enzyme_mlir.autodiff.tidy.simplify import tidy_unknown_ops
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.dialect.marks import BARRIER, RECOMPUTE
from enzyme_mlir.ir import buffers, build, hlo, rewrite, types, walk

SAVED = "enzyme.saved"
"""Gives the value of its last operand, and the derivative of its first."""


def _saved_reverse(r: Reverse, op: ir.Operation) -> None:
    r.add(op.operands[0], r.take(op.result))
    r.replace_primal(op, list(op.operands)[-1:])


TARGETS[SAVED] = Target(Forward.linear, _saved_reverse, lambda b, op: b.retype(op.results))


def reverse(r: Reverse, call: ir.Operation) -> None:
    level = r.discards.highest(call.results) and r.level_of_seeds(call)
    operands, count = list(call.operands), len(call.results)
    seeds = {i: x for i, x in enumerate(map(r.take, call.results)) if x is not None}
    if not seeds:
        return
    recording, replaying = r.workspace.once(_versions, r.callee(call))
    with r.augmented():
        found = list(build.call(recording, operands).results)
    r.replace_primal(call, found[:count])
    marks = Marks(r.activity.marks_of(call).arguments, tuple(seeds))
    active = [operands[i] for i in marks.arguments]
    gradient = r.mode.combined(replaying, marks, level)
    r.mode.last_steps.append(partial(_read_saved, gradient))
    kinds = [*call.results.types, *(x.type for x in active)]
    again = build.call(gradient, [*operands, *found[count:], *seeds.values()], kinds)
    for name in ("no_inline", RECOMPUTE):
        again.attributes[name] = call.attributes[name]
    again.attributes[BARRIER] = call.attributes[RECOMPUTE]
    r.add_all(active, list(again.results)[count:])


def _saved(function: ir.Operation) -> Iterator[tuple[ir.Operation, list[int], list[ir.Value]]]:
    """Yield the marked ops that run a known number of times, with their trip counts.

    The iterations of the loops around each are built before it.
    """
    for op in hlo.custom_calls(function, SAVED):
        loops = [x for x in walk.around(op, function)[::-1] if x.name != "scf.if"]
        counts = [static_count(x) or 0 for x in loops]
        if all(counts):
            with build.before(op):
                place = [Range.of(x).iteration(walk.body(x).arguments[0]) for x in loops]
            yield op, counts, place


def _versions(workspace: Workspace, callee: ir.Operation) -> tuple[ir.Operation, ir.Operation]:
    """Return a function that also returns the values to save, and one that also takes them."""
    recording, replaying = (workspace.copy(callee, role) for role in ("recording", "replaying"))
    for op, counts, place in _saved(recording):
        with build.at_start(entry := walk.body(recording)):
            tape = buffers.allocate_lanes(hlo.shape(op.result), counts, hlo.element_type(op.result))
        with build.before(op):
            buffers.write(op.operands[0], tape, place)
        with build.before(end := walk.terminator(entry)):
            rewrite.rebuild(end, [*end.operands, buffers.read(behaviour.viewed(tape))])
        rewrite.replace(op, [op.operands[0]])
    for op, counts, place in _saved(replaying):
        extents = hlo.shape(op.result)
        kind = types.tensor([*counts, *extents], hlo.element_type(op.result))
        tape = walk.body(replaying).add_argument(kind, op.location)
        with build.before(op):
            indices, kind = (
                [*place, *[build.index(0)] * len(extents)],
                types.tensor([], types.index()),
            )
            starts = [build.value("tensor.from_elements", [x], kind) for x in indices]
            row = hlo.dynamic_slice(tape, starts, [1] * len(counts) + extents) if counts else tape
            saved = hlo.reshape(row, extents)
        rewrite.rebuild(op, [op.operands[0], saved])
    for function in (recording, replaying):
        rewrite.refresh_signature(function)
    return recording, replaying


def _read_saved(function: ir.Operation) -> None:
    """Finish a gradient, whose rule has not come to the saved values that have no adjoint."""
    for op in hlo.custom_calls(function, SAVED):
        if len(op.operands) > 1:
            rewrite.replace(op, [op.operands[1]])


def inline_recomputed(module: ir.Operation, function: ir.Operation) -> None:
    """Inline the calls in a function that nothing will differentiate.

    A barrier keeps XLA from merging a second computation with the first, or from starting it
    before its seeds are there. It holds on to no operand that is not needed.
    """
    symbols = symbols_of(module)

    def callee(call: ir.Operation) -> ir.Operation:
        return symbols[walk.text(call, "callee")]

    for call in walk.named(module, "func.call"):
        if hlo.integer(call, BARRIER) and len(call.operands):
            with build.before(call):
                rewrite.rebuild(call, list(_barrier(list(call.operands)).results))
    inline_calls(function, callee, math.inf)
    for op in hlo.custom_calls(function, SAVED):
        rewrite.replace(op, [op.operands[0]])
    tidy_unknown_ops(function)
    while _narrow_barriers(function):
        tidy_unknown_ops(function)


def _barrier(values: list[ir.Value]) -> ir.Operation:
    kinds, marks = [x.type for x in values], {BARRIER: ir.UnitAttr.get()}
    return build.op("stablehlo.optimization_barrier", values, kinds, marks)


def _narrow_barriers(function: ir.Operation) -> bool:
    changed = False
    for op in walk.named(function, "stablehlo.optimization_barrier"):
        used = [i for i, x in enumerate(op.results) if walk.is_used(x)]
        if BARRIER in op.attributes and len(used) < len(op.results):
            with build.before(op):
                passed = dict(
                    zip(used, _barrier([op.operands[i] for i in used]).results, strict=True)
                )
            rewrite.replace(op, [passed.get(i, x) for i, x in enumerate(op.operands)])
            changed = True
    return changed
