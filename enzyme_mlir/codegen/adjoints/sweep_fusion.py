"""Fuses the last loop of a forward sweep with its adjoint, where neither is any faster alone.

    for %i: %y[%i] = f(%x[%j[%i]]); %tape[%i] = %t       for %i:
    for %i, backwards:                               =>    %y[%i] = f(%x[%j[%i]])
      %dx[%j[%i]] += g(%dy[%i], %tape[%i])                 %dx[%j[%i]] += g(%dy[%i], %t)

Sparse rows, assembly over a mesh and neighbour lists take subscripts from memory. Fused, they read
the indices and the data once, mispredict the end of a row once, and need no tape. Series, products
and ensembles run a recurrence in each iteration. Fused, their tape is one row, which stays in the
cache and lets iterations run in step. The adjoint's iterations must commute: the primal's keep
their order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.indices import Element, Sum, is_inside, loads_integers
from enzyme_mlir.analysis.joins import PARALLEL_MARK, STRUCTURED, Range
from enzyme_mlir.analysis.loop_candidates import MAX_ACCESSES, SCALAR_ACCESSES, has_only
from enzyme_mlir.analysis.reductions import terms_of_sum
from enzyme_mlir.autodiff.prepare.variables import variables_to_values
from enzyme_mlir.autodiff.reverse.tape_sizes import is_tape
from enzyme_mlir.autodiff.tidy.loads import reuse_loads
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.codegen.adjoints.accumulations import can_run_forwards, run_forwards
from enzyme_mlir.dialect.callees import module_of
from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.ir import buffers, build, remarks, rewrite, types, walk
from enzyme_mlir.ir.loops import add_carries, also_yield, inits_of, is_innermost

_MAX_DEPTH = 3


def fuse_sweeps(module: ir.Operation) -> None:
    for function in generated_functions(module):
        aliasing = ModuleAliasing(Symbols(module_of(function)))
        for _ in range(_MAX_DEPTH):
            if not _fuse_pairs(function, aliasing):
                break


def _fuse_pairs(function: ir.Operation, aliasing: ModuleAliasing) -> bool:
    """Fuse the loops that meet their adjoints now, and return whether any did."""
    pairs = [(x, y) for x, y in _pairs(function) if loads_integers(x) or _tapes_recurrences(x)]
    if not pairs:
        return False
    facts = Dependences(aliasing.of(function))
    plans = [(*pair, _plan(facts, *pair)) for pair in pairs]
    if not (fusions := [(x, y, early) for x, y, early in plans if early is not None]):
        return False
    for fusion in fusions:
        _fuse(*fusion)
    simplify(function)
    for allocation in walk.named(function, "memref.alloc"):
        _contract(allocation)
    variables_to_values(function)
    reuse_loads(function, aliasing)
    simplify(function)
    return True


def _pairs(function: ir.Operation) -> Iterator[tuple[ir.Operation, ir.Operation]]:
    """Yield each loop whose adjoint is the next loop of its block, with that adjoint."""
    last: dict[ir.Block, ir.Operation] = {}
    for loop in walk.named(function, "scf.for"):
        previous, last[loop.block] = last.get(loop.block), loop
        if previous is not None and loop.location == remarks.adjoint_of(previous.location):
            yield previous, loop


def _plan(
    facts: Dependences, loop: ir.Operation, adjoint: ir.Operation
) -> list[ir.Operation] | None:
    """If the two can and should be fused, return the ops between them that must go first."""
    if not all(has_only(x, (*SCALAR_ACCESSES, "cf.assert")) for x in (loop, adjoint)):
        return None
    if PARALLEL_MARK in loop.attributes or not (
        _tapes_recurrences(loop) or _is_indirect(facts, loop)
    ):
        return None
    if not can_run_forwards(facts, adjoint) or not facts.are_mirrored(loop, adjoint):
        return None
    return _early_ops(facts.aliasing, loop, adjoint)


def _tapes_recurrences(loop: ir.Operation) -> bool:
    """Whether each innermost loop inside carries more than sums, and one of them writes a tape.

    Any other may be part of a contraction, which needs its whole tape.
    """
    inner = list(filter(is_innermost, walk.named(loop, "scf.for")[:-1]))
    stored = (walk.definer(x.operands[1]) for y in inner for x in walk.named(y, "memref.store"))
    return any(map(is_tape, filter(None, stored))) and all(
        any(terms_of_sum(x, k, ordered=True) is None for k in range(len(x.results))) for x in inner
    )


def _is_indirect(facts: Dependences, loop: ir.Operation) -> bool:
    depth = facts.model.scope(walk.body(loop)).depth
    subscripts = (x for access in facts.accesses_in(loop) for x in access.subscripts[access.base])
    return any(x.opacity >= depth for x in subscripts)


def _early_ops(
    aliasing: Aliasing, loop: ir.Operation, adjoint: ir.Operation
) -> list[ir.Operation] | None:
    """Return the ops up to `adjoint` that can pass `loop`, unless it needs one of the others."""
    early, late, made = [], [loop], set(loop.results)

    def must_wait(op: ir.Operation, others: Sequence[ir.Operation]) -> bool:
        if not made.isdisjoint(walk.inputs(op)):
            return True
        if behaviour.is_speculatable(op):
            return False
        # An access may rely on any check before it.
        checks = (x for x in others if x != loop and walk.named(x, "cf.assert"))
        effects = aliasing.effects(op)
        return any(checks) or any(effects.conflicts_with(aliasing.effects(x)) for x in others)

    for op in walk.following(loop):
        if op == adjoint or len(late) > MAX_ACCESSES:
            break
        if (op.name in STRUCTURED and not behaviour.is_pure(op)) or must_wait(op, late):
            made.update(op.results)
            late += [] if behaviour.is_pure(op) else [op]
        else:
            early.append(op)
    return early if op == adjoint and not must_wait(adjoint, late[1:]) else None


def _fuse(loop: ir.Operation, adjoint: ir.Operation, early: Sequence[ir.Operation]) -> None:
    remarks.on_loop(loop, "fused with its adjoint")
    for op in early:
        op.move_before(loop)
    run_forwards(adjoint)
    loop, carries = add_carries(loop, inits_of(adjoint))
    body = walk.body(loop)
    with build.before(walk.terminator(body)):
        iteration = Range.of(loop).iteration(body.arguments[0])
        yielded = rewrite.move_block(walk.body(adjoint), [iteration, *carries])
    rewrite.replace(adjoint, also_yield(loop, yielded))


def _contract(allocation: ir.Operation) -> None:
    """If one loop alone uses a buffer, a row in each iteration, have each allocate its row."""
    buffer, users = allocation.result, walk.users(allocation.result)
    frees = [op for op in users if op.name == "memref.dealloc" and op.block == allocation.block]
    accesses = [op for op in users if op not in frees]
    if len(frees) != 1 or not accesses or not types.has_identity_layout(buffer.type):
        return
    elements = [Element.of(op) if op.name in SCALAR_ACCESSES else None for op in accesses]
    rows = {x.indices[0] if x and x.buffer == buffer and x.indices else None for x in elements}
    loop, *others = {walk.holder(op, allocation.block) for op in accesses}
    row, *more = rows
    if others or more or row is None or loop.name != "scf.for":
        return
    body = walk.body(loop)
    if [x for x, _ in Sum.of(row).terms if is_inside(x, loop)] != [body.arguments[0]]:
        return
    extents = build.join_extents(types.shape(buffer.type), list(allocation.operands))[1:]
    with build.at_start(body):
        name = "memref.alloc" if extents else "memref.alloca"
        own = buffers.allocate(extents, types.element(buffer.type), name, buffer.type)
    for op in accesses:
        position = int(op.name == "memref.store")
        rewrite.rebuild(
            op, [*list(op.operands)[:position], own, *list(op.operands)[position + 2 :]]
        )
    if extents:
        with build.before(walk.terminator(body)):
            buffers.free(own)
    frees[0].erase()
    allocation.erase()
