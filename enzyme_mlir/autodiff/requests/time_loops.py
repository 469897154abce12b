"""Keeps the tape of a gradient within its budget, by a second version that has checkpoints.

    func @gradient(%steps, %u) {           func @gradient(%steps, %u) {
      %tape = alloc(%steps, %n)     ==>      scf.if 8 * %steps * %n > budget {
      scf.for ...                              call @with_checkpoints(%steps, %u)
    }                                        } else { %tape = alloc(%steps, %n) ... } }

A *time loop* is one whose tape can outgrow its data. A gradient without one stays as it is. The
test comes as soon as the size is known, which for an `scf.while` is in the loop. If the gradient
may have written its caller's buffers by then, it copies them first, and puts them back to start
again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.joins import LOOPS
from enzyme_mlir.autodiff.requests.budgets import Budget
from enzyme_mlir.autodiff.reverse.costs import UNKNOWN_COUNT
from enzyme_mlir.autodiff.reverse.loop_preparation import TRIP_COUNT, count_iterations
from enzyme_mlir.autodiff.reverse.tape_sizes import (
    Estimate,
    Size,
    as_count,
    combine,
    is_tape,
    real,
    total,
)
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect import checkpoints
from enzyme_mlir.dialect.marks import version_test
from enzyme_mlir.errors import OVER_BUDGET, Error
from enzyme_mlir.ir import buffers, build, remarks, rewrite, types, walk

_TAG = "budgeted loop "
_LARGE = 1024
"""Stands for each extent and trip count that is not static, to compare how two sizes grow."""
_GAIN = 16
"""A tape of less than this many times its loop's data is not worth running the loop again."""
_MAX_COPY = 4
"""The copies for starting again may be this many times the tape of one iteration."""
_MAX_DEPTH, _MAX_LATE_TESTS = 4, 16
"""Deeper loops and further tests are not considered, so that the time stays linear."""


def within_budget(
    workspace: Workspace,
    budget: Budget,
    primal: ir.Operation,
    another: Callable[[], ir.Operation],
    derive: Callable[[ir.Operation], ir.Operation],
) -> ir.Operation:
    """Return what `derive` makes of a normalized function, of which `another` gives a copy."""
    if _holds_gradient(workspace, primal) or not _tag_loops(workspace, primal):
        return derive(primal)
    gradient = _Gradient(workspace, derive(primal), budget.bytes)
    if not gradient.measure():
        return gradient.function
    # A size that is static and still to be tested is too large.
    is_open = all(isinstance(size, ir.Value) for size in gradient.sizes.values())
    if is_open and budget.can_restart:
        gradient.add_tests(None)
    elif not (is_open and gradient.test_in_entries(budget.in_entries)):
        _tag_loops(workspace, copy := another())
        if not _ask_for_checkpoints(workspace, copy, gradient.time_loops, budget.bytes):
            return gradient.function
        try:
            fallback = derive(copy)
        except Error as error:  # The user did not ask for checkpoints.
            _decline(next(iter(gradient.time_loops.values())), error.message)
            return gradient.function
        gradient.add_tests(fallback)
    simplify(gradient.function)
    return gradient.function


def _tag(loop: ir.Operation) -> str | None:
    name = loop.location.name_str if loop.location.is_a_name() else ""
    return name if name.startswith(_TAG) else None


def _named(workspace: Workspace, root: ir.Operation, *names: str) -> list[ir.Operation]:
    return [op for function in workspace.closure(root) for op in walk.named(function, *names)]


def _holds_gradient(workspace: Workspace, primal: ir.Operation) -> bool:
    """Its tape would be part of every checkpoint."""
    made = _named(workspace, primal, "memref.alloc", "enzyme.init")
    return any(is_tape(op) or types.is_stack(op.result.type) for op in made)


def _tag_loops(workspace: Workspace, primal: ir.Operation) -> bool:
    """Number, in their locations, the loops whose author has not decided on checkpoints."""
    loops = _named(workspace, primal, *LOOPS)
    decided = {x for y in loops if checkpoints.attributes_of(y) for x in walk.named(y, *LOOPS)}
    for number, loop in enumerate(loops):
        if loop not in decided:
            loop.location = ir.Location.name(f"{_TAG}{number}", loop.location)
    return len(decided) < len(loops)


