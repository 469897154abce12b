"""Register promotion: an element that an innermost loop never leaves is accessed outside it.

    for %j                             %a = a[i, k]
      d[i, k] += d[i, j] * a[k, j]     %sum = for %j
      d[k, j] += d[i, j] * a[i, k]  =>   %sum += d[i, j] * a[k, j]
                                         d[k, j] += d[i, j] * %a
                                       d[i, k] += %sum

The adjoint of any load that a loop repeats is such a sum, which in memory stops LLVM's vectorizer.
LLVM moves any other access itself, but not past a store to the same buffer, as in a factorization,
a sweep or the adjoint of a dynamic program.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.indices import Element, is_inside, loads_integers
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.loop_candidates import ELEMENT_ACCESSES, has_only, innermost_loops
from enzyme_mlir.analysis.reductions import SUM, Update, accesses_in, additions_in
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.loops import add_carries, also_yield


def promote_to_registers(module: ir.Operation) -> None:
    for facts, loops in by_function(filter(_has_fixed_load, innermost_loops(module))):
        for loop, elements, sums in [(x, _elements(facts, x), _sums(facts, x)) for x in loops]:
            summed = {x.load for x in sums}
            for accesses in filter(summed.isdisjoint, elements):
                loop = _keep(accesses, loop)
            if sums:
                _carry(sums, loop)


def _has_fixed_load(loop: ir.Operation) -> bool:
    """LLVM unrolls a short loop, and merges its accesses unless subscripts come from memory."""
    return (
        (not Range.of(loop).is_short() or loads_integers(loop))
        and has_only(loop, (*ELEMENT_ACCESSES, "cf.assert"))
        and any(_is_fixed(op, loop) for op in walk.named(loop, *behaviour.LOADS))
    )


def _is_fixed(op: ir.Operation, loop: ir.Operation) -> bool:
    """Whether every iteration makes an access, and to the same place."""
    return op.block == walk.body(loop) and not any(is_inside(x, loop) for x in _place(op))


def _place(op: ir.Operation) -> tuple[ir.Value, ...]:
    return tuple(op.operands)[op.name in behaviour.STORES :]


def _elements(facts: Dependences, loop: ir.Operation) -> list[list[ir.Operation]]:
    """Return the accesses to each fixed element that only its subscripts tell from other stores."""
    accesses, memory = accesses_in(loop), facts.aliasing.memory
    places: dict[object, list[ir.Operation]] = {}
    for op in accesses if all(map(Element.of, accesses)) else ():
        if _is_fixed(op, loop):
            places.setdefault(_place(op), []).append(op)

    def is_promotable(own: list[ir.Operation]) -> bool:
        first, others = own[0], [op for op in accesses if op not in own]
        written = {memory(op.operands[1]) for op in others if op.name in behaviour.STORES}
        return (
            first.name in behaviour.LOADS
            and isinstance(types.element(first.result.type), ir.FloatType)
            and simd.fits(first.result.type)
            and memory(first.operands[0]) in written
            and facts.are_apart(own, others, loop)
        )

    return list(filter(is_promotable, places.values()))


def _sums(facts: Dependences, loop: ir.Operation) -> list[Update]:
    """Return the additions to a fixed element that the loop meets with other additions at most."""
    additions = [x for x in additions_in(loop) if not facts.is_interrupted(x)]
    commuting = {op for x in additions for op in (x.load, x.store)}
    others = [x for x in accesses_in(loop) if x not in commuting and x.name != "cf.assert"]
    return [
        x
        for x in additions
        if _is_fixed(x.load, loop)
        and _place(x.store) == _place(x.load)
        and not types.is_dynamic(x.load.result.type)
        and facts.are_apart([x.store], others, loop)
    ]


def _runs(loop: ir.Operation) -> ir.Value:
    """Build whether there is an iteration. If not, the element need not exist."""
    bounds = Range.of(loop)
    return build.cmpi("ult" if bounds.unsigned else "slt", bounds.lower, bounds.upper)


def _keep(accesses: Sequence[ir.Operation], loop: ir.Operation) -> ir.Operation:
    """Load an element before `loop`, and store it afterwards if that does. Return the loop."""
    load, *rest = accesses
    load.move_before(loop)
    with build.before(load):
        runs, type_ = _runs(loop), load.result.type
    held, stores = load.result, [op for op in rest if op.name in behaviour.STORES]
    if stores:
        uses = rewrite.uses_of(load)
        loop, (held,) = add_carries(loop, [load.result])
        rewrite.redirect(uses, [held])
    for op in rest:
        if op in stores:
            held = op.operands[0]
        else:
            op.result.replace_all_uses_with(held)
    if stores:
        (last,) = also_yield(loop, [held])
        with build.after(loop), build.at_start(walk.body(build.if_else(runs, list))):
            buffers.write(last, load.operands[0], _place(load)[1:])
    for op in rest:
        op.erase()
    rewrite.make_conditional(load, runs, True, lambda: [build.constant(0, type_)])
    return loop


def _carry(sums: Sequence[Update], loop: ir.Operation) -> None:
    with build.before(loop):
        runs, starts = _runs(loop), [SUM.identity(x.load.result.type) for x in sums]
    loop, carries = add_carries(loop, starts)
    totals = also_yield(loop, [x.step.op.result for x in sums])
    with build.after(loop), build.at_start(walk.body(build.if_else(runs, list))):
        for x, carry, total in zip(sums, carries, totals, strict=True):
            x.load.result.replace_all_uses_with(carry)
            rewrite.move_here(x.load)
            flags = walk.attributes(x.step.op)
            x.store.operands[0] = build.value(SUM.name, [x.load.result, total], total.type, flags)
            rewrite.move_here(x.store)
