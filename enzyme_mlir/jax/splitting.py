"""Cuts a function in two, so that the second half can run later and more than once.

func @f(%x, %dy) {               func @first(%x) {              func @second(%x, %y, %dy) {
  %y = exp %x            ==>       %y = exp %x                    %dx = multiply %dy, %y
  %dx = multiply %dy, %y           return %y, %y                  return %dx
  return %y, %dx                 }                              }
}
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mlir import ir

from enzyme_mlir.autodiff.tidy.simplify import tidy_unknown_ops
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import hlo, rewrite, types, walk

_REPEATED = frozenset(
    f"stablehlo.{name}" for name in "broadcast_in_dim constant iota reshape transpose".split()
)
"""These compute nothing, and their results are no smaller than their operands."""


def split(
    workspace: Workspace,
    function: ir.Operation,
    deferred: Collection[int],
    early: Collection[int],
    late: Collection[ir.Operation] = (),
) -> tuple[ir.Operation, ir.Operation]:
    """Return `others -> (early results, residuals)` and `(others, residuals, deferred) -> rest`.

    The second gets the ops in `late`, and all that depends on those or on a `deferred` argument.
    Only tensors may cross between them.
    """
    entry = walk.body(function)
    *ops, end = walk.ops(entry)
    given = [x for i, x in enumerate(entry.arguments) if i not in deferred]
    waiting = [x for i, x in enumerate(entry.arguments) if i in deferred]
    unknown, second = set(waiting), dict[ir.Operation, None]()
    for op in ops:
        if op in late or not unknown.isdisjoint(walk.inputs(op)):
            unknown.update(op.results)
            second[op] = None
    first = [op for op in ops if op not in second]
    rest = [x for i, x in enumerate(end.operands) if i not in early]
    wanted = dict.fromkeys([*(x for op in second for x in walk.inputs(op)), *rest])
    residuals = []
    for op in reversed(first):
        used = [x for x in op.results if x in wanted]
        if used and op.name in _REPEATED:
            wanted.update(dict.fromkeys(op.operands))
            second[op] = None
        else:
            residuals += used

    def first_half(arguments: list[ir.Value]) -> list[ir.Value]:
        values = _cloned(first, dict(zip(given, arguments, strict=True)))
        return [*(values[end.operands[i]] for i in early), *(_packed(values[x]) for x in residuals)]

    def second_half(arguments: list[ir.Value]) -> list[ir.Value]:
        pairs = zip([*given, *residuals, *waiting], arguments, strict=True)
        values = {old: _unpacked(new, old.type) for old, new in pairs}
        values = _cloned([op for op in ops if op in second], values)
        return [values[x] for x in rest]

    kinds = [x.type for x in given]
    one = workspace.define(function, "first", kinds, first_half)
    kinds += [*walk.function_type(one).results[len(early) :], *(x.type for x in waiting)]
    halves = one, workspace.define(function, "second", kinds, second_half)
    for half in halves:
        tidy_unknown_ops(half)
    return halves


def _cloned(ops: Sequence[ir.Operation], values: rewrite.ValueMap) -> rewrite.ValueMap:
    for op in ops:
        rewrite.clone(op, values)
    return values


def _packed(value: ir.Value) -> ir.Value:
    """Our indices have 64 bits, which JAX would cut to 32 unless `jax_enable_x64` is set."""
    element = hlo.element_type(value)
    if not isinstance(element, ir.IntegerType) or element.width < 64:
        return value
    return hlo.make("bitcast_convert", [value], [*hlo.shape(value), 2], types.integer(32))


def _unpacked(value: ir.Value, type_: ir.Type) -> ir.Value:
    if value.type == type_:
        return value
    return hlo.make("bitcast_convert", [value], types.shape(type_), types.element(type_))
