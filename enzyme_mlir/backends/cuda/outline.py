"""Making a function of the body of a grid loop."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.backends.cuda.carries import EXTRACTS, FINAL, read_part
from enzyme_mlir.backends.cuda.grids import GRID, grid_loop, grid_loops
from enzyme_mlir.codegen.tensors.copies import IMMUTABLE
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_CONSTANTS = ("arith.constant", "complex.constant", "ub.poison")
_FREE_TENSORS = frozenset(
    {
        "enzyme.broadcast",
        *(f"tensor.{name}" for name in "cast collapse_shape empty expand_shape splat".split()),
    }
)


def sink(loop: ir.Operation, is_repeated: Callable[[ir.Operation], bool]) -> None:
    """Copy into `loop` the ops that `is_repeated` accepts, among those that compute its inputs."""

    def sources(values: list[ir.Value]) -> list[ir.Operation]:
        return [op for op in map(walk.definer, values) if op is not None and is_repeated(op)]

    values: rewrite.ValueMap = {}
    with build.at_start(walk.body(loop)):
        for op in post_order(sources(walk.captured(loop)), lambda op: sources(list(op.operands))):
            rewrite.clone(op, values)
    for op in walk.ops(walk.body(loop)):
        rewrite.substitute(op, values)


def is_view_or_constant(op: ir.Operation) -> bool:
    """Whether a kernel gains by seeing `op`: it learns strides, or a value."""
    is_view = op.name in behaviour.VIEWS and op.name != "arith.select"
    return is_view or op.name in _CONSTANTS or op.name == "memref.extract_strided_metadata"


def pass_buffers(function: ir.Operation) -> None:
    """Have each grid loop in `function` read from buffers the tensors that it uses."""
    stored: rewrite.ValueMap = {}
    for loop in grid_loops(function):
        sink(loop, _is_free)
        for tensor in (x for x in walk.captured(loop) if types.is_tensor(x.type)):
            if tensor not in stored:
                stored[tensor] = _buffer_of(tensor)
            with build.at_start(walk.body(loop)):
                marks = {IMMUTABLE: ir.UnitAttr.get()}
                copy = build.value("enzyme.read", [stored[tensor]], tensor.type, marks)
            rewrite.substitute(loop, {tensor: copy})
            _read_parts(copy)


def isolate(module: ir.Operation, function: ir.Operation) -> None:
    """Replace each grid loop in `function`, none of which captures a tensor, by a call.

    So bufferization cannot let iterations share a temporary, and no pass changes the loop. The
    call's first operand is the number of iterations, and the callee's first argument is the
    induction variable.
    """
    table = ir.SymbolTable(module)
    for loop in grid_loops(function):
        captured = walk.captured(loop)
        with ir.InsertionPoint(walk.body(module)), loop.location:
            element = build.function(
                "enzyme.trip", [types.index(), *(x.type for x in captured)], []
            )
            table.insert(element)
            iv, *arguments = walk.body(element).arguments
            for op in walk.ops(walk.body(loop)):
                rewrite.substitute(op, dict(zip(captured, arguments, strict=True)))
            with ir.InsertionPoint(walk.body(element)):
                rewrite.move_block(walk.body(loop), [iv])
                build.op("func.return")
        for mark in {GRID, BLOCKS_MARK}.intersection(loop.attributes.keys()):
            element.attributes[mark] = ir.UnitAttr.get()
        with build.before(loop):
            build.call(element, [loop.operands[1], *captured])
        loop.erase()


def _is_free(op: ir.Operation) -> bool:
    """A table that is indexed at run time would be copied by each thread, so it is not free."""
    value = op.attributes.get("value") if op.name == "arith.constant" else None
    if isinstance(value, ir.DenseElementsAttr) and types.is_tensor(op.result.type):
        parts = [user for user in walk.users(op.result) if user.name in EXTRACTS]
        indices = [index for user in parts for index in list(user.operands)[1:]]
        return value.is_splat or None not in map(walk.constant_int, indices)
    return is_view_or_constant(op) or op.name in _FREE_TENSORS


def _read_parts(tensor: ir.Value) -> None:
    """Read just the parts that are taken of a tensor that an immutable read gives."""
    buffer = tensor.owner.operands[0]
    for user in [user for user in walk.users(tensor) if user.name in EXTRACTS]:
        with build.before(user):
            part = read_part(user, buffer)
        rewrite.replace(user, [part])
        if types.is_tensor(part.type):
            part.owner.attributes[IMMUTABLE] = ir.UnitAttr.get()
            _read_parts(part)
    if not walk.is_used(tensor):
        tensor.owner.erase()


def _buffer_of(tensor: ir.Value) -> ir.Value:
    source = walk.definer(tensor)
    if source is not None and {IMMUTABLE, FINAL}.intersection(source.attributes.keys()):
        return source.operands[0]
    with build.after_definition(tensor):
        buffer = buffers.allocate(build.dims(tensor), types.element(tensor.type))
        buffers.write(tensor, buffer)
    with build.before(walk.terminator(walk.block_of(tensor))):
        buffers.free(buffer)
    return buffer


def rejoin(call: ir.Operation, element: ir.Operation) -> None:
    """Undo `isolate` for one call, or inline a helper that bufferization made."""
    if GRID not in element.attributes:
        inline_call(call, element)
        return
    count, *operands = call.operands
    with build.before(call):
        loop = grid_loop(count, lambda i: rewrite.clone_block(walk.body(element), [i, *operands]))
    if BLOCKS_MARK in element.attributes:
        loop.attributes[BLOCKS_MARK] = ir.UnitAttr.get()
    call.erase()
