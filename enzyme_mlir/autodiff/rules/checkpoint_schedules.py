"""The adjoint of a checkpointed loop, which `loop_preparation` has outlined as a segment function.

The forward sweep runs the loop with no tape, and pushes its state at each checkpoint. The reverse
sweep pops a state and either differentiates the iterations from there, if they are few enough, or
advances to push another. Buffers are restored in place, so those that alias still do.

The schedules need the number of iterations, which for an `scf.while` a dry run counts. One that has
a budget is binomial over stretches of iterations, and is chosen at run time from the tape's size.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import isqrt

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff.reverse import costs, tape_remarks
from enzyme_mlir.autodiff.reverse.loop_preparation import Replay
from enzyme_mlir.autodiff.reverse.reverse_mode import Ports, Reverse
from enzyme_mlir.autodiff.reverse.tape import Stack
from enzyme_mlir.autodiff.reverse.tape_sizes import (
    Estimate,
    as_count,
    as_size,
    combine,
    product,
    total,
)
from enzyme_mlir.autodiff.stablehlo.lane_max import lane_max
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, hlo, types, walk
from enzyme_mlir.ir.addresses import Span
from enzyme_mlir.ir.footprints import has_footprint

_FORWARD, _REVERSE = 0, 1
_STATES_IN_FLIGHT = 3
"""Beside the checkpoints: the one that is popped, the one that is pushed, and the final state."""


class CheckpointedLoop:
    def __init__(self, r: Reverse, call: ir.Operation) -> None:
        self.r = r
        self.call = call
        self.replay = replay = Replay.of(call)
        self.segment = r.callee(call)
        self.operands = list(call.operands)
        self.count = self.operands[1]
        """The number of iterations, once the dry run of an `scf.while` has been built."""
        self.is_shared = (
            bool(replay.counted)
            and walk.constant_int(self.count) is None
            and hlo.holds_hlo(self.segment)
        )
        """Whether the lanes of a later batch will all follow the schedule of the longest."""
        # The shadows of carried handles are carries too. They follow all the primal operands.
        extra = len(call.results) - replay.carries
        self.carries = [
            *range(2, 2 + replay.carries),
            *range(replay.arguments, replay.arguments + extra),
        ]
        self.longest, self.depth = self._limits()
        self.length: build.Extent = replay.stretch
        """The iterations that are differentiated at once."""
        self.checkpoints: build.Extent = replay.checkpoints
        self.level = r.level_of_seeds(call)
        self.marks = self._marks()
        self.ports = Ports.of(self.segment, self.marks)
        self._refuse_what_cannot_be_replayed()
        self.changing, self.overwritten, self.visible = self._classify_buffers()
        state = [self.count, *(self.operands[i] for i in self.carries)]
        kinds = [_stored(value.type) for value in state] + list(map(_contents, self.changing))
        self.stacks: list[Stack] = [r.new_stack(kind) for kind in kinds]

    def _marks(self) -> Marks:
        """A carry that is active in any iteration is active at both ends of every segment."""
        marks = self.r.activity.marks_of(self.call)
        inner = self.r.workspace.activity(self.segment, marks)
        loop = next(op for op in walk.ops(walk.body(self.segment)) if op.name in joins.STRUCTURED)
        met, returned = joins.joins(loop), walk.terminator(walk.body(self.segment)).operands
        carried = [met[ir.OpResult(result).result_number] for result in returned]
        active = [i for i, join in enumerate(carried) if inner.positions(join.targets)]
        arguments = {*marks.arguments, *(self.carries[i] for i in active)}
        return Marks(tuple(sorted(arguments)), tuple(sorted({*marks.results, *active})))

    def _refuse_what_cannot_be_replayed(self) -> None:
        summary = self.r.workspace.aliasing.summaries[self.segment]
        kinds = [handle.type for handle in behaviour.handles(self.operands)]
        if summary.opaque:
            problem = "it calls a function whose effects are unknown"
        elif any(passed.allocated or passed.freed for passed in summary.memories):
            problem = "it allocates or frees a buffer that outlives one iteration"
        elif any(not types.is_memref(kind) or types.holds_handles(kind) for kind in kinds):
            problem = "it uses memory that is not a ranked buffer of numbers"
        else:
            return
        raise error_at(self.call, f"cannot checkpoint this loop: {problem}")

    def _classify_buffers(self) -> tuple[list[ir.Value], list[ir.Value], list[ir.Value]]:
        """Return the buffers to save at each checkpoint, to save once, and to put back at last."""
        aliasing, call = self.r.aliasing, self.call
        effects, start = aliasing.own_effects(call), aliasing.earliest(call)
        start += start == aliasing.position(call)
        changing, overwritten, visible = [], [], []
        for buffer in dict.fromkeys(behaviour.handles(self.operands[: self.replay.arguments])):
            memory = aliasing.memory(buffer)
            if memory in effects.writes:
                changing += [buffer] * any(map(memory.may_alias, effects.reads))
            elif memory in effects.reads and (
                self.r.lifetimes.is_exposed(memory) or aliasing.is_written(memory, start)
            ):
                overwritten.append(buffer)
            else:
                continue
            visible += [buffer] * (not memory.is_local or memory.travels)
        return changing, overwritten, visible

    def build_adjoint(self) -> None:
        r, call = self.r, self.call
        once = [r.new_stack(_contents(buffer)) for buffer in self.overwritten]
        with build.before(call):
            for stack, buffer in zip(once, self.overwritten, strict=True):
                reason = "the loop is run again, and this buffer may be overwritten by then"
                tape_remarks.mark(buffers.push(stack.forward, buffers.read(buffer)), reason)
            if not self.replay.counted:
                self.count = self._dry_run()
            elif self.is_shared:
                self.count = lane_max(self.count)
            if self.replay.budget:
                self.length, self.checkpoints = self._schedule()
            elif not self.replay.binomial:
                self.length = self._segment_length()
            _, used, *results = self._forward().results

        final = [buffers.read(buffer) for buffer in self.visible]
        for stack, buffer in zip(once, self.overwritten, strict=True):
            self._put_back(buffers.pop(stack.reverse), buffer)
        self._reverse(used)
        for contents, buffer in zip(final, self.visible, strict=True):
            self._put_back(contents, buffer)
        r.replace_primal(call, results)

    def _put_back(self, contents: ir.Value, buffer: ir.Value) -> None:
        """An argument that only an overlap can change may be read-only if there is none."""
        aliasing, memory = self.r.aliasing, self.r.aliasing.memory(buffer)
        effects = aliasing.effects(self.r.function)
        changed = [x for x in effects.writes if x.may_alias(memory)]
        arguments = walk.body(self.r.function).arguments
        others = [arguments[i] for x in changed for i in x.arguments]
        if (
            memory in changed
            or effects.opaque
            or self.r.lifetimes.is_exposed(memory)
            or any(x.foreign or x.allocations for x in changed)
            or not all(types.is_memref(x.type) and has_footprint(x.type) for x in (buffer, *others))
        ):
            buffers.write(contents, buffer)
            return
        span = Span.of(buffer)
        is_apart = build.all_of(span.is_apart_from(Span.of(x)) for x in others)
        build.if_else(is_apart, list, lambda: list(buffers.write(contents, buffer).results))

    def _dry_run(self) -> ir.Value:
        """Run the whole loop, put back the buffers that it changed, and return its trip count."""
        initial = [buffers.read(buffer) for buffer in self.changing]
        iterations = build.call(self.segment, self.operands).results[self.replay.carries - 1]
        for contents, buffer in zip(initial, self.changing, strict=True):
            buffers.write(contents, buffer)
        return iterations

    def _limits(self) -> tuple[int | None, int | None]:
        """Return the most iterations that are differentiated at once, and the most states kept.

        A back end without a heap needs both to be static.
        """
        checkpoints = self.replay.checkpoints
        count = walk.constant_int(self.count) if self.replay.counted else None
        if self.replay.budget:
            return None, None
        if self.replay.binomial:
            depth = checkpoints + 1 if count is None else min(checkpoints + 1, count)
            return self.replay.stretch, depth
        if count is None:
            return None, checkpoints or None
        length = -(-count // checkpoints) if checkpoints else isqrt(max(count - 1, 0)) + 1
        return length, -(-count // max(length, 1))

    def _segment_length(self) -> ir.Value:
        if self.longest is not None:
            return build.index(self.longest)
        if self.replay.checkpoints:
            return build.arith("ceildivui", self.count, self.replay.checkpoints)
        iterations = build.cast_integer(self.count, types.integer(64))
        real = build.value("arith.uitofp", [iterations], ir.F64Type.get())
        root = build.value("math.ceil", [build.value("math.sqrt", [real])])
        return build.cast_integer(
            build.value("arith.fptoui", [root], iterations.type), types.index()
        )

    def _schedule(self) -> list[ir.Value]:
        """Call a function that gives `length` and `checkpoints`, once the tape can be measured."""
        operands = self._arguments(build.index(0), self.count, self._initial())
        function = self.r.workspace.define(
            self.segment, "schedule", [x.type for x in operands], lambda x: x[:2]
        )
        state = [*self.carries, *map(self.operands.index, self.changing)]
        gradient = self.r.mode.combined(self.segment, self.marks, self.level)
        arguments = self.r.workspace.symbols, function, gradient, self.replay, state
        self.r.mode.last_steps.append(partial(_define_schedule, *arguments))
        return list(build.call(function, operands).results)

    def _step(self, remaining: ir.Value, used: ir.Value) -> build.Extent:
        """Return how far to advance from a checkpoint that has `used` others below it."""
        if not self.replay.binomial:
            return self.length
        stretches = build.arith("ceildivui", remaining, self.length)
        spare = build.arith("subi", self.checkpoints, used)
        progress = build.value("enzyme.binomial_progress", [stretches, spare])
        return build.multiply(progress, self.length)

    def _initial(self) -> list[ir.Value]:
        return [self.operands[i] for i in self.carries]

    def _forward(self) -> ir.Operation:
        def test(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            return build.cmpi("ult", state[0], self.count), state

        def body(state: list[ir.Value]) -> list[ir.Value]:
            start, used, *carries = state
            self._push(_FORWARD, start, carries)
            remaining = build.arith("subi", self.count, start)
            step = self._step(remaining, used)
            end = build.arith("addi", start, build.arith("minui", step, remaining))
            return [end, build.arith("addi", used, 1), *self._advance(start, end, carries)]

        zero = build.index(0)
        return build.while_loop([zero, zero, *self._initial()], test, body)

    def _reverse(self, used: ir.Value) -> None:
        r, ports = self.r, self.ports
        shadows = {i: r.shadow(self.operands[i]) for i in ports.shadows if i not in self.carries}
        # Each adjoint belongs to a carry, or sums the gradient of a captured value.
        results = dict(zip(self.carries, self.call.results, strict=True))
        adjoints = [r.take_dense(results.get(i, self.operands[i])) for i in ports.gradients]

        def test(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            return build.cmpi("ugt", state[0], 0), state

        def body(state: list[ir.Value]) -> Sequence[ir.Value]:
            end, used, *adjoints = state
            start, carries = self._pop()
            below = build.arith("subi", used, 1)
            if self.replay.binomial:
                start, below, *carries = self._subdivide(end, [start, below, *carries]).results
            length = build.arith("subi", end, start)
            if self.longest is not None:
                length = build.arith("minui", length, self.longest)
            last = build.arith("addi", start, 1 if self.longest == 1 else length)
            return [start, below, *self._gradient(start, last, carries, shadows, adjoints)]

        loop = build.while_loop([self.count, used, *adjoints], test, body)
        r.add_all([self.operands[i] for i in ports.gradients], list(loop.results)[2:])

    def _subdivide(self, end: ir.Value, inits: list[ir.Value]) -> ir.Operation:
        """Advance to the last stretch before `end`. Through a branch, XLA would copy the stacks."""

        def test(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            return build.cmpi("ugt", build.arith("subi", end, state[0]), self.length), state

        def body(state: list[ir.Value]) -> list[ir.Value]:
            start, used, *carries = state
            self._push(_REVERSE, start, carries)
            middle = build.arith("addi", start, self._step(build.arith("subi", end, start), used))
            return [middle, build.arith("addi", used, 1), *self._advance(start, middle, carries)]

        return build.while_loop(inits, test, body)

    def _arguments(
        self, start: ir.Value, end: ir.Value, carries: Sequence[ir.Value]
    ) -> list[ir.Value]:
        end = build.arith("minui", end, self.operands[1]) if self.is_shared else end
        current = {0: start, 1: end, **dict(zip(self.carries, carries, strict=True))}
        return [current.get(i, operand) for i, operand in enumerate(self.operands)]

    def _advance(self, start: ir.Value, end: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        return list(build.call(self.segment, self._arguments(start, end, carries)).results)

    def _gradient(
        self,
        start: ir.Value,
        end: ir.Value,
        carries: list[ir.Value],
        shadows: dict[int, ir.Value],
        adjoints: list[ir.Value],
    ) -> list[ir.Value]:
        ports, primal = self.ports, self.call.results.types
        carried = iter(carries[self.replay.carries :])
        operands = self._arguments(start, end, carries)
        operands += [shadows[i] if i in shadows else next(carried) for i in ports.shadows]
        current = dict(zip(ports.gradients, adjoints, strict=True))
        operands += [current[self.carries[i]] for i in ports.seeds]
        gradient = self.r.mode.combined(self.segment, self.marks, self.level)
        remark = " (one stretch between checkpoints is taped at a time)"
        self.r.mode.last_steps.append(partial(tape_remarks.amend, gradient, remark))
        call = build.call(gradient, operands, [*primal, *(x.type for x in adjoints)])
        return [
            new if i in self.carries else self.r.algebra.plus(current[i], new)
            for i, new in zip(ports.gradients, list(call.results)[len(primal) :], strict=True)
        ]

    def _push(self, side: int, iteration: ir.Value, carries: Sequence[ir.Value]) -> None:
        carries = [_convert("extui", x, _stored(x.type)) for x in carries]
        state = [iteration, *carries, *map(buffers.read, self.changing)]
        for position, (stack, value) in enumerate(zip(self.stacks, state, strict=True)):
            push = buffers.push(stack[side], value, self.depth if side == _FORWARD else 0)
            if position and side == _FORWARD:
                tape_remarks.mark(push, tape_remarks.CHECKPOINT)

    def _pop(self) -> tuple[ir.Value, list[ir.Value]]:
        iteration, *state = (buffers.pop(stack.reverse) for stack in self.stacks)
        count = len(self.carries)
        for contents, buffer in zip(state[count:], self.changing, strict=True):
            buffers.write(contents, buffer)
        pairs = zip(state, self._initial(), strict=False)
        return iteration, [_convert("trunci", x, initial.type) for x, initial in pairs]


def _define_schedule(
    symbols: Symbols,
    function: ir.Operation,
    gradient: ir.Operation,
    replay: Replay,
    state: Sequence[int],
) -> None:
    """Take the least memory with which each iteration runs twice, if that is within the budget.

    Otherwise the tape gets up to half of it, and iterations run more often. Fewer checkpoints than
    the logarithm of their number would make that too often.
    """
    given, end = list(walk.body(function).arguments), walk.terminator(walk.body(function))
    with build.before(end):
        arguments, count = list(walk.body(gradient).arguments), as_size(given[1])
        estimate = Estimate(symbols, dict(zip(arguments, given, strict=False)))
        iterations = count if replay.counted else costs.UNKNOWN_COUNT
        each = combine("divf", estimate.within(gradient), iterations)
        saved = total([8, *(estimate.of_value(arguments[i]) for i in state)])
        best = build.value("math.sqrt", [combine("divf", product(count, saved), each)])
        length = as_count(combine("minnumf", best, combine("divf", replay.budget / 2, each)))
        room = combine("subf", replay.budget, product(as_size(length), each))
        fitting = as_count(combine("subf", combine("divf", room, saved), _STATES_IN_FLIGHT))
        stretches = build.arith("ceildivui", given[1], length)
        enough = as_count(build.value("math.log2", [as_size(stretches)]))
        checkpoints = build.arith("minui", build.arith("maxui", fitting, enough), stretches)
        end.operands[0], end.operands[1] = length, checkpoints


def _stored(type_: ir.Type) -> ir.Type:
    """Some builds of MLIR cannot lower the store of an `i1`, and every `scf.while` carries one."""
    return types.integer(8) if type_ == types.integer(1) else type_


def _convert(name: str, value: ir.Value, type_: ir.Type) -> ir.Value:
    return value if value.type == type_ else build.value(f"arith.{name}", [value], type_)


def _contents(buffer: ir.Value) -> ir.Type:
    return types.tensor(types.shape(buffer.type), types.element(buffer.type))
