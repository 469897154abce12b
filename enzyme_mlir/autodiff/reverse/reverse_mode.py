"""Reverse mode at width 1: run the function, then run the adjoints of its ops backwards.

    func @f(%x) -> %y              func @f.gradient(%x, %dy) -> (%y, %dx)
      %y = math.sin %x       ==>     %y = math.sin %x
                                     %dx = arith.mulf %dy, math.cos %x

A rule uses any primal value as it stands, even one from inside a loop that has ended. The planner
in `tape` then makes those uses legal. The function at the root runs both sweeps. A callee is split
into two functions, joined by stacks.

Shadow memory is touched only by the reverse sweep. So a shadow is made there, from the shadows of
the arguments and by repeating views and allocations. A handle that travels can't be rebuilt that
way: `ForwardMode` has carried its shadow beside it, and says so with `enzyme.shadowed`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.activity import Activity, with_ancestors
from enzyme_mlir.analysis.byte_views import refuse_punning
from enzyme_mlir.analysis.calls import Summaries, post_order
from enzyme_mlir.analysis.choices import Level
from enzyme_mlir.analysis.discards import DiscardedAdjoints
from enzyme_mlir.analysis.flow import Hidden, Marks
from enzyme_mlir.analysis.privatizable import ScratchBuffers
from enzyme_mlir.autodiff import assertions, registry
from enzyme_mlir.autodiff.algebra import Algebra, zero_like
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.guards import Conditions, either
from enzyme_mlir.autodiff.interface import ReverseHelper, Saved
from enzyme_mlir.autodiff.reverse import tape_remarks
from enzyme_mlir.autodiff.reverse.lifetimes import REPLAY_MARK, Lifetimes, Stable
from enzyme_mlir.autodiff.reverse.tape import Planner, Scope, Stack
from enzyme_mlir.autodiff.reverse.tape_sizes import noting_tapes
from enzyme_mlir.autodiff.rule_functions import transient_ops
from enzyme_mlir.autodiff.workspace import Variants, Workspace
from enzyme_mlir.dialect.callees import FUNCTIONS, callee_type
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, remarks, rewrite, symbols, types, walk


class Ports(NamedTuple):
    """The active arguments and results of a function, by what the reverse sweep does with them."""

    shadows: list[int]
    """Arguments whose shadow it takes."""
    seeds: list[int]
    """Results whose adjoint it takes."""
    gradients: list[int]
    """Arguments whose adjoint it returns."""

    @staticmethod
    def of(function: ir.Operation, marks: Marks) -> Ports:
        type_ = walk.function_type(function)
        inputs, results = type_.inputs, type_.results
        memory = [i for i in marks.arguments if types.is_handle(inputs[i])]
        return Ports(
            [i for i in memory if not types.holds_handles(inputs[i])],
            [i for i in marks.results if not types.is_handle(results[i])],
            [i for i in marks.arguments if i not in memory],
        )


@dataclass(eq=False)
class Sweeps:
    """The functions that hold the two sweeps of one derivative. They may be one function."""

    forward: ir.Operation
    reverse: ir.Operation
    stacks: dict[object, Stack] = field(default_factory=dict)
    calls: list[tuple[ir.Operation, ir.Operation, Sweeps]] = field(default_factory=list)
    """The forward and reverse calls of each split callee, still without its stacks."""

    def add_stack(self, identity: object, entry: ir.Type) -> Stack:
        if self.forward == self.reverse:
            with build.at_start(walk.body(self.forward)):
                ends = [buffers.new_stack(entry)] * 2
        else:
            halves = (self.forward, self.reverse)
            ends = [walk.body(x).add_argument(types.stack_of(entry), x.location) for x in halves]
        self.stacks[identity] = Stack(*ends)
        return self.stacks[identity]


class ReverseMode:
    """Makes the gradient of a function, and of the callees that need one."""

    def __init__(self, workspace: Workspace, algebra: Algebra, atomic: bool) -> None:
        self.workspace = workspace
        self.algebra = algebra
        self.atomic = atomic
        self.replays: Summaries[bool] = Summaries(workspace.symbols, False, self._has_replay)
        self.last_steps: list[Callable[[], None]] = []
        """What rules have left to do until every function is complete."""
        self._variants = Variants(self._declare, self._define)

    def in_place(self, activity: Activity) -> None:
        """Turn a function that nothing calls into its `combined` form, and `finish`."""
        function = activity.graph.function
        sweeps = Sweeps(function, function)
        self._variants.made[function, activity.marks, None, Level.KEPT] = sweeps
        Reverse(self, activity, sweeps, None, Level.KEPT).run()
        self.finish()

    def combined(self, function: ir.Operation, marks: Marks, seeds: Level) -> ir.Operation:
        """Return `(arguments, shadows, seeds) -> (results, gradients)`, complete after `finish`."""
        return self._variants(function, marks, None, seeds).forward

    def split(
        self, function: ir.Operation, marks: Marks, stable: Sequence[int], seeds: Level = Level.KEPT
    ) -> Sweeps:
        """Return `arguments -> results` and `(stable arguments, shadows, seeds) -> gradients`."""
        return self._variants(function, marks, tuple(stable), seeds)

    def finish(self) -> None:
        self._variants.finish()
        self._pass_stacks()
        # The hints are also in the segments of checkpointed loops, which run as they are.
        halves = [f for x in self._variants.made.values() for f in (x.forward, x.reverse)]
        for function in self.workspace.closure(*halves):
            for op in walk.named(function, behaviour.SHADOWED):
                rewrite.replace(op, [op.operands[0]])
            for op in walk.named(function, "memref.alloc", "memref.dealloc", "func.call"):
                rewrite.discard(op, behaviour.SHADOW_MARK, REPLAY_MARK)
        for step in self.last_steps:
            step()

    def _declare(self, function: ir.Operation, marks: Marks, stable: Stable, _: Level) -> Sweeps:
        if stable is None:
            both = self.workspace.copy(function, "gradient")
            return Sweeps(both, both)
        ports, type_ = Ports.of(function, marks), walk.function_type(function)
        arguments = [type_.inputs[i] for i in (*stable, *ports.shadows)]
        arguments += [type_.results[i] for i in ports.seeds]
        results = [type_.inputs[i] for i in ports.gradients]
        reverse = self.workspace.function(function, "reverse", arguments, results)
        return Sweeps(self.workspace.copy(function, "augmented"), reverse)

    def _define(
        self, sweeps: Sweeps, _: ir.Operation, marks: Marks, stable: Stable, seeds: Level
    ) -> None:
        Reverse(self, self.workspace.activity(sweeps.forward, marks), sweeps, stable, seeds).run()

    def _has_replay(self, function: ir.Operation) -> bool:
        marked = any(REPLAY_MARK in call.attributes for call in walk.named(function, "func.call"))
        return marked or any(self.replays[x] for x in self.workspace.symbols.callees(function))

    def _pass_stacks(self) -> None:
        """Give each function the stacks of all that it calls. The root makes them."""
        everything = list(self._variants.made.values())
        own = {sweeps: list(sweeps.stacks.items()) for sweeps in everything}
        for sweeps in everything:
            for reached in post_order([sweeps], lambda x: [call[2] for call in x.calls])[:-1]:
                for identity, stack in own[reached]:
                    sweeps.add_stack(identity, types.stack_entry(stack.forward.type))
        for sweeps in everything:
            for *calls, callee in sweeps.calls:
                for side, call in enumerate(calls):
                    stacks = [sweeps.stacks[identity][side] for identity in callee.stacks]
                    rewrite.rebuild(call, [*call.operands, *stacks])
            rewrite.refresh_signature(sweeps.forward)
            rewrite.refresh_signature(sweeps.reverse)


class Reverse(Differentiator, ReverseHelper):
    """Builds the reverse sweep of one function. This is what a reverse rule is given."""

    direction = "reverse"
    discards: DiscardedAdjoints
    rules: ClassVar[registry.Table[Callable[[Reverse, ir.Operation], None]]] = registry.Table()
    """Each passes the adjoints of an op's results on to its operands, in the reverse sweep."""

    def __init__(
        self, mode: ReverseMode, activity: Activity, sweeps: Sweeps, stable: Stable, seeds: Level
    ) -> None:
        super().__init__(mode.workspace, mode.algebra, activity)
        refuse_punning(activity)
        self.mode = mode
        self.sweeps = sweeps
        self._stable = stable
        self._adjoints: dict[ir.Value, ir.Value] = {}
        self.discards = DiscardedAdjoints(activity, self.workspace.chooses, seeds)
        self._conditions: dict[ir.Value, Conditions | None] = {}
        self._shadows: dict[ir.Value, ir.Value] = {}
        self._scopes: dict[ir.Block, Scope] = {}
        self._undoing: list[tuple[ir.Operation, list[ir.Value]]] = []
        """The ops whose rules are running, each with the buffers to free when its rule ends."""
        self.lifetimes = Lifetimes(self.aliasing, stable, mode.replays)
        self.scratch = ScratchBuffers(self.aliasing)
        self.captures: dict[ir.Operation, list[ir.Value]] = {}
        """What the branches capture that are inside another one, and are yet to be undone."""
        self._needed = set(filter(self._is_needed, self.aliasing.ops))
        self.needed = with_ancestors(self._needed | self.lifetimes.adopted)

    def take(self, value: ir.Value) -> ir.Value | None:
        self._conditions.pop(value, None)
        return self._adjoints.pop(value, None)

    def take_dense(self, value: ir.Value) -> ir.Value:
        adjoint = self.take(value)
        return zero_like(value) if adjoint is None else adjoint

    def add(
        self, value: ir.Value, adjoint: ir.Value | None, kept: Conditions | None = None
    ) -> None:
        """Add to the adjoint of `value`, if it is active. `kept` is as `kept_when` gives it."""
        if adjoint is not None and value in self.active:
            self.check_type(value, adjoint)
            known = self._adjoints.get(value)
            self._adjoints[value] = adjoint if known is None else self.algebra.plus(known, adjoint)
            self._conditions[value] = either(self._conditions.get(value, kept), kept)

    def is_pending(self, value: ir.Value) -> bool:
        """Whether anything has been added to the adjoint of `value` since it was last taken."""
        return value in self._adjoints

    def kept_when(self, value: ir.Value) -> Conditions | None:
        """Return when the adjoint of `value` is not discarded, or None if only its zeros tell."""
        return self._conditions.get(value) if self.discards.level(value).needs_guard else ()

    def level_of_seeds(self, op: ir.Operation) -> Level:
        """Return the level for the gradient of a function that does the work of `op`."""
        doubtful = [x for x in op.results if self.kept_when(x) != ()]
        return max(Level.UNUSED, *map(self.discards.level, [op, *doubtful]))

    def add_all(self, values: Sequence[ir.Value], adjoints: Sequence[ir.Value | None]) -> None:
        for value, adjoint in zip(values, adjoints, strict=True):
            self.add(value, adjoint)

    def has_adjoint(self, value: ir.Value) -> bool:
        """Whether `value` is active, and its adjoint is a value and not a shadow in memory."""
        return value in self.active and not types.is_handle(value.type)

    def shadow(self, handle: ir.Value) -> ir.Value:
        if handle not in self._shadows:
            op = walk.definer(handle)
            assert op is not None
            if op.name == behaviour.SHADOWED:
                return op.operands[1]
            bases = {base: self.shadow(base) for base in behaviour.handles(op.operands)}
            with ir.InsertionPoint(self._scopes[op.block].anchor), op.location:
                if bases:
                    self._shadows[handle] = rewrite.clone(op, bases).result
                else:
                    self._shadows[handle] = self.rule(registry.shadow_allocation, op)(op)
        return self._shadows[handle]

    def made_shadow(self, handle: ir.Value) -> ir.Value | None:
        """Return the shadow of `handle` if the reverse sweep has made one."""
        return self._shadows.get(handle)

    def is_atomic(self, handle: ir.Value) -> bool:
        return self.mode.atomic and not self.aliasing.memory(handle).is_local

    def free(self, allocation: ir.Operation, handle: ir.Value) -> None:
        """Free memory that an op like `allocation` made."""
        callee = walk.text(allocation, "callee") if allocation.name in behaviour.CALLS else ""
        if callee not in behaviour.DEALLOCATORS:
            buffers.free(handle)
            return
        name, table = behaviour.DEALLOCATORS[callee], self.workspace.symbols
        wanted = ir.FunctionType.get([handle.type], [])
        is_function = name in table and table[name].name in FUNCTIONS
        if not is_function or callee_type(table[name]) != wanted:
            raise error_at(allocation, f"declare the deallocator @{name}, with the type {wanted}")
        symbols.call(table[name], [handle], [])

    def new_stack(self, entry: ir.Type) -> Stack:
        return self.sweeps.add_stack(object(), entry)

    @property
    def is_split(self) -> bool:
        return self._stable is not None

    def is_overwritten(self, buffer: ir.Value, after: bool = False) -> bool:
        return self._obstacle(buffer, after) is not None

    def _obstacle(self, buffer: ir.Value, after: bool) -> str | None:
        obstacle = self.lifetimes.obstacle(buffer, self._undoing[-1][0], after)
        if obstacle is None:
            self.lifetimes.keep(buffer)
        return obstacle

    def augmented(self) -> AbstractContextManager[None]:
        return build.before(self._undoing[-1][0])

    def save(self, value: ir.Value, after: bool = False) -> Saved:
        op, type_ = self._undoing[-1][0], value.type
        after = after or value in list(op.results)
        if not types.is_handle(type_) or (obstacle := self._obstacle(value, after)) is None:
            return Saved(value, type_)
        if not types.is_memref(type_) or types.holds_handles(type_):
            problem = f"cannot copy what a {type_} refers to, which may be overwritten"
            raise self.refusal(op, problem)
        with (build.after if after else build.before)(op):
            copy = buffers.read(value)
        tape_remarks.mark(copy.owner.operation, f"the buffer {obstacle}")
        return Saved(copy, type_)

    def restore(self, saved: Saved) -> ir.Value:
        if saved.value.type == saved.type:
            return saved.value
        copy = buffers.allocate_as(saved.type, build.dims(saved.value))
        buffers.write(saved.value, copy)
        self._undoing[-1][1].append(copy)
        return copy

    def primal(self, value: ir.Value) -> ir.Value:
        return self.restore(self.save(value))

    def sweep(
        self,
        block: ir.Block,
        known: Mapping[ir.Value, ir.Value] | None = None,
        iteration: ir.Value | None = None,
    ) -> None:
        """Build the adjoints of `block` here, in a block that runs once for each time that it ran.

        `known` gives primal values that exist here already. `iteration` numbers the runs of a loop
        body.
        """
        self._scopes[block] = Scope.here(block, known or {}, iteration)
        self._visit(walk.ops(block)[:-1])

    def inline(
        self, block: ir.Block, arguments: Sequence[ir.Value], seeds: Sequence[ir.Value | None]
    ) -> list[ir.Value | None]:
        """Recompute a block of pure ops without regions here. Return its arguments' adjoints."""
        copies, yielded = self.copy_block(block, arguments)
        self.add_all(yielded, seeds)
        self.undo(copies)
        return [self.take(argument) for argument in arguments]

    def undo(self, copies: Sequence[ir.Operation]) -> None:
        """Build here the adjoints of pure ops without regions that `copy_block` has just made."""
        self._needed.update(op for op in copies if op in self.needed)
        self._visit(copies)
        self._needed.difference_update(copies)

    def forget_value(self, value: ir.Value) -> None:
        super().forget_value(value)
        self.take(value)

    def run(self) -> None:
        entry, stable = walk.body(self.function), self._stable
        ports, end = Ports.of(self.function, self.activity.marks), walk.terminator(entry)
        arguments, results = list(entry.arguments), list(end.operands)
        shadowed, seeded = [arguments[i] for i in ports.shadows], [results[i] for i in ports.seeds]
        ops = walk.ops(entry)[:-1]
        transient = transient_ops(self.workspace, self.function)
        if stable is None:
            known, point = {}, ir.InsertionPoint(end)
            inputs = [entry.add_argument(x.type, x.location) for x in shadowed + seeded]
        else:
            block = walk.body(self.sweeps.reverse)
            known = {arguments[i]: x for i, x in zip(stable, block.arguments, strict=False)}
            point, inputs = ir.InsertionPoint(block), list(block.arguments)[len(stable) :]
        self._shadows.update(zip(shadowed, inputs, strict=False))
        seeds = inputs[len(shadowed) :]
        with point, end.location:
            self._scopes[entry] = Scope.here(entry, known, None)
            if stable is None:
                for position, seed in zip(ports.seeds, seeds, strict=True):
                    assertions.same_shape(results[position], seed, f"the seed of result {position}")
            self.add_all(seeded, seeds)
            self._visit(ops)
            gradients = [self.take_dense(arguments[i]) for i in ports.gradients]
            if stable is None:
                end = rewrite.rebuild(end, [*end.operands, *gradients])
            else:
                end = build.op("func.return", gradients)
        for op, values in self._replaced:
            for result, value in zip(op.results, values, strict=True):
                result.replace_all_uses_with(value)
        for op in transient:
            op.result.replace_all_uses_with(op.operands[0])
        if not self.is_split and remarks.wanted():
            self._mark_copies(ops)
        # With both sweeps in one block, every primal value is still in scope.
        if self.is_split or len(self._scopes) > 1:
            with noting_tapes(self.function):
                Planner(self._scopes, entry, inputs, self.lifetimes, self.new_stack).run()
        self.lifetimes.apply(end)
        for op, _ in self._replaced:
            op.erase()

    def _mark_copies(self, ops: Sequence[ir.Operation]) -> None:
        """Mark the reads of a buffer that are still in scope, and that stay as its only copy."""
        for op in [op for op in ops if op.name == "enzyme.read"]:
            users = (x for x in walk.users(op.result) if x.name not in behaviour.SHAPE_QUERIES)
            if not all(self.aliasing.knows(user, op.result) for user in users):
                obstacle = self.lifetimes.obstacle(op.operands[0], op)
                tape_remarks.mark(op, obstacle and f"the buffer {obstacle}")

    def _is_needed(self, op: ir.Operation) -> bool:
        callee = self.workspace.symbols.callee(op)
        if callee is not None and self.activity.graph.uses(callee, Hidden.SHADOWED):
            return True
        return op.name != behaviour.SHADOWED and self.activity.is_needed(op)

    def _visit(self, ops: Sequence[ir.Operation]) -> None:
        for op in reversed(ops):
            if op not in self.needed:
                continue
            with remarks.adjoint_of(op.location) if len(op.regions) else op.location:
                if op in self._needed or len(op.regions):
                    rule = self.rule(self.rules, op)
                    if not self._is_idle(op):
                        self._undoing.append((op, []))
                        rule(self, op)
                        for copy in self._undoing.pop()[1]:
                            buffers.free(copy)
                if op in self.lifetimes.adopted:
                    self.free(op, op.result)

    def _is_idle(self, op: ir.Operation) -> bool:
        """Whether `op` only computes values, and all their adjoints are zero."""
        if any(result in self._adjoints for result in op.results):
            return False
        return op.name in behaviour.LOADS or behaviour.is_pure(op)
