"""Runs several elements of a batch in step, by giving the batch transform their loop's body.

    for %i: %out[%i] = f(%x[%i])     =>     for %i step 8: %out[%i:%i+8] = batch f(%x[%i:%i+8])
                                            for %i in the rest: as before

That pays in two cases. Small elements then fill SIMD registers, and a reduction over a tensor that
the elements share becomes a product of matrices, which reads that tensor once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.lanes import Lanes
from enzyme_mlir.autodiff.batch.batch_mode import LANE_LOOP, BatchMode
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.parallel.carries import FINAL
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import build, linalg, remarks, rewrite, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.loops import inits_of

_ROWS = 16
"""The elements in a product of matrices, whose tiles fit themselves to the registers."""
_MAX_OPS = 2000
_MOVES = frozenset(
    {"arith.constant", "cf.assert", "scf.yield", "memref.load"}
    | {"tensor.extract", "tensor.extract_slice", "tensor.insert", "tensor.insert_slice"}
)
"""What a loop over the lanes may hold and still be cheap."""
_RESHAPES = frozenset(
    f"tensor.{name}"
    for name in "collapse_shape concat empty expand_shape from_elements splat".split()
)


def is_element_access(op: ir.Operation, iv: ir.Value) -> bool:
    """Whether `op` takes, views or replaces the whole static element `iv` of a batch."""
    is_update = op.name in ("tensor.insert", "tensor.insert_slice", "memref.store")
    if op.name in ("tensor.extract", "tensor.insert", "memref.store"):
        return list(op.operands)[1 + is_update :] == [iv]
    if op.name not in ("tensor.extract_slice", "tensor.insert_slice", "memref.subview"):
        return False
    extents = types.shape(op.operands[is_update].type)[1:]
    element = op.operands[0] if is_update else op.result
    return (
        Slice.of(op) == Slice.whole(extents).under(iv, 1) and types.shape(element.type) == extents
    )


def vectorize_batch(loop: ir.Operation, module: ir.Operation, target: Target) -> None:
    """Rewrite a parallel loop over the elements of a batch, which writes its results to buffers."""
    import enzyme_mlir.autodiff.rules  # noqa: F401 (slow to import, and seldom needed)

    with closing(Workspace(module)) as workspace:
        _vectorize(loop, workspace, target)


def _vectorize(loop: ir.Operation, workspace: Workspace, target: Target) -> None:
    block, iterations = walk.body(loop), Range.of(loop)
    parts = [op for op in walk.ops(block) if is_element_access(op, block.arguments[0])]
    reads = [x for x in parts if "extract" in x.name and not is_inside(x.operands[0], loop)]
    stores = {x: x.operands[1] for x in parts if x.name == "memref.store"}
    views = [x for x in parts if x.name == "memref.subview" and FINAL in x.attributes]
    stores.update({write: x.operands[0] for x in views for write in walk.users(x.result)})
    stores = {op: output for op, output in stores.items() if not is_inside(output, loop)}
    is_plain = [*map(walk.constant_int, (iterations.lower, iterations.step))] == [0, 1]
    if not (stores and is_plain) or loop.results:
        return
    body = [op for op in walk.ops(block)[:-1] if op not in (*reads, *views, *stores)]
    given = [block.arguments[0], *(read.result for read in reads)]
    with ir.InsertionPoint(walk.body(workspace.symbols.module)), loop.location:
        function = workspace.adopt(build.function("", [x.type for x in given], []), "element")
    values: rewrite.ValueMap = dict(zip(given, walk.body(function).arguments, strict=True))
    with ir.InsertionPoint(walk.body(function)), loop.location:
        for op in body:
            rewrite.clone(op, values)
        build.op("func.return", [values.get(x.operands[0], x.operands[0]) for x in stores])
    shared = isolate(function)
    try:
        marks = Marks(tuple(range(len(given))), tuple(range(len(stores))))
        batched = _batched(function, marks, workspace, target)
    except Error:
        return  # The transforms refuse some ops that run well one element at a time.
    if batched is None:
        return
    size = types.shape(walk.body(batched).arguments[0].type)[0]

    def several(start: ir.Value) -> None:
        numbers = [build.arith("addi", start, lane) for lane in range(size)]
        operands = [build.value("tensor.from_elements", numbers, types.tensor([size], start.type))]
        for tensor in (read.operands[0] for read in reads):
            extents = types.shape(tensor.type)[1:]
            type_ = types.tensor([size, *extents], types.element(tensor.type))
            part = Slice.whole(extents).under(start, size)
            operands.append(part.apply("tensor.extract_slice", [tensor], type_))
        results = rewrite.move_block(walk.body(batched), [*operands, *shared])
        _write(results, list(stores.values()), start, target)

    with build.before(loop):
        count = iterations.count()
        loop.operands[0] = done = build.arith("subi", count, build.arith("remui", count, size))
        build.each(0, done, size, several).attributes[INDEPENDENT] = ir.UnitAttr.get()
    batched.erase()
    rewrite.discard(loop, INDEPENDENT)
    remarks.on_loop(loop, f"vectorized batch by {size}")


def _batched(
    function: ir.Operation, marks: Marks, workspace: Workspace, target: Target
) -> ir.Operation | None:
    """Return the function of one element as one of several, if that pays."""
    function = normalize(workspace, function)
    divergent = workspace.lanes(function, marks).divergent
    for op in [x for x in walk.named(function, "scf.if") if x in divergent and len(x.results)]:
        if all(_is_harmless(x, target) for x in walk.nested(op)):
            rewrite.if_convert(op)
    if (size := _size(function, workspace.lanes(function, marks), target)) is None:
        return None
    batched = BatchMode(workspace, size).run(function, marks)
    loops = [x for x in walk.named(batched, "scf.for") if LANE_LOOP in x.attributes]
    if any(op.name not in _MOVES for loop in loops for op in walk.nested(loop)[1:]):
        return None
    for loop in loops:
        _unroll(loop, size)
    simplify(batched)
    workspace.keep(batched)
    return batched


def _write(
    results: Sequence[ir.Value], outputs: Sequence[ir.Value], start: ir.Value, target: Target
) -> None:
    """Write the results of several elements: past the caches, if all of them would not fit."""
    sizes = [math.prod(types.shape(x.type)) * simd.width(x.type) // 8 for x in results]
    step = types.shape(results[0].type)[0]
    total = build.arith("muli", build.arith("divui", build.dim(outputs[0], 0), step), sum(sizes))
    is_large = build.cmpi("uge", total, build.index(target.last_level_bytes))

    def write(tensor: ir.Value, output: ir.Value, *marks: str) -> list[ir.Value]:
        view = Slice.whole(types.shape(tensor.type)[1:]).under(start, step).view(output)
        build.op("enzyme.write", [tensor, view], (), dict.fromkeys(marks, ir.UnitAttr.get()))
        return []

    for tensor, output, size in zip(results, outputs, sizes, strict=True):
        plainly = partial(write, tensor, output)
        fills_lines = simd.is_packed(output.type) and not size % target.cache_line_bytes
        if fills_lines and simd.fits(tensor.type):
            build.if_else(is_large, partial(plainly, simd.STREAMED), plainly)
        else:
            plainly()


def _is_small(type_: ir.Type, target: Target) -> bool:
    extents = [target.lanes(8), *types.shape(type_)]
    return simd.register_type(extents, types.element(type_)) is not None


def _is_harmless(op: ir.Operation, target: Target) -> bool:
    """Whether `op` itself is cheap and safe to run for an element that would not have run it."""
    kinds = [x.type for x in (*op.operands, *op.results)]
    if any(types.is_handle(x) or not _is_small(x, target) for x in kinds):
        return False
    if op.name in ("tensor.extract", "tensor.insert"):
        tensor, *indices = list(op.operands)[op.name == "tensor.insert" :]
        known = zip(map(walk.constant_int, indices), types.shape(tensor.type), strict=True)
        return all(index in range(extent) for index, extent in known)
    if op.name in ("tensor.extract_slice", "tensor.insert_slice"):
        return not any(walk.segments(op)[-3:])
    is_structure = op.name.startswith("linalg.") or op.name in ("scf.if", *_RESHAPES)
    return is_structure or behaviour.is_speculatable(op)


def _size(function: ir.Operation, lanes: Lanes, target: Target) -> int | None:
    """Return how many elements should run in step, if several should."""
    ops = walk.nested(function)
    if lanes.divergent or len(ops) > _MAX_OPS or any(op.name == "func.call" for op in ops):
        return None
    kinds = {value.type for value in lanes.values if not types.is_handle(value.type)}
    if any(types.is_dynamic(kind) or not simd.is_scalar(types.element(kind)) for kind in kinds):
        return None
    for op in walk.named(function, linalg.GENERIC):
        if any(linalg.Generic(op).reductions) and not lanes.values.isdisjoint(op.results):
            shared = [x.type for x in walk.segments(op)[0] if x not in lanes.values]
            if any(len(types.shape(x)) > 1 and not _is_small(x, target) for x in shared):
                return _ROWS
    return target.lanes(8) if all(_is_small(x, target) for x in kinds) else None


def _unroll(loop: ir.Operation, iterations: int) -> None:
    """Spell out a loop over the lanes, so that what it fills can stay in registers."""
    carries = inits_of(loop)
    with build.before(loop):
        for lane in range(iterations):
            carries = rewrite.clone_block(walk.body(loop), [build.index(lane), *carries])
    rewrite.replace(loop, carries)
