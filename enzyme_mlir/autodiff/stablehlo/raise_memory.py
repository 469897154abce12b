"""Tapes and stacks as tensors of a fixed size, which loops and branches carry."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.autodiff.reverse import tape_remarks
from enzyme_mlir.errors import Error, error_at, position_of
from enzyme_mlir.ir import buffers, build, hlo, rewrite, types, walk

_CREATIONS = ("memref.alloc", "memref.alloca", "enzyme.init")
_VIEWS = ("memref.cast", "memref.transpose")
_WRITTEN = {"memref.store": 1, "enzyme.write": 1, "enzyme.push": 0, "enzyme.pop": 0}
"""The operand that each op changes."""

NAMES = frozenset({*_CREATIONS, *_VIEWS, *_WRITTEN, "memref.load", "enzyme.read", "memref.dealloc"})


class UnboundedTape(Error):
    """The length of a tape is known only at run time."""


class _Contents(NamedTuple):
    elements: ir.Value
    depth: ir.Value | None = None
    """For a stack, how many entries it has."""


State = dict[ir.Value, _Contents]


def to_values(function: ir.Operation) -> None:
    """Replace all the memory of a function, which must be its own."""
    ops = walk.nested(function)[1:]
    for op in ops:
        if op.name not in NAMES and behaviour.handles([*op.operands, *walk.defined(op)]):
            raise error_at(op, f"XLA cannot pass memory through '{op.name}'")
    if behaviour.handles(list(walk.body(function).arguments)):
        raise error_at(function, "XLA cannot pass memory to a function")
    created = [op for op in ops if op.name in _CREATIONS]
    if created:
        _Threader({op.result: _capacity(op) for op in created}).visit(walk.body(function), {})
        for op in reversed(walk.named(function, *_CREATIONS, *_VIEWS, "memref.dealloc")):
            op.erase()


def _excess(value: ir.Value, base: ir.Value | None = None) -> int | None:
    """Return a bound on `value - base`, for the arithmetic in which iterations are counted."""
    if base is not None and (start := walk.constant_int(base)) is not None:
        bound = _excess(value)
        return None if bound is None else bound - start
    op = walk.definer(value)
    if base is not None and value == base:
        return 0
    if op is None or not op.name.startswith("arith."):
        return None
    if op.name == "arith.constant":
        return walk.constant_int(value) if base is None else None
    name, operands = op.name.removeprefix("arith."), list(op.operands)
    if name == "subi" and base is None:
        return _excess(*operands)
    if name == "addi" and base is not None and base in operands:
        return _excess(operands[1 - operands.index(base)])
    if name not in ("minui", "minsi", "maxui", "maxsi"):
        return None
    bounds = [x for x in (_excess(operand, base) for operand in operands) if x is not None]
    if name.startswith("min"):
        return min(bounds, default=None)
    return max(bounds) if len(bounds) == 2 else None


def _known(op: ir.Operation, bound: int | None) -> int:
    """Return a bound on which the size of a tape depends at `op`, or refuse if there is none."""
    if bound is not None:
        return bound
    problem = "the reverse sweep needs a tape of unknown length here, which XLA cannot allocate"
    message = f"{problem}, and a loop with side effects cannot be replayed"
    raise UnboundedTape(message, position_of(op.location))


def _capacity(creation: ir.Operation) -> list[int]:
    """Return the extents of a tensor that can hold all that a buffer or a stack ever does."""
    type_ = creation.result.type
    if not types.is_stack(type_):
        extents = build.join_extents(types.shape(type_), list(creation.operands))
        return [x if isinstance(x, int) else max(_known(creation, _excess(x)), 1) for x in extents]
    pushes = [op for op in walk.users(creation.result) if op.name == "enzyme.push"]
    depth = sum(_entries(push, creation) for push in pushes)
    return [max(depth, 1), *types.shape(types.stack_entry(type_))]


def _entries(push: ir.Operation, creation: ir.Operation) -> int:
    """Return how many of the entries that `push` makes can be on the stack at once."""
    around = list(walk.ancestors(push))
    loops = [
        op for op in around[: around.index(creation.block.owner.operation)] if op.name != "scf.if"
    ]
    count = 1
    if buffers.DEPTH_MARK in push.attributes:
        count, loops = hlo.integer(push, buffers.DEPTH_MARK), loops[1:]
    return count and count * prod(map(_most_iterations, loops))


def _most_iterations(loop: ir.Operation) -> int:
    if loop.name != "scf.for":
        return _known(loop, None)
    lower, upper, step = joins.controls(loop)
    return len(range(0, _known(loop, _excess(upper, lower)), walk.constant_int(step) or 1))


def _origin(handle: ir.Value) -> tuple[ir.Value, list[int]]:
    """Return the allocation that `handle` views, and which of its axes each axis of the view is."""
    order = list(range(len(types.shape(handle.type))))
    while (op := walk.definer(handle)) is not None and op.name in _VIEWS:
        if op.name == "memref.transpose":
            order = [buffers.permutation_of(op)[axis] for axis in order]
        handle = op.operands[0]
    return handle, order


def _tensor(value: ir.Value) -> ir.Value:
    if types.is_tensor(value.type):
        return value
    return build.value("tensor.from_elements", [value], types.tensor([], value.type))


def _starts(indices: Sequence[build.Extent]) -> list[ir.Value]:
    return [_tensor(build.index(index)) for index in indices]


def _flat(state: State, handles: Sequence[ir.Value]) -> list[ir.Value]:
    return [part for handle in handles for part in state[handle] if part is not None]


def _updated(state: State, handles: Sequence[ir.Value], flat: Sequence[ir.Value]) -> State:
    parts = iter(flat)
    return state | {
        x: _Contents(next(parts), next(parts) if types.is_stack(x.type) else None) for x in handles
    }


class _Threader:
    def __init__(self, capacities: dict[ir.Value, list[int]]) -> None:
        self.capacities = capacities

    def visit(self, block: ir.Block, state: State) -> State:
        """Rewrite `block`, given the contents of memory at its start. Return those at its end."""
        state = dict(state)
        for op in walk.ops(block):
            with build.before(op):
                if op.name in _CREATIONS:
                    state[op.result] = self.create(op.result)
                elif op.name in joins.STRUCTURED:
                    state = self.carry(op, state)
                elif op.name in NAMES and op.name not in (*_VIEWS, "memref.dealloc"):
                    self.access(op, state)
        return state

    def create(self, handle: ir.Value) -> _Contents:
        elements = build.empty(self.capacities[handle], types.element(types.contents(handle.type)))
        return _Contents(elements, build.index(0) if types.is_stack(handle.type) else None)

    def access(self, op: ir.Operation, state: State) -> None:
        operands, is_write = list(op.operands), not len(op.results)
        position = _WRITTEN.get(op.name, 0)
        handle, order = _origin(operands[position])
        elements, depth = state[handle]
        indices = operands[position + 1 :]
        if depth is not None:
            order = [*range(1, hlo.rank(elements)), 0]
            indices = [depth if is_write else build.arith("subi", depth, 1)]
            depth = build.arith("addi", depth, 1) if is_write else indices[0]
        whole = len(order) - len(indices)
        place: list[build.Extent] = [*[0] * whole, *indices]
        starts = _starts([place[order.index(axis)] for axis in range(len(order))])
        sizes = [n if axis in order[:whole] else 1 for axis, n in enumerate(hlo.shape(elements))]
        stored = sorted(order[:whole])
        if is_write:
            entry = hlo.untranspose(_tensor(operands[1 - position]), order[:whole])
            elements = hlo.dynamic_update(elements, hlo.reshape(entry, sizes), starts)
            tape_remarks.mark(elements.owner.operation, tape_remarks.take_remark(op))
            op.erase()
        else:
            entry = hlo.dynamic_slice(elements, starts, sizes)
            entry = hlo.reshape(entry, [sizes[x] for x in stored])
            entry = hlo.transpose(entry, [stored.index(axis) for axis in order[:whole]])
            if not types.is_tensor(op.result.type):
                entry = build.value("tensor.extract", [entry], op.result.type)
            rewrite.replace(op, [entry])
        state[handle] = _Contents(elements, depth)

    def carry(self, op: ir.Operation, state: State) -> State:
        """Have a loop or a branch take and return the memory that it changes."""
        written = (x.operands[_WRITTEN[x.name]] for x in walk.named(op, *_WRITTEN))
        handles = [x for x in dict.fromkeys(_origin(each)[0] for each in written) if x in state]
        inits, is_loop = _flat(state, handles), op.name != "scf.if"
        if handles and len(walk.blocks(op)) < len(op.regions):
            with ir.InsertionPoint(build.block(op, region=1)):
                build.op("scf.yield")
        for block in walk.blocks(op):
            given = [block.add_argument(x.type, op.location) for x in inits] if is_loop else inits
            left = _flat(self.visit(block, _updated(state, handles, given)), handles)
            end = walk.terminator(block)
            rewrite.rebuild(end, [*end.operands, *left])
        if not handles:
            return state
        made = rewrite.rebuild(op, [*op.operands, *inits * is_loop], [x.type for x in inits])
        return _updated(state, handles, list(made.results)[-len(inits) :])
