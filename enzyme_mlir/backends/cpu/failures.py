"""The run-time checks of hosted code. One that fails leaves through the runtime."""

from __future__ import annotations

from functools import partial

from mlir import ir

from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.words import word
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import build, walk
from enzyme_mlir.runtime.library import FAIL

CHECKS = "enzyme.checks"
"""Lists on a module each check's message, as the name of its location. They count from 1."""


def lower_assertions(module: ir.Operation) -> None:
    """Number the assertions, after any that the module lists already.

    cf.assert %ok, "why" loc(L)   =>   module attributes {enzyme.checks = [loc("why"(L))]}
                                       scf.if %ok {} else { llvm.call @_mlir_enzyme_fail(1) }
    """
    if not (assertions := walk.named(module, "cf.assert")):
        return
    library, checks = Library(module), _checks(module)

    def leave(number: int) -> list[ir.Value]:
        return list(library.call(FAIL, [word(number)]).results)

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
