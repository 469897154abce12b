"""Finds the sweeps of a time step, and the skew that lets them advance together.

    for t                                     position + 2 t + 0
      for i: b[i] = a[i - 1] + a[i + 1]
      for i: a[i] = b[i - 1] + b[i + 1]       position + 2 t + 1

With these offsets, no iteration depends on one whose position is further on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.dependences.lags import Sweep, lag
from enzyme_mlir.analysis.indices import is_invariant
from enzyme_mlir.analysis.joins import LOOPS, Range, controls
from enzyme_mlir.ir import walk

_MAX_SWEEPS = 12

_Group = list[ir.Operation]


@dataclass(frozen=True)
class Skew:
    sweeps: Sequence[Sweep]
    offsets: Sequence[int]
    per_step: int


def skews_of(loop: ir.Operation, facts: Dependences) -> list[Skew]:
    """Return that of the loops just inside `loop`, if any, and then that of the loops in those."""
    groups = _groups(walk.body(loop))
    facts.allow()
    sweeps = _sweeps(groups, loop, facts) if 0 < len(groups) <= _MAX_SWEEPS else None
    if sweeps is None or (outer := _skew(sweeps, loop, facts)) is None:
        return []
    inner = []
    for sweep in sweeps:
        parts = _groups(walk.body(own)) if (own := loop_of(sweep)) else []
        row = _as_loop(parts[0], loop) if len(parts) == 1 else None
        if (
            own is None
            or row is None
            or height(row.ops[0]) < 2
            or lag(facts, row, row, own, True) != 0
        ):
            return [outer]
        inner.append(row)
    return [outer, *filter(None, [_skew(inner, loop, facts)])]


def height(op: ir.Operation) -> int:
    """Return the depth of the deepest loop in `op`, where short ones do not count."""
    inner = (height(x) for block in walk.blocks(op) for x in walk.ops(block) if len(x.regions))
    is_short = op.name == "scf.for" and Range.of(op).is_short()
    return max(inner, default=0) + (op.name in LOOPS and not is_short)


def loop_of(sweep: Sweep) -> ir.Operation | None:
    """Return the loop of a sweep, unless it stays at one position."""
    first = sweep.ops[0]
    return first if first.name == "scf.for" and sweep.position.owner == walk.body(first) else None


def _groups(block: ir.Block) -> list[_Group]:
    """Return the ops that touch memory or use what it holds. No value passes between groups."""
    found: list[_Group] = []
    waiting: set[ir.Operation] = set()
    for op in walk.ops(block)[:-1]:
        if not waiting and op.name == "scf.if" and not len(op.results):
            found += (group for side in walk.blocks(op) for group in _groups(side))
        elif op in waiting or len(op.regions) or not behaviour.is_pure(op):
            found += [[]] * (not waiting)
            found[-1].append(op)
            waiting.discard(op)
            waiting.update(walk.holder(user, block) for x in op.results for user in walk.users(x))
    return found


def _as_loop(group: _Group, steps: ir.Operation) -> Sweep | None:
    loop, *others = group
    if others or loop.name != "scf.for" or len(loop.results) or Range.of(loop).is_short():
        return None
    is_box = Range.of(loop).is_consecutive() and all(is_invariant(x, steps) for x in controls(loop))
    return Sweep(group, walk.body(loop).arguments[0]) if is_box else None


def _sweeps(groups: list[_Group], loop: ir.Operation, facts: Dependences) -> list[Sweep] | None:
    """What cannot advance with the deepest loops, as a boundary condition, stays at one end."""
    loops, heights = [_as_loop(x, loop) for x in groups], [max(map(height, x)) for x in groups]
    deepest = [x for x, own in zip(loops, heights, strict=True) if x and own == max(heights)]
    if len(deepest) < heights.count(max(heights)):
        return None

    def keeps_up(sweep: Sweep) -> bool:
        pairs = (pair for other in deepest for pair in ((sweep, other), (other, sweep)))
        return sweep in deepest or all(lag(facts, *x, loop, True) is not None for x in pairs)

    found: list[Sweep] = []
    for group, own in zip(groups, loops, strict=True):
        ends = [Sweep(group, bound) for bound in controls(deepest[0].ops[0])[:2]]
        found += islice(filter(keeps_up, filter(None, [own, *ends])), 1)
    return found if len(found) == len(groups) else None


def _skew(sweeps: Sequence[Sweep], loop: ir.Operation, facts: Dependences) -> Skew | None:
    offsets, per_step = [0] * len(sweeps), 0
    for sink, source in product(range(len(sweeps)), repeat=2):
        if source < sink:
            if (found := lag(facts, sweeps[source], sweeps[sink], loop, False)) is None:
                return None
            offsets[sink] = max(offsets[sink], offsets[source] + found)
    for sink, source in product(range(len(sweeps)), repeat=2):
        if (found := lag(facts, sweeps[source], sweeps[sink], loop, True)) is None:
            return None
        per_step = max(per_step, offsets[source] + found - offsets[sink])
    return Skew(sweeps, offsets, per_step)
