"""Lets code that was written for one layout run on a lane of a buffer, whatever its strides."""

from __future__ import annotations

from collections.abc import Mapping, Set

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.addresses import Metadata, element_bytes

_ADDRESS = "memref.extract_aligned_pointer_as_index"
_METADATA = "memref.extract_strided_metadata"
_ANY_LAYOUT = frozenset(
    {
        *behaviour.LOADS,
        *behaviour.SHAPE_QUERIES,
        *behaviour.STORES,
        *behaviour.STRIDED_VIEWS,
        *joins.STRUCTURED,
        "enzyme.pop",
        "enzyme.push",
        "func.return",
        "memref.atomic_rmw",
        "memref.copy",
        "memref.dealloc",
        _ADDRESS,
        _METADATA,
        "memref.prefetch",
        "scf.condition",
        "scf.yield",
    }
)


class Loosener:
    """Gives buffers fully dynamic strides, in an op and in copies of the functions it calls."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.variant = Variants(workspace.copier("strided"), self._define)

    def loosen(
        self, op: ir.Operation, given: Mapping[ir.Value, ir.Type], related: Set[ir.Value]
    ) -> None:
        """Make `op` valid now that the values in `given` are loose, in place of the types there.

        `related` must hold every handle in `op` that may refer to the same memory as one of them.
        """
        strict = {value: type_ for value, type_ in given.items() if types.is_memref(type_)}
        for inner in walk.nested(op):
            for value in walk.defined(inner) if inner.name != _METADATA else ():
                if value in related and types.loosened(value.type) != value.type:
                    self._loosen_value(inner, value, strict)
                elif value in related and types.is_memref(value.type):
                    strict[value] = value.type
            if (callee := self._workspace.symbols.callee(inner)) is not None:
                self._loosen_call(inner, callee, Marks.of(inner, strict))
            elif inner.name == _ADDRESS and inner.operands[0] in strict:
                _rebase(inner, strict[inner.operands[0]])
            elif inner.name not in _ANY_LAYOUT and behaviour.dialect(inner.name) != "linalg":
                _copy_around(inner, strict)

    def _loosen_call(self, call: ir.Operation, callee: ir.Operation, marks: Marks) -> None:
        """Call a loose copy of `callee`. An argument that meets a loose one there is loose too."""
        if not any(marks):
            return
        retarget(call, self.variant(callee, marks))
        for passed in self._workspace.aliasing.summaries[callee].memories:
            for position in passed.arguments if set(passed.arguments) & {*marks.arguments} else ():
                operand = call.operands[position]
                with build.before(call):
                    call.operands[position] = buffers.cast(operand, types.loosened(operand.type))

    def _loosen_value(
        self, op: ir.Operation, value: ir.Value, strict: dict[ir.Value, ir.Type]
    ) -> None:
        type_, loose = value.type, types.loosened(value.type)
        flexible = op.name in _ANY_LAYOUT or op.name in ("func.func", "ub.poison")
        if flexible or types.holds_handles(type_) or self._workspace.symbols.callee(op):
            value.set_type(loose)
        else:
            with build.after_definition(value):
                cast = build.op("memref.cast", [value], [loose])
            value.replace_all_uses_except(cast.result, cast)
            value = cast.result
        strict[value] = type_

    def _define(self, function: ir.Operation, _: ir.Operation, marks: Marks) -> None:
        aliasing, entry = self._workspace.aliasing.of(function), walk.body(function)
        ports = [entry.arguments[i] for i in marks.arguments]
        ports += [walk.terminator(entry).operands[i] for i in marks.results]
        self.loosen(function, {}, {x for port in ports for x in aliasing.memory(port).values})
        rewrite.refresh_signature(function)


def _rebase(address: ir.Operation, strict: ir.Type) -> None:
    """Give a lane the base address from which the offset in its old type leads to it."""
    if (stated := types.layout(strict).offset) != types.DYNAMIC:
        uses = rewrite.uses_of(address)
        with build.after(address):
            shift = build.arith("subi", Metadata.of(address.operands[0]).offset, stated)
            distance = build.arith("muli", shift, element_bytes(types.element(strict)))
            rewrite.redirect(uses, [build.arith("addi", address.result, distance)])


def _copy_around(op: ir.Operation, strict: Mapping[ir.Value, ir.Type]) -> None:
    """Give an op that needs an exact layout a copy of each loose buffer, and copy it back."""
    access = behaviour.access(op)
    copies: dict[ir.Value, ir.Value] = {}
    for position, operand in enumerate(op.operands):
        if operand not in strict or strict[operand] == operand.type:
            continue
        if behaviour.handles(op.results) or not types.has_identity_layout(strict[operand]):
            raise error_at(op, f"'{op.name}' needs a fixed layout, which a buffer with lanes lacks")
        if operand not in copies:
            with build.before(op):
                copy = copies[operand] = buffers.allocate_like(operand)
                build.op("memref.copy", [operand, copy])
            with build.after(op):
                if operand in access.writes:
                    build.op("memref.copy", [copy, operand])
                buffers.free(copy)
        op.operands[position] = copies[operand]
