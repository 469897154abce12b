"""Calls of the C math library, which become the `math` and `arith` ops that have rules."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.ir import build, llvm, rewrite, types, walk

_SAME_NAME = (
    "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor log log10"
    " log1p log2 round roundeven sin sinh sqrt tan tanh trunc"
)
FUNCTIONS: dict[str, tuple[str, int]] = {
    **{name: (f"math.{name}", 1) for name in _SAME_NAME.split()},
    "atan2": ("math.atan2", 2),
    "copysign": ("math.copysign", 2),
    "fabs": ("math.absf", 1),
    "fma": ("math.fma", 3),
    "fmax": ("arith.maxnumf", 2),
    "fmin": ("arith.minnumf", 2),
    "fmod": ("arith.remf", 2),
    "nearbyint": ("math.roundeven", 1),
    "pow": ("math.powf", 2),
    "rint": ("math.roundeven", 1),
}
"""The op and the number of operands for each function of doubles. A final `f` means floats."""


def _exp10(x: ir.Value) -> ir.Value:
    return build.value("math.powf", [build.constant(10, x.type), x])


def _hypot(x: ir.Value, y: ir.Value) -> ir.Value:
    z = build.value("complex.create", [x, y], ir.ComplexType.get(x.type))
    return build.value("complex.abs", [z], x.type)


def _fdim(x: ir.Value, y: ir.Value) -> ir.Value:
    difference = build.value("arith.subf", [x, y])
    return build.select(build.cmpf("ole", x, y), build.constant(0, x.type), difference)


def _ldexp(x: ir.Value, power: ir.Value) -> ir.Value:
    return build.value("llvm.intr.ldexp", [x, power])


COMPOSITES: dict[str, tuple[Callable[..., ir.Value], str]] = {
    "exp10": (_exp10, "f"),
    "fdim": (_fdim, "ff"),
    "hypot": (_hypot, "ff"),
    "ldexp": (_ldexp, "fi"),
    "scalbn": (_ldexp, "fi"),
}
"""The functions that no op of `math` computes, and which operands are floats and which ints."""


@registry.expansion(*behaviour.CALLS)
def _libm_call(symbols: Symbols, op: ir.Operation) -> bool:
    if "callee" not in op.attributes or len(op.results) != 1 or symbols.is_inactive_call(op):
        return False
    if symbols.ruled_callee(op) is not None:
        return False
    name, type_, operands = walk.text(op, "callee"), op.result.type, list(op.operands)
    suffix = {"f64": "", "f32": "f"}.get(str(type_))
    if suffix is None or not name.endswith(suffix) or walk.blocks(symbols[name]):
        return False
    name, letters = name.removesuffix(suffix), {type_: "f", types.integer(32): "i"}
    given = "".join(letters.get(operand.type, "?") for operand in operands)
    if name in FUNCTIONS and given == "f" * FUNCTIONS[name][1]:
        value = build.value(FUNCTIONS[name][0], operands, None, llvm.fastmath(op))
    elif name in COMPOSITES and given == COMPOSITES[name][1]:
        value = COMPOSITES[name][0](*operands)
    else:
        return False
    rewrite.replace(op, [value])
    return True
