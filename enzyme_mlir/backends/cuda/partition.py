"""Dividing an entry between the host and the device.

The host keeps integers, checks of them, views, allocations, and the control flow that holds a grid
or lets a buffer escape. Each run of other ops becomes a grid of one iteration. What such a run
computes for later ops goes through a slot in device memory. Afterwards the host's only accesses to
memory are loads of integers and of handles.

    %y = math.exp %x                    scf.for 0 to 1 { store (math.exp %x), %slot[] }
    scf.for %i { ... %y ... }    ==>    scf.for %i { ... load %slot[] ... }
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.joins import STRUCTURED, joins
from enzyme_mlir.backends.cuda import host
from enzyme_mlir.codegen.grids import grid_bodies, movable_checks
from enzyme_mlir.codegen.grids.grid_loops import GRID, grid_loop, grid_loops
from enzyme_mlir.codegen.placement import release_of
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_HOST_ONLY = ("memref.alloc", "memref.alloca", "memref.dealloc")


def partition(entry: ir.Operation) -> set[ir.Operation]:
    """Leave grid loops that capture only numbers and buffers. Return those of one iteration."""
    # One value for each global, since a kernel takes its buffers to be distinct.
    located: dict[str, ir.Operation] = {}
    for op in walk.named(entry, "memref.get_global"):
        if (first := located.setdefault(walk.text(op, "name"), op)) != op:
            rewrite.replace(op, [first.result])
        elif op != (first := walk.ops(walk.body(entry))[0]):
            op.move_before(first)
    return _Partition(entry).run()


def _is_host_control(op: ir.Operation) -> bool:
    if op.name not in STRUCTURED or GRID in op.attributes:
        return False
    allocations = walk.named(op, "memref.alloc")
    paired = [release_of(allocation) for allocation in allocations]
    is_closed = all(paired) and len(paired) == len(walk.named(op, "memref.dealloc"))
    return bool(grid_loops(op) or not is_closed or behaviour.handles(op.results))


class _Partition:
    def __init__(self, function: ir.Operation) -> None:
        self.function = function
        self.entry = walk.body(function)
        self.known = set(self.entry.arguments)
        """The values that the host has without waiting for the device."""
        self.repeated: dict[ir.Operation, None] = {}
        """Pure ops on such values that the host cannot compute. Each kernel repeats them."""
        self.slots: dict[ir.Value, ir.Value] = {}
        """Where each value lies that the host has not waited for."""
        self.serial: set[ir.Operation] = set()

    def run(self) -> set[ir.Operation]:
        if not self._as_one_kernel():
            self._visit(self.entry)
        for loop in grid_loops(self.function):
            grid_bodies.sink(
                loop, lambda op: op in self.repeated or grid_bodies.is_view_or_constant(op)
            )
            for value in walk.captured(loop):
                if value in self.slots:
                    with build.at_start(walk.body(loop)):
                        rewrite.substitute(loop, {value: buffers.load(self.slots[value], [])})
        for op in reversed(self.repeated):
            op.erase()
        return self.serial

    def _as_one_kernel(self) -> bool:
        """Give one thread all the work of a function that has no grid, if its results allow."""
        *ops, end = walk.ops(self.entry)
        results = [walk.definer(result) for result in end.operands]
        if grid_loops(self.function) or any(x is None or len(x.operands) for x in results):
            return False
        kept = [op for op in ops if op in results or op.name == "memref.get_global"]
        for op in kept:
            op.move_before(end)
        self._close([op for op in ops if op not in kept], end)
        return True

    def _slot(self, type_: ir.Type) -> ir.Value:
        with build.at_start(self.entry):
            slot = buffers.allocate([], type_)
        self.known.add(slot)
        return slot

    def _visit(self, block: ir.Block) -> None:
        run: list[ir.Operation] = []
        released: list[ir.Operation] = []

        def flush(before: ir.Operation) -> None:
            self._close(run, before)
            for release in released:
                release.move_before(before)
            run.clear()
            released.clear()

        for op in [op for op in walk.ops(block) if _is_host_control(op)]:
            self._demote(op)
        *ops, end = walk.ops(block)
        for op in ops:
            is_ready = self.known.issuperset(op.operands)
            if GRID in op.attributes or _is_host_control(op):
                flush(op)
                self._fetch(op)
                self._enter(op)
            elif len(op.regions) and self._is_host_check(op):
                self._enter(movable_checks.spread_check(op) if op.name == "scf.for" else op)
            elif op.name == "memref.dealloc" and is_ready:
                released.append(op)
            elif host.can_run(op) and (is_ready or op.name in _HOST_ONLY):
                if not is_ready:
                    flush(op)
                    self._fetch(op)
                self.known.update(op.results)
            elif self._is_repeatable(op):
                self.repeated[op] = None
            else:
                run.append(op)
        flush(end)
        self._fetch(end)

    def _enter(self, op: ir.Operation) -> None:
        self.known.update(op.results)
        for inner in walk.blocks(op) if GRID not in op.attributes else ():
            self.known.update(inner.arguments)
            self._visit(inner)

    def _is_host_check(self, op: ir.Operation) -> bool:
        return movable_checks.is_check(op) and self.known.issuperset(walk.inputs(op))

    def _is_repeatable(self, op: ir.Operation) -> bool:
        if len(op.regions) or not behaviour.is_pure(op):
            return False
        if any(map(host.is_host_type, op.results.types)):
            return False
        return all(x in self.known or walk.definer(x) in self.repeated for x in op.operands)

    def _close(self, run: list[ir.Operation], before: ir.Operation) -> None:
        """Make a grid of one iteration from `run`, and store the values that outlive it."""
        if not run:
            return
        with ir.InsertionPoint(before), run[0].location:
            self.serial.add(loop := grid_loop(1, lambda _: None))
        for op in run:
            op.move_before(walk.terminator(walk.body(loop)))
        for value in (result for op in run for result in op.results):
            outside = [use for use in value.uses if loop not in walk.ancestors(use.owner.operation)]
            if not outside:
                continue
            slot = self._slot(value.type)
            with build.after(loop):
                loaded = buffers.load(slot, [])
            for user, position in [(use.owner, use.operand_number) for use in outside]:
                user.operands[position] = loaded
            with build.before(walk.terminator(walk.body(loop))):
                buffers.write(value, slot)
            if types.is_memref(value.type):
                self.known.add(loaded)
            else:
                self.slots[loaded] = slot

    def _fetch(self, op: ir.Operation) -> None:
        """Have the host wait for the operands of `op` that the device computes."""
        for operand in op.operands:
            if operand not in self.known:
                del self.slots[operand]
                self.known.add(operand)

    def _demote(self, op: ir.Operation) -> None:
        """Pass through memory the values that host control flow joins and the host cannot hold."""
        demoted = [join for join in joins(op) if not host.is_host_type(join.targets[0].type)]
        for join in demoted:
            slot = self._slot(join.targets[0].type)
            for target in join.targets:
                with build.after_definition(target):
                    target.replace_all_uses_with(buffers.load(slot, []))
                target.set_type(types.index())
            for use in join.sources:
                with build.before(use.op):
                    buffers.write(use.value, slot)
                    use.op.operands[use.position] = build.index(0)
