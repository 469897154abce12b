"""Letting a `linalg.generic` compute straight into the buffer that its result is written to.

%old = read %m                        %m' = read %m {in place}
%new = generic ins(%old, %x)    =>    %new = generic ins(%x) outs(%m')
write %new, %m                        write %new, %m   // bufferizes to nothing
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.backends.cpu import generic
from enzyme_mlir.ir import buffers, build, walk

IN_PLACE = "enzyme.in_place"
"""Marks a read whose tensor is the buffer itself. Its user is followed by a write back."""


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
    return op if fits and behaviour.is_pure(op) else None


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
    (inputs, (init,)), indexing = walk.segments(op), generic.maps(op)
    *arguments, current = walk.body(op).arguments
    _, buffer, *indices = write.operands
    covers = all(generic.is_parallel(op)) and indexing[-1].is_permutation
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
