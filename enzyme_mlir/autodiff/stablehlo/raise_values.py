"""Ops without effects, of `arith`, `math`, `complex`, `tensor`, `linalg` and ours, in StableHLO.

A scalar becomes a tensor of rank 0, and an index an `i64`.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.autodiff.stablehlo import raise_integers
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, hlo, linalg, rewrite, types, walk
from enzyme_mlir.ir.buffers import Slice

Raise = Callable[[ir.Operation, list[ir.Value], ir.Type], ir.Value]
"""Builds the result of an op from operands that are raised already, in the type given."""

RAISED: dict[str, Raise] = {}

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


def raised_type(type_: ir.Type) -> ir.Type:
    element = types.element(type_)
    if isinstance(element, ir.IndexType):
        return types.tensor(types.shape(type_), types.integer(64))
    is_number = isinstance(type_, (ir.FloatType, ir.IntegerType, ir.ComplexType))
    return types.tensor([], type_) if is_number else type_


def raise_op(op: ir.Operation) -> None:
    """Replace an op of `RAISED` whose operands are tensors."""
    if len(op.results) != 1:
        raise error_at(op, f"'{op.name}' needs exactly one result to become StableHLO")
    with build.before(op):
        value = RAISED[op.name](op, list(op.operands), raised_type(op.result.type))
    rewrite.replace(op, [value])


def _raises(names: str) -> Callable[[Raise], Raise]:
    def add(function: Raise) -> Raise:
        RAISED.update(dict.fromkeys(names.split(), function))
        return function

    return add


def _renamed(name: str) -> Raise:
    return lambda _, operands, type_: build.value(name, operands, type_)


for _dialect, _pairs in _SAME.items():
    for _old, _, _new in (pair.partition("=") for pair in _pairs.split()):
        RAISED[f"{_dialect}.{_old}"] = _renamed(f"stablehlo.{_new or _old}")
RAISED.update({f"math.{name}": _renamed(f"chlo.{name}") for name in _IN_CHLO.split()})
RAISED["complex.conj"] = lambda _, operands, type_: hlo.conj(operands[0])


@_raises(" ".join(raise_integers.ARITHMETIC))
def _integer_arithmetic(op: ir.Operation, operands: list[ir.Value], _: ir.Type) -> ir.Value:
    return raise_integers.arithmetic(op.name, operands)


@_raises(" ".join(raise_integers.CASTS))
def _integer_cast(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return raise_integers.cast(op.name, operands[0], types.element(type_))


@_raises("arith.cmpi")
def _compare_integers(op: ir.Operation, operands: list[ir.Value], _: ir.Type) -> ir.Value:
    return raise_integers.compare(hlo.integer(op, "predicate"), *operands)


@_raises("arith.extf arith.truncf")
def _convert(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.convert(operands[0], types.element(type_))


@_raises("arith.maxnumf arith.minnumf")
def _extreme_number(op: ir.Operation, operands: list[ir.Value], _: ir.Type) -> ir.Value:
    """These pass over a NaN, which StableHLO's `maximum` and `minimum` return."""
    a, b = (hlo.select(hlo.compare("NE", x, x), y, x) for x, y in (operands, operands[::-1]))
    return hlo.apply("maximum" if op.name == "arith.maxnumf" else "minimum", a, b)


