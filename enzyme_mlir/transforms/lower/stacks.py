"""Stacks (`!enzyme.Cache`) and cells (`!enzyme.Gradient`) as memrefs.

Both become two rank-0 buffers: one holds a buffer of entries, which doubles when it is full, and
one the number of entries. A cell is a stack whose only entry is replaced. An entry with a dynamic
shape is boxed: it lies in a buffer of its own, which the stack owns. A memref cannot hold a
pointer, so that is kept as an integer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from mlir import ir

from enzyme_mlir.dialect.callees import MODULES, module_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, llvm, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

NAMES = frozenset(
    {"enzyme.init", "enzyme.push", "enzyme.pop", "enzyme.depth", "enzyme.get", "enzyme.set"}
)

_FIRST_CAPACITY = 4

Grow = Callable[["_Stack"], list[ir.Value]]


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
        return types.memref([types.DYNAMIC], types.memref(types.shape(entry), types.cell(entry)))
    if types.is_tensor(entry):
        return types.memref([types.DYNAMIC, *types.shape(entry)], types.cell(entry))
    return types.memref([types.DYNAMIC], types.integer(64) if types.is_pointer(entry) else entry)


def _state_types(entry: ir.Type) -> list[ir.Type]:
    return [types.memref([], _entries_type(entry)), types.memref([], types.index())]


@dataclass(frozen=True)
class _Stack:
    entry: ir.Type
    entries: ir.Value
    count: ir.Value

    @staticmethod
    def create(entry: ir.Type) -> _Stack:
        cells = (buffers.allocate([], types.cell(t), "memref.alloca") for t in _state_types(entry))
        stack = _Stack(entry, *cells)
        buffers.write(stack._allocate(build.index(_FIRST_CAPACITY)), stack.entries)
        buffers.write(build.index(0), stack.count)
        return stack

    def push(self, pushed: ir.Value, grow: Grow) -> None:
        count, entries = buffers.load(self.count, []), buffers.load(self.entries, [])
        is_full = build.cmpi("eq", count, build.index(build.dim(entries, 0)))
        build.if_else(is_full, lambda: grow(self))
        if _is_boxed(self.entry):
            box = buffers.allocate(build.dims(pushed), types.cell(self.entry))
            buffers.write(pushed, box)
            pushed = box
        elif types.is_pointer(self.entry):
            pushed = llvm.address(pushed)
        buffers.write(pushed, self._by_position(), [count])
        buffers.write(build.arith("addi", count, 1), self.count)

    def top(self, remove: bool) -> ir.Value:
        last = build.arith("subi", buffers.load(self.count, []), 1)
        is_filled = build.cmpi("sge", last, build.index(0))
        build.require(is_filled, "the stack is empty" if remove else "the cell was never set")
        if remove:
            buffers.write(last, self.count)
        if types.is_tensor(self.entry) and not _is_boxed(self.entry):
            return buffers.read(self._by_position(), [last])
        stored = buffers.load(self._by_position(), [last])
        if types.is_pointer(self.entry):
            return build.value("llvm.inttoptr", [stored], self.entry)
        if not _is_boxed(self.entry):
            return stored
        tensor = buffers.read(stored)
        if remove:
            buffers.free(stored)
        return tensor

    def clear(self) -> None:
        self._free_boxes()
        buffers.write(build.index(0), self.count)

    def destroy(self) -> None:
        self._free_boxes()
        buffers.free(buffers.load(self.entries, []))

    def _allocate(self, capacity: Extent) -> ir.Value:
        type_ = _entries_type(self.entry)
        return buffers.allocate([capacity, *types.shape(type_)[1:]], types.cell(type_))

    def _by_position(self) -> ir.Value:
        """View the entries with their position last, as `enzyme.read` indexes."""
        entries = buffers.load(self.entries, [])
        return buffers.transpose(entries, [*range(1, len(types.shape(entries.type))), 0])

    def grow(self) -> list[ir.Value]:
        entries = buffers.load(self.entries, [])
        count = build.dim(entries, 0)
        larger = self._allocate(build.arith("muli", count, 2))
        extents = types.shape(entries.type)
        part = buffers.Slice.whole([count, *extents[1:]])
        front = part.apply("memref.subview", [larger], part.view_type(larger.type, extents))
        build.op("memref.copy", [entries, front])
        buffers.free(entries)
        buffers.write(larger, self.entries)
        return []

    def _free_boxes(self) -> None:
        def free_box(position: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
            buffers.free(buffers.load(self._by_position(), [position]))
            return []

        if _is_boxed(self.entry):
            build.for_loop(0, buffers.load(self.count, []), [], free_box)


class _Growers:
    """One function for each kind of stack that doubles it, so that a push stays a few ops."""

    def __init__(self, module: ir.Operation) -> None:
        self._module = module
        self._symbols = ir.SymbolTable(module)
        self._functions: dict[ir.Type, ir.Operation] = {}

    def __call__(self, stack: _Stack) -> list[ir.Value]:
        if stack.entry not in self._functions:
            with ir.InsertionPoint(walk.body(self._module)):
                function = build.function("enzyme.grow", [stack.entries.type], [])
            self._symbols.insert(function)
            function.attributes["no_inline"] = ir.UnitAttr.get()
            function.attributes["passthrough"] = ir.Attribute.parse('["cold"]')
            with ir.InsertionPoint(walk.body(function)):
                build.op(
                    "func.return", replace(stack, entries=walk.body(function).arguments[0]).grow()
                )
            self._functions[stack.entry] = function
        return list(build.call(self._functions[stack.entry], [stack.entries]).results)


def lower_stacks(module: ir.Operation) -> None:
    """Lower every stack and cell in `module`, those that functions take as arguments too."""
    takers = [
        function
        for function in walk.named(module, "func.func")
        if any(_entry_type(type_) is not None for type_ in walk.function_type(function).inputs)
    ]
    inits = walk.named(module, "enzyme.init")
    stacks: dict[ir.Value, _Stack] = {}
    for function in takers:
        stacks.update(_add_arguments(function))
    for init in inits:
        with build.before(init):
            stack = stacks[init.result] = _Stack.create(_checked_entry(init, init.result.type))
        for end in _ends(init):
            with build.before(end), init.location:
                stack.destroy()
    growers: dict[ir.Operation, Grow] = {}
    for user in dict.fromkeys(user for handle in stacks for user in walk.users(handle)):
        # A function that is lowered on its own has no symbols to add to.
        scope = module_of(user)
        if module.name in MODULES and scope not in growers:
            growers[scope] = _Growers(scope)
        _lower_use(user, stacks, growers.get(scope, _Stack.grow))
    for init in inits:
        init.erase()
    for function in takers:
        _drop_arguments(function)


def _checked_entry(op: ir.Operation, type_: ir.Type) -> ir.Type:
    entry = _entry_type(type_)
    assert entry is not None
    try:
        _state_types(entry)
    except ir.MLIRError:
        raise error_at(op, f"a stack or cell cannot hold {entry}") from None
    return entry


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


def _add_arguments(function: ir.Operation) -> dict[ir.Value, _Stack]:
    """Give `function` two more arguments, at the end, for each stack that it takes."""
    if not walk.has_body(function):
        raise error_at(function, "a function that takes a stack or cell needs a body")
    block, stacks = walk.body(function), {}
    for handle in list(block.arguments):
        if _entry_type(handle.type) is not None:
            entry = _checked_entry(function, handle.type)
            state = (block.add_argument(type_, handle.location) for type_ in _state_types(entry))
            stacks[handle] = _Stack(entry, *state)
    return stacks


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


def _lower_use(user: ir.Operation, stacks: dict[ir.Value, _Stack], grow: Grow) -> None:
    if user.name == "func.call":
        passed = [stacks[x] for x in user.operands if x in stacks]
        state = [part for stack in passed for part in (stack.entries, stack.count)]
        rewrite.rebuild(user, [*(x for x in user.operands if x not in stacks), *state])
        return
    if user.name not in NAMES or user.operands[0] not in stacks:
        raise error_at(user, f"'{user.name}' cannot take a stack or cell: only a call can")
    stack = stacks[user.operands[0]]
    with build.before(user):
        if user.name == "enzyme.set":
            stack.clear()
        if user.name in ("enzyme.push", "enzyme.set"):
            stack.push(user.operands[1], grow)
        elif user.name == "enzyme.depth":
            user.result.replace_all_uses_with(buffers.load(stack.count, []))
        else:
            user.result.replace_all_uses_with(stack.top(remove=user.name == "enzyme.pop"))
    user.erase()
