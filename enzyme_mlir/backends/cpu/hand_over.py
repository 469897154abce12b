"""Handing the caller of an entry the results that are computed in buffers."""

from __future__ import annotations

from functools import reduce

from mlir import ir

from enzyme_mlir.analysis.aliasing import NOALIAS
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.backends.cpu.entry import ENTRY_TYPE, buffer_of, entries_of, is_handed_over, place
from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.caching import cached_property
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, llvm, rewrite, symbols, types, walk
from enzyme_mlir.ir.addresses import Metadata
from enzyme_mlir.runtime.native import ADOPT, KEEP
from enzyme_mlir.runtime.signature import LARGE_ALIGNMENT, Kind, Member

_RESHAPES = ("memref.cast", "memref.collapse_shape", "memref.expand_shape")


def hand_over_results(module: ir.Operation) -> None:
    """Have each entry put in its frame what it still returns.

    A large tensor is computed in the caller's buffer, even by a callee:

    %t = memref.alloc() : memref<100000xf64>    =>    %t = the buffer in the frame
    ...                                               ...
    return %t                                         return

    One whose buffer depends on the path taken is copied. For a memref, or a tensor of dynamic
    shape, the entry has the runtime keep the buffer, and stores a descriptor.
    """
    library, allocations = Library(module), _Allocations(module)
    for entry in entries_of(module).values():
        is_emitted = entry.name == "func.func" and ENTRY_TYPE in entry.attributes
        if not is_emitted or not walk.function_type(entry).results:
            continue
        layout = signature_of(entry, ir.TypeAttr(entry.attributes[ENTRY_TYPE]).value).layout
        members, end = [x for x in layout.results if is_handed_over(x.slot)], _only_return(entry)
        if end is None or [types.is_memref(x.type) for x in end.operands] != [True] * len(members):
            raise error_at(entry, "an entry must return its results as memrefs, from one block")
        for position, member in enumerate(members):
            if not member.slot.is_output:
                continue
            result = end.operands[position]
            if member.slot.is_large and (made := allocations.holding(result)) is not None:
                _adopt(member, made, end, library)
            else:
                with build.before(end):
                    build.op("memref.copy", [result, buffer_of(member, result.type)])
        with build.before(end):
            pairs = zip(members, end.operands, strict=True)
            _describe([x for x in pairs if x[0].slot.is_descriptor], library)
            build.op("func.return")
        end.erase()
        rewrite.refresh_signature(entry)


def _only_return(function: ir.Operation) -> ir.Operation | None:
    blocks = walk.blocks(function)
    end = walk.terminator(blocks[0]) if len(blocks) == 1 else None
    return end if end is not None and end.name == "func.return" else None


def _adopt(member: Member, made: ir.Operation, end: ir.Operation, library: Library) -> None:
    """Put the caller's buffer in the place of an allocation. LLVM still takes it for one."""
    with build.before(made), end.location:
        data = library.call(
            ADOPT, [llvm.load(place(member), llvm.pointer())], [llvm.pointer()]
        ).result
        excess = build.arith("remui", llvm.address(data), LARGE_ALIGNMENT)
        is_aligned = build.cmpi("eq", excess, build.constant(0, excess.type))
        build.require(is_aligned, "the buffer for a large result is not aligned")
        buffer = buffer_of(member, made.result.type, data)
    rewrite.replace(made, [buffer])
    with build.before(end):
        # So its address must escape, or the stores to it would be dead.
        llvm.store(data, place(member))


def _describe(results: list[tuple[Member, ir.Value]], library: Library) -> None:
    """Store descriptors. Their owners come last, so that a call that fails has stored none."""
    word, owners = types.integer(64), []
    # A tensor is copied if it shares its buffer, which it can tell only after the memrefs.
    for member, buffer in sorted(results, key=lambda x: x[0].slot.kind is Kind.TENSOR):
        slot, (offset, extents, strides) = member.slot, Metadata.of(buffer)
        size = slot.dtype.itemsize
        start = build.value("memref.extract_aligned_pointer_as_index", [buffer], types.index())
        data = build.arith("addi", start, build.arith("muli", offset, size))
        numbers = [data, *extents, *(build.arith("muli", x, size) for x in strides)]
        for position, number in enumerate(numbers[: slot.words], 1):
            llvm.store(build.cast_integer(number, word), place(member, position))
        total = reduce(build.multiply, extents, size) if slot.kind is Kind.TENSOR else -1
        operands = [place(member, 1), build.cast_integer(build.index(total), word)]
        owners.append((library.call(KEEP, operands, [llvm.pointer()]).result, member))
    for owner, member in owners:
        llvm.store(owner, place(member))


class _Allocations:
    """Finds the allocation behind a result, and brings it up from the callees."""

    def __init__(self, module: ir.Operation) -> None:
        self._symbols = Symbols(module)

    @cached_property
    def _uses(self) -> dict[str, list[ir.Operation]]:
        return symbols.references(self._symbols.module)

    def holding(self, buffer: ir.Value) -> ir.Operation | None:
        """Return the static `memref.alloc`, in its function, that all of `buffer` always is."""
        calls: dict[ir.Operation, ir.Operation] = {}
        while (op := walk.definer(buffer)) is not None and op.name != "memref.alloc":
            if op.name in _RESHAPES:
                buffer = op.operands[0]
                continue
            callee = self._symbols.definition(op)
            if callee is None or callee in calls or not (end := _only_return(callee)):
                return None
            if any(x.name != "func.call" for x in self._uses[walk.symbol_name(callee)]):
                return None
            calls[callee], buffer = op, end.operands[ir.OpResult(buffer).result_number]
        if op is None or len(op.operands) or not types.has_identity_layout(buffer.type):
            return None
        for callee, call in reversed(calls.items()):
            op = self._hoist(op, callee, call)
        return op

    def _hoist(self, made: ir.Operation, callee: ir.Operation, call: ir.Operation) -> ir.Operation:
        """Make an allocation an argument of its function, and return the new one for `call`."""
        name, hoisted, calls = walk.symbol_name(callee), [], []
        for site in self._uses[name]:
            with build.before(site):
                own = made.clone().operation
            hoisted += [own] * (site == call)
            calls.append(rewrite.rebuild(site, [*site.operands, own.result]))
        self._uses[name] = calls
        marks = symbols.argument_marks(callee)
        marks.append({NOALIAS: ir.UnitAttr.get()})
        symbols.set_argument_marks(callee, marks)
        rewrite.replace(made, [walk.body(callee).add_argument(made.result.type, made.location)])
        rewrite.refresh_signature(callee)
        return hoisted[0]
