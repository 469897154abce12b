"""A whole function on values, with its `scf` ops, in StableHLO."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.stablehlo.raise_integers import unsigned
from enzyme_mlir.autodiff.stablehlo.raise_values import RAISED, raise_op, raised_type
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.ir import build, hlo, rewrite, walk


def raise_function(function: ir.Operation) -> None:
    with keeping_checkpoints(function):
        _raise_regions(function)
    rewrite.refresh_signature(function)


def _retype(values: Sequence[ir.Value]) -> None:
    for value in values:
        value.set_type(raised_type(value.type))


def _raise_regions(owner: ir.Operation) -> None:
    for block in walk.blocks(owner):
        _retype(list(block.arguments))
        for op in walk.ops(block):
            if op.name in RAISED:
                raise_op(op)
                continue
            _raise_regions(op)
            _retype(list(op.results))
            if op.name in _STRUCTURED:
                with build.before(op):
                    rewrite.replace(op, _STRUCTURED[op.name](op))


def _while(inits: Sequence[ir.Value], test: hlo.Body, body: hlo.Body) -> ir.Operation:
    kinds = [init.type for init in inits]
    loop = build.op("stablehlo.while", inits, kinds, regions=2)
    hlo.fill_region(loop, 0, kinds, test)
    hlo.fill_region(loop, 1, kinds, body)
    return loop


def _raise_for(op: ir.Operation) -> list[ir.Value]:
    iterations = Range.of(op)

    def test(state: list[ir.Value]) -> list[ir.Value]:
        compared = [state[0], iterations.upper]
        return [hlo.compare("LT", *(map(unsigned, compared) if iterations.unsigned else compared))]

    def body(state: list[ir.Value]) -> list[ir.Value]:
        carries = rewrite.move_block(walk.body(op), state)
        return [hlo.apply("add", state[0], iterations.step), *carries]

    inits = [iterations.lower, *list(op.operands)[3:]]
    loop = _while(inits, test, body)
    return list(loop.results)[1:]


def _raise_while(op: ir.Operation) -> list[ir.Value]:
    """StableHLO's test yields nothing else, so the first region runs ahead of each iteration."""
    first, second = walk.blocks(op)

    def body(state: list[ir.Value]) -> list[ir.Value]:
        return rewrite.move_block(first, rewrite.move_block(second, state[1:]))

    loop = _while(rewrite.clone_block(first, list(op.operands)), lambda state: state[:1], body)
    return list(loop.results)[1:]


def _raise_if(op: ir.Operation) -> list[ir.Value]:
    made = build.op("stablehlo.if", list(op.operands), op.results.types, regions=2)
    for position, region in enumerate(op.regions):
        with ir.InsertionPoint(build.block(made, region=position)):
            yielded = rewrite.move_block(region.blocks[0], []) if len(region.blocks) else []
            build.op("stablehlo.return", yielded)
    return list(made.results)


_STRUCTURED = {"scf.for": _raise_for, "scf.while": _raise_while, "scf.if": _raise_if}
