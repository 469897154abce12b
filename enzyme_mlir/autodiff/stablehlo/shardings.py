"""The sharding annotations of values, carried over to their derivatives and lanes."""

from __future__ import annotations

import re

from mlir import ir

from enzyme_mlir.dialect.callees import callee_type
from enzyme_mlir.dialect.requests import Derivative, Role, Slot, signature
from enzyme_mlir.ir import build, hlo, rewrite, types, walk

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


def drop_scalar_constraints(root: ir.Operation) -> None:
    """A scalar cannot be split. Its constraint would only hide a constant or a loop's counter."""
    for op in walk.named(root, "sdy.sharding_constraint", "stablehlo.custom_call"):
        is_constraint = (
            op.name.startswith("sdy.") or walk.text(op, "call_target_name") == "Sharding"
        )
        if is_constraint and not hlo.rank(op.result):
            rewrite.replace(op, list(op.operands))


def ifs_to_cases(root: ir.Operation) -> None:
    """Shardy carries shardings through a `case`, but gathers the results of an `if`."""
    for op in walk.named(root, "stablehlo.if"):
        with build.before(op):
            index = hlo.convert(op.operands[0], types.integer(32))
            case = build.op("stablehlo.case", [index], op.results.types, regions=2)
        for old, new in zip(reversed(op.regions), case.regions, strict=True):
            old.blocks[0].append_to(new)
        rewrite.replace(op, list(case.results))
