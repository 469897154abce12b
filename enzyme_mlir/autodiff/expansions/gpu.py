"""`gpu.launch`, as parallel loops that the transforms know.

A barrier means that all threads of a block finish what comes before it. So it ends one loop over
the threads and starts the next, and control flow that holds a barrier goes around such loops:

    gpu.launch {                  for block {
      %x = A                        for thread { x[thread] = A }
      scf.for {          ==>        scf.for {
        B(%x)                         for thread { B(x[thread]) }
        gpu.barrier                   for thread { C }
        C } }                       } }

The CUDA back end turns the loops back into blocks, threads and barriers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import BLOCKS_MARK, PARALLEL_MARK, STRUCTURED, controls, joins
from enzyme_mlir.autodiff import registry
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_MAX_THREADS = 1024
_QUERIES = ("gpu.block_id", "gpu.thread_id", "gpu.grid_dim", "gpu.block_dim")
"""In the order of the region's arguments, which has three for each."""


@registry.expansion("gpu.launch")
def _launch(_: Symbols, op: ir.Operation) -> bool:
    tokens, *sizes = walk.segments(op)
    if tokens or len(op.results) or any(sizes[6:]):
        problem = "async tokens, clusters or dynamic shared memory"
        raise error_at(op, f"a 'gpu.launch' with {problem} is not supported")
    known = (*_QUERIES, "gpu.global_id", "gpu.barrier", "gpu.terminator")
    for inner in walk.nested(op)[1:]:
        if len(inner.successors) or (inner.name.startswith("gpu.") and inner.name not in known):
            raise error_at(inner, f"'{inner.name}' is not supported inside a 'gpu.launch'")
    _forget_address_spaces(op)
    grid, block = [x[0] for x in sizes[:3]], [x[0] for x in sizes[3:6]]
    blocks, threads = build.product(grid), build.product(block)
    static = [walk.constant_int(extent) for extent in block]
    room = _MAX_THREADS if None in static else math.prod(x or 0 for x in static)
    message = f"a block has more than {_MAX_THREADS} threads"
    build.require(build.cmpi("ule", threads, _MAX_THREADS), message)
    attributions = list(walk.body(op).arguments)[12:]
    shared = ir.IntegerAttr(op.attributes.get("workgroup_attributions") or build.i64(0)).value

    def one_block(number: ir.Value) -> None:
        ids, memory = _unravel(number, grid), _allocate(op, attributions[:shared])

        def one_thread(thread: ir.Value) -> None:
            answers = [*ids, *_unravel(thread, block), *grid, *block]
            _answer_queries(op, answers)
            private = _allocate(op, attributions[shared:])
            rewrite.move_block(walk.body(op), [*answers, *memory, *private])

        loop = _parallel_loop(threads, one_thread)
        if _has_barrier(loop):
            _Fission(loop, room).run()

    _parallel_loop(blocks, one_block).attributes[BLOCKS_MARK] = ir.UnitAttr.get()
    op.erase()
    return True


def _parallel_loop(count: build.Extent, body: Callable[[ir.Value], None]) -> ir.Operation:
    loop = build.each(0, count, 1, body)
    loop.attributes[PARALLEL_MARK] = ir.UnitAttr.get()
    return loop


def _unravel(number: ir.Value, extents: Sequence[ir.Value]) -> list[ir.Value]:
    """Build x, y and z, of which x changes fastest. An axis of one is left out of the division."""
    ids, axes = [build.index(0)] * 3, [k for k in range(3) if walk.constant_int(extents[k]) != 1]
    for axis in axes[:-1]:
        ids[axis] = build.arith("remui", number, extents[axis])
        number = build.arith("divui", number, extents[axis])
    for axis in axes[-1:]:
        ids[axis] = number
    return ids


def _forget_address_spaces(launch: ir.Operation) -> None:
    for op in walk.nested(launch):
        for value in walk.defined(op):
            if isinstance(type_ := value.type, ir.MemRefType) and type_.memory_space is not None:
                value.set_type(ir.MemRefType.get(type_.shape, type_.element_type, type_.layout))
        if op.name == "func.call" and any(is_inside(x, launch) for x in op.operands):
            _refuse_spaced_call(op)


def _refuse_spaced_call(call: ir.Operation) -> None:
    module = next(op for op in walk.ancestors(call) if op.name == "builtin.module")
    callee = Symbols(module)[walk.text(call, "callee")]
    if list(walk.function_type(callee).inputs) != [x.type for x in call.operands]:
        raise error_at(call, "a call that is not inlined cannot take shared or private memory")


def _allocate(launch: ir.Operation, attributions: Sequence[ir.Value]) -> list[ir.Value]:
    if any(types.is_dynamic(x.type) or not types.has_identity_layout(x.type) for x in attributions):
        raise error_at(launch, "shared and private memory need a static shape and no layout")
    kinds = [(types.shape(x.type), types.element(x.type)) for x in attributions]
    return [buffers.allocate(shape, element, "memref.alloca") for shape, element in kinds]


def _answer_queries(launch: ir.Operation, answers: Sequence[ir.Value]) -> None:
    for op in walk.named(launch, *_QUERIES, "gpu.global_id"):
        axis = "xyz".index(str(op.attributes["dimension"])[-2])
        block, thread, _, size = answers[axis::3]
        if op.name == "gpu.global_id":
            answer = build.arith("addi", build.arith("muli", block, size), thread)
        else:
            answer = answers[3 * _QUERIES.index(op.name) + axis]
        rewrite.replace(op, [answer])


def _has_barrier(op: ir.Operation) -> bool:
    return bool(walk.named(op, "gpu.barrier"))


