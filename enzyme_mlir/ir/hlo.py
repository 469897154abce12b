"""Building and reading StableHLO ops on tensors of static shape.

The dialect is not registered in these bindings, so nothing here is verified until it crosses to
jaxlib. An op with one region gets an empty second one, as it does when it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from mlir import ir

from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, types, walk

PREFIXES = ("stablehlo.", "chlo.", "sdy.")
"""How the names of StableHLO's ops start, and those of the dialects that come with it."""

SHARED_TIES = "enzyme.share_ties"
"""Marks an op whose derivative at a tie follows JAX's convention, and not upstream's."""
PROMISED = "enzyme.promised"
"""Marks a gather or a scatter whose transpose may take its indices to be in bounds."""

_EFFECTS = frozenset(
    """rng infeed outfeed send recv all_gather all_reduce all_to_all collective_broadcast
    collective_permute reduce_scatter sharding_group mesh""".split()
)

Operand = ir.Value | float
Body = Callable[[list[ir.Value]], Sequence[ir.Value]]


def is_hlo(op: ir.Operation) -> bool:
    return op.name.startswith(PREFIXES)


def holds_hlo(root: ir.Operation) -> bool:
    return bool(walk.prefixed(root, *PREFIXES))


def refuse_outside_xla(root: ir.Operation) -> None:
    for op in filter(is_hlo, walk.nested(root)):
        raise error_at(op, f"'{op.name}' can be compiled only by XLA, with the target 'xla'")


def is_static(op: ir.Operation) -> bool:
    """Whether all the tensors that `op` takes and makes have static shapes."""
    kinds = (value.type for value in [*op.operands, *op.results])
    return not any(types.is_dynamic(x) for x in kinds if not types.is_memref(x))


def custom_calls(root: ir.Operation, target: str) -> list[ir.Operation]:
    found = walk.named(root, "stablehlo.custom_call")
    return [op for op in found if walk.text(op, "call_target_name") == target]


def has_effects(op: ir.Operation) -> bool:
    """Whether a StableHLO op does more than compute its results from its operands."""
    name = op.name.partition(".")[2]
    return name in _EFFECTS or (name == "custom_call" and bool(integer(op, "has_side_effect")))


def shape(value: ir.Value) -> list[int]:
    return types.shape(value.type)


def rank(value: ir.Value) -> int:
    return len(shape(value))


def element_type(value: ir.Value) -> ir.Type:
    return types.element(value.type)


def is_complex(value: ir.Value) -> bool:
    return isinstance(element_type(value), ir.ComplexType)


def others(count: int, axes: Iterable[int]) -> list[int]:
    """Return the axes below `count` that are not among `axes`."""
    return sorted(set(range(count)).difference(axes))


def shifted(axes: Iterable[int]) -> list[int]:
    """Return where `axes` are once a leading one is added."""
    return [axis + 1 for axis in axes]


def integer(op: ir.Operation, name: str, default: int = 0) -> int:
    """Return an integer or boolean attribute."""
    attribute = op.attributes.get(name)
    return int(attribute.value) if isinstance(attribute, (ir.IntegerAttr, ir.BoolAttr)) else default


def keyword(op: ir.Operation, name: str) -> str:
    """Return `LT` for the attribute `#stablehlo<comparison_direction LT>`."""
    return str(op.attributes[name]).removesuffix(">").rpartition(" ")[2]


