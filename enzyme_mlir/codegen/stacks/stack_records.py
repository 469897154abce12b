"""Making one stack of records from stacks of words that are always pushed and popped together.

    push %s, %x : f64                 %r = tensor.from_elements bits(%x), bits(%i)
    push %t, %i : index        =>     push %s, %r : tensor<2xi64>

A tape has a stack for each saved value. Together they need one count, one test and one argument.
The other stacks stay, unused, and LLVM drops them from the calls.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.autodiff.lower.stack_buffers import refresh_inputs
from enzyme_mlir.ir import buffers, build, remarks, rewrite, types, walk

_MAX_FIELDS = 32
_WORDS = ("f64", "i64", "index")

_Uses = dict[Hashable, ir.Operation]
"""The ops on one stack, in all the functions that have it, by their places."""


def merge_stacks(module: ir.Operation) -> None:
    made = [op.result for op in walk.named(module, "enzyme.init") if types.is_stack(op.result.type)]
    stacks = [x for x in made if str(types.stack_entry(x.type)) in _WORDS]
    if len(stacks) < 2:
        return
    links, seen, stretches = _links(module), set[ir.Value](), cache(_stretches)
    groups: dict[Hashable, list[tuple[list[ir.Value], _Uses]]] = {}
    for stack in stacks:
        if stack not in seen:
            seen.update(names := post_order([stack], lambda x: links.get(x, ())))
            if (uses := _uses(names, stretches)) is not None:
                key = frozenset((place, op.name) for place, op in uses.items())
                groups.setdefault(key, []).append((names, uses))
    for group in groups.values():
        for start in range(0, len(group) - 1, _MAX_FIELDS):
            _merge(group[start][0], [uses for _, uses in group[start : start + _MAX_FIELDS]])


def _uses(
    names: Sequence[ir.Value], stretches: Callable[[ir.Block], dict[ir.Operation, Hashable]]
) -> _Uses | None:
    """Return the ops on the stack that has these names, if each has a place to itself."""
    ops = [op for x in names for op in (walk.definer(x), *walk.users(x)) if op is not None]
    uses: _Uses = {}
    for op in ops:
        if op.name in ("enzyme.push", "enzyme.pop"):
            uses[stretches(op.block)[op]] = op
        elif op.name in ("enzyme.init", "func.call"):
            uses[op.block if op.name == "enzyme.init" else op] = op
    is_plain = len(uses) == len(ops) and len(set(map(_function_of, names))) == len(names)
    return uses if is_plain else None


def _function_of(name: ir.Value) -> ir.Operation:
    owner = walk.block_of(name).owner.operation
    return next(x for x in (owner, *walk.ancestors(owner)) if "function_type" in x.attributes)


def _links(module: ir.Operation) -> dict[ir.Value, list[ir.Value]]:
    """Return for each stack the arguments that it is passed as, or the stacks passed as it."""
    symbols, links = Symbols(module), dict[ir.Value, list[ir.Value]]()
    for call in walk.named(module, "func.call"):
        if (callee := symbols.definition(call)) is not None:
            for given, taken in zip(call.operands, walk.body(callee).arguments, strict=True):
                if types.is_stack(given.type):
                    links.setdefault(given, []).append(taken)
                    links.setdefault(taken, []).append(given)
    return links


def _stretches(block: ir.Block) -> dict[ir.Operation, Hashable]:
    """Name the stretch that each op lies in, between two ops that may use any stack."""
    found, count = dict[ir.Operation, Hashable](), 0
    for op in walk.ops(block):
        count += op.name == "func.call" or len(op.regions) > 0
        found[op] = block, count
    return found


def _merge(names: Sequence[ir.Value], stacks: Sequence[_Uses]) -> None:
    """Give the first stack, which has these names, the entries of them all."""
    word = types.integer(64)
    record = types.tensor([len(stacks)], word)
    for name in names:
        name.set_type(types.stack_of(record))
        if walk.definer(name) is None:
            refresh_inputs(_function_of(name))
    for place, first in stacks[0].items():
        ops = [uses[place] for uses in stacks]
        in_order = sorted(ops, key=lambda op: sum(x.is_before_in_block(op) for x in ops))
        if first.name == "enzyme.init" and first != in_order[0]:
            first.move_before(in_order[0])
        elif first.name == "enzyme.push":
            with build.before(in_order[-1]), remarks.scaffolding(first):
                words = [_convert(op.operands[1], word) for op in ops]
                buffers.push(first.operands[0], build.value("tensor.from_elements", words, record))
            for op in ops:
                op.erase()
        elif first.name == "enzyme.pop":
            with build.before(in_order[0]), remarks.scaffolding(first):
                popped = buffers.pop(first.operands[0])
                words = [buffers.lane(popped, k, word) for k in range(len(ops))]
                fields = [_convert(x, op.result.type) for x, op in zip(words, ops, strict=True)]
            for op, field in zip(ops, fields, strict=True):
                rewrite.replace(op, [field])


def _convert(number: ir.Value, type_: ir.Type) -> ir.Value:
    if any(isinstance(x, ir.FloatType) for x in (number.type, type_)):
        return build.value("arith.bitcast", [number], type_)
    return build.cast_integer(number, type_)
