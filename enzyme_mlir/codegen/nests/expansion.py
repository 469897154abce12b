"""Scalar and array expansion: what iterations keep in one place gets a place for each.

    for i, j                              for i, j
      s = 0                                 t[i, j] = 0
      for k: s += a[i, k] * b[k, j]   =>    for k: t[i, j] += a[i, k] * b[k, j]
      c[i, j] = f(s)                        c[i, j] = f(t[i, j])

That removes the dependences which would hold a contraction in its loops. The same is done to a row
of scratch, to a factor that is computed outside the innermost loop, and to the partial results of
a sum over the whole nest, such as the adjoint of `alpha` in `c += alpha * a * b`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.dependences.loop_tree import (
    Buffer,
    Copy,
    Load,
    Loop,
    Node,
    Place,
    Statement,
    Store,
    Temporary,
    is_number,
    statements_of,
)
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.polynomials import Polynomial
from enzyme_mlir.analysis.reductions import SUM, Step
from enzyme_mlir.codegen.nests.recognition import is_cheap
from enzyme_mlir.ir import build, types, walk

_Path = tuple[Loop, ...]


class _Use(NamedTuple):
    """An access to a buffer in some loop, with the loops around it inside that one."""

    node: Node
    loops: _Path
    place: Place


def expand(root: Loop) -> None:
    for statement in _updates(root):
        _split_sum(statement, root)
    for statement in _updates(root):
        for node in statement.sites:
            for place in node.reads if isinstance(node, Load) else ():
                _privatize(statement, node, place.buffer, root)
    for statement in _updates(root):
        _spill(statement, root)


def _updates(root: Loop) -> list[Statement]:
    """Return those that lie deep enough to be much of the work."""
    found = [x for x in statements_of(root) if x.total is not None]
    least = min(3, max((len(x.loops) for x in found), default=0))
    return [x for x in found if len(x.loops) >= least]


def _temporary(entry: ir.Type, loops: _Path) -> Place:
    return Place(Temporary(entry, loops), tuple(Polynomial.of(x.index) for x in loops))


def _is_small(loops: _Path, statement: Statement) -> bool:
    """Whether an iteration of the outermost loop would keep no more than some operand holds."""
    places = (x for node in statement.sites for x in node.reads if x.subscripts)
    return len(loops) <= 2 or any(all(map(x.varies_with, loops[1:])) for x in places)


def _uses(loop: Loop, buffer: Buffer) -> list[_Use]:
    places = ((node, path, x) for node, path in loop.nodes() for x in (*node.reads, *node.writes))
    return [_Use(node, path[1:], x) for node, path, x in places if x.buffer == buffer]


def _split_sum(statement: Statement, root: Loop) -> None:
    """Give the innermost loop a sum of its own, if products of matrices all add to one number."""
    *around, inner = loops = statement.loops
    load, store = statement.total, statement.last
    places = [x for node in statement.sites for x in node.reads]
    if load is None or len(loops) < 3 or store.writes[0].subscripts:
        return
    if any(all(map(x.varies_with, loops)) for x in places):
        return
    steps = _additions(load.results[0], store.operands[0])
    if not steps or len(_uses(inner, store.writes[0].buffer)) > 2:
        return
    (_, op, total, term), cell, body = steps[0], store.writes, around[-1].body
    if not is_inside(term, inner.op):
        return
    with build.before(root.op):
        zero = SUM.identity(total.type)
    load.reads = store.writes = own = [Place(Temporary(total.type))]
    body[body.index(inner) : body.index(inner) + 1] = [
        Store(op, [zero], writes=own),
        inner,
        Load(op, (), [total], cell),
        Load(op, (), [term], own),
        Node(op, [total, term], [op.result]),
        Store(op, [op.result], writes=cell),
    ]


def _additions(total: ir.Value, result: ir.Value) -> list[Step]:
    """Return the steps from `total` to `result`, if those are unobserved and may be reordered."""
    steps: list[Step] = []
    while len(users := walk.users(total)) == 1:
        if total == result:
            return steps
        step = Step.of(users[0], total)
        if step is None or step.op.name != SUM.name or not step.is_reorderable:
            break
        steps.append(step)
        total = step.op.result
    return []


def _privatize(statement: Statement, load: Node, buffer: Buffer, root: Loop) -> None:
    """Expand `buffer` along the loops in which it is overwritten first, or cleared last.

    The buffer itself still ends as it would have: it gets a copy afterwards, or keeps its clearing.
    """
    around = statement.sites[load].loops
    for depth in range(min(len(around), len(statement.loops) - 1), 0, -1):
        loops = around[:depth]
        uses = _uses(loops[-1], buffer)
        if any(x.varies_with(loop) for _, _, x in uses for loop in loops):
            continue
        if not _has_one_row(uses) or not _is_small((*loops, *_row(uses[0])), statement):
            continue
        entry, last = load.results[0].type, uses[-1].node
        if _covers(uses[0], uses):
            is_needed = not isinstance(buffer, Temporary) or len(_uses(root, buffer)) > len(uses)
            old, new = _redirect(uses, loops, entry)
            loops[-1].body += [_copy(new, old, uses[0], entry)] * is_needed
            return
        if _covers(uses[-1], uses) and not is_inside(last.operands[0], root.op):
            old, new = _redirect(uses[:-1], loops, entry)
            loops[-1].body.insert(0, _copy(old, new, uses[0], entry))
            return


def _row(use: _Use) -> list[Loop]:
    """Return the loops whose index is a subscript by itself, in the order of the axes."""
    by_index: dict[object, Loop] = {Polynomial.of(x.index): x for x in use.loops}
    return list(dict.fromkeys(by_index[x] for x in use.place.subscripts if x in by_index))


def _has_one_row(uses: Sequence[_Use]) -> bool:
    """Whether each access runs through the same box of elements."""
    indices = {loop.index for x in uses for loop in x.loops}
    boxes = {tuple(end for loop in _row(x) for end in (loop.lower, loop.upper)) for x in uses}
    return (
        all(isinstance(x.node, (Load, Store)) for x in uses)
        and all(len(_row(x)) == len(x.place.subscripts) for x in uses)
        and len(boxes) == 1
        and all(indices.isdisjoint(end.symbols) for box in boxes for end in box)
    )


def _covers(store: _Use, uses: Sequence[_Use]) -> bool:
    """Whether `store` writes each element once, and meets it in step with the other uses."""
    row = _row(store)
    pairs = ((a, b, x) for x in uses for a, b in zip(row, _row(x), strict=True))
    is_in_step = all(a is b or a not in x.loops for a, b, x in pairs)
    return isinstance(store.node, Store) and len(store.loops) == len(row) and is_in_step


def _redirect(uses: Sequence[_Use], loops: _Path, entry: ir.Type) -> tuple[Place, Place]:
    """Move `uses` to a temporary. Return the old and the new place of the first."""
    new = _temporary(entry, (*loops, *_row(uses[0])))
    for node, _, place in uses:
        moved = [Place(new.buffer, new.subscripts[: len(loops)] + place.subscripts)]
        node.reads, node.writes = (moved, ()) if node.reads else ((), moved)
    return uses[0].place, new


def _copy(source: Place, target: Place, like: _Use, entry: ir.Type) -> Loop | Node:
    found: Loop | Node = Copy(like.node.op, reads=[source], writes=[target], entry=entry)
    for loop in reversed(_row(like)):
        found = Loop(loop.op, loop.index, loop.lower, loop.upper, body=[found])
    return found


def _spill(statement: Statement, root: Loop) -> None:
    """Store the factors from outer loops that would cost more, or differ, if computed again."""
    innermost, sites = statement.loops[-1], statement.sites
    written = {place.buffer for node, _ in root.nodes() for place in node.writes}
    own = {x for node in innermost.body if isinstance(node, Node) for x in node.results}
    needed = {x for node in sites if sites[node].loops[-1] is innermost for x in node.operands}
    unfit: set[ir.Value] = set()
    for node, (_, loops) in sites.items():
        if isinstance(node, Load):
            is_fit = node.reads[0].buffer not in written or _is_expanded(node.reads[0].buffer)
        else:
            is_fit = is_cheap(node) and unfit.isdisjoint(node.operands)
        unfit.update(() if is_fit else node.results)
        for value in unfit.intersection(node.results, needed) - own:
            is_real = is_number(value.type) and types.is_differentiable(value.type)
            if is_real and _is_small(loops, statement):
                place, body = [_temporary(value.type, loops)], loops[-1].body
                body.insert(body.index(node) + 1, Store(node.op, [value], writes=place))
                innermost.body.insert(0, Load(node.op, (), [value], place))


def _is_expanded(buffer: Buffer) -> bool:
    return isinstance(buffer, Temporary) and bool(buffer.loops)
