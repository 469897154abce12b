"""How a thread tells the host of a failed check or a lack of scratch, and stops.

    cf.assert %ok, "why"     ==>     scf.if not %ok { status[FAILED] max= its number; return }

Structured control flow has no jumps, so calls stand for them until there are branches.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.reductions import LARGEST
from enzyme_mlir.backends.cuda import threads
from enzyme_mlir.backends.cuda.kernels import Kernel
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen.grids import movable_checks
from enzyme_mlir.dialect.callees import module_of
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.launcher import plan

_RETURN, _SKIP, _RESUME = JUMPS = ("enzyme_return", "enzyme_skip", "enzyme_resume")
_CONFINED = "enzyme.confined"
_DEFERRED = "enzyme.deferred"
"""Marks a `cf.assert` that only reports. Its thread stops later, with its warp."""


def lower_checks(kernel: Kernel, checks: list[Error]) -> None:
    """Add the checks of `kernel` to the program's, by whose numbers its threads report them."""
    for op in walk.named(kernel.function, "cf.assert"):
        checks.append(error_at(op, walk.text(op, "msg")))
        with build.before(op), threads.only_if(op.operands[0], False):
            if _DEFERRED in op.attributes:
                raise_to(word(kernel, plan.FAILED), build.index(len(checks)))
            else:
                stop(kernel, plan.FAILED, build.index(len(checks)))
        op.erase()
    if walk.named(kernel.grid, "gpu.barrier"):
        _stop_together(kernel.grid, SharedMemory(kernel.function))


def word(kernel: Kernel, position: int) -> ir.Value:
    """Build a view of one of the words of `plan.STATUS`."""
    pointer = threads.advance(kernel.status, build.index(position))
    return threads.buffer_at(pointer, types.memref([], types.integer(64)), 0, [])


def raise_to(word: ir.Value, number: ir.Value) -> None:
    LARGEST.atomically(build.cast_integer(number, types.integer(64)), word, [])


def stop(kernel: Kernel, position: int, number: ir.Value) -> None:
    raise_to(word(kernel, position), number)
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
    passed = None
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
                    passed = buffers.allocate([], types.integer(1), "memref.alloca")
                with build.before(op):
                    buffers.write(build.truth(True), passed)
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
    test.attributes[_DEFERRED] = ir.UnitAttr.get()


def _vote(passed: ir.Value) -> None:
    with threads.only_if(threads.in_all_lanes(buffers.load(passed, [])), False):
        _jump(_RETURN)


def _stop_together(grid: ir.Operation, shared: SharedMemory) -> None:
    """Have a block stop at the barrier after one of its threads has, not use what that left out."""
    i32, stops = types.integer(32), walk.named(grid, "func.call")
    if not stops or shared.room < shared.size([1], i32):
        return
    with build.before(grid):
        flag, zero = shared.allocate([], i32), build.constant(0, i32)
        with threads.only_if(threads.is_first()):
            buffers.write(zero, flag)
        threads.barrier()
    for op in stops:
        with build.before(op):
            LARGEST.atomically(build.constant(1, i32), flag, [])
    for op in walk.named(grid, "gpu.barrier"):
        with build.after(op), threads.only_if(build.cmpi("ne", threads.load_in_block(flag), zero)):
            _jump(_RETURN)


def _jump(name: str) -> None:
    device = module_of(ir.InsertionPoint.current.block.owner.operation)
    if name not in ir.SymbolTable(device):
        with build.at_start(walk.body(device)):
            build.prototype(name, [], [])
    build.op("func.call", attributes={"callee": ir.FlatSymbolRefAttr.get(name)})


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
