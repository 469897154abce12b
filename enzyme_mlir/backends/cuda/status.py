"""How a thread tells the host of a failed check or a lack of scratch, and stops.

Structured control flow has no jumps, so calls stand for them until there are branches.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.backends.cuda import combiners, movable_checks, threads
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.ir import buffers, build, types, walk

_RETURN, _SKIP, _RESUME = JUMPS = ("enzyme_return", "enzyme_skip", "enzyme_resume")
_CONFINED = "enzyme.confined"
DEFERRED = "enzyme.deferred"
"""Marks a `cf.assert` that only reports. Its thread stops later, with its warp."""


class Status:
    """The words of `enzyme_mlir.launcher.plan` that one kernel may set."""

    def __init__(self, pointer: ir.Value) -> None:
        self._pointer = pointer
        self.is_used = False

    def word(self, position: int) -> ir.Value:
        self.is_used = True
        pointer = threads.advance(self._pointer, build.index(position))
        return threads.buffer_at(pointer, types.memref([], types.integer(64)), 0, [])

    def report(self, position: int, number: ir.Value) -> None:
        word = self.word(position)
        combiners.LARGEST.atomically(build.cast_integer(number, types.integer(64)), word, [])

    def stop(self, position: int, number: ir.Value) -> None:
        self.report(position, number)
        around = walk.ancestors(walk.terminator(ir.InsertionPoint.current.block))
        _jump(_SKIP if any(_CONFINED in op.attributes for op in around) else _RETURN)


def confine_stops(op: ir.Operation) -> None:
    """Have a thread that stops in `op` go on after it, where its warp needs it."""
    op.attributes[_CONFINED] = ir.UnitAttr.get()
    with build.after(op):
        _jump(_RESUME)


def stop_as_warp(ops: Sequence[ir.Operation]) -> None:
    """Have a warp stop as one if a check among `ops`, which all its threads run, fails in any.

    A thread that left alone would leave its part of the warp's copies undone. They vote once for
    all the checks since the last op that touched memory.
    """
    i1, passed = types.integer(1), None
    for op in ops:
        is_check = movable_checks.is_check(op)
        is_harmless = is_check or (behaviour.is_pure(op) and not behaviour.may_fault(op))
        if passed is not None and (len(op.regions) or not is_harmless):
            with build.before(op):
                _vote(passed)
            passed = None
        if is_check:
            if passed is None:
                with build.at_start(op.block.owner.operation.block):
                    passed = buffers.allocate([], i1, "memref.alloca")
                with build.before(op):
                    buffers.write(build.constant(1, i1), passed)
            for test in walk.named(op, "cf.assert"):
                _defer(test, passed)
    if passed is not None:
        with build.after(ops[-1]):
            _vote(passed)


def _defer(test: ir.Operation, passed: ir.Value) -> None:
    """Only the first check that a thread fails reports: those after it may test nonsense."""
    with build.before(test):
        so_far, holds = buffers.load(passed, []), test.operands[0]
        buffers.write(build.arith("andi", so_far, holds), passed)
        test.operands[0] = build.arith("ori", holds, build.arith("xori", so_far, 1))
    test.attributes[DEFERRED] = ir.UnitAttr.get()


def _vote(passed: ir.Value) -> None:
    choice = build.if_else(threads.in_all_lanes(buffers.load(passed, [])), list)
    with build.at_start(walk.body(choice, 1)):
        _jump(_RETURN)


def stop_together(grid: ir.Operation, shared: SharedMemory) -> None:
    """Have a block stop at the barrier after one of its threads has, not use what that left out."""
    i32, stops = types.integer(32), walk.named(grid, "func.call")
    if not stops or shared.room < shared.size([1], i32):
        return
    with build.before(grid):
        flag, zero = shared.allocate([], i32), build.constant(0, i32)
        is_first = build.cmpi("eq", threads.query("thread_id"), build.index(0))
        with build.at_start(walk.body(build.if_else(is_first, list))):
            buffers.write(zero, flag)
        threads.barrier()
    for op in stops:
        with build.before(op):
            combiners.LARGEST.atomically(build.constant(1, i32), flag, [])
    for op in walk.named(grid, "gpu.barrier"):
        with build.after(op):
            is_set = build.cmpi("ne", threads.load_in_block(flag), zero)
            with build.at_start(walk.body(build.if_else(is_set, list))):
                _jump(_RETURN)


def _jump(name: str) -> None:
    build.op("func.call", attributes={"callee": ir.FlatSymbolRefAttr.get(name)})


def declare_jumps(device: ir.Operation) -> None:
    type_ = ir.TypeAttr.get(ir.FunctionType.get([], []))
    with build.at_start(walk.body(device)):
        for name in JUMPS:
            words = {"sym_name": name, "sym_visibility": "private"}
            attributes = {key: ir.StringAttr.get(word) for key, word in words.items()}
            build.op("func.func", attributes={**attributes, "function_type": type_}, regions=1)


def lower_jumps(kernel: ir.Operation) -> None:
    """Replace the calls by branches, in a function of the LLVM dialect."""
    calls = [op for op in walk.named(kernel, "llvm.call") if "callee" in op.attributes]
    jumps = {name: [op for op in calls if walk.text(op, "callee") == name] for name in JUMPS}
    for op in (*jumps[_RETURN], *jumps[_SKIP]):
        end = walk.terminator(op.block)
        with build.before(end):
            if op in jumps[_RETURN]:
                build.op("llvm.return")
            else:
                ir.Operation.create("llvm.br", successors=[jumps[_RESUME][0].block])
        end.erase()
    for op in (op for group in jumps.values() for op in group):
        op.erase()
