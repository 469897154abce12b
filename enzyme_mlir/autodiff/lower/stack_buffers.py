"""Stacks (`!enzyme.Cache`) and slots (`!enzyme.Gradient`) as memrefs.

Both become two rank-0 buffers: one holds a buffer of entries, which doubles when it is full, and
one the number of entries. A slot is a stack whose only entry is replaced. An entry with a dynamic
shape is boxed: it lies in a buffer of its own, which the stack owns. A memref cannot hold a
pointer, so that is kept as an integer.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

from mlir import ir

from enzyme_mlir.dialect.callees import MODULES, module_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, llvm, rewrite, symbols, types, walk
from enzyme_mlir.ir.build import Extent

NAMES = frozenset(
    {"enzyme.init", "enzyme.push", "enzyme.pop", "enzyme.depth", "enzyme.get", "enzyme.set"}
)

FIRST_CAPACITY = 4
EMPTY = "the stack is empty"


def _entry_type(type_: ir.Type) -> ir.Type | None:
    """Return `t` for a stack or slot of `t`, and None for any other type."""
    if not isinstance(type_, ir.OpaqueType) or type_.dialect_namespace != "enzyme":
        return None
    kind, _, rest = type_.data.partition("<")
    return ir.Type.parse(rest[:-1]) if kind in ("Cache", "Gradient") else None


def _is_boxed(entry: ir.Type) -> bool:
    return types.is_tensor(entry) and types.is_dynamic(entry)


def _entries_type(entry: ir.Type) -> ir.Type:
    if _is_boxed(entry):
        return types.memref([types.DYNAMIC], types.memref(types.shape(entry), types.element(entry)))
    if types.is_tensor(entry):
        return types.memref([types.DYNAMIC, *types.shape(entry)], types.element(entry))
    return types.memref([types.DYNAMIC], types.integer(64) if types.is_pointer(entry) else entry)


def _first(state: ir.Value) -> list[ir.Value]:
    return [build.index(0) for _ in types.shape(state.type)]


@dataclass(frozen=True)
class Stack:
    """Builds the ops on one stack, each by the method of its name.

    The first of `holder` has its entries, and of `numbers` their count.
    """

    entry: ir.Type
    holder: ir.Value
    numbers: ir.Value
    routine: Callable[[type[Stack], ir.Type, str], ir.Operation] | None = None
    """Returns a function that does what the named method builds, if functions can be added."""

    SHAPES: ClassVar[tuple[list[int], list[int]]] = ([], [])

    @classmethod
    def state_types(cls, entry: ir.Type) -> list[ir.Type]:
        return list(map(types.memref, cls.SHAPES, [_entries_type(entry), types.index()]))

    def seldom(self, step: Callable[[], None]) -> None:
        """Build a method that seldom runs, out of line so that a push or pop stays a few ops."""
        if self.routine is None:
            step()
        else:
            routine = self.routine(type(self), self.entry, step.__name__)
            build.call(routine, [self.holder, self.numbers])

    def entries(self) -> ir.Value:
        return buffers.load(self.holder, _first(self.holder))

    def set_entries(self, entries: ir.Value) -> None:
        buffers.write(entries, self.holder, _first(self.holder))

    def count(self) -> ir.Value:
        """Build the number of entries in `entries`."""
        return buffers.load(self.numbers, _first(self.numbers))

    def set_count(self, count: Extent) -> None:
        buffers.write(build.index(count), self.numbers, _first(self.numbers))

    def capacity(self) -> ir.Value:
        return build.index(build.dim(self.entries(), 0))

    def allocate(self, capacity: Extent) -> ir.Value:
        type_ = _entries_type(self.entry)
        return buffers.allocate(
            [build.index(capacity), *types.shape(type_)[1:]], types.element(type_)
        )

    def start(self) -> None:
        self.set_entries(self.allocate(FIRST_CAPACITY))
        self.set_count(0)

    def depth(self) -> ir.Value:
        return self.count()

    def grow(self) -> None:
        """Make room in a full stack."""
        entries, count = self.entries(), self.capacity()
        larger = self.allocate(build.arith("muli", count, 2))
        extents = types.shape(entries.type)
        front = buffers.Slice.whole([count, *extents[1:]]).view(larger, extents)
        build.op("memref.copy", [entries, front])
        buffers.free(entries)
        self.set_entries(larger)

    def reach_top(self) -> None:
        """Make sure that `entries` has the last entry."""
        build.require(build.cmpi("sgt", self.count(), 0), EMPTY)

    def destroy(self) -> None:
        self._free_boxes()
        buffers.free(self.entries())

    def push(self, pushed: ir.Value) -> None:
        with when(build.cmpi("eq", self.count(), self.capacity())):
            self.seldom(self.grow)
        if _is_boxed(self.entry):
            box = buffers.allocate(build.dims(pushed), types.element(self.entry))
            buffers.write(pushed, box)
            pushed = box
        elif types.is_pointer(self.entry):
            pushed = llvm.address(pushed)
        count = self.count()
        buffers.write(pushed, self._by_position(), [count])
        self.set_count(build.arith("addi", count, 1))

    def pop(self) -> ir.Value:
        self.reach_top()
        self.set_count(last := build.arith("subi", self.count(), 1))
        return self._read(last, remove=True)

    def get(self) -> ir.Value:
        build.require(build.cmpi("sgt", self.count(), 0), "the slot was never set")
        return self._read(build.index(0), remove=False)

    def set(self, stored: ir.Value) -> None:
        self._free_boxes()
        self.set_count(0)
        self.push(stored)

    def _read(self, position: ir.Value, remove: bool) -> ir.Value:
        if types.is_tensor(self.entry) and not _is_boxed(self.entry):
            return buffers.read(self._by_position(), [position])
        stored = buffers.load(self._by_position(), [position])
        if types.is_pointer(self.entry):
            return build.value("llvm.inttoptr", [stored], self.entry)
        if not _is_boxed(self.entry):
            return stored
        tensor = buffers.read(stored)
        if remove:
            buffers.free(stored)
        return tensor

    def _by_position(self) -> ir.Value:
        """View the entries with their position last, as `enzyme.read` indexes."""
        entries = self.entries()
        return buffers.transpose(entries, [*range(1, len(types.shape(entries.type))), 0])

    def _free_boxes(self) -> None:
        if _is_boxed(self.entry):
            free_each(self.entries(), 0, self.count())


def free_each(holder: ir.Value, first: Extent, end: Extent) -> None:
    build.each(first, end, 1, lambda position: buffers.free(buffers.load(holder, [position])))


def when(condition: ir.Value) -> AbstractContextManager[None]:
    """Build what runs only if `condition` holds."""
    return build.at_start(walk.body(build.if_else(condition, list)))


def _routine(module: ir.Operation, kind: type[Stack], entry: ir.Type, method: str) -> ir.Operation:
    table = ir.SymbolTable(module)
    with ir.InsertionPoint(walk.body(module)):
        table.insert(function := build.function(f"enzyme.{method}", kind.state_types(entry), []))
    function.attributes["no_inline"] = ir.UnitAttr.get()
    symbols.mark(function, "cold")
    with ir.InsertionPoint(body := walk.body(function)):
        getattr(kind(entry, body.arguments[0], body.arguments[1]), method)()
        build.op("func.return")
    return function


def lower_stacks(module: ir.Operation, kind: type[Stack] = Stack) -> None:
    """Lower every stack and slot in `module`, those that functions take as arguments too.

    `kind` builds the stacks whose entries are not boxed.
    """
    takers = [
        function
        for function in walk.named(module, "func.func")
        if any(_entry_type(type_) is not None for type_ in walk.function_type(function).inputs)
    ]
    inits = walk.named(module, "enzyme.init")
    stacks: dict[ir.Value, Stack] = {}
    routine = cache(_routine)

    def declare(op: ir.Operation, handle: ir.Value, make: Callable[[ir.Type], ir.Value]) -> None:
        entry = _entry_type(handle.type)
        assert entry is not None
        chosen = kind if types.is_stack(handle.type) and not _is_boxed(entry) else Stack
        try:
            holder, numbers = map(make, chosen.state_types(entry))
        except ir.MLIRError:
            raise error_at(op, f"a stack or slot cannot hold {entry}") from None
        # A function that is lowered on its own has no symbols to add to.
        outlined = partial(routine, module_of(op)) if module.name in MODULES else None
        stacks[handle] = chosen(entry, holder, numbers, outlined)

    for function in takers:
        if not walk.has_body(function):
            raise error_at(function, "a function that takes a stack or slot needs a body")
        block = walk.body(function)
        for handle in [x for x in block.arguments if _entry_type(x.type) is not None]:
            declare(function, handle, partial(block.add_argument, loc=handle.location))
    for init in inits:
        with build.before(init):
            declare(init, init.result, _local)
            stacks[init.result].start()
        for end in _ends(init):
            with build.before(end), init.location:
                stacks[init.result].destroy()
    for user in dict.fromkeys(user for handle in stacks for user in walk.users(handle)):
        _lower_use(user, stacks)
    for init in inits:
        init.erase()
    for function in takers:
        _drop_arguments(function)


def _local(type_: ir.Type) -> ir.Value:
    return buffers.allocate(types.shape(type_), types.element(type_), "memref.alloca")


def _ends(init: ir.Operation) -> list[ir.Operation]:
    """Return the terminators at which the stack that `init` makes dies."""
    block = init.block
    siblings = list(block.region.blocks)
    if block == siblings[0]:
        return [last for last in map(walk.terminator, siblings) if not len(last.successors)]
    for user in walk.users(init.result):
        if not any(op.block == block for op in (user, *walk.ancestors(user)) if op.parent):
            raise error_at(user, "this stack or slot died at the end of the block that made it")
    return [walk.terminator(block)]


def _drop_arguments(function: ir.Operation) -> None:
    block, marks = walk.body(function), symbols.argument_marks(function)
    for position in reversed(range(len(marks))):
        if _entry_type(block.arguments[position].type) is not None:
            block.erase_argument(position)
            del marks[position]
    refresh_inputs(function)
    if "arg_attrs" in function.attributes:
        symbols.set_argument_marks(function, marks)


def refresh_inputs(function: ir.Operation) -> None:
    """Make the type of a function, which may have many blocks, agree with its arguments."""
    results = walk.function_type(function).results
    type_ = ir.FunctionType.get(walk.body(function).arguments.types, results)
    function.attributes["function_type"] = ir.TypeAttr.get(type_)


def _lower_use(user: ir.Operation, stacks: dict[ir.Value, Stack]) -> None:
    if user.name == "func.call":
        passed = [stacks[x] for x in user.operands if x in stacks]
        state = [part for stack in passed for part in (stack.holder, stack.numbers)]
        rewrite.rebuild(user, [*(x for x in user.operands if x not in stacks), *state])
        return
    if user.name not in NAMES or user.operands[0] not in stacks:
        raise error_at(user, f"'{user.name}' cannot take a stack or slot: only a call can")
    with build.before(user):
        method = getattr(stacks[user.operands[0]], user.name.removeprefix("enzyme."))
        result = method(*list(user.operands)[1:])
    rewrite.replace(user, [] if result is None else [result])
