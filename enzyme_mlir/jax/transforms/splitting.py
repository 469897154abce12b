"""Cuts a function in two, so that the second half can run later and more than once.

func @f(%x, %dy) {               func @first(%x) {              func @second(%y, %dy) {
  %y = exp %x            ==>       %y = exp %x                    %dx = multiply %dy, %y
  %dx = multiply %dy, %y           return %y                      return %dx
  return %y, %dx                 }                              }
}
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.autodiff.tidy.simplify import tidy_unknown_ops
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import hlo, rewrite, types, walk
from enzyme_mlir.jax.transforms import saving
from enzyme_mlir.jax.transforms.saving import Price


class Split(NamedTuple):
    first: ir.Operation
    """`other arguments -> (early results, residuals)`"""
    second: ir.Operation
    """`(passed, deferred arguments) -> other results`"""
    passed: tuple[int, ...]
    """Positions among the arguments of the first, followed by its results."""


def split(
    workspace: Workspace,
    function: ir.Operation,
    deferred: Collection[int],
    early: Sequence[int],
    late: Collection[ir.Operation] = (),
    passes_arguments: bool = False,
) -> Split:
    """The second half gets the ops in `late`, and what depends on those or a `deferred` argument.

    It `passes_arguments` even if they are not needed. Only tensors may cross between the halves.
    """
    entry = walk.body(function)
    *ops, end = walk.ops(entry)
    given = [x for i, x in enumerate(entry.arguments) if i not in deferred]
    waiting = [x for i, x in enumerate(entry.arguments) if i in deferred]
    unknown, second = set(waiting), dict[ir.Operation | None, None]()
    for op in ops:
        if op in late or not unknown.isdisjoint(walk.inputs(op)):
            unknown.update(op.results)
            second[op] = None
    first = [op for op in ops if op not in second]
    results = [end.operands[i] for i in early]
    rest = [x for i, x in enumerate(end.operands) if i not in early]
    forced = given * passes_arguments
    places = {x: i for i, x in reversed(list(enumerate([*given, *results])))}

    def price(value: ir.Value) -> Price:
        """What the caller has anyway is preferred to its like, as a matrix is to its transpose."""
        found = saving.price(value)
        if value in places:
            return found._replace(saving=0 if places[value] < len(forced) else found.saving - 1)
        return found

    wanted = [*forced, *(x for op in ops if op in second for x in walk.inputs(op)), *rest]
    saved, repeated = saving.choose((x for x in wanted if x not in unknown), price)
    second.update(dict.fromkeys(map(walk.definer, repeated)))
    fresh = [x for x in saved if x not in places]
    places.update((x, i) for i, x in enumerate(fresh, len(given) + len(results)))
    saved.sort(key=places.__getitem__)

    def first_half(arguments: list[ir.Value]) -> list[ir.Value]:
        values = _cloned(first, dict(zip(given, arguments, strict=True)))
        return [*(values[x] for x in results), *(_packed(values[x]) for x in fresh)]

    def second_half(arguments: list[ir.Value]) -> list[ir.Value]:
        pairs = zip([*saved, *waiting], arguments, strict=True)
        values = {old: _unpacked(new, old.type) for old, new in pairs}
        values = _cloned([op for op in ops if op in second], values)
        return [values[x] for x in rest]

    one = workspace.define(function, "first", [x.type for x in given], first_half)
    known = [*walk.function_type(one).inputs, *walk.function_type(one).results]
    passed = tuple(places[x] for x in saved)
    kinds = [*(known[i] for i in passed), *(x.type for x in waiting)]
    halves = one, workspace.define(function, "second", kinds, second_half)
    for half in halves:
        tidy_unknown_ops(half)
    return Split(*halves, passed)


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
