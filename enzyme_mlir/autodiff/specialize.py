"""Fits a rule that is written for every activity pattern to one pattern.

    func @rule(%x, %dx, %y, %dy)             func @rule.fitted(%x, %dx)
      %d = %a * %dx + log(%x) * %dy    ==>     %d = %a * %dx

A derivative that is known to be zero stays zero through a product, even with an infinity or a NaN.
One that may have been discarded gets guards.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff import guards
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.rule_functions import caller
from enzyme_mlir.autodiff.stablehlo.absorbing import CONTRACTIONS, absorb, guard_matrices
from enzyme_mlir.autodiff.tidy.prune import simplify_and_prune
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_Call = tuple[ir.Operation, tuple[int, ...]]

_NUMBERS = (ir.FloatType, ir.ComplexType)
_ON_MATRICES = ("stablehlo.custom_call", "stablehlo.triangular_solve")
_PRODUCTS = ("arith.mulf", "complex.mul")
_QUOTIENTS = ("arith.divf", "complex.div")
_SUMS = ("arith.addf", "arith.subf", "complex.add", "complex.sub", "complex.create")
_LINEAR_IN_FIRST = frozenset(
    {
        *(f"arith.{name}" for name in "extf negf truncf".split()),
        *(f"complex.{name}" for name in "conj im neg re".split()),
        *(f"tensor.{x}" for x in "cast collapse_shape expand_shape extract extract_slice".split()),
        *_QUOTIENTS,
        *behaviour.LOADS,
        "enzyme.broadcast",
        "tensor.splat",
        "vector.broadcast",
        "vector.extract",
    }
)


class Pattern(NamedTuple):
    """What one call knows and wants of a rule, by the positions of its arguments and results."""

    zeros: tuple[int, ...]
    """The shadows and seeds that are zero, and that the call does not pass."""
    sinks: tuple[int, ...]
    """Those of the zero buffers that the rule only adds to, so that nothing depends on them."""
    wanted: tuple[int, ...]
    guarded: tuple[int, ...] = ()
    """The shadows and seeds that may be zero because something was discarded."""


class Fitted(NamedTuple):
    function: ir.Operation
    inputs: list[tuple[int, int | None]]
    """What it takes: an argument of the rule, or if there is an axis, only that extent of it."""

    def operands(
        self, given: Callable[[int], ir.Value], like: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Build the operands of a call. `like` has the shape of each argument of the rule."""
        return [
            given(i) if axis is None else build.index(build.dim(like[i], axis))
            for i, axis in self.inputs
        ]


def fit_rule(
    workspace: Workspace, rule: ir.Operation, pattern: Pattern, readonly: tuple[int, ...]
) -> Fitted:
    """Return a normalized copy of `rule` that takes and computes only what is needed."""
    function = normalize(workspace, caller(workspace, rule, readonly))
    entry, aliasing = walk.body(function), workspace.aliasing.of(function)
    arguments, end = list(entry.arguments), walk.terminator(entry)
    kept = [end.operands[i] for i in pattern.wanted]
    returned = set(map(aliasing.memory, behaviour.handles(kept)))
    dropped = {aliasing.memory(x): x for x in behaviour.handles(end.operands)}
    freed = [x for memory, x in dropped.items() if memory.is_local and memory not in returned]
    made = [i for i in pattern.zeros if aliasing.memory(arguments[i]) not in returned]
    known = _known_zeros(aliasing, [arguments[i] for i in pattern.zeros])
    unneeded = _writers(aliasing, [arguments[i] for i in pattern.sinks])
    end = rewrite.rebuild(end, kept)
    for value in known:
        if (op := walk.definer(value)) is not None and op.name in _PRODUCTS + _QUOTIENTS:
            with build.before(op):
                value.replace_all_uses_with(zero_like(op.operands[0]))
    for op in unneeded:
        op.erase()

    inputs: list[tuple[int, int | None]] = [(i, None) for i in range(len(arguments))]
    for position, argument in enumerate(arguments):
        extents: list[build.Extent] = list(types.shape(argument.type))
        for axis in [axis for axis, x in enumerate(extents) if x == types.DYNAMIC]:
            extents[axis] = entry.add_argument(types.index(), argument.location)
            inputs.append((position, axis))
        with build.at_start(entry):
            _answer_shape_queries(argument, extents)
            if position in pattern.zeros and walk.is_used(argument):
                argument.replace_all_uses_with(zero := buffers.zeros(argument.type, extents))
                freed += [zero] * (types.is_handle(zero.type) and position in made)
    with build.before(end):
        for buffer in freed:
            buffers.free(buffer)
    rewrite.discard(function, "arg_attrs", "res_attrs")
    rewrite.refresh_signature(function)
    simplify_and_prune(workspace, [function])
    guard_rule(workspace, function, pattern.guarded)
    for position in reversed(range(len(inputs))):
        if not walk.is_used(entry.arguments[position]):
            entry.erase_argument(position)
            del inputs[position]
    rewrite.refresh_signature(function)
    return Fitted(function, inputs)


