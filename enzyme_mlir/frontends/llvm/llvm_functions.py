"""Turns the functions, calls and branches of the `llvm` dialect into those of `func` and `cf`."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.calls import INACTIVE_MARK, Symbols
from enzyme_mlir.dialect.callees import callee_type
from enzyme_mlir.dialect.custom_rules import has_rule
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, llvm, rewrite, types, walk
from enzyme_mlir.ir.symbols import argument_marks

FRAME_MARK = "enzyme.frame"
"""Marks an `llvm.alloca` of fixed size that runs once for each call of its function."""

_BRANCHES = {"llvm.br": "cf.br", "llvm.cond_br": "cf.cond_br", "llvm.switch": "cf.switch"}
_TERMINATORS = ("llvm.return", "llvm.unreachable", *_BRANCHES)
_BRANCH_ATTRIBUTES = ("operandSegmentSizes", "case_values", "case_operand_segments")
_CALL_ATTRIBUTES = ("callee", "no_inline", INACTIVE_MARK)
_HINTS = (
    "llvm.intr.assume",
    "llvm.intr.dbg.declare",
    "llvm.intr.dbg.label",
    "llvm.intr.dbg.value",
    "llvm.intr.experimental.noalias.scope.decl",
    "llvm.intr.lifetime.end",
    "llvm.intr.lifetime.start",
    "llvm.intr.prefetch",
)
"""What these say of the primal need not hold once a reverse sweep follows it."""


def as_func(source: ir.Operation) -> ir.Operation:
    """Move the body of an `llvm.func` to a new `func.func`, which is not in the symbol table."""
    type_ = callee_type(source)
    with build.after(source):
        function = build.prototype(f"{walk.symbol_name(source)}.body", type_.inputs, type_.results)
    build.move_regions(source, function)
    return function


def convert_body(symbols: Symbols, function: ir.Operation, copy: ir.Operation) -> None:
    """Convert `copy`, a `func.func` with the body of `function`, and put its variables in SSA form.

    Its `func.call`s may then name an `llvm.func`, so each must be inlined or given another callee.
    """
    _copy_by_value(function, walk.body(copy))
    if not (found := walk.prefixed(copy, "llvm.")):
        return
    if "no_inline" in function.attributes:
        copy.attributes["no_inline"] = ir.UnitAttr.get()
    has_variables = any(op.name == "llvm.alloca" for op in found)
    for op in found:
        if op.name == "llvm.intr.masked.scatter":
            raise error_at(op, f"cannot tell what '{op.name}' writes through a vector of pointers")
        if op.name in _HINTS:
            op.erase()
        elif op.name == "llvm.call":
            _convert_call(symbols, op)
        elif op.name in _TERMINATORS:
            _convert_terminator(op, walk.function_type(copy).results)
    if has_variables:
        run_passes(copy, "sroa,mem2reg")
        _mark_frame(copy)


def outline_body(symbols: Symbols, function: ir.Operation) -> None:
    """Move the body of an `llvm.func` to a new `func.func`, where it can be bufferized."""
    type_, body = callee_type(function), as_func(function)
    symbols.table.insert(body)
    for op in walk.named(body, *_TERMINATORS):
        _convert_terminator(op, type_.results)
    with ir.InsertionPoint(entry := build.block(function, type_.inputs)), function.location:
        build.op("llvm.return", list(build.call(body, list(entry.arguments)).results))


def _copy_by_value(function: ir.Operation, entry: ir.Block) -> None:
    """Have `entry` copy what each `llvm.byval` argument of `function` points to."""
    for argument, mark in zip(entry.arguments, argument_marks(function), strict=True):
        if "llvm.byval" in mark and types.is_pointer(argument.type):
            element = ir.TypeAttr(mark["llvm.byval"]).value
            with build.after_definition(argument):
                own = llvm.alloca(element)
                if "llvm.align" in mark:
                    alignment = ir.IntegerAttr(mark["llvm.align"]).value
                    own.owner.attributes["alignment"] = build.i64(alignment)
                argument.replace_all_uses_with(own)
                llvm.store(llvm.load(argument, element), own)


def _convert_call(symbols: Symbols, op: ir.Operation) -> None:
    if "callee" not in op.attributes or "var_callee_type" in op.attributes:
        return
    callee = symbols[walk.text(op, "callee")]
    if callee.name == "llvm.func" and walk.has_body(callee) and not has_rule(callee):
        with build.before(op):
            call = build.op("func.call", list(op.operands), op.results.types, _kept_attributes(op))
        rewrite.replace(op, list(call.results))


def _convert_terminator(op: ir.Operation, returned: Sequence[ir.Type]) -> None:
    operands = list(op.operands)
    with build.before(op):
        if op.name in _BRANCHES:
            kept, successors = _kept_attributes(op), list(op.successors)
            ir.Operation.create(_BRANCHES[op.name], [], operands, kept, successors)
        elif op.name == "llvm.return":
            build.op("func.return", operands)
        else:
            build.op("func.return", [build.value("llvm.mlir.undef", [], x) for x in returned])
    op.erase()


def _kept_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    names = _CALL_ATTRIBUTES if op.name == "llvm.call" else _BRANCH_ATTRIBUTES
    return {name: op.attributes[name] for name in names if name in op.attributes}


def _mark_frame(function: ir.Operation) -> None:
    """Stack memory lasts until its function returns, so inlined into a loop it would pile up."""
    entry = walk.body(function)
    for op in walk.named(function, "llvm.alloca"):
        count = walk.definer(op.operands[0])
        if op.block == entry and count is not None and count.name.endswith(".constant"):
            op.attributes[FRAME_MARK] = ir.UnitAttr.get()
        else:
            function.attributes["no_inline"] = ir.UnitAttr.get()
