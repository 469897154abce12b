"""Predictive commoning: what one iteration stores and the next loads stays in a register.

    for %j                           for %j, %left = a[0]
      a[j] = f(a[j - 1])      =>       a[j] = f(%left)
                                       yield a[j]

Recurrences, dynamic programs and the adjoints of stencils do that. Through memory each iteration
waits for the store of the last, and for much longer once LLVM has paired neighbouring elements.
If the loop only adds to the elements, it is left with no dependence, and runs on vectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.model import slope
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.analysis.loop_candidates import SCALAR_ACCESSES, has_only, row_loops
from enzyme_mlir.analysis.reductions import accesses_in, commuting_additions
from enzyme_mlir.autodiff.iterations import slice_of
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.codegen.adjoints.rolling_window import MAX_SPAN, Chain, carry
from enzyme_mlir.ir import remarks, types, walk


def predictive_commoning(module: ir.Operation) -> None:
    for facts, loops in by_function(filter(_revisits, row_loops(module))):
        if plans := [(x, chains) for x in loops if (chains := list(_chains(facts, x)))]:
            for loop, chains in plans:
                remarks.on_loop(loop, "keeps in registers what its next iterations load")
                reduce(carry, chains, loop)
            simplify(facts.aliasing.function)


def _revisits(loop: ir.Operation) -> bool:
    """Whether a loop of scalars reaches a buffer that it stores to by several subscripts."""
    if not has_only(loop, SCALAR_ACCESSES):
        return False
    accesses = accesses_in(loop)
    stored = {op.operands[1] for op in accesses if op.name in behaviour.STORES}
    places = {(x.buffer, *x.indices) for x in filter(None, map(Element.of, accesses))}
    return sum(buffer in stored for buffer, *_ in places) > len(stored)


def _chains(facts: Dependences, loop: ir.Operation) -> Iterator[Chain]:
    lines: dict[object, dict[ir.Operation, int]] = {}
    for op in walk.ops(walk.body(loop)):
        if op.name in SCALAR_ACCESSES and (place := _place(facts, op, loop)) is not None:
            lines.setdefault(place[0], {})[op] = place[1]
    adding = {op for x in commuting_additions(loop) for op in (x.load, x.store)}
    for line in lines.values():
        last = min(line.values())
        chain = Chain({op: x - last for op, x in line.items()}, adding.issuperset(line))
        loads, stores = chain.positions(behaviour.LOADS), chain.positions(behaviour.STORES)
        if not (loads and stores and min(loads) < max(stores) and chain.span <= MAX_SPAN):
            continue
        name = next(iter(facts.model.accesses(next(iter(line)))[0].subscripts))
        own = adding if chain.only_adds else line
        others = [op for op in accesses_in(loop) if op not in own]
        if (chain.only_adds or name.is_injective) and facts.are_apart(line, others, loop):
            yield chain


def _place(facts: Dependences, op: ir.Operation, loop: ir.Operation) -> tuple[object, int] | None:
    """Return the line along which an access moves, and how many iterations it is along that."""
    element, scope = Element.of(op), facts.model.scope(walk.body(loop))
    assert element is not None
    type_, iv = types.element(element.buffer.type), walk.body(loop).arguments[0]
    sources = [walk.definer(x) for x in slice_of(element.indices, loop) if x != iv]
    if not all(x and behaviour.is_pure(x) and not len(x.regions) for x in sources):
        return None
    if is_inside(element.buffer, loop) or not isinstance(type_, ir.FloatType):
        return None
    subscripts = [facts.model.exact(facts.model.of(x)) for x in element.indices]
    slopes = [slope(x, scope.depth - 1, scope) for x in subscripts]
    moves = [(x, k) for x, k in zip(subscripts, slopes, strict=True) if k is not None]
    if None in slopes or not any(slopes):
        return None
    position = next(x.offset // k for x, k in moves if k)
    return (element.buffer, *(x - k * position for x, k in moves)), position
