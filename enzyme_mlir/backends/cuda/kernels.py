"""From a grid loop to a kernel, and to the step that launches it."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import NOALIAS, Aliasing, is_noalias
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.backends.cpu.placement import release_of
from enzyme_mlir.backends.cuda import blocks, host, scratch, sums, threads
from enzyme_mlir.backends.cuda.grids import GRID
from enzyme_mlir.backends.cuda.partition import SERIAL
from enzyme_mlir.dialect.generated_ops import AtomicKind
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.launcher import plan
from enzyme_mlir.launcher.plan import Operand
from enzyme_mlir.transforms.prepare.normalize import mark_distinct

STOP = "enzyme_stop"
"""A function whose call stands for a return from the kernel, while control flow is structured."""

_THREADS = 128
_FIXED = 4
"""The parameters that every kernel has: trips, status, scratch and its size."""

Analyse = Callable[[ir.Operation], Aliasing]


class Kernel:
    """A function in the device's module, and the op that stands for its launch on the host."""

    def __init__(self, name: str, loop: ir.Operation, device: ir.Operation) -> None:
        captured = walk.captured(loop)
        self.name = name
        self._threads = self._trips_per_block = 1 if SERIAL in loop.attributes else _THREADS
        self._in_blocks = BLOCKS_MARK in loop.attributes
        self._counts = self._reports = False
        self._updated: list[ir.Value] = []
        self._captured = captured
        self._scratch: ir.Value | int = 0
        fixed = [types.index(), threads.pointer_type(), threads.pointer_type(), types.index()]
        with build.before(loop):
            self.launch = build.op("enzyme.launch", [loop.operands[1], *captured])
        with ir.InsertionPoint(walk.body(device)), loop.location:
            self.function = build.function(name, [*fixed, *(x.type for x in captured)], [])
            entry = walk.body(self.function)
            with ir.InsertionPoint(entry):
                loop.operands[0], loop.operands[2] = build.index(0), build.index(1)
                loop.operands[1] = entry.arguments[0]
                rewrite.move_here(loop)
                build.op("func.return")
        rewrite.substitute(loop, dict(zip(captured, list(entry.arguments)[_FIXED:], strict=True)))
        rewrite.discard(self.function, "sym_visibility")
        handles = [x for x in captured if types.is_handle(x.type)]
        is_distinct = all(map(_is_root, handles))
        mark_distinct(self.function, range(len(entry.arguments) if is_distinct else 0))
        self._shared = threads.SharedMemory(self.function)

    @property
    def _grid(self) -> ir.Operation:
        return next(op for op in walk.ops(walk.body(self.function)) if GRID in op.attributes)

    def spread(self, analyse: Analyse) -> None:
        """Give the trips to threads, or to blocks."""
        grid = self._grid
        count = (
            blocks.cooperate(analyse(self.function), grid, self._shared)
            if self._in_blocks
            else None
        )
        with build.before(grid):
            first, step = threads.query("block_id"), threads.query("grid_dim")
            if count is None:
                size = threads.query("block_dim")
                first = build.arith(
                    "addi", build.arith("muli", first, size), threads.query("thread_id")
                )
                step = build.arith("muli", step, size)
            else:
                self._threads, self._trips_per_block = count, 1
        grid.operands[0], grid.operands[2] = first, step

    def finish(self, analyse: Analyse, checks: list[Error]) -> None:
        """Lower what is left of memory and checks, once small buffers are on the stack."""
        facts = analyse(self.function)
        self._plan_scratch(facts)
        if walk.named(self.function, "memref.atomic_rmw", "memref.generic_atomic_rmw"):
            sums.drop_private_atomics(facts)
            if self._threads > 1:
                sums.stage_sums(analyse(self.function), self._grid, self._shared)
            facts = analyse(self.function)
        share = scratch.Share(*list(walk.body(self.function).arguments)[2:_FIXED])
        scratch.lower_allocations(
            facts, self._grid, share, self._threads > 1, lambda x: self._stop(plan.WANTED, x)
        )
        for op in walk.named(self.function, "cf.assert"):
            checks.append(error_at(op, walk.text(op, "msg")))
            with (
                build.before(op),
                build.at_start(walk.body(build.if_else(op.operands[0], list), 1)),
            ):
                self._stop(plan.FAILED, build.index(len(checks)))
            op.erase()
        self._take_words()

    def _stop(self, word: int, number: ir.Value) -> None:
        self._reports, i64 = True, types.integer(64)
        pointer = walk.body(self.function).arguments[1]
        status = threads.buffer_at(pointer, types.memref([2], i64), 0, [2, 1])
        operands = [build.cast_integer(number, i64), status, build.index(word)]
        build.op("memref.atomic_rmw", operands, [i64], {"kind": build.i64(AtomicKind.MAXU)})
        build.op("func.call", attributes={"callee": ir.FlatSymbolRefAttr.get(STOP)})

    def _plan_scratch(self, facts: Aliasing) -> None:
        """Have the host add up the sizes that it can know. Any other makes this kernel count."""
        arguments = list(walk.body(self.function).arguments)
        values: rewrite.ValueMap = dict(zip(arguments[_FIXED:], self._captured, strict=True))
        with build.before(self.launch):
            for op in scratch.allocations(self.function):
                is_known = all(_on_host(size, values) for size in op.operands)
                if is_known:
                    size = scratch.block_bytes(op, [values[x] for x in op.operands])
                    self._scratch = build.arith("addi", self._scratch, size)
                is_once = op.block == walk.body(self._grid)
                self._counts |= not (is_known and (is_once or release_of(op)))
        if not isinstance(self._scratch, int):
            self.launch = rewrite.rebuild(self.launch, [*self.launch.operands, self._scratch])
        effects = facts.effects(self.function)
        for memory in effects.writes if self._counts else ():
            if memory.arguments and any(map(memory.may_alias, effects.reads)):
                self._updated += [values[arguments[position]] for position in memory.arguments]
        if any(types.holds_handles(x.type) for x in self._updated):
            problem = "a GPU cannot give this loop's threads buffers of sizes that depend on data"
            raise error_at(self._grid, f"{problem}, as they also update a buffer of buffers")

    def _take_words(self) -> None:
        """Replace each parameter by words: a buffer by its base and what its type leaves open."""
        entry, i64 = walk.body(self.function), types.integer(64)
        old, marks = list(entry.arguments), list[dict[str, ir.Attribute]]()

        def word(type_: ir.Type = i64, is_alone: bool = False) -> ir.Value:
            marks.append({NOALIAS: ir.UnitAttr.get()} if is_alone else {})
            return entry.add_argument(type_, self.function.location)

        with build.at_start(entry):
            for position, argument in enumerate(old):
                type_ = argument.type
                if types.is_memref(type_):
                    # In a block, other threads change a buffer in ways that `noalias` rules out.
                    is_alone = is_noalias(self.function, position) and not self._in_blocks
                    pointer = word(threads.pointer_type(), is_alone)
                    given = [word() for number in _layout(type_) if number == types.DYNAMIC]
                    numbers = [build.cast_integer(x, types.index()) for x in given]
                    offset, *rest = build.join_extents(_layout(type_), numbers)
                    new = threads.buffer_at(pointer, type_, offset, rest)
                else:
                    new = word(type_) if types.is_pointer(type_) else _from_word(word(), type_)
                argument.replace_all_uses_with(new)
        for _ in old:
            entry.erase_argument(0)
        self.function.attributes["arg_attrs"] = ir.ArrayAttr.get([*map(ir.DictAttr.get, marks)])
        rewrite.refresh_signature(self.function)

    def translate(self, translator: host.Translator) -> None:
        words: list[Operand] = []
        for value in self._captured:
            if types.is_memref(value.type):
                base, *rest = translator.buffer(value).words
                pairs = zip(_layout(value.type), rest, strict=True)
                words += [base, *(word for number, word in pairs if number == types.DYNAMIC)]
            else:
                words.append(translator.word(value))
        updated = []
        for value in self._updated:
            span, size = translator.span(translator.buffer(value)), types.cell(value.type)
            updated.append(
                [translator.address(value), translator.compute("muli", span, host.cell_bytes(size))]
            )
        step = plan.Launch(
            kernel=self.name,
            trips=translator.word(self.launch.operands[0]),
            threads=self._threads,
            trips_per_block=self._trips_per_block,
            arguments=words,
            scratch=translator.word(self._scratch),
            counts=self._counts,
            reports=self._reports,
            updated=updated,
        )
        translator.steps.append(step)


