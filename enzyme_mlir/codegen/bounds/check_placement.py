"""Choosing where and how each access of a function is checked.

The first of these that applies is taken. None can fail on a program that stays in bounds.

1. No check, if the access is proved safe, or repeats one before its branch or loop.
2. One exact test before the outermost loop, if the loops are rectangular and the index is affine.
3. A sufficient test before that loop. Where it fails, a *dry run* of the loops and branches, with
   only their index arithmetic, finds out exactly.
4. The same before the next loop inside, and so on. There the sufficient test, which is shorter,
   comes first.
5. A test at the access, which a sufficient test before the loops may switch off.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.inequalities import Formula, join, proves, sufficient
from enzyme_mlir.analysis.polynomials import MAX, ONE, ZERO, Polynomial, Symbol
from enzyme_mlir.analysis.symbolic import MAX_EXTENT, Loop, Scope, Symbolic
from enzyme_mlir.codegen.bounds import vector_requirements  # noqa: F401 (fills the table)
from enzyme_mlir.codegen.bounds.conditions import Emitter, IndexRange
from enzyme_mlir.codegen.bounds.requirements import ACCESSES, Access, Site, ranges
from enzyme_mlir.ir import build, linalg, remarks, types, vectors, walk

IN_BOUNDS = "enzyme.in_bounds"
"""Marks a loop that we wrote, whose indices come from tables that we made to fit."""

_SEALED = ("scf.forall.in_parallel", "vector.mask")
"""Ops whose region can hold no check."""
_BARRIERS = ("cf.assert", *behaviour.CALLS)
"""No check moves up its block past these, which may have a better message."""
_MAX_HOISTING = 16
"""The most scopes that a check leaves, and whose facts it uses."""


@dataclass(frozen=True)
class _Check:
    op: ir.Operation
    access: Access
    scopes: Sequence[Scope]
    """All that are around the access, the op's own last."""

    @property
    def message(self) -> str:
        return f"'{self.op.name}' {self.access.problem}"


@dataclass
class _Group:
    """Checks in one block whose indices differ by constants. The extreme ones stand for all."""

    anchor: ir.Operation
    """They go before this, the first op that needs one."""
    is_safe: ir.Value | None
    members: dict[int, tuple[IndexRange, _Check]] = field(default_factory=dict)


@dataclass
class _Level:
    """The place in a block that the walk has reached."""

    depth: int
    anchor: ir.Operation
    """The op being visited."""
    barrier: ir.Operation | None = None
    emitter: Emitter = field(default_factory=Emitter)
    checked: set[IndexRange] = field(default_factory=set)
    reached: set[IndexRange] = field(default_factory=set)
    """What the ops so far have accessed, wherever their checks went."""
    groups: dict[tuple[object, ...], _Group] = field(default_factory=dict)
    dry_runs: list[tuple[Formula, _Check]] = field(default_factory=list)


def check_function(function: ir.Operation) -> None:
    _Placement().visit(function.regions[0])


