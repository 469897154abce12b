"""Loop distribution: the order in which pieces of a nest can run, and the phases of a plan.

    for i                               for i: b[i] = f(a[i])
      b[i] = f(a[i])             =>     for i: c[i] = c[i - 1] + b[i]
      c[i] = c[i - 1] + b[i]

Pieces that depend on one another in a cycle stay in the same loops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences.loop_tree import Loop, fresh_symbol
from enzyme_mlir.analysis.dependences.relations import Bounds, Piece, Relations
from enzyme_mlir.analysis.polynomials import Polynomial


@dataclass(frozen=True)
class Loops:
    """Pieces that run in their loops, in the order that they had."""

    pieces: list[Piece]


@dataclass(frozen=True)
class Interchanged:
    """Pieces in the same two loops, of which the outer one is to be inside."""

    pieces: list[Piece]


@dataclass(frozen=True)
class Box:
    """A piece of a contraction, in which no bound depends on an index."""

    piece: Piece


@dataclass(frozen=True)
class Blocks:
    """The `phases`, once for each `block` of the `whole` range of a loop."""

    loop: Loop
    whole: Bounds
    block: Bounds
    has_edges: bool
    phases: list[Phase]


Phase = Loops | Interchanged | Box | Blocks


def any_block() -> Bounds:
    return Bounds((Polynomial.of(fresh_symbol()),), (Polynomial.of(fresh_symbol()),))


def boxes_in(phases: Sequence[Phase]) -> Iterator[Box]:
    for phase in phases:
        yield from boxes_in(phase.phases) if isinstance(phase, Blocks) else ()
        yield from [phase] if isinstance(phase, Box) else ()


def components(
    pieces: Sequence[Piece], relations: Relations, waits: Callable[[list[Piece]], bool]
) -> Iterator[list[Piece]]:
    """Yield the strongly connected components of the dependences, in an order that keeps those.

    One that `waits` comes when no other can.
    """
    needs = {b: [a for a in pieces if a != b and relations.precedes(a, b)] for b in pieces}
    reach, left = {x: set(post_order([x], needs.__getitem__)) for x in pieces}, list(pieces)
    while left:
        cycles = ([y for y in left if y in reach[x] and x in reach[y]] for x in left)
        ready = [x for x in cycles if reach[x[0]].intersection(left) == set(x)]
        yield (chosen := min(ready, key=waits))
        left = [x for x in left if x not in chosen]
