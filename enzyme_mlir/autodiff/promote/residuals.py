"""Sums in a shadow that has no wide copy keep, beside it, what each store rounds off.

    %old = extf (load %p)                    %old = extf (load %p) + recall(%p)
    %new = addf %old, %term          ==>     %new = addf %old, %term
    store (truncf %new), %p                  store (truncf %new), %p;  remember(%p, %new)

The residuals go by address, so this needs no size, and holds however the shadows overlap. The
memory always has the rounded sum, for any other code that looks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import INACTIVE_MARK
from enzyme_mlir.analysis.joins import serialize_around
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.promote.retype import SUMMED, convert, promoted
from enzyme_mlir.autodiff.workspace import Workspace, retarget
from enzyme_mlir.dialect.marks import RESIDUALS, generated_functions
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import buffers, build, llvm, rewrite, types, walk
from enzyme_mlir.ir.addresses import Metadata, Span

_FIRST_ROWS = 64
_Visit = Callable[[ir.Value, Sequence[ir.Value]], ir.Value]
"""Given an address and one `f32` of each of some values, it returns one for the result."""


class _Table:
    """Builds the uses of the hash table in `residuals.mlir`, whose functions it adds."""

    def __init__(self, workspace: Workspace) -> None:
        made: dict[str, ir.Operation] = {}
        parsed = ir.Module.parse(Path(__file__).with_name("residuals.mlir").read_text())
        with ir.InsertionPoint(walk.body(workspace.symbols.module)):
            for function in walk.ops(parsed.body):
                name = walk.symbol_name(function)
                made[name] = workspace.adopt(function.clone().operation, f"residuals.{name}")
                made[name].attributes[INACTIVE_MARK] = ir.UnitAttr.get()
                for call in walk.named(made[name], "func.call"):
                    retarget(call, made[walk.text(call, "callee")])
        self._recall, self._remember = made["recall"], made["remember"]
        self.type = walk.function_type(self._recall).inputs[0]

    def around(self, op: ir.Operation, location: ir.Location, is_fallback: bool) -> ir.Value:
        """Build an empty table that lasts while `op` runs."""
        rows = ir.MemRefType(ir.MemRefType(self.type).element_type)
        with build.before(op), location:
            mark = {RESIDUALS: ir.BoolAttr.get(is_fallback)}
            table = build.value("memref.alloc", [], self.type, mark | build.segment_sizes(0, 0))
            first = buffers.allocate([build.index(_FIRST_ROWS + 1), 3], rows.element_type)
            buffers.clear(first)
            buffers.write(buffers.cast(first, rows), table)
        with build.after(op):
            buffers.free(buffers.load(table, []))
            buffers.free(table)
        return table

    def recall(self, table: ir.Value, address: ir.Value, stored: ir.Value) -> ir.Value:
        """Build the residual of `stored`. It is 0 if other code has since written that place."""
        return build.call(self._recall, [table, _inactive(address), stored]).result

    def remember(
        self, table: ir.Value, address: ir.Value, stored: ir.Value, exact: ir.Value
    ) -> None:
        build.call(self._remember, [table, _inactive(address), stored, exact])


def _inactive(address: ir.Value) -> ir.Value:
    """A later derivative would take the address of active memory to be active too."""
    return build.value("enzyme.ignore_derivatives", [address])


def _summed_accesses(workspace: Workspace, root: ir.Operation) -> Iterator[ir.Operation]:
    for function in workspace.closure(root):
        yield from (op for op in walk.nested(function) if SUMMED in op.attributes)


def _refusal(op: ir.Operation, reason: str) -> Error:
    return error_at(
        op,
        f"cannot sum many 16-bit derivatives {reason} in a shadow that is behind a pointer,"
        " is returned or overlaps another; use f32 for this memory",
    )


def refusal(workspace: Workspace, root: ir.Operation) -> Error | None:
    """Return why the residuals of `root` cannot be kept, if they cannot."""
    for op in _summed_accesses(workspace, root):
        if any(behaviour.dialect(x.name) == "gpu" for x in walk.ancestors(op)):
            return _refusal(op, "on a GPU")
        if op.name not in behaviour.LOADS | behaviour.STORES:
            return _refusal(
                op, "with atomic_add" if "atomic" in op.name else f"through '{op.name}'"
            )
    return None


def refuse_residuals(module: ir.Operation) -> None:
    """Refuse a table of residuals, which a GPU's threads cannot share.

    One that is only the fallback for shadows that overlap is refused when that happens:

        scf.if %apart { A } else { %table = memref.alloc ... }   ==>   cf.assert %apart; A
    """
    for function in generated_functions(module):
        while tables := [
            x for x in walk.named(function, "memref.alloc") if RESIDUALS in x.attributes
        ]:
            table = min(tables, key=_is_fallback)
            problem, choice = _refusal(table, "on a GPU"), table.block.owner.operation
            if not _is_fallback(table):
                raise problem
            is_else = table.block != walk.body(choice)
            with build.before(choice):
                outcome = build.constant(int(is_else), types.integer(1))
                build.require(build.cmpi("eq", choice.operands[0], outcome), problem.message)
                kept = choice.regions[int(not is_else)].blocks
                rewrite.replace(choice, rewrite.move_block(kept[0], []) if len(kept) else [])


def _is_fallback(table: ir.Operation) -> bool:
    return table.block.owner.name == "scf.if" and ir.BoolAttr(table.attributes[RESIDUALS]).value


def keep_residuals(workspace: Workspace, calls: Sequence[ir.Operation]) -> None:
    """Give each of these calls a table for its sums, if it has such."""
    roots = [workspace.symbols[walk.text(call, "callee")] for call in calls]
    functions = [x for x in workspace.closure(*roots) if any(_summed_accesses(workspace, x))]
    if not functions:
        return
    table, first_sum = _Table(workspace), next(_summed_accesses(workspace, functions[0])).location
    tables = {x: walk.body(x).add_argument(table.type, x.location) for x in functions}
    workspace.share(tables)
    for function, own in tables.items():
        for op in walk.nested(function):
            if SUMMED in op.attributes:
                rewrite.discard(op, SUMMED)
                serialize_around(op)
                (_after_load if op.name in behaviour.LOADS else _after_store)(op, table, own)
    for call, root in zip(calls, roots, strict=True):
        if root in tables:
            is_fallback = call.block != walk.body(call.block.owner.operation)
            own = table.around(call, first_sum, is_fallback)
            rewrite.rebuild(call, [*call.operands, own])


def _after_load(op: ir.Operation, table: _Table, own: ir.Value) -> None:
    def recall(address: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        return build.arith("addf", parts[0], table.recall(own, address, parts[0]))

    (cast,) = walk.users(op.result)
    with build.after(op):
        wide = convert(op.result, promoted(op.result.type))
        rewrite.replace(cast, [_map_access(recall, [wide], *op.operands)])


def _after_store(op: ir.Operation, table: _Table, own: ir.Value) -> None:
    def remember(address: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        table.remember(own, address, *parts)
        return parts[0]

    stored, *place = op.operands
    cast = stored.owner.operation
    with build.before(op):
        op.operands[0] = convert(cast.operands[0], stored.type)
        values = [convert(op.operands[0], promoted(stored.type)), cast.operands[0]]
        _map_access(remember, values, *place)
    cast.erase()


def _map_access(
    visit: _Visit, values: Sequence[ir.Value], handle: ir.Value, *indices: ir.Value
) -> ir.Value:
    """Visit each number of the widened `values`, which lie at `indices` behind `handle`."""
    if types.is_pointer(handle.type):
        return _map_element(visit, values, llvm.address(handle))
    start, _, strides = Metadata.of(handle)

    def address(outer: Sequence[ir.Value]) -> ir.Value:
        offset = start
        for index, stride in zip([*outer, *indices], strides, strict=True):
            offset = build.arith("addi", offset, build.arith("muli", index, stride))
        return build.cast_integer(Span.between(handle, offset, offset).start, types.integer(64))

    if not types.is_tensor(values[0].type):
        return _map_element(visit, values, address(()))

    def element(outer: list[ir.Value], made: list[ir.Value]) -> list[ir.Value]:
        mapped = _map_element(visit, [buffers.load(x, outer) for x in values], address(outer))
        return [build.value("tensor.insert", [mapped, made[0], *outer], made[0].type)]

    return build.loop_nest(build.dims(values[0]), values[:1], element)[0]


def _map_element(visit: _Visit, elements: Sequence[ir.Value], address: ir.Value) -> ir.Value:
    def part(position: int, take: Callable[[ir.Value], ir.Value]) -> ir.Value:
        further = build.arith("addi", address, build.constant(2 * position, address.type))
        return visit(further, list(map(take, elements)))

    type_ = elements[0].type
    if isinstance(type_, ir.ComplexType):
        return Algebra().complex(part(0, Algebra().re), part(1, Algebra().im))
    if not isinstance(type_, ir.VectorType):
        return visit(address, elements)
    places = enumerate(product(*map(range, type_.shape)))
    parts = [part(position, partial(_element, place)) for position, place in places]
    return build.value("vector.from_elements", parts, type_)


def _element(place: Sequence[int], vector: ir.Value) -> ir.Value:
    where = {"static_position": build.i64s(place)}
    return build.value("vector.extract", [vector], types.element_or_self(vector.type), where)