class _Placement:
    def __init__(self) -> None:
        self._symbolic = Symbolic()
        self._scopes: list[Scope] = []
        self._levels: list[_Level] = []

    def visit(self, region: ir.Region) -> None:
        for block in region.blocks:
            self._symbolic.enter(block, len(self._scopes))
        for ops in filter(None, map(walk.ops, region.blocks)):
            self._levels.append(_Level(len(self._scopes), ops[0]))
            for op in ops:
                self._visit_op(op)
            self._build_groups(self._levels.pop())

    def _visit_op(self, op: ir.Operation) -> None:
        level = self._levels[-1]
        level.anchor, name = op, op.name
        for inner in walk.ops(walk.body(op)) if name in _SEALED else [op]:
            rule = ACCESSES.get(inner.name) or ACCESSES.get(f"{behaviour.dialect(inner.name)}.*")
            if rule is not None and not (name.startswith("vector.") and vectors.is_scalable(inner)):
                with ir.InsertionPoint(op), inner.location:
                    for access in rule(Site(inner, self._symbolic, level.depth)):
                        self._place(_Check(inner, access, [*self._scopes, *access.scopes]))
        if name in _BARRIERS:
            level.barrier = op
        elif len(op.regions) and name not in _SEALED and IN_BOUNDS not in op.attributes:
            for position, region in enumerate(op.regions):
                if len(region.blocks):
                    self._scopes += self._scopes_of(op, position)
                    self.visit(region)
                    del self._scopes[level.depth :]
        if level.dry_runs:
            self._build_dry_runs(level)

    def _scopes_of(self, op: ir.Operation, region: int) -> Sequence[Scope]:
        symbolic, depth, body = self._symbolic, len(self._scopes), walk.body(op, region)
        if op.name == "scf.if":
            condition = symbolic.of(op.operands[0])
            return [symbolic.branch(symbolic.apply("not", condition) if region else condition)]
        if op.name == "memref.alloca_scope":
            return [symbolic.branch(ONE)]
        counted = ranges(Site(op, symbolic, depth))
        loops = [symbolic.loop(depth + k, *bounds) for k, bounds in enumerate(counted)]
        if op.name == linalg.GENERIC:
            ivs = [(index.result, k) for index, k in linalg.ivs_read(body)]
        else:
            ivs = [(body.arguments[k], k) for k in range(len(loops))]
        for value, k in ivs:
            iv = loops[k].iv
            iv.value = iv.value or value
            symbolic.define(value, Polynomial.of(iv))
        if op.name == "scf.for" and loops:
            self._define_derived_ivs(op, loops[0])
        return loops or [Scope()]

    def _define_derived_ivs(self, op: ir.Operation, loop: Loop) -> None:
        """Express by the induction variable each carry that grows by the same amount each time."""
        symbolic, body = self._symbolic, walk.body(op)
        passed = symbolic.apply("divui", Polynomial.of(loop.iv) - loop.lower, loop.step)
        for (first, then), (carry, _) in joins.joins(op):
            update = walk.definer(then.value) if carry.type == types.index() else None
            if update is not None and update.name == "arith.addi" and update.operands[0] == carry:
                amount = update.operands[1]
                if walk.block_of(amount) != body or walk.constant_int(amount) is not None:
                    symbolic.define(carry, symbolic.of(first.value) + symbolic.of(amount) * passed)

    def _place(self, check: _Check) -> None:
        index, extent = check.access.index, check.access.extent
        claims = [extent - 1 - index, index, -extent + MAX]
        if all(claim.interval().low >= 0 for claim in claims):
            return
        facts = [fact for scope in check.scopes[-_MAX_HOISTING:] for fact in scope.facts]
        if any(scope.condition == ZERO for scope in check.scopes) or proves(claims, facts):
            return
        if (symbol := index.symbol) is not None and symbol.operation == "truncate":
            # It is enough that nothing wraps round.
            whole, size = symbol.operands[0], Polynomial.of(symbol.interval.high + 1)
            claims[:2] = [self._symbolic.apply("minsi", extent, size) - 1 - whole, whole]
        *outer, here = self._levels
        if (own := _range_of(check, here.depth)) is not None:
            if any(own in x.reached for x in outer[-_MAX_HOISTING:]):
                return
            here.reached.add(own)
        loops = [x for x in outer if here.depth - x.depth <= _MAX_HOISTING and self._repeats(x)]
        for level in loops:
            range_ = _range_of(check, level.depth)
            if range_ is not None and level is loops[0]:
                return self._require(level, range_, check)
            if _can_dry_run(check, level.depth) and (
                test := sufficient(claims, facts, level.depth)
            ):
                return level.dry_runs.append((test, check))
            if range_ is not None:
                return self._require(level, range_, check)
        if (range_ := own) is None:
            return here.dry_runs.append((sufficient(claims, facts, here.depth), check))
        if check.access.is_equation:
            return self._require_early(here, range_, check)
        for level in loops:
            if test := sufficient(claims, facts, level.depth):
                with ir.InsertionPoint(level.anchor):
                    return self._require(here, range_, check, level.emitter.formula(test))
        self._require(here, range_, check)

    def _repeats(self, level: _Level) -> bool:
        return isinstance(self._scopes[level.depth], Loop) or level.anchor.name == "scf.while"

    def _is_new(self, level: _Level, range_: IndexRange) -> bool:
        is_old = any(range_ in x.checked for x in self._levels if x.depth <= level.depth)
        level.checked.add(range_)
        return not is_old

    def _require(
        self, level: _Level, range_: IndexRange, check: _Check, is_safe: ir.Value | None = None
    ) -> None:
        if self._is_new(level, range_):
            offset = range_.start.offset
            # Offsets that are far apart could wrap round between the ends.
            shift = offset if abs(offset) <= MAX_EXTENT else 0
            key = level.barrier, is_safe, range_._replace(start=range_.start - shift)
            group = level.groups.setdefault(key, _Group(level.anchor, is_safe))
            group.members[offset] = range_, check

    def _build_groups(self, level: _Level) -> None:
        emitter = Emitter()
        for group in level.groups.values():
            for index in group.anchor.operands:
                if index.type == types.index():
                    emitter.learn(self._symbolic.of(index), index)
            for offset in dict.fromkeys((min(group.members), max(group.members))):
                range_, check = group.members[offset]
                with ir.InsertionPoint(group.anchor), check.op.location:
                    fits = emitter.is_within(range_)
                    if group.is_safe is not None:
                        fits = build.arith("ori", group.is_safe, fits)
                    build.require(fits, check.message)

    def _require_early(self, level: _Level, range_: IndexRange, check: _Check) -> None:
        """Compare shapes as soon as they are known: MLIR folds a cast into the ops before it."""
        if not self._is_new(level, range_):
            return
        block, last = level.anchor.block, level.barrier
        for symbol in _ingredients([range_.start]):
            source = None if symbol.value is None else walk.definer(symbol.value)
            is_here = source is not None and source.block == block
            if source and is_here and (last is None or last.is_before_in_block(source)):
                last = source
        with ir.InsertionPoint.after(last) if last else ir.InsertionPoint.at_block_begin(block):
            build.require(Emitter().is_within(range_), check.message)

    def _build_dry_runs(self, level: _Level) -> None:
        """Give one dry run to the checks that lie in the same scopes."""
        nests: dict[tuple[Scope, ...], dict[IndexRange, _Check]] = {}
        for _, check in level.dry_runs:
            depth = len(check.scopes) - len(check.access.scopes)
            depth = depth if _range_of(check, depth) else len(check.scopes)
            range_ = _range_of(check, depth)
            assert range_ is not None
            nests.setdefault(tuple(check.scopes[level.depth : depth]), {}).setdefault(range_, check)

        def require_all(checks: dict[IndexRange, _Check], emitter: Emitter) -> None:
            for range_, check in checks.items():
                with check.op.location:
                    build.require(emitter.is_within(range_), check.message)

        def build_all() -> list[ir.Value]:
            emitter = Emitter()
            for scopes, checks in nests.items():
                values = [x for check in checks.values() for x in _values(check, level.depth)]
                emitter.dry_run(scopes, set(_ingredients(values)), partial(require_all, checks))
            return []

        with build.before(level.anchor), remarks.scaffolding(level.anchor):
            is_safe = level.emitter.formula(join(True, (test for test, _ in level.dry_runs)))
            build.if_else(is_safe, list, build_all)
        level.dry_runs.clear()