def _answer_shape_queries(argument: ir.Value, extents: Sequence[build.Extent]) -> None:
    """An argument of which the rule needs only the shape is then not saved for it."""
    for user in walk.users(argument):
        if user.name in ("memref.dim", "tensor.dim"):
            axis = walk.constant_int(user.operands[1])
            if axis is not None and 0 <= axis < len(extents):
                user.result.replace_all_uses_with(build.index(extents[axis]))


def _known_zeros(aliasing: Aliasing, starts: Sequence[ir.Value]) -> list[ir.Value]:
    """Return the values that are zero because `starts` are, or hold only zeros."""
    written = aliasing.effects(aliasing.function).writes
    zeros: dict[ir.Value, None] = {}
    for start in starts:
        if not types.is_handle(start.type):
            zeros[start] = None
            continue
        memory = aliasing.memory(start)
        is_mixed = len(memory.arguments) > 1 or memory.allocations or memory.foreign
        if not is_mixed and memory not in written:
            zeros.update(dict.fromkeys(memory.values))
    for op in aliasing.ops:
        known = [operand in zeros for operand in op.operands]
        if not any(known):
            continue
        if op.name == "linalg.generic":
            elements = zip(walk.segments(op)[0], walk.body(op).arguments, strict=False)
            zeros.update({element: None for operand, element in elements if operand in zeros})
        elif (
            op.name in _PRODUCTS
            or (op.name in _SUMS and all(known))
            or (op.name in _LINEAR_IN_FIRST and known[0])
            or (op.name == "arith.select" and all(known[1:]))
        ):
            zeros[op.result] = None
    return list(zeros)


def _writers(aliasing: Aliasing, sinks: Collection[ir.Value]) -> list[ir.Operation]:
    """Return the stores and calls that do nothing but add to `sinks`."""
    memories = {x for x in map(aliasing.memory, sinks) if len(x.arguments) == 1}
    return [
        op
        for op in aliasing.ops
        if (effects := aliasing.own_effects(op)).writes
        and effects.writes <= memories
        and not (effects.opaque or effects.frees or len(op.regions))
        and not any(map(walk.is_used, op.results))
    ]


def guard_rule(
    workspace: Workspace,
    rule: ir.Operation,
    derivatives: Iterable[int],
    repairs: bool = True,
    exempt: Collection[ir.Operation] = (),
) -> None:
    """Guard each op that scales these arguments, in a normalized rule and in its callees.

    Without `repairs`, the ops on whole matrices are left alone, as the `exempt` ones always are.
    """
    own, users = workspace.closure(rule), dict[ir.Operation, list[int]]()

    def visit(call: _Call) -> Iterator[_Call]:
        activity = workspace.activity(call[0], Marks(call[1], ()))
        for op in activity.aliasing.ops:
            nodes = activity.graph.nodes(op.operands)
            if varied := [i for i, node in enumerate(nodes) if node in activity.varied]:
                if (callee := workspace.symbols.callee(op)) is not None and callee in own:
                    yield callee, tuple(varied)
                elif op not in exempt:
                    users[op] = varied

    if arguments := tuple(derivatives):
        post_order([(rule, arguments)], visit)
    for op, varied in users.items():
        if not repairs and op.name in (*CONTRACTIONS, *_ON_MATRICES):
            continue
        if op.name in CONTRACTIONS and len(varied) == 1:
            absorb(op, varied[0])
            continue
        uses = rewrite.uses_of(op)
        with build.after(op):
            rewrite.redirect(uses, [_guarded(op, varied, result) for result in op.results])


def _guarded(op: ir.Operation, varied: list[int], result: ir.Value) -> ir.Value:
    if not types.is_differentiable(result.type):
        return result
    derivatives = [op.operands[i] for i in varied]
    if (op.name in guards.PRODUCTS and len(varied) == 1) or (
        op.name in guards.QUOTIENTS and varied == [0]
    ):
        return guards.guard(derivatives[0], result)
    if op.name in _ON_MATRICES and len(op.results) == 1:  # One of several may be a primal.
        return guard_matrices(derivatives, result)
    is_on_numbers = all(isinstance(x.type, _NUMBERS) for x in [*derivatives, result])
    if op.name in behaviour.CALLS and is_on_numbers:
        zeros = map(guards.is_zero, derivatives)
        return guards.without_nan(result, reduce(partial(build.arith, "andi"), zeros))
    return result
