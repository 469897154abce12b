"""Splits long functions into parts, since many of LLVM's passes are quadratic in a function.

    func @f(%x) {                          func @f(%x) {
      %a = ...                               %slots = memref.alloc(...)
      ... 5,000 ops ...            =>        call @part(%x, %slots)     // stores %a
      %b = arith.mulf %a, ...                ...
    }                                        %b = call @part_4(%slots)  // loads %a

Those passes are register allocation and scheduling in long blocks, the loop passes in functions
with many loops, and whatever looks at phis in nested branches. Numbers go from part to part through
memory, or the function that calls the parts would have to hold them all.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import NOALIAS, Aliasing, ModuleAliasing, leaks_address
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.joins import STRUCTURED, Range
from enzyme_mlir.codegen.placement import check_allocation
from enzyme_mlir.ir import buffers, build, llvm, rewrite, symbols, types, walk
from enzyme_mlir.ir.addresses import element_bytes

MAX_SIZE = 12_000
"""What a block may cost LLVM and stay whole, where a scalar operation costs 1."""
PART_SIZE = 2500
MAX_BRANCHES = 16
"""How many levels of nested branches stay together."""

_SIZES = {"scf.for": 150, "scf.while": 150, "scf.if": 25, "cf.assert": 25}
_SIZES |= {f"{kind}.{access}": 4 for kind in ("memref", "vector") for access in ("load", "store")}
_UNROLLED_TRIP_COUNT = 16
_ON_STACK = ("memref.alloca", "llvm.alloca", "llvm.intr.stacksave", "llvm.intr.stackrestore")
_REPEATED = behaviour.STRIDED_VIEWS - {"arith.select"} | {
    *("arith.constant", "llvm.mlir.constant", "ub.poison"),
    *(f"memref.{x}" for x in ("extract_strided_metadata", "get_global", "reinterpret_cast")),
}
"""Each part computes these for itself, and so knows a buffer by one pointer."""
_MAX_REPEATED = 6
_ADDRESS = "memref.extract_aligned_pointer_as_index"
_FLOATS = ("f16", "bf16", "f32", "f64")


class _Cost(NamedTuple):
    size: int
    branches: int = 0
    """How deeply those are nested."""
    is_pinned: bool = False
    """Whether it has to do with the function's frame."""

    @staticmethod
    def of(costs: Collection[_Cost]) -> _Cost:
        sizes, branches, pins = zip(_Cost(0), *costs, strict=True)
        return _Cost(sum(sizes), max(branches), any(pins))


def split_long_functions(module: ir.Operation) -> None:
    table = Symbols(module)
    aliasing, inlined = ModuleAliasing(table), dict[ir.Operation, int]()
    functions = [x for x in walk.ops(walk.body(module)) if x.name == "func.func"]
    for function in post_order(functions, table.definitions):
        if len(walk.blocks(function)) != 1:
            continue
        plan = _Plan(table, inlined)
        size = plan.measure(walk.body(function)).size
        if plan.parts:
            _Splitter(aliasing.of(function), plan.parts).split()
        if "noinline" not in str(function.attributes.get("passthrough")):
            inlined[function] = min(size, PART_SIZE)


class _Plan:
    """Groups the ops of a function into parts. A callee counts as if it were `inlined`."""

    def __init__(self, table: Symbols, inlined: dict[ir.Operation, int]) -> None:
        self._table, self._inlined = table, inlined
        self.parts: list[list[ir.Operation]] = []
        """In the order in which to outline them: a part before those that compute its operands."""

    def measure(self, block: ir.Block) -> _Cost:
        """Plan the parts of `block`, and return what it costs without them."""
        costs = {op: self._cost(op) for op in walk.ops(block)[:-1]}
        whole = _Cost.of(costs.values())
        if whole.size <= MAX_SIZE and whole.branches < MAX_BRANCHES:
            return whole
        for run in reversed(list(_runs(costs))):
            self.parts.append(run)
            costs |= dict.fromkeys(run, _Cost(0))
        return _Cost.of(costs.values())

    def _cost(self, op: ir.Operation) -> _Cost:
        name = op.name
        size = _SIZES.get(name, 1)
        if name == "func.call" and (callee := self._table.definition(op)) is not None:
            size = self._inlined.get(callee, 1)
        elif name == "scf.for" and 0 < (Range.of(op).static_count() or 0) <= _UNROLLED_TRIP_COUNT:
            size = 1
        if name not in STRUCTURED:
            is_pinned = name in _ON_STACK or len(op.regions) > 0
            return _Cost(size, 0, is_pinned)
        inside = _Cost.of(list(map(self.measure, walk.blocks(op))))
        return _Cost(size + inside.size, inside.branches + (name == "scf.if"), inside.is_pinned)


def _runs(costs: dict[ir.Operation, _Cost]) -> Iterator[list[ir.Operation]]:
    """Yield the runs of adjacent ops that are worth a function."""
    run, size, branches = list[ir.Operation](), 0, 0
    for op, cost in [*costs.items(), (None, _Cost(0, 0, True))]:
        if cost.is_pinned or size + cost.size > PART_SIZE:
            if size > PART_SIZE // 8 or branches >= MAX_BRANCHES:
                yield run
            run, size, branches = [], 0, 0
        if op is not None and not cost.is_pinned:
            run.append(op)
            size, branches = size + cost.size, max(branches, cost.branches)