@_raises("arith.cmpf")
def _compare_floats(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    """Predicates 8 to 15 are the negations of 6 to 1, 7 and 0."""
    (a, b), predicate = operands, hlo.integer(op, "predicate")
    ordered = predicate if predicate < 8 else {14: 7, 15: 0}.get(predicate, 14 - predicate)
    if ordered in _FLOAT_DIRECTIONS:
        result = hlo.compare(_FLOAT_DIRECTIONS[ordered], a, b)
    elif ordered:
        result = hlo.apply(
            "or", hlo.compare("LT", a, b), hlo.compare("GT" if ordered == 6 else "GE", a, b)
        )
    else:
        result = hlo.constant(0, type_)
    return result if predicate < 8 else hlo.apply("not", result)


@_raises("complex.eq complex.neq")
def _compare_complex(op: ir.Operation, operands: list[ir.Value], _: ir.Type) -> ir.Value:
    return hlo.compare("EQ" if op.name == "complex.eq" else "NE", *operands)


@_raises("arith.select")
def _select(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.select(*operands)


@_raises("arith.constant complex.constant")
def _constant(op: ir.Operation, _: list[ir.Value], type_: ir.Type) -> ir.Value:
    number = op.attributes["value"]
    if isinstance(number, ir.ArrayAttr):
        return hlo.constant(complex(*(ir.FloatAttr(part).value for part in number)), type_)
    if isinstance(number, (ir.FloatAttr, ir.IntegerAttr, ir.BoolAttr)):
        return hlo.constant(number.value, type_)
    if number.type != type_:
        number = ir.Attribute.parse(f"{str(number).rpartition(' : ')[0]} : {type_}")
    return build.value("stablehlo.constant", [], type_, {"value": number})


@_raises("tensor.empty ub.poison")
def _anything(op: ir.Operation, _: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.constant(0, type_)


@_raises("enzyme.broadcast tensor.splat")
def _broadcast(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    extents = types.shape(type_)
    return hlo.broadcast(
        operands[0], extents, range(len(extents))[len(extents) - hlo.rank(operands[0]) :]
    )


@_raises("tensor.cast tensor.collapse_shape tensor.expand_shape")
def _reshape(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    return hlo.reshape(operands[0], types.shape(type_))


@_raises("enzyme.concat tensor.from_elements")
def _stack(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    if len(operands) < 2:
        return hlo.reshape(operands[0], types.shape(type_)) if operands else hlo.constant(0, type_)
    rows = [hlo.reshape(x, [1, *hlo.shape(x)]) for x in operands]
    return hlo.reshape(hlo.concatenate(rows, 0), types.shape(type_))


@_raises("enzyme.extract")
def _lane(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    lane = hlo.integer(op, "index")
    return hlo.reshape(hlo.along(operands[0], 0, slice(lane, lane + 1)), types.shape(type_))


@_raises("tensor.extract")
def _extract(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    source, *indices = operands
    return (
        hlo.reshape(hlo.dynamic_slice(source, indices, [1] * len(indices)), [])
        if indices
        else source
    )


@_raises("tensor.insert")
def _insert(_: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    single, target, *indices = operands
    return hlo.dynamic_update(target, hlo.reshape(single, [1] * len(indices)), indices)


@_raises("tensor.extract_slice tensor.insert_slice")
def _slice(op: ir.Operation, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    part, sizes = Slice.of(op), walk.integers(op, "static_sizes")
    if set(walk.integers(op, "static_strides")) - {1}:
        raise error_at(op, f"'{op.name}' needs strides of 1 to become StableHLO")
    starts = [hlo.scalar(x, types.integer(64)) if isinstance(x, int) else x for x in part.offsets]
    if op.name == "tensor.insert_slice":
        return hlo.dynamic_update(operands[1], hlo.reshape(operands[0], sizes), starts)
    return hlo.reshape(hlo.dynamic_slice(operands[0], starts, sizes), types.shape(type_))


@_raises(linalg.GENERIC)
def _generic(op: ir.Operation, _: list[ir.Value], type_: ir.Type) -> ir.Value:
    """Run the body on whole tensors that span all the loops, then sum over the reducing ones."""
    loops = linalg.Generic(op)
    (output,), (previous,), (result,) = loops.outputs, loops.previous, loops.yields
    refusal = error_at(
        op, f"only a map or a sum over whole axes can become StableHLO, not this '{op.name}'"
    )
    if any(len(x.axes) != hlo.rank(x.value) for x in loops.operands):
        raise refusal
    spans = {
        loop: hlo.shape(x.value)[axis] for x in loops.operands for loop, axis in x.axes.items()
    }
    extents = [spans[loop] for loop in range(loops.rank)]
    summed, body = hlo.others(loops.rank, output.axes), walk.ops(loops.body)[:-1]
    if summed:
        add = walk.definer(result)
        if (
            add is None
            or not add.name.endswith(("addf", "addi", "add"))
            or walk.users(previous) != [add]
        ):
            raise refusal
        body, result = [x for x in body if x != add], next(x for x in add.operands if x != previous)
    pairs = zip(loops.arguments, loops.operands, strict=True)
    wide = {single: hlo.broadcast(x.value, extents, x.axes) for single, x in pairs}

    def widened(value: ir.Value) -> ir.Value:
        return wide[value] if value in wide else hlo.broadcast(value, extents)

    for inner in body:
        if not is_elementwise(inner):
            raise refusal
        kind = types.tensor(extents, types.element(raised_type(inner.result.type)))
        wide[inner.result] = RAISED[inner.name](inner, list(map(widened, inner.operands)), kind)
    plus = "xor" if hlo.element_type(output.value) == types.integer(1) else "add"
    whole = hlo.reduce(widened(result), summed, plus) if summed else widened(result)
    whole = hlo.transpose(whole, [sorted(output.axes).index(loop) for loop in output.axes])
    return hlo.apply(plus, output.value, whole) if summed else whole


def is_elementwise(op: ir.Operation) -> bool:
    return op.name in RAISED and op.name.startswith(("arith.", "math.", "complex."))


def raise_tensor_ops(root: ir.Operation, *names: str) -> None:
    """Raise the ops with these names, or all elementwise ones, that are on static tensors alone."""
    for op in walk.nested(root):
        kinds = [value.type for value in [*op.operands, *op.results]]
        fits = all(
            raised_type(x) == x and types.is_tensor(x) and not types.is_dynamic(x) for x in kinds
        )
        if fits and (op.name in names if names else is_elementwise(op)):
            raise_op(op)