def _values(check: _Check, depth: int) -> Iterator[Polynomial]:
    """Yield all that decides a check within `depth` scopes."""
    yield from (check.access.index, check.access.extent)
    for scope in check.scopes[depth:]:
        yield from [] if scope.condition is None else [scope.condition]
        yield from (scope.lower, scope.upper, scope.step) if isinstance(scope, Loop) else ()


def _ingredients(values: Sequence[Polynomial]) -> list[Symbol]:
    roots = [symbol for value in values for symbol in value.symbols]
    return post_order(roots, lambda symbol: (x for y in symbol.operands for x in y.symbols))


def _can_dry_run(check: _Check, depth: int) -> bool:
    is_understood = all(scope.condition is not None for scope in check.scopes[depth:])
    return is_understood and all(x.opacity <= depth for x in _values(check, depth))


def _range_of(check: _Check, depth: int) -> IndexRange | None:
    """Return all that a check covers within `depth` scopes, if that is a `IndexRange`."""
    start, steps, conditions = check.access.index, [], dict[Polynomial, None]()
    for scope in reversed(check.scopes[depth:]):
        if scope.condition is None:
            return None
        conditions[scope.condition] = None
        if isinstance(scope, Loop) and (slope := start.slope(scope.iv)) != ZERO:
            if slope is None:
                return None
            steps.append((slope * scope.step, scope.last))
            start = start.substitute(scope.iv, scope.lower)
    conditions.pop(ONE, None)
    parts = [start, check.access.extent, *conditions, *(x for step in steps for x in step)]
    if any(part.depth > depth for part in parts):
        return None
    return IndexRange(start, check.access.extent, tuple(steps), tuple(conditions))
