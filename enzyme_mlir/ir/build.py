"""Building stock ops at the current insertion point and location.

Ops are made by name, so no dialect's Python module has to be imported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import types, walk

Attributes = Mapping[str, ir.Attribute]
Extent = int | ir.Value
"""A size, offset or stride: a number where it is static, and an index value otherwise."""

_INTEGER_PREDICATES = "eq ne slt sle sgt sge ult ule ugt uge".split()
_FLOAT_PREDICATES = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split()


@contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """Build just before `op`, at its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def after(op: ir.Operation) -> Iterator[None]:
    """Build just after `op`, at its location."""
    with ir.InsertionPoint.after(op), op.location:
        yield


@contextmanager
def at_start(block: ir.Block) -> Iterator[None]:
    """Build at the start of `block`, at the location of the op that holds it."""
    with ir.InsertionPoint.at_block_begin(block), block.owner.location:
        yield


@contextmanager
def after_definition(value: ir.Value) -> Iterator[None]:
    """Build at the first place where `value` exists."""
    source = walk.definer(value)
    with at_start(walk.block_of(value)) if source is None else after(source):
        yield


def error(message: str) -> Error:
    """Return an error at the current location."""
    location = ir.Location.current
    return Error(message, None if location is None else position_of(location))


def op(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    attributes: Attributes | None = None,
    regions: int = 0,
) -> ir.Operation:
    made = ir.Operation.create(
        name, list(results), list(operands), dict(attributes or {}), regions=regions
    )
    return made.operation


def value(
    name: str,
    operands: Sequence[ir.Value],
    result: ir.Type | None = None,
    attributes: Attributes | None = None,
) -> ir.Value:
    """Build an op with one result, which by default has the type of the first operand."""
    return op(name, operands, [operands[0].type if result is None else result], attributes).result


def block(owner: ir.Operation, arguments: Sequence[ir.Type] = (), region: int = 0) -> ir.Block:
    locations = [owner.location] * len(arguments)
    return owner.regions[region].blocks.append(*arguments, arg_locs=locations)


