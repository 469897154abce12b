"""What activity analysis finds, for `--print-activity-analysis`."""

from __future__ import annotations

from collections.abc import Set
from contextlib import closing

from mlir import ir

import enzyme_mlir.autodiff.rules  # noqa: F401 (fills the rule tables)
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.callees import module_of
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.symbols import argument_marks

_PROBE = "enzyme.probe"


def activity_report(
    function: ir.Operation, const_arguments: Set[int], results_active: bool
) -> list[tuple[str, bool]]:
    """Return the tag of each tagged argument and op of `function`, and whether it is active."""
    with function.context, function.location, closing(Workspace(module_of(function))) as workspace:
        return _report(workspace, function, const_arguments, results_active)


def _report(
    workspace: Workspace, function: ir.Operation, constant: Set[int], results_active: bool
) -> list[tuple[str, bool]]:
    """Normalization rewrites the tagged ops, so an op that it must keep watches each one."""
    copy = workspace.copy(function, "tagged")
    tags: list[str] = []

    def watch(tag: ir.Attribute, values: list[ir.Value]) -> None:
        build.op(_PROBE, values, attributes={"number": build.i64(len(tags))})
        tags.append(tag.value if isinstance(tag, ir.StringAttr) else str(tag))

    with build.at_start(walk.body(copy)):
        for argument, attributes in zip(
            walk.body(copy).arguments, argument_marks(copy), strict=True
        ):
            if "enzyme.tag" in attributes:
                watch(attributes["enzyme.tag"], [argument])
    for op in walk.nested(copy)[1:]:
        if "tag" in op.attributes:
            with build.after(op) if len(op.results) else build.before(op):
                watch(op.attributes["tag"], list(op.results) or list(op.operands))

    normal = normalize(workspace, copy)
    watched = [
        (ir.IntegerAttr(op.attributes["number"]).value, list(op.operands))
        for op in walk.named(normal, _PROBE)
    ]
    for op in walk.named(normal, _PROBE):
        op.erase()
    type_ = walk.function_type(normal)
    arguments, results = (
        tuple(i for i, kind in enumerate(side) if types.is_differentiable(kind))
        for side in (type_.inputs, type_.results)
    )
    arguments = tuple(i for i in arguments if i not in constant)
    activity = workspace.activity(normal, Marks(arguments, results if results_active else ()))
    active = {number for number, values in watched if activity.positions(values)}
    return [(tag, number in active) for number, tag in enumerate(tags)]