class _Slots:
    """Where the numbers and vectors of a function wait for the parts that use them.

    The accesses are volatile, so that LLVM spends no time on them.
    """

    def __init__(self, first_user: ir.Operation) -> None:
        """The check of the allocation branches, and an alloca after that would not be static."""
        self._entry, self._words = first_user.block, 0
        self.starts: dict[ir.Value, int] = {}
        self._marks = {"volatile_": ir.UnitAttr.get(), "alignment": build.i64(8)}
        with build.before(first_user):
            self._buffer = buffers.allocate([build.index(0)], types.integer(64))
            address = build.value(_ADDRESS, [self._buffer], types.index())
            self.pointer = build.value(
                "llvm.inttoptr", [build.cast_integer(address, types.integer(64))], llvm.pointer()
            )

    @staticmethod
    def can_hold(type_: ir.Type) -> bool:
        if isinstance(type_, ir.VectorType):
            return type_.rank == 1 and not type_.scalable and str(type_.element_type) in _FLOATS
        return str(type_) in (*_FLOATS, "i1", "i8", "i16", "i32", "i64", "index")

    def load(self, pointer: ir.Value, value: ir.Value) -> ir.Value:
        if value not in self.starts:
            self.starts[value] = self._words
            self._words += math.ceil(element_bytes(value.type) / 8)
        place, word = self._place(pointer, value), types.integer(64)
        if value.type == types.index():
            return build.cast_integer(llvm.load(place, word, self._marks), value.type)
        return llvm.load(place, value.type, self._marks)

    def store(self, pointer: ir.Value, value: ir.Value) -> None:
        stored = (
            build.cast_integer(value, types.integer(64)) if value.type == types.index() else value
        )
        llvm.store(stored, self._place(pointer, value), self._marks)

    def finish(self) -> None:
        with build.before(allocation := self._buffer.owner.operation):
            allocation.operands[0] = build.index(max(self._words, 1))
        check_allocation(allocation)
        with build.before(walk.terminator(self._entry)):
            buffers.free(self._buffer)

    def _place(self, pointer: ir.Value, value: ir.Value) -> ir.Value:
        return llvm.element_pointer(pointer, types.integer(64), [self.starts[value]])


class _Splitter:
    def __init__(self, facts: Aliasing, parts: Sequence[list[ir.Operation]]) -> None:
        entry, addresses = walk.body(facts.function), walk.named(facts.function, _ADDRESS)
        users = (walk.holder(part[0], entry) for part in parts)
        self._facts, self._parts, self._slots = facts, parts, _Slots(min(users, key=facts.position))
        self._leaked = {facts.memory(op.operands[0]) for op in addresses if leaks_address(op)}
        self._moving = {op for part in parts for op in part}

    def split(self) -> None:
        parts = self._parts
        # A buffer is freed through another pointer than the one that is marked.
        freed = [{x for op in part for x in self._facts.effects(op).frees} for part in parts]
        for part, memories in zip(parts, freed, strict=True):
            function, given = self._outline(part)
            marks = symbols.argument_marks(function)
            for position in self._facts.distinct(given):
                memory = self._facts.memory(given[position])
                is_named_otherwise = memory in memories or memory in self._leaked
                if types.is_memref(given[position].type) and not is_named_otherwise:
                    marks[position][NOALIAS] = ir.UnitAttr.get()
            symbols.set_argument_marks(function, marks)
        self._slots.finish()

    def _outline(self, ops: list[ir.Operation]) -> tuple[ir.Operation, list[ir.Value]]:
        """Replace `ops` by a call of a new function. Return that and the operands of the call."""
        block, following = ops[0].block, next(walk.following(ops[-1]))
        with build.after(self._facts.function):
            function = build.function("enzyme.part", [], [])
        self._facts.module.symbols.table.insert(function)
        symbols.mark(function, "noinline")
        entry, given, own = walk.body(function), list[ir.Value](), rewrite.ValueMap()
        inside, vectors = set[ir.Value](), list[ir.Value]()

        def fetch(value: ir.Value, depth: int = _MAX_REPEATED) -> ir.Value:
            if value in own:
                return own[value]
            source = walk.definer(value)
            if source is not None and source.name in _REPEATED and depth:
                own.update({x: fetch(x, depth - 1) for x in source.operands})
                rewrite.clone(source, own)
            elif source in self._moving and source.block == block and _Slots.can_hold(value.type):
                own[value] = self._slots.load(fetch(self._slots.pointer), value)
            elif isinstance(value.type, ir.VectorType) and _Slots.can_hold(value.type):
                # LLVM misaligns a vector that it passes on a stack which has grown at run time.
                vectors.append(value)
                own[value] = self._slots.load(fetch(self._slots.pointer), value)
            else:
                given.append(value)
                own[value] = entry.add_argument(value.type, value.location)
            return own[value]

        with ir.InsertionPoint(entry), function.location:
            for op in ops:
                for inner in walk.nested(op) if len(op.regions) else (op,):
                    for position, operand in enumerate(operands := inner.operands):
                        if operand not in inside:
                            operands[position] = fetch(operand)
                    inside.update(walk.defined(inner) if len(inner.regions) else inner.results)
                entry.append(op)
                for result in op.results:
                    if result in self._slots.starts:
                        self._slots.store(fetch(self._slots.pointer), result)
            leaving = {
                result: uses
                for op in ops
                for result in op.results
                if (uses := [x for x in result.uses if _is_outside(x.owner.operation, function)])
            }
            places = [[(x.owner, x.operand_number) for x in uses] for uses in leaving.values()]
            build.op("func.return", list(leaving))
        rewrite.refresh_signature(function)
        with build.before(following):
            for vector in vectors:
                self._slots.store(self._slots.pointer, vector)
            rewrite.redirect(places, list(build.call(function, given).results))
        return function, given


def _is_outside(op: ir.Operation, function: ir.Operation) -> bool:
    return op.parent != function and walk.function_of(op) != function
