"""Carrying, beside a pointer, the bounds of the object that it leads into.

Bounds follow offsets, selects, branches, calls and returns, and are built only for the pointers
that are asked about. A pointer that comes from memory or from an integer is looked up in a table of
the call's arrays. If it lies in none, its object is not known.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.call_graph import (
    CallGraph,
    add_argument,
    add_operands,
    function_of,
)
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow
from enzyme_mlir.backends.cpu.llvm.words import binary, element_of, icmp, select, widened, word
from enzyme_mlir.ir import build, llvm, offsets, symbols, types, walk
from enzyme_mlir.runtime.signature import UNTYPED

WITH_BOUNDS = "enzyme.with_bounds"
"""Marks the load of a pointer that is followed in memory by its object's size and element code."""

BOUNDLESS = 1 << 62
"""The size of an object that is not known. It is centred on the first pointer that is seen."""

_SIZE_FACTORS = {"malloc": [0], "calloc": [0, 1], "realloc": [1], "aligned_alloc": [1]}

_FIND = "_mlir_enzyme_find_bounds"

_Path = tuple[int, ...]
"""The position of a pointer within an aggregate. That of a pointer itself is empty."""


class Bounds(NamedTuple):
    start: ir.Value
    size: ir.Value
    element: ir.Value
    """Its `element_code`."""


def _record_type() -> ir.Type:
    return ir.Type.parse("!llvm.struct<(i64, i64, i64)>")


def _record(start: ir.Value, size: ir.Value, element: ir.Value | None = None) -> ir.Value:
    return llvm.aggregate([start, size, element or word(UNTYPED)], _record_type())