def _is_root(buffer: ir.Value) -> bool:
    """Whether `buffer` is an argument, allocation or global, which no other such overlaps."""
    op = walk.definer(buffer)
    if op is None:
        return walk.block_of(buffer).owner.operation.name == "func.func"
    is_new = op.name in (*behaviour.ALLOCATIONS, "memref.get_global")
    return is_new and not types.holds_handles(buffer.type)


def _layout(type_: ir.Type) -> list[int]:
    strides, offset = types.layout(type_)
    return [offset, *types.shape(type_), *strides]


def _from_word(word: ir.Value, type_: ir.Type) -> ir.Value:
    if not isinstance(type_, (ir.FloatType, ir.IntegerType)):
        return build.cast_integer(word, type_)
    bits = (
        word
        if type_.width == 64
        else build.value("arith.trunci", [word], types.integer(type_.width))
    )
    if bits.type == type_:
        return bits
    is_float = isinstance(type_, ir.FloatType)
    return build.value(
        "arith.bitcast" if is_float else "builtin.unrealized_conversion_cast", [bits], type_
    )


def _on_host(value: ir.Value, values: rewrite.ValueMap) -> bool:
    """Compute here, into `values`, a value of a kernel, if the host can from its arguments."""
    op = walk.definer(value)
    if value in values or op is None or not (host.can_run(op) and behaviour.is_pure(op)):
        return value in values
    if op.name == "memref.get_global" or not all(_on_host(x, values) for x in op.operands):
        return False
    rewrite.clone(op, values)
    return True
