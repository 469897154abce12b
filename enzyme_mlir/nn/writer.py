"""Writes the text of a function, op by op. Values are the names that they have in that text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int | None, ...]
Index = str | int

_FLOAT_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}
_BYTES = {**_FLOAT_BYTES, "i32": 4, "i64": 8, "index": 8}


def quoted(text: str) -> str:
    """Return a string literal in which no character of `text` has a meaning."""
    characters = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in text.encode()
    )
    return f'"{"".join(characters)}"'


def symbol(name: str) -> str:
    return f"@{quoted(name)}"


def listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def call_text(name: str, operands: Sequence[str], types: Sequence[str]) -> str:
    return f"func.call {symbol(name)}({listed(operands)}) : ({listed(types)}) -> ()"


class Scalar(NamedTuple):
    name: str
    type: str


@dataclass(frozen=True)
class Buffer:
    """A memref. Without `strides` it is row-major."""

    name: str
    shape: Shape
    element: str
    strides: tuple[int, ...] | None = None
    offset: int | None = 0

    @property
    def type(self) -> str:
        extents = "".join(f"{'?' if x is None else x}x" for x in self.shape)
        if self.strides is None:
            return f"memref<{extents}{self.element}>"
        layout = (
            f"strided<{list(self.strides)}, offset: {'?' if self.offset is None else self.offset}>"
        )
        return f"memref<{extents}{self.element}, {layout}>"


def _row_major(shape: Shape) -> tuple[int, ...]:
    """Return the strides for a shape in which only the first extent may be unknown."""
    return tuple(math.prod(x or 0 for x in shape[axis + 1 :]) for axis in range(len(shape)))


class Use(NamedTuple):
    """An operand of a `linalg.generic`, with an affine expression of the loops for each axis."""

    buffer: Buffer
    indices: Sequence[str]


class Function:
    """A function under construction. It returns nothing, but for the buffers in `results`."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Buffer | Scalar],
        *,
        is_public: bool = False,
        results: Sequence[Buffer] = (),
        attributes: str = "",
    ) -> None:
        self.name, self.arguments = name, arguments
        self._is_public, self._results, self._attributes = is_public, results, attributes
        self._constants: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._depth, self._count = 1, 0

    def text(self) -> str:
        parameters = listed([f"{x.name}: {x.type}" for x in self.arguments])
        head = f"func.func {'' if self._is_public else 'private '}{symbol(self.name)}({parameters})"
        end = "  return"
        if self._results:
            types = listed([x.type for x in self._results])
            head += f" -> ({types})"
            end += f" {listed([x.name for x in self._results])} : {types}"
        if self._attributes:
            head += f" attributes {{{self._attributes}}}"
        constants = [
            f"  {name} = arith.constant {literal} : {type_}"
            for (literal, type_), name in self._constants.items()
        ]
        return "\n".join([head + " {", *constants, *self._lines, end, "}", ""])

    def fresh(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def value(self, text: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def region(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    # Scalars

    def constant(self, number: float, type_: str) -> str:
        literal = f"{number:#.17g}" if type_ in _FLOAT_BYTES else str(number)
        if (literal, type_) not in self._constants:
            self._constants[literal, type_] = self.fresh()
        return self._constants[literal, type_]

    def index(self, value: Index) -> str:
        return self.constant(value, "index") if isinstance(value, int) else value

    def apply(self, op: str, type_: str, *operands: str) -> str:
        return self.value(f"{op} {listed(operands)} : {type_}")

    def on_indices(self, op: str, *operands: Index) -> str:
        return self.apply(op, "index", *map(self.index, operands))

    def convert(self, op: str, value: str, source: str, target: str) -> str:
        return value if source == target else self.value(f"{op} {value} : {source} to {target}")

    def to_float(self, index: str, type_: str) -> str:
        whole = self.convert("arith.index_cast", index, "index", "i64")
        return self.convert("arith.sitofp", whole, "i64", type_)

    def require(self, condition: str, message: str) -> None:
        self.line(f"cf.assert {condition}, {quoted(f'{self.name}: {message}')}")

    def call(self, name: str, *operands: Buffer) -> None:
        self.line(call_text(name, [x.name for x in operands], [x.type for x in operands]))

    # Buffers

    def extents(self, buffer: Buffer) -> list[Index]:
        return [
            self.apply("memref.dim", buffer.type, buffer.name, self.index(axis)) if x is None else x
            for axis, x in enumerate(buffer.shape)
        ]

    def require_equal(self, first: Sequence[Index], second: Sequence[Index], message: str) -> None:
        for a, b in zip(first, second, strict=True):
            if a != b:
                self.require(self.on_indices("arith.cmpi eq,", a, b), message)

    def require_apart(self, first: Buffer, second: Buffer, *, or_same: bool = False) -> None:
        (a, a_end), (b, b_end) = self._addresses(first), self._addresses(second)
        start, end = (
            self.on_indices("arith.maxui", a, b),
            self.on_indices("arith.minui", a_end, b_end),
        )
        is_right = self.on_indices("arith.cmpi ule,", end, start)
        if or_same:
            is_right = self.apply(
                "arith.ori", "i1", is_right, self.on_indices("arith.cmpi eq,", a, b)
            )
        self.require(is_right, f"{first.name[1:]} overlaps {second.name[1:]}")

    def _addresses(self, buffer: Buffer) -> tuple[str, str]:
        op = "memref.extract_aligned_pointer_as_index"
        start = self.value(f"{op} {buffer.name} : {buffer.type} -> index")
        size: Index = _BYTES[buffer.element]
        for extent in self.extents(buffer):
            size = self.on_indices("arith.muli", size, extent)
        return start, self.on_indices("arith.addi", start, size)

    def load(self, buffer: Buffer, place: Sequence[str]) -> str:
        return self.value(f"memref.load {buffer.name}[{listed(place)}] : {buffer.type}")

    def store(self, value: str, buffer: Buffer, place: Sequence[str]) -> None:
        self.line(f"memref.store {value}, {buffer.name}[{listed(place)}] : {buffer.type}")

    def update(self, op: str, buffer: Buffer, place: Sequence[str], value: str) -> None:
        """Combine an element, as the first operand of `op`, with `value`."""
        self.store(self.apply(op, buffer.element, self.load(buffer, place), value), buffer, place)

    def fill(self, buffer: Buffer, number: float) -> None:
        filler = f"{self.constant(number, buffer.element)} : {buffer.element}"
        self.line(f"linalg.fill ins({filler}) outs({buffer.name} : {buffer.type})")

    @contextmanager
    def scratch(self, extents: Sequence[Index], element: str) -> Iterator[Buffer]:
        """Allocate a buffer that lasts for the `with` block."""
        shape = tuple(x if isinstance(x, int) else None for x in extents)
        buffer = Buffer(self.fresh(), shape, element)
        dynamic = listed([x for x in extents if isinstance(x, str)])
        self.line(f"{buffer.name} = memref.alloc({dynamic}) : {buffer.type}")
        yield buffer
        self.line(f"memref.dealloc {buffer.name} : {buffer.type}")

    def row(self, buffer: Buffer, position: str) -> Buffer:
        """Return `buffer[position]`, whose extents must be static."""
        shape = buffer.shape[1:]
        view = Buffer(self.fresh(), shape, buffer.element, _row_major(shape), None)
        return self._subview(buffer, [position, *[0] * len(shape)], [1, *shape], view)

    def window(self, buffer: Buffer, corner: Sequence[int], shape: Sequence[int]) -> Buffer:
        """Return a box within a static, row-major buffer."""
        strides = _row_major(buffer.shape)
        offset = sum(x * y for x, y in zip(corner, strides, strict=True))
        view = Buffer(self.fresh(), tuple(shape), buffer.element, strides, offset)
        return self._subview(buffer, corner, shape, view)

    def _subview(
        self, buffer: Buffer, corner: Sequence[Index], sizes: Sequence[int | None], view: Buffer
    ) -> Buffer:
        box = f"{buffer.name}[{listed(corner)}] [{listed(sizes)}] {[1] * len(sizes)}"
        self.line(f"{view.name} = memref.subview {box} : {buffer.type} to {view.type}")
        return view

    def reshape(self, buffer: Buffer, shape: Sequence[int]) -> Buffer:
        """Return a view of a static, contiguous buffer with another shape."""
        flat, view = (
            Buffer(self.fresh(), x, buffer.element, buffer.strides and _row_major(x), buffer.offset)
            for x in ((math.prod(shape),), tuple(shape))
        )
        before, after = ([list(range(len(x.shape)))] for x in (buffer, view))
        collapse = f"memref.collapse_shape {buffer.name} {before}"
        self.line(f"{flat.name} = {collapse} : {buffer.type} into {flat.type}")
        expand = f"memref.expand_shape {flat.name} {after} output_shape {list(shape)}"
        self.line(f"{view.name} = {expand} : {flat.type} into {view.type}")
        return view

    # Loops

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[str]:
        iv = self.fresh()
        bounds = f"{self.index(start)} to {self.index(stop)} step {self.index(step)}"
        with self.region(f"scf.for {iv} = {bounds}"):
            yield iv

    @contextmanager
    def loops(self, extents: Sequence[Index], *, parallel: int = 0) -> Iterator[list[str]]:
        """Visit every place in row-major order, but for the first `parallel` axes."""
        with ExitStack() as stack:
            outer = extents[:parallel]
            ivs = [self.fresh() for _ in outer]
            if outer:
                zeros, stops, ones = (
                    listed([self.index(x) for x in bound])
                    for bound in ([0] * len(outer), outer, [1] * len(outer))
                )
                head = f"scf.parallel ({listed(ivs)}) = ({zeros}) to ({stops}) step ({ones})"
                stack.enter_context(self.region(head))
            yield ivs + [stack.enter_context(self.loop(0, x)) for x in extents[parallel:]]

    def fold(
        self,
        ranges: Sequence[tuple[Index, Index, Index]],
        inits: Sequence[Scalar],
        step: Callable[[list[str], list[str]], Sequence[str]],
    ) -> list[str]:
        """Carry values through nested loops. `step` takes the indices and the carries."""
        types = listed([x.type for x in inits])

        def nest(ivs: list[str], carries: list[str]) -> list[str]:
            if len(ivs) == len(ranges):
                return list(step(ivs, carries))
            start, stop, stride = map(self.index, ranges[len(ivs)])
            iv, results, names = self.fresh(), *([self.fresh() for _ in inits] for _ in "ab")
            pairs = listed([f"{x} = {y}" for x, y in zip(names, carries, strict=True)])
            head = f"scf.for {iv} = {start} to {stop} step {stride} iter_args({pairs})"
            with self.region(f"{listed(results)} = {head} -> ({types})"):
                self.line(f"scf.yield {listed(nest([*ivs, iv], names))} : {types}")
            return results

        return nest([], [x.name for x in inits])

    def generic(
        self, loops: Sequence[str], inputs: Sequence[Use], output: Use, body: Callable[..., str]
    ) -> None:
        """Write a `linalg.generic`. `body` takes an element of each operand, and gives the
        output's.
        """
        uses = [*inputs, output]
        maps = listed([f"affine_map<({listed(loops)}) -> ({listed(x.indices)})>" for x in uses])
        kinds = listed([quoted("parallel" if x in output.indices else "reduction") for x in loops])
        head = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        for keyword, group in (("ins", inputs), ("outs", [output])):
            if group:
                names, types = [x.buffer.name for x in group], [x.buffer.type for x in group]
                head += f" {keyword}({listed(names)} : {listed(types)})"
        elements = {self.fresh(): x.buffer.element for x in uses}
        with self.region(head):
            self.line(
                f"^cells({listed([f'{name}: {type_}' for name, type_ in elements.items()])}):"
            )
            self.line(f"linalg.yield {body(*elements)} : {output.buffer.element}")


def reverse_pair(
    name: str, output: Buffer, inputs: Sequence[Buffer]
) -> tuple[Function, Function, Function]:
    """Return a private function, an augmented pass that saves its inputs, and its reverse pass.

    The first and the last are empty. The last takes the inputs, and then `shadow` of each argument.
    """
    arguments = [output, *inputs]
    augmented = Function(f"{name}.augmented", arguments, results=inputs)
    augmented.call(name, *arguments)
    reverse = Function(f"{name}.reverse", [*inputs, *map(shadow, arguments)])
    rules = f"enzyme.augmented_rule = {symbol(augmented.name)}"
    rules += f", enzyme.reverse_rule = {symbol(reverse.name)}"
    return Function(name, arguments, attributes=rules), augmented, reverse


def shadow(buffer: Buffer) -> Buffer:
    return Buffer(f"%d{buffer.name[1:]}", buffer.shape, buffer.element)
