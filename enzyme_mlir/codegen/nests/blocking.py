"""Plans the blocking, index-set splitting and distribution that leave contractions alone in boxes.

    for k                                 for each block [K, E) of k
      for i in [k + 1, n)                   the loops as they were, where i < E or j < E
        a[i, k] /= a[k, k]          =>      a[E:, E:] -= a[E:, K:E] * a[K:E, E:]
        for j in [k + 1, n)
          a[i, j] -= a[i, k] * a[k, j]

A loop whose bound varies with a blocked one is cut in two: the part that the whole block has in
common, and the edge. The pieces are then distributed. A cycle of them that remains may be blocked
along its next loop, which gives the blocked forms of LU, Cholesky and triangular solves.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from enzyme_mlir.analysis.dependences.loop_tree import Loop, Statement, least
from enzyme_mlir.analysis.dependences.relations import Bounds, Piece, Relations
from enzyme_mlir.codegen.nests.loop_distribution import (
    Blocks,
    Box,
    Loops,
    Phase,
    any_block,
    boxes_in,
    components,
)


class Planner:
    def __init__(self, statements: Sequence[Statement], contractions: Sequence[Statement]) -> None:
        self._relations, self._pieces = Relations(statements), list(map(Piece.whole, statements))
        self._contractions = contractions

    def plan(self, is_blocked: bool) -> list[Phase]:
        """If `is_blocked`, all phases lie in blocks of the outermost loop."""
        if is_blocked:
            return [self._blocks(self._pieces, 0, {})]
        return self._distribute(self._pieces, 0, {})

    def _distribute(
        self, pieces: list[Piece], depth: int, blocks: dict[Loop, Bounds]
    ) -> list[Phase]:
        """Loops from this `depth` on may still be blocked."""
        phases: list[Phase] = []
        # Contractions come late, so that what stays in loops is split as little as possible.
        for component in components(pieces, self._relations, lambda x: bool(self._box(x))):
            phase = self._box(component) or self._try_blocks(component, depth, blocks)
            if phase is None and phases and isinstance(phases[-1], Loops):
                phases[-1].pieces.extend(component)
            else:
                phases.append(phase or Loops(component))
        return phases

    def _box(self, component: list[Piece]) -> Box | None:
        piece, *others = component
        is_box = all(_is_fixed(x, piece) for x in piece.bounds)
        if others or piece.statement not in self._contractions or not is_box:
            return None
        return Box(piece) if self._relations.only_accumulates(piece) else None

    def _try_blocks(
        self, pieces: list[Piece], start: int, blocks: dict[Loop, Bounds]
    ) -> Blocks | None:
        """Block the first loop that the pieces share and that makes a contraction triangular."""
        wanted = [x for x in pieces if x.statement in self._contractions]
        for depth in range(start, min(len(x.bounds) for x in pieces)):
            if len(shared := {(x.statement.loops[depth], x.bounds[depth]) for x in pieces}) > 1:
                break
            ((loop, bounds),) = shared
            inner = (x for piece in wanted for x in piece.bounds[depth + 1 :])
            if _is_fixed(bounds, pieces[0]) and any(_varies(x, loop) for x in inner):
                pairs = product(pieces, repeat=2) if depth else ()
                if not any(self._relations.runs_against(a, b, depth) for a, b in pairs):
                    found = self._blocks(pieces, depth, blocks)
                    return found if any(boxes_in(found.phases)) else None
        return None

    def _blocks(self, pieces: list[Piece], depth: int, blocks: dict[Loop, Bounds]) -> Blocks:
        loop, whole = pieces[0].statement.loops[depth], pieces[0].bounds[depth]
        block = any_block()
        blocks, parts = {**blocks, loop: block}, {(loop, whole): [block]}
        for statement, bounds in (x for x in pieces if x.statement in self._contractions):
            for inner, own in list(zip(statement.loops, bounds, strict=True))[depth + 1 :]:
                if own == Bounds.of(inner) and (cut := _cut(inner, statement.loops, blocks)):
                    parts[inner, own] = cut
        split = [
            Piece(statement, chosen)
            for statement, bounds in pieces
            for chosen in product(
                *(parts.get(x, [x[1]]) for x in zip(statement.loops, bounds, strict=True))
            )
        ]
        return Blocks(
            loop, whole, block, len(parts) > 1, self._distribute(split, depth + 1, blocks)
        )


def _varies(bounds: Bounds, loop: Loop) -> bool:
    return any(loop.index in x.symbols for x in (*bounds.lowers, *bounds.uppers))


def _is_fixed(bounds: Bounds, piece: Piece) -> bool:
    """Whether these are one lower and one upper bound, which no loop of `piece` moves."""
    is_single = len(bounds.lowers) == len(bounds.uppers) == 1
    return is_single and not any(_varies(bounds, loop) for loop in piece.statement.loops)


def _cut(loop: Loop, around: Sequence[Loop], blocks: dict[Loop, Bounds]) -> list[Bounds] | None:
    """Split a loop of which one bound varies, and only with loops that are blocked."""
    lower, upper = loop.lower, loop.upper
    for outer, ((first,), (end,)) in blocks.items():
        ends = (outer.index, first, end - 1)
        lower, upper = -least(-lower, *ends), least(upper, *ends)
    common = Bounds((lower,), (upper,))
    if any(_varies(common, x) for x in around) or (lower == loop.lower) == (upper == loop.upper):
        return None
    if lower == loop.lower:
        return [common, Bounds((lower, upper), (loop.upper,))]
    return [Bounds((loop.lower,), (upper, lower)), common]
