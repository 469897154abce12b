"""The functions and globals of a module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir

from enzyme_mlir.ir import build, llvm, walk


def is_public(op: ir.Operation) -> bool:
    return "sym_visibility" not in op.attributes or walk.text(op, "sym_visibility") == "public"


def is_defined(op: ir.Operation) -> bool:
    """Whether `op` is a function with a body or a global with a value."""
    if op.name in ("memref.global", "llvm.mlir.global"):
        given = "initial_value" in op.attributes or "value" in op.attributes
        return given or bool(walk.blocks(op))
    return op.name in ("func.func", "llvm.func") and walk.has_body(op)


def public_functions(module: ir.Operation) -> list[ir.Operation]:
    return [
        op
        for op in walk.ops(walk.body(module))
        if op.name in ("func.func", "llvm.func") and walk.has_body(op) and is_public(op)
    ]


def copy_of(ops: Iterable[ir.Operation], location: ir.Location) -> ir.Module:
    """Return a new module that holds copies of `ops`."""
    module = ir.Module.create(location)
    with ir.InsertionPoint(module.body):
        for op in ops:
            op.clone()
    return module


def references(module: ir.Operation) -> dict[str, list[ir.Operation]]:
    """Return the calls, requests and addresses that name each symbol."""
    found: dict[str, list[ir.Operation]] = {}
    for op in walk.nested(module):
        if op.name.startswith(("func.", "enzyme.", "llvm.call", "llvm.mlir.addressof")):
            for attribute in walk.attributes(op).values():
                if isinstance(attribute, ir.FlatSymbolRefAttr):
                    found.setdefault(attribute.value, []).append(op)
    return found


def mark(function: ir.Operation, *marks: str | tuple[str, str]) -> None:
    """Give a function attributes of LLVM's, each a name or a name and a value."""
    given = function.attributes.get("passthrough")
    entries = [] if given is None else list(ir.ArrayAttr(given))
    for entry in marks:
        if isinstance(entry, str):
            entries.append(ir.StringAttr.get(entry))
        else:
            entries.append(ir.ArrayAttr.get([ir.StringAttr.get(part) for part in entry]))
    function.attributes["passthrough"] = ir.ArrayAttr.get(entries)


def argument_marks(function: ir.Operation) -> list[dict[str, ir.Attribute]]:
    """Return the attributes of each argument of a function that has a body."""
    marks = [dict[str, ir.Attribute]() for _ in range(len(walk.body(function).arguments))]
    if "arg_attrs" in function.attributes:
        listed = ir.ArrayAttr(function.attributes["arg_attrs"])
        for position, given in enumerate(map(ir.DictAttr, listed)):
            marks[position].update((given[k].name, given[k].attr) for k in range(len(given)))
    return marks


def set_argument_marks(function: ir.Operation, marks: Sequence[dict[str, ir.Attribute]]) -> None:
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(x) for x in marks])


def call(
    function: ir.Operation, operands: Sequence[ir.Value], results: Sequence[ir.Type]
) -> ir.Operation:
    """Build a call to a `func.func` or an `llvm.func`."""
    if function.name == "func.func":
        return build.call(function, operands)
    return llvm.call(walk.symbol_name(function), operands, results)
