"""Between requests that hold a region and requests that name a function."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.dialect.callees import FUNCTIONS, Callees, module_of
from enzyme_mlir.dialect.requests import DUPLICATED, Activity, Mode, attributes_of, derivative_of
from enzyme_mlir.dialect.verifier import region_type
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, walk

CALL_FORMS = tuple(mode.value for mode in Mode)
REGION_FORMS = tuple(f"{name}_region" for name in CALL_FORMS)

_SUFFIXES = {Mode.FORWARD: "_to_fwddiff", Mode.REVERSE: "_to_diff"}


def _move_body(source: ir.Operation, target: ir.Operation, old_end: str, new_end: str) -> None:
    """Move the blocks of `source` to `target`, and change the op by which they are left."""
    for block in walk.blocks(source):
        block.append_to(target.regions[0])
        last = walk.ops(block)[-1]
        if last.name == old_end:
            with build.before(last):
                build.op(new_end, list(last.operands))
            last.erase()


def _outline(request: ir.Operation, number: int, table: ir.SymbolTable) -> None:
    parent = next((op for op in walk.ancestors(request) if op.name in FUNCTIONS), None)
    if parent is None or parent.parent != module_of(request):
        raise error_at(request, f"'{request.name}' must be inside a func.func or llvm.func")
    derivative, type_ = derivative_of(request), region_type(request)
    captured, entry = walk.captured(request), walk.body(request)
    operands = list(request.operands)
    arguments = {value: entry.add_argument(value.type, value.location) for value in captured}

    name = f"{walk.symbol_name(parent)}{_SUFFIXES[derivative.mode]}{number}"
    with build.after(parent), request.location:
        function = build.prototype(name, entry.arguments.types, type_.results)
    _move_body(request, function, "enzyme.yield", "func.return")
    rewrite.substitute(function, arguments)
    table.insert(function)

    first_seed = len(derivative.activity) + sum(a in DUPLICATED for a in derivative.activity)
    operands[first_seed:first_seed] = captured
    activity = derivative.activity + (Activity.CONST,) * len(captured)
    derivative = replace(derivative, callee=walk.symbol_name(function), activity=activity)
    attributes = walk.attributes(request) | attributes_of(derivative, request.context)
    with build.before(request):
        call = build.op(derivative.mode.value, operands, request.results.types, attributes)
    rewrite.replace(request, list(call.results))
    # MLIR checks dominance in a function, but not in the region of an op that it does not know.
    function.verify()


def outline_regions(root: ir.Operation) -> None:
    """Give the body of each region request a function, innermost first.

    %dx = enzyme.autodiff_region(%x, %dy) { ^bb0(%a: f64): ... uses %k ... }
    =>  %dx = enzyme.autodiff @parent_to_diff0(%x, %k, %dy)
    """
    table_of = cache(ir.SymbolTable)
    for number, request in enumerate(walk.named(root, *REGION_FORMS)):
        _outline(request, number, table_of(module_of(request)))


def _can_be_a_region(callee: ir.Operation) -> bool:
    inside = walk.nested(callee)
    return (
        "no_inline" not in callee.attributes
        and any(op.name in ("func.return", "llvm.return") for op in inside)
        and not any(op.name.startswith("affine.") for op in inside)
    )


def inline_regions(root: ir.Operation) -> None:
    """Give each derivative request a copy of its callee's body, where that can stand alone."""
    callees = Callees()
    for request in walk.named(root, *CALL_FORMS):
        name = derivative_of(request).callee
        callee = callees.find(request, name)
        if not _can_be_a_region(callee):
            continue
        copy = callee.clone(ip=False).operation
        attributes = walk.attributes(request) | {"fn": ir.StringAttr.get(name)}
        with build.before(request):
            operands, results = list(request.operands), request.results.types
            made = build.op(f"{request.name}_region", operands, results, attributes, regions=2)
        _move_body(copy, made, f"{behaviour.dialect(callee.name)}.return", "enzyme.yield")
        copy.erase()
        rewrite.replace(request, list(made.results))


def hoist_regions(root: ir.Operation) -> None:
    """Move pure ops that use nothing from within a region request to just before it."""
    for request in walk.named(root, *REGION_FORMS):
        entry = walk.body(request)
        inner: set[ir.Value] = set(entry.arguments)
        for op in walk.ops(entry)[:-1]:
            if behaviour.is_pure(op) and inner.isdisjoint(walk.inputs(op)):
                op.move_before(request)
            else:
                inner.update(op.results)
