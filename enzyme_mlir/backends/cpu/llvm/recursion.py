"""Stopping a recursion before it exhausts the stack.

Before a call within a cycle, the caller compares the address of its frame with the thread's limit.
The calls hand that down as an argument: asking the runtime costs as much as a small function does.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.backends.cpu import symbols
from enzyme_mlir.backends.cpu.failures import Failures, icmp
from enzyme_mlir.ir import build, llvm, rewrite, types, walk
from enzyme_mlir.runtime.stack import LIMIT

_CALLS = ("llvm.call", "llvm.invoke")
_DECLARATION = f"""llvm.func @{LIMIT}() -> i64
    attributes {{passthrough = [["memory", "0"], "nounwind", "willreturn"]}}"""

_Graph = dict[ir.Operation, list[ir.Operation]]


class _Calls:
    """The calls among the functions of a module in the LLVM dialect."""

    def __init__(self, module: ir.Operation) -> None:
        ops = walk.ops(walk.body(module))
        named = {walk.symbol_name(x): x for x in ops if x.name == "llvm.func" and walk.has_body(x)}
        self.callees: _Graph = {function: [] for function in named.values()}
        self.sites: _Graph = {function: [] for function in named.values()}
        """The direct calls of each function."""
        self.fixed: set[ir.Operation] = set()
        """The functions whose type must stay as it is."""
        self.indirect: list[ir.Operation] = []
        addressed = []
        for op in walk.named(module, *_CALLS, "llvm.mlir.addressof"):
            key = "global_name" if op.name == "llvm.mlir.addressof" else "callee"
            target = named.get(walk.text(op, key)) if key in op.attributes else None
            if key not in op.attributes:
                self.indirect.append(op)
            elif target is not None and key == "global_name":
                addressed.append(target)
            elif target is not None:
                self.callees[_function_of(op)].append(target)
                self.sites[target].append(op)
            if key == "callee" and not _is_plain(op):
                self.fixed.update(filter(None, [_function_of(op), target]))
        for caller in dict.fromkeys(map(_function_of, self.indirect)):
            self.callees[caller] += addressed
        self.fixed.update(addressed)

    def recursive(self) -> list[ir.Operation]:
        """Return the functions on a cycle, or on a path from one cycle to another."""
        callees = self.callees
        order = {f: k for k, f in enumerate(post_order(callees, callees.__getitem__))}
        callers: _Graph = {function: [] for function in callees}
        heads = []
        for function in callees:
            for callee in callees[function]:
                callers[callee].append(function)
                heads += [callee] * (order[callee] >= order[function])
        above = set(post_order(heads, callers.__getitem__))
        return [x for x in post_order(heads, callees.__getitem__) if x in above]


def guard_recursion(module: ir.Operation, failures: Failures) -> None:
    calls = _Calls(module)
    if not (recursive := calls.recursive()):
        return
    ask = symbols.add_missing(module, _DECLARATION)[LIMIT]
    handed = {x: _add_argument(x) for x in recursive if x not in calls.fixed}

    def limit_in(function: ir.Operation) -> ir.Value:
        if function in handed:
            return handed[function]
        return symbols.call(ask, [], [types.integer(64)]).result

    recurring = {*calls.indirect, *(call for callee in recursive for call in calls.sites[callee])}
    for function in recursive:
        with build.at_start(walk.body(function)):
            frame = llvm.alloca(types.integer(8))
        for call in filter(recurring.__contains__, walk.named(function, *_CALLS)):
            with build.before(call):
                # The address escapes, so LLVM cannot make a loop of an endless recursion.
                is_deep = icmp("ult", llvm.address(frame), limit_in(function))
                failures.refuse(is_deep, "the recursion through this call exhausts the stack")
    for call in (call for function in handed for call in calls.sites[function]):
        with build.before(call):
            operands = [*call.operands, limit_in(_function_of(call))]
        call = rewrite.rebuild(call, operands)
        call.attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(operands), 0])
        _extend_marks(call)


def _function_of(call: ir.Operation) -> ir.Operation:
    return call.block.owner.operation


def _is_plain(call: ir.Operation) -> bool:
    attributes = call.attributes
    return (
        call.name == "llvm.call"
        and "var_callee_type" not in attributes
        and "musttail" not in str(attributes.get("TailCallKind"))
        and not walk.integers(call, "op_bundle_sizes")
    )


def _add_argument(function: ir.Operation) -> ir.Value:
    body = walk.body(function)
    type_ = str(function.attributes["function_type"]).removesuffix(")>")
    extended = ir.Type.parse(f"{type_}{', ' if len(body.arguments) else ''}i64)>")
    function.attributes["function_type"] = ir.TypeAttr.get(extended)
    _extend_marks(function)
    return body.add_argument(types.integer(64), function.location)


def _extend_marks(op: ir.Operation) -> None:
    if "arg_attrs" in op.attributes:
        marks = [*ir.ArrayAttr(op.attributes["arg_attrs"]), ir.DictAttr.get({})]
        op.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
