"""Giving each iteration of a parallel loop a stack of its own, so that threads can take them.

Reverse mode saves on one stack what a `while` or a ragged loop computes, whichever iteration it is
in. A dry run finds how deep each iteration's stack gets.

                                   for i { count the pushes of iteration i }
    for i { push %s, %x }    ==>   for i { tape[depth[i]++, i] = %x }
    for j { %y = pop %s }          for j { %y = tape[--depth[n-1-j], n-1-j] }
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.indices import is_invariant
from enzyme_mlir.analysis.joins import PARALLEL_MARK, Range, adjoint_mark, controls, is_independent
from enzyme_mlir.analysis.reductions import LARGEST
from enzyme_mlir.codegen.grids.dry_run import DryRun
from enzyme_mlir.codegen.grids.grid_loops import functions, hoisted_range
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.remarks import scaffolding

_MISCOUNTED = "a thread needs more memory than was counted for it"


class _Tape(NamedTuple):
    """What one run of a loop leaves for its adjoint."""

    entries: ir.Value
    depths: ir.Value


@dataclass(frozen=True, eq=False)
class _Stack:
    """A stack that is made outside the parallel loops, and its uses by the outermost of them."""

    init: ir.Operation
    pushes: dict[ir.Operation, list[ir.Operation]]
    pops: dict[ir.Operation, list[ir.Operation]]

    @staticmethod
    def of(init: ir.Operation) -> _Stack:
        stack = _Stack(init, {}, {})
        for user in walk.users(init.result):
            if nest := _nest(user):
                uses = stack.pushes if user.name == "enzyme.push" else stack.pops
                uses.setdefault(nest[0], []).append(user)
        return stack

    @property
    def uses(self) -> list[ir.Operation]:
        return [op for ops in (*self.pushes.values(), *self.pops.values()) for op in ops]

    def can_split(self) -> bool:
        entry = types.stack_entry(self.init.result.type)
        return (
            {op.name for op in walk.users(self.init.result)} == {"enzyme.push", "enzyme.pop"}
            and not (types.is_dynamic(entry) or types.is_handle(entry))
            and len(self.pushes) == len(self.pops)
            and all(_is_splittable(op, 0) for op in self.uses)
        )

    def rank(self) -> int:
        """Return how many nested loops choose a stack."""
        depths = {len(_nest(op)) for op in self.uses}
        rank, most = 1, min(depths) if len(depths) == 1 else 1
        while rank < most and all(_is_splittable(op, rank) for op in self.uses):
            rank += 1
        return rank


def privatize_stacks(module: ir.Operation) -> None:
    aliasing = ModuleAliasing(Symbols(module))
    stacked = [x for x in functions(module) if walk.named(x, "enzyme.init")]
    if sum(_split_stacks(aliasing.of(function)) for function in stacked):
        run_passes(module, "canonicalize", "cse")


def _split_stacks(facts: Aliasing) -> bool:
    """Return whether the function changed. Loops keep a stack whose entries differ in size."""
    inits = [op for op in facts.ops if op.name == "enzyme.init" and not _nest(op)]
    stacks = [x for x in map(_Stack.of, inits) if x.uses]
    users: dict[ir.Operation, list[_Stack]] = {}
    for stack in stacks:
        for loop in stack.pushes:
            users.setdefault(loop, []).append(stack)
    dry_runs = {
        loop: DryRun(facts, loop, [_end(op) for x in group for op in x.pushes[loop]])
        for loop, group in users.items()
    }
    updated = {loop: x.updated(walk.captured(loop)) for loop, x in dry_runs.items()}
    stuck = [loop for loop in users if not all(map(_can_restore, updated[loop]))]
    kept = post_order(
        [x for x in stacks if not x.can_split() or not x.pushes.keys().isdisjoint(stuck)],
        lambda stack: [other for loop in stack.pushes for other in users[loop]],
    )
    ranks = {stack: stack.rank() for stack in stacks if stack not in kept}
    serial = {x for stack, rank in ranks.items() for op in stack.uses for x in _nest(op)[rank:]}
    tapes: dict[_Stack, dict[ir.Operation, _Tape]] = {stack: {} for stack in ranks}
    for loop, group in users.items():
        if group[0] in ranks:
            pushes = [_Pushes(stack.pushes[loop], ranks[stack]) for stack in group]
            made = _count(loop, dry_runs[loop], updated[loop], pushes, serial)
            for stack, tape in zip(group, made, strict=True):
                tapes[stack][loop] = tape
    for stack, rank in ranks.items():
        _use_tapes(stack, rank, tapes[stack])
    for loop in serial:
        rewrite.discard(loop, PARALLEL_MARK)
    return bool(ranks)


def _nest(op: ir.Operation) -> list[ir.Operation]:
    """Return the parallel loops around `op`, outermost first."""
    return [loop for loop in walk.ancestors(op) if PARALLEL_MARK in loop.attributes][::-1]


def _end(op: ir.Operation) -> ir.Operation:
    return walk.terminator(op.block)


def _is_splittable(op: ir.Operation, level: int) -> bool:
    nest = _nest(op)
    if op.name == "enzyme.pop":
        return nest[level].attributes[PARALLEL_MARK] == adjoint_mark()
    bounds = controls(nest[level])
    return is_independent(nest[level]) and all(is_invariant(x, nest[0]) for x in bounds)


def _can_restore(handle: ir.Value) -> bool:
    return types.is_memref(handle.type) and not types.holds_handles(handle.type)


def _iterations(op: ir.Operation, rank: int, is_undone: bool = False) -> list[ir.Value]:
    """Build the position of the stack that `op` uses."""
    found = []
    for loop in _nest(op)[:rank]:
        iterations = Range.of(loop)
        iteration = iterations.iteration(walk.body(loop).arguments[0])
        last = build.arith("subi", iterations.count(), 1) if is_undone else None
        found.append(iteration if last is None else build.arith("subi", last, iteration))
    return found


def _move(depths: ir.Value, iterations: Sequence[ir.Value], step: int) -> tuple[ir.Value, ir.Value]:
    """Change the depth of one stack. Return the old and the new."""
    old = buffers.load(depths, iterations)
    buffers.write(new := build.arith("addi", old, step), depths, iterations)
    return old, new


class _Pushes(NamedTuple):
    """Those of one loop onto one stack."""

    ops: list[ir.Operation]
    rank: int

    def extents(self) -> list[ir.Value]:
        """Build the number of stacks on each axis, as values, so that all tapes have one type."""
        nests = [_nest(op) for op in self.ops]
        counts = [[hoisted_range(x, nest[0]).count() for x in nest[: self.rank]] for nest in nests]
        largest = partial(build.arith, "maxui")
        return [reduce(largest, axis, build.index(0)) for axis in zip(*counts, strict=True)]


def _count(
    loop: ir.Operation,
    dry_run: DryRun,
    updated: Sequence[ir.Value],
    groups: Sequence[_Pushes],
    serial: set[ir.Operation],
) -> list[_Tape]:
    """Build, before `loop`, a tape for each stack as deep as its deepest iteration needs."""
    i64, tapes = types.integer(64), []
    with build.before(loop), scaffolding(loop):
        saved = {buffer: buffers.allocate_like(buffer) for buffer in updated}
        for buffer, copy in saved.items():
            build.op("memref.copy", [buffer, copy])
        copies = dry_run.copy(loop)
        copies[loop].location = scaffolding(loop)
        for buffer, copy in saved.items():
            build.op("memref.copy", [copy, buffer])
            buffers.free(copy)
        for pushes in groups:
            with build.before(copies[loop]):
                extents = pushes.extents()
                depths, most = buffers.allocate(extents, types.index()), buffers.allocate([], i64)
                buffers.clear(depths)
                buffers.clear(most)
            for end in (copies[_end(op)] for op in pushes.ops):
                with build.before(end):
                    _, depth = _move(depths, _iterations(end, pushes.rank), 1)
                    LARGEST.atomically(build.cast_integer(depth, i64), most, [])
            buffers.clear(depths)
            room = build.cast_integer(buffers.load(most, []), types.index())
            buffers.free(most)
            entry = pushes.ops[0].operands[1].type
            entries = buffers.allocate([*types.shape(entry), room, *extents], types.element(entry))
            tapes.append(_Tape(entries, depths))
    for inner in serial.intersection(copies):
        rewrite.discard(copies[inner], PARALLEL_MARK)
    return tapes


def _use_tapes(stack: _Stack, rank: int, tapes: dict[ir.Operation, _Tape]) -> None:
    entry = types.stack_entry(stack.init.result.type)
    for loop, tape in _handed_over(stack, tapes).items():
        for op in stack.pops[loop]:
            with build.before(op):
                iterations = _iterations(op, rank, is_undone=True)
                _, depth = _move(tape.depths, iterations, -1)
                fetch = buffers.read if types.is_tensor(entry) else buffers.load
                rewrite.replace(op, [fetch(tape.entries, [depth, *iterations])])
        with build.after(loop):
            for buffer in tape:
                buffers.free(buffer)
    for loop, tape in tapes.items():
        for op in stack.pushes[loop]:
            with build.before(op):
                depth, _ = _move(tape.depths, iterations := _iterations(op, rank), 1)
                room = build.dim(tape.entries, len(types.shape(tape.entries.type)) - rank - 1)
                build.require(build.cmpi("ult", depth, room), _MISCOUNTED)
                buffers.write(op.operands[1], tape.entries, [depth, *iterations])
            op.erase()
    if not walk.is_used(stack.init.result):
        stack.init.erase()


def _handed_over(stack: _Stack, tapes: dict[ir.Operation, _Tape]) -> dict[ir.Operation, _Tape]:
    """Return the tape of each loop that pops. In general, the host keeps tapes on stacks."""
    (first, tape), adjoint = next(iter(tapes.items())), next(iter(stack.pops))
    if len(tapes) == 1 and first.block == adjoint.block:
        return {adjoint: tape}
    with build.before(stack.init):
        holders = [buffers.new_stack(buffer.type) for buffer in tape]
    for loop, tape in tapes.items():
        with build.after(loop):
            for holder, buffer in zip(holders, tape, strict=True):
                buffers.push(holder, buffer)
    handed = {}
    for loop in stack.pops:
        with build.before(loop):
            handed[loop] = _Tape(*map(buffers.pop, holders))
    return handed
