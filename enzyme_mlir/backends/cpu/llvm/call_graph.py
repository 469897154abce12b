"""The calls in a module of the LLVM dialect, and giving its functions further arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from mlir import ir

from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import rewrite, walk

CALLS = ("llvm.call", "llvm.invoke")

_Graph = dict[ir.Operation, list[ir.Operation]]


class CallGraph:
    def __init__(self, module: ir.Operation) -> None:
        named = {walk.symbol_name(x): x for x in defined_functions(module)}
        self.callees: _Graph = {function: [] for function in named.values()}
        self.sites: _Graph = {function: [] for function in named.values()}
        """The direct calls of each function."""
        self.fixed: set[ir.Operation] = set()
        """The functions whose type must stay as it is."""
        self.indirect: list[ir.Operation] = []
        addressed = []
        for op in walk.named(module, *CALLS, "llvm.mlir.addressof"):
            key = "global_name" if op.name == "llvm.mlir.addressof" else "callee"
            target = named.get(walk.text(op, key)) if key in op.attributes else None
            is_edge = key == "callee" and (target is not None or key not in op.attributes)
            if is_edge and function_of(op) not in self.callees:
                raise error_at(op, "this call has not passed --enzyme-convert-to-llvm")
            if key not in op.attributes:
                self.indirect.append(op)
            elif target is not None and key == "global_name":
                addressed.append(target)
            elif target is not None:
                self.callees[function_of(op)].append(target)
                self.sites[target].append(op)
            if key == "callee" and not _is_plain(op):
                self.fixed.update(filter(None, [function_of(op), target]))
        for caller in dict.fromkeys(map(function_of, self.indirect)):
            self.callees[caller] += addressed
        self.fixed.update(addressed)


def uses_in(module: ir.Operation) -> Callable[[ir.Operation], list[ir.Operation]]:
    """Return what finds the functions and globals that an op calls or takes the address of."""
    ops = walk.ops(walk.body(module))
    named = {walk.symbol_name(op): op for op in ops if "sym_name" in op.attributes}

    @cache
    def used_by(op: ir.Operation) -> list[ir.Operation]:
        users = walk.named(op, *CALLS, "llvm.mlir.addressof")
        attributes = [x for user in (op, *users) for x in user.attributes.values()]
        attributes += [x for y in attributes if isinstance(y, ir.ArrayAttr) for x in y]
        names = (x.value for x in attributes if isinstance(x, ir.FlatSymbolRefAttr))
        return [named[x] for x in dict.fromkeys(names) if x in named]

    return used_by


def defined_functions(module: ir.Operation) -> list[ir.Operation]:
    return [x for x in walk.ops(walk.body(module)) if x.name == "llvm.func" and walk.has_body(x)]


def function_of(op: ir.Operation) -> ir.Operation:
    return op.block.owner.operation


def _is_plain(call: ir.Operation) -> bool:
    attributes = call.attributes
    return (
        call.name == "llvm.call"
        and "var_callee_type" not in attributes
        and "musttail" not in str(attributes.get("TailCallKind"))
        and not walk.integers(call, "op_bundle_sizes")
    )


def add_argument(function: ir.Operation, type_: ir.Type) -> ir.Value:
    body = walk.body(function)
    head = str(function.attributes["function_type"]).removesuffix(")>")
    extended = ir.Type.parse(f"{head}{', ' if len(body.arguments) else ''}{type_})>")
    function.attributes["function_type"] = ir.TypeAttr.get(extended)
    _extend_marks(function, 1)
    return body.add_argument(type_, function.location)


def add_operands(call: ir.Operation, more: Sequence[ir.Value]) -> None:
    """Replace a direct call by one that has further operands."""
    call = rewrite.rebuild(call, [*call.operands, *more])
    call.attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(call.operands), 0])
    _extend_marks(call, len(more))


def _extend_marks(op: ir.Operation, count: int) -> None:
    if "arg_attrs" in op.attributes:
        marks = [*ir.ArrayAttr(op.attributes["arg_attrs"]), *[ir.DictAttr.get({})] * count]
        op.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
