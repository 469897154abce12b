"""The arithmetic of the `llvm` dialect, as the ops of `arith`, `math` and `vector`."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.ir import build, floats, llvm, types, vectors, walk

_ARITH = (
    "fadd:addf fsub:subf fmul:mulf fdiv:divf frem:remf fneg:negf fpext:extf fptrunc:truncf"
    " fptosi fptoui sitofp uitofp fcmp:cmpf icmp:cmpi select"
    " add:addi sub:subi mul:muli sdiv:divsi udiv:divui srem:remsi urem:remui"
    " and:andi or:ori xor:xori shl:shli lshr:shrui ashr:shrsi sext:extsi zext:extui trunc:trunci"
    " intr.smax:maxsi intr.smin:minsi intr.umax:maxui intr.umin:minui"
    " intr.maxnum:maxnumf intr.minnum:minnumf intr.maximum:maximumf intr.minimum:minimumf"
)
_MATH = (
    "acos asin atan atan2 ceil copysign cos cosh exp exp2 floor fma log log10 log2 round roundeven"
    " sin sinh sqrt tan tanh trunc fabs:absf pow:powf nearbyint:roundeven rint:roundeven"
    " abs:absi ctlz cttz ctpop"
)
RENAMED = {
    prefix + pair.partition(":")[0]: dialect + pair.rpartition(":")[2]
    for prefix, dialect, table in (("llvm.", "arith.", _ARITH), ("llvm.intr.", "math.", _MATH))
    for pair in table.split()
}
"""The ops that another dialect has too. Above, each is `llvm name:other name`, or one name."""

_REDUCTIONS = {
    "fadd": "add",
    "fmul": "mul",
    "fmax": "maxnumf",
    "fmin": "minnumf",
    "fmaximum": "maximumf",
    "fminimum": "minimumf",
}

Rewrite = Callable[[ir.Operation], ir.Value | None]


def _becomes(*names: str) -> Callable[[Rewrite], Rewrite]:
    """Add the expansion of ops with one result. It returns None to keep the op."""

    def add(make: Rewrite) -> Rewrite:
        registry.replacement(*names)(lambda op: None if (value := make(op)) is None else [value])
        return make

    return add


def _has_pointers(op: ir.Operation) -> bool:
    return any(types.is_pointer(types.element_or_self(x.type)) for x in [*op.operands, *op.results])


@_becomes(*RENAMED)
def _renamed(op: ir.Operation) -> ir.Value | None:
    if op.name == "llvm.icmp" and _has_pointers(op):
        return None
    attributes = {} if op.name == "llvm.select" else llvm.fastmath(op)
    if "predicate" in op.attributes:
        attributes["predicate"] = build.i64(ir.IntegerAttr(op.attributes["predicate"]).value)
    # LLVM writes a sum of disjoint bits as `or`, and indices are understood only as sums.
    name = "arith.addi" if "isDisjoint" in op.attributes else RENAMED[op.name]
    return build.value(name, list(op.operands), op.result.type, attributes)


@_becomes(floats.CONSTRAINED_TRUNCATION)
def _constrained_truncation(op: ir.Operation) -> ir.Value:
    mode = {"roundingmode": ir.IntegerAttr.get(types.integer(32), floats.rounding_of(op))}
    return build.value("arith.truncf", list(op.operands), op.result.type, mode)


@_becomes("llvm.mlir.constant")
def _constant(op: ir.Operation) -> ir.Value | None:
    number, type_ = op.attributes["value"], op.result.type
    if isinstance(number, (ir.IntegerAttr, ir.FloatAttr, ir.BoolAttr, ir.DenseElementsAttr)):
        if number.type == type_:
            return build.value("arith.constant", [], type_, {"value": number})
        if isinstance(number, ir.IntegerAttr) and isinstance(type_, ir.IntegerType):
            return build.value(
                "arith.constant", [], type_, {"value": ir.IntegerAttr.get(type_, number.value)}
            )
    return None


@_becomes("llvm.mlir.zero", "llvm.mlir.undef", "llvm.mlir.poison")
def _zero(op: ir.Operation) -> ir.Value | None:
    type_ = op.result.type
    if isinstance(types.element_or_self(type_), (ir.FloatType, ir.IntegerType)):
        return build.constant(0, type_)
    return None if op.name == "llvm.mlir.zero" else build.value("llvm.mlir.zero", [], type_)


@_becomes(
    "llvm.freeze", "llvm.intr.ssa.copy", "llvm.intr.expect", "llvm.intr.expect.with.probability"
)
def _identity(op: ir.Operation) -> ir.Value | None:
    """A frozen integer stays so: it may be poison from an overflow, and decide a branch."""
    is_integer = not types.is_differentiable(op.result.type)
    return None if op.name == "llvm.freeze" and is_integer else op.operands[0]


@_becomes("llvm.bitcast")
def _bitcast(op: ir.Operation) -> ir.Value | None:
    return op.operands[0] if op.operands[0].type == op.result.type else None


@_becomes("llvm.intr.fmuladd")
def _fmuladd(op: ir.Operation) -> ir.Value:
    x, y, z = op.operands
    flags = llvm.fastmath(op) or {"fastmath": ir.Attribute.parse("#arith.fastmath<contract>")}
    return build.value(
        "arith.addf", [build.value("arith.mulf", [x, y], None, flags), z], None, flags
    )


@_becomes("llvm.intr.exp10")
def _exp10(op: ir.Operation) -> ir.Value:
    return build.value(
        "math.powf", [build.full_like(10, op.result), op.operands[0]], None, llvm.fastmath(op)
    )


@_becomes("llvm.intr.powi")
def _powi(op: ir.Operation) -> ir.Value:
    x, power = op.operands
    power = vectors.broadcast(power, types.with_element(x.type, power.type))
    return build.value("math.fpowi", [x, power], None, llvm.fastmath(op))


@_becomes("llvm.intr.sincos")
def _sincos(op: ir.Operation) -> ir.Value:
    parts = [
        build.value(x, list(op.operands), None, llvm.fastmath(op)) for x in ("math.sin", "math.cos")
    ]
    return llvm.aggregate(parts, op.result.type)


@_becomes("llvm.extractelement", "llvm.insertelement")
def _element(op: ir.Operation) -> ir.Value | None:
    if _has_pointers(op):
        return None
    vector, *inserted, position = op.operands
    at = [build.cast_integer(position, types.index(), unsigned=True)]
    return vectors.insert(inserted[0], vector, at) if inserted else vectors.extract(vector, at)


@_becomes("llvm.shufflevector")
def _shuffle(op: ir.Operation) -> ir.Value | None:
    if _has_pointers(op) or vectors.is_scalable(op):
        return None
    mask = {"mask": build.i64s(walk.integers(op, "mask"))}
    return build.value("vector.shuffle", list(op.operands), op.result.type, mask)


@_becomes(*(f"llvm.intr.vector.reduce.{name}" for name in _REDUCTIONS))
def _reduce(op: ir.Operation) -> ir.Value:
    *start, vector = op.operands
    kind = _REDUCTIONS[op.name.rpartition(".")[2]]
    return vectors.reduce(kind, vector, next(iter(start), None), llvm.fastmath(op))
