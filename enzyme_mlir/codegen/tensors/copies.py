"""Large `enzyme.read` and `enzyme.write`, for bufferization, with no needless copy."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.codegen.tensors.in_place import IN_PLACE
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

IMMUTABLE = "enzyme.immutable"
"""Marks a read of a buffer that nothing writes or frees while the function runs."""

MOVED = "enzyme.moved"
"""Marks an allocation and its last use, a read whose tensor takes the buffer over."""

VIEWS = frozenset(
    f"tensor.{name}" for name in "cast collapse_shape expand_shape extract_slice reshape".split()
)
_CONSUMERS = frozenset(
    {
        "enzyme.write",
        "linalg.generic",
        "tensor.concat",
        "tensor.dim",
        "tensor.extract",
        "tensor.insert",
        "tensor.insert_slice",
        "vector.transfer_read",
    }
)
"""Ops whose results never share the buffer of an operand that is not writable."""


def lower_accesses(module: ir.Operation) -> None:
    """Replace each read and write in `module` by ops of the bufferization dialect."""
    aliasing, borrowed = ModuleAliasing(Symbols(module)), set[ir.Operation]()
    for function in walk.named(module, "func.func"):
        if reads := walk.named(function, "enzyme.read"):
            facts = aliasing.of(function)
            borrowed.update(x for x in reads if _can_borrow(x, facts))
    rewrite.apply(
        module, {"enzyme.read": lambda x: _read(x, x in borrowed), "enzyme.write": _write}
    )


def _can_borrow(read: ir.Operation, facts: Aliasing) -> bool:
    """Whether the buffer stays as it is until the last use of the tensor."""
    if any(mark in read.attributes for mark in (IMMUTABLE, IN_PLACE, MOVED)):
        return True
    start = stop = facts.position(read)
    pending = [read.result]
    while pending:
        for user in walk.users(pending.pop()):
            if user.name in VIEWS:
                pending += user.results
            elif user.name not in _CONSUMERS:
                return False
            # A use in a loop lasts as long as the loop.
            outermost = walk.holder(user, read.block)
            end = facts.position(outermost) + len(walk.nested(outermost))
            # A generic that computes in place does the write that follows it.
            is_written_next = end < len(facts.ops) and facts.ops[end].name == "enzyme.write"
            stop = max(stop, end + (user.name == "linalg.generic" and is_written_next))
    memory = facts.memory(read.operands[0])
    return not facts.is_written(memory, start, stop) and not any(
        memory.may_alias(freed)
        for op in facts.ops[start:stop]
        if op.name in ("memref.dealloc", "func.call")
        for freed in facts.own_effects(op).frees
    )


def _lanes(buffer: ir.Value, indices: list[ir.Value]) -> ir.Value:
    """View the leading dimensions of `buffer`, at `indices` in the trailing ones."""
    if not indices:
        return buffer
    if not types.is_strided(buffer.type):
        raise build.error(f"the layout of {buffer.type} is not strided")
    lanes = types.shape(buffer.type)[: -len(indices)]
    sizes = [*(build.dim(buffer, axis) for axis in range(len(lanes))), *[1] * len(indices)]
    return buffers.Slice([*[0] * len(lanes), *indices], sizes, [1] * len(sizes)).view(buffer, lanes)


def _tensor_type(buffer: ir.Value) -> ir.Type:
    return types.tensor(types.shape(buffer.type), types.element(buffer.type))


def _read(op: ir.Operation, is_borrowed: bool) -> list[ir.Value]:
    buffer, *indices = op.operands
    source = _lanes(buffer, indices)
    marks = {"restrict": ir.UnitAttr.get()}
    if not is_borrowed:
        copy = buffers.allocate(build.dims(source), types.element(source.type))
        build.op("memref.copy", [source, copy])
        source = copy
    if not is_borrowed or IN_PLACE in op.attributes or MOVED in op.attributes:
        marks["writable"] = ir.UnitAttr.get()
    tensor = build.value("bufferization.to_tensor", [source], _tensor_type(source), marks)
    return [buffers.cast(tensor, op.result.type)]


def _write(op: ir.Operation) -> list[ir.Value]:
    tensor, buffer, *indices = op.operands
    target = _lanes(buffer, indices)
    tensor = buffers.cast(tensor, _tensor_type(target))
    marks = {"writable": ir.UnitAttr.get()}
    build.op("bufferization.materialize_in_destination", [tensor, target], (), marks)
    return []
