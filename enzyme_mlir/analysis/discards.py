"""Which derivatives may be zero because a `select`, a maximum or a branch chose something else.

Such a zero must stay zero when it meets an infinite or NaN partial derivative. In reverse mode it
is the adjoint of what was not chosen. In forward mode it is the tangent of a constant that was.

A derivative is a sum of *terms*: one for each use in reverse mode, and for each operand in forward
mode. It needs a guard only if every term may vanish, and some term does so by a choice. So the
maximum that shifts a softmax costs nothing, since its operands are all used again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.activity import Activity
from enzyme_mlir.analysis.aliasing import Memory
from enzyme_mlir.analysis.choices import CHOICES, Choices, Level, used_either_way
from enzyme_mlir.analysis.flow import Hidden, Node
from enzyme_mlir.dialect.marks import RECOMPUTE
from enzyme_mlir.ir import linalg, types, walk
from enzyme_mlir.ir.linalg import Generic

_DROPS_LANES = frozenset(
    f"vector.{name}"
    for name in "extract extract_strided_slice insert insert_strided_slice shuffle".split()
)
"""Vectorized code computes on padding, and drops it with these."""

_NOT_READERS = frozenset(
    {*behaviour.SHAPE_QUERIES, "enzyme.write", "memref.dealloc", "memref.store"}
)

_HOLDERS = ("arith.cmpf", "scf.if", "scf.while", "func.call", "stablehlo.")
"""How the names start of the other ops that may discard something."""

_MIXING = frozenset(
    f"stablehlo.{name}" for name in "add divide dot_general multiply negate subtract".split()
)
"""With all of `arith` and `math`: ops in whose results every element of each operand has a part."""

_WHOLE = frozenset(
    {"enzyme.broadcast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.splat"}
    | {"sdy.sharding_constraint"}
    | {f"stablehlo.{name}" for name in "broadcast_in_dim reshape transpose".split()}
)
"""Ops that move or repeat every element."""


@dataclass(eq=False)
class _Term:
    node: Node
    choice: Level
    """What it rises to if it may vanish at all."""
    level: Level = Level.KEPT


class _Place(NamedTuple):
    """The branches around an op, and the number of loops around it that may have no iterations."""

    branches: tuple[ir.Block, ...] = ()
    loops: int = 0


class Discards:
    """The `Level` of each derivative of one function. Subclasses give the terms of one mode.

    `given` is the level of the derivatives that the caller passes in, in values and in memory.
    """

    def __init__(self, activity: Activity, chooses: Choices, given: Level) -> None:
        self._activity = activity
        self._aliasing = activity.aliasing
        self._chooses = chooses
        self._given = given
        self._entry = walk.body(activity.graph.function)
        self._places = {self._entry: _Place()}
        self._levels: dict[Node, Level] = {}
        self._peaks: dict[Node, Level] = {}
        self._kept: Counter[Node] = Counter()
        self._floors: list[tuple[_Term, Level]] = []
        self._dependents: dict[Node, list[_Term]] = {}
        self._caps: dict[Node, list[_Term]] = {}
        """Terms that stand for several together. A node is at no higher level than these."""
        if given.needs_guard or any(map(_may_discard, self._aliasing.ops)):
            self._add_terms()
            self._solve()

    def level(self, node: Node) -> Level:
        """Return the level of a value, or for an op that of the memory that it depends on."""
        return self._levels.get(node, Level.KEPT)

    def highest(self, nodes: Iterable[Node]) -> Level:
        return max(map(self.level, nodes), default=Level.KEPT)

    def assign(self, levels: Iterable[tuple[ir.Value, Level]]) -> None:
        """Give levels to values that a transform has made."""
        self._levels.update(levels)

    def forget(self, node: Node) -> Level:
        """Drop the level of what is about to be erased, and return it."""
        return self._levels.pop(node, Level.KEPT)

    def _add_terms(self) -> None:
        raise NotImplementedError

    def _through(self, call: ir.Operation, is_forward: bool) -> list[tuple[Level, Level]]:
        """Return the floor and the choice of each result or operand, from inside the callee.

        That is for a call which would be inlined, if it were not to be computed again.
        """
        callee = self._aliasing.module.symbols[walk.text(call, "callee")]
        marks, entry = self._activity.marks_of(call), walk.body(callee)
        if (key := (callee, marks, is_forward)) not in self._chooses.callees:
            activity = Activity(self._activity.graph.of(callee), marks)
            kept, unused = (type(self)(activity, self._chooses, x) for x in list(Level)[:2])
            ports = walk.terminator(entry).operands if is_forward else entry.arguments
            self._chooses.callees[key] = [(kept.level(x), unused.level(x)) for x in ports]
        return self._chooses.callees[key]

    def _add(
        self, node: Node, floor: Level, causes: Iterable[Node] = (), choice: Level = Level.KEPT
    ) -> _Term:
        """Add a term that may vanish for a reason of its own, or when any of `causes` does."""
        term = _Term(node, choice)
        self._kept[node] += not isinstance(node, (Memory, Hidden))
        self._floors.append((term, floor))
        for cause in causes:
            self._dependents.setdefault(cause, []).append(term)
        return term

    def _solve(self) -> None:
        work = self._floors
        while work:
            term, level = work.pop()
            level = level and max(level, term.choice)
            if level <= term.level:
                continue
            node = term.node
            self._kept[node] -= term.level is Level.KEPT
            term.level = level
            peak = self._peaks[node] = max(level, self._peaks.get(node, level))
            peak = min([peak, *(cap.level for cap in self._caps.get(node, ()))])
            is_stopped = isinstance(node, (Memory, Hidden)) and peak < Level.DISCARDED
            if self._kept[node] <= 0 and peak > self.level(node) and not is_stopped:
                self._levels[node] = peak
                work += [(dependent, peak) for dependent in self._dependents.get(node, ())]

    def _active(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return [x for x in values if x in self._activity.values and not types.is_handle(x.type)]

    def _memories(self, memories: Iterable[Memory]) -> list[Node]:
        """Return the nodes of those that are active. All that may overlap have the same."""
        active = (x for x in memories if x.values[0] in self._activity.values)
        return [Hidden.OUTSIDE if memory.shared else memory for memory in active]

    def _memories_of(self, values: Sequence[ir.Value]) -> list[Node]:
        return self._memories(map(self._aliasing.memory, behaviour.handles(values)))

    def _place(self, block: ir.Block) -> _Place:
        if block not in self._places:
            owner = block.owner.operation
            place = self._place(owner.block)
            if owner.name == "scf.if":
                place = place._replace(branches=(*place.branches, block))
            elif _may_not_run(block):
                place = place._replace(loops=place.loops + 1)
            self._places[block] = place
        return self._places[block]


class DiscardedAdjoints(Discards):
    def _add_terms(self) -> None:
        self._branches: dict[Node, set[ir.Block]] = {}
        """For each memory, the branches in which it is read or written."""
        self._variables: Counter[Node] = Counter()
        """For each scalar in memory, the most loops that may skip a load of it."""
        self._loads: dict[object, ir.Operation] = {}
        self._lookups = _lookups(self._aliasing.ops)
        writers = {}
        for op in self._aliasing.ops:
            if op.name in joins.STRUCTURED:
                self._add_joins(op)
            elif op.name == linalg.GENERIC:
                self._add_generic(Generic(op))
            elif op.name == "func.return":
                for value in self._active(op.operands):
                    is_seeded = any(op.operands[i] == value for i in self._activity.marks.results)
                    self._use(op, value, self._given if is_seeded else Level.UNUSED)
            elif RECOMPUTE in op.attributes:
                causes = self._active(op.results)
                for value, (floor, choice) in zip(
                    op.operands, self._through(op, False), strict=True
                ):
                    if causes and self._active([value]):
                        self._use(op, value, floor, causes, choice)
            elif written := self._add_op(op):
                writers[op] = written
        for memory in self._memories(x for x in self._aliasing.memories() if not x.is_local):
            self._add(memory, self._given)
        for memory in self._memories_of(list(walk.terminator(self._entry).operands)):
            self._add(memory, self._given)
        for op, written in writers.items():
            # A branch around the store as well does not come between it and the other access.
            branches, loops = self._place(op.block)
            floor = Level.UNUSED
            if not all(self._branches[memory] <= set(branches) for memory in written):
                floor = Level.DISCARDED
            elif any(self._variables[memory] > loops for memory in written):
                floor = Level.SKIPPED
            self._add(op, floor, written)

    def _use(
        self,
        user: ir.Operation,
        value: ir.Value,
        floor: Level,
        causes: Iterable[Node] = (),
        choice: Level = Level.KEPT,
    ) -> None:
        there, here = self._place(walk.block_of(value)), self._place(user.block)
        if len(there.branches) < len(here.branches):
            floor = Level.DISCARDED
        elif there.loops < here.loops:
            floor = max(floor, Level.SKIPPED)
        self._add(value, floor, causes, choice)

    def _add_joins(self, op: ir.Operation) -> None:
        for join in joins.joins(op):
            if op.name == "scf.if":
                for memory in self._memories_of(join.targets):
                    self._add(memory, Level.DISCARDED)
            if not (targets := self._active(join.targets)):
                continue
            for use in join.sources:
                floor = Level.KEPT
                if len(targets) < len(join.targets):
                    is_entered = use.op == op or use.op.name == "scf.condition"
                    may_skip = is_entered and _may_not_run(walk.blocks(op)[-1])
                    floor = Level.SKIPPED if may_skip else Level.UNUSED
                for value in self._active([use.value]):
                    self._use(use.op, value, floor, targets)

    def _add_generic(self, view: Generic) -> None:
        end, results = walk.terminator(view.body), list(view.op.results)
        for operand, element in zip(view.inputs, view.arguments, strict=False):
            if len(self._active([operand.value, element])) == 2:
                floor = Level.KEPT if operand.is_covered else Level.UNUSED
                self._use(view.op, operand.value, floor, [element])
        for output, previous, yielded, result in zip(
            view.outputs, view.previous, view.yields, results, strict=False
        ):
            carried = [] if output.is_visited_once else [previous]
            if (targets := self._active([result, *carried])) and self._active([yielded]):
                self._use(end, yielded, Level.KEPT, targets)
            if self._active([output.value]):
                self._use(view.op, output.value, Level.UNUSED, [previous, result])

    def _add_op(self, op: ir.Operation) -> list[Node]:
        """Add the terms that `op` gives its operands. Return the memories that it writes."""
        effects, causes = self._aliasing.own_effects(op), list[Node](self._active(op.results))
        if not causes and behaviour.is_arithmetic(op.name):
            return []
        read, written = self._memories(effects.reads), self._memories(effects.writes)
        for memory in read + written:
            self._branches.setdefault(memory, set()).update(self._place(op.block).branches[-1:])
        choice = Level.DISCARDED if op in self._lookups else self._chooses.level(op)
        for memory in self._memories_of(op.operands) if choice else ():
            self._add(memory, Level.DISCARDED)
        causes += [op] * bool(written)
        if not causes:
            return written
        if read:
            self._add(elements := (self._first_load(op), "elements"), Level.KEPT, causes)
            for memory in read:
                self._add(memory, Level.KEPT, [elements])
            if _loads_variable(op):
                loops = self._place(op.block).loops
                self._variables[read[0]] = max(self._variables[read[0]], loops)
        floor = choice or _floor(op)
        for value in self._active(used_either_way(op) if self._chooses.as_jax else ()):
            self._caps.setdefault(value, []).append(self._add(value, Level.KEPT, causes))
        for value in self._active(walk.inputs(op)):
            self._use(op, value, max(floor, self._floor_in_callee(op, value)), causes)
        return written

    def _floor_in_callee(self, op: ir.Operation, value: ir.Value) -> Level:
        """A callee skips an argument that only its loops use, if they may not run."""
        if (callee := self._aliasing.module.symbols.callee(op)) is None:
            return Level.KEPT
        entry = walk.body(callee)
        pairs = zip(op.operands, entry.arguments, strict=False)
        users = [user for operand, x in pairs if operand == value for user in walk.users(x)]
        self._places.setdefault(entry, _Place())
        is_skipped = users and all(self._place(user.block).loops for user in users)
        return Level.SKIPPED if is_skipped else Level.KEPT

    def _first_load(self, op: ir.Operation) -> ir.Operation:
        """Return the first of the loads that read just what `op` does, alone or as whole loops."""
        if op.name not in behaviour.LOADS:
            return op
        outer, elements = op, list[object](op.operands)
        while (loop := outer.block.owner.operation).name == "scf.for":
            if (iv := outer.block.arguments[0]) not in elements:
                break
            bounds = (len(list(walk.ancestors(loop))), joins.Range.of(loop))
            outer, elements = loop, [bounds if x == iv else x for x in elements]
        memory, position = self._aliasing.memory(op.operands[0]), self._aliasing.position
        if any(map(memory.may_alias, self._aliasing.effects(outer).writes)):
            return op
        key = (outer.block, op.result.type, *elements)
        first = self._loads.setdefault(key, op)
        if self._aliasing.is_written(memory, position(first), position(op)):
            self._loads[key] = op
        return self._loads[key]


class DiscardedTangents(Discards):
    def level(self, node: Node) -> Level:
        """A contraction whose tangent would need a repair has a primal that is not finite."""
        return min(super().level(node), Level.PARTIAL if self._chooses.as_jax else Level.DISCARDED)

    def _add_terms(self) -> None:
        for argument in self._active(self._entry.arguments):
            self._add(argument, self._given)
        for memory in self._memories(x for x in self._aliasing.memories() if not x.is_local):
            self._add(memory, self._given)
        self._conditional: set[Node] = set()
        self._cleared: set[Node] = set()
        for op in self._aliasing.ops:
            if op.name in joins.STRUCTURED:
                for join in joins.joins(op):
                    for target in self._active(join.targets):
                        choice = Level.DISCARDED if op.name == "scf.if" else Level.KEPT
                        self._pick(target, [x.value for x in join.sources], choice)
            elif op.name == linalg.GENERIC:
                self._add_generic(Generic(op))
            elif RECOMPUTE in op.attributes:
                for result, (floor, choice) in zip(
                    op.results, self._through(op, True), strict=True
                ):
                    if self._active([result]):
                        self._add(result, floor, self._active(op.operands), choice)
            else:
                self._add_op(op)
        for memory in self._conditional & self._cleared:
            self._add(memory, Level.DISCARDED)

    def _pick(self, node: Node, sources: Sequence[ir.Value], choice: Level = Level.KEPT) -> None:
        """Have each element of `node` come from one of `sources`."""
        numbers = [x for x in sources if types.is_differentiable(x.type)]
        numbers = [x for x in numbers if not types.is_handle(x.type)]
        active = self._active(numbers)
        self._add(node, Level(len(active) < len(numbers)), active, choice)

    def _add_generic(self, view: Generic) -> None:
        for operand, element in zip(view.inputs, view.arguments, strict=False):
            self._pick(element, [operand.value])
        for output, previous, yielded, result in zip(
            view.outputs, view.previous, view.yields, view.op.results, strict=False
        ):
            self._pick(previous, [output.value, *[yielded] * (not output.is_visited_once)])
            self._pick(result, [yielded])

    def _add_op(self, op: ir.Operation) -> None:
        effects, results = self._aliasing.own_effects(op), self._active(op.results)
        read, written = self._memories(effects.reads), self._memories(effects.writes)
        if not results and not written:
            return
        operands, choice = self._active(op.operands), self._chooses.level(op)
        if read:
            self._add(op, Level.KEPT, read)
        if op.name == "func.call" or read or written:
            for node in [*results, *written]:
                self._add(node, choice, [op, *operands])
            self._cleared.update(written * (not operands and not read))
            self._conditional.update(written * bool(self._place(op.block).branches))
        elif _mixes(op) and not choice:
            for result in results:
                for operand in operands:
                    self._add(result, Level.KEPT, [operand])
        else:
            for result in results:
                self._pick(result, list(op.operands), choice)


def _may_discard(op: ir.Operation) -> bool:
    name = op.name
    if name == "scf.for":
        return _may_not_run(walk.body(op))
    return (
        name in CHOICES or name in _DROPS_LANES or name.startswith(_HOLDERS) or _drops_padding(op)
    )


def _lookups(ops: Iterable[ir.Operation]) -> set[ir.Operation]:
    """Return the ops whose index a comparison of floats decides, as in `sides[x > 0]`."""
    work = [op.result for op in ops if op.name == "arith.cmpf"]
    seen, found = set(work), set()
    while work:
        value = work.pop()
        is_number = types.element_or_self(value.type) != types.integer(1)
        for user in walk.users(value):
            if is_number and not user.name.startswith("arith."):
                found.add(user)
            made = list((user.block.owner if user.name.endswith(".yield") else user).results)
            if user.name == linalg.GENERIC:
                made += walk.body(user).arguments
            work += [x for x in made if x not in seen and _is_integer(x.type)]
            seen.update(made)
    return found


def _is_integer(type_: ir.Type) -> bool:
    return isinstance(types.element_or_self(type_), (ir.IndexType, ir.IntegerType))


def _drops_padding(op: ir.Operation) -> bool:
    """Whether one slice is all that is used of what `op` slices or writes, as of a padded tile."""
    if op.name == "tensor.extract_slice":
        whole = op.operands[0]
    elif op.name == "enzyme.write" and len(op.operands) == 2:
        whole = op.operands[1]
    else:
        return False
    made = op if op.name == "enzyme.write" else walk.definer(whole)
    readers = (x.owner.operation for x in whole.uses if x.owner.name not in _NOT_READERS)
    users = list(islice(readers, 2))
    is_sliced = [x.name for x in users] in (["tensor.extract_slice"], ["memref.subview"])
    return is_sliced and made is not None and users[0].block == made.block


def _loads_variable(op: ir.Operation) -> bool:
    """Whether `op` loads a scalar that has memory of its own, as in unoptimized code."""
    if op.name == "llvm.load":
        return (source := walk.definer(op.operands[0])) is not None and source.name == "llvm.alloca"
    return op.name == "memref.load" and len(op.operands) == 1


def _mixes(op: ir.Operation) -> bool:
    is_arithmetic = behaviour.is_arithmetic(op.name) and op.name != "math.copysign"
    return is_arithmetic or op.name in _MIXING


def _floor(op: ir.Operation) -> Level:
    """Return why an op that makes no choice may still leave out elements of its operands."""
    if op.name in _DROPS_LANES or _drops_padding(op):
        return Level.SKIPPED
    is_element = op.name == "tensor.extract" and not types.shape(op.operands[0].type)
    return Level.KEPT if is_element or _mixes(op) or op.name in _WHOLE else Level.UNUSED


def _may_not_run(block: ir.Block) -> bool:
    """Whether `block` is the body of a loop that may have no iterations."""
    owner = block.owner.operation
    if owner.name == "scf.for":
        return not joins.Range.of(owner).static_count()
    return owner.name == "scf.while" and block == walk.body(owner, 1)
