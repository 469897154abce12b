"""From a grid loop to a kernel, and to the step that launches it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.backends.cuda import (
    blocks,
    combiners,
    host,
    parameters,
    scratch,
    staged_sums,
    status,
    threads,
    warp_copies,
)
from enzyme_mlir.backends.cuda.dry_run import DryRun
from enzyme_mlir.backends.cuda.grids import grid_loops
from enzyme_mlir.backends.cuda.partition import SERIAL
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen.placement import release_of
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.launcher import plan

_THREADS = 128
_FIXED = 4
"""The parameters that every kernel has: iterations, status, scratch and its size."""
_HOLLOW_BYTES = 256
"""The room that counting has at first, for the hollow blocks of each allocation."""

Analyse = Callable[[ir.Operation], Aliasing]


class Kernel:
    """A function in the device's module, and the op that stands for its launch on the host."""

    def __init__(self, name: str, loop: ir.Operation, device: ir.Operation) -> None:
        captured = walk.captured(loop)
        self.name = name
        self._threads = self._trips_per_block = 1 if SERIAL in loop.attributes else _THREADS
        self._in_blocks = BLOCKS_MARK in loop.attributes
        self._counter: str | None = None
        self._reports = False
        self._updated: list[ir.Value] = []
        self._captured = captured
        self._scratch: ir.Value | int = 0
        fixed = [types.index(), threads.pointer_type(), threads.pointer_type(), types.index()]
        with build.before(loop):
            self.launch = build.op("enzyme.launch", [loop.operands[1], *captured])
        with ir.InsertionPoint(walk.body(device)), loop.location:
            self.function = build.function(name, [*fixed, *(x.type for x in captured)], [])
            entry = walk.body(self.function)
            with ir.InsertionPoint(entry):
                loop.operands[0], loop.operands[2] = build.index(0), build.index(1)
                loop.operands[1] = entry.arguments[0]
                rewrite.move_here(loop)
                build.op("func.return")
        rewrite.substitute(loop, dict(zip(captured, list(entry.arguments)[_FIXED:], strict=True)))
        rewrite.discard(self.function, "sym_visibility")
        handles = [x for x in captured if types.is_handle(x.type)]
        is_distinct = all(map(_is_root, handles))
        mark_distinct(self.function, range(len(entry.arguments) if is_distinct else 0))
        self._shared = SharedMemory(self.function)

    def spread(self, analyse: Analyse) -> None:
        """Give the iterations to threads, or to blocks."""
        (grid,) = grid_loops(self.function)
        count = (
            blocks.cooperate(analyse(self.function), grid, self._shared)
            if self._in_blocks
            else None
        )
        with build.before(grid):
            first, step = threads.query("block_id"), threads.query("grid_dim")
            if count is None:
                size = threads.query("block_dim")
                first = build.arith(
                    "addi", build.arith("muli", first, size), threads.query("thread_id")
                )
                step = build.arith("muli", step, size)
            else:
                self._threads, self._trips_per_block = count, 1
        grid.operands[0], grid.operands[2] = first, step

    def finish(self, analyse: Analyse, checks: list[Error]) -> None:
        """Lower what is left of memory and checks, once small buffers are on the stack."""
        if not self._size_scratch():
            counter = self._make_counter(analyse(self.function))
            self._lower(counter, SharedMemory(counter, self._shared.room), analyse, checks)
        self._lower(self.function, self._shared, analyse, checks)

    def _size_scratch(self) -> bool:
        """Have the host add up the sizes that it can know. Return whether those are all."""
        (grid,), is_complete = grid_loops(self.function), True
        arguments = list(walk.body(self.function).arguments)[_FIXED:]
        values: rewrite.ValueMap = dict(zip(arguments, self._captured, strict=True))
        made = scratch.allocations(self.function)
        with build.before(self.launch):
            for op in made:
                is_known = all(_on_host(size, values) for size in op.operands)
                if is_known:
                    size = scratch.block_bytes(op, [values[x] for x in op.operands])
                    self._scratch = build.arith("addi", self._scratch, size)
                is_complete &= is_known and (op.block == walk.body(grid) or bool(release_of(op)))
            if not is_complete:
                self._scratch = build.arith("addi", self._scratch, _HOLLOW_BYTES * len(made))
        if not isinstance(self._scratch, int):
            self.launch = rewrite.rebuild(self.launch, [*self.launch.operands, self._scratch])
        return is_complete

    def _make_counter(self, facts: Aliasing) -> ir.Operation:
        """Add a kernel that does only what decides how much scratch this one takes."""
        (grid,), made = grid_loops(self.function), scratch.allocations(self.function)
        probe = DryRun(facts, grid, made)
        for op in made:
            if not probe.reads(op.result):
                op.attributes[scratch.HOLLOW] = ir.UnitAttr.get()
        arguments = list(walk.body(self.function).arguments)[_FIXED:]
        self._updated = [self._captured[arguments.index(x)] for x in probe.updated(arguments)]
        if any(types.holds_handles(x.type) for x in self._updated):
            problem = "a GPU cannot give this loop's threads buffers of sizes that depend on data"
            raise error_at(grid, f"{problem}, as they also update a buffer of buffers")
        with build.before(self.function):
            counter = probe.copy(self.function)[self.function]
        self._counter = f"{self.name}_count"
        counter.attributes["sym_name"] = ir.StringAttr.get(self._counter)
        return counter

    def _lower(
        self, function: ir.Operation, shared: SharedMemory, analyse: Analyse, checks: list[Error]
    ) -> None:
        (grid,), in_warps = grid_loops(function), self._threads > 1
        _, pointer, *share = list(walk.body(function).arguments)[:_FIXED]
        words = status.Status(pointer)
        warp_copies.share_copies(grid, self._threads, shared)
        if walk.named(function, "memref.atomic_rmw", "memref.generic_atomic_rmw"):
            staged_sums.drop_private_atomics(analyse(function))
            if in_warps:
                staged_sums.stage_sums(analyse(function), grid, shared)
        facts, peak = analyse(function), None
        if function != self.function:
            with build.before(grid):
                peak = words.word(plan.COUNTED)

        def tally(size: ir.Value) -> None:
            assert peak is not None
            combiners.LARGEST.atomically(build.cast_integer(size, types.integer(64)), peak, [])

        give_up = partial(words.stop, plan.LACKED)
        given = scratch.Share(share[0], share[1], give_up, None if peak is None else tally)
        scratch.lower_allocations(facts, grid, given, in_warps)
        if peak is not None and in_warps:
            staged_sums.stage_sum(grid, peak, walk.users(peak), combiners.LARGEST, shared)
        for op in walk.named(function, "cf.assert"):
            checks.append(error_at(op, walk.text(op, "msg")))
            with build.before(op):
                choice = build.if_else(op.operands[0], list)
            with build.at_start(walk.body(choice, 1)):
                fail = words.report if status.DEFERRED in op.attributes else words.stop
                fail(plan.FAILED, build.index(len(checks)))
            op.erase()
        if walk.named(grid, "gpu.barrier"):
            status.stop_together(grid, shared)
        self._reports |= words.is_used
        # In a block, other threads change a buffer in ways that `noalias` rules out.
        parameters.take_words(function, keeps_noalias=not self._in_blocks)

    def translate(self, translator: host.Translator) -> None:
        step = plan.Launch(
            kernel=self.name,
            trips=translator.word(self.launch.operands[0]),
            threads=self._threads,
            trips_per_block=self._trips_per_block,
            arguments=parameters.give_words(translator, self._captured),
            scratch=translator.word(self._scratch),
            reports=self._reports,
            counter=self._counter,
            updated=[[translator.address(x), translator.size(x)] for x in self._updated],
        )
        translator.steps.append(step)


def _is_root(buffer: ir.Value) -> bool:
    """Whether `buffer` is an argument, allocation or global, which no other such overlaps."""
    op = walk.definer(buffer)
    if op is None:
        return walk.block_of(buffer).owner.operation.name == "func.func"
    is_new = op.name in (*behaviour.ALLOCATIONS, "memref.get_global")
    return is_new and not types.holds_handles(buffer.type)


def _on_host(value: ir.Value, values: rewrite.ValueMap) -> bool:
    """Compute here, into `values`, a value of a kernel, if the host can from its arguments."""
    op = walk.definer(value)
    if value in values or op is None or not (host.can_run(op) and behaviour.is_pure(op)):
        return value in values
    if op.name == "memref.get_global" or not all(_on_host(x, values) for x in op.operands):
        return False
    rewrite.clone(op, values)
    return True
