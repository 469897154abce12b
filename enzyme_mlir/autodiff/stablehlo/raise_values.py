"""A function on values, of `arith`, `math`, `complex`, `tensor`, `linalg` and `scf`, in StableHLO.

A scalar becomes a tensor of rank 0, and an index an `i64`. In `arith` an op says whether its
operands have a sign, and in StableHLO their type does: a signless integer is signed. But `i1` is a
boolean, whose `add` is an or, so it is computed as a byte and then truncated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.registry import Table
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, hlo, linalg, rewrite, types, walk
from enzyme_mlir.ir.buffers import Slice

Raise = Callable[[ir.Operation, list[ir.Value], ir.Type], ir.Value]
"""Builds the result of an op from operands that are raised already, in the type given."""

RAISED: Table[Raise] = Table()


def _renamings(text: str, dialect: str = "arith") -> dict[str, str]:
    """Read words of the form `name=name in StableHLO`, or one name for both."""
    return {f"{dialect}.{x.partition('=')[0]}": x.rpartition("=")[2] for x in text.split()}


_SAME = {
    "arith": """addf=add subf=subtract mulf=multiply divf=divide remf=remainder negf=negate
        maximumf=maximum minimumf=minimum andi=and ori=or xori=xor bitcast=bitcast_convert""",
    "math": """absf=abs atan2 cbrt ceil cos=cosine exp=exponential floor log
        expm1=exponential_minus_one log1p=log_plus_one powf=power round=round_nearest_afz
        roundeven=round_nearest_even rsqrt sin=sine sqrt tan tanh isfinite=is_finite""",
    "complex": """add sub=subtract mul=multiply div=divide neg=negate abs re=real im=imag
        create=complex exp=exponential log sqrt sin=sine cos=cosine tanh pow=power""",
}
_IN_CHLO = "acos acosh asin asinh atan atanh cosh sinh erf erfc"
_FLOAT_DIRECTIONS = {1: "EQ", 2: "GT", 3: "GE", 4: "LT", 5: "LE"}

_SIGNED = _renamings("""addi=add subi=subtract muli=multiply divsi=divide ceildivsi=divide
    floordivsi=divide remsi=remainder maxsi=maximum minsi=minimum shli=shift_left
    shrsi=shift_right_arithmetic""") | {"math.absi": "abs"}
_UNSIGNED = _renamings("""divui=divide ceildivui=divide remui=remainder maxui=maximum minui=minimum
    shrui=shift_right_logical""")
_SUMS = ("arith.addf", "arith.addi", "complex.add")
_FROM_SIGNED = ("arith.extsi", "arith.index_cast", "arith.sitofp", "arith.trunci")
_FROM_UNSIGNED = ("arith.extui", "arith.index_castui", "arith.uitofp")


def raised_type(type_: ir.Type) -> ir.Type:
    element = types.element(type_)
    if isinstance(element, ir.IndexType):
        return types.tensor(types.shape(type_), types.integer(64))
    is_number = isinstance(type_, (ir.FloatType, ir.IntegerType, ir.ComplexType))
    return types.tensor([], type_) if is_number else type_


def _raise_op(op: ir.Operation) -> None:
    """Replace an op of `RAISED` whose operands are tensors."""
    if len(op.results) != 1:
        raise error_at(op, f"'{op.name}' needs exactly one result to become StableHLO")
    with build.before(op):
        value = RAISED[op.name](op, list(op.operands), raised_type(op.result.type))
    rewrite.replace(op, [value])


def _renamed(name: str) -> Raise:
    return lambda _, operands, type_: build.value(name, operands, type_)


for _dialect, _pairs in _SAME.items():
    RAISED.update({x: _renamed(f"stablehlo.{y}") for x, y in _renamings(_pairs, _dialect).items()})
RAISED.update({f"math.{name}": _renamed(f"chlo.{name}") for name in _IN_CHLO.split()})
RAISED["complex.conj"] = lambda _, operands, type_: hlo.conj(operands[0])


def _width(element: ir.Type) -> int:
    return ir.IntegerType(element).width


def _signed(x: ir.Value) -> ir.Value:
    if _width(hlo.element_type(x)) > 1:
        return x
    return hlo.apply("negate", hlo.convert(x, types.integer(8)))


def _unsigned(x: ir.Value) -> ir.Value:
    """Return the bits of `x` as a number of an unsigned type."""
    width = _width(hlo.element_type(x))
    if width == 1:
        return hlo.convert(x, ir.IntegerType.get_unsigned(8))
    return hlo.make("bitcast_convert", [x], None, ir.IntegerType.get_unsigned(width))


def _wrapped(x: ir.Value, element: ir.Type) -> ir.Value:
    """Convert a number to a signless type, which keeps its low bits if it is narrower."""
    if _width(element) == 1:
        x = hlo.apply("and", x, 1)
    return hlo.convert(x, element)


@RAISED(*_SIGNED, *_UNSIGNED)
def _integer_arithmetic(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    numbers = list(map(_signed if op.name in _SIGNED else _unsigned, operands))
    result = hlo.apply(_SIGNED.get(op.name) or _UNSIGNED[op.name], *numbers)
    if "ceildiv" in op.name or "floordiv" in op.name:
        result = _rounded(result, numbers[0], numbers[1], upwards="ceildiv" in op.name)
    return _wrapped(result, types.element(type_))


def _rounded(quotient: ir.Value, a: ir.Value, b: ir.Value, upwards: bool) -> ir.Value:
    """Round up or down the quotient of `a` and `b`, which has been rounded towards zero."""
    is_inexact = hlo.compare("NE", hlo.apply("remainder", a, b), 0)
    signs = [hlo.compare("LT", x, 0) for x in (a, b)]
    is_off = hlo.apply("and", is_inexact, hlo.compare("EQ" if upwards else "NE", *signs))
    return hlo.select(is_off, hlo.apply("add" if upwards else "subtract", quotient, 1), quotient)


@RAISED(*_FROM_SIGNED, *_FROM_UNSIGNED, "arith.fptosi", "arith.fptoui")
def _integer_cast(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    name, x, element = op.name, operands[0], types.element(type_)
    if name in _FROM_SIGNED:
        x = _signed(x)
    elif name in _FROM_UNSIGNED:
        x = _unsigned(x)
    else:
        kind = ir.IntegerType.get_unsigned if name == "arith.fptoui" else types.integer
        x = hlo.convert(x, kind(max(_width(element), 8)))
    return _wrapped(x, element) if isinstance(element, ir.IntegerType) else hlo.convert(x, element)


@RAISED("arith.cmpi")
def _compare_integers(op: ir.Operation, operands: list[ir.Value], _: ir.Type) -> ir.Value:
    predicate = build.predicate_of(op)
    if predicate not in ("eq", "ne"):
        operands = list(map(_signed if predicate[0] == "s" else _unsigned, operands))
    return hlo.compare(predicate[-2:].upper(), *operands)


@RAISED("arith.extf", "arith.truncf")
def _convert(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.convert(operands[0], types.element(type_))


@RAISED("arith.maxnumf", "arith.minnumf")
def _extreme_number(op: ir.Operation, operands: list[ir.Value], _: ir.Type) -> ir.Value:
    """These pass over a NaN, which StableHLO's `maximum` and `minimum` return."""
    a, b = (hlo.select(hlo.compare("NE", x, x), y, x) for x, y in (operands, operands[::-1]))
    return hlo.apply("maximum" if op.name == "arith.maxnumf" else "minimum", a, b)


