"""The dependence analysis: which executions of two ops touch one element, one of them writing.

    for k, for i = k + 1 .. n, for j = k + 1 .. n:
      a[i, j] -= a[i, k] * a[k, j]

Here only the loop over `k` carries a dependence, and nothing overwrites `a[i, k]` or `a[k, j]` once
they have been read. `model` gives the loop bounds, guards and subscripts as polynomials, and
`presburger` asks isl about them. The answers are exact where those are affine, with `min`, `max`
and division by constants. Anything else is a free variable, so that `a[i, idx[j]]` still belongs to
iteration `i`. When a budget is spent, the answer is that there may be a dependence.

It is assumed that accesses are in bounds, and that 64-bit arithmetic does not wrap around unless it
has a constant of 2^32 or more. Narrower arithmetic may, unless it is flagged `nsw`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import TypeVar

from mlir import ir

from enzyme_mlir.analysis import behaviour, reductions
from enzyme_mlir.analysis.aliasing import Aliasing, Memory, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.dependences import presburger
from enzyme_mlir.analysis.dependences.model import Access, Model, Scope, View, never_equal, slope
from enzyme_mlir.analysis.dependences.presburger import Execution
from enzyme_mlir.analysis.polynomials import ONE, Polynomial
from enzyme_mlir.analysis.reductions import Reduction, Update
from enzyme_mlir.dialect.callees import module_of
from enzyme_mlir.errors import position_of
from enzyme_mlir.ir import types, walk

T = TypeVar("T")

LOOP_BUDGET = 10_000
"""What a question about a loop may cost, where to compare two accesses costs 1."""
_ACCESS_BUDGET = 400
_ISL_COST = 50
_FAILURE_COST = 2500
_WORDS = {
    "load": behaviour.LOADS,
    "store": behaviour.STORES,
    "call": behaviour.CALLS,
    "loop": ("scf.for", "scf.parallel", "scf.while"),
    "branch": ("scf.if",),
}


class Cause(enum.Enum):
    """Why there may be a dependence."""

    ELEMENTS = enum.auto()
    """The subscripts can be equal."""
    NAMES = enum.auto()
    """Only if two buffers overlap, of which nothing is known."""
    LAYOUT = enum.auto()
    """Only if a buffer from outside the module overlaps itself."""
    STRIDES = enum.auto()
    """Only if the strides that the module gives to a buffer make it overlap itself."""
    OPAQUE = enum.auto()
    """An op has unknown effects."""
    BUDGET = enum.auto()


@dataclass(frozen=True)
class Dependence:
    """Two ops through which different iterations of a loop may depend on one another."""

    cause: Cause
    ops: tuple[ir.Operation, ir.Operation]
    """The first one writes."""
    buffers: tuple[ir.Value, ...] = ()
    """The name by which the loop knows the memory of each. Views that vary in it are skipped."""
    reduction: Reduction | None = None
    """Given if both only reduce into it, so that any order does if each update is atomic."""
    updates: Sequence[Update] = ()
    """All the updates of that kind to these buffers, but for those that are atomic already."""
    plain: Sequence[ir.Operation] = ()
    """For each of `ops` that is no reduction, all such ops on its buffer."""

    @property
    def is_reorderable(self) -> bool:
        """Whether both sides are steps of a reduction that may be taken in any order."""
        return self.reduction is not None and all(x.step.is_reorderable for x in self.updates)

    @property
    def reason(self) -> str:
        """The words for a remark."""
        ops = " and ".join(dict.fromkeys(map(describe, self.ops)))
        return {
            Cause.ELEMENTS: f"iterations depend on one another through {ops}",
            Cause.NAMES: f"the memory of {ops} may overlap",
            Cause.LAYOUT: f"the buffer of {ops} may overlap itself",
            Cause.STRIDES: f"the strides of {ops} may make iterations meet",
            Cause.OPAQUE: f"{ops} has unknown effects",
            Cause.BUDGET: f"it is too costly to tell whether iterations meet at {ops}",
        }[self.cause]


def describe(op: ir.Operation) -> str:
    """Name an op for a remark, as in "the store at line 12"."""
    kind = next((word for word, names in _WORDS.items() if op.name in names), f"'{op.name}'")
    position = position_of(op.location)
    return f"the {kind} at line {position.line}" if position else f"a {kind}"


@dataclass(eq=False)
class _Group:
    """The accesses of a loop by one name: its reductions of one kind, or all the others."""

    name: View
    reduction: Reduction | None
    reads: dict[object, Access] = field(default_factory=dict)
    writes: dict[object, Access] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    plain: list[ir.Operation] = field(default_factory=list)

    @property
    def accesses(self) -> list[Access]:
        return [*self.writes.values(), *self.reads.values()]


class Dependences:
    """Answers questions about one function, as it stood when `aliasing` was made."""

    def __init__(self, aliasing: Aliasing) -> None:
        self.aliasing, self.model = aliasing, Model(aliasing)
        self._budget = LOOP_BUDGET

    def carried(
        self, loop: ir.Operation, memories: Collection[Memory] | None = None
    ) -> Iterator[Dependence]:
        """Yield what keeps the iterations of `loop` from running at once, its carries apart.

        There is one dependence for each pair of buffers that has any, and one more for each kind of
        reduction into them. Only writes to `memories` count, if those are given. Where there are
        too many pairs, one dependence stands for them.
        """
        effects, scope = self.aliasing.effects(loop), self.model.scope(walk.body(loop))
        if effects.opaque:
            op = next(x for x in walk.nested(loop) if self.aliasing.own_effects(x).opaque)
            yield Dependence(Cause.OPAQUE, (op, op))
        written = {x for x in effects.writes | effects.frees if memories is None or x in memories}
        self.allow(LOOP_BUDGET)
        for groups in self._groups(loop, scope, written) if written else ():
            writing = [x for x in groups if x.writes and x.accesses[0].memory in written]
            if len(writing) * len(groups) > 2 * LOOP_BUDGET:
                op, buffer = writing[0].accesses[0].op, writing[0].name.value
                yield Dependence(Cause.BUDGET, (op, op), (buffer, buffer))
                continue
            for ours in writing:
                yield from filter(None, (self._between(ours, x, scope) for x in groups))
                groups.remove(ours)

    def depends(
        self, source: ir.Operation, sink: ir.Operation, loop: ir.Operation | None = None
    ) -> bool:
        """Whether `sink` may touch an element after `source` has, and one of them writes it.

        Both count with their regions. Given a `loop`, both are in one run of it.
        """
        if self.aliasing.effects(source).opaque or self.aliasing.effects(sink).opaque:
            return True
        level = 0 if loop is None else self.model.scope(loop.block).depth
        return any(
            self._follows(a, b, level)
            for a, b in product(self.accesses_in(source), self.accesses_in(sink))
            if (a.is_write or b.is_write) and a.memory.may_alias(b.memory)
        )

    def are_apart(
        self, ours: Iterable[ir.Operation], theirs: Iterable[ir.Operation], loop: ir.Operation
    ) -> bool:
        """Whether no op of either group depends on one of the other, within one run of `loop`."""
        self.allow()
        effects = self.aliasing.effects
        pairs = (x for x in product(ours, theirs) if effects(x[0]).conflicts_with(effects(x[1])))
        return not any(self.depends(x, y, loop) or self.depends(y, x, loop) for x, y in pairs)

    def overwriter(
        self,
        access: ir.Operation,
        writes: Iterable[ir.Operation],
        loop: ir.Operation | None = None,
        earlier: bool = False,
    ) -> ir.Operation | None:
        """Return the first of `writes` that may write an element after `access` has touched it.

        With `earlier`, it is before. Given a `loop`, both are in one run of the block around it.
        """
        self.allow(_ACCESS_BUDGET)
        for write in writes:
            source, sink = (write, access) if earlier else (access, write)
            if not self.spend(1) or self.depends(source, sink, loop):
                return write
        return None

    def repeats(self, write: ir.Operation, loop: ir.Operation) -> bool:
        """Whether two iterations of `loop` may have equal subscripts in `write`."""
        scope = self.model.scope(walk.body(loop))
        self.allow(_ACCESS_BUDGET)
        return any(
            (view := _common_view(x, x, scope.depth - 1)) is None
            or self.meet(x, x, view, scope.depth - 1, scope, None)
            for x in self.model.accesses(write)
            if x.is_write
        )

    def are_mirrored(self, first: ir.Operation, second: ir.Operation) -> bool:
        """Whether two loops of one block have one trip count, and each iteration of `first` depends
        on none of `second` but that which is as far from the end as itself is from the start.
        """
        loop, other = (self.model.scope(walk.body(x)) for x in (first, second))
        if not all(x.is_ordered and x.spans[0].step == ONE for x in (loop, other)):
            return False
        (iv, lower, upper, _), (theirs, start, end, _) = loop.spans[0], other.spans[0]
        ends = (self.model.apply("maxsi", *x) for x in ((lower, upper), (upper, lower)))
        if end - start + lower not in (upper, *ends):
            return False
        mirror = theirs.symbols[0], end - 1 - (iv - lower)

        def stay_in_step(a: Access, b: Access) -> bool:
            if (view := _common_view(a, b, loop.depth - 1)) is None or not view.is_distinct:
                return False
            subscripts = enumerate(x.substitute(*mirror) for x in b.subscripts[view])
            return not _own_axes(a, view, loop).isdisjoint(subscripts)

        return all(
            stay_in_step(a, b)
            for a, b in product(self.accesses_in(first), self.accesses_in(second))
            if (a.is_write or b.is_write) and a.memory.may_alias(b.memory)
        )

    def accesses_in(self, op: ir.Operation) -> list[Access]:
        ops = walk.nested(op) if len(op.regions) else [op]
        return [access for inner in ops for access in self.model.accesses(inner)]

    def allow(self, budget: int = LOOP_BUDGET) -> None:
        """Let the next questions cost this much, or what earlier ones have left."""
        self._budget = max(self._budget, budget)

    def spend(self, cost: int) -> bool:
        self._budget -= cost
        return self._budget >= 0

    def ask(
        self, question: Callable[[Execution, T], bool | None], first: Execution, others: T
    ) -> bool | None:
        """Put a question to isl, if the budget allows."""
        answer = question(first, others) if self.spend(_ISL_COST) else None
        self.spend(_FAILURE_COST * (answer is None))
        return answer

    def _groups(
        self, loop: ir.Operation, scope: Scope, written: set[Memory]
    ) -> Iterable[list[_Group]]:
        """Return the accesses that may touch what is `written`, with those that may overlap."""
        is_shared = any(x.shared for x in written)
        accesses = [
            access
            for op in walk.nested(loop)
            if any(
                x in written or (is_shared and x.shared)
                for effects in [self.aliasing.own_effects(op)]
                for x in (*effects.reads, *effects.writes, *effects.frees)
            )
            for access in self.model.accesses(op)
        ]
        updates = _updates(accesses, self.aliasing)
        found: dict[Memory | None, dict[object, _Group]] = {}
        for access in accesses:
            op, update = access.op, updates.get(access.op)
            kind = update.step.kind if update else reductions.of_atomic(op)
            kind = kind if update or (kind and not walk.is_used(op.result)) else None
            name = next((x for x in access.subscripts if x.depth < scope.depth), access.base)
            groups = found.setdefault(None if access.memory.shared else access.memory, {})
            group = groups.setdefault((name, kind), _Group(name, kind))
            (group.writes if access.is_write else group.reads).setdefault(access.key, access)
            group.updates += [update] if update and access.is_write else []
            group.plain += [] if kind else [op]
        return [list(groups.values()) for groups in found.values()]

    def _between(self, ours: _Group, theirs: _Group, loop: Scope) -> Dependence | None:
        """Return a dependence between two groups, of which the first writes."""
        pair, level = (ours.accesses[0], theirs.accesses[0]), loop.depth - 1
        view, cause = _common_view(*pair, level), None
        buffers = (ours.name.value, theirs.name.value)
        if view is None:
            cause = None if _are_allocated_apart(*pair) else Cause.NAMES
            cause = Cause.ELEMENTS if cause and ours.name is theirs.name else cause
        elif not set.intersection(
            *(_own_axes(x, view, loop) for group in {ours, theirs} for x in group.accesses)
        ):
            writes, reads = ours.writes.values(), ours.reads.values()
            pairs = [product(writes, theirs.accesses), product(theirs.writes.values(), reads)]
            for a, b in (x for some in pairs[: 1 + (ours is not theirs)] for x in some):
                if (cause := self.meet(a, b, view, level, loop, None)) is not None:
                    pair = a, b
                    break
        if cause is None and view is not None and not view.is_distinct:
            cause = Cause.STRIDES if self.model.may_fold(pair[0].memory) else Cause.LAYOUT
            buffers = (view.value, view.value)
        if cause is None:
            return None
        updates = ours.updates + theirs.updates * (ours is not theirs)
        is_reduction = ours.reduction is theirs.reduction and (
            pair[0].memory is pair[1].memory or not any(map(self.is_interrupted, updates))
        )
        plain = ours.plain + theirs.plain * (ours is not theirs)
        reduction = (ours.reduction, updates) if is_reduction else (None, [])
        return Dependence(cause, (pair[0].op, pair[1].op), buffers, *reduction, plain)

    def is_interrupted(self, update: Update) -> bool:
        """Whether its memory may be written between its load and its store."""
        memory, position = self.aliasing.memory(update.element.buffer), self.aliasing.position
        return self.aliasing.is_written(memory, position(update.load), position(update.store))

    def _follows(self, a: Access, b: Access, outermost: int) -> bool:
        """Whether `b` may meet `a` later, within one run of the scope of this depth."""
        shared = a.scope.shared_with(b.scope)
        is_after = (b.position >= a.position and b is not a) or b.op in walk.ancestors(a.op)
        ways: list[tuple[int, Scope | None]] = [(shared.depth, None)] * is_after
        loops = {scope.loop for scope in b.scope.outwards() if scope.depth > outermost} - {None}
        ways += [(x.depth - 1, x) for x in a.scope.outwards() if x.loop in loops]
        for level, loop in ways:
            if (view := _common_view(a, b, level)) is None:
                if not _are_allocated_apart(a, b):
                    return True
            elif _may_fold(a, b, view, level) or self.meet(a, b, view, level, loop, True):
                return True
        return False

    def meet(
        self,
        a: Access,
        b: Access,
        view: View,
        level: int,
        loop: Scope | None,
        later: bool | None,
        ahead: tuple[Polynomial, Polynomial] | None = None,
    ) -> Cause | None:
        """Tell whether two accesses can have equal subscripts in one run of the scope at `level`.

        Given the `loop` just inside that, `b` is in a `later` iteration of it, or in any other.
        Of the values in `ahead`, the first is greater at `a` than the second is at `b`.
        """
        ours, theirs = a.subscripts[view], b.subscripts[view]
        if not self.spend(1):
            return Cause.BUDGET
        if never_equal(ours, theirs, level, loop, later):
            return None
        if self._budget < _ISL_COST:
            return Cause.BUDGET
        first = Execution(self.model)
        second = Execution(self.model, first, level)
        first.perform(a)
        second.perform(b)
        second.meet(theirs, ours, loop, later)
        if ahead is not None:
            second.constraints.append(first.term(ahead[0]) > second.term(ahead[1]))
        answer = self.ask(presburger.can_both_happen, first, second)
        return {True: Cause.ELEMENTS, False: None, None: Cause.BUDGET}[answer]


def by_function(ops: Iterable[ir.Operation]) -> Iterator[tuple[Dependences, list[ir.Operation]]]:
    """Yield those of `ops` that lie in each function, with what answers questions about it."""
    groups: dict[ir.Operation, list[ir.Operation]] = {}
    for op in ops:
        if (function := walk.function_of(op)) is not None:
            groups.setdefault(function, []).append(op)
    aliasing_in = cache(lambda module: ModuleAliasing(Symbols(module)))
    for function, own in groups.items():
        yield Dependences(aliasing_in(module_of(function)).of(function)), own


def _updates(accesses: Sequence[Access], aliasing: Aliasing) -> dict[ir.Operation, Update]:
    """Return by load and by store the updates that nothing observes, or writes in the midst of."""
    found, last = {}, dict[Memory, int]()
    for access in (x for x in accesses if x.is_write):
        previous, last[access.memory] = last.get(access.memory, -1), access.position
        update = Update.ending_in(access.op)
        if update and update.is_unobserved and previous < aliasing.position(update.load):
            found[update.load] = found[update.store] = update
    return found


def _common_view(a: Access, b: Access, level: int) -> View | None:
    """Return the nearest name of both that does not vary inside the scope at `level`."""
    return next((x for x in a.subscripts if x.depth <= level and x in b.subscripts), None)


def _are_allocated_apart(a: Access, b: Access) -> bool:
    """Whether they are known to be in the buffers of two allocations, or of two runs of one."""
    return all(
        (op := walk.definer(buffer)) is not None
        and op.name in ("memref.alloc", "memref.alloca")
        and not types.holds_handles(buffer.type)
        for buffer in (a.base.value, b.base.value)
    )


def _may_fold(a: Access, b: Access, view: View, level: int) -> bool:
    """Whether unequal subscripts may be one element. Along one static stride they cannot."""
    pairs = enumerate(zip(a.subscripts[view], b.subscripts[view], strict=True))
    moving = [axis for axis, (x, y) in pairs if x != y or x.depth > level]
    is_line = len(moving) == 1 and view.strides and view.strides[moving[0]] != types.DYNAMIC
    return not (view.is_distinct or is_line)


def _own_axes(access: Access, view: View, loop: Scope) -> set[tuple[int, Polynomial]]:
    """Return each axis and subscript that no two iterations have in common."""
    subscripts = enumerate(access.subscripts[view])
    return {(axis, x) for axis, x in subscripts if slope(x, loop.depth - 1, loop)}
