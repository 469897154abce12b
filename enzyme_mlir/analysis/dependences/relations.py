"""The dependences among the statements of a loop tree, as relations between their iterations.

Each is computed once. Then it is cheap to ask about many pieces of the iteration space, as a
search for a blocking does. Buffers with different names are taken to be apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import product, takewhile
from typing import TYPE_CHECKING, NamedTuple

from enzyme_mlir.analysis.dependences.affine_sets import Affine, Constraint, convex_set
from enzyme_mlir.analysis.dependences.loop_tree import Irregular, Loop, Node, Place, Site, Statement
from enzyme_mlir.analysis.dependences.presburger import MAX_OPERATIONS
from enzyme_mlir.analysis.polynomials import Monomial, Polynomial

if TYPE_CHECKING:
    import islpy as isl

_MAX_QUESTIONS = 3000


class Bounds(NamedTuple):
    """The indices from the greatest of `lowers` up to the least of `uppers`."""

    lowers: tuple[Polynomial, ...]
    uppers: tuple[Polynomial, ...]

    @staticmethod
    def of(loop: Loop) -> Bounds:
        return Bounds((loop.lower,), (loop.upper,))


class Piece(NamedTuple):
    """The iterations of a statement in which each of its loops is within some bounds."""

    statement: Statement
    bounds: tuple[Bounds, ...]

    @staticmethod
    def whole(statement: Statement) -> Piece:
        return Piece(statement, tuple(map(Bounds.of, statement.loops)))


class Relations:
    """Raises `Irregular` when its budget is spent."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        import islpy

        self._isl, self._context, self._questions = islpy, islpy.Context(), 0
        self._parameters: dict[Monomial, str] = {}
        self._relation, self._domain = cache(self._relation_of), cache(self._domain_of)
        self._elements, self._order = cache(self._elements_of), cache(self._order_of)
        self._commuting = _commuting(statements)

    def precedes(self, source: Piece, sink: Piece) -> bool:
        """Whether some iteration of `source` must run before one of `sink`."""
        return self._holds(source, sink, with_totals=True)

    def only_accumulates(self, piece: Piece) -> bool:
        """Whether its iterations meet in nothing but the element that each updates."""
        return not self._holds(piece, piece, with_totals=False)

    def runs_against(self, source: Piece, sink: Piece, depth: int) -> bool:
        """Whether `sink` needs an iteration that comes later in the loop at this depth."""
        is_reversed = source.statement.loops[depth].is_reversed
        return self._holds(source, sink, True, (depth, is_reversed))

    def _holds(
        self, source: Piece, sink: Piece, with_totals: bool, against: tuple[int, bool] | None = None
    ) -> bool:
        try:
            if (found := self._relation(source.statement, sink.statement, with_totals)) is None:
                return False
            self._spend()
            found = found.intersect_domain(self._domain(source)).intersect_range(self._domain(sink))
            if against is not None:
                (depth, is_reversed), kinds = against, self._isl.dim_type
                order = found.order_lt if is_reversed else found.order_gt
                found = order(kinds.in_, depth, kinds.out, depth)
            return not found.is_empty()
        except self._isl.Error:
            raise Irregular("it is too costly to find its dependences") from None

    def _spend(self) -> None:
        self._questions += 1
        if self._questions > _MAX_QUESTIONS:
            raise self._isl.Error
        self._context.set_max_operations(MAX_OPERATIONS)
        self._context.reset_operations()

    def _relation_of(self, source: Statement, sink: Statement, with_totals: bool) -> isl.Map | None:
        """Return the pairs of iterations that touch one element in this order, one writing it."""
        kinds = self._commuting.get(source), self._commuting.get(sink)
        skips_totals = not with_totals or (kinds[0] is not None and kinds[0] is kinds[1])
        depths, found = (len(source.loops), len(sink.loops)), None
        for (a, x, x_writes), (b, y, y_writes) in product(_touches(source), _touches(sink)):
            are_totals = a in (source.total, source.last) and b in (sink.total, sink.last)
            if x.buffer != y.buffer or not (x_writes or y_writes) or (are_totals and skips_totals):
                continue
            rank = min(len(x.subscripts), len(y.subscripts))
            ours, theirs = self._elements(source, x, rank), self._elements(sink, y, rank)
            order = self._order(*depths, tuple(_ways_to_precede(source.sites[a], sink.sites[b])))
            if not (part := ours.apply_range(theirs.reverse()).intersect(order)).is_empty():
                found = part if found is None else found.union(part).coalesce()
        return found

    def _elements_of(self, statement: Statement, place: Place, rank: int) -> isl.Map:
        """Map each iteration to the last `rank` subscripts of the elements that it may touch."""
        subscripts = list(enumerate(place.subscripts[::-1][:rank]))
        known = [self._term(x, statement).equals(_b(k)) for k, x in subscripts if x is not None]
        found = self._map(len(statement.loops), rank, known)
        return found.intersect_domain(self._domain(Piece.whole(statement)))

    def _domain_of(self, piece: Piece) -> isl.Set:
        statement, found = piece.statement, []
        for depth, (lowers, uppers) in enumerate(piece.bounds):
            found += [_a(depth) >= self._term(x, statement) for x in lowers]
            found += [_a(depth) < self._term(x, statement) for x in uppers]
        return self._map(len(statement.loops), 0, found).domain()

    def _order_of(self, inputs: int, outputs: int, ways: Sequence[Sequence[Constraint]]) -> isl.Map:
        return reduce(self._isl.Map.union, (self._map(inputs, outputs, way) for way in ways))

    def _map(self, inputs: int, outputs: int, constraints: Sequence[Constraint]) -> isl.Map:
        """Return the map from so many `_a` to so many `_b`."""
        used = (name for x in constraints for name, _ in x.terms if name.startswith("p"))
        parameters, kinds = sorted(set(used)), self._isl.dim_type
        dimensions = [*(f"a{k}" for k in range(inputs)), *(f"b{k}" for k in range(outputs))]
        self._context.set_max_operations(0)  # The reader would print an error for a spent budget.
        found = convex_set(self._context, parameters, dimensions, constraints)
        self._spend()
        for position, name in enumerate(parameters):
            found = found.set_dim_name(kinds.param, position, name)
        return self._isl.Map.from_range(found).move_dims(kinds.in_, 0, kinds.out, 0, inputs)

    def _term(self, value: Polynomial, statement: Statement) -> Affine:
        names = {loop.index: f"a{depth}" for depth, loop in enumerate(statement.loops)}

        def name(x: Monomial) -> str:
            return names.get(x[0]) or self._parameters.setdefault(x, f"p{len(self._parameters)}")

        return Affine.sum(Affine.of(name(x)) * k if x else k for x, k in value.terms.items())


