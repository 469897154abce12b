"""Calls of the C math library, which become the `math` and `arith` ops that have rules."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.transforms import registry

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


@registry.expansion("func.call")
def _libm_call(symbols: Symbols, op: ir.Operation) -> bool:
    if symbols.callee(op) is not None or symbols.is_inactive_call(op):
        return False
    name = walk.text(op, "callee")
    for suffix, type_ in (("", ir.F64Type.get()), ("f", ir.F32Type.get())):
        known = FUNCTIONS.get(name.removesuffix(suffix)) if name.endswith(suffix) else None
        kinds = [value.type for value in [*op.operands, *op.results]]
        if known and len(op.results) == 1 and kinds == [type_] * (known[1] + 1):
            rewrite.replace(op, [build.value(known[0], list(op.operands))])
            return True
    return False
