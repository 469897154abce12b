"""Which equations mean exactly their lowering. All others are *opaque*, and keep JAX's rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching

from enzyme_mlir.jax.devices.placing import encloses, has_partial
from enzyme_mlir.jax.internals import NAMES
from enzyme_mlir.jax.jaxprs.tracing import Aval, is_complex, is_inexact

_IN_STABLEHLO = "abs cbrt log logistic rsqrt sqrt tan tanh"
_IN_CHLO = "acos asin asinh atan atanh cosh erf erf_inv erfc lgamma sinh square zeta"
OPS = {
    **{name: f"stablehlo.{name}" for name in _IN_STABLEHLO.split()},
    **{name: f"chlo.{name}" for name in _IN_CHLO.split()},
    "cos": "stablehlo.cosine",
    "exp": "stablehlo.exponential",
    "expm1": "stablehlo.exponential_minus_one",
    "log1p": "stablehlo.log_plus_one",
    "sin": "stablehlo.sine",
    "stop_gradient": "enzyme.ignore_derivatives",
}
"""Each means one op, but JAX may lower it to nothing, or to an approximation."""

_ELEMENTWISE = """add add_any and bitcast_convert_type ceil clamp clz complex conj
    convert_element_type div eq eq_to floor ge gt imag integer_pow is_finite le le_to lt lt_to max
    min mul mulhi ne neg nextafter not or population_count pow real rem round select_n shift_left
    shift_right_arithmetic shift_right_logical sign sub xor"""
_ON_ARRAYS = """argmax argmin broadcast_in_dim concatenate conv_general_dilated cumsum
    dot_general dynamic_slice dynamic_update_slice empty empty2 fft gather iota pad reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window_max reduce_window_min
    reduce_window_sum reduce_xor reshape rev select_and_scatter_add slice sort split squeeze stack
    symmetric_product tile top_k transpose triangular_solve unstack"""
_IDENTITIES = """after_all copy create_token name optimization_barrier random_clone random_unwrap
    random_wrap stage"""
_ON_REFERENCES = "addupdate empty_ref free_ref freeze get new_ref run_state swap"
_STRUCTURED = "call closed_call composite cond eval_jaxpr jit remat2 scan while"
_COMBINING = frozenset(
    {"reduce", "reduce_window", "scatter"} | {f"scatter-{x}" for x in "add max min mul sub".split()}
)
"""Their bodies become regions, which must hold only elementwise ops."""
_CHOICES = ("cond", "select_n")
_TRANSPARENT = frozenset(
    f"{_ELEMENTWISE} {_ON_ARRAYS} {_IDENTITIES} {_ON_REFERENCES} {_STRUCTURED}".split()
).union(OPS, _COMBINING)

_OTHER_RULES: dict[str | None, Callable[[Aval], bool]] = {
    **dict.fromkeys(["bitcast_convert_type", "clamp", "reduce", "rem"], is_inexact),
    **dict.fromkeys(["asinh", "max", "min", "sign"], is_complex),
}
"""On such operands, JAX's derivative is not that of the lowering, or takes another side of a tie,
a jump or a branch cut. Some of these change from one version of JAX to the next."""


def name_in_jax(primitive: Primitive) -> str | None:
    """Return the name of a primitive that is JAX's, with no rule of someone else's put on it."""
    name, tables = NAMES.get(primitive), [ad.primitive_jvps, batching.fancy_primitive_batchers]
    # Lineax gives `stop_gradient` a transpose, which no derivative of that primitive uses.
    tables += [ad.primitive_transposes] * (name != "stop_gradient")
    return name if name and all(_is_jax_code(x.get(primitive), set()) for x in tables) else None


def _is_jax_code(rule: Any, seen: set[int]) -> bool:
    """JAX's registration functions wrap what they are given, so look inside the wrappers."""
    if id(rule) in seen:
        return True
    seen.add(id(rule))
    if isinstance(rule, FunctionType):
        if not rule.__globals__.get("__name__", "").startswith("jax."):
            return False
        rule = tuple(cell.cell_contents for cell in rule.__closure__ or ())
    elif isinstance(rule, partial):
        rule = (rule.func, *rule.args)
    return not isinstance(rule, tuple) or all(_is_jax_code(part, seen) for part in rule)


def nested(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield the equations inside `equation`, at any depth."""
    pending, seen = list(jaxprs_in_params(equation.params)), set()
    while pending:
        if id(jaxpr := pending.pop()) not in seen:
            seen.add(id(jaxpr))
            for inner in jaxpr.eqns:
                yield inner
                pending += jaxprs_in_params(inner.params)


def holds(jaxpr: Jaxpr, test: Callable[[JaxprEqn], bool]) -> bool:
    """Whether an equation at any depth of `jaxpr` passes `test`."""
    return any(test(x) or any(map(test, nested(x))) for x in jaxpr.eqns)


def chooses(equation: JaxprEqn) -> bool:
    """Whether it is or holds a choice among numbers, and so may discard a derivative."""
    choices = (x for x in [equation, *nested(equation)] if x.primitive.name in _CHOICES)
    return any(is_inexact(result.aval) for x in choices for result in x.outvars)


def is_additive(equation: JaxprEqn) -> bool:
    """Whether all of it is JAX's and has a JVP rule to transpose, unlike a `custom_vjp`."""
    names = {name_in_jax(x.primitive) for x in [equation, *nested(equation)]}
    return names.isdisjoint([None, "call_hi_primitive", "custom_vjp_call", "linear_call"])


def is_transparent(equation: JaxprEqn) -> bool:
    """Whether our derivatives and batches of its lowering are what JAX's rules give."""
    name, params = name_in_jax(equation.primitive), equation.params
    if encloses(equation) or has_partial(equation):
        return False
    if name == "pvary":
        # It only changes a type, but its transpose is a sum over devices.
        return type(equation.invars[0]) is Literal or not is_inexact(equation.invars[0].aval)
    if name == "integer_pow":
        # The derivative of a reciprocal of a product is NaN at zero, and overflows early.
        return params["y"] >= 0
    if name in _OTHER_RULES and any(_OTHER_RULES[name](x.aval) for x in equation.invars):
        return False
    if name == "reduce_window" and {"max", "min"} & {x.primitive.name for x in nested(equation)}:
        return False  # JAX shares a tie here, and in pooling does not.
    if name == "cond" and params.get("branches_platforms") is not None:
        return False  # Which branches JAX lowers depends on the platform, which is not known yet.
    if name in _COMBINING:
        return all(map(is_transparent, nested(equation)))
    return name in _TRANSPARENT and params.get("accuracy") is None
