"""The function that a request names, and its type."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.dialect.source import Cursor, Source
from enzyme_mlir.dialect.view import invalid
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import types, walk

FUNCTIONS = ("func.func", "llvm.func")
MODULES = ("builtin.module", "gpu.module")


def symbols_of(module: ir.Operation) -> dict[str, ir.Operation]:
    """Return the symbols that are defined directly in `module`."""
    return {
        op.attributes["sym_name"].value: op
        for block in walk.blocks(module)
        for op in walk.ops(block)
        if "sym_name" in op.attributes and isinstance(op.attributes["sym_name"], ir.StringAttr)
    }


def module_of(op: ir.Operation) -> ir.Operation:
    """Return the nearest module around `op`."""
    for outer in walk.ancestors(op):
        if outer.name in MODULES:
            return outer
    raise invalid(op, "must be inside a module")


class Callees:
    """Finds callees, listing each module once. It does not see functions that are added later."""

    def __init__(self) -> None:
        self._symbols: dict[ir.Operation, dict[str, ir.Operation]] = {}

    def find(self, op: ir.Operation, name: str) -> ir.Operation:
        module = module_of(op)
        if module not in self._symbols:
            self._symbols[module] = symbols_of(module)
        callee = self._symbols[module].get(name)
        if callee is None or callee.name not in FUNCTIONS:
            raise invalid(op, f"'{name}' does not name a func.func or llvm.func in this module")
        return callee


def callee_type(function: ir.Operation) -> ir.FunctionType:
    """Return the type of a `func.func` or `llvm.func` as a builtin function type."""
    if function.name == "func.func":
        return walk.function_type(function)

    def members(text: str) -> list[ir.Type]:
        return types.members(ir.Type.parse(f"!llvm.struct<({text})>", function.context))

    # The bindings have no accessors for `!llvm.func<result (arguments)>`.
    source = Source(str(function.attributes["function_type"]), "<type>", max_depth=None)
    cursor = Cursor(source, len("!llvm.func<"))
    start = cursor.expect(r"[!\w.]+", "a type").start
    cursor.accept_group("<")
    result, arguments = source.text[start : cursor.at], source[cursor.group("(").inside]
    if arguments.endswith("..."):
        raise error_at(function, "a variadic function cannot be differentiated or batched")
    results = [] if result == "void" else members(result)
    return ir.FunctionType.get(members(arguments), results, function.context)
