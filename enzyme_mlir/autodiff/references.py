"""Which symbols an op refers to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain, count

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.dialect.callees import module_of, symbols_of
from enzyme_mlir.ir import walk


def referenced_names(root: ir.Operation) -> list[str]:
    """Return the flat symbol references in the attributes of `root` and the ops inside it."""
    return [
        attribute.value
        for op in walk.nested(root)
        for attribute in walk.attributes(op).values()
        if isinstance(attribute, ir.FlatSymbolRefAttr)
    ]


def reachable(module: ir.Operation, roots: Iterable[ir.Operation]) -> list[ir.Operation]:
    """Return `roots` and the symbols of `module` that they refer to, directly or not."""
    symbols = symbols_of(module)
    return post_order(roots, lambda op: [symbols[x] for x in referenced_names(op) if x in symbols])


def unused_name(module: ir.Operation, name: str) -> str:
    """Return `name`, with a number after it if `module` has such a symbol."""
    return first_unused(name, symbols_of(module).__contains__)


def first_unused(name: str, is_taken: Callable[[str], bool]) -> str:
    """Return the first of `name`, `name_0`, `name_1` and so on that is not taken."""
    return next(x for x in chain([name], (f"{name}_{n}" for n in count())) if not is_taken(x))


def rename(symbol: ir.Operation, name: str) -> None:
    """Rename a symbol and its uses. Another symbol that has the name gives it up."""
    module = module_of(symbol)
    holder = symbols_of(module).get(name, symbol)
    if holder != symbol:
        rename(holder, unused_name(module, name))
    ir.SymbolTable.replace_all_symbol_uses(walk.symbol_name(symbol), name, module)
    ir.SymbolTable.set_symbol_name(symbol, name)
