"""The planner: how each primal value that the reverse sweep uses gets there.

A value is reused if it is still in scope. Any other is recomputed from its operands, reloaded if
its element is never overwritten, read from a snapshot that it shares with others, or saved. A
minimum cut through the data flow picks the mix.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences import describe
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.reverse import costs, tape_remarks
from enzyme_mlir.autodiff.reverse.indexed_tapes import IndexedTapes
from enzyme_mlir.autodiff.reverse.lifetimes import Lifetimes
from enzyme_mlir.autodiff.reverse.mincut import INFINITE, SINK, SOURCE, Network
from enzyme_mlir.autodiff.reverse.snapshots import Snapshot, Snapshots
from enzyme_mlir.ir import buffers, build, llvm, rewrite, types, walk


class Stack(NamedTuple):
    """One stack, as each sweep names it."""

    forward: ir.Value
    reverse: ir.Value


@dataclass
class Scope:
    """A block of the forward sweep, and the block of the reverse sweep that undoes it."""

    forward: ir.Block
    anchor: ir.Operation
    """An op of the reverse block that comes before the adjoints."""
    known: dict[ir.Value, ir.Value]
    """The values of the forward block that the reverse block has."""
    iteration: ir.Value | None
    """For the body of an `scf.for`: how many iterations came before the one being undone."""

    @staticmethod
    def here(
        block: ir.Block, known: Mapping[ir.Value, ir.Value], iteration: ir.Value | None
    ) -> Scope:
        return Scope(block, build.op("ub.poison", results=[types.index()]), dict(known), iteration)

    @property
    def reverse(self) -> ir.Block:
        return self.anchor.block

    @property
    def owner(self) -> ir.Operation:
        return self.forward.owner.operation


class Planner:
    """Makes legal every use of a primal value by the reverse sweep, which is given `inputs`."""

    def __init__(
        self,
        scopes: Mapping[ir.Block, Scope],
        entry: ir.Block,
        inputs: Sequence[ir.Value],
        lifetimes: Lifetimes,
        new_stack: Callable[[ir.Type], Stack],
    ) -> None:
        self.scopes = scopes
        self.top = scopes[entry]
        self.combined = self.top.reverse == entry
        self.lifetimes = lifetimes
        self.new_stack = new_stack
        ops = walk.ops(self.top.reverse)
        # A reverse half allocates its shadows before the anchor, with sizes from the forward half.
        self.sweep = ops[ops.index(self.top.anchor) :] if self.combined else ops
        self.derivatives = {*inputs, *(result for op in self.sweep for result in op.results)}
        self.partials: set[ir.Operation] = set()
        self.considered: list[ir.Value] = []
        """What the reverse sweep uses, and all that it could be recomputed from."""
        self.saved: set[ir.Value] = set()
        self.recomputed: set[ir.Value] = set()
        self.obstacles: dict[ir.Value, str | None] = {}
        """Why each value that was considered cannot be had again, if it cannot."""
        self.causes: dict[ir.Value, ir.Value] = {}
        """For a value that depends on some with an obstacle, one of those."""
        self.weights: dict[ir.Block, int] = {entry: 1}
        self.tapes = IndexedTapes(lifetimes.dependences.model, entry, self.combined)
        self.snapshots = Snapshots(self.tapes, lifetimes, self.weight)
        self.readers: dict[ir.Value, ir.Operation] = {}
        """The op that reads a value from memory, which stands in for its definition."""

    def run(self) -> None:
        self.offer_partials()
        uses = [
            (op, position, operand)
            for op in self.reverse_ops()
            for position, operand in enumerate(op.operands)
            if self.scope_of(operand) is not None
        ]
        wanted = list(dict.fromkeys(value for _, _, value in uses))
        self.choose(wanted)
        if self.find_readers(wanted):
            self.choose(wanted)
        for op, position, value in uses:
            for missing in post_order([value], self.ingredients):
                self.provide(missing, op)
            op.operands[position] = self.available(value)
        self.finish()

    def reverse_ops(self) -> list[ir.Operation]:
        top = self.top.reverse
        return [inner for op in self.sweep if op.block == top for inner in walk.nested(op)]

    def scope_of(self, value: ir.Value) -> Scope | None:
        """Return the scope of a primal value that the reverse sweep cannot simply reuse."""
        scope = self.scopes.get(walk.block_of(value))
        return None if scope is self.top and self.combined else scope

    def is_primal(self, value: ir.Value) -> bool:
        """Whether the forward sweep has `value`. A pointer may be a shadow, so never counts."""
        if types.is_pointer(value.type):
            return False
        return walk.block_of(value) in self.scopes and value not in self.derivatives

    def offer_partials(self) -> None:
        """Move what the reverse sweep computes from primal values alone into the forward sweep.

        Saving such a value may be cheaper than saving its operands, as for the size of a tensor or
        the outcome of a comparison. Otherwise it is recomputed, at no cost, and this copy is dead.
        """
        undoing = {x.reverse: x for x in self.scopes.values() if x.reverse != x.forward}
        moved: dict[tuple[object, ...], ir.Operation] = {}
        for op in self.reverse_ops():
            scope = undoing.get(op.block)
            if op.name in ("tensor.dim", "memref.dim") and self.scope_of(op.operands[0]):
                axis = walk.constant_int(op.operands[1])
                if axis is not None:
                    with build.after_definition(op.operands[0]):
                        op.operands[1] = build.index(axis)
                        rewrite.move_here(op)
                    self.partials.add(op)
            elif (
                scope is not None
                and op != scope.anchor
                and len(op.results) == 1
                and not len(op.regions)
                and behaviour.is_pure(op)
                and not types.is_handle(op.result.type)
                and all(map(self.is_primal, op.operands))
            ):
                key = (scope.forward, op.name, op.result.type, *op.operands, *op.attributes.items())
                if (first := moved.setdefault(key, op)) != op:
                    op.result.replace_all_uses_with(first.result)
                op.move_before(walk.terminator(scope.forward))
                self.partials.add(op)

    def choose(self, wanted: Sequence[ir.Value], offers: Sequence[Snapshot] = ()) -> list[Snapshot]:
        """Decide what to save, and return the `offers` that pay.

        A value has two nodes: it is recomputed, and it is available. The node of a snapshot takes
        the place of the source for its members, which cost nothing more once it is paid for.
        """
        network = Network()
        nodes: dict[ir.Value, tuple[int, int]] = {}
        taken = {snapshot: network.node() for snapshot in offers}
        copies = {x.value: node for snapshot, node in taken.items() for x in snapshot.members}
        for snapshot, node in taken.items():
            network.connect(SOURCE, node, self.snapshots.cost(snapshot))
        leaves, self.saved, self.causes = copies.keys() - self.recomputed, set(), {}

        def operands(value: ir.Value) -> list[ir.Value]:
            return [] if self.obstacle(value) or value in leaves else self.ingredients(value)

        self.considered = post_order(wanted, operands)
        for value in self.considered:
            recomputed, available = nodes[value] = network.node(), network.node()
            weight, is_lost = self.weight(walk.block_of(value)), self.obstacle(value)
            cost = INFINITE if is_lost or value in leaves else self.recompute_cost(value) * weight
            network.connect(copies.get(value, SOURCE), recomputed, cost)
            network.connect(recomputed, available, costs.saving(value.type) * weight)
            for operand in operands(value):
                network.connect(nodes[operand][1], recomputed, INFINITE)
                if self.obstacle(operand) or operand in self.causes:
                    self.causes.setdefault(value, self.causes.get(operand, operand))
        for value in wanted:
            network.connect(nodes[value][1], SINK, INFINITE)
        side = network.sink_side()
        self.saved = {x for x, (made, had) in nodes.items() if had in side and made not in side}
        self.recomputed = {x for x, (made, _) in nodes.items() if made in side}
        return [snapshot for snapshot, node in taken.items() if node in side]

    def find_readers(self, wanted: Sequence[ir.Value]) -> bool:
        """Have costly values read from where the program left them, or from snapshots that pay.

        Return whether what to save must be chosen again.
        """
        worth: dict[ir.Operation, int] = {}
        for value in filter(_is_scalar, self.considered):
            op, weight = walk.definer(value), self.weight(walk.block_of(value))
            is_lost = value not in self.recomputed
            cost = costs.saving(value.type) if is_lost else self.recompute_cost(value)
            if op is not None and op.name == "memref.load" and self.obstacle(value):
                if self.lifetimes.knows(op, op.operands[0]):
                    worth[op] = cost * weight
            elif cost > costs.RELOAD and (store := self.store_of(value)) is not None:
                if self.can_reload(store):
                    with build.after(store):
                        load = buffers.load(store.operands[1], list(store.operands)[2:])
                    self.read_by(value, load.owner.operation)
                else:
                    worth[store] = cost * weight
        offers = self.snapshots.offer(worth)
        for snapshot in self.choose(wanted, offers) if offers else ():
            first = min((x.value for x in snapshot.members), key=lambda x: not self.obstacle(x))
            for value, reader in self.snapshots.take(snapshot, self.reason(first)).items():
                self.read_by(value, reader)
        return bool(offers or self.readers)

    def store_of(self, value: ir.Value) -> ir.Operation | None:
        """Return a store of `value` in its own block, which the derivative will keep."""
        stores = [
            op
            for op in walk.users(value)
            if op.name == "memref.store" and op.operands[0] == value
            if op.block == walk.block_of(value) and behaviour.UNNEEDED_MARK not in op.attributes
            if self.lifetimes.knows(op, op.operands[1])
        ]
        return max(stores, key=self.lifetimes.position, default=None)

    def can_reload(self, store: ir.Operation) -> bool:
        """Whether what `store` leaves lasts, and its place can be found without a tape."""
        value, buffer, *indices = store.operands
        place = [x for x in (buffer, *indices) if self.scope_of(x) is not None]
        needed = post_order(place, lambda x: [] if self.obstacle(x) else self.ingredients(x))
        if any(self.obstacle(x) or x in self.saved or x == value for x in needed):
            return False
        return self.lifetimes.obstacle(buffer, store, by_element=True) is None

    def read_by(self, value: ir.Value, reader: ir.Operation) -> None:
        self.readers[value], self.obstacles[value] = reader, None

    def finish(self) -> None:
        for reader in self.readers.values():
            reader.erase()
        with build.before(walk.terminator(self.top.reverse)):
            for tape in map(behaviour.viewed, self.tapes.buffers):
                if tape.owner.name == "memref.alloc":
                    buffers.free(tape)

    def source(self, value: ir.Value) -> ir.Operation | None:
        """Return the op that computes `value` again."""
        return self.readers.get(value) or walk.definer(value)

    def obstacle(self, value: ir.Value) -> str | None:
        if value not in self.obstacles:
            self.obstacles[value] = self.find_obstacle(value)
        return self.obstacles[value]

    def find_obstacle(self, value: ir.Value) -> str | None:
        op, block = walk.definer(value), walk.block_of(value)
        if value in self.scopes[block].known:
            return None
        if op is None:
            if block == self.top.forward:
                return "is an argument, which the reverse sweep is not given"
            return f"is carried by {describe(block.owner.operation)}"
        if op.name in behaviour.LOADS and not llvm.is_volatile(op):
            if op.operands[0] in self.tapes.buffers:
                return None
            return self.lifetimes.obstacle(op.operands[0], op, by_element=True)
        if len(op.regions) or op.name in costs.NEVER_REPEATED or not behaviour.is_pure(op):
            return f"comes from {describe(op)}, which is not run again"
        return None

    def recompute_cost(self, value: ir.Value) -> int:
        op = self.source(value)
        if op is None or op in self.partials or value in self.scopes[op.block].known:
            return 0
        return costs.repeating(op, value.type)

    def reason(self, value: ir.Value) -> str:
        """Return why `value` is saved, for a remark."""
        if copied := tape_remarks.take_reason(walk.definer(value)):
            return copied
        if obstacle := self.obstacles[value]:
            return f"it {obstacle}"
        if (cause := self.causes.get(value)) is None:
            return "computing it again would cost more"
        source = walk.definer(cause)
        is_load = source is not None and source.name in behaviour.LOADS
        what = f"{describe(source)}, whose value" if source and is_load else "a value that"
        return f"it depends on {what} {self.obstacles[cause]}"

    def weight(self, block: ir.Block) -> int:
        """Return a guess of how often `block` runs."""
        if block not in self.weights:
            owner, count = block.owner.operation, None
            if owner.name == "scf.for" and (count := Range.of(owner).static_count()) is None:
                most = self.tapes.most_iterations(owner)
                count = None if most is None else costs.guess(most)
            count = 1 if owner.name == "scf.if" else costs.UNKNOWN_COUNT if count is None else count
            self.weights[block] = min(max(count, 1) * self.weight(owner.block), 1 << 200)
        return self.weights[block]

    def ingredients(self, value: ir.Value) -> list[ir.Value]:
        """Return the values that recomputing `value` needs and that are not simply reused."""
        op = self.source(value)
        if op is None or value in self.saved or value in self.scopes[op.block].known:
            return []
        return [operand for operand in op.operands if self.scope_of(operand) is not None]

    def available(self, value: ir.Value) -> ir.Value:
        scope = self.scope_of(value)
        return value if scope is None else scope.known[value]

    def provide(self, value: ir.Value, user: ir.Operation) -> None:
        """Make `value` available in the reverse sweep, once, before its first user."""
        scope = self.scopes[walk.block_of(value)]
        if value in scope.known:
            return
        with build.before(walk.holder(user, scope.reverse)):
            if value in self.saved:
                scope.known[value] = self.save(value, scope)
                return
            op = self.source(value)
            assert op is not None
            copy = rewrite.clone(op, {operand: self.available(operand) for operand in op.operands})
        if op.name in behaviour.LOADS:
            self.lifetimes.keep(op.operands[0])
        position = 0 if value in self.readers else ir.OpResult(value).result_number
        scope.known[value] = copy.results[position]

    def save(self, value: ir.Value, scope: Scope) -> ir.Value:
        """Save `value` in the forward sweep, and build what restores it here."""
        type_, nest = value.type, self.tapes.nest(scope.forward)
        if nest is None or types.is_dynamic(type_) or not _fits_in_buffer(type_):
            return self.save_on_stack(value, scope)
        with build.before(walk.holder(scope.owner, self.top.forward)):
            tape = self.tapes.allocate(nest, types.shape(type_), types.element(type_), True)
        with build.after_definition(value):
            tape_remarks.mark(
                buffers.write(value, tape, self.tapes.place(nest)), self.reason(value)
            )
        loops = [self.scopes[walk.body(loop)] for loop in nest]
        ivs = [x.known[x.forward.arguments[0]] for x in loops]
        iterations = [x.iteration for x in loops if x.iteration is not None]
        return buffers.fetch(tape, self.tapes.layout(nest).place(ivs, iterations), type_)

    def save_on_stack(self, value: ir.Value, scope: Scope) -> ir.Value:
        stack = self.new_stack(value.type)
        with build.after_definition(value):
            push = buffers.push(stack.forward, value)
        tape_remarks.mark(push, self.reason(value))
        if self.combined:
            return buffers.pop(stack.reverse)
        # A recursive call in this block uses the same stack: push after it and pop before it.
        push.move_before(walk.terminator(scope.forward))
        with build.at_start(scope.reverse):
            return buffers.pop(stack.reverse)


def _is_scalar(value: ir.Value) -> bool:
    return _fits_in_buffer(value.type) and not types.is_tensor(value.type)


def _fits_in_buffer(type_: ir.Type) -> bool:
    kinds = (ir.FloatType, ir.IntegerType, ir.IndexType, ir.ComplexType, ir.VectorType)
    return not types.is_handle(type_) and isinstance(types.element(type_), kinds)
