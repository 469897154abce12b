"""Automatic parallelization: versions each loop nest whose iterations prove independent.

                                 %done = %n if the run-time tests pass, else 0
    for %i = 0 to %n             for %i = 0 to %done {independent}
      %sum += f(%i)        =>      %terms[%i] = f(%i); %d[...] += g(%i) {reduction}
      %d[...] += g(%i)           for %i = 0 to %done: %sum += %terms[%i]
                                 for %i = %done to %n: as before

So a carry sees what it would have seen, in the same order. The new loop runs on vectors or is
jammed where that pays, and its mark leaves the threads to `outline_tasks`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.dependences import describe
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import LOOPS, Range
from enzyme_mlir.analysis.privatizable import ScratchBuffers
from enzyme_mlir.analysis.reductions import additions_in
from enzyme_mlir.autodiff.batch.batch_mode import LANE_LOOP
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.codegen.nests.emission import BLOCKS
from enzyme_mlir.codegen.outer_vectorization import cost_model, unroll_and_jam, widen
from enzyme_mlir.codegen.parallel import independence, work
from enzyme_mlir.codegen.parallel.independence import Declined, Independence, independence_of
from enzyme_mlir.codegen.parallel.privatize import REDUCTION, privatize_scratch
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT, VERSIONED
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import buffers, build, linalg, remarks, rewrite, types, walk
from enzyme_mlir.ir.loops import MINOR, inits_of, mark_minor, restrict

_DRAFT = "enzyme.draft"
_MAX_OPS = 1000
_MAX_NESTED_LOOPS = 32
"""Not counting up to twice as many short ones, into which a small nest may be distributed."""
_MAX_TRIES = 6
"""How many levels of a nest are tried. Each try copies all that lies inside."""
_MIN_VECTOR_WORK = 1 << 13
_STRIP = 3 << 16
"""The most iterations whose terms are held at once. Any number in step divides it."""
_NO_NEST = "it has no inner loop, and is not written as a parallel loop"


def parallelize_loops(module: ir.Operation, target: Target) -> None:
    aliasing, drafts = ModuleAliasing(Symbols(module)), list[_Draft]()
    for function in walk.ops(walk.body(module)):
        if function.name == "func.func" and len(function.regions[0].blocks) == 1:
            drafts += _search(function, cache(partial(_facts, aliasing, function)), target)
    # Only now, so that the facts about each function hold while any is searched.
    for draft in drafts:
        draft.install()


def _facts(aliasing: ModuleAliasing, function: ir.Operation) -> ScratchBuffers:
    return ScratchBuffers(aliasing.of(function))


def _search(
    root: ir.Operation, facts: Callable[[], ScratchBuffers], target: Target, tries: int = _MAX_TRIES
) -> Iterator[_Draft]:
    """Yield a draft for each outermost loop in `root` that gains from one."""
    for op in (op for block in walk.blocks(root) for op in walk.ops(block)):
        if MINOR in op.attributes or VERSIONED in op.attributes:
            continue
        try:
            if op.name in LOOPS:
                yield _draft(op, facts, target)
                continue
        except Declined as reason:
            is_ours = INDEPENDENT in op.attributes or LANE_LOOP in op.attributes
            if not is_ours and all(x.name not in LOOPS for x in walk.ancestors(op)):
                remarks.on_loop(op, f"not threaded: {reason}")
        left = tries - (op.name in LOOPS)
        if left and op.name.startswith("scf.") and INDEPENDENT not in op.attributes:
            yield from _search(op, facts, target, left)


def _draft(loop: ir.Operation, facts: Callable[[], ScratchBuffers], target: Target) -> _Draft:
    """Try vectors, and then threads alone."""
    lanes = cost_model.lanes(target)
    _check_form(loop, lanes)
    _check_effects(loop, facts().aliasing)
    scratch, aliasing = facts().of(loop), facts().aliasing
    draft = _Draft(loop, scratch, aliasing)
    try:
        draft.analyse(to_scalars=True)
        if (reason := draft.version(lanes, target)) is None:
            return draft
        remarks.on_loop(loop, f"not vectorized: {reason}")
        if INDEPENDENT not in loop.attributes:
            if not draft.is_unspoilt:
                draft.function.erase()
                draft = _Draft(loop, scratch, aliasing)
                draft.analyse(to_scalars=False)
            if (reason := draft.version(1, target)) is None:
                return draft
        raise Declined(reason)
    except Declined:
        draft.function.erase()
        raise


def _check_form(loop: ir.Operation, least: int) -> None:
    if loop.name == "scf.while":
        raise Declined("its trip count is not known when it starts")
    if BLOCKS in loop.attributes:
        raise Declined("its contractions have threads of their own")
    inner, iterations = walk.named(loop, *LOOPS, "func.call", linalg.GENERIC)[:-1], Range.of(loop)
    if iterations.static_count() in range(least):
        raise Declined(f"it has fewer than {least} iterations")
    if not inner:
        raise Declined(_NO_NEST)
    short = sum(op.name == "scf.for" and Range.of(op).is_short() for op in inner)
    if len(inner) - min(short, 2 * _MAX_NESTED_LOOPS) > _MAX_NESTED_LOOPS:
        raise Declined(f"it holds over {_MAX_NESTED_LOOPS} loops and calls")
    for op in inner:
        if INDEPENDENT in op.attributes:
            raise Declined(f"{describe(op)} is parallel already")
    if iterations.unsigned or iterations.lower.type != types.index():
        raise Declined("its induction variable is not a signed index")
    if not all(map(independence.is_small, loop.results)):
        raise Declined("it carries a buffer, or a tensor too large for registers")


def _check_effects(loop: ir.Operation, facts: Aliasing) -> None:
    if facts.effects(loop).opaque:
        op = next((x for x in walk.nested(loop) if facts.own_effects(x).opaque), loop)
        if op.name == "func.call" and walk.text(op, "callee").startswith("enzyme."):
            raise Declined("its iterations use a tape in turn")
        raise Declined(f"{describe(op)} has unknown effects")
    if facts.effects(loop).frees:
        raise Declined("it frees a buffer that it did not allocate")


class _Draft:
    """A function that holds a copy of a loop, with its callees and its scratch buffers inside."""

    def __init__(
        self, loop: ir.Operation, scratch: Sequence[ir.Operation], facts: Aliasing
    ) -> None:
        self._original, self._aliasing, self._symbols = loop, facts.module, facts.module.symbols
        with ir.InsertionPoint(walk.body(self._symbols.module)), loop.location:
            self.function = build.function(_DRAFT, [], [])
        with ir.InsertionPoint(walk.body(self.function)), loop.location:
            copy = privatize_scratch(loop, scratch)
            copy.attributes[_DRAFT] = ir.UnitAttr.get()
            build.op("func.return", list(copy.results))
        self._leaves_little = False
        self._given = isolate(self.function)
        mark_distinct(self.function, facts.distinct(self._given))

    def analyse(self, to_scalars: bool) -> None:
        """Raise `Declined` unless the iterations are independent."""
        self._loop = loop = self._flatten(to_scalars)
        independence.start_sums_afresh(loop)
        self._plan = independence_of(loop, self._aliasing.of(self.function))
        for addition in additions_in(loop):
            if addition.element.buffer in self._plan.sums:
                addition.store.attributes[REDUCTION] = ir.UnitAttr.get()
        self._analysed = walk.nested(self.function)

    @property
    def is_unspoilt(self) -> bool:
        """Whether an attempt at vectors has left it fit for threads alone."""
        return not self._had_generics and walk.nested(self.function) == self._analysed

    def version(self, lanes: int, target: Target) -> str | None:
        """Make the function return the iterations done and the carries then, or return why that
        would not pay.
        """
        loop, plan = self._loop, self._plan
        if lanes > 1 and (reason := cost_model.prepare(loop, target)) is not None:
            return reason
        in_step = widen.vectorize if lanes > 1 else unroll_and_jam.jam
        step = lanes if lanes > 1 else unroll_and_jam.copies_for(loop, target)
        count, least = loop.operands[1], _MIN_VECTOR_WORK if step > 1 else work.MIN_WORK
        with build.before(loop):
            each = work.work_of(loop, self._symbols)
            total = work.product([walk.constant_int(count) or count, each])
            if isinstance(total, int) and total < least:
                return work.TOO_LITTLE
            tests = [*plan.tests(), build.cmpi("sge", build.index(total), build.index(least))]
            if lanes > 1:
                # Each lane gets the buffers of an iteration. They may fill half the last cache.
                room = build.index(target.last_level_bytes // (2 * 8 * lanes))
                tests.append(build.cmpi("ule", _own_elements(loop), room))
            if work.is_small(total):
                remarks.on_loop(loop, f"not threaded: {work.TOO_LITTLE}")
            # The loop as written then runs only a few iterations, or very short ones.
            self._leaves_little = step > lanes and not plan.rivals
            done = build.arith("subi", count, build.arith("remui", count, step))
            for test in tests:
                done = build.select(test, done, build.index(0))
            strip = partial(_distribute, loop, plan, in_step, step, not work.is_small(total), done)
            strips = build.for_loop(0, done, inits_of(loop), strip, _STRIP)
        rewrite.replace(loop, list(strips.results))
        end = walk.terminator(walk.body(self.function))
        rewrite.rebuild(end, [done, *end.operands])
        return None

    def install(self) -> None:
        loop = self._original
        with build.before(loop):
            done, *carries = rewrite.move_block(walk.body(self.function), self._given)
            restrict(loop, Range.of(loop).iv(done), inits=carries)
        if self._leaves_little:
            mark_minor(loop)
        self.function.erase()

    def _flatten(self, to_scalars: bool) -> ir.Operation:
        """Bring the copy down to loops, loads and stores, and return it."""
        inline_calls(self.function, self._inlined_body)
        if len(walk.nested(self.function)) > _MAX_OPS:
            raise Declined(f"it has over {_MAX_OPS} ops, with those of its callees")
        self._had_generics = bool(walk.named(self.function, linalg.GENERIC))
        steps = ["convert-linalg-to-loops", "lower-affine"] * to_scalars
        run_passes(self.function, *steps, "fold-memref-alias-ops", "lower-affine", "canonicalize")
        hoist_invariants(self.function)
        run_passes(self.function, "cse")
        loops = [x for x in walk.named(self.function, "scf.for") if _DRAFT in x.attributes]
        returned = list(walk.terminator(walk.body(self.function)).operands)
        if not loops or returned != list(loops[0].results):
            raise Declined("some of its results need no loop")
        values = [x for op in walk.nested(loops[0]) for x in op.operands if types.is_tensor(x.type)]
        if not all(map(independence.is_small, values)):
            raise Declined("it works on tensors too large for registers")
        if len(walk.named(loops[0], *LOOPS, linalg.GENERIC)) == 1:
            raise Declined(_NO_NEST)
        return loops[0]

    def _inlined_body(self, call: ir.Operation) -> ir.Operation | None:
        callee = self._symbols.definition(call)
        is_plain = callee is not None and len(callee.regions[0].blocks) == 1
        return callee if is_plain and "no_inline" not in call.attributes else None


def _distribute(
    loop: ir.Operation,
    plan: Independence,
    in_step: Callable[[ir.Operation, int], None],
    step: int,
    is_threaded: bool,
    end: ir.Value,
    start: ir.Value,
    inits: list[ir.Value],
) -> list[ir.Value]:
    """Build a strip of iterations as a parallel loop that stores terms, and one that folds them."""
    block, size = walk.body(loop), build.arith("minsi", build.arith("subi", end, start), _STRIP)
    iv, *carried = block.arguments
    terms = {
        x: buffers.allocate_lanes(types.shape(x.type), [size], types.element(x.type))
        for x in plan.terms
    }

    def compute(number: ir.Value) -> None:
        values: rewrite.ValueMap = {iv: build.arith("addi", start, number)}
        for op in walk.ops(block)[:-1]:
            if op not in plan.fold:
                rewrite.clone(op, values)
        for term, buffer in terms.items():
            buffers.write(values[term], buffer, [number])

    def fold(number: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        values: rewrite.ValueMap = dict(zip(carried, carries, strict=True))
        for term, buffer in terms.items():
            values[term] = buffers.fetch(buffer, [number], term.type)
        for op in plan.fold:
            rewrite.clone(op, values)
        return [values.get(value, value) for value in walk.terminator(block).operands]

    parallel = build.each(0, size, 1, compute)
    if is_threaded:
        parallel.attributes[INDEPENDENT] = parallel.attributes[VERSIONED] = ir.UnitAttr.get()
    if step > 1:
        in_step(parallel, step)
    results = build.for_loop(0, size, inits, fold).results
    for buffer in terms.values():
        buffers.free(buffer)
    return list(results)


def _own_elements(loop: ir.Operation) -> ir.Value:
    """Build the number of elements that an iteration allocates, where that is known."""
    total: build.Extent = 0
    for op in walk.named(loop, "memref.alloc", "memref.alloca"):
        if not any(is_inside(extent, loop) for extent in op.operands):
            extents = build.join_extents(types.shape(op.result.type), walk.segments(op)[0])
            total = build.add(total, work.product(extents))
    return build.index(total)