def _a(position: int) -> Affine:
    return Affine.of(f"a{position}")


def _b(position: int) -> Affine:
    return Affine.of(f"b{position}")


def _touches(statement: Statement) -> Iterator[tuple[Node, Place, bool]]:
    for node in statement.sites:
        yield from ((node, x, False) for x in node.reads)
        yield from ((node, x, True) for x in node.writes)


def _ways_to_precede(first: Site, second: Site) -> Iterator[tuple[Constraint, ...]]:
    """Yield the cases in which iteration `a` at one site runs before iteration `b` at another."""
    equal: tuple[Constraint, ...] = ()
    shared = takewhile(lambda x: x[0] is x[1], zip(first.loops, second.loops, strict=False))
    for depth, (loop, _) in enumerate(shared):
        a, b = _a(depth), _b(depth)
        yield (*equal, a > b if loop.is_reversed else a < b)
        equal += (a.equals(b),)
    yield (*equal, Affine.of(first.position) < second.position)


def _commuting(statements: Sequence[Statement]) -> dict[Statement, object]:
    """Return the kind of each update that may be reordered, and has no write in its midst."""
    found: dict[Statement, object] = {}
    for count, statement in enumerate(statements):
        step, total = statement.step, statement.total
        if step is not None and total is not None and step.is_reorderable:
            start, buffer = statement.sites[total].position, total.reads[0].buffer
            midst = (x for x in statements[:count] if x.sites[x.last].position > start)
            if all(place.buffer != buffer for x in midst for place in x.last.writes):
                found[statement] = step.kind
    return found
