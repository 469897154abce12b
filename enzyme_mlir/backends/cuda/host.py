"""Translating what stays on the host into the steps of a plan.

An integer is one operand. A buffer is several: its base address, offset, extents and strides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.addresses import element_bytes
from enzyme_mlir.launcher import integers, plan
from enzyme_mlir.launcher.plan import Operand, Step

_RENAMED = {"index_cast": "trunci", "extsi": "trunci", "index_castui": "extui"}
_ON_BUFFERS = frozenset(
    f"memref.{name}"
    for name in "alloc alloca assume_alignment cast dealloc dim extract_aligned_pointer_as_index"
    " extract_strided_metadata get_global memory_space_cast reinterpret_cast transpose".split()
)


def is_integer(type_: ir.Type) -> bool:
    return isinstance(type_, ir.IndexType) or (
        isinstance(type_, ir.IntegerType) and type_.width in (1, 8, 16, 32, 64)
    )


def is_host_type(type_: ir.Type) -> bool:
    return is_integer(type_) or types.is_memref(type_)


def can_run(op: ir.Operation) -> bool:
    """Whether the host can run `op`, given its operands."""
    if op.name in _ON_BUFFERS or op.name == "cf.assert":
        return True
    if not all(is_host_type(x.type) for x in (*op.operands, *op.results)):
        return False
    dialect, _, name = op.name.partition(".")
    known = name in (*_RENAMED, "cmpi", "constant") or name in integers.OPERATIONS
    return (dialect == "arith" and known) or op.name == "ub.poison"


def _has_effects(op: ir.Operation) -> bool:
    """A kernel that takes no buffer may still fail a check."""
    is_pure = behaviour.is_pure(op) or op.name == "memref.load"
    return not is_pure or bool(walk.named(op, "func.call"))


def _bits(type_: ir.Type) -> int:
    return type_.width if isinstance(type_, ir.IntegerType) else 64


class Buffer(NamedTuple):
    base: Operand
    offset: Operand
    extents: Sequence[Operand]
    strides: Sequence[Operand]

    @staticmethod
    def of(words: Sequence[Operand]) -> Buffer:
        rank = len(words) // 2 - 1
        return Buffer(words[0], words[1], words[2 : 2 + rank], words[2 + rank :])

    @property
    def words(self) -> list[Operand]:
        return [self.base, self.offset, *self.extents, *self.strides]


class Translator:
    """Builds the steps of one entry. `launch` gives the step for a call of a kernel."""

    def __init__(
        self, checks: list[Error], launch: Callable[[Translator, ir.Operation], Step]
    ) -> None:
        self.steps: list[Step] = []
        self._checks, self._launch = checks, launch
        self._words: dict[ir.Value, Sequence[Operand]] = {}
        self._names = (f"r{number}" for number in itertools.count())

    def word(self, value: build.Extent) -> Operand:
        return value if isinstance(value, int) else self._words[value][0]

    def buffer(self, value: ir.Value) -> Buffer:
        return Buffer.of(self._words[value])

    def compute(self, operation: str, *operands: Operand, bits: int = 64) -> Operand:
        numbers = [x for x in operands if isinstance(x, int)]
        if len(numbers) == len(operands):
            return integers.compute(operation, bits, numbers)
        self.steps.append(plan.Compute(target := next(self._names), operation, bits, operands))
        return target

    def _span(self, buffer: Buffer) -> Operand:
        """Return how many elements lie from the first element of a buffer to its last."""
        span: Operand = 1
        for extent, stride in zip(buffer.extents, buffer.strides, strict=True):
            span = self.compute("addi", span, self._times(self.compute("subi", extent, 1), stride))
        for extent in buffer.extents:
            span = self._times(self.compute("minsi", extent, 1), span)
        return span

    def size(self, value: ir.Value) -> Operand:
        """Return how many bytes lie from the first element of a buffer to the end of its last."""
        return self._times(self._span(self.buffer(value)), element_bytes(types.element(value.type)))

    def address(self, value: ir.Value) -> Operand:
        """Return the address of the first element of a buffer."""
        buffer = self.buffer(value)
        distance = self._times(buffer.offset, element_bytes(types.element(value.type)))
        return buffer.base if distance == 0 else self.compute("addi", buffer.base, distance)

    def take(self, argument: ir.Value) -> list[str]:
        """Return the registers in which an entry gets an argument."""
        rank = len(types.shape(argument.type))
        self._words[argument] = names = [next(self._names) for _ in range(1 + 2 * rank)]
        if types.is_memref(argument.type):
            (strides, offset), base = types.layout(argument.type), names[0]
            offset = 0 if offset == types.DYNAMIC else offset
            size = element_bytes(types.element(argument.type))
            start = self.compute("subi", base, offset * size) if offset else base
            pairs = zip([*types.shape(argument.type), *strides], names[1:], strict=True)
            known = [name if number == types.DYNAMIC else number for number, name in pairs]
            self._words[argument] = [start, offset, *known]
        return names

    def block(self, block: ir.Block) -> list[Operand]:
        """Translate `block`, and return the operands of its terminator."""
        *ops, end = walk.ops(block)
        for op in ops:
            if _has_effects(op) or any(map(walk.is_used, op.results)):
                self._op(op)
        return self._flat(list(end.operands))

    def _flat(self, values: Sequence[ir.Value]) -> list[Operand]:
        return [word for value in values for word in self._words[value]]

    def _times(self, a: Operand, b: Operand) -> Operand:
        return b if a == 1 else a if b == 1 else self.compute("muli", a, b)

    def _registers(self, values: Sequence[ir.Value]) -> list[str]:
        """Give `values` registers of their own, and return them all."""
        names: list[str] = []
        for value in values:
            count = 2 + 2 * len(types.shape(value.type)) if types.is_memref(value.type) else 1
            self._words[value] = own = [next(self._names) for _ in range(count)]
            names += own
        return names

    @contextmanager
    def _nested(self) -> Iterator[list[Step]]:
        outer, self.steps = self.steps, []
        yield self.steps
        self.steps = outer

    def _move(self, targets: Sequence[str], sources: Sequence[Operand]) -> None:
        if targets:
            self.steps.append(plan.Move(targets, sources))

    def _op(self, op: ir.Operation) -> None:
        control = {"scf.for": self._for, "scf.while": self._while, "scf.if": self._if}
        if op.name in control:
            control[op.name](op)
        elif op.name == "func.call":
            self.steps.append(self._launch(self, op))
        elif op.name == "memref.load" and not len(op.operands[1:]):
            self._load(op)
        elif not can_run(op):
            raise error_at(op, f"the host cannot run '{op.name}'")
        elif op.name == "cf.assert":
            self._checks.append(error_at(op, walk.text(op, "msg")))
            self.steps.append(plan.Require(self.word(op.operands[0]), len(self._checks)))
        elif op.name == "memref.dealloc":
            self.steps.append(plan.Free(self.buffer(op.operands[0]).base))
        elif op.name == "memref.extract_strided_metadata":
            base, *rest = self._words[op.operands[0]]
            self._words.update(zip(op.results, [[base, 0], *([x] for x in rest)], strict=True))
        elif op.name.startswith("memref."):
            self._words[op.result] = self._on_buffer(op)
        else:
            self._words[op.result] = self._arithmetic(op)

    def _load(self, op: ir.Operation) -> None:
        names, is_buffer = self._registers([op.result]), types.is_memref(op.result.type)
        address = self.address(op.operands[0])
        # A descriptor starts with the allocation's address, which equals the base that follows.
        address = self.compute("addi", address, 8) if is_buffer else address
        self.steps.append(plan.Read(names, address, _bits(op.result.type)))

    def _arithmetic(self, op: ir.Operation) -> Sequence[Operand]:
        name, type_ = op.name.partition(".")[2], op.result.type
        if name == "poison":
            return [0] * len(self._registers([op.result]))
        if name == "constant":
            return [integers.signed(walk.constant_int(op.result) or 0, _bits(type_))]
        if name == "select":
            condition = self.word(op.operands[0])
            pairs = zip(self._words[op.operands[1]], self._words[op.operands[2]], strict=True)
            return [a if a == b else self.compute(name, condition, a, b) for a, b in pairs]
        operands, bits = self._flat(list(op.operands)), _bits(op.operands[0].type)
        name = _RENAMED.get(name, name)
        if name == "cmpi":
            name = build.predicate_of(op)
        elif name in ("trunci", "extui") and _bits(type_) <= bits:
            name, bits = "trunci", _bits(type_)
        return [self.compute(name, *operands, bits=bits)]

    def _on_buffer(self, op: ir.Operation) -> Sequence[Operand]:
        name = op.name.removeprefix("memref.")
        if name in ("alloc", "alloca", "get_global"):
            return self._new_buffer(op).words
        source = self.buffer(op.operands[0])
        if name == "extract_aligned_pointer_as_index":
            return [source.base]
        if name == "dim":
            extent, wanted = source.extents[0], self.word(op.operands[1])
            if isinstance(wanted, int):
                return [source.extents[wanted]]
            for axis, other in enumerate(source.extents):
                extent = self.compute("select", self.compute("eq", wanted, axis), other, extent)
            return [extent]
        if name == "reinterpret_cast":
            part = buffers.Slice.of(op)
            return [source.base, *map(self.word, (*part.offsets, *part.sizes, *part.strides))]
        if name == "transpose":
            axes = buffers.permutation_of(op)
            extents, strides = ([x[k] for k in axes] for x in (source.extents, source.strides))
            return source._replace(extents=extents, strides=strides).words
        return source.words

    def _new_buffer(self, op: ir.Operation) -> Buffer:
        type_, base = op.result.type, next(self._names)
        sizes, symbols = walk.segments(op) if op.name != "memref.get_global" else ([], [])
        extents = [*map(self.word, build.join_extents(types.shape(type_), sizes))]
        if types.has_identity_layout(type_):
            strides: list[Operand] = [1]
            for extent in reversed(extents[1:]):
                strides.insert(0, self._times(strides[0], extent))
            buffer, factors = Buffer(base, 0, extents, strides[: len(extents)]), extents
        else:
            layout = types.layout(type_)
            given = build.join_extents([layout.offset, *layout.strides], symbols)
            buffer = Buffer(base, self.word(given[0]), extents, [*map(self.word, given[1:])])
            factors = [self.compute("addi", buffer.offset, self._span(buffer))]
        if op.name == "memref.get_global":
            self.steps.append(plan.Locate(base, walk.text(op, "name")))
        else:
            self.steps.append(plan.Allocate(base, [element_bytes(types.element(type_)), *factors]))
        return buffer

    def _for(self, op: ir.Operation) -> None:
        lower, upper, step, *inits = self._flat(list(op.operands))
        arguments, bits = list(walk.body(op).arguments), _bits(op.operands[0].type)
        iv, *carries = self._registers(arguments)
        self._move([iv, *carries], [lower, *inits])
        with self._nested() as test:
            order = "ult" if "unsignedCmp" in op.attributes else "slt"
            condition = self.compute(order, iv, upper, bits=bits)
        with self._nested() as body:
            yielded = self.block(walk.body(op))
            following = self.compute("addi", iv, step, bits=bits)
            self._move([iv, *carries], [following, *yielded])
        self.steps.append(plan.While(test, condition, body))
        self._words.update(
            zip(op.results, map(self._words.__getitem__, arguments[1:]), strict=True)
        )

    def _while(self, op: ir.Operation) -> None:
        first, second = walk.blocks(op)
        carries, passed = (self._registers(list(x.arguments)) for x in (first, second))
        self._move(carries, self._flat(list(op.operands)))
        with self._nested() as test:
            condition, *values = self.block(first)
            self._move(passed, values)
        with self._nested() as body:
            self._move(carries, self.block(second))
        self.steps.append(plan.While(test, condition, body))
        self._words.update(zip(op.results, [self._words[x] for x in second.arguments], strict=True))

    def _if(self, op: ir.Operation) -> None:
        results, branches = self._registers(list(op.results)), []
        for region in op.regions:
            with self._nested() as steps:
                for block in region.blocks:
                    self._move(results, self.block(block))
            branches.append(steps)
        self.steps.append(plan.If(self.word(op.operands[0]), *branches))