@RAISED("arith.cmpf")
def _compare_floats(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    """Predicates 8 to 15 are the negations of 6 to 1, 7 and 0."""
    (a, b), predicate = operands, hlo.integer(op, "predicate")
    ordered = predicate if predicate < 8 else {14: 7, 15: 0}.get(predicate, 14 - predicate)
    if ordered in _FLOAT_DIRECTIONS:
        result = hlo.compare(_FLOAT_DIRECTIONS[ordered], a, b)
    elif ordered:
        sides = hlo.compare("LT", a, b), hlo.compare("GT" if ordered == 6 else "GE", a, b)
        result = hlo.apply("or", *sides)
    else:
        result = hlo.constant(0, type_)
    return result if predicate < 8 else hlo.apply("not", result)


@RAISED("complex.eq", "complex.neq")
def _compare_complex(op: ir.Operation, operands: list[ir.Value], _: ir.Type) -> ir.Value:
    return hlo.compare("EQ" if op.name == "complex.eq" else "NE", *operands)


@RAISED("arith.select")
def _select(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.select(*operands)


@RAISED("arith.constant", "complex.constant")
def _constant(op: ir.Operation, _: list[ir.Value], type_: ir.Type) -> ir.Value:
    number = op.attributes["value"]
    if isinstance(number, ir.ArrayAttr):
        return hlo.constant(complex(*(ir.FloatAttr(part).value for part in number)), type_)
    if isinstance(number, (ir.FloatAttr, ir.IntegerAttr, ir.BoolAttr)):
        return hlo.constant(number.value, type_)
    if number.type != type_:
        number = ir.Attribute.parse(f"{str(number).rpartition(' : ')[0]} : {type_}")
    return build.value("stablehlo.constant", [], type_, {"value": number})


@RAISED("tensor.empty", "ub.poison")
def _anything(op: ir.Operation, _: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.constant(0, type_)


@RAISED("enzyme.broadcast", "tensor.splat")
def _broadcast(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.broadcast_trailing(operands[0], types.shape(type_))


@RAISED("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape")
def _reshape(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.reshape(operands[0], types.shape(type_))


@RAISED("enzyme.concat", "tensor.from_elements")
def _stack(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    if len(operands) < 2:
        return hlo.reshape(operands[0], types.shape(type_)) if operands else hlo.constant(0, type_)
    rows = [hlo.reshape(x, [1, *hlo.shape(x)]) for x in operands]
    return hlo.reshape(hlo.concatenate(rows, 0), types.shape(type_))


@RAISED("enzyme.extract")
def _lane(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    lane = hlo.integer(op, "index")
    return hlo.reshape(hlo.along(operands[0], 0, slice(lane, lane + 1)), types.shape(type_))


@RAISED("tensor.extract")
def _extract(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    source, *indices = operands
    element = hlo.dynamic_slice(source, indices, [1] * len(indices)) if indices else source
    return hlo.reshape(element, [])


@RAISED("tensor.insert")
def _insert(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    single, target, *indices = operands
    return hlo.dynamic_update(target, hlo.reshape(single, [1] * len(indices)), indices)


@RAISED("tensor.extract_slice", "tensor.insert_slice")
def _slice(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    part, sizes = Slice.of(op), walk.integers(op, "static_sizes")
    if set(walk.integers(op, "static_strides")) - {1}:
        raise error_at(op, f"'{op.name}' needs strides of 1 to become StableHLO")
    starts = [hlo.scalar(x, types.integer(64)) if isinstance(x, int) else x for x in part.offsets]
    if op.name == "tensor.insert_slice":
        return hlo.dynamic_update(operands[1], hlo.reshape(operands[0], sizes), starts)
    return hlo.reshape(hlo.dynamic_slice(operands[0], starts, sizes), types.shape(type_))


@RAISED(linalg.GENERIC)
def _generic(op: ir.Operation, _: list[ir.Value], type_: ir.Type) -> ir.Value:
    """Run the body on whole tensors that span all the loops, then sum over the reducing ones."""
    loops = linalg.Generic(op)
    (output,), (previous,), (result,) = loops.outputs, loops.previous, loops.yields
    problem = f"only a map or a sum over whole axes can become StableHLO, not this '{op.name}'"
    if any(len(x.axes) != hlo.rank(x.value) for x in loops.operands):
        raise error_at(op, problem)
    extents = loops.static_trip_counts
    summed, body = hlo.others(loops.rank, output.axes), walk.ops(loops.body)[:-1]
    if summed:
        add = walk.definer(result)
        if add is None or add.name not in _SUMS or walk.users(previous) != [add]:
            raise error_at(op, problem)
        body, result = [x for x in body if x != add], next(x for x in add.operands if x != previous)
    pairs = zip(loops.arguments, loops.operands, strict=True)
    wide = {single: hlo.broadcast(x.value, extents, x.axes) for single, x in pairs}

    def widened(value: ir.Value) -> ir.Value:
        return wide[value] if value in wide else hlo.broadcast(value, extents)

    for inner in body:
        if not _is_elementwise(inner):
            raise error_at(op, problem)
        kind = types.tensor(extents, types.element(raised_type(inner.result.type)))
        wide[inner.result] = RAISED[inner.name](inner, list(map(widened, inner.operands)), kind)
    plus = "xor" if hlo.element_type(output.value) == types.integer(1) else "add"
    whole = hlo.reduce(widened(result), summed, plus) if summed else widened(result)
    whole = hlo.transpose(whole, [sorted(output.axes).index(loop) for loop in output.axes])
    return hlo.apply(plus, output.value, whole) if summed else whole


def _is_elementwise(op: ir.Operation) -> bool:
    return op.name in RAISED and op.name.startswith(("arith.", "math.", "complex."))


def raise_tensor_ops(root: ir.Operation, *names: str) -> None:
    """Raise the ops with these names, or all elementwise ones, that are on static tensors alone."""
    for op in walk.nested(root):
        kinds = [value.type for value in [*op.operands, *op.results]]
        fits = all(
            raised_type(x) == x and types.is_tensor(x) and not types.is_dynamic(x) for x in kinds
        )
        if fits and (op.name in names if names else _is_elementwise(op)):
            _raise_op(op)


def raise_function(function: ir.Operation) -> None:
    with keeping_checkpoints(function):
        _raise_regions(function)
    rewrite.refresh_signature(function)


def _retype(values: Sequence[ir.Value]) -> None:
    for value in values:
        value.set_type(raised_type(value.type))


def _raise_regions(owner: ir.Operation) -> None:
    for block in walk.blocks(owner):
        _retype(list(block.arguments))
        for op in walk.ops(block):
            if op.name in RAISED:
                _raise_op(op)
                continue
            _raise_regions(op)
            _retype(list(op.results))
            if op.name in _STRUCTURED:
                with build.before(op):
                    rewrite.replace(op, _STRUCTURED[op.name](op))


def _raise_for(op: ir.Operation) -> list[ir.Value]:
    iterations = Range.of(op)

    def test(state: list[ir.Value]) -> list[ir.Value]:
        compared = [state[0], iterations.upper]
        return [hlo.compare("LT", *(map(_unsigned, compared) if iterations.unsigned else compared))]

    def body(state: list[ir.Value]) -> list[ir.Value]:
        carries = rewrite.move_block(walk.body(op), state)
        return [hlo.apply("add", state[0], iterations.step), *carries]

    return hlo.while_loop([iterations.lower, *list(op.operands)[3:]], test, body)[1:]


def _raise_while(op: ir.Operation) -> list[ir.Value]:
    """StableHLO's test yields nothing else, so the first region runs ahead of each iteration."""
    first, second = walk.blocks(op)

    def body(state: list[ir.Value]) -> list[ir.Value]:
        return rewrite.move_block(first, rewrite.move_block(second, state[1:]))

    return hlo.while_loop(rewrite.clone_block(first, list(op.operands)), lambda x: x[:1], body)[1:]


def _raise_if(op: ir.Operation) -> list[ir.Value]:
    made = build.op("stablehlo.if", list(op.operands), op.results.types, regions=2)
    for position, region in enumerate(op.regions):
        with ir.InsertionPoint(build.block(made, region=position)):
            yielded = rewrite.move_block(region.blocks[0], []) if len(region.blocks) else []
            build.op("stablehlo.return", yielded)
    return list(made.results)


_STRUCTURED = {"scf.for": _raise_for, "scf.while": _raise_while, "scf.if": _raise_if}
