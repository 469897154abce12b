"""Reading IR.

These helpers return plain `Operation`s, never op views: a view may hide `name` or `result` behind
an attribute of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from operator import methodcaller
from typing import Any
from weakref import WeakKeyDictionary

from mlir import ir, rewrite

_ADVANCE = ir.WalkResult.ADVANCE
_LONG = 200


def _items(sequence: Any) -> Iterator[Any]:
    """Iterate and stop in time: the bindings end a list of ops or blocks with a C++ exception."""
    return islice(sequence, len(sequence))


def ops(block: ir.Block) -> list[ir.Operation]:
    """Return the ops of `block`, as a list that stays valid while the block is edited."""
    return [op.operation for op in _items(block.operations)]


def blocks(op: ir.Operation) -> list[ir.Block]:
    return [block for region in _items(op.regions) for block in _items(region.blocks)]


def body(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def has_body(function: ir.Operation) -> bool:
    return len(function.regions[0].blocks) > 0


def terminator(block: ir.Block) -> ir.Operation:
    last = ir.InsertionPoint.at_block_terminator(block).ref_operation
    assert last is not None
    return last


def nested(op: ir.Operation, order: ir.WalkOrder = ir.WalkOrder.PRE_ORDER) -> list[ir.Operation]:
    """Return `op` and every op inside it."""
    found: list[ir.Operation] = []

    def visit(inner: ir.Operation) -> ir.WalkResult:
        found.append(inner)
        return _ADVANCE

    op.walk(visit, order)
    return found


class _Search:
    """Finds ops by name with MLIR's pattern driver, which is fifty times as fast as a walk."""

    def __init__(self, names: frozenset[str], context: ir.Context) -> None:
        found = self._found = list[ir.Operation]()

        def decline(match: ir.Operation, _: object) -> bool:
            found.append(match.operation)
            return True

        patterns = rewrite.RewritePatternSet(context)
        for name in names:
            patterns.add(name, decline)
        self._patterns = patterns.freeze()

    def within(self, op: ir.Operation) -> list[ir.Operation]:
        rewrite.walk_and_apply_patterns(op, self._patterns)
        found, self._found[:] = self._found[:], []
        return found


_SEARCHES: WeakKeyDictionary[ir.Context, dict[frozenset[str], _Search]] = WeakKeyDictionary()
"""Making one leaks 200 bytes, so they are kept, and made only in a context with long code."""


def named(op: ir.Operation, *names: str) -> list[ir.Operation]:
    """Return the ops with one of these names in `op`, inner ones before those that hold them.

    Blocks that no branch leads to may be passed over, so a user's IR goes through
    `rewrite.erase_unreachable_blocks` first.
    """
    wanted, searches = frozenset(names), _SEARCHES.get(op.context)
    if searches is None:
        if len(every := nested(op, ir.WalkOrder.POST_ORDER)) >= _LONG:
            _SEARCHES[op.context] = {}
        return [inner for inner in every if inner.name in wanted]
    if wanted not in searches:
        searches[wanted] = _Search(wanted, op.context)
    found = searches[wanted].within(op)
    return [*found, op.operation] if op.name in wanted else found


def prefixed(op: ir.Operation, *prefixes: str) -> list[ir.Operation]:
    """Return the ops in `op` whose name starts with one of `prefixes`, inner ones first."""
    return where(op, methodcaller("startswith", prefixes))


def where(op: ir.Operation, wanted: Callable[[str], bool]) -> list[ir.Operation]:
    """Return the ops in `op` whose name is `wanted`, inner ones before those that hold them."""
    found: list[ir.Operation] = []

    def visit(inner: ir.Operation) -> ir.WalkResult:
        if wanted(inner.name):
            found.append(inner)
        return _ADVANCE

    op.walk(visit, ir.WalkOrder.POST_ORDER)
    return found


def following(op: ir.Operation) -> Iterator[ir.Operation]:
    """Yield the ops that come after `op` in its block."""
    while (later := ir.InsertionPoint.after(op).ref_operation) is not None:
        yield later
        op = later


def ancestors(op: ir.Operation) -> Iterator[ir.Operation]:
    """Yield the ops that enclose `op`, innermost first."""
    while (parent := op.parent) is not None:
        yield parent
        op = parent


