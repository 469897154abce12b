"""The loop nests and the arithmetic of which the bodies of kernels consist."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from mlir import ir

from enzyme_mlir.ir import buffers, build, floats, types, walk
from enzyme_mlir.ir.build import Extent


def inside(op: ir.Operation) -> ir.InsertionPoint:
    return ir.InsertionPoint.at_block_terminator(walk.body(op))


@contextmanager
def loop(lower: Extent, upper: Extent, step: Extent = 1) -> Iterator[ir.Value]:
    with inside(made := build.for_loop(lower, upper, [], lambda *_: [], step)):
        yield walk.body(made).arguments[0]


@contextmanager
def loops(extents: Sequence[Extent], *, parallel: int = 0) -> Iterator[list[ir.Value]]:
    """Visit every element in row-major order, but for the first `parallel` axes."""
    with ExitStack() as stack:
        ivs: list[ir.Value] = []
        if extents[:parallel]:
            stack.enter_context(inside(outer := build.parallel_loop(extents[:parallel])))
            ivs += walk.body(outer).arguments
        yield ivs + [stack.enter_context(loop(0, x)) for x in extents[parallel:]]


def arithmetic(name: str, a: ir.Value, b: ir.Value | float, flags: str = "none") -> ir.Value:
    """Build `arith.<name>` on floats."""
    b = b if isinstance(b, ir.Value) else build.constant(b, a.type)
    fastmath = ir.Attribute.parse(f"#arith.fastmath<{flags}>")
    return build.value(f"arith.{name}", [a, b], attributes={"fastmath": fastmath})


def as_float(number: ir.Value, type_: ir.Type) -> ir.Value:
    """Convert an index or a float."""
    if number.type == types.index():
        return build.value("arith.sitofp", [build.cast_integer(number, types.integer(64))], type_)
    return floats.resize(number, type_)


def widened(number: ir.Value) -> ir.Value:
    """Return a float in the type of its sums, where 16 bits would lose terms."""
    return as_float(number, ir.F32Type.get()) if floats.is_half(number.type) else number


def store(number: ir.Value, buffer: ir.Value, indices: Sequence[ir.Value]) -> None:
    """Store a float, rounded to the buffer's type."""
    buffers.write(as_float(number, types.element(buffer.type)), buffer, indices)


def copy(source: ir.Value, target: ir.Value) -> None:
    with loops(build.dims(source), parallel=1) as at:
        store(buffers.load(source, at), target, at)


def linear_index(indices: Sequence[ir.Value], extents: Sequence[Extent]) -> ir.Value:
    """Return the row-major position of an element."""
    position: Extent = 0
    for index, extent in zip(indices, extents, strict=True):
        position = build.add(build.multiply(position, extent), index)
    return build.index(position)
