"""Loops that fill tensors slice by slice, as parallel loops that write buffers.

These are `scf.forall` and the loop over the elements of an `enzyme.batch`.

    %r = scf.for %i iter_args(%t = %empty)          %m = memref.alloc
      %u = tensor.insert_slice %x into %t[%i]  =>   scf.parallel (%i)
      scf.yield %u                                    enzyme.write %x, %m[%i]
                                                    %r = enzyme.read %m {moved}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import Range, reduction_of
from enzyme_mlir.autodiff.batch.batch_mode import LANE_LOOP
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.parallel import work
from enzyme_mlir.codegen.tensors.copies import MOVED
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.build import Extent

_MIN_ELEMENTS = 65
_CACHE_BYTES = 32 << 20
"""Results of this size would only push one another out of a processor's last cache."""
_BOUNDS = ("staticLowerBound", "staticUpperBound", "staticStep")


def spread_elements(module: ir.Operation) -> None:
    """Rewrite the loops of `module`, whose stacks are not lowered yet."""
    for op in walk.named(module, "scf.forall"):
        with build.before(op):
            _forall(op)
    aliasing, found = ModuleAliasing(Symbols(module)), list[ir.Operation]()
    for function in walk.ops(walk.body(module)):
        loops = [x for x in walk.named(function, "scf.for") if LANE_LOOP in x.attributes]
        if loops and function.name == "func.func":
            facts = aliasing.of(function)
            found += [loop for loop in loops if _is_batch(loop, facts)]
    for loop in found:
        with build.before(loop):
            _batch(loop, module)


def _parallel(bounds: Sequence[Sequence[Extent]], body: Callable[..., object]) -> None:
    """Build an `scf.parallel` from its lower bounds, upper bounds and steps."""
    rank, operands = len(bounds[0]), [build.index(x) for group in bounds for x in group]
    loop = build.op("scf.parallel", operands, (), build.segment_sizes(rank, rank, rank, 0), 1)
    with ir.InsertionPoint(block := build.block(loop, [types.index()] * rank)):
        body(*block.arguments)
        build.op("scf.reduce")


def _buffer_for(init: ir.Value) -> ir.Value:
    buffer = buffers.allocate(build.dims(init), types.element(init.type))
    if (source := walk.definer(init)) is None or source.name != "tensor.empty":
        buffers.write(init, buffer)
    return buffer


def _as_tensor(buffer: ir.Value) -> ir.Value:
    """Give up a buffer for its contents. A large tensor takes it over."""
    tensor = buffers.read(buffer)
    if simd.register_type(types.shape(buffer.type), types.element(buffer.type)):
        buffers.free(buffer)
    else:
        tensor.owner.attributes[MOVED] = buffer.owner.attributes[MOVED] = ir.UnitAttr.get()
    return tensor


def _write_slice(tensor: ir.Value, buffer: ir.Value, part: Slice, *marks: str) -> list[ir.Value]:
    type_ = part.view_type(buffer.type, types.shape(tensor.type))
    operands = [tensor, part.apply("memref.subview", [buffer], type_)]
    build.op("enzyme.write", operands, attributes=dict.fromkeys(marks, ir.UnitAttr.get()))
    return []


