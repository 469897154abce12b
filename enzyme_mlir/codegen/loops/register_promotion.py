"""Register promotion: an element that an innermost loop never leaves is accessed outside it.

    for %j                             %a = a[i, k]
      d[i, k] += d[i, j] * a[k, j]     %sum = for %j
      d[k, j] += d[i, j] * a[i, k]  =>   %sum += d[i, j] * a[k, j]
                                         d[k, j] += d[i, j] * %a
                                       d[i, k] += %sum

The adjoint of any load that a loop repeats is such a sum, which in memory stops LLVM's vectorizer.
LLVM moves a load itself, but not past a store to the same buffer, as in a factorization or a sweep.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.analysis.joins import LOOPS, Range
from enzyme_mlir.analysis.reductions import SUM, Update, accesses_in, commuting_additions
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, rewrite, types, walk

_MAX_ACCESSES = 64


def promote_to_registers(module: ir.Operation) -> None:
    for facts, loops in by_function(module, filter(_is_candidate, walk.named(module, "scf.for"))):
        for loop, loads, sums in [(x, _loads(facts, x), _sums(facts, x)) for x in loops]:
            # In code that cannot run, even the load of a sum meets no store.
            for load in (x for x in loads if all(x != update.load for update in sums)):
                _hoist(load, loop)
            if sums:
                _carry(sums, loop)


def _is_candidate(loop: ir.Operation) -> bool:
    """Whether this is a long innermost loop that only computes, loads and stores."""
    if Range.of(loop).is_short() or walk.named(loop, *LOOPS)[:-1]:
        return False
    names = [op.name for op in accesses_in(loop)]
    return (
        len(names) <= _MAX_ACCESSES
        and set(names) <= {*behaviour.LOADS, *behaviour.STORES, "cf.assert"}
        and any(_is_fixed(op, loop) for op in walk.named(loop, *behaviour.LOADS))
    )


def _is_fixed(load: ir.Operation, loop: ir.Operation) -> bool:
    """Whether every iteration loads, and from the same place."""
    return load.block == walk.body(loop) and not any(is_inside(x, loop) for x in load.operands)


def _loads(facts: Dependences, loop: ir.Operation) -> list[ir.Operation]:
    """Return the fixed loads that only their subscripts tell from the loop's stores."""
    stores, memory = walk.named(loop, *behaviour.STORES), facts.aliasing.memory
    written = {memory(store.operands[1]) for store in stores}
    loads = walk.named(loop, *behaviour.LOADS)
    return [
        load
        for load in ([] if walk.named(loop, "cf.assert") else filter(Element.of, loads))
        if _is_fixed(load, loop)
        and isinstance(types.element(load.result.type), ir.FloatType)
        and simd.fits(load.result.type)
        and memory(load.operands[0]) in written
        and _meets_none(facts, load, stores, loop)
    ]


def _sums(facts: Dependences, loop: ir.Operation) -> list[Update]:
    """Return the additions to a fixed element that the loop meets with other additions at most."""
    additions = commuting_additions(loop)
    commuting = {op for x in additions for op in (x.load, x.store)}
    others = [x for x in accesses_in(loop) if x not in commuting and x.name != "cf.assert"]
    return [
        x
        for x in additions
        if _is_fixed(x.load, loop)
        and list(x.store.operands)[1:] == list(x.load.operands)
        and not types.is_dynamic(x.load.result.type)
        and _meets_none(facts, x.store, others, loop)
    ]


def _meets_none(
    facts: Dependences, op: ir.Operation, others: Iterable[ir.Operation], loop: ir.Operation
) -> bool:
    facts.allow()
    return not any(facts.depends(op, x, loop) or facts.depends(x, op, loop) for x in others)


def _runs(loop: ir.Operation) -> ir.Value:
    """Build whether there is an iteration. If not, the element need not exist."""
    bounds = Range.of(loop)
    return build.cmpi("ult" if bounds.unsigned else "slt", bounds.lower, bounds.upper)


def _hoist(load: ir.Operation, loop: ir.Operation) -> None:
    load.move_before(loop)
    with build.before(load):
        runs, type_ = _runs(loop), load.result.type
    rewrite.make_conditional(load, runs, True, lambda: [build.constant(0, type_)])


def _carry(sums: Sequence[Update], loop: ir.Operation) -> None:
    with build.before(loop):
        runs, starts = _runs(loop), [SUM.identity(x.load.result.type) for x in sums]
    loop = rewrite.rebuild(loop, [*loop.operands, *starts], [x.type for x in starts])
    body, end = walk.body(loop), walk.terminator(walk.body(loop))
    rewrite.rebuild(end, [*end.operands, *(x.step.op.result for x in sums)])
    with build.after(loop), build.at_start(walk.body(build.if_else(runs, list))):
        for x, total in zip(sums, list(loop.results)[-len(sums) :], strict=True):
            carry = body.add_argument(total.type, x.load.location)
            x.load.result.replace_all_uses_with(carry)
            rewrite.move_here(x.load)
            flags = walk.attributes(x.step.op)
            x.store.operands[0] = build.value(SUM.name, [x.load.result, total], total.type, flags)
            rewrite.move_here(x.store)
