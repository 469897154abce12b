"""Letting a `linalg.generic` compute into a dead input, or the buffer that its result goes to."""

from __future__ import annotations

from functools import cache

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.ir import buffers, build, linalg, walk
from enzyme_mlir.ir.linalg import Generic

IN_PLACE = "enzyme.in_place"
"""Marks a read whose tensor is the buffer itself. Its user is followed by a write back."""


def compute_in_place(module: ir.Operation) -> None:
    _overwrite_dead_inputs(module)
    _write_directly(module)


def _overwrite_dead_inputs(module: ir.Operation) -> None:
    """Have an elementwise generic put its result where an input lay that nothing reads again.

    %a = generic ...                            %a = generic ...
    %b = generic ins(%a) outs(%empty)    =>     %b = generic ins(%a) outs(%a)
    """
    for op in walk.named(module, linalg.GENERIC):
        view = Generic(op)
        if len(op.results) != 1 or walk.is_used(view.previous[0]):
            continue
        (output,) = view.outputs
        for tensor, map_ in view.inputs if output.is_visited_once else ():
            if (map_, tensor.type) == (output.map, output.value.type) and _dies_at(tensor, op):
                op.operands[len(view.inputs)] = tensor
                break


def _dies_at(tensor: ir.Value, op: ir.Operation) -> bool:
    source = walk.definer(tensor)
    if source is None or source.name != linalg.GENERIC or source.block != op.block:
        return False
    readers = (x for x in walk.users(tensor) if x != op and x.name != "tensor.dim")
    return all(
        x.name == linalg.GENERIC and x.block == op.block and x.is_before_in_block(op)
        for x in readers
    )


def _write_directly(module: ir.Operation) -> None:
    """Have a generic whose result is only written to a buffer compute straight into that.

    %old = read %m                        %m' = read %m {in place}
    %new = generic ins(%old, %x)    =>    %new = generic ins(%x) outs(%m')
    write %new, %m                        write %new, %m   // bufferizes to nothing
    """
    facts_of, planned = cache(ModuleAliasing(Symbols(module)).of), []
    for write in walk.named(module, "enzyme.write"):
        function = walk.function_of(write)
        if function is not None and (producer := _producer(write)) is not None:
            fresh = {x for x in producer.operands if _is_content_of(x, write, facts_of(function))}
            planned.append((write, producer, fresh))
    while planned:
        write, producer, fresh = planned.pop()
        first = _retarget(producer, write, fresh)
        if first is not None and (producer := _producer(first)) is not None:
            planned.append((first, producer, set()))


def _producer(write: ir.Operation) -> ir.Operation | None:
    """Return the generic whose only purpose is this write, if it can move down to the write."""
    tensor = write.operands[0]
    op = walk.definer(tensor)
    if op is None or op.name != "linalg.generic" or op.block != write.block:
        return None
    fits = len(op.results) == 1 and len(walk.users(tensor)) == 1
    work = (x for x in walk.nested(op) if not len(x.regions) and x.name != "cf.assert")
    is_on_tensors = not behaviour.handles(op.operands)
    return op if fits and is_on_tensors and all(map(behaviour.is_pure, work)) else None


def _is_content_of(tensor: ir.Value, write: ir.Operation, facts: Aliasing) -> bool:
    """Whether `tensor` is what the target of `write` holds just before it."""
    read = walk.definer(tensor)
    return (
        read is not None
        and read.name == "enzyme.read"
        and read.block == write.block
        and list(read.operands) == list(write.operands)[1:]
        and not facts.is_written(
            facts.memory(read.operands[0]), facts.position(read), facts.position(write)
        )
    )


def _retarget(op: ir.Operation, write: ir.Operation, fresh: set[ir.Value]) -> ir.Operation | None:
    """Make the buffer the output of `op`. Return the write that initialises it, if one must."""
    view, (_, buffer, *indices) = Generic(op), write.operands
    ((init, map_),), (current,) = view.outputs, view.previous
    covers = map_.is_permutation and not any(view.reductions)
    ignores_init = covers and not walk.is_used(current)
    op.move_before(write)
    first = None
    with build.before(op):
        if not ignores_init and init not in fresh:
            first = build.op("enzyme.write", [init, buffer, *indices])
        target = buffers.read(buffer, indices)
        target.owner.attributes[IN_PLACE] = ir.UnitAttr.get()
        op.operands[len(view.inputs)] = buffers.cast(target, init.type)
        for position, operand in enumerate(view.inputs if covers and first is None else ()):
            if operand.value in fresh and operand.map == map_:
                view.arguments[position].replace_all_uses_with(current)
                # An input cannot be taken away here, but one that is not read costs nothing.
                op.operands[position] = buffers.cast(target, operand.value.type)
    return first
