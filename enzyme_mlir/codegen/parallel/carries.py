"""Bufferizes what a loop carries, so that threads can share it.

    %r = scf.for %i iter_args(%t = %init)        write %init, %buffer
      %u = tensor.insert %x into %t[%i]    ==>   scf.for %i
      scf.yield %u                                 store %x, %buffer[%i]
                                                 %r = read %buffer

The loop means the same afterwards, so it may still run in order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.reductions import Step
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.loops import inits_of

FINAL = "enzyme.final"
"""Marks the read of a whole new buffer that nothing writes afterwards."""

EXTRACTS = ("tensor.extract", "tensor.extract_slice", "tensor.dim")
_INSERTS = ("tensor.insert", "tensor.insert_slice")


class Moved(NamedTuple):
    loop: ir.Operation
    combined: list[ir.Value]
    """The buffers that every iteration updates as a whole."""


class _Use(NamedTuple):
    op: ir.Operation
    version: ir.Value


_Finish = Callable[[ir.Value, ir.Type], ir.Value]


def _copy_out(buffer: ir.Value, type_: ir.Type) -> ir.Value:
    final = buffers.fetch(buffer, [], type_)
    if types.is_tensor(type_):
        final.owner.attributes[FINAL] = ir.UnitAttr.get()
    with build.before(walk.terminator(walk.block_of(buffer))):
        buffers.free(buffer)
    return final


def move_to_buffers(loop: ir.Operation, finish: _Finish = _copy_out) -> Moved | None:
    """Return `loop` without carries, or None, with nothing changed, if one resists.

    `finish` builds a result of the loop from its new buffer, and disposes of that.
    """
    body, traces = walk.body(loop), list[list[_Use]]()
    for position, carry in enumerate(list(body.arguments)[1:]):
        traces.append([])
        if _trace(carry, body, traces[-1]) != position:
            return None
    updates = [use.op for uses in traces for use in uses if use.op.name not in EXTRACTS]
    if len(set(updates)) != len(updates):
        return None
    if not traces:
        return Moved(loop, [])
    combined, inits = [], inits_of(loop)
    for position, (init, uses) in enumerate(zip(inits, traces, strict=True)):
        if all(use.op.name in EXTRACTS for use in uses):
            for unchanged in (body.arguments[1 + position], loop.results[position]):
                unchanged.replace_all_uses_with(init)
            continue
        buffer = _buffer_for(loop, loop.results[position], init, finish)
        if any(use.op.name not in (*EXTRACTS, *_INSERTS) for use in uses):
            combined.append(buffer)
        for use in reversed(uses):
            with build.before(use.op):
                rewrite.replace(use.op, [_on_buffer(use, buffer)])
        body.arguments[1 + position].replace_all_uses_with(init)
    rewrite.rebuild(walk.terminator(body), [])
    for _ in inits:
        body.erase_argument(1)
    with build.before(loop):
        made = build.op("scf.for", list(loop.operands)[:3], [], walk.attributes(loop), 1)
    build.move_regions(loop, made)
    loop.erase()
    return Moved(made, combined)


def has_atomics(type_: ir.Type) -> bool:
    """Whether threads may combine their parts of a reduction of this type atomically."""
    return str(types.element(type_)) in ("f32", "f64", "i32", "i64")


def _holder(op: ir.Operation, block: ir.Block) -> ir.Operation | None:
    inner = (x for x in (op, *walk.ancestors(op)) if x.parent is not None)
    return next((x for x in inner if x.block == block), None)


def _trace(version: ir.Value, block: ir.Block, uses: list[_Use]) -> int | None:
    """Follow a value through its updates in `block`. Return the position where it is yielded."""
    is_atomic = has_atomics(version.type)
    while True:
        held = [(user, _holder(user, block)) for user in walk.users(version)]
        users = [(user, holder) for user, holder in held if holder is not None]
        holders = {holder for user, holder in users if user.name not in EXTRACTS}
        if len(holders) != 1:
            return None
        (last,) = holders
        if any(last.is_before_in_block(holder) for _, holder in users):
            return None
        uses += [_Use(user, version) for user, holder in users if holder != last]
        if last.name == "scf.if":
            found = {_trace(version, branch, uses) for branch in walk.blocks(last)}
            position = found.pop()
            if found or position is None:
                return None
            version = last.results[position]
            continue
        if [user for user, holder in users if holder == last] != [last]:
            return None
        position = list(last.operands).index(version)
        if last.name == "scf.yield":
            return position
        if last.name == "scf.for" and position >= 3:
            inner = walk.body(last)
            if _trace(inner.arguments[position - 2], inner, uses) != position - 3:
                return None
            version = last.results[position - 3]
        elif (last.name in _INSERTS and position == 1) or (is_atomic and Step.of(last, version)):
            uses.append(_Use(last, version))
            version = last.result
        else:
            return None


def _buffer_for(loop: ir.Operation, result: ir.Value, init: ir.Value, finish: _Finish) -> ir.Value:
    """Return the buffer for a carry, which starts as `init`, and leave `result` without uses."""
    buffer = _destination(loop, result)
    if buffer is None:
        with build.before(loop):
            buffer = buffers.allocate(build.dims(init), types.element(init.type))
        with build.after(loop):
            result.replace_all_uses_with(finish(buffer, init.type))
    source = walk.definer(init)
    if source is None or source.name != "tensor.empty":
        with build.before(loop):
            buffers.write(init, buffer)
    return buffer


def _destination(loop: ir.Operation, result: ir.Value) -> ir.Value | None:
    """Take over the slice of an outer loop's buffer that `result` only goes to."""
    users = walk.users(result)
    if [user.name for user in users] != ["enzyme.write"] or users[0].block != loop.block:
        return None
    view = walk.definer(users[0].operands[1])
    if view is None or FINAL not in view.attributes or view.block != loop.block:
        return None
    sources = [x for x in map(walk.definer, view.operands) if x and x.block == loop.block]
    if any(not x.is_before_in_block(loop) for x in sources) or is_inside(view.operands[0], loop):
        return None
    view.move_before(loop)
    users[0].erase()
    return view.result