class Provenance:
    """Ask `bounds` for each pointer of interest, and then `finish`."""

    def __init__(
        self, module: ir.Operation, flow_of: Callable[[ir.Operation], ControlFlow]
    ) -> None:
        self._symbols, self._calls, self._flow_of = Symbols(module), CallGraph(module), flow_of
        self._library = Library(module)
        self._records: dict[ir.Value, ir.Value] = {}
        self._pending: deque[Callable[[], None]] = deque()
        """What is left to pass bounds on to an argument, in the order of the new arguments."""
        self._operands: dict[ir.Operation, list[ir.Value]] = defaultdict(list)
        self._result_slots: dict[tuple[ir.Operation, _Path], ir.Value] = {}
        self._tables: dict[ir.Operation, ir.Value] = {}
        self._arrays = [
            op for op in walk.named(module, "llvm.load") if WITH_BOUNDS in op.attributes
        ]

    def bounds(self, pointer: ir.Value) -> Bounds:
        record = self._record_of(pointer)
        return Bounds(*(llvm.member(record, position) for position in range(3)))

    def finish(self) -> None:
        while self._pending:
            self._pending.popleft()()
        self._records.clear()
        self._result_slots.clear()
        operands, self._operands = list(self._operands.items()), defaultdict(list)
        while operands:
            add_operands(*operands.pop())

    def _record_of(self, pointer: ir.Value) -> ir.Value:
        while (op := walk.definer(pointer)) is not None and op.name == "llvm.getelementptr":
            pointer = op.operands[0]
        if pointer not in self._records:
            with build.after_definition(pointer):
                made = self._of_argument(pointer) if op is None else self._of_result(op)
                self._records[pointer] = made or self._looked_up(pointer)
        return self._records[pointer]

    def _of_result(self, op: ir.Operation) -> ir.Value | None:
        if op.name == "llvm.select":
            return select(op.operands[0], *map(self._record_of, list(op.operands)[1:]))
        if op.name == "llvm.mlir.zero":
            return _record(word(0), word(0))
        if op.name == "llvm.alloca":
            size = llvm.size_of(ir.TypeAttr(op.attributes["elem_type"]).value, op.operands[0])
            return _record(llvm.address(op.result), size)
        if op.name == "llvm.mlir.addressof":
            definition = self._symbols[walk.text(op, "global_name")]
            if definition.name == "llvm.mlir.global" and symbols.is_defined(definition):
                type_ = ir.TypeAttr(definition.attributes["global_type"]).value
                return _record(llvm.address(op.result), llvm.size_of(type_, word(1)))
        if op.name == "llvm.extractvalue":
            return self._of_member(op.operands[0], (*walk.integers(op, "position"),))
        if op.name == "llvm.extractelement":
            position = offsets.constant_of(op.operands[1])
            return None if position is None else self._of_element(op.operands[0], position)
        if op.name == "llvm.call":
            return self._of_member(op.result, ())
        if WITH_BOUNDS in op.attributes:
            return llvm.load(op.operands[0], _record_type())
        return None

    def _of_element(self, vector: ir.Value, position: int) -> ir.Value:
        while (op := walk.definer(vector)) is not None and not types.is_pointer(vector.type):
            if op.name == "llvm.getelementptr":
                vector = op.operands[0]
            elif op.name == "llvm.shufflevector":
                chosen = max(walk.integers(op, "mask")[position], 0)
                side, position = divmod(chosen, ir.VectorType(op.operands[0].type).shape[0])
                vector = op.operands[side]
            elif op.name == "llvm.insertelement":
                if (changed := offsets.constant_of(op.operands[2])) is None:
                    break
                vector = op.operands[changed == position]
            else:
                break
        if types.is_pointer(vector.type):
            return self._record_of(vector)
        return self._looked_up(element_of(vector, position))

    def _of_member(self, whole: ir.Value, path: _Path) -> ir.Value | None:
        while (op := walk.definer(whole)) is not None and op.name == "llvm.insertvalue":
            position = (*walk.integers(op, "position"),)
            if position == path[: len(position)]:
                whole, path = op.operands[1], path[len(position) :]
                return self._of_member(whole, path) if path else self._record_of(whole)
            whole = op.operands[0]
        if op is None or op.name != "llvm.call" or "callee" not in op.attributes:
            return None
        return self._of_call(op, self._symbols[walk.text(op, "callee")], path)

    def _of_call(self, call: ir.Operation, callee: ir.Operation, path: _Path) -> ir.Value | None:
        if self._is_private(callee):
            if (call, path) not in self._result_slots:
                self._return_bounds(callee, path)
            # The call may run again before the pointer is taken from its result.
            with build.after(call):
                return llvm.load(self._result_slots[call, path], _record_type())
        if walk.has_body(callee) or walk.symbol_name(callee) not in _SIZE_FACTORS:
            return None
        factors = [widened(call.operands[i]) for i in _SIZE_FACTORS[walk.symbol_name(callee)]]
        size = reduce(partial(binary, "mul"), factors)
        start = llvm.address(call.result)
        return _record(start, select(icmp("eq", start, word(0)), word(0), size))

    def _is_private(self, function: ir.Operation) -> bool:
        """Whether all its calls are known, so that it can be given more arguments."""
        return bool(self._calls.sites.get(function)) and function not in self._calls.fixed

    def _return_bounds(self, function: ir.Operation, path: _Path) -> None:
        """Have `function` store the bounds of its result in a place that each caller gives it."""
        target, calls = add_argument(function, llvm.pointer()), self._calls.sites[function]
        self._result_slots.update(((call, path), _new_slot(function_of(call))) for call in calls)

        def connect() -> None:
            for call in calls:
                self._operands[call].append(self._result_slots[call, path])
            for end in walk.named(function, "llvm.return"):
                with build.before(end):
                    self._store(reduce(llvm.member, path, end.operands[0]), target, end)

        self._pending.append(connect)

    def _looked_up(self, pointer: ir.Value) -> ir.Value:
        address = llvm.address(pointer)
        start = binary("sub", address, word(BOUNDLESS // 2))
        unknown = _record(start, word(BOUNDLESS))
        if not self._arrays:
            return unknown
        table = self._table(walk.block_of(pointer).owner.operation)
        return self._library.call(_FIND, [table, address, unknown], [unknown.type]).result

    def _table(self, function: ir.Operation) -> ir.Value:
        """Return the bounds of the call's arrays, which an entry lists and hands down."""
        if function in self._tables:
            return self._tables[function]
        if self._is_private(function):
            self._tables[function] = add_argument(function, llvm.pointer())
            self._pending.append(
                partial(self._pass, function, lambda x: self._table(function_of(x)))
            )
            return self._tables[function]
        loads, record = [x for x in self._arrays if function_of(x) == function], _record_type()
        with build.at_start(walk.body(function)):
            table = llvm.alloca(ir.Type.parse(f"!llvm.array<{len(loads) + 1} x {record}>"))
            llvm.store(build.constant(0, record), llvm.element_pointer(table, record, [len(loads)]))
        for position, load in enumerate(loads):
            with build.before(load):
                entry = llvm.load(load.operands[0], record)
                llvm.store(entry, llvm.element_pointer(table, record, [position]))
        return self._tables.setdefault(function, table)

    def _of_argument(self, pointer: ir.Value) -> ir.Value | None:
        block, position = walk.block_of(pointer), ir.BlockArgument(pointer).arg_number
        function = block.owner.operation
        if block != walk.body(function):
            return self._of_join(pointer)
        is_copy = "llvm.byval" in symbols.argument_marks(function)[position]
        if is_copy or not self._is_private(function):
            return None
        self._pending.append(
            partial(self._pass, function, lambda call: self._record_of(call.operands[position]))
        )
        return add_argument(function, _record_type())

    def _pass(self, function: ir.Operation, operand: Callable[[ir.Operation], ir.Value]) -> None:
        for call in self._calls.sites[function]:
            self._operands[call].append(operand(call))

    def _of_join(self, pointer: ir.Value) -> ir.Value | None:
        """The bounds go through a variable, which LLVM turns into an argument of the block."""
        function = walk.block_of(pointer).owner.operation
        if (incoming := self._flow_of(function).incoming(pointer)) is None:
            return None
        slot = _new_slot(function)
        for block, passed in incoming.items():
            self._pending.append(partial(self._store, passed, slot, walk.terminator(block)))
        return llvm.load(slot, _record_type())

    def _store(self, pointer: ir.Value, slot: ir.Value, before: ir.Operation) -> None:
        with build.before(before):
            llvm.store(self._record_of(pointer), slot)


def _new_slot(function: ir.Operation) -> ir.Value:
    with build.at_start(walk.body(function)):
        return llvm.alloca(_record_type())
