"""Passes the elements that neighbouring iterations share from one to the next, in carries.

    for %j                        %next = for %j, %carry = 0
      d[j]     += a(j)      =>      d[j] += a(j) + %carry
      d[j + 1] += b(j)              yield b(j)
                                  d[n] += %next

If the loop also reads or overwrites the elements, the carries hold their values instead.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.reductions import SUM
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.iterations import in_iterations
from enzyme_mlir.ir import buffers, build, rewrite, walk
from enzyme_mlir.ir.loops import add_carries, also_yield, inits_of, restrict

MAX_SPAN = 8


@dataclass(frozen=True)
class Chain:
    """Accesses that reach the same elements, a few iterations apart."""

    ahead: dict[ir.Operation, int]
    """For each, how many iterations before the last of them it reaches an element. Those with one
    number are in the order of the loop."""
    only_adds: bool

    @property
    def span(self) -> int:
        return max(self.ahead.values())

    @property
    def type(self) -> ir.Type:
        return next(op.result.type for op in self.ahead if op.name in behaviour.LOADS)

    def positions(self, names: Collection[str]) -> set[int]:
        return {x for op, x in self.ahead.items() if op.name in names}


def carry(loop: ir.Operation, chain: Chain) -> ir.Operation:
    """Carry a window of the chain's elements, or of what is yet to be added to them.

    Return the loop that replaces `loop`.
    """
    bounds, stored, type_ = Range.of(loop), sorted(chain.positions(behaviour.STORES)), chain.type
    with build.before(loop):
        nothing = [SUM.identity(type_)] * chain.span
    loop, carries = add_carries(loop, nothing)
    last = Element.of(min(chain.ahead, key=chain.ahead.__getitem__))
    assert last is not None

    def place(iv: ir.Value, position: int) -> tuple[ir.Value, list[ir.Value]]:
        iteration = build.arith("addi", iv, position)
        buffer, *indices = in_iterations([last.buffer, *last.indices], [loop], [iteration])
        return buffer, indices

    def fill() -> list[ir.Value]:
        return [buffers.fetch(*place(bounds.lower, x), type_) for x in range(chain.span)]

    def flush(value: ir.Value, iv: ir.Value, position: int) -> list[ir.Value]:
        at = place(iv, position)
        if chain.only_adds:
            value = Algebra().plus(buffers.fetch(*at, type_), value)
        buffers.write(value, *at)
        return []

    def runs(least: int) -> ir.Value:
        return build.cmpi("uge", build.index(bounds.count()), least)

    if not chain.only_adds:
        with build.before(loop):
            first = build.if_else(runs(1), fill, nothing.copy).results
        restrict(loop, inits=[*inits_of(loop)[: -chain.span], *first])
    body, window = walk.body(loop), dict(enumerate(carries))
    for op, position in chain.ahead.items():
        if op.name in behaviour.STORES:
            window[position] = op.operands[0]
            op.erase()
        elif position in window or chain.only_adds:
            rewrite.replace(op, [window.get(position, nothing[0])])
        else:
            window[position] = op.result
    with build.before(walk.terminator(body)):
        flush(window[stored[0]], body.arguments[0], stored[0])
    left = also_yield(loop, [window[x + 1] for x in range(chain.span)])
    with build.after(loop):
        for x in range(stored[0], stored[-1]):
            # After few iterations, an element between two of the chain's may have met neither.
            is_written = runs(min(y for y in stored if y > x) - x)
            build.if_else(is_written, partial(flush, left[x], bounds.upper, x))
    return loop
