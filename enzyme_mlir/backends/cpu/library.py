"""What a program calls and does not define: the runtime, and the libraries of this process."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.backends.cpu.llvm.words import constant
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import Error, error_at, position_of
from enzyme_mlir.files import packaged
from enzyme_mlir.ir import build, llvm, symbols, types, walk
from enzyme_mlir.runtime.native import FAIL, FUNCTIONS

CHECKS = "enzyme.checks"
"""Lists on a module each check's message, as the name of its location. They count from 1."""

_PROCESS = ctypes.CDLL(None)
_RESERVED = ("llvm.", "_mlir_", "dealloc_helper")


class Library:
    """Builds calls of the functions of `library.mlir`, and adds each to the module once."""

    def __init__(self, module: ir.Operation) -> None:
        self._module, self._added = module, set[str]()

    def call(
        self, name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type] = ()
    ) -> ir.Operation:
        if name not in self._added and name not in ir.SymbolTable(self._module):
            source = ir.Module.parse(packaged("backends/cpu/library.mlir"))
            with ir.InsertionPoint(walk.body(self._module)):
                ir.SymbolTable(source.operation)[name].clone()
        self._added.add(name)
        return llvm.call(name, operands, results)


def lower_assertions(module: ir.Operation) -> None:
    """Have an assertion that fails leave through the runtime. Their numbers go on from any before.

    cf.assert %ok, "why" loc(L)   =>   module attributes {enzyme.checks = [loc("why"(L))]}
                                       scf.if %ok {} else { llvm.call @_mlir_enzyme_fail(1) }
    """
    if not (assertions := walk.named(module, "cf.assert")):
        return
    library, checks = Library(module), _checks(module)

    def leave(number: int) -> list[ir.Value]:
        return list(library.call(FAIL, [constant(number, types.integer(32))]).results)

    for op in assertions:
        checks.append(ir.Location.name(walk.text(op, "msg"), op.location).attr)
        with build.before(op):
            build.if_else(op.operands[0], list, partial(leave, len(checks)))
        op.erase()
    module.attributes[CHECKS] = ir.ArrayAttr.get(checks)
    if all(op.name.startswith("llvm.") for op in walk.ops(walk.body(module))):
        run_passes(module, "convert-scf-to-cf", "convert-cf-to-llvm")


def errors_of(module: ir.Operation) -> list[Error]:
    """Return what each check says when it fails."""
    named = map(ir.Location.from_attr, _checks(module))
    return [Error(each.name_str, position_of(each)) for each in named]


def _checks(module: ir.Operation) -> list[ir.Attribute]:
    listed = module.attributes.get(CHECKS)
    return list(listed) if isinstance(listed, ir.ArrayAttr) else []


def _is_loaded(name: str) -> bool:
    """Whether a library of this process defines `name`."""
    try:
        return "\0" not in name and _PROCESS[name] is not None
    except AttributeError:
        return False


def avoid_library_names(module: ir.Operation) -> None:
    """Rename the private symbols that generated calls would reach.

    func.func private @free(...)   =>   func.func private @local.free(...)
    """
    taken = ir.SymbolTable(module)
    for op in walk.ops(walk.body(module)):
        if symbols.is_defined(op) and not symbols.is_public(op):
            old = new = walk.symbol_name(op)
            if not old or "\0" in old or old.startswith(_RESERVED) or _is_loaded(old):
                while new in taken:
                    new = f"local.{new}".replace("\0", "")
                ir.SymbolTable.replace_all_symbol_uses(old, new, module)
                ir.SymbolTable.set_symbol_name(op, new)


def imports_of(module: ir.Operation) -> list[str]:
    """Return which functions of the runtime a module needs, having refused a missing symbol."""
    ops = [op for op in walk.ops(walk.body(module)) if op.name in ("llvm.func", "llvm.mlir.global")]
    declared = [walk.symbol_name(op) for op in ops if not symbols.is_defined(op)]
    for name in declared:
        if not (name in FUNCTIONS or _is_loaded(name) or name.startswith("llvm.")):
            for user in symbols.references(module).get(name, ()):
                raise error_at(user, f"@{name} has no body, and no loaded library defines it")
    return [name for name in declared if name in FUNCTIONS]
