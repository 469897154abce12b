"""Arithmetic without rules, mostly that of `llvm`, as the ops of `arith`, `math` and `vector`."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.reductions import IDEMPOTENT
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

EXTREMES = frozenset(name for name in IDEMPOTENT if name.endswith("f"))
"""The maxima and minima of floats."""
_FOLDED = ("arith.", "math.", "tensor.splat", "tensor.from_elements", "vector.broadcast")
_MAX_DEPTH = 4


def _has_pointers(op: ir.Operation) -> bool:
    return any(types.is_pointer(types.element_or_self(x.type)) for x in [*op.operands, *op.results])


@registry.replacement(*RENAMED)
def _renamed(op: ir.Operation) -> list[ir.Value] | None:
    if op.name == "llvm.icmp" and _has_pointers(op):
        return None
    attributes = {} if op.name == "llvm.select" else llvm.fastmath(op)
    if "predicate" in op.attributes:
        attributes["predicate"] = build.i64(ir.IntegerAttr(op.attributes["predicate"]).value)
    # LLVM writes a sum of disjoint bits as `or`, and indices are understood only as sums.
    name = "arith.addi" if "isDisjoint" in op.attributes else RENAMED[op.name]
    return [build.value(name, list(op.operands), op.result.type, attributes)]


@registry.replacement(floats.CONSTRAINED_TRUNCATION)
def _constrained_truncation(op: ir.Operation) -> list[ir.Value]:
    mode = {"roundingmode": ir.IntegerAttr.get(types.integer(32), floats.rounding_of(op))}
    return [build.value("arith.truncf", list(op.operands), op.result.type, mode)]


@registry.replacement("llvm.mlir.constant")
def _constant(op: ir.Operation) -> list[ir.Value] | None:
    number, type_ = op.attributes["value"], op.result.type
    if not isinstance(number, (ir.IntegerAttr, ir.FloatAttr, ir.BoolAttr, ir.DenseElementsAttr)):
        return None
    if number.type == type_:
        return [build.value("arith.constant", [], type_, {"value": number})]
    if isinstance(number, ir.IntegerAttr) and isinstance(type_, ir.IntegerType):
        return [build.constant(number.value, type_)]
    return None


@registry.replacement("llvm.mlir.zero", "llvm.mlir.undef", "llvm.mlir.poison")
def _zero(op: ir.Operation) -> list[ir.Value] | None:
    type_ = op.result.type
    if isinstance(types.element_or_self(type_), (ir.FloatType, ir.IntegerType)):
        return [build.constant(0, type_)]
    return None if op.name == "llvm.mlir.zero" else [build.value("llvm.mlir.zero", [], type_)]


@registry.replacement(
    "llvm.freeze", "llvm.intr.ssa.copy", "llvm.intr.expect", "llvm.intr.expect.with.probability"
)
def _identity(op: ir.Operation) -> list[ir.Value] | None:
    """A frozen integer stays so: it may be poison from an overflow, and decide a branch."""
    is_integer = not types.is_differentiable(op.result.type)
    return None if op.name == "llvm.freeze" and is_integer else [op.operands[0]]


@registry.replacement("llvm.bitcast")
def _bitcast(op: ir.Operation) -> list[ir.Value] | None:
    return [op.operands[0]] if op.operands[0].type == op.result.type else None


@registry.replacement("llvm.intr.fmuladd")
def _fmuladd(op: ir.Operation) -> list[ir.Value]:
    x, y, z = op.operands
    flags = llvm.fastmath(op) or {"fastmath": ir.Attribute.parse("#arith.fastmath<contract>")}
    product = build.value("arith.mulf", [x, y], None, flags)
    return [build.value("arith.addf", [product, z], None, flags)]


@registry.replacement("llvm.intr.exp10")
def _exp10(op: ir.Operation) -> list[ir.Value]:
    ten = build.full_like(10, op.result)
    return [build.value("math.powf", [ten, op.operands[0]], None, llvm.fastmath(op))]


@registry.replacement("llvm.intr.powi")
def _powi(op: ir.Operation) -> list[ir.Value]:
    x, power = op.operands
    power = vectors.broadcast(power, types.with_element(x.type, power.type))
    return [build.value("math.fpowi", [x, power], None, llvm.fastmath(op))]


@registry.replacement("math.sincos", "llvm.intr.sincos")
def _sincos(op: ir.Operation) -> list[ir.Value]:
    flags = walk.attributes(op) if op.name == "math.sincos" else llvm.fastmath(op)
    parts = [build.value(x, list(op.operands), None, flags) for x in ("math.sin", "math.cos")]
    return parts if op.name == "math.sincos" else [llvm.aggregate(parts, op.result.type)]


@registry.replacement("llvm.extractelement", "llvm.insertelement")
def _element(op: ir.Operation) -> list[ir.Value] | None:
    if _has_pointers(op):
        return None
    vector, *inserted, position = op.operands
    at = [build.cast_integer(position, types.index(), unsigned=True)]
    return [vectors.insert(inserted[0], vector, at) if inserted else vectors.extract(vector, at)]


@registry.replacement("llvm.shufflevector")
def _shuffle(op: ir.Operation) -> list[ir.Value] | None:
    if _has_pointers(op) or vectors.is_scalable(op):
        return None
    mask = {"mask": build.i64s(walk.integers(op, "mask"))}
    return [build.value("vector.shuffle", list(op.operands), op.result.type, mask)]


@registry.replacement(*(f"llvm.intr.vector.reduce.{name}" for name in _REDUCTIONS))
def _reduce(op: ir.Operation) -> list[ir.Value]:
    *start, vector = op.operands
    kind = _REDUCTIONS[op.name.rpartition(".")[2]]
    return [vectors.reduce(kind, vector, next(iter(start), None), llvm.fastmath(op))]


def _folds_to_constant(value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    op = walk.definer(value)
    if op is None or not depth or not op.name.startswith(_FOLDED):
        return False
    return all(_folds_to_constant(operand, depth - 1) for operand in op.operands)


@registry.replacement(*EXTREMES)
def _constant_first(op: ir.Operation) -> list[ir.Value] | None:
    """A tie goes to the first operand, but MLIR moves a constant to the right.

    arith.maximumf %c, %x   ==>   arith.maximumf (%x == %c ? ignore_derivatives(%x) : %x), %c
    """
    constant, x = op.operands
    if not _folds_to_constant(constant) or _folds_to_constant(x):
        return None
    fixed = build.value("enzyme.ignore_derivatives", [x])
    x = build.select(build.cmpf("oeq", x, constant), fixed, x)
    return [build.value(op.name, [x, constant], None, walk.attributes(op))]
