"""The sharding annotations of values, carried over to their derivatives and lanes."""

from __future__ import annotations

import re

from mlir import ir

from enzyme_mlir.dialect.callees import callee_type
from enzyme_mlir.dialect.requests import Derivative, Role, Slot, signature

SHARDY, GSPMD = "sdy.sharding", "mhlo.sharding"
_AXES_START = re.compile(r", \[(?=[{\]])")


def with_lanes(sharding: ir.Attribute, lanes: str = "{?}") -> ir.Attribute:
    """Add a leading axis to Shardy's annotation. By default the partitioner decides its split."""
    head, axes = _AXES_START.split(str(sharding), maxsplit=1)
    return ir.Attribute.parse(f"{head}, [{lanes}{'' if axes.startswith(']') else ', '}{axes}")


def annotate(function: ir.Operation, primal: ir.Operation, derivative: Derivative) -> None:
    """Shard each argument and result of a derivative like the value of `primal` it belongs to."""

    def marks(slot: Slot, side: str) -> ir.Attribute:
        side = {Role.SEED: "res_attrs", Role.GRADIENT: "arg_attrs"}.get(slot.role, side)
        given = ir.ArrayAttr(primal.attributes[side]) if side in primal.attributes else None
        own = ir.DictAttr.get({}) if given is None else ir.DictAttr(given[slot.position])
        found = {name: own[name] for name in (SHARDY, GSPMD) if name in own}
        if slot.role is not Role.PRIMAL and derivative.width > 1:
            found = {SHARDY: with_lanes(own[SHARDY])} if SHARDY in own else {}
        return ir.DictAttr.get(found)

    slots = signature(derivative, callee_type(primal))
    for side, group in (("arg_attrs", slots.operands), ("res_attrs", slots.results)):
        found = [marks(slot, side) for slot in group]
        if any(len(ir.DictAttr(each)) for each in found):
            function.attributes[side] = ir.ArrayAttr.get(found)
