"""What the rules of several StableHLO ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.linear import Transpose, add_transposes
from enzyme_mlir.autodiff.rules.stablehlo.hlo_elementwise import Algebra
from enzyme_mlir.autodiff.stablehlo import shardings
from enzyme_mlir.autodiff.stablehlo.absorbing import absorb, absorbing, is_finite
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, hlo, rewrite, types, walk

ELEMENTWISE = frozenset(
    {
        *(
            f"stablehlo.{name}"
            for name in """
            abs add and atan2 bitcast_convert cbrt ceil clamp compare complex convert cosine
            count_leading_zeros divide exponential exponential_minus_one floor fma imag is_finite
            log log_plus_one logistic maximum minimum multiply negate not or popcnt power real
            reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left
            shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh xor
            """.split()
        ),
        *(
            f"chlo.{name}"
            for name in """
            acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf
            is_neg_inf is_pos_inf lgamma mulhi next_after polygamma sinh square tan zeta
            """.split()
        ),
    }
)
PADDINGS = ("edge_padding_low", "edge_padding_high", "interior_padding")
_LISTS_OF_AXES = ("broadcast_dimensions", "permutation", "dimensions")
_FIRST_ENTRIES = {
    **{name: [0] for name in ("broadcast_dimensions", "permutation", "start_indices", *PADDINGS)},
    "dimensions": [],
    "strides": [1],
}
"""What an axis of lanes puts at the start of each attribute that is a list."""
_IDLE_ON_ELEMENTS = ("stablehlo.broadcast_in_dim", "stablehlo.reshape")


def zeros(like: ir.Value) -> ir.Value:
    return hlo.constant(0, like.type)


def has_derivative(op: ir.Operation) -> bool:
    """Whether a result that is in use could be active."""
    return any(
        types.is_differentiable(result.type) and walk.is_used(result) for result in op.results
    )


def bilinear(name: str) -> Callable[[Transpose], Transpose]:
    """Give both rules to an op that is linear in each of its two operands."""

    def forward(f: Forward, op: ir.Operation) -> None:
        terms = []
        for position, operand in enumerate(op.operands):
            if (shadow := f.shadow(operand)) is not None:
                copy = op.clone().operation
                copy.operands[position] = shadow
                if f.discards.level(operand).needs_repair or f.algebra.strong_zero:
                    absorb(copy, position)
                terms.append(copy.result)
        f.set_shadow(op.result, Algebra().total(terms))

    def register(adjoint: Transpose) -> Transpose:
        def reverse(r: Reverse, op: ir.Operation) -> None:
            is_guarded = r.level_of_seeds(op).needs_repair or r.algebra.strong_zero
            add_transposes(partial(_guarded, adjoint, is_guarded), r, op)

        Forward.rules[name] = forward
        Reverse.rules[name] = reverse
        return adjoint

    return register


def _guarded(
    adjoint: Transpose, is_guarded: bool, op: ir.Operation, seed: ir.Value, position: int
) -> ir.Value:
    """Build an `adjoint`, which is an op like `op` with the seed in the place of one operand."""
    earlier = walk.users(seed)
    term = adjoint(op, seed, position)
    for made in walk.users(seed) if is_guarded else ():
        if made.name == op.name and made not in earlier:
            absorb(made, position)
    if position in absorbing(op):
        finite = hlo.select(is_finite(term), term, 0)
        term = hlo.select(hlo.compare("EQ", op.operands[position], 0), finite, term)
    return hlo.convert(term, hlo.element_type(op.operands[position]))


def lift(
    b: Batch, op: ir.Operation, widened: Sequence[int] | None = None, **attributes: ir.Attribute
) -> None:
    """Batch `op` in place, with a leading axis on the `widened` operands, by default all.

    The attributes that list axes get that axis too, and the others are set as given. If anything
    else that `op` uses has lanes, it runs lane by lane.
    """
    widened = range(len(op.operands)) if widened is None else widened
    others = [op.operands[i] for i in hlo.others(len(op.operands), widened)]
    if any(map(b.has_lanes, others + walk.captured(op))):
        b.lane_by_lane(op)
        return
    b.widen_operands(op, widened)
    rewrite.discard(op, shardings.SHARDY, shardings.GSPMD)
    firsts = {**_FIRST_ENTRIES, "limit_indices": [b.size]}
    for name in firsts.keys() & op.attributes.keys():
        entries = walk.integers(op, name)
        entries = hlo.shifted(entries) if name in _LISTS_OF_AXES else entries
        op.attributes[name] = build.i64s(firsts[name] + entries)
    for name, attribute in attributes.items():
        op.attributes[name] = attribute
    b.retype(op.results)


def is_on_elements(op: ir.Operation) -> bool:
    """Whether `on_tensors` can apply this op of a region to whole tensors."""
    is_constant = not len(op.operands) and op.name.endswith(".constant")
    is_known = op.name in ELEMENTWISE or op.name in (
        *_IDLE_ON_ELEMENTS,
        "enzyme.ignore_derivatives",
    )
    return (is_constant or is_known) and not any(map(hlo.rank, [*op.operands, *op.results]))


def on_tensors(op: ir.Operation, arguments: Sequence[ir.Value], region: int = 0) -> list[ir.Value]:
    """Apply a region of `op`, written for single elements, to whole tensors of one shape."""
    block, extents = walk.body(op, region), hlo.shape(arguments[0])
    pairs = zip(block.arguments, arguments, strict=True)
    wide = {single: hlo.convert(given, hlo.element_type(single)) for single, given in pairs}

    def widened(value: ir.Value) -> ir.Value:
        return wide[value] if value in wide else hlo.broadcast(value, extents)

    *body, end = walk.ops(block)
    for inner in body:
        if not is_on_elements(inner):
            problem = f"the body of '{op.name}' may hold only elementwise ops, not '{inner.name}'"
            raise error_at(inner, problem)
        if not len(inner.operands):
            wide[inner.result] = hlo.broadcast(inner.clone().operation.result, extents)
        elif inner.name in _IDLE_ON_ELEMENTS:
            wide[inner.result] = widened(inner.operands[0])
        else:
            operands = list(map(widened, inner.operands))
            type_ = types.tensor(extents, hlo.element_type(inner.result))
            wide[inner.result] = build.value(inner.name, operands, type_, walk.attributes(inner))
    return list(map(widened, end.operands))
