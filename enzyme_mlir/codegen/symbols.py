"""Symbols: those of a module, and those of the libraries in this process."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.ir import build, walk

_PROCESS = ctypes.CDLL(None)
_RESERVED = ("llvm.", "_mlir_", "dealloc_helper")


def is_loaded(name: str) -> bool:
    """Whether a library of this process defines `name`."""
    try:
        return "\0" not in name and _PROCESS[name] is not None
    except AttributeError:
        return False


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


def avoid_library_names(module: ir.Operation) -> None:
    """Rename private symbols such as `@exp` or `@free`, which generated calls would reach."""
    taken = ir.SymbolTable(module)
    for op in walk.ops(walk.body(module)):
        if is_defined(op) and not is_public(op):
            old = new = walk.symbol_name(op)
            if not old or "\0" in old or old.startswith(_RESERVED) or is_loaded(old):
                while new in taken:
                    new = f"local.{new}".replace("\0", "")
                ir.SymbolTable.replace_all_symbol_uses(old, new, module)
                ir.SymbolTable.set_symbol_name(op, new)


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


def declare(
    table: ir.SymbolTable, name: str, type_: ir.Type, marks: build.Attributes | None = None
) -> ir.Operation:
    """Return the function `name`, having declared it at the insertion point if there was none."""
    if name not in table:
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": ir.StringAttr.get("private"),
            "function_type": ir.TypeAttr.get(type_),
        }
        table.insert(build.op("func.func", attributes={**attributes, **(marks or {})}, regions=1))
    return table[name].operation


def add_missing(module: ir.Operation, source: str) -> Symbols:
    """Add those functions of the text `source` whose names `module` lacks."""
    symbols, parsed = Symbols(module), ir.Module.parse(source)
    with ir.InsertionPoint(walk.body(module)):
        for function in walk.ops(parsed.body):
            if walk.symbol_name(function) not in symbols:
                function.clone()
    return Symbols(module)


def call(
    function: ir.Operation, operands: Sequence[ir.Value], results: Sequence[ir.Type]
) -> ir.Operation:
    """Build a call to a `func.func` or an `llvm.func`."""
    if function.name == "func.func":
        return build.call(function, operands)
    attributes = {
        "callee": ir.FlatSymbolRefAttr.get(walk.symbol_name(function)),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        **build.segment_sizes(len(operands), 0),
    }
    return build.op("llvm.call", operands, results, attributes)
