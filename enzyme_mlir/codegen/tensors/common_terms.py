"""Computing a costly term or a fold once when several generics on tensors need it, as adjoints do.

%s = generic ins(%x) { sum += exp(x) }         %s, %e = generic ins(%x) { e = exp(x); sum += e }
%g = generic ins(%x) { exp(x) * c }      =>    %g = generic ins(%e) { e * c }
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.codegen import generics
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
from enzyme_mlir.ir.generic import Generic, Operand

_COSTLY = frozenset(
    f"math.{name}" for name in "cos erf exp exp2 expm1 log log1p log2 powf sin tan tanh".split()
)


class _Term(NamedTuple):
    number: int
    """Equal for terms that are computed from the same elements in the same way."""
    span: int | None = None
    """An input that it depends on, and that has one element for each point of the loops."""


def share_terms(module: ir.Operation) -> None:
    numbers: dict[Hashable, int] = {}
    groups: dict[tuple[ir.Block, int], list[tuple[ir.Operation, int]]] = {}
    for op in walk.named(module, generics.NAME):
        if len(op.results) and generics.is_scalar_arithmetic(walk.body(op)):
            for number, (inner, span) in _costly_terms(Generic(op), numbers).items():
                groups.setdefault((op.block, number), []).append((inner, span))
    for (first, span), *later in groups.values():
        if later:
            saved = _save(first, span)
            for inner, _ in later:
                _load(inner, saved)


def share_reductions(module: ir.Operation) -> None:
    """Replace a plain fold by a later generic that repeats it, as the adjoint of a maximum does."""
    for block in dict.fromkeys(op.block for op in walk.named(module, generics.NAME)):
        folds: dict[Hashable, ir.Operation] = {}
        for op in walk.ops(block):
            if folds and not behaviour.is_pure(op):
                folds.clear()  # It may be a check that a later op relies on.
            for position, result in enumerate(op.results if op.name == generics.NAME else ()):
                if (key := _fold_key(Generic(op), position)) is None:
                    continue
                if len(op.results) == 1:
                    folds[key] = op
                elif key in folds and _hoist(op, folds[key]):
                    rewrite.replace(folds.pop(key), [result])
                    break


def _fold_key(op: Generic, position: int) -> Hashable | None:
    """Describe an output that is one op on itself and the element of the only input."""
    fold, output = walk.definer(op.yields[position]), op.outputs[position]
    if (
        fold is None
        or len(op.inputs) != 1
        or not types.is_tensor(op.inputs[0].value.type)
        or not op.inputs[0].is_visited_once
        or not generics.is_scalar_arithmetic(op.body)
        or list(fold.operands) != [op.previous[position], op.arguments[0]]
    ):
        return None
    return fold.name, *fold.attributes.values(), *op.inputs[0], *output


def _hoist(op: ir.Operation, first: ir.Operation) -> bool:
    """Move `op` before `first`, with the later ops that it needs, unless it needs `first`."""

    def late(user: ir.Operation) -> list[ir.Operation]:
        sources = map(walk.definer, [*user.operands, *walk.captured(user)])
        here = (x for x in sources if x is not None and x.block == first.block)
        return [x for x in here if not x.is_before_in_block(first)]

    if first in (order := post_order([op], late)):
        return False
    for moved in order:
        moved.move_before(first)
    return True


def _costly_terms(op: Generic, numbers: dict[Hashable, int]) -> dict[int, tuple[ir.Operation, int]]:
    """Return, by number, each costly op of the body that depends on the inputs alone."""

    def number(*key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    terms: dict[ir.Value, _Term | None] = dict.fromkeys(op.previous)
    for position, (operand, element) in enumerate(zip(op.inputs, op.arguments, strict=False)):
        spans = types.is_tensor(operand.value.type) and operand.is_visited_once
        terms[element] = _Term(number(operand.value, str(operand.map)), position if spans else None)
    found = {}
    for inner in walk.ops(op.body)[:-1]:
        given = [terms[x] if x in terms else _Term(number(x)) for x in inner.operands]
        known = [term for term in given if term is not None]
        terms.update(dict.fromkeys(inner.results))
        if len(known) == len(given) and len(inner.results) == 1 and inner.name != "linalg.index":
            options = (*inner.attributes.values(), inner.result.type)
            span = next((term.span for term in known if term.span is not None), None)
            term = _Term(number(inner.name, *options, *(x.number for x in known)), span)
            terms[inner.result] = term
            if inner.name in _COSTLY and span is not None:
                found[term.number] = inner, span
    return found


def _rebuild(
    old: Generic, inputs: list[Operand], outputs: list[Operand], body: linalg.Body
) -> list[ir.Value]:
    """Replace a generic by one with more operands, and return the results that it gains."""
    values, maps = [[x.value for x in side] for side in (inputs, outputs)], inputs + outputs
    made = linalg.generic(values[0], values[1], [x.map for x in maps], old.reductions, body)
    results, count = list(made.results), len(old.outputs)
    rewrite.replace(old.op, list(results[:count]))
    return list(results[count:])


def _save(term: ir.Operation, span: int) -> Operand:
    """Make the result of `term` one more output of its generic."""
    old = Generic(term.block.owner.operation)
    with build.before(old.op):
        blank = old.inputs[span].blank(term.result.type)
        body = lambda elements: [*rewrite.move_block(old.body, elements[:-1]), term.result]  # noqa: E731
        return blank.holding(*_rebuild(old, old.inputs, [*old.outputs, blank], body))


def _load(term: ir.Operation, saved: Operand) -> None:
    """Replace `term` by one more input of its generic."""
    old = Generic(term.block.owner.operation)

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        rewrite.replace(term, [elements.pop(len(old.inputs))])
        return rewrite.move_block(old.body, elements)

    with build.before(old.op):
        _rebuild(old, [*old.inputs, saved], old.outputs, body)
