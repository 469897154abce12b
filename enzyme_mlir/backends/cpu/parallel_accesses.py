"""Tells LLVM's vectorizer which innermost loops carry no dependence through memory.

It would otherwise test at run time whether ranges of addresses overlap, and stay scalar if they do.
They do for two rows of one matrix, once it has widened the ranges to those of the loop outside.
"""

from __future__ import annotations

from functools import cache
from itertools import combinations

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.model import Access, slope
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.loop_candidates import SCALAR_ACCESSES, has_only, innermost_loops
from enzyme_mlir.analysis.reductions import accesses_in
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow
from enzyme_mlir.codegen.parallel.tasks import TASK
from enzyme_mlir.ir import rewrite, types, walk
from enzyme_mlir.ir.loops import ANNOTATION

MARK = "enzyme.parallel_accesses"
"""Marks such a loop. Its value is of the LLVM dialect, so that MLIR moves it to the back edge."""
GROUP = "#llvm.access_group<id = distinct[0]<>>"

_NO_INTERLEAVING = "interleave = <count = 1 : i32>"
"""The mark of a loop that streams. Interleaving would only lengthen its remainder."""
_MATH = 20
_WORK = dict.fromkeys("memref.load arith.addf arith.subf arith.mulf math.absf math.fma".split(), 1)
_SLOW = ("arith.divf", "math.sqrt", "math.fma", "func.call")
_STREAMING = 6
"""A loop with no more arithmetic than this for each of its rows waits for the caches."""


def mark_parallel_accesses(module: ir.Operation) -> None:
    for facts, loops in by_function(filter(_is_plain, innermost_loops(module))):
        for loop in (x for x in loops if not any(facts.carried(x)) and _keeps_order(facts, x)):
            hint = _NO_INTERLEAVING if _streams(facts, loop) else ""
            loop.attributes[MARK] = ir.Attribute.parse(f"#llvm.loop_annotation<{hint}>")


def _is_plain(loop: ir.Operation) -> bool:
    """Whether it only loads, computes and stores numbers, so that no stage adds an access."""
    ops = walk.ops(walk.body(loop))
    if Range.of(loop).is_short() or any(len(x.regions) for x in ops):
        return False
    return (
        has_only(loop, SCALAR_ACCESSES)
        and any(op.name == "memref.store" for op in ops)
        and not any(types.is_tensor(x.type) for op in ops for x in (*op.operands, *op.results))
        and ANNOTATION not in loop.attributes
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


def _streams(facts: Dependences, loop: ir.Operation) -> bool:
    """Whether a loop mostly moves data along rows."""
    accesses, ops = facts.accesses_in(loop), walk.ops(walk.body(loop))
    rows = {(x.base, *x.subscripts[x.base][:-1]) for x in accesses}
    work = sum(_WORK.get(op.name, _MATH * op.name.startswith("math.")) for op in ops)
    return work <= _STREAMING * len(rows) and all(_is_consecutive(x, loop) for x in accesses)


def streaming_functions(module: ir.Operation) -> set[str]:
    """Return the functions with loops that stream and none that compute, in what they inline too.

    Rows start anywhere, so a vector as long as a cache line straddles two at every access. LLVM
    takes a width for one loop as leave to reorder its sums, and prints a remark if it fails.
    """
    if not any(MARK in loop.attributes for loop in walk.named(module, "scf.for")):
        return set()
    table, kinds = Symbols(module), dict[ir.Operation, set[bool]]()

    @cache
    def inlined(function: ir.Operation) -> list[ir.Operation]:
        return [x for x in table.callees(function) if TASK not in x.attributes]

    for function in post_order(walk.named(module, "func.func"), inlined):
        own = kinds[function] = {x for callee in inlined(function) for x in kinds.get(callee, ())}
        for loop in walk.named(function, "scf.for"):
            ops = [(op, table.definition(op)) for op in walk.ops(walk.body(loop))]
            names = {op.name for op, callee in ops if not (callee and TASK in callee.attributes)}
            if MARK in loop.attributes:
                own.add("interleave" in str(loop.attributes[MARK]))
            elif "scf.for" not in names and not names.isdisjoint(_SLOW):
                own.add(False)
    return {walk.symbol_name(function) for function, own in kinds.items() if own == {True}}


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
                    op.attributes[ANNOTATION] = annotations[str(op.attributes[MARK])]
    for edge in edges:
        rewrite.discard(edge, MARK)
