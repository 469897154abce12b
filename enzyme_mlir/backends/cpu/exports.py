"""Choosing the functions that Python will call, before anything is differentiated."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.aliasing import NOALIAS
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import build, symbols, types, walk

ENTRY = "enzyme.entry"
"""Marks a public function with the name under which it is called from outside."""


def mark_entries(module: ir.Operation, overlapping: bool) -> None:
    """Unless they may be `overlapping`, the buffers of a call from outside are distinct.

    func.func @f(%a: memref<f64>)   =>   func.func @f(%a: memref<f64> {llvm.noalias})
                                             attributes {enzyme.entry = "f"}

    A function that the module itself uses stays as it is, and a copy becomes the entry.
    """
    table, used = ir.SymbolTable(module), symbols.references(module)
    for function in filter(_is_callable, symbols.public_functions(module)):
        name = walk.symbol_name(function)
        if function.name == "func.func" and (marks := _marks(function, overlapping)) is not None:
            if name in used:
                with build.after(function):
                    function = function.clone().operation
                table.insert(function)
            function.attributes["arg_attrs"] = marks
        function.attributes[ENTRY] = ir.StringAttr.get(name)


def entries_of(module: ir.Operation) -> dict[str, ir.Operation]:
    return {
        walk.text(x, ENTRY): x for x in symbols.public_functions(module) if ENTRY in x.attributes
    }


def _is_callable(function: ir.Operation) -> bool:
    try:
        signature_of(function)
    except Error:
        return False
    return True


def _marks(function: ir.Operation, overlapping: bool) -> ir.Attribute | None:
    """Return the argument attributes that the function has as an entry, if they differ."""
    inputs, given = walk.function_type(function).inputs, function.attributes.get("arg_attrs")
    old = [ir.DictAttr.get({})] * len(inputs) if given is None else list(ir.ArrayAttr(given))
    new = []
    for type_, marks in zip(inputs, old, strict=True):
        entries = map(ir.DictAttr(marks).__getitem__, range(len(ir.DictAttr(marks))))
        kept = {mark.name: mark.attr for mark in entries if mark.name != NOALIAS}
        if types.is_memref(type_) and not overlapping:
            kept[NOALIAS] = ir.UnitAttr.get()
        new.append(ir.DictAttr.get(kept))
    return ir.ArrayAttr.get(new) if new != old else None
