"""Computing a costly term once when several generics on tensors need it.

    %s = generic ins(%x) { sum += exp(x) }       %s, %e = generic ins(%x) { e = exp(x); sum += e }
    %g = generic ins(%x) { exp(x) * c }     =>   %g = generic ins(%e) { e * c }

The adjoint of a generic computes its body again, so this serves the gradient of any op with a
transcendental function in it. So it does a primal such as softmax, where fusion repeats the term.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic, Operand

COSTLY = frozenset(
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
    for op in walk.named(module, linalg.GENERIC):
        if len(op.results) and simd.is_scalar_arithmetic(walk.body(op)):
            for number, (inner, span) in _costly_terms(Generic(op), numbers).items():
                groups.setdefault((op.block, number), []).append((inner, span))
    for (first, span), *later in groups.values():
        if later:
            saved = _save(first, span)
            for inner, _ in later:
                _load(inner, saved)
    if any(len(group) > 1 for group in groups.values()):
        run_passes(module, "canonicalize")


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
            if inner.name in COSTLY and span is not None:
                found[term.number] = inner, span
    return found


def _rebuild(
    old: Generic, inputs: list[Operand], outputs: list[Operand], body: linalg.Body
) -> list[ir.Value]:
    """Replace a generic by one with more operands, and return the results that it gains."""
    results = list(linalg.create(inputs, outputs, body, old.reductions).results)
    rewrite.replace(old.op, results[: len(old.outputs)])
    return results[len(old.outputs) :]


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