def _ask_for_checkpoints(
    workspace: Workspace, primal: ir.Operation, tags: Collection[str | None], budget: int
) -> bool:
    """Share `budget` among these loops, and those around them, which would pile up their states."""
    chosen = []
    for function in workspace.closure(primal):
        found = [x for x in walk.named(function, *LOOPS) if _tag(x) in tags]
        around = (x for loop in found for x in walk.ancestors(loop) if x.name in LOOPS and _tag(x))
        if loops := list(dict.fromkeys([*found, *around])):
            aliasing = workspace.aliasing.of(function)
            for loop in (x for x in loops if _obstacle(aliasing, x) is None):
                # A callee would put back a buffer that it only reads, and that may be read-only.
                effects = aliasing.effects(loop)
                if function == primal or not any(x.shared for x in effects.reads - effects.writes):
                    chosen.append(loop)
    for loop in chosen:
        loop.attributes[checkpoints.MEMORY_BUDGET] = build.i64(max(budget // len(chosen), 1))
    return bool(chosen)


def _obstacle(aliasing: Aliasing, loop: ir.Operation) -> str | None:
    if aliasing.effects(loop).opaque:
        return "it has effects that must not be repeated"
    kinds = [x.type for x in behaviour.handles([*loop.operands, *walk.captured(loop)])]
    if any(types.is_pointer(x) or types.is_unranked(x) for x in kinds):
        return "it uses memory that is not a ranked buffer"
    made = (x for y in behaviour.handles(loop.results) for x in aliasing.memory(y).allocations)
    if any(loop in walk.ancestors(op) for op in made):
        return "it allocates a buffer that outlives one iteration"
    return None


def _indexed(loop: ir.Operation) -> list[ir.Value]:
    """Return the buffers and tensors of which the induction variable picks a part."""

    def computed(value: ir.Value) -> list[ir.Value]:
        users = (x for x in walk.users(value) if behaviour.is_arithmetic(x.name))
        return [x for user in users for x in user.results if not types.is_differentiable(x.type)]

    indices = post_order([walk.body(loop).arguments[0]], computed) if loop.name == "scf.for" else []
    operands = (x for index in indices for user in walk.users(index) for x in user.operands)
    return _data(behaviour.viewed(x) for x in operands if types.shape(x.type))


def _data(values: Iterable[ir.Value]) -> list[ir.Value]:
    """Leave out tapes."""
    sources = {x: walk.definer(behaviour.viewed(x)) for x in values if not types.is_stack(x.type)}
    return [x for x, source in sources.items() if source is None or not is_tape(source)]


class _Gradient:
    """A finished gradient at width 1. A *place* is the position of one of its outermost ops."""

    def __init__(self, workspace: Workspace, function: ir.Operation, budget: int) -> None:
        self.function, self._symbols, self._budget = function, workspace.symbols, budget
        self._aliasing = cache(workspace.aliasing.of)
        self._guess = Estimate(workspace.symbols, guess=_LARGE)
        self._entry = walk.body(function)
        self._ops = walk.ops(self._entry)
        self._places = {op: place for place, op in enumerate(self._ops)}
        self._searched: dict[ir.Operation, list[ir.Operation]] = {}
        self.time_loops: dict[str | None, ir.Operation] = {}
        """By their tags."""
        self.sizes: dict[int, Size] = {}
        """The bytes to compare with the budget at each place."""
        self._limits: dict[int, ir.Value] = {}
        """For the place of an `scf.while`, the iterations that fit in its share."""
        self._undone: dict[ir.Value, None] = {}
        """The buffers that may have been written by the last test."""
        self._live: dict[int, list[ir.Value]] = {}
        """The function's own buffers that exist at the place of each late test."""
        self._late_tests = 0
        self._guessed: set[ir.Operation] = set()
        """The outermost ops, and the time loops in them, of whose tapes the size is a guess."""

    def measure(self) -> bool:
        """Find the time loops, and build what the tests need. Return whether any is needed."""
        parts = {op: found for op in self._ops if (found := self._time_loops_in(op, 0, False))}
        # What an `scf.while` has taped is still there while the other version runs.
        share = self._budget / 2 / max(sum(op.name == "scf.while" for op in parts), 1)
        for op, loops in parts.items():
            if self._limit(op, share) if op.name == "scf.while" else self._add_size(op):
                self.time_loops.update((_tag(loop), loop) for loop in loops)
                self._guessed.update(loops if op in self._guessed else ())
            else:
                _decline(loops[0], "its length is known too late to start again")
        self.sizes = {
            place: size
            for place, size in self.sizes.items()
            if isinstance(size, ir.Value) or size > self._budget
        }
        if self.sizes or self._limits:
            return True
        for loop in filter(self._guessed.__contains__, self.time_loops.values()):
            _decline(loop, "only the run tells its size")
        return False

    def test_in_entries(self, requests: Sequence[ir.Operation]) -> bool:
        """Test as the function around each request starts, if the size is known so early."""
        if not requests or self._limits or list(self.sizes) != [0]:
            return False
        sizes = []
        for op in requests:
            entry = walk.body(next(x for x in walk.ancestors(op) if x.name == "func.func"))
            pairs = zip(self._entry.arguments, op.operands, strict=True)
            passed = {x: operand for x, operand in pairs if x.type == operand.type}
            with build.at_start(entry):
                estimate = Estimate(self._symbols, {x: x for x in entry.arguments}, passed=passed)
                if (size := estimate.number(real(self.sizes[0]))) is None:
                    return False
            sizes.append(size)
        for size in sizes:
            with build.after_definition(size):
                build.require(build.cmpf("ule", size, real(self._budget)), OVER_BUDGET)
        self._remark()
        return True

    def _remark(self) -> None:
        for loop in self.time_loops.values():
            budget = f"the memory budget of {self._budget:,} bytes"
            guess = f", by a guess: a count that only the run tells is taken for {UNKNOWN_COUNT}"
            caveat = guess if loop in self._guessed else ""
            remarks.remark(loop, f"checkpointed when the tape would exceed {budget}{caveat}")

    def add_tests(self, fallback: ir.Operation | None) -> None:
        """Have a test that fails call `fallback`, or without one fail with `OVER_BUDGET`."""
        self._remark()
        with build.at_start(self._entry):
            saved = {buffer: buffers.read(buffer) for buffer in self._undone}
        tests = []
        for place, size in self.sizes.items():
            with build.before(self._ops[place]):
                exceeds = build.cmpf("ogt", real(size), real(self._budget))
                tests.append((place, version_test(exceeds, False)))
        tests += [(place + 1, _stop_at(self._ops[place], x)) for place, x in self._limits.items()]

        def leave(place: int) -> Sequence[ir.Value]:
            for buffer, contents in saved.items() if place else ():
                buffers.write(contents, buffer)
            if fallback is None:
                build.require(build.truth(False), OVER_BUDGET)
                return []
            for buffer in self._live.get(place, ()):
                buffers.free(buffer)
            return list(build.call(fallback, list(self._entry.arguments)).results)

        for place, exceeds in tests:
            if fallback is not None:
                _branch_after(exceeds.owner.operation, partial(leave, place))
            else:
                with build.after_definition(exceeds):
                    build.if_else(exceeds, partial(leave, place))

    def _time_loops_in(self, op: ir.Operation, depth: int, is_nested: bool) -> list[ir.Operation]:
        """Within one, another must be a counted loop over nothing but time."""
        if (callee := self._symbols.callee(op)) is not None:
            if callee not in self._searched:
                self._searched[callee] = []
                self._searched[callee] = self._time_loops_in(callee, depth, is_nested)
            return self._searched[callee]
        found = []
        if op.name in LOOPS and _tag(op):
            if (depth := depth + 1) > _MAX_DEPTH or not (taped := _number(self._guess.of_op(op))):
                return []
            is_fit = not is_nested or (op.name == "scf.for" and not _indexed(op))
            found += [op] * (is_fit and self._outgrows_data(op, taped))
        inner = (x for block in walk.blocks(op) for x in walk.ops(block))
        is_nested = is_nested or bool(found)
        return found + [y for x in inner for y in self._time_loops_in(x, depth, is_nested)]

    def _outgrows_data(self, loop: ir.Operation, taped: float) -> bool:
        function = walk.function_of(loop)
        assert function is not None
        aliasing = self._aliasing(function)
        writes, captured = aliasing.effects(loop).writes, behaviour.handles(walk.captured(loop))
        written = (x for x in captured if aliasing.memory(x) in writes)
        data = _data([*loop.results, *written, *_indexed(loop)])
        if taped <= _GAIN * _number(total(map(self._guess.of_value, data))):
            return False
        if (obstacle := _obstacle(aliasing, loop)) is not None:
            _decline(loop, obstacle)
        return obstacle is None

    def _estimate(self, place: int) -> Estimate:
        made = (x for op in self._ops[:place] for x in op.results)
        return Estimate(self._symbols, {x: x for x in (*self._entry.arguments, *made)})

    def _add_size(self, op: ir.Operation) -> bool:
        """Add the tape of `op` to those before it, at the first place where that is known."""
        place = first = max(self.sizes, default=0)
        with build.before(self._ops[place]):
            size = (estimate := self._estimate(place)).of_op(op)
        sources = (
            self._places.get(x.owner.operation, -1) for x in estimate.missed if walk.definer(x)
        )
        place = max([first, *(x + 1 for x in sources if x < self._places[op])])
        if place > first and not self._can_undo(place, self._guess.of_op(op)):
            return False
        with build.before(self._ops[place]):
            size = (estimate := self._estimate(place)).of_op(op) if place > first else size
            self.sizes[place] = total([self.sizes.get(first, 0), size])
        self._guessed.update([op] * estimate.has_guessed)
        return True

    def _limit(self, loop: ir.Operation, share: float) -> bool:
        place = self._places[loop]
        if not self._can_undo(place + 1, self._guess.within(loop)):
            return False
        with build.before(loop):
            each = (estimate := self._estimate(place)).within(loop)
            self._limits[place] = as_count(combine("divf", share, each), least=0)
        self._guessed.update([loop] * estimate.has_guessed)
        return True

    def _can_undo(self, place: int, taped: Size) -> bool:
        """Whether copies that cost little beside `taped` can undo all that comes before `place`."""
        self._late_tests += 1
        if self._late_tests > _MAX_LATE_TESTS:
            return False
        aliasing, arguments = self._aliasing(self.function), list(self._entry.arguments)
        effects = list(map(aliasing.effects, self._ops[:place]))
        if any(each.opaque or not all(x.is_local for x in each.frees) for each in effects):
            return False
        written = {memory for each in effects for memory in each.writes}
        given = [x for x in behaviour.handles(arguments) if aliasing.memory(x) in written]
        earlier = aliasing.ops[: aliasing.position(self._ops[place])]
        freed = {memory for op in earlier for memory in aliasing.own_effects(op).frees}
        made = (op.result for op in earlier if op.name == "memref.alloc")
        live = [x for x in made if aliasing.memory(x) not in freed]
        if (
            any(memory.foreign for memory in written)
            or any(walk.block_of(x) != self._entry for x in live)
            or any(not types.is_memref(x.type) or types.holds_handles(x.type) for x in given)
            or _number(total(map(self._guess.of_value, given))) > _MAX_COPY * _number(taped)
        ):
            return False
        self._undone.update(dict.fromkeys(given))
        self._live[place] = live
        return True


def _number(guessed: Size) -> float:
    assert not isinstance(guessed, ir.Value)
    return guessed


def _decline(loop: ir.Operation, reason: str) -> None:
    remarks.remark(loop, f"not checkpointed, however large its tape: {reason}")


def _stop_at(loop: ir.Operation, limit: ir.Value) -> ir.Value:
    """End an `scf.while` after `limit` iterations, and build whether it ran that many."""
    loop = count_iterations(loop)
    rewrite.discard(loop, TRIP_COUNT)
    with build.before(test := walk.terminator(walk.body(loop))):
        fits = version_test(build.cmpi("ult", test.operands[-1], limit), True)
        test.operands[0] = build.arith("andi", test.operands[0], fits)
    with build.after(loop):
        return version_test(build.cmpi("uge", loop.results[-1], limit), False)


def _branch_after(test: ir.Operation, otherwise: Callable[[], Sequence[ir.Value]]) -> None:
    """Run the rest of the block only if `test` is false."""
    *rest, end = walk.following(test)

    def go_on() -> list[ir.Value]:
        rewrite.move_here(*rest)
        return list(end.operands)

    with build.before(end):
        rewrite.rebuild(end, list(build.if_else(test.result, otherwise, go_on).results))