def i64(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(types.integer(64), number)


def i64s(numbers: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(list(numbers))


def segment_sizes(*sizes: int) -> dict[str, ir.Attribute]:
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(list(sizes))}


def split_extents(extents: Sequence[Extent]) -> tuple[list[int], list[ir.Value]]:
    """Return the static form of `extents`, with `DYNAMIC` for each value, and those values."""
    static = [extent if isinstance(extent, int) else types.DYNAMIC for extent in extents]
    return static, [extent for extent in extents if not isinstance(extent, int)]


def join_extents(static: Sequence[int], dynamic: Sequence[ir.Value]) -> list[Extent]:
    values = iter(dynamic)
    return [next(values) if extent == types.DYNAMIC else extent for extent in static]


def number_attribute(number: float, type_: ir.Type) -> ir.Attribute:
    if isinstance(type_, ir.FloatType):
        return ir.FloatAttr.get(type_, number)
    if isinstance(type_, ir.IntegerType) and type_.width > 64:  # Too wide for the bindings.
        return ir.Attribute.parse(f"{int(number)} : {type_}")
    return ir.IntegerAttr.get(type_, int(number))


def constant(number: complex, type_: ir.Type) -> ir.Value:
    """Build `number` as a scalar, or in every element of a vector or static tensor."""
    element = types.element_or_self(type_)
    if number == 0 and (types.is_aggregate(type_) or types.is_pointer(element)):
        return value("llvm.mlir.zero", [], type_)
    if isinstance(type_, ir.ComplexType):
        parts = [ir.FloatAttr.get(type_.element_type, x) for x in (number.real, number.imag)]
        return value("complex.constant", [], type_, {"value": ir.ArrayAttr.get(parts)})
    if isinstance(element, (ir.ComplexType, ir.VectorType)):
        return splat(constant(number, element), types.shape(type_))
    if isinstance(type_, ir.IntegerType) and not type_.is_signless:  # Which arith cannot hold.
        signless = constant(number, types.integer(type_.width))
        return value("builtin.unrealized_conversion_cast", [signless], type_)
    attribute = number_attribute(number.real, element)
    if element != type_:
        attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
    return value("arith.constant", [], type_, {"value": attribute})


def index(extent: Extent) -> ir.Value:
    return constant(extent, types.index()) if isinstance(extent, int) else extent


def dim(shaped: ir.Value, axis: int) -> Extent:
    extent = types.shape(shaped.type)[axis]
    if extent != types.DYNAMIC:
        return extent
    name = "memref.dim" if types.is_memref(shaped.type) else "tensor.dim"
    return value(name, [shaped, index(axis)], types.index())


def dims(shaped: ir.Value) -> list[Extent]:
    return [dim(shaped, axis) for axis in range(len(types.shape(shaped.type)))]


def splat(element: ir.Value, extents: Sequence[Extent]) -> ir.Value:
    static, dynamic = split_extents(extents)
    return value("tensor.splat", [element, *dynamic], types.tensor(static, element.type))


def empty(extents: Sequence[Extent], element: ir.Type) -> ir.Value:
    static, dynamic = split_extents(extents)
    return value("tensor.empty", dynamic, types.tensor(static, element))


def full_like(number: complex, like: ir.Value, type_: ir.Type | None = None) -> ir.Value:
    """Build `number` with the run-time shape of `like`, and its type unless `type_` is given."""
    type_ = like.type if type_ is None else type_
    if types.is_dynamic(type_):
        return splat(constant(number, types.element(type_)), dims(like))
    return constant(number, type_)


def _compare(name: str, predicate: int, a: ir.Value, b: ir.Value) -> ir.Value:
    result = types.with_element(a.type, types.integer(1))
    return value(name, [a, b], result, {"predicate": i64(predicate)})


def _typed(a: Extent, b: Extent) -> list[ir.Value]:
    """Build a number in the other operand's type, or as an index if both are numbers."""
    type_ = next((x.type for x in (a, b) if not isinstance(x, int)), types.index())
    return [constant(x, type_) if isinstance(x, int) else x for x in (a, b)]


def cmpi(predicate: str, a: Extent, b: Extent) -> ir.Value:
    return _compare("arith.cmpi", _INTEGER_PREDICATES.index(predicate), *_typed(a, b))


def predicate_of(comparison: ir.Operation) -> str:
    """Return that of an `arith.cmpi`, such as "slt"."""
    return _INTEGER_PREDICATES[ir.IntegerAttr(comparison.attributes["predicate"]).value]


def cmpf(predicate: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return _compare("arith.cmpf", _FLOAT_PREDICATES.index(predicate), a, b)


def select(condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return value("arith.select", [condition, a, b], a.type)


def arith(name: str, a: Extent, b: Extent) -> ir.Value:
    """Build the binary integer op `arith.<name>`. A number takes the other operand's type."""
    return value(f"arith.{name}", _typed(a, b))


def truth(holds: bool) -> ir.Value:
    return constant(holds, types.integer(1))


def all_of(conditions: Iterable[ir.Value]) -> ir.Value:
    found = list(conditions)
    return reduce(partial(arith, "andi"), found) if found else truth(True)


def any_of(conditions: Iterable[ir.Value]) -> ir.Value:
    found = list(conditions)
    return reduce(partial(arith, "ori"), found) if found else truth(False)


def add(a: Extent, b: Extent) -> Extent:
    """Add two indices, with no op where the result is known."""
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if isinstance(a, int) and a == 0:
        return b
    return a if isinstance(b, int) and b == 0 else arith("addi", a, b)


def multiply(a: Extent, b: Extent) -> Extent:
    if isinstance(a, int):
        a, b = b, a
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    if isinstance(b, int) and b in (0, 1):
        return a if b else 0
    return arith("muli", a, b)


def product(extents: Iterable[Extent]) -> Extent:
    first: Extent = 1
    return reduce(multiply, extents, first)


def cast_integer(number: ir.Value, type_: ir.Type, unsigned: bool = False) -> ir.Value:
    """Convert between `index` and an integer type."""
    if number.type == type_:
        return number
    return value("arith.index_castui" if unsigned else "arith.index_cast", [number], type_)


def require(condition: ir.Value, message: str) -> None:
    """Build a run-time check."""
    op("cf.assert", [condition], attributes={"msg": ir.StringAttr.get(message)})


def for_loop(
    lower: Extent,
    upper: Extent,
    inits: Sequence[ir.Value],
    body: Callable[[ir.Value, list[ir.Value]], Sequence[ir.Value]],
    step: Extent = 1,
) -> ir.Operation:
    """Build an `scf.for`. `body` maps the induction variable and the carries to the next ones."""
    bounds = [index(lower), index(upper), index(step)]
    carried = [init.type for init in inits]
    loop = op("scf.for", [*bounds, *inits], carried, regions=1)
    inside = block(loop, [bounds[0].type, *carried])
    with ir.InsertionPoint(inside):
        iv, *carries = inside.arguments
        op("scf.yield", body(iv, list(carries)))
    return loop


def each(
    first: Extent, end: Extent, step: Extent, body: Callable[[ir.Value], object]
) -> ir.Operation:
    """Build a loop without carries."""

    def iteration(iv: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
        body(iv)
        return []

    return for_loop(first, end, [], iteration, step)


def loop_nest(
    extents: Sequence[Extent],
    inits: Sequence[ir.Value],
    body: Callable[[list[ir.Value], list[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """Build a perfect nest of loops. `body` gets the induction variables and the carries."""
    if not extents:
        return list(body([], list(inits)))
    zero, one, *uppers = map(index, (0, 1, *extents))

    def level(ivs: list[ir.Value], carries: list[ir.Value]) -> Sequence[ir.Value]:
        if len(ivs) == len(uppers):
            return body(ivs, carries)
        upper = uppers[len(ivs)]
        loop = for_loop(zero, upper, carries, lambda i, c: level([*ivs, i], c), one)
        return list(loop.results)

    return list(level([], list(inits)))


def parallel_loop(extents: Sequence[Extent]) -> ir.Operation:
    """Build an `scf.parallel` from 0 by 1, whose body has only its terminator."""
    rank = len(extents)
    bounds = [*[index(0)] * rank, *map(index, extents), *[index(1)] * rank]
    loop = op("scf.parallel", bounds, (), segment_sizes(rank, rank, rank, 0), 1)
    with ir.InsertionPoint(block(loop, [types.index()] * rank)):
        op("scf.reduce")
    return loop


def while_loop(
    inits: Sequence[ir.Value],
    test: Callable[[list[ir.Value]], tuple[ir.Value, Sequence[ir.Value]]],
    body: Callable[[list[ir.Value]], Sequence[ir.Value]],
) -> ir.Operation:
    """Build an `scf.while`. `test` returns the condition and the values that `body` gets."""
    draft = op("scf.while", inits, regions=2)
    first = block(draft, [init.type for init in inits])
    with ir.InsertionPoint(first):
        condition, passed = test(list(first.arguments))
        op("scf.condition", [condition, *passed])
    loop = _with_results(draft, [x.type for x in passed])
    second = block(loop, [x.type for x in passed], 1)
    with ir.InsertionPoint(second):
        op("scf.yield", body(list(second.arguments)))
    return loop


def if_else(
    condition: ir.Value,
    then: Callable[[], Sequence[ir.Value]],
    otherwise: Callable[[], Sequence[ir.Value]] = list,
) -> ir.Operation:
    """Build an `scf.if`. Each branch returns what it yields."""
    draft = op("scf.if", [condition], regions=2)
    for region, branch in enumerate((then, otherwise)):
        with ir.InsertionPoint(block(draft, region=region)):
            yielded = branch()
            op("scf.yield", yielded)
    return _with_results(draft, [x.type for x in yielded])


def _with_results(draft: ir.Operation, results: Sequence[ir.Type]) -> ir.Operation:
    """Replace an op that was built without results, their types being unknown until now."""
    if not results:
        return draft
    made = op(draft.name, list(draft.operands), results, regions=len(draft.regions))
    move_regions(draft, made)
    draft.erase()
    return made


def move_regions(source: ir.Operation, target: ir.Operation) -> None:
    for old, new in zip(source.regions, target.regions, strict=True):
        for moved in list(old.blocks):
            moved.append_to(new)


def prototype(name: str, arguments: Sequence[ir.Type], results: Sequence[ir.Type]) -> ir.Operation:
    """Build a private function without a block."""
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(list(arguments), list(results))),
    }
    return op("func.func", attributes=attributes, regions=1)


def function(name: str, arguments: Sequence[ir.Type], results: Sequence[ir.Type]) -> ir.Operation:
    """Build a private function with an empty entry block."""
    made = prototype(name, arguments, results)
    block(made, arguments)
    return made


def call(
    callee: ir.Operation, operands: Sequence[ir.Value], results: Sequence[ir.Type] | None = None
) -> ir.Operation:
    """Build a call. Give `results` if the callee does not have its final type yet."""
    results = walk.function_type(callee).results if results is None else results
    reference = ir.FlatSymbolRefAttr.get(walk.symbol_name(callee))
    return op("func.call", operands, results, {"callee": reference})