class _Fission:
    """Replaces a loop over threads that holds barriers by loops that hold none."""

    def __init__(self, loop: ir.Operation, room: int) -> None:
        self.loop, self.room = loop, room
        self.thread = walk.body(loop).arguments[0]
        self.uniform: rewrite.ValueMap = {}
        """The induction variables of the loops that hold barriers, which all threads share."""
        self.spilled: rewrite.ValueMap = {}
        self.repeated: set[ir.Value] = {self.thread}
        """The values that each phase computes again."""

    def run(self) -> None:
        for op in walk.nested(self.loop)[1:]:
            if op.name != "gpu.barrier" and _has_barrier(op):
                if op.name not in STRUCTURED:
                    raise error_at(op, f"a 'gpu.barrier' cannot be inside '{op.name}'")
                self._demote(op)
        with build.before(self.loop):
            self._phases(walk.body(self.loop))
        self.loop.erase()

    def _array(self, type_: ir.Type, at: ir.Operation) -> ir.Value:
        """Allocate room for one value of `type_` for each thread, which indexes it last."""
        if types.is_dynamic(type_):
            raise error_at(at, f"a thread cannot keep a {type_} across a 'gpu.barrier'")
        with build.at_start(self.loop.block):
            extents = [*types.shape(type_), self.room]
            return buffers.allocate(extents, types.element(type_), "memref.alloca")

    def _array_of_values(self, type_: ir.Type, at: ir.Operation) -> ir.Value:
        if types.is_handle(type_):
            raise error_at(at, f"a thread cannot keep this {type_} across a 'gpu.barrier'")
        return self._array(type_, at)

    def _demote(self, op: ir.Operation) -> None:
        """Pass through memory what `op` carries and returns, and leave those values unused."""
        for join in joins(op):
            type_ = join.targets[0].type
            array = self._array_of_values(type_, op)
            for target in join.targets:
                with build.after_definition(target):
                    target.replace_all_uses_with(buffers.fetch(array, [self.thread], type_))
            for use in join.sources:
                with build.before(use.op):
                    buffers.write(use.value, array, [self.thread])
                    use.op.operands[use.position] = build.value("ub.poison", [], type_)

    def _phases(self, block: ir.Block) -> list[ir.Value]:
        for op in walk.ops(block):
            if op.name == "memref.alloca":
                self._widen(op)
        run: list[ir.Operation] = []
        for op in walk.ops(block)[:-1]:
            if _has_barrier(op):
                self._phase(run)
                run = []
                self._control(op)
            else:
                run.append(op)
        self._phase(run)
        return []

    def _widen(self, alloca: ir.Operation) -> None:
        """Make a thread's own buffer outlast its phase, if loads and stores are all that use it."""
        users = walk.users(alloca.result)
        if types.is_dynamic(alloca.result.type) or not all(
            user.name in ("memref.load", "memref.store") for user in users
        ):
            return
        array = self._array(alloca.result.type, alloca)
        for user in users:
            operands = [array if x == alloca.result else x for x in user.operands]
            rewrite.rebuild(user, [*operands, self.thread])
        alloca.erase()

    def _control(self, op: ir.Operation) -> None:
        """Build control flow around phases. All threads agree on it, so thread 0 decides."""

        def decided() -> list[ir.Value]:
            values = {self.thread: build.index(0)}
            return [self._provide(x, values) for x in controls(op)]

        blocks = walk.blocks(op)
        with op.location:
            if op.name == "scf.for":
                lower, upper, step = decided()

                def body(iv: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
                    self.uniform[blocks[0].arguments[0]] = iv
                    return self._phases(blocks[0])

                made = build.for_loop(lower, upper, [], body, step)
                if "unsignedCmp" in op.attributes:
                    made.attributes["unsignedCmp"] = ir.UnitAttr.get()
            elif op.name == "scf.if":
                otherwise = (lambda: self._phases(blocks[1])) if blocks[1:] else list
                build.if_else(decided()[0], lambda: self._phases(blocks[0]), otherwise)
            elif op.name == "scf.while":

                def test(_: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
                    self._phases(blocks[0])
                    return decided()[0], []

                build.while_loop([], test, lambda _: self._phases(blocks[1]))

    def _is_local(self, value: ir.Value) -> bool:
        return is_inside(value, self.loop) and value not in self.uniform

    def _provide(self, value: ir.Value, values: rewrite.ValueMap) -> ir.Value:
        """Build here, for the thread in `values`, a value from an earlier phase."""

        def missing(found: Sequence[ir.Value]) -> list[ir.Value]:
            return [x for x in found if x not in values and self._is_local(x)]

        def inputs(x: ir.Value) -> list[ir.Value]:
            return [] if x in self.spilled else missing(list(x.owner.operands))

        values.update(self.uniform)
        for x in post_order(missing([value]), inputs):
            if x in self.spilled:
                values[x] = buffers.fetch(self.spilled[x], [values[self.thread]], x.type)
            else:
                rewrite.clone(x.owner.operation, values)
        return values.get(value, value)

    def _phase(self, ops: Sequence[ir.Operation]) -> None:
        members = {inner for op in ops for inner in walk.nested(op)}

        def body(thread: ir.Value) -> None:
            values = {self.thread: thread}
            for op in ops:
                for operand in walk.inputs(op):
                    self._provide(operand, values)
                rewrite.clone(op, values)
                is_cheap = not len(op.regions) and behaviour.is_pure(op)
                if is_cheap and all(x in self.repeated for x in op.operands if self._is_local(x)):
                    self.repeated.update(op.results)
                    continue
                for result in op.results:
                    if not members.issuperset(walk.users(result)):
                        self.spilled[result] = self._array_of_values(result.type, op)
                        buffers.write(values[result], self.spilled[result], [thread])

        if ops:
            _parallel_loop(self.loop.operands[1], body)