def read_part(op: ir.Operation, buffer: ir.Value) -> ir.Value:
    """Build an op of `EXTRACTS` on a buffer that holds its tensor."""
    if op.name == "tensor.dim":
        return build.value("memref.dim", [buffer, op.operands[1]], types.index())
    if op.name == "tensor.extract":
        return buffers.load(buffer, list(op.operands)[1:])
    return buffers.read(Slice.of(op).view(buffer, types.shape(op.result.type)))


def _on_buffer(use: _Use, buffer: ir.Value) -> ir.Value:
    """Build `use` on `buffer`. An update gives the old version, which only passes through now."""
    op, operands = use.op, list(use.op.operands)
    if op.name in EXTRACTS:
        return read_part(op, buffer)
    if op.name == "tensor.insert":
        buffers.write(operands[0], buffer, operands[2:])
    elif op.name == "tensor.insert_slice":
        view = Slice.of(op).view(buffer, types.shape(operands[0].type))
        if walk.definer(operands[1]) is None and _is_only_update(op):
            view.owner.attributes[FINAL] = ir.UnitAttr.get()
        buffers.write(operands[0], view)
    else:
        values = {use.version: buffers.fetch(buffer, [], use.version.type)}
        buffers.write(rewrite.clone(op, values).result, buffer)
    return use.version


def _is_only_update(insert: ir.Operation) -> bool:
    """Whether nothing else in the loop sees the carry that `insert` takes and yields."""
    others = [*walk.users(insert.operands[1]), *walk.users(insert.result)]
    return {x.name for x in others if x != insert} == {"scf.yield"}
