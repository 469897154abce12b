"""Cuts large parallel loops into chunks, and outlines them as tasks that threads can share.

    scf.for %i = 0 to %n {independent}       func @task(%first, %end, %size, ...)
      body                            =>       scf.for %start = %first to %end step %size
                                                 scf.for %i = %start to min(%start + %size, %end)
                                             call @task(0, %n, %size, ...)

This is still a sequential program, until a back end hands the calls to its threads. The chunks
depend on the sizes alone, so no result depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import NOALIAS, Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import LOOPS, Range
from enzyme_mlir.analysis.reductions import steps_of_carry
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.parallel import work
from enzyme_mlir.codegen.parallel.privatize import PrivateReductions, shared_sums
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import buffers, build, linalg, remarks, rewrite, symbols, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.linalg import Generic
from enzyme_mlir.ir.loops import restrict

INDEPENDENT = "enzyme.independent"
"""Marks an `scf.for` whose iterations may run in any order, but for its reductions."""
VERSIONED = "enzyme.versioned"
"""Marks such a loop, or a generic, that runs only if a test before it has found enough work."""
TASK = "enzyme.task"
"""Marks a function whose first arguments are the bounds of a loop over chunks. With the value
"elastic", it takes any range as one chunk, and does best with few."""

_MIN_STATIC_ITERATIONS = 4
_WORK_PER_ELEMENT = 512
"""What a chunk must do for each element of the shared sums, of which it clears and adds a copy."""
_MAX_SUMMING_CHUNKS = 32

_Chunk = Callable[[ir.Value, ir.Value, ir.Value], None]
"""Builds the iterations from a start to a stop. It also gets the number of the chunk."""


def outline_tasks(module: ir.Operation) -> None:
    """Thread the outermost large loops that are marked `INDEPENDENT`, and drop all such marks."""
    marked = [x for x in walk.named(module, "scf.for") if INDEPENDENT in x.attributes]
    _thread(module, marked, _Outliner.thread_loop)
    for loop in walk.named(module, "scf.for") if marked else ():
        rewrite.discard(loop, INDEPENDENT, VERSIONED)


def outline_linalg_tasks(module: ir.Operation, target: Target) -> None:
    """Thread each large generic on buffers, along its outermost parallel loop."""
    generics = walk.named(module, linalg.GENERIC)
    _thread(module, generics, partial(_Outliner.thread_generic, target=target))


def share(
    origin: ir.Operation,
    table: Symbols,
    count: Extent,
    each: Extent,
    chunk: Callable[[Extent, Extent], None],
) -> str:
    """Build `count` independent parts of the work of `origin`, as a task if they may be large.

    `chunk` builds those from a start to a stop, and no result may depend on where these fall.
    Return the words of a remark on the outcome.
    """
    around, total = list(walk.ancestors(origin)), work.product([count, each])
    is_owned = around[around.index(table.module) - 1].name == "func.func"
    if work.is_small(total) or not is_owned or any(x.name == linalg.GENERIC for x in around):
        chunk(0, count)
        return f"not threaded: {work.TOO_LITTLE if work.is_small(total) else 'it is nested'}"
    task = _outline(table, count, _chunk_size(count, each), lambda first, end, _: chunk(first, end))
    task.attributes[TASK] = ir.StringAttr.get("elastic")
    return f"threaded linalg op{_test(total)}"


def _test(total: Extent) -> str:
    return "" if isinstance(total, int) else ", if a run-time test finds enough work"


def _thread(
    module: ir.Operation, ops: list[ir.Operation], how: Callable[[_Outliner, ir.Operation], None]
) -> None:
    """Take outer ops first, and pass over those that are by then in a task or in a generic."""
    aliasing, outliners = ModuleAliasing(Symbols(module)), dict[ir.Operation, _Outliner]()
    for op in reversed(ops):
        around = list(walk.ancestors(op))
        function = around[around.index(module) - 1]
        is_owned = function.name == "func.func" and TASK not in function.attributes
        if is_owned and all(x.name != linalg.GENERIC for x in around):
            with build.before(op):
                how(outliners.setdefault(function, _Outliner(function, aliasing)), op)


class _Outliner:
    """Makes the tasks of one function."""

    def __init__(self, function: ir.Operation, aliasing: ModuleAliasing) -> None:
        self._function, self._module = function, aliasing

    @cached_property
    def _facts(self) -> Aliasing:
        return self._module.of(self._function)

    def thread_loop(self, loop: ir.Operation) -> None:
        carries = [steps_of_carry(loop, position) for position in range(len(loop.results))]
        kinds = [
            steps[0].kind for steps in carries if steps and simd.is_scalar(steps[0].total.type)
        ]
        iterations = Range.of(loop)
        count, each = iterations.count(), work.work_of(loop, self._module.symbols)
        if work.is_small(total := work.product([count, each])):
            return remarks.on_loop(loop, f"not threaded: {work.TOO_LITTLE}")
        if len(kinds) < len(carries):
            return remarks.on_loop(loop, "not threaded: a result is no simple reduction of scalars")
        if VERSIONED not in loop.attributes and self._moves_memory(loop):
            return remarks.on_loop(loop, "not threaded: it frees or stores buffers that outlive it")

        def chunk(start: ir.Value, stop: ir.Value, number: ir.Value) -> None:
            restrict(loop, iterations.iv(start), iterations.iv(stop))
            reductions.run(number)

        with self._if_large(loop, total):
            uses, size = rewrite.uses_of(loop), _chunk_size(count, each, sums=[*shared_sums(loop)])
            chunks = build.arith("maxui", build.arith("ceildivui", count, size), 1)
            reductions = PrivateReductions(loop, kinds, chunks)
            self._outline(count, size, chunk)
            rewrite.redirect(uses, reductions.combine())

    def thread_generic(self, op: ir.Operation, target: Target) -> None:
        axis, inside = _split_axis(generic := Generic(op)), walk.nested(op)[1:]
        is_plain = all(x.name in behaviour.LOADS or behaviour.is_pure(x) for x in inside)
        if not is_plain or any(types.is_tensor(x.type) for x in op.operands):
            return remarks.on_loop(op, "not threaded: its body has effects, or it takes tensors")
        if axis is None:
            return  # A reduction may yet be threaded, once it is a loop.
        iterations = generic.trip_counts(build.dim)
        count = iterations.pop(axis)
        body = build.add(work.work_of(op, self._module.symbols), len(op.operands))
        each = work.product([body, *iterations])
        if work.is_small(total := work.product([count, each])):
            return remarks.on_loop(op, f"not threaded: {work.TOO_LITTLE}")
        # Two chunks of a row share no cache line, if its elements have two bytes or more.
        is_row = generic.outputs[-1].loops[-1] == axis
        multiple = max(target.cache_line_bytes // 2, 1) if is_row else 1

        def chunk(start: ir.Value, stop: ir.Value, _: ir.Value) -> None:
            _narrow(op, axis, start, build.arith("subi", stop, start))
            rewrite.move_here(op)

        with self._if_large(op, total):
            self._outline(count, _chunk_size(count, each, multiple), chunk)

    def _moves_memory(self, loop: ir.Operation) -> bool:
        """Whether a buffer may be freed by another thread than the one that allocated it."""
        effects = self._facts.effects(loop)
        held = (x.type for memory in effects.writes for x in memory.values)
        return bool(effects.frees) or any(map(types.holds_handles, held))

    def _if_large(self, op: ir.Operation, total: Extent) -> ir.InsertionPoint:
        """Remark that `op` is threaded, and return where to call its task.

        In a loop a call would show when the op is small, so a copy of it stays for that case.
        """
        _ = self._facts  # They must be those of the function before it changes.
        is_versioned = VERSIONED in op.attributes
        test = _test(total) + " and no buffers that overlap" * is_versioned
        remarks.on_loop(op, f"threaded {'loop' if op.name == 'scf.for' else 'linalg op'}{test}")
        is_repeated = any(x.name in LOOPS for x in walk.ancestors(op))
        if is_repeated and not is_versioned and not isinstance(total, int):
            is_small = build.cmpi("slt", total, build.index(work.MIN_WORK))
            rewrite.make_conditional(op, is_small, False, lambda: list(op.clone().results))
        return ir.InsertionPoint.after(op)

    def _outline(self, count: Extent, size: ir.Value, chunk: _Chunk) -> None:
        """Build a task that runs `chunk` for each `size` of `count` iterations, and call it."""

        def chunks(first: ir.Value, end: ir.Value, step: ir.Value) -> None:
            def body(start: ir.Value) -> None:
                stop = build.arith("minsi", build.arith("addi", start, step), end)
                chunk(start, stop, build.arith("divui", start, step))

            build.each(first, end, step, body)

        _outline(self._module.symbols, count, size, chunks, self._facts.distinct)


def _outline(
    table: Symbols,
    count: Extent,
    size: ir.Value,
    body: Callable[[ir.Value, ir.Value, ir.Value], None],
    distinct_among: Callable[[Sequence[ir.Value]], Sequence[int]] = lambda _: (),
) -> ir.Operation:
    """Build a task, whose `body` gets its bounds, and a call of it for `count` iterations."""
    with ir.InsertionPoint(walk.body(table.module)):
        task = build.function(TASK, [types.index()] * 3, [])
    table.table.insert(task)
    task.attributes[TASK] = ir.UnitAttr.get()
    symbols.mark(task, "noinline")
    entry = walk.body(task)
    with ir.InsertionPoint(entry):
        body(*entry.arguments)
        build.op("func.return")
    given = isolate(task)
    distinct = {3 + position for position in distinct_among(given)}
    task.attributes["arg_attrs"] = ir.ArrayAttr.get(
        [_marks(x.type, k in distinct) for k, x in enumerate(entry.arguments)]
    )
    build.call(task, [build.index(0), build.index(count), size, *given])
    return task


def _marks(type_: ir.Type, is_distinct: bool) -> ir.Attribute:
    if isinstance(type_, (ir.RankedTensorType, ir.UnrankedTensorType)):
        return ir.DictAttr.get({"bufferization.writable": ir.BoolAttr.get(False)})
    is_marked = is_distinct and types.is_memref(type_)
    return ir.DictAttr.get({NOALIAS: ir.UnitAttr.get()} if is_marked else {})


def _chunk_size(
    count: Extent, each: Extent, multiple: int = 1, sums: Sequence[ir.Value] = ()
) -> ir.Value:
    """Build the number of iterations in a chunk: all of them, if the loop is small."""
    worthwhile: Extent = work.CHUNK_WORK
    for buffer in sums:
        worthwhile = build.add(worthwhile, work.product([_WORK_PER_ELEMENT, *build.dims(buffer)]))
    total, most = build.arith("muli", count, each), _MAX_SUMMING_CHUNKS if sums else work.MAX_CHUNKS
    chunks = build.arith("maxui", build.arith("divui", total, worthwhile), 1)
    is_small = build.cmpi("ult", total, build.index(work.MIN_WORK))
    chunks = build.select(is_small, build.index(1), build.arith("minui", chunks, most))
    size = build.arith("maxui", build.arith("ceildivui", count, chunks), 1)
    return build.arith("muli", build.arith("ceildivui", size, multiple), multiple)


def _split_axis(generic: Generic) -> int | None:
    """Return the outermost parallel loop along which the operands can be sliced."""
    counts = generic.static_trip_counts
    mixed = [y for x in generic.operands for y in x.map.results if linalg.loop_of(y) is None]
    for loop in generic.outputs[0].axes if generic.outputs else ():
        if (
            not generic.reductions[loop]
            and counts[loop] not in range(_MIN_STATIC_ITERATIONS)
            and all(loop in output.axes for output in generic.outputs)
            and not any(linalg.depends_on(expression, loop) for expression in mixed)
        ):
            return loop
    return None


def _narrow(op: ir.Operation, loop: int, start: ir.Value, size: ir.Value) -> None:
    """Make a generic run only `size` iterations of one loop, through views that are built here."""
    views: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
    for position, operand in enumerate(Generic(op).operands):
        buffer, axes = operand.value, tuple(k for k, x in enumerate(operand.loops) if x == loop)
        if axes and (buffer, axes) not in views:
            part = buffers.Slice.whole(build.dims(buffer))
            for axis in axes:
                part.offsets[axis], part.sizes[axis] = start, size
            views[buffer, axes] = part.view(buffer)
        op.operands[position] = views.get((buffer, axes), buffer)
    for index, read in linalg.ivs_read(walk.body(op)):
        if read == loop:
            with build.after(index):
                shifted = build.arith("addi", index.result, start)
            index.result.replace_all_uses_except(shifted, shifted.owner.operation)
