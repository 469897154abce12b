"""Cutting large parallel loops into pieces that threads can share.

    scf.parallel (%i) = (0) to (%n)          func @task(%first, %end, %step, ...)
      body                            =>       scf.for %start = %first to %end step %step
                                                 scf.for %i = %start to min(%start + %step, %end)
                                             call @task(0, %n, %grain, ...)

This is still a sequential program, and `launches` hands its calls to the runtime. The pieces depend
on the sizes alone, so no result depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import NOALIAS, Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import Range, reduction_of
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.codegen import folds, generics, simd, symbols
from enzyme_mlir.codegen.loops import tiles
from enzyme_mlir.codegen.parallel import work
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.generic import ivs_read

INDEPENDENT = "enzyme.independent"
"""Marks an `scf.for` whose iterations may run in any order. Its carries are reductions."""
TASK = "enzyme.task"
"""Marks a function whose first arguments are the bounds of a loop over pieces."""

_MIN_STATIC_ITERATIONS = 4
_TILED_ITERATIONS = 64
_LINE = 32
_LOOPS = ("scf.for", "scf.while")

_Piece = Callable[[ir.Value, ir.Value, ir.Value], None]
"""Builds the iterations from a start to a stop. It also gets the number of the piece."""


def mark_pieces(loop: ir.Operation) -> None:
    """Say that `loop` counts from 0 by 1, and that each of its iterations is a piece already."""
    loop.attributes[INDEPENDENT] = ir.StringAttr.get("pieces")


def make_tasks(module: ir.Operation, name: str) -> None:
    """Move to tasks the outermost large ops called `name`: marked loops, or generics on buffers."""
    aliasing = ModuleAliasing(Symbols(module))
    for function in walk.ops(walk.body(module)):
        if function.name != "func.func" or TASK in function.attributes:
            continue
        maker = _Maker(function, aliasing)
        split = maker.split_generic if name == generics.NAME else maker.split_loop
        for op in reversed(walk.named(function, name)):
            if (name == generics.NAME or INDEPENDENT in op.attributes) and maker.owns(op):
                is_cut = isinstance(op.attributes.get(INDEPENDENT), ir.StringAttr)
                rewrite.discard(op, INDEPENDENT)
                with build.before(op):
                    anchor = build.index(0).owner.operation
                with build.before(anchor):
                    (maker.share_pieces if is_cut else split)(op)
    for loop in walk.named(module, "scf.for"):
        rewrite.discard(loop, INDEPENDENT)


def _fold_of(loop: ir.Operation, position: int) -> ir.Operation | None:
    """Return the op that accumulates a carry, here or in the loops that it passes through."""
    op = reduction_of(loop, position)
    if op is not None and op.name == "scf.for":
        body = walk.body(loop)
        inner = ir.OpResult(walk.terminator(body).operands[position]).result_number
        is_passed = op.operands[3 + inner] == body.arguments[1 + position]
        return _fold_of(op, inner) if is_passed else None
    return op if op is not None and folds.is_fold(op) else None


def _split_axis(op: ir.Operation) -> int | None:
    """Return the outermost parallel loop of a generic along which its operands can be sliced."""
    indexing, is_parallel = generics.maps(op), generics.is_parallel(op)
    outputs = indexing[len(walk.segments(op)[0]) :]
    iterations = generics.iterations(op, lambda operand, axis: types.shape(operand.type)[axis])
    mixed = [x for map_ in indexing for x in map_.results if generics.loop_of(x) is None]
    for loop in map(generics.loop_of, outputs[0].results if outputs else ()):
        if (
            loop is not None
            and is_parallel[loop]
            and (iterations[loop] == types.DYNAMIC or iterations[loop] >= _MIN_STATIC_ITERATIONS)
            and all(loop in map(generics.loop_of, map_.results) for map_ in outputs)
            and not any(generics.depends_on(expression, loop) for expression in mixed)
        ):
            return loop
    return None


class _Maker:
    """Makes the tasks of one function."""

    def __init__(self, function: ir.Operation, aliasing: ModuleAliasing) -> None:
        self._function, self._module = function, aliasing

    @cached_property
    def _facts(self) -> Aliasing:
        return self._module.of(self._function)

    def owns(self, op: ir.Operation) -> bool:
        """Whether `op` is still in this function, and not in the body of a generic."""
        around = list(walk.ancestors(op))
        return self._function in around and all(x.name != generics.NAME for x in around)

    def share_pieces(self, loop: ir.Operation) -> None:
        def piece(start: ir.Value, _stop: ir.Value, _number: ir.Value) -> None:
            rewrite.move_block(walk.body(loop), [start])

        _ = self._facts  # They must be those of the function before it changes.
        self._outline(loop.operands[1], build.index(1), piece)
        loop.erase()

    def split_loop(self, loop: ir.Operation) -> None:
        found = [_fold_of(loop, position) for position in range(len(loop.results))]
        combiners = [op for op in found if op is not None]
        iterations, inits = Range.of(loop), list(loop.operands)[3:]
        count, each = iterations.count(), work.work_of(loop, self._module.symbols)
        total = work.product([count, each])
        if len(combiners) < len(found) or work.is_small(total) or self._moves_memory(loop):
            return

        def piece(start: ir.Value, stop: ir.Value, number: ir.Value) -> None:
            is_first = build.cmpi("eq", number, build.index(0))
            operands = [iterations.iv(start), iterations.iv(stop), iterations.step]
            for op, init in zip(combiners, inits, strict=True):
                operands.append(build.select(is_first, init, folds.neutral(op, init)))
            for position, operand in enumerate(operands):
                loop.operands[position] = operand
            rewrite.move_here(loop)
            for result, part in zip(loop.results, parts, strict=True):
                buffers.write(result, part, [number])

        with self._if_large(loop, total):
            uses, grain = rewrite.uses_of(loop), _grain(count, each, 1, 1)
            parts = [buffers.allocate([work.MAX_PIECES], x.type, "memref.alloca") for x in inits]
            for init, part in zip(inits, parts, strict=True):
                buffers.write(init, part, [build.index(0)])
            self._outline(count, grain, piece)
            pieces = build.arith("ceildivui", count, grain)
            rewrite.redirect(
                uses, [_combine(*x, pieces) for x in zip(combiners, parts, strict=True)]
            )

    def split_generic(self, op: ir.Operation) -> None:
        inside, axis = walk.nested(op)[1:], _split_axis(op)
        if axis is None or not all(
            x.name in behaviour.LOADS or behaviour.is_pure(x) for x in inside
        ):
            return
        iterations = generics.iterations(op, build.dim)
        count = iterations.pop(axis)
        body = simd.add(work.work_of(op, self._module.symbols), len(op.operands))
        each = work.product([body, *iterations])
        if work.is_small(total := work.product([count, each])):
            return
        least = _TILED_ITERATIONS if tiles.fits(op) else 1
        if isinstance(count, int) and count <= least:
            return
        is_innermost = generics.loop_of(list(generics.maps(op)[-1].results)[-1]) == axis

        def piece(start: ir.Value, stop: ir.Value, _: ir.Value) -> None:
            _narrow(op, axis, start, build.arith("subi", stop, start))
            rewrite.move_here(op)

        with self._if_large(op, total):
            self._outline(count, _grain(count, each, least, _LINE if is_innermost else 1), piece)

    def _moves_memory(self, loop: ir.Operation) -> bool:
        """Whether a buffer may be freed by another thread than the one that allocated it."""
        effects = self._facts.effects(loop)
        held = (x.type for memory in effects.writes for x in memory.values)
        return bool(effects.frees) or any(map(types.holds_handles, held))

    def _if_large(self, op: ir.Operation, total: Extent) -> ir.InsertionPoint:
        """Return where to call the task for `op`.

        In a loop a call would show when the op is small, so a copy of it stays for that case.
        """
        _ = self._facts  # They must be those of the function before it changes.
        if isinstance(total, int) or all(x.name not in _LOOPS for x in walk.ancestors(op)):
            return ir.InsertionPoint(build.index(0).owner.operation)

        def small() -> list[ir.Value]:
            copy = op.clone().operation
            for inner in walk.named(copy, "scf.for"):
                rewrite.discard(inner, INDEPENDENT)
            return list(copy.results)

        uses, is_small = rewrite.uses_of(op), build.cmpi("slt", total, build.index(work.MIN_WORK))
        choice = build.if_else(is_small, small, lambda: list(op.results))
        op.move_before(end := walk.terminator(walk.body(choice, 1)))
        rewrite.redirect(uses, list(choice.results))
        return ir.InsertionPoint(end)

    def _outline(self, count: Extent, grain: ir.Value, piece: _Piece) -> None:
        """Build a task that runs `piece` for each `grain` of `count` iterations, and call it."""
        with ir.InsertionPoint(walk.body(self._module.symbols.module)):
            task = build.function(TASK, [types.index()] * 3, [])
        self._module.symbols.table.insert(task)
        task.attributes[TASK] = ir.UnitAttr.get()
        symbols.mark(task, "noinline")
        entry = walk.body(task)
        first, end, step = entry.arguments

        def body(start: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
            stop = build.arith("minsi", build.arith("addi", start, step), end)
            piece(start, stop, build.arith("divui", start, step))
            return []

        with ir.InsertionPoint(entry):
            build.for_loop(first, end, [], body, step)
            build.op("func.return")
        given = isolate(task)
        distinct = {3 + position for position in self._facts.distinct(given)}
        task.attributes["arg_attrs"] = ir.ArrayAttr.get(
            [_marks(x.type, k in distinct) for k, x in enumerate(entry.arguments)]
        )
        build.call(task, [build.index(0), build.index(count), grain, *given])


def _marks(type_: ir.Type, is_distinct: bool) -> ir.Attribute:
    if isinstance(type_, (ir.RankedTensorType, ir.UnrankedTensorType)):
        return ir.DictAttr.get({"bufferization.writable": ir.BoolAttr.get(False)})
    is_marked = is_distinct and types.is_memref(type_)
    return ir.DictAttr.get({NOALIAS: ir.UnitAttr.get()} if is_marked else {})


def _grain(count: Extent, each: Extent, least: int, multiple: int) -> ir.Value:
    """Build the number of iterations in a piece: all of them, if the loop is small."""
    worthwhile = build.arith("divui", work.PIECE_WORK, build.arith("maxsi", each, 1))
    grain = build.arith("maxsi", worthwhile, build.arith("ceildivui", count, work.MAX_PIECES))
    grain = build.arith("maxsi", grain, least)
    grain = build.arith("andi", build.arith("addi", grain, multiple - 1), -multiple)
    is_small = build.cmpi("ult", build.arith("muli", count, each), build.index(work.MIN_WORK))
    return build.select(is_small, build.arith("maxsi", count, 1), grain)


def _combine(fold: ir.Operation, parts: ir.Value, count: ir.Value) -> ir.Value:
    """Build the fold of what the pieces gave, in their order."""

    def step(piece: ir.Value, totals: list[ir.Value]) -> Sequence[ir.Value]:
        return [build.value(fold.name, [totals[0], buffers.load(parts, [piece])])]

    return build.for_loop(1, count, [buffers.load(parts, [build.index(0)])], step).result


def _narrow(op: ir.Operation, loop: int, start: ir.Value, size: ir.Value) -> None:
    """Make a generic run only `size` iterations of one loop, through views that are built here."""
    views: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
    for position, (buffer, map_) in enumerate(zip(op.operands, generics.maps(op), strict=True)):
        axes = tuple(k for k, x in enumerate(map_.results) if generics.loop_of(x) == loop)
        if axes and (buffer, axes) not in views:
            part = buffers.Slice.whole(build.dims(buffer))
            for axis in axes:
                part.offsets[axis], part.sizes[axis] = start, size
            type_ = part.view_type(buffer.type, build.split_extents(part.sizes)[0])
            views[buffer, axes] = part.apply("memref.subview", [buffer], type_)
        op.operands[position] = views.get((buffer, axes), buffer)
    for index, read in ivs_read(walk.body(op)):
        if read == loop:
            with build.after(index):
                shifted = build.arith("addi", index.result, start)
            index.result.replace_all_uses_except(shifted, shifted.owner.operation)


def make_loop_tasks(module: ir.Operation) -> None:
    make_tasks(module, "scf.for")
