"""How far one sweep must stay behind another, if the two are to advance together.

    for i: b[i] = a[i - 1] + a[i + 1]
    for j: a[j] = b[j]

Iteration `j` overwrites what `i = j + 1` reads, so the second loop must lag by 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.dependences.model import Access
from enzyme_mlir.ir import walk

MAX_LAG = 4


class Sweep(NamedTuple):
    ops: Sequence[ir.Operation]
    position: ir.Value
    """How far it has come: the induction variable of its loop, or a value that it stays at."""


def lag(
    facts: Dependences, source: Sweep, sink: Sweep, loop: ir.Operation, is_later: bool
) -> int | None:
    """Return by how many positions `source` may be ahead where `sink` depends on it, if by few.

    Both are in one iteration of `loop`, unless that of `sink` `is_later`.
    """
    model, found = facts.model, 0
    scope = model.scope(walk.body(loop))
    level, carrier = (scope.depth - 1, scope) if is_later else (scope.depth, None)
    x, y = (model.exact(model.of(sweep.position)) for sweep in (source, sink))

    def accesses(sweep: Sweep) -> list[Access]:
        return list({a.key: a for op in sweep.ops for a in facts.accesses_in(op)}.values())

    for a, b in product(accesses(source), accesses(sink)):
        if not (a.is_write or b.is_write) or not a.memory.may_alias(b.memory):
            continue
        view = a.base
        if view is not b.base or view.depth > level or not view.is_distinct:
            return None
        # Most subscripts are the position plus a constant.
        offsets = (
            (p - x, q - y) for p, q in zip(a.subscripts[view], b.subscripts[view], strict=True)
        )
        gaps = [
            gap for p, q in offsets if p.depth <= level and (gap := (q - p).constant) is not None
        ]
        if gaps and min(gaps) <= MAX_LAG:
            found = max(found, min(gaps))
            continue
        while facts.meet(a, b, view, level, carrier, True, (x - found, y)):
            if (found := found + 1) > MAX_LAG:
                return None
    return found
