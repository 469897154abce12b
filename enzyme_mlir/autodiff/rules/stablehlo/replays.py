"""Readies a loop to run more than once, with its prints and checks left to one of the runs.

scf.for { custom_call @print(%x)    ==>    scf.for { %y = sine %x }
          %y = sine %x }
"""

from __future__ import annotations

import math

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.rules.stablehlo.custom_calls import target_of
from enzyme_mlir.dialect.callees import MODULES
from enzyme_mlir.ir import hlo, walk

_CUSTOM_CALL = "stablehlo.custom_call"
_SIDE_EFFECT = "has_side_effect"


def _acting(root: ir.Operation) -> list[ir.Operation]:
    return [op for op in walk.named(root, _CUSTOM_CALL) if target_of(op).acts(op)]


def prepare(loop: ir.Operation) -> bool:
    """Return whether running `loop` again changes nothing, once it has been silenced.

    What can be silenced is inlined. Other callees are checked when the loop is replayed.
    """
    if walk.named(loop, "func.call"):
        _inline_acting(loop)
    acting = _acting(loop)
    for op in acting:
        op.attributes[_SIDE_EFFECT] = ir.BoolAttr.get(True)
    return all(
        behaviour.access(op) is behaviour.NOTHING
        or (op.name == "func.call" and not behaviour.handles(op.operands))
        or (op in acting and target_of(op).can_silence(op))
        for op in walk.nested(loop)
    )


def _inline_acting(loop: ir.Operation) -> None:
    symbols = Symbols(next(x for x in walk.ancestors(loop) if x.name in MODULES))
    holders: set[ir.Operation] = set()
    for function in post_order(symbols.callees(loop), symbols.callees):
        if _acting(function) or not holders.isdisjoint(symbols.callees(function)):
            holders.add(function)
    inline_calls(
        loop, lambda x: found if (found := symbols.callee(x)) in holders else None, math.inf
    )


def acts(loop: ir.Operation) -> bool:
    """Whether a prepared loop has anything to `silence`."""
    return any(map(hlo.has_effects, walk.named(loop, _CUSTOM_CALL)))


def silence(loop: ir.Operation) -> None:
    for op in filter(hlo.has_effects, walk.named(loop, _CUSTOM_CALL)):
        if any(map(walk.is_used, op.results)):
            target_of(op).silence(op)
            op.attributes[_SIDE_EFFECT] = ir.BoolAttr.get(False)
        else:
            op.erase()
