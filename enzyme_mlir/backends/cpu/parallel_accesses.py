"""Tells LLVM's vectorizer which innermost loops carry no dependence through memory.

It would otherwise test at run time whether ranges of addresses overlap, and stay scalar if they do.
They do for two rows of one matrix, once it has widened the ranges to those of the loop outside.
"""

from __future__ import annotations

from itertools import combinations

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.model import Access, slope
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.reductions import accesses_in, terms_of_sum
from enzyme_mlir.autodiff.iterations import slice_of
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import rewrite, types, walk

MARK = "enzyme.parallel_accesses"
"""Marks such a loop. Its value is of the LLVM dialect, so that MLIR moves it to the back edge."""
GROUP = "#llvm.access_group<id = distinct[0]<>>"

_ANNOTATION = "#llvm.loop_annotation"
_MAX_ACCESSES = 192
_MATH = 20
_WORK = dict.fromkeys("memref.load arith.addf arith.subf arith.mulf math.absf math.fma".split(), 1)
_STREAMING = 6
"""A loop with no more arithmetic than this for each of its rows waits for the caches."""


def mark_parallel_accesses(module: ir.Operation, target: Target) -> None:
    for facts, loops in by_function(module, filter(_is_candidate, walk.named(module, "scf.for"))):
        for loop in (x for x in loops if not any(facts.carried(x)) and _keeps_order(facts, x)):
            lanes = _streaming_lanes(facts, loop, target)
            hints = f"vectorize = <width = {lanes} : i32>, interleave = <count = 1 : i32>"
            loop.attributes[MARK] = ir.Attribute.parse(f"{_ANNOTATION}<{hints if lanes else ''}>")


def _is_candidate(loop: ir.Operation) -> bool:
    """Whether it only loads, computes and stores numbers, so that no stage adds an access."""
    ops = walk.ops(walk.body(loop))
    if Range.of(loop).is_short() or any(len(x.regions) for x in ops):
        return False
    names = [op.name for op in accesses_in(loop)]
    return (
        len(names) <= _MAX_ACCESSES
        and "memref.store" in names
        and set(names) <= {"memref.load", "memref.store"}
        and not any(types.is_tensor(x.type) for op in ops for x in (*op.operands, *op.results))
        and "loop_annotation" not in loop.attributes
    )


def _keeps_order(facts: Dependences, loop: ir.Operation) -> bool:
    """Whether LLVM cannot move a store past a later access of the same iteration that it meets.

    It gathers strided accesses into groups, and in a marked loop knows no dependence to stop it.
    """
    ops = accesses_in(loop)
    strided = {x.op for x in facts.accesses_in(loop) if not _is_consecutive(x, loop)}
    facts.allow()
    return not any(
        first.name == "memref.store"
        and strided & {first, then}
        and facts.depends(first, then, loop)
        for first, then in combinations(ops, 2)
    )


def _streaming_lanes(facts: Dependences, loop: ir.Operation, target: Target) -> int | None:
    """Return the width for a loop that mostly moves data, if a register is as long as a line.

    Rows start anywhere, so every such vector would straddle two cache lines. Given a width, LLVM
    also feels free to reorder sums, so there must be none that has to keep its order.
    """
    accesses, body = facts.accesses_in(loop), walk.body(loop)
    if target.vector_bits < 8 * target.cache_line_bytes:
        return None
    if not all(_is_consecutive(x, loop) for x in accesses):
        return None
    for position, result in enumerate(walk.terminator(body).operands):
        is_cycle = body.arguments[1 + position] in slice_of([result], loop)
        if is_cycle and terms_of_sum(loop, position) is None:
            return None
    sizes = [types.byte_size(types.element(x.base.value.type)) or 0 for x in accesses]
    rows = {(x.base, *x.subscripts[x.base][:-1]) for x in accesses}
    work = sum(_WORK.get(op.name, _MATH * op.name.startswith("math.")) for op in walk.ops(body))
    if max(sizes) not in (4, 8) or work > _STREAMING * len(rows):
        return None
    return target.lanes(max(sizes)) // 2


def _is_consecutive(access: Access, loop: ir.Operation) -> bool:
    """Whether each iteration goes to the same element as the last, or to its neighbour."""
    scope, (view, subscripts) = access.scope, next(iter(access.subscripts.items()))
    *rows, last = [slope(x, scope.depth - 1, scope) for x in subscripts] or [0]
    is_dense = not view.is_flattened and list(view.strides[-1:]) in ([], [1])
    is_dense &= walk.constant_int(Range.of(loop).step) == 1
    is_along_row = view.depth < scope.depth and set(rows) <= {0}
    return is_along_row and (last == 0 or (is_dense and last in (1, -1)))


def annotate_parallel_accesses(module: ir.Operation) -> None:
    """Spell the marks as LLVM reads them: by a group of accesses, which the back edge names."""
    edges = [op for op in walk.named(module, "llvm.br", "llvm.cond_br") if MARK in op.attributes]
    marks = list(dict.fromkeys(str(op.attributes[MARK]) for op in edges))
    # Only within one text does the group keep its identity.
    texts = (f"{x[:-1]}{', ' * (x[-2] != '<')}parallelAccesses = {GROUP}>" for x in marks)
    groups, *parsed = ir.ArrayAttr(ir.Attribute.parse(f"[{', '.join([f'[{GROUP}]', *texts])}]"))
    annotations = dict(zip(marks, parsed, strict=True))
    for function in dict.fromkeys(op.block.owner.operation for op in edges):
        # A loop that has gained lanes or control flow since is not the one that was marked.
        for blocks in (x for x in ControlFlow(function).loop_blocks.values() if len(x) == 2):
            ops = [op for block in blocks for op in walk.ops(block)]
            marked = [op for op in ops if MARK in op.attributes]
            if not marked or any(isinstance(x.type, ir.VectorType) for y in ops for x in y.results):
                continue
            for op in ops:
                if op.name in ("llvm.load", "llvm.store"):
                    op.attributes["access_groups"] = groups
                elif op in marked:
                    op.attributes["loop_annotation"] = annotations[str(op.attributes[MARK])]
    for edge in edges:
        rewrite.discard(edge, MARK)
