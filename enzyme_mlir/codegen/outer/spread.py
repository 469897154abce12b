"""Finds the loops whose iterations are independent, and puts a faster form before each.

The faster form takes as many iterations as it can, which is none if a run-time test fails. The loop
itself stays for the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.privatizable import scratch_of
from enzyme_mlir.autodiff.iterations import clone_iteration, isolate
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.codegen import generics, simd
from enzyme_mlir.codegen.outer import independence, transposed_rows
from enzyme_mlir.codegen.outer.independence import ALLOCATIONS, Independence
from enzyme_mlir.codegen.outer.pieces import run_in_pieces
from enzyme_mlir.codegen.outer.variance import Variance
from enzyme_mlir.codegen.outer.vectorize import LANES
from enzyme_mlir.codegen.parallel import work
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, rewrite, types, walk

_DRAFT = "enzyme.draft"
_MAX_OPS = 1000
_MAX_NESTED_LOOPS = 32
_MIN_VECTOR_WORK = 1 << 13
_MAX_WIDE_ELEMENTS = 1 << 16
"""The most elements in the buffers of an iteration that runs in step: each is held for every lane.
"""


def spread_outer_loops(module: ir.Operation) -> None:
    aliasing = ModuleAliasing(Symbols(module))
    functions = [op for op in walk.ops(walk.body(module)) if op.name == "func.func"]
    drafts = []
    for function in functions:
        if len(function.regions[0].blocks) == 1:
            drafts += _Search(function, aliasing).drafts(function)
    # Only now, so that the facts about each function hold while any is searched.
    for draft in drafts:
        draft.install()


class _Search:
    def __init__(self, function: ir.Operation, aliasing: ModuleAliasing) -> None:
        self._function, self._module = function, aliasing

    @cached_property
    def _facts(self) -> Aliasing:
        return self._module.of(self._function)

    def drafts(self, root: ir.Operation) -> list[_Draft]:
        """Return a draft for each outermost loop in `root` that gains from one."""
        found = []
        for op in (op for block in walk.blocks(root) for op in walk.ops(block)):
            if op.name == "scf.for" and (draft := self._draft(op)) is not None:
                found.append(draft)
            elif op.name.startswith("scf.") and INDEPENDENT not in op.attributes:
                found += self.drafts(op)
        return found

    def _draft(self, loop: ir.Operation) -> _Draft | None:
        if not self._is_candidate(loop):
            return None
        scratch = scratch_of(self._facts, loop)
        for lanes in (LANES, 1) if INDEPENDENT not in loop.attributes else (LANES,):
            draft = _Draft(loop, scratch, lanes, self._module.symbols)
            if draft.complete():
                return draft
            draft.function.erase()
            if not draft.is_independent:
                break
        return None

    def _is_candidate(self, loop: ir.Operation) -> bool:
        inner = walk.named(loop, "scf.for", "scf.while", "func.call", generics.NAME)[:-1]
        iterations = Range.of(loop)
        if (
            not 0 < len(inner) <= _MAX_NESTED_LOOPS
            or any(INDEPENDENT in op.attributes for op in inner)
            or iterations.unsigned
            or iterations.lower.type != types.index()
            or iterations.static_count() in range(LANES)
            or not all(map(independence.is_small, loop.results))
        ):
            return False
        effects = self._facts.effects(loop)
        return not (effects.opaque or effects.frees)


class _Draft:
    """A function that holds a copy of a loop, with its callees and its scratch buffers inside."""

    def __init__(
        self, loop: ir.Operation, scratch: Sequence[ir.Operation], lanes: int, symbols: Symbols
    ) -> None:
        self._original, self._lanes, self._symbols = loop, lanes, symbols
        self.is_independent = False
        iterations = Range.of(loop)
        with ir.InsertionPoint(walk.body(symbols.module)), loop.location:
            self.function = build.function(_DRAFT, [], [])

        def body(iteration: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            return clone_iteration(loop, [iterations.iv(iteration), *carries], scratch)

        with ir.InsertionPoint(walk.body(self.function)), loop.location:
            copy = build.for_loop(0, iterations.count(), list(loop.operands)[3:], body)
            copy.attributes[_DRAFT] = ir.UnitAttr.get()
            build.op("func.return", list(copy.results))
        self._given = isolate(self.function)

    def complete(self) -> bool:
        """Make the function return the iterations done, and the carries then, if that pays."""
        loop = self._flatten()
        if loop is None:
            return False
        independence.start_sums_afresh(loop)
        plan = independence.independence_of(loop)
        self.is_independent = plan is not None
        if plan is None or (self._lanes > 1 and not _vectorizes(loop, plan)):
            return False
        if self._lanes > 1:
            plan = independence.independence_of(loop)
            assert plan is not None
        count, least = loop.operands[1], _MIN_VECTOR_WORK if self._lanes > 1 else work.MIN_WORK
        with build.before(loop):
            each = work.work_of(loop, self._symbols)
            total = work.product([walk.constant_int(count) or count, each])
            if isinstance(total, int) and total < least:
                return False
            tests = plan.tests()
            tests.append(build.cmpi("sge", build.index(total), build.index(least)))
            if self._lanes > 1:
                tests.append(
                    build.cmpi("ule", _own_elements(loop), build.index(_MAX_WIDE_ELEMENTS))
                )
            done = build.arith("andi", count, -self._lanes)
            for test in tests:
                done = build.select(test, done, build.index(0))
            rewrite.replace(loop, run_in_pieces(loop, plan, done, each, self._lanes))
        end = walk.terminator(walk.body(self.function))
        rewrite.rebuild(end, [done, *end.operands])
        return True

    def install(self) -> None:
        loop = self._original
        with build.before(loop):
            done, *carries = rewrite.move_block(walk.body(self.function), self._given)
            loop.operands[0] = Range.of(loop).iv(done)
        for position, carry in enumerate(carries, 3):
            loop.operands[position] = carry
        self.function.erase()

    def _flatten(self) -> ir.Operation | None:
        """Bring the copy down to loops, loads and stores. Return it, if it still is as it was."""
        inline_calls(self.function, self._inlined_body)
        if len(walk.nested(self.function)) > _MAX_OPS:
            return None
        steps = ["convert-linalg-to-loops", "lower-affine"] if self._lanes > 1 else []
        steps += ["fold-memref-alias-ops", "lower-affine", "canonicalize"]
        run_passes(self.function, ",".join(steps))
        hoist_invariants(self.function)
        run_passes(self.function, "cse")
        loop = next(
            (x for x in walk.named(self.function, "scf.for") if _DRAFT in x.attributes), None
        )
        returned = list(walk.terminator(walk.body(self.function)).operands)
        if loop is None or returned != list(loop.results):
            return None
        values = [x for op in walk.nested(loop) for x in op.operands if types.is_tensor(x.type)]
        is_nest = len(walk.named(loop, "scf.for", "scf.while", generics.NAME)) > 1
        return loop if is_nest and all(map(independence.is_small, values)) else None

    def _inlined_body(self, call: ir.Operation) -> ir.Operation | None:
        callee = self._symbols.definition(call)
        is_plain = callee is not None and len(callee.regions[0].blocks) == 1
        return callee if is_plain and "no_inline" not in call.attributes else None


def _vectorizes(loop: ir.Operation, plan: Independence) -> bool:
    variance = Variance(loop, plan.sums)
    if variance.is_possible() and transposed_rows.copy_rows(variance):
        variance = Variance(loop, plan.sums)
    return variance.is_possible() and variance.pays()


def _own_elements(loop: ir.Operation) -> ir.Value:
    """Build the number of elements that an iteration allocates, where that is known."""
    total: build.Extent = 0
    for op in walk.named(loop, *ALLOCATIONS):
        if not any(is_inside(extent, loop) for extent in op.operands):
            extents = build.join_extents(types.shape(op.result.type), walk.segments(op)[0])
            total = simd.add(total, work.product(extents))
    return build.index(total)