def around(op: ir.Operation, outer: ir.Operation | None) -> list[ir.Operation]:
    """Return the ops that enclose `op` inside `outer`, innermost first."""
    return list(takewhile(lambda x: x != outer, ancestors(op)))


def function_of(op: ir.Operation) -> ir.Operation | None:
    return next((x for x in ancestors(op) if x.name == "func.func"), None)


def holder(op: ir.Operation, block: ir.Block) -> ir.Operation:
    """Return the op of `block` that is `op` or encloses it."""
    return next(x for x in (op, *ancestors(op)) if x.block == block)


def definer(value: ir.Value) -> ir.Operation | None:
    """Return the op whose result `value` is, or None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def block_of(value: ir.Value) -> ir.Block:
    owner = value.owner
    return owner if isinstance(owner, ir.Block) else owner.operation.block


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def is_used(value: ir.Value) -> bool:
    return next(value.uses, None) is not None


def defined(op: ir.Operation) -> list[ir.Value]:
    """Return the results of `op`, and the arguments of its blocks."""
    return [*op.results, *(x for block in blocks(op) for x in block.arguments)]


def captured(op: ir.Operation) -> list[ir.Value]:
    """Return the values that the regions of `op` use and do not define, in order of first use."""
    defined: set[ir.Value] = set()
    used: dict[ir.Value, None] = {}
    for position, inner in enumerate(nested(op)):
        if position:
            used.update(dict.fromkeys(inner.operands))
            defined.update(inner.results)
        for block in blocks(inner):
            defined.update(block.arguments)
    return [value for value in used if value not in defined]


def captures(root: ir.Operation) -> dict[ir.Operation, list[ir.Value]]:
    """Return what is `captured` by `root` and by each op with regions in it, in one walk."""
    found: dict[ir.Operation, list[ir.Value]] = {}
    for op in (x for x in nested(root, ir.WalkOrder.POST_ORDER) if len(x.regions)):
        own, used = set[ir.Value](), dict[ir.Value, None]()
        for block in blocks(op):
            own.update(block.arguments)
            for inner in ops(block):
                used.update(dict.fromkeys([*inner.operands, *found.get(inner, ())]))
                own.update(inner.results)
        found[op] = [value for value in used if value not in own]
    return found


def inputs(op: ir.Operation) -> list[ir.Value]:
    """Return the operands of `op`, and then the values that its regions capture."""
    return [*op.operands, *(captured(op) if len(op.regions) else ())]


def attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    return dict(op.attributes.items())


def integers(op: ir.Operation, name: str) -> list[int]:
    """Return the entries of the `array<i64: …>` or `array<i32: …>` attribute `name`."""
    attribute = op.attributes[name]
    assert isinstance(attribute, (ir.DenseI64ArrayAttr, ir.DenseI32ArrayAttr))
    return list(attribute)


def segments(op: ir.Operation) -> list[list[ir.Value]]:
    """Return the operands of an op with `operandSegmentSizes`, grouped."""
    operands = iter(op.operands)
    return [[next(operands) for _ in range(size)] for size in integers(op, "operandSegmentSizes")]


def constant_int(value: ir.Value) -> int | None:
    op = definer(value)
    if op is None or op.name != "arith.constant":
        return None
    attribute = op.attributes["value"]
    return int(attribute.value) if isinstance(attribute, (ir.IntegerAttr, ir.BoolAttr)) else None


def text(op: ir.Operation, name: str) -> str:
    """Return the string or flat symbol reference in the attribute `name`."""
    attribute = op.attributes[name]
    assert isinstance(attribute, (ir.StringAttr, ir.FlatSymbolRefAttr))
    return attribute.value


def has_fastmath(op: ir.Operation, flag: str) -> bool:
    """Whether an op of `arith` or `math` has this flag, by name or as part of `fast`."""
    flags = str(op.attributes.get("fastmath", ""))
    return flag in flags or "<fast>" in flags


def symbol_name(op: ir.Operation) -> str:
    return text(op, "sym_name")


def function_type(function: ir.Operation) -> ir.FunctionType:
    attribute = function.attributes["function_type"]
    assert isinstance(attribute, ir.TypeAttr)
    return ir.FunctionType(attribute.value)