def keyword_attribute(kind: str, word: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#stablehlo<{kind} {word}>")


def number_in(value: ir.Value) -> float | None:
    """Return the real number that is in every element of `value`, if that is a constant."""
    op = walk.definer(value)
    while op is not None and op.name in ("stablehlo.broadcast_in_dim", "stablehlo.reshape"):
        op = walk.definer(op.operands[0])
    if op is None or op.name not in ("stablehlo.constant", "arith.constant") or is_complex(value):
        return None
    attribute = op.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
        number = attribute.get_splat_value().maybe_downcast()
        if isinstance(number, (ir.FloatAttr, ir.IntegerAttr, ir.BoolAttr)):
            return number.value
    return None


def make(
    name: str,
    operands: Sequence[ir.Value],
    extents: Sequence[int] | None = None,
    element: ir.Type | None = None,
    **attributes: ir.Attribute,
) -> ir.Value:
    """Build `stablehlo.<name>`. By default the result is like the first operand."""
    extents = shape(operands[0]) if extents is None else extents
    result = types.tensor(extents, element_type(operands[0]) if element is None else element)
    return build.value(f"stablehlo.{name}", operands, result, attributes)


def fill_region(op: ir.Operation, region: int, arguments: Sequence[ir.Type], body: Body) -> None:
    block = build.block(op, arguments, region)
    with ir.InsertionPoint(block):
        build.op("stablehlo.return", body(list(block.arguments)))


def while_loop(inits: Sequence[ir.Value], test: Body, body: Body) -> list[ir.Value]:
    kinds = [init.type for init in inits]
    loop = build.op("stablehlo.while", inits, kinds, regions=2)
    fill_region(loop, 0, kinds, test)
    fill_region(loop, 1, kinds, body)
    return list(loop.results)


def constant(number: complex, type_: ir.Type) -> ir.Value:
    element = types.element(type_)
    if isinstance(element, ir.ComplexType):
        part = types.tensor(types.shape(type_), element.element_type)
        return complex_of(constant(number.real, part), constant(number.imag, part))
    value = ir.DenseElementsAttr.get_splat(type_, build.number_attribute(number.real, element))
    return build.value("stablehlo.constant", [], type_, {"value": value})


def scalar(number: complex, element: ir.Type) -> ir.Value:
    return constant(number, types.tensor([], element))


def values(operands: Sequence[Operand]) -> list[ir.Value]:
    """Turn numbers into constants like the first operand that is a value."""
    like = next(x for x in operands if isinstance(x, ir.Value))
    return [x if isinstance(x, ir.Value) else constant(x, like.type) for x in operands]


def apply(name: str, *operands: Operand) -> ir.Value:
    """Build an elementwise op whose operands and result have one type."""
    return make(name, values(operands))


def compare(direction: str, a: Operand, b: Operand) -> ir.Value:
    attribute = keyword_attribute("comparison_direction", direction)
    return make("compare", values([a, b]), None, types.integer(1), comparison_direction=attribute)


def select(condition: ir.Value, a: Operand, b: Operand) -> ir.Value:
    chosen = values([a, b])
    condition = broadcast(condition, shape(chosen[0]), range(rank(condition)))
    return make("select", [condition, *chosen], None, element_type(chosen[0]))


def part(name: str, z: ir.Value) -> ir.Value:
    """Build the "real" or "imag" part, or the "abs", of real or complex numbers."""
    real = ir.ComplexType(element_type(z)).element_type if is_complex(z) else None
    return make(name, [z], None, real)


def complex_of(re: Operand, im: Operand) -> ir.Value:
    parts = values([re, im])
    return make("complex", parts, None, ir.ComplexType.get(element_type(parts[0])))


def conj(z: ir.Value) -> ir.Value:
    return complex_of(part("real", z), apply("negate", part("imag", z))) if is_complex(z) else z


def convert(x: ir.Value, element: ir.Type) -> ir.Value:
    """Convert between any element types. A real type gets the real part of a complex number."""
    if is_complex(x) and not isinstance(element, ir.ComplexType):
        x = part("real", x)
    return x if element_type(x) == element else make("convert", [x], None, element)


def iota(extents: Sequence[int], axis: int, element: ir.Type | None = None) -> ir.Value:
    element = types.integer(32) if element is None else element
    return make("iota", [], extents, element, iota_dimension=build.i64(axis))


def broadcast(x: ir.Value, extents: Sequence[int], axes: Iterable[int] = ()) -> ir.Value:
    """Repeat `x` to fill `extents`, in which its own axes are `axes`."""
    axes = list(axes)
    if shape(x) == list(extents) and axes == sorted(axes):
        return x
    return make("broadcast_in_dim", [x], extents, broadcast_dimensions=build.i64s(axes))


def broadcast_trailing(x: ir.Value, extents: Sequence[int]) -> ir.Value:
    """Broadcast as NumPy does."""
    return broadcast(x, extents, range(len(extents) - rank(x), len(extents)))


def reshape(x: ir.Value, extents: Sequence[int]) -> ir.Value:
    return x if shape(x) == list(extents) else make("reshape", [x], extents)


def transpose(x: ir.Value, order: Sequence[int]) -> ir.Value:
    """Make axis `order[i]` of `x` axis `i`."""
    if list(order) == sorted(order):
        return x
    extents = [shape(x)[axis] for axis in order]
    return make("transpose", [x], extents, permutation=build.i64s(order))


def untranspose(x: ir.Value, places: Sequence[int]) -> ir.Value:
    """Put the axes of `x` in the order of their `places`: the converse of `transpose`."""
    return transpose(x, sorted(range(len(places)), key=places.__getitem__))


def move_axis(x: ir.Value, source: int, target: int) -> ir.Value:
    order = others(rank(x), [source])
    order.insert(target, source)
    return transpose(x, order)


def reverse(x: ir.Value, axes: Sequence[int]) -> ir.Value:
    return make("reverse", [x], dimensions=build.i64s(axes)) if axes else x


def window(x: ir.Value, ranges: Sequence[range]) -> ir.Value:
    """Build the slice that has these positions along each axis."""
    if list(ranges) == list(map(range, shape(x))):
        return x
    ranges = [each or range(0) for each in ranges]
    return make(
        "slice",
        [x],
        list(map(len, ranges)),
        start_indices=build.i64s([each.start for each in ranges]),
        limit_indices=build.i64s([each[-1] + 1 if each else 0 for each in ranges]),
        strides=build.i64s([each.step for each in ranges]),
    )


def along(x: ir.Value, axis: int, positions: slice) -> ir.Value:
    """Slice one axis."""
    ranges = list(map(range, shape(x)))
    ranges[axis] = ranges[axis][positions]
    return window(x, ranges)


def dilated(extent: int, dilation: int) -> int:
    return max((extent - 1) * dilation + 1, 0)


def pad(x: ir.Value, filler: Operand, widths: Sequence[tuple[int, int, int]]) -> ir.Value:
    """Pad each axis before, after and between its elements."""
    if not any(map(any, widths)):
        return x
    pairs = zip(shape(x), widths, strict=True)
    extents = [low + dilated(extent, gap + 1) + high for extent, (low, high, gap) in pairs]
    low, high, gap = map(build.i64s, zip(*widths, strict=True))
    filler = filler if isinstance(filler, ir.Value) else scalar(filler, element_type(x))
    attributes = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": gap}
    return make("pad", [x, filler], extents, None, **attributes)


def concatenate(parts: Sequence[ir.Value], axis: int) -> ir.Value:
    extents = shape(parts[0])
    extents[axis] = sum(shape(x)[axis] for x in parts)
    return make("concatenate", parts, extents, dimension=build.i64(axis))


def dynamic_slice(x: ir.Value, starts: Sequence[ir.Value], sizes: Sequence[int]) -> ir.Value:
    return make("dynamic_slice", [x, *starts], sizes, slice_sizes=build.i64s(sizes))


def dynamic_update(x: ir.Value, update: ir.Value, starts: Sequence[ir.Value]) -> ir.Value:
    return make("dynamic_update_slice", [x, update, *starts])


def combining(op: ir.Operation, region: int, name: str) -> ir.Value:
    """Give `op` a region that combines two elements as `combiner` names it. Return its result."""
    kinds = [types.tensor([], element_type(op.result))] * 2
    fill_region(op, region, kinds, lambda x: x[1:] if name == "second" else [apply(name, *x)])
    return op.result


def reduce(x: ir.Value, axes: Sequence[int], name: str = "add", start: Operand = 0) -> ir.Value:
    start = start if isinstance(start, ir.Value) else scalar(start, element_type(x))
    result = types.tensor([shape(x)[axis] for axis in others(rank(x), axes)], element_type(x))
    attributes = {"dimensions": build.i64s(axes)}
    return combining(build.op("stablehlo.reduce", [x, start], [result], attributes, 2), 0, name)


def combiner(op: ir.Operation, region: int = 0) -> str | None:
    """Return what a region does to its two arguments, if that is one op, or "second"."""
    block = walk.body(op, region)
    arguments, (*inner, end) = list(block.arguments), walk.ops(block)
    if len(arguments) != 2 or element_type(arguments[0]) != element_type(op.operands[0]):
        return None
    if end.operands[0] == arguments[1]:
        return "second"
    if len(inner) != 1 or list(inner[0].results) != list(end.operands):
        return None
    name, operands = inner[0].name.removeprefix("stablehlo."), list(inner[0].operands)
    commutes = name in ("add", "multiply", "maximum", "minimum")
    return name if operands == arguments or (commutes and operands == arguments[::-1]) else None
