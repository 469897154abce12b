"""Building what all kernels consist of: functions of row-major buffers, checks and loop nests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.ir import buffers, build, floats, types, walk
from enzyme_mlir.ir.addresses import Span
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.nn.options import Shape


def buffer_type(shape: Shape, dtype: str) -> ir.Type:
    return types.memref([types.DYNAMIC if x is None else x for x in shape], ir.Type.parse(dtype))


@contextmanager
def function(
    name: str, arguments: Sequence[ir.Type], *, public: bool = False, **rules: str
) -> Iterator[list[ir.Value]]:
    """Build the body of a function without results. `rules` names its derivative rules."""
    made = build.function(name, arguments, [])
    if public:
        del made.attributes["sym_visibility"]
    for kind, rule in rules.items():
        made.attributes[f"enzyme.{kind}"] = ir.FlatSymbolRefAttr.get(rule)
    with ir.InsertionPoint(walk.body(made)):
        yield list(walk.body(made).arguments)
        build.op("func.return")


def call(name: str, *operands: ir.Value) -> None:
    build.op("func.call", operands, attributes={"callee": ir.FlatSymbolRefAttr.get(name)})


@contextmanager
def ruled_function(name: str, arguments: Sequence[ir.Type]) -> Iterator[list[ir.Value]]:
    """Build a function that writes its first argument, and whose tape is its other arguments.

    It needs a rule `name.reverse`, which takes that tape and then the shadow of each argument.
    """
    with ir.InsertionPoint(
        walk.body(build.function(f"{name}.augmented", arguments, arguments[1:]))
    ):
        given = list(ir.InsertionPoint.current.block.arguments)
        call(name, *given)
        build.op("func.return", given[1:])
    rules = {"augmented_rule": f"{name}.augmented", "reverse_rule": f"{name}.reverse"}
    with function(name, arguments, public=False, **rules) as values:
        yield values


def require_equal(first: Sequence[Extent], second: Sequence[Extent], message: str) -> None:
    for a, b in zip(first, second, strict=True):
        if a != b:
            build.require(build.cmpi("eq", build.index(a), build.index(b)), message)


def require_apart(first: ir.Value, second: ir.Value, message: str, or_same: bool = False) -> None:
    sizes = (reduce(partial(build.arith, "muli"), build.dims(x), 1) for x in (first, second))
    a, b = (Span.between(x, build.index(0), build.index(next(sizes))) for x in (first, second))
    start, end = build.arith("maxui", a.start, b.start), build.arith("minui", a.end, b.end)
    is_right = build.cmpi("ule", end, start)
    if or_same:
        is_right = build.arith("ori", is_right, build.cmpi("eq", a.start, b.start))
    build.require(is_right, message)


@contextmanager
def scratch(extents: Sequence[Extent], element: ir.Type) -> Iterator[ir.Value]:
    """Allocate a buffer that lasts for the `with` block."""
    yield (buffer := buffers.allocate(extents, element))
    buffers.free(buffer)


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
    is_wider = floats.width(type_) > floats.width(number.type)
    return floats.convert("extf" if is_wider else "truncf", number, type_)


def widened(number: ir.Value) -> ir.Value:
    """Return a float in the type of its sums, where 16 bits would lose terms."""
    return as_float(number, ir.F32Type.get()) if floats.is_half(number.type) else number


def store(number: ir.Value, buffer: ir.Value, indices: Sequence[ir.Value]) -> None:
    """Store a float, rounded to the buffer's type."""
    buffers.write(as_float(number, types.element(buffer.type)), buffer, indices)
