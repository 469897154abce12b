"""Letting a `linalg.generic` compute into a dead input, or the buffer that its result goes to.

%old = read %m                        %m' = read %m {in place}
%new = generic ins(%old, %x)    =>    %new = generic ins(%x) outs(%m')
write %new, %m                        write %new, %m   // bufferizes to nothing
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.codegen import generics
from enzyme_mlir.ir import buffers, build, walk
from enzyme_mlir.ir.generic import Generic

IN_PLACE = "enzyme.in_place"
"""Marks a read whose tensor is the buffer itself. Its user is followed by a write back."""


def overwrite_dead_inputs(module: ir.Operation) -> None:
    """Have an elementwise generic put its result where an input lay that nothing reads again."""
    for op in walk.named(module, generics.NAME):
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
    if source is None or source.name != generics.NAME or source.block != op.block:
        return False
    readers = (x for x in walk.users(tensor) if x != op and x.name != "tensor.dim")
    return all(
        x.name == generics.NAME and x.block == op.block and x.is_before_in_block(op)
        for x in readers
    )


def compute_in_place(function: ir.Operation, facts: Aliasing) -> None:
    """Rewrite the writes in `function`. `facts` must be current, and is not afterwards."""
    planned = []
    for write in walk.named(function, "enzyme.write"):
        if (producer := _producer(write)) is not None:
            fresh = {x for x in producer.operands if _is_content_of(x, write, facts)}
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
    (inputs, (init,)), indexing = walk.segments(op), generics.maps(op)
    *arguments, current = walk.body(op).arguments
    _, buffer, *indices = write.operands
    covers = all(generics.is_parallel(op)) and indexing[-1].is_permutation
    ignores_init = covers and not walk.is_used(current)
    op.move_before(write)
    first = None
    with build.before(op):
        if not ignores_init and init not in fresh:
            first = build.op("enzyme.write", [init, buffer, *indices])
        target = buffers.read(buffer, indices)
        target.owner.attributes[IN_PLACE] = ir.UnitAttr.get()
        op.operands[len(inputs)] = buffers.cast(target, init.type)
        if covers and first is None:
            for position, (operand, argument) in enumerate(zip(inputs, arguments, strict=True)):
                if operand in fresh and indexing[position] == indexing[-1]:
                    argument.replace_all_uses_with(current)
                    # An input cannot be taken away here, but one that is not read costs nothing.
                    op.operands[position] = buffers.cast(target, operand.type)
    return first
