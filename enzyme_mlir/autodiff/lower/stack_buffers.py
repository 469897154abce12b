"""Stacks (`!enzyme.Cache`) and cells (`!enzyme.Gradient`) as memrefs.

Both become two rank-0 buffers: one holds a buffer of entries, which doubles when it is full, and
one the number of entries. A cell is a stack whose only entry is replaced. An entry with a dynamic
shape is boxed: it lies in a buffer of its own, which the stack owns. A memref cannot hold a
pointer, so that is kept as an integer.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from mlir import ir

from enzyme_mlir.dialect.callees import MODULES, module_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, llvm, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

NAMES = frozenset(
    {"enzyme.init", "enzyme.push", "enzyme.pop", "enzyme.depth", "enzyme.get", "enzyme.set"}
)

FIRST_CAPACITY = 4
EMPTY = "the stack is empty"

Step = Callable[[], None]
Seldom = Callable[[Step], None]
"""Builds a method of a stack that seldom runs, or a call of it."""


def _entry_type(type_: ir.Type) -> ir.Type | None:
    """Return `t` for a stack or cell of `t`, and None for any other type."""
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
    """Builds the ops on one stack.

    The first of `holder` has its entries, and of `numbers` their count.
    """

    entry: ir.Type
    holder: ir.Value
    numbers: ir.Value

    SHAPES: ClassVar[tuple[list[int], list[int]]] = ([], [])

    @classmethod
    def state_types(cls, entry: ir.Type) -> list[ir.Type]:
        return list(map(types.memref, cls.SHAPES, [_entries_type(entry), types.index()]))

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
        part = buffers.Slice.whole([count, *extents[1:]])
        front = part.apply("memref.subview", [larger], part.view_type(larger.type, extents))
        build.op("memref.copy", [entries, front])
        buffers.free(entries)
        self.set_entries(larger)

    def reach_top(self, seldom: Seldom) -> None:
        """Make sure that `entries` has the last entry."""
        build.require(build.cmpi("sgt", self.count(), build.index(0)), EMPTY)

    def destroy(self) -> None:
        self._free_boxes()
        buffers.free(self.entries())

    def push(self, pushed: ir.Value, seldom: Seldom) -> None:
        with when(build.cmpi("eq", self.count(), self.capacity())):
            seldom(self.grow)
        if _is_boxed(self.entry):
            box = buffers.allocate(build.dims(pushed), types.element(self.entry))
            buffers.write(pushed, box)
            pushed = box
        elif types.is_pointer(self.entry):
            pushed = llvm.address(pushed)
        count = self.count()
        buffers.write(pushed, self._by_position(), [count])
        self.set_count(build.arith("addi", count, 1))

    def pop(self, seldom: Seldom) -> ir.Value:
        self.reach_top(seldom)
        self.set_count(last := build.arith("subi", self.count(), 1))
        return self._read(last, remove=True)

    def get(self) -> ir.Value:
        build.require(build.cmpi("sgt", self.count(), build.index(0)), "the cell was never set")
        return self._read(build.index(0), remove=False)

    def clear(self) -> None:
        self._free_boxes()
        self.set_count(0)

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
        def free_box(position: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
            buffers.free(buffers.load(self._by_position(), [position]))
            return []

        if _is_boxed(self.entry):
            build.for_loop(0, self.count(), [], free_box)


def when(condition: ir.Value) -> AbstractContextManager[None]:
    """Build what runs only if `condition` holds."""
    return build.at_start(walk.body(build.if_else(condition, list)))


class _Routines:
    """The functions for what each kind of stack seldom does, so that a push stays a few ops."""

    def __init__(self, module: ir.Operation) -> None:
        self._module = module
        self._symbols = ir.SymbolTable(module)
        self._functions: dict[tuple[object, ...], ir.Operation] = {}

    def call(self, stack: Stack, step: Step) -> None:
        state = [stack.holder, stack.numbers]
        if (key := (step.__name__, type(stack), stack.entry)) not in self._functions:
            with ir.InsertionPoint(walk.body(self._module)):
                function = build.function(f"enzyme.{step.__name__}", [x.type for x in state], [])
            self._symbols.insert(function)
            function.attributes["no_inline"] = ir.UnitAttr.get()
            function.attributes["passthrough"] = ir.Attribute.parse('["cold"]')
            with ir.InsertionPoint(body := walk.body(function)):
                getattr(type(stack)(stack.entry, *body.arguments), step.__name__)()
                build.op("func.return")
            self._functions[key] = function
        build.call(self._functions[key], state)


def lower_stacks(module: ir.Operation, kind: type[Stack] = Stack) -> None:
    """Lower every stack and cell in `module`, those that functions take as arguments too.

    `kind` builds the stacks whose entries are not boxed.
    """
    takers = [
        function
        for function in walk.named(module, "func.func")
        if any(_entry_type(type_) is not None for type_ in walk.function_type(function).inputs)
    ]
    inits = walk.named(module, "enzyme.init")
    stacks: dict[ir.Value, Stack] = {}
    for function in takers:
        if not walk.has_body(function):
            raise error_at(function, "a function that takes a stack or cell needs a body")
        block = walk.body(function)
        for handle in [x for x in block.arguments if _entry_type(x.type) is not None]:
            add = partial(block.add_argument, loc=handle.location)
            stacks[handle] = _declare(function, handle.type, kind, add)
    for init in inits:
        with build.before(init):
            stack = stacks[init.result] = _declare(init, init.result.type, kind, _local)
            stack.start()
        for end in _ends(init):
            with build.before(end), init.location:
                stack.destroy()
    routines: dict[ir.Operation, _Routines] = {}
    for user in dict.fromkeys(user for handle in stacks for user in walk.users(handle)):
        # A function that is lowered on its own has no symbols to add to.
        scope = module_of(user)
        if module.name in MODULES and scope not in routines:
            routines[scope] = _Routines(scope)
        _lower_use(user, stacks, routines.get(scope))
    for init in inits:
        init.erase()
    for function in takers:
        _drop_arguments(function)


def _local(type_: ir.Type) -> ir.Value:
    return buffers.allocate(types.shape(type_), types.element(type_), "memref.alloca")


def _declare(
    op: ir.Operation, type_: ir.Type, kind: type[Stack], make: Callable[[ir.Type], ir.Value]
) -> Stack:
    """Return a stack or cell of `type_`, whose buffers come from `make`."""
    entry = _entry_type(type_)
    assert entry is not None
    kind = kind if types.is_stack(type_) and not _is_boxed(entry) else Stack
    try:
        state = kind.state_types(entry)
    except ir.MLIRError:
        raise error_at(op, f"a stack or cell cannot hold {entry}") from None
    return kind(entry, *map(make, state))


def _ends(init: ir.Operation) -> list[ir.Operation]:
    """Return the terminators at which the stack that `init` makes dies."""
    block = init.block
    siblings = list(block.region.blocks)
    if block == siblings[0]:
        return [last for last in map(walk.terminator, siblings) if not len(last.successors)]
    for user in walk.users(init.result):
        if not any(op.block == block for op in (user, *walk.ancestors(user)) if op.parent):
            raise error_at(user, "this stack or cell died at the end of the block that made it")
    return [walk.terminator(block)]


def _drop_arguments(function: ir.Operation) -> None:
    block, old = walk.body(function), walk.function_type(function)
    dropped = [k for k, type_ in enumerate(old.inputs) if _entry_type(type_) is not None]
    for position in reversed(dropped):
        block.erase_argument(position)
    new = ir.FunctionType.get(block.arguments.types, old.results)
    function.attributes["function_type"] = ir.TypeAttr.get(new)
    if "arg_attrs" in function.attributes:
        marks = enumerate(ir.ArrayAttr(function.attributes["arg_attrs"]))
        kept = [mark for position, mark in marks if position not in dropped]
        added = [ir.DictAttr.get({})] * (2 * len(dropped))
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([*kept, *added])


def _lower_use(
    user: ir.Operation, stacks: dict[ir.Value, Stack], routines: _Routines | None
) -> None:
    if user.name == "func.call":
        passed = [stacks[x] for x in user.operands if x in stacks]
        state = [part for stack in passed for part in (stack.holder, stack.numbers)]
        rewrite.rebuild(user, [*(x for x in user.operands if x not in stacks), *state])
        return
    if user.name not in NAMES or user.operands[0] not in stacks:
        raise error_at(user, f"'{user.name}' cannot take a stack or cell: only a call can")
    stack = stacks[user.operands[0]]

    def seldom(step: Step) -> None:
        return step() if routines is None else routines.call(stack, step)

    with build.before(user):
        if user.name == "enzyme.set":
            stack.clear()
        if user.name in ("enzyme.push", "enzyme.set"):
            stack.push(user.operands[1], seldom)
        elif user.name == "enzyme.pop":
            user.result.replace_all_uses_with(stack.pop(seldom))
        else:
            user.result.replace_all_uses_with(
                stack.depth() if user.name == "enzyme.depth" else stack.get()
            )
    user.erase()
