"""A call of a function with a custom rule keeps its types, since the rule is written for them.

Once no derivative is still to come the rule has no use, and the body can be promoted.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff.promote.retype import is_narrow
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import walk


def without_rules(workspace: Workspace, root: ir.Operation) -> ir.Operation:
    """Return `root`, or a copy that calls the bodies of such functions on narrow buffers."""
    symbols = workspace.symbols

    def is_closed(call: ir.Operation) -> bool:
        is_ruled = symbols.definition(call) is not None and symbols.callee(call) is None
        return is_ruled and any(is_narrow(x.type) for x in behaviour.handles(call.operands))

    @cache
    def body_of(function: ir.Operation) -> ir.Operation | None:
        # A body may hold what no transform can take: that is one reason to give it a rule.
        with suppress(Error):
            return workspace.normalize(function)
        return None

    def define(_: ir.Operation, copy: ir.Operation) -> None:
        for call in walk.named(copy, "func.call"):
            callee = body_of(symbols.definition(call)) if is_closed(call) else symbols.callee(call)
            if callee is not None:
                retarget(call, copies[callee])

    if not any(is_closed(x) for f in workspace.closure(root) for x in walk.named(f, "func.call")):
        return root
    copies = Variants(lambda function: workspace.copy(function, "opened"), define)
    opened = copies[root]
    copies.finish()
    return opened
