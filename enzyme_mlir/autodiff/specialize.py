"""Fits a rule that is written for every activity pattern to one pattern.

    func @rule(%x, %dx, %y, %dy)             func @rule.fitted(%x, %dx)
      %d = %a * %dx + log(%x) * %dy    ==>     %d = %a * %dx

A derivative that is known to be zero stays zero through a product, even with an infinity or a NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.guarded_rules import guard_rule
from enzyme_mlir.autodiff.tidy.prune import prune
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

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


def fit(workspace: Workspace, function: ir.Operation, pattern: Pattern) -> Fitted:
    """Edit the normalized copy of a rule, so that it takes and computes only what is needed."""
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
    simplify(function)
    if prune(workspace, function):
        simplify(function)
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
