"""Reads a nest of `scf` loops as a `loop_tree`.

    scf.for %c = 0 to max(%n, 0)             Loop i in [0, n), reversed
      %sum = scf.for %k iter_args(%s = 0)      Store cell = 0
        yield %s + a[%n - 1 - %c, %k]    =>    Loop k: Load cell; Load a[i, k]; addf; Store cell
      y[%n - 1 - %c] = %sum                    Load cell; Store y[i]

A loop counts the index that its subscripts use, however its induction variable gives that. Carries
are kept in memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.dependences import Dependences, describe
from enzyme_mlir.analysis.dependences.delinearization import divide, pitch_of, unwrapped
from enzyme_mlir.analysis.dependences.loop_tree import (
    InductionVariable,
    Irregular,
    Load,
    Loop,
    Node,
    Place,
    Store,
    Temporary,
    extremes,
    fresh_symbol,
    is_number,
)
from enzyme_mlir.analysis.dependences.model import RANGING, WRAPPED, Access
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.analysis.polynomials import ONE, ZERO, Polynomial, Symbol
from enzyme_mlir.ir import types, walk

COUNTED = ("scf.for", "scf.parallel")

_FIXED = behaviour.ALLOCATIONS.union(behaviour.CALLS, ["cf.assert", "memref.dealloc"])
"""The ops that are not to be repeated, dropped or reordered."""

_Meanings = dict[Symbol, Polynomial]
"""What symbols of the model are in terms of the indices of the loops."""


class LoopTree:
    """Reads the nest under an op, or raises `Irregular`."""

    def __init__(self, op: ir.Operation, facts: Dependences) -> None:
        self.op, self._facts, self._model = op, facts, facts.model
        self._indices: set[Symbol] = set()
        self._variables: dict[ir.Value, Temporary] = {}
        scope = self._model.scope(op.block)
        self.outer = {index: iv for x in scope.outwards() for iv, index in x.ivs.items()}
        """The induction variables of the loops around the nest."""
        self.folding: set[ir.Value] = set()
        """The buffers whose layouts may put two elements in one place."""
        if facts.aliasing.effects(op).opaque:
            raise Irregular("it has unknown effects")
        self.pitches = self._pitches()
        """The flat buffers, each with the length of its rows. Their places have one more axis."""
        self.assumed: dict[Polynomial, None] = {}
        """The places are right if none of these is negative."""
        self._path: list[Loop] = []
        found = self._loop(op, {})
        if any(x.interval().high < 0 for x in self.assumed):
            self.pitches, self.assumed = {}, {}
            found = self._loop(op, {})
        if found is None:
            raise Irregular("its step is not 1, or it carries more than numbers")
        (self.root,) = (x for x in found if isinstance(x, Loop))
        self.before = [x for x in found if isinstance(x, Store)]
        self.after = [x for x in found if isinstance(x, Load)]

    def _pitches(self) -> dict[ir.Value, Polynomial]:
        lasts: dict[ir.Value, list[Polynomial]] = {}
        for access in self._facts.accesses_in(self.op):
            for view, subscripts in access.subscripts.items():
                lasts.setdefault(view.value, []).extend(unwrapped(x)[0] for x in subscripts[-1:])
        found = {buffer: pitch_of(x, self._is_known) for buffer, x in lasts.items()}
        return {x: pitch for x, pitch in found.items() if pitch and not is_inside(x, self.op)}

    def _block(self, block: ir.Block, meanings: _Meanings) -> list[Loop | Node]:
        found: list[Loop | Node] = []
        for op in walk.ops(block)[:-1]:
            if op.name == "memref.alloca" and _is_variable(op.result):
                self._variables[op.result] = Temporary(types.element(op.result.type))
            else:
                found += self._loop(op, meanings) or [self._node(op, meanings)]
        return found

    def _loop(self, op: ir.Operation, meanings: _Meanings) -> list[Loop | Node] | None:
        """Return a loop, between the stores and the loads of its carries, if it is affine."""
        if op.name not in COUNTED or not all(is_number(x.type) for x in op.results):
            return None
        block, loops = walk.body(op), list[Loop]()
        scope, meanings = self._model.scope(block), dict(meanings)
        if not scope.spans or (op.name == "scf.parallel" and len(op.results)):
            return None
        counters: list[Loop | Node] = []
        for iv, (own, lower, upper, step) in zip(block.arguments, scope.spans, strict=False):
            _note_positive(_resolved(upper - lower, meanings), meanings)
            first, end = self._affine(lower, meanings), self._affine(upper, meanings)
            if first is None or end is None or step != ONE:
                return None
            (symbol,), index = own.symbols, fresh_symbol(scope.depth)
            sign, offset = self._index_of(op, symbol, first, end, meanings)
            self._indices.add(index)
            meanings[symbol] = (Polynomial.of(index) - offset) * sign
            low, high = (first, end) if sign > 0 else (ONE - end, ONE - first)
            loops.append(Loop(op, index, low + offset, high + offset, sign < 0))
            counters.append(InductionVariable(op, results=[iv], value=meanings[symbol]))
        cells = [[Place(Temporary(x.type))] for x in op.results]

        def loads(values: Sequence[ir.Value]) -> list[Loop | Node]:
            return [Load(op, (), [x], cell) for x, cell in zip(values, cells, strict=False)]

        def stores(values: Sequence[ir.Value]) -> list[Loop | Node]:
            return [Store(op, [x], writes=cell) for x, cell in zip(values, cells, strict=False)]

        self._path += loops
        body = [*counters, *loads(list(block.arguments)[1:]), *self._block(block, meanings)]
        del self._path[-len(loops) :]
        body += stores(list(walk.terminator(block).operands))
        for (cell,) in cells:
            _pass_through(cell, body)
        for loop in reversed(loops):
            loop.body, body = body, [loop]
        return [*stores(list(op.operands)[3:]), *body, *loads(list(op.results))]

    def _index_of(
        self, op: ir.Operation, iv: Symbol, first: Polynomial, end: Polynomial, known: _Meanings
    ) -> tuple[int, Polynomial]:
        """Return the commonest subscript `sign * iv + offset` in a loop, the deepest counting most.

        An inner subscript such as `iv + 1 + j` is none: it varies with another loop. Nor is one
        that would give moving bounds to a loop that has fixed ones.
        """
        votes: Counter[tuple[int, Polynomial]] = Counter({(1, ZERO): 0})
        is_fixed = self._indices.isdisjoint([*first.symbols, *end.symbols])
        for access in self._facts.accesses_in(op):
            view, given = next(iter(access.subscripts.items()))
            subscripts = [_resolved(unwrapped(x)[0], known) for x in given]
            if (pitch := self.pitches.get(view.value)) is not None:
                subscripts[-1:] = divide(subscripts[-1], pitch)
            for subscript in subscripts:
                sign = subscript.terms.get((iv,), 0)
                offset = self._affine(subscript - Polynomial.of(iv) * sign, known)
                if abs(sign) != 1 or offset is None:
                    continue
                if not is_fixed or self._indices.isdisjoint(offset.symbols):
                    votes[sign, offset] += access.scope.depth**2
        return max(votes, key=lambda x: (votes[x], -len(x[1].terms)))

    def _affine(self, value: Polynomial, meanings: _Meanings) -> Polynomial | None:
        """Return `value` as multiples of the indices, plus what can be built before the nest."""
        value = _resolved(value, meanings)
        terms = (x for x in value.terms if len(x) != 1 or x[0] not in self._indices)
        return value if all(self._is_known(x) for term in terms for x in term) else None

    def _is_known(self, symbol: Symbol) -> bool:
        if symbol.value is not None:
            return not is_inside(symbol.value, self.op)
        if symbol.operation == RANGING:
            return Polynomial.of(symbol) in self.outer
        inner = (x for operand in symbol.operands for x in operand.symbols)
        return symbol.operation != WRAPPED and all(map(self._is_known, inner))

    def _node(self, op: ir.Operation, meanings: _Meanings) -> Node:
        if behaviour.is_pure(op):
            return Node(op, walk.inputs(op), list(op.results))
        accesses = self._facts.accesses_in(op)
        places = [(x.is_write, self._place(x, meanings)) for x in accesses]
        reads, writes = ([x for is_write, x in places if is_write == k] for k in (False, True))
        if Element.of(op) is not None and None not in (place := places[0][1]).subscripts:
            if reads and is_number(op.result.type) and self._is_whole(place, op.result):
                return Load(op, (), [op.result], reads)
            if writes and is_number(op.operands[0].type) and self._is_whole(place, op.operands[0]):
                return Store(op, [op.operands[0]], writes=writes)
        # A node that several statements need is built for each, and one that none needs is lost.
        is_used = any(map(walk.is_used, op.results))
        if (writes and is_used) or any(x.name in _FIXED for x in walk.nested(op)):
            raise Irregular(f"{describe(op)} must stay where it is")
        if any(x in self._variables for x in walk.inputs(op)):
            raise Irregular(f"{describe(op)} uses a variable of the loop")
        return Node(op, walk.inputs(op), list(op.results), reads, writes)

    def _is_whole(self, place: Place, entry: ir.Value) -> bool:
        """Whether the subscripts and the lanes of `entry` account for all axes of the buffer."""
        if isinstance(place.buffer, Temporary):
            return True
        rank = len(types.shape(place.buffer.type)) + (place.buffer in self.pitches)
        return len(place.subscripts) + len(types.shape(entry.type)) == rank

    def _place(self, access: Access, meanings: _Meanings) -> Place:
        if (variable := self._variables.get(access.base.value)) is not None:
            return Place(variable)
        view = next((x for x in access.subscripts if not is_inside(x.value, self.op)), None)
        if view is None or types.holds_handles(view.value.type):
            raise Irregular(f"{describe(access.op)} uses a buffer that changes in the loop")
        given, pitch = access.subscripts[view], self.pitches.get(view.value)
        if view.is_flattened or 0 in view.strides:
            given = [Polynomial.of(fresh_symbol())] * len(types.shape(view.value.type))
        if not view.is_distinct and types.is_memref(view.value.type):
            self.folding.add(view.value)
        element = Element.of(access.op)
        is_direct = element is not None and element.buffer == view.value
        given = given[len(given) - len(element.indices) :] if element and is_direct else given
        subscripts = [self._subscript(x, meanings) for x in given[: -1 if pitch else None]]
        subscripts += self._row_and_column(access, given[-1], pitch, meanings) if pitch else ()
        return Place(view.value, tuple(subscripts))

    def _subscript(self, given: Polynomial, meanings: _Meanings) -> Polynomial | None:
        exact, limits = unwrapped(given)
        if (found := self._affine(exact, meanings)) is not None and limits is not None:
            low, high = extremes(found, self._path)
            self._assume(low - limits.low, -high + limits.high)
        return found

    def _row_and_column(
        self, access: Access, given: Polynomial, pitch: Polynomial, meanings: _Meanings
    ) -> tuple[Polynomial | None, Polynomial | None]:
        exact, limits = unwrapped(given)
        row, column = (self._affine(x, {}) for x in divide(_resolved(exact, meanings), pitch))
        if row is None or column is None:
            return None, None
        # A column such as `n - 1 - j` has lost a whole row to the division.
        rows, first = divide(extremes(column, self._path)[0], pitch)
        row, column = row + rows, column - rows * pitch
        (top, bottom), last = extremes(row, self._path), extremes(column, self._path)[1]
        has_offset = any(x.value is not None for x in first.symbols)  # Then rows may end anywhere.
        self._assume(-ONE if has_offset else first, pitch - 1)
        if access.memory in self._facts.aliasing.effects(self.op).writes:
            self._assume(pitch - 1 - last)
        if limits is not None:
            self._assume(top * pitch + first - limits.low, -bottom * pitch - last + limits.high)
        return row, column

    def _assume(self, *claims: Polynomial) -> None:
        self.assumed.update(dict.fromkeys(x for x in claims if x.interval().low < 0))


def _pass_through(cell: Place, body: list[Loop | Node]) -> None:
    """If a carry only goes into an inner loop and comes back, let that loop use its cell."""
    nodes = [x for x in body if isinstance(x, Node)]
    load, store = (x for x in nodes if cell in (*x.reads, *x.writes))
    into = [x for x in nodes if isinstance(x, Store) and x.operands == load.results]
    back = [x for x in nodes if isinstance(x, Load) and x.results == store.operands]
    if (
        not into
        or not back
        or any(len(walk.users(x)) > 1 for x in (*load.results, *store.operands))
    ):
        return
    if into[0].op == back[0].op != load.op and (inner := into[0].writes) == back[0].reads:
        body[:] = [x for x in body if x not in (load, into[0], back[0], store)]
        for node, _ in (x for loop in body if isinstance(loop, Loop) for x in loop.nodes()):
            node.reads = [cell] if node.reads == inner else node.reads
            node.writes = [cell] if node.writes == inner else node.writes


def _is_variable(slot: ir.Value) -> bool:
    is_direct = all(x.name in ("memref.load", "memref.store") for x in walk.users(slot))
    return is_direct and not types.shape(slot.type) and is_number(types.element(slot.type))


def _resolved(value: Polynomial, meanings: _Meanings) -> Polynomial:
    for symbol in value.symbols:
        value = value.substitute(symbol, meanings[symbol]) if symbol in meanings else value
    return value


def _note_positive(count: Polynomial, meanings: _Meanings) -> None:
    """Inside a loop of `max(a, b) - b` iterations, that maximum is `a`."""
    for symbol in count.symbols:
        if symbol.operation == "maxsi" and count.terms.get((symbol,)) == 1:
            operands = [_resolved(x, meanings) for x in symbol.operands]
            for a, b in (operands, operands[::-1]):
                if not count.substitute(symbol, b).terms:
                    meanings[symbol] = a
