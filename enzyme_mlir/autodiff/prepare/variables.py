"""Turns local variables into SSA values. MLIR's `mem2reg` stops at loops and branches.

    %s = memref.alloca()
    store %zero, %s[]                    %sum = scf.for iter_args(%s = %zero)
    scf.for: store %s[] + %x, %s[]  =>     scf.yield %s + %x
    %sum = load %s[]

A front end gives every variable of a C or Fortran function such a slot. In memory, each of its
values would be overwritten by the next, and so be taped where it could be recomputed.
"""

from __future__ import annotations

from collections import defaultdict

from mlir import ir

from enzyme_mlir.analysis.joins import PARALLEL_MARK, STRUCTURED
from enzyme_mlir.ir import build, rewrite, types, walk

_NUMBERS = (ir.FloatType, ir.IntegerType, ir.IndexType, ir.ComplexType)

Values = dict[ir.Value, ir.Value]
"""What each variable holds."""


def variables_to_values(function: ir.Operation) -> None:
    slots = [x for x in walk.named(function, "memref.alloca") if _is_variable(x, function)]
    if slots:
        _Promotion(slots).visit(walk.body(function), {})
    for slot in slots:
        slot.erase()


def _is_variable(slot: ir.Operation, function: ir.Operation) -> bool:
    """Whether this is one number, which is only loaded and stored, in sequential control flow."""
    type_, users = slot.result.type, walk.users(slot.result)
    if set(types.shape(type_)) - {1} or not isinstance(types.element(type_), _NUMBERS):
        return False
    inner = [op for user in users for op in walk.around(user, slot.parent)]
    return (
        all(x.name == "memref.load" or _is_store_into(x, slot) for x in users)
        and all(x.name in STRUCTURED for x in inner + walk.around(slot, function))
        and all(PARALLEL_MARK not in x.attributes for x in inner)
    )


def _is_store_into(op: ir.Operation, slot: ir.Operation) -> bool:
    return op.name == "memref.store" and op.operands[1] == slot.result


class _Promotion:
    def __init__(self, slots: list[ir.Operation]) -> None:
        self._slots = {slot.result for slot in slots}
        self._written: dict[ir.Operation, dict[ir.Value, None]] = defaultdict(dict)
        for slot in slots:
            for store in (x for x in walk.users(slot.result) if _is_store_into(x, slot)):
                for op in walk.around(store, slot.parent):
                    self._written[op][slot.result] = None

    def visit(self, block: ir.Block, held: Values) -> None:
        """Rewrite a block, and leave in `held` what the variables hold at its end."""
        for op in walk.ops(block):
            if op.name == "memref.alloca" and op.result in self._slots:
                with build.before(op):
                    held[op.result] = build.constant(0, types.element(op.result.type))
            elif op.name == "memref.load" and op.operands[0] in self._slots:
                rewrite.replace(op, [held[op.operands[0]]])
            elif op.name == "memref.store" and op.operands[1] in self._slots:
                held[op.operands[1]] = op.operands[0]
                op.erase()
            elif op.name in STRUCTURED:
                self._pass_through(op, held)

    def _pass_through(self, op: ir.Operation, held: Values) -> None:
        """Make each variable that `op` writes one more of its results, and of its carries."""
        written = list(self._written.pop(op, ()))
        before, is_loop = [held[x] for x in written], op.name != "scf.if"
        if written and not is_loop and not len(op.regions[1].blocks):
            with ir.InsertionPoint(build.block(op, region=1)), op.location:
                build.op("scf.yield")
        for block in walk.blocks(op):
            entering = before
            if is_loop:
                entering = [block.add_argument(x.type, op.location) for x in before]
            held.update(zip(written, entering, strict=True))
            self.visit(block, held)
            if written:
                end = walk.terminator(block)
                rewrite.rebuild(end, [*end.operands, *(held[x] for x in written)])
        if written:
            op = rewrite.rebuild(op, [*op.operands, *before * is_loop], [x.type for x in before])
            held.update(zip(written, list(op.results)[-len(written) :], strict=True))
