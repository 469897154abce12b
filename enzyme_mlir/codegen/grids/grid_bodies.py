"""Keeping the body of each grid loop apart while tensors get their buffers."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.codegen.grids.grid_loops import GRID, functions, grid_loop, grid_loops, sources
from enzyme_mlir.codegen.parallel.carries import EXTRACTS, FINAL, read_part
from enzyme_mlir.codegen.tensors.copies import IMMUTABLE
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.symbols import is_public

_CONSTANTS = ("arith.constant", "complex.constant", "ub.poison")
_FREE_TENSORS = frozenset(
    {
        "enzyme.broadcast",
        *(f"tensor.{name}" for name in "cast collapse_shape empty expand_shape splat".split()),
    }
)


def sink(loop: ir.Operation, is_repeated: Callable[[ir.Operation], bool]) -> None:
    """Copy into `loop` the ops that `is_repeated` accepts, among those that compute its inputs."""
    values: rewrite.ValueMap = {}
    with build.at_start(walk.body(loop)):
        for op in sources(walk.captured(loop), is_repeated):
            rewrite.clone(op, values)
    for op in walk.ops(walk.body(loop)):
        rewrite.substitute(op, values)


def is_view_or_constant(op: ir.Operation) -> bool:
    """Whether a kernel gains by seeing `op`: it learns strides, or a value."""
    is_view = op.name in behaviour.VIEWS and op.name != "arith.select"
    return is_view or op.name in _CONSTANTS or op.name == "memref.extract_strided_metadata"


def bufferize_captures(module: ir.Operation) -> None:
    """Have each grid loop read from buffers the tensors that it uses.

    scf.for %i {                         enzyme.write %t, %buffer
      tensor.extract %t[%i]      ==>     scf.for %i {
    } {enzyme.grid}                        memref.load %buffer[%i]
    """
    stored: rewrite.ValueMap = {}
    for loop in grid_loops(module):
        sink(loop, _is_free)
        for tensor in (x for x in walk.captured(loop) if types.is_tensor(x.type)):
            if tensor not in stored:
                stored[tensor] = _buffer_of(tensor)
            with build.at_start(walk.body(loop)):
                marks = {IMMUTABLE: ir.UnitAttr.get()}
                copy = build.value("enzyme.read", [stored[tensor]], tensor.type, marks)
            rewrite.substitute(loop, {tensor: copy})
            _read_parts(copy)


def outline_grids(module: ir.Operation) -> None:
    """Replace each grid loop, none of which captures a tensor, by a call of its body.

        scf.for %i = 0 to %n { ... %x ... }    ==>    call @iteration(%n, %x)
                                                      func.func @iteration(%i, %x) {enzyme.grid}

    So bufferization cannot let iterations share a temporary, and no pass changes the loop.
    """
    table = ir.SymbolTable(module)
    for loop in (loop for function in functions(module) for loop in grid_loops(function)):
        with ir.InsertionPoint(walk.body(module)), loop.location:
            table.insert(body := build.function("iteration", [types.index()], []))
            with ir.InsertionPoint(walk.body(body)):
                rewrite.move_block(walk.body(loop), list(walk.body(body).arguments))
                build.op("func.return")
        captured = isolate(body, repeated=frozenset())
        for mark in _marks(loop):
            body.attributes[mark] = ir.UnitAttr.get()
        with build.before(loop):
            build.call(body, [loop.operands[1], *captured])
        loop.erase()


def inline_grids(module: ir.Operation) -> None:
    """Undo `outline_grids`, and inline every other call that is not recursive."""
    table = Symbols(module)
    public = [x for x in functions(module) if is_public(x)]
    flat: set[ir.Operation] = set()
    for function in post_order(public, table.callees):
        for call in walk.named(function, "func.call"):
            if (callee := table.callee(call)) is not None and callee in flat:
                (_restore_loop if GRID in callee.attributes else inline_call)(call, callee)
        if len(function.regions[0].blocks) == 1:
            flat.add(function)
    run_passes(module, "symbol-dce")


def _marks(op: ir.Operation) -> list[str]:
    return [mark for mark in (GRID, BLOCKS_MARK) if mark in op.attributes]


def _restore_loop(call: ir.Operation, body: ir.Operation) -> None:
    count, *operands = call.operands
    with build.before(call):
        grid_loop(
            count, lambda i: rewrite.clone_block(walk.body(body), [i, *operands]), *_marks(body)
        )
    call.erase()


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
