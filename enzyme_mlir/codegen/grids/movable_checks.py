"""Run-time checks as ops that can move: a `cf.assert`, or control flow that holds nothing else."""

from __future__ import annotations

import math

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.indices import is_invariant
from enzyme_mlir.analysis.joins import Range, controls
from enzyme_mlir.codegen.grids.grid_loops import SERIAL_ITERATIONS, collapse, functions
from enzyme_mlir.ir import build, linalg, rewrite, types, vectors, walk
from enzyme_mlir.ir.remarks import scaffolding

_CONTROL = ("scf.for", "scf.if", "scf.yield")
_LLVM_DIVISIONS = ("llvm.sdiv", "llvm.udiv", "llvm.srem", "llvm.urem")


def is_check(op: ir.Operation) -> bool:
    """Whether all that `op` does is test integers and shapes. It touches no memory."""
    if len(op.results) or not walk.named(op, "cf.assert"):
        return False
    return all(x.name in (*_CONTROL, "cf.assert") or _is_integer_math(x) for x in walk.nested(op))


def _is_integer_math(op: ir.Operation) -> bool:
    if behaviour.dialect(op.name) not in ("arith", "memref", "ub") or not behaviour.is_pure(op):
        return op.name in behaviour.SHAPE_QUERIES
    kinds = (ir.IndexType, ir.IntegerType, ir.MemRefType)
    return all(isinstance(x.type, kinds) for x in (*op.operands, *op.results))


def assert_divisors(module: ir.Operation) -> None:
    """Check that no integer is divided by zero, for which a GPU makes up a result.

    %q = arith.divsi %a, %b     ==>     cf.assert %b != 0
                                        %q = arith.divsi %a, %b
    """
    for op in walk.named(module, *behaviour.DIVISIONS - {"math.ipowi"}, *_LLVM_DIVISIONS):
        if _may_be_zero(op.operands[1]):
            with build.before(op):
                _check_division(op)


def _may_be_zero(divisor: ir.Value) -> bool:
    source = walk.definer(divisor)
    if source is not None and source.name in ("arith.maxsi", "arith.maxui"):
        return not any((walk.constant_int(x) or 0) > 0 for x in source.operands)
    number = source.attributes["value"] if source and source.name == "arith.constant" else None
    if isinstance(number, ir.DenseElementsAttr) and number.is_splat:
        return not ir.IntegerAttr(number.get_splat_value()).value
    return not walk.constant_int(divisor)


def _check_division(op: ir.Operation) -> None:
    divisor = op.operands[1]
    if not types.is_tensor(divisor.type):
        for part in vectors.elements(divisor):
            build.require(build.cmpi("ne", part, 0), "integer division by zero")
        return

    def divide(parts: list[ir.Value]) -> list[ir.Value]:
        scalar = build.op(op.name, parts, [parts[0].type], walk.attributes(op))
        with build.before(scalar):
            _check_division(scalar)
        return [scalar.result]

    rewrite.replace(
        op, linalg.map_elements(list(op.operands), [types.element(divisor.type)], divide)
    )


def hoist_checks(module: ir.Operation) -> None:
    """Move before each loop the checks that all its iterations would make alike.

        scf.for %i = 0 to %n {            scf.if 0 < %n { cf.assert %fits }
          cf.assert %fits         ==>     scf.for %i = 0 to %n {

    Those that leave a grid are the host's, and a kernel without checks is not waited for.
    """
    for function in functions(module):
        for loop in walk.named(function, "scf.for") if walk.named(function, "cf.assert") else ():
            _hoist(loop)


def _hoist(loop: ir.Operation) -> None:
    body = walk.body(loop)
    varying, found = set[ir.Value](body.arguments), []
    for op in walk.ops(body):
        if is_check(op) and varying.isdisjoint(walk.inputs(op)):
            found.append(op)
        elif not (_is_integer_math(op) and varying.isdisjoint(op.operands)):
            varying.update(op.results)
    if not found:
        return

    def sources(op: ir.Operation) -> list[ir.Operation]:
        return [x for x in map(walk.definer, walk.inputs(op)) if x is not None and x.block == body]

    def check() -> list[ir.Value]:
        values: rewrite.ValueMap = {}
        for op in post_order(found, sources):
            rewrite.clone(op, values)
        return []

    with build.before(loop):
        order = "ult" if Range.of(loop).unsigned else "slt"
        build.if_else(build.cmpi(order, loop.operands[0], loop.operands[1]), check)
    for op in found:
        op.erase()


def spread_check(loop: ir.Operation) -> ir.Operation:
    """Return a grid that replaces a loop of nothing but checks, or that loop if it is short."""
    nest = [loop]
    while inner := [*filter(is_check, walk.ops(walk.body(nest[-1])))]:
        is_perfect = [op.name for op in inner] == ["scf.for"]
        if not is_perfect or not all(is_invariant(x, loop) for x in controls(inner[0])):
            break
        nest += inner
    counts = [Range.of(op).static_count() for op in walk.named(loop, "scf.for")]
    if None not in counts and math.prod(x or 1 for x in counts) <= SERIAL_ITERATIONS:
        return loop
    loop.location = scaffolding(loop)
    return collapse(nest)