def _write_chunks(chunks: Sequence[ir.Value], outputs: Sequence[ir.Value], start: ir.Value) -> None:
    """Write the results of several elements: past the caches, if all of them would not fit."""
    sizes = [math.prod(types.shape(x.type)) * simd.width(x.type) // 8 for x in chunks]
    step = types.shape(chunks[0].type)[0]
    iterations = build.arith("divui", build.dim(outputs[0], 0), step)
    is_large = build.cmpi(
        "uge", build.arith("muli", iterations, sum(sizes)), build.index(_CACHE_BYTES)
    )
    for tensor, output, size in zip(chunks, outputs, sizes, strict=True):
        extents, element = types.shape(tensor.type), types.element(tensor.type)
        write = partial(_write_slice, tensor, output, Slice.whole(extents[1:]).under(start, step))
        fills_lines = simd.is_packed(output.type) and not size % simd.LINE_BYTES
        if fills_lines and simd.register_type(extents, element):
            build.if_else(is_large, partial(write, simd.STREAMED), write)
        else:
            write()


def _forall(op: ir.Operation) -> None:
    *dynamic, inits = walk.segments(op)
    pairs = zip(_BOUNDS, dynamic, strict=True)
    bounds = [build.join_extents(walk.integers(op, name), x) for name, x in pairs]
    block, rank = walk.body(op), len(bounds[0])
    inserts, shared = walk.ops(walk.body(walk.terminator(block))), list(block.arguments)[rank:]
    if not rank or any(x.name != "tensor.parallel_insert_slice" for x in inserts):
        return
    outputs = list(map(_buffer_for, inits))
    targets = [outputs[shared.index(insert.operands[1])] for insert in inserts]

    def body(*ivs: ir.Value) -> None:
        # An iteration may read only what no other writes, and that is still as it began.
        rewrite.move_block(block, [*ivs, *inits])
        for insert, target in zip(inserts, targets, strict=True):
            _write_slice(insert.operands[0], target, Slice.of(insert))

    _parallel(bounds, body)
    rewrite.replace(op, list(map(_as_tensor, outputs)))


def _is_element_access(op: ir.Operation, iv: ir.Value) -> bool:
    """Whether `op` extracts or inserts the whole static element `iv` of a tensor."""
    is_insert = op.name.startswith("tensor.insert")
    if op.name in ("tensor.extract", "tensor.insert"):
        return list(op.operands)[1 + is_insert :] == [iv]
    if op.name not in ("tensor.extract_slice", "tensor.insert_slice"):
        return False
    extents = types.shape(op.operands[is_insert].type)[1:]
    element = op.operands[0] if is_insert else op.result
    (offsets, *others), part = walk.segments(op)[-3:], Slice.of(op)
    static = [build.split_extents(x)[0] for x in (part.offsets, part.sizes, part.strides)]
    whole = [[types.DYNAMIC, *[0] * len(extents)], [1, *extents], [1] * (1 + len(extents))]
    is_whole = offsets == [iv] and not any(others) and static == whole
    return is_whole and types.shape(element.type) == extents


def _is_batch(loop: ir.Operation, facts: Aliasing) -> bool:
    """Whether all that an iteration of `loop` does is to give its own element of each result."""
    effects, (iv, *carries) = facts.effects(loop), walk.body(loop).arguments
    iterations = Range.of(loop)
    inserts = [reduction_of(loop, position) for position in range(len(carries))]
    return (
        not (effects.opaque or effects.writes or effects.frees)
        and (walk.constant_int(iterations.lower), walk.constant_int(iterations.step)) == (0, 1)
        and bool(inserts)
        and all(
            op is not None
            and op.name.startswith("tensor.insert")
            and op.operands[1] == carry
            and _is_element_access(op, iv)
            for op, carry in zip(inserts, carries, strict=True)
        )
    )


def _batch(loop: ir.Operation, module: ir.Operation) -> None:
    from enzyme_mlir.codegen.parallel import batch_chunks

    count = Range.of(loop).count()
    is_short = isinstance(count, int) and count < _MIN_ELEMENTS
    if is_short and work.is_small(work.product([count, work.work_of(loop, Symbols(module))])):
        return
    block, inits = walk.body(loop), list(loop.operands)[3:]
    outputs, end = list(map(_buffer_for, inits)), walk.terminator(block)
    # From here on the body yields its elements, and is no longer a valid loop.
    for position, inserted in enumerate(list(end.operands)):
        end.operands[position] = inserted.owner.operands[0]
        inserted.owner.erase()
    reads = [
        op
        for op in walk.ops(block)
        if op.name.startswith("tensor.extract")
        and _is_element_access(op, block.arguments[0])
        and not is_inside(op.operands[0], loop)
    ]
    chunk = None if is_short else batch_chunks.chunk_of(block, module, reads)

    def one(iv: ir.Value, *_: object) -> list[ir.Value]:
        for x, output in zip(rewrite.move_block(block, [iv, *inits]), outputs, strict=True):
            if types.is_tensor(x.type):
                _write_slice(x, output, Slice.whole(types.shape(x.type)).under(iv, 1))
            else:
                buffers.write(x, output, [iv])
        return []

    def several(start: ir.Value) -> None:
        assert chunk is not None
        _write_chunks(chunk.build(start), outputs, start)

    if chunk is None:
        _parallel([[0], [count], [1]], one)
    else:
        done = build.arith("andi", count, -chunk.size)
        _parallel([[0], [done], [chunk.size]], several)
        build.for_loop(done, count, [], one)
    rewrite.replace(loop, list(map(_as_tensor, outputs)))
