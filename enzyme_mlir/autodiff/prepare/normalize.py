"""Brings a function and its callees to the form that the transforms work on.

A normalized function is a private copy with one block. Its control flow is `scf.for`, `scf.while`,
`scf.if` and the calls that were not worth inlining. It holds no request, and no op that has an
expansion.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import NOALIAS, is_noalias
from enzyme_mlir.analysis.attributes import Consumer, forget_promises, refuse_attributes_in
from enzyme_mlir.analysis.calls import INACTIVE_MARK, Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.lower import lower_to_stock, raise_lane_ops
from enzyme_mlir.autodiff.prepare import barriers
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.prepare.variables import variables_to_values
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.autodiff.tidy.loads import reuse_loads
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.dialect.custom_rules import has_rule
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm import llvm_functions
from enzyme_mlir.ir import build, hlo, rewrite, types, walk
from enzyme_mlir.ir.symbols import references, set_argument_marks

_KEPT_ATTRIBUTES = ("sym_name", "sym_visibility", "function_type", "no_inline")
_LOWERED_FIRST = tuple(
    f"enzyme.{name}"
    for name in ("affine_atomic_rmw", "atomic_rmw", "concat", "extract", "fill_zero")
)


def normalize(
    workspace: Workspace,
    function: ir.Operation,
    distinct: Collection[int] = (),
    mode: Mode | None = None,
) -> ir.Operation:
    """Return a normalized copy of `function`, which nothing calls, with callees of its own.

    `distinct` lists the arguments whose memory nothing else refers to. A call of a function with a
    custom rule stays as it is, unless the function has a body and no rule for `mode`.
    """
    symbols = workspace.symbols

    def declare(function: ir.Operation, *_: object) -> ir.Operation:
        return workspace.copy(workspace.once(_structured, function), "primal")

    def inlined_body(call: ir.Operation) -> ir.Operation | None:
        callee = symbols.definition(call)
        if callee is None or has_rule(callee, mode) or symbols.is_inactive_call(call):
            return None
        if "no_inline" in call.attributes or "no_inline" in callee.attributes:
            return None
        structured = workspace.once(_structured, callee)
        return None if "no_inline" in structured.attributes else structured

    def define(copy: ir.Operation, _: object, inactive: bool, distinct: Collection[int]) -> None:
        mark_distinct(copy, distinct)
        inline_calls(copy, inlined_body)
        workspace.expand_requests(copy)
        inline_calls(copy, inlined_body)
        _canonicalize(symbols, copy)
        reuse_loads(copy, workspace.aliasing)
        calls = walk.named(copy, *behaviour.CALLS)
        for call, operands in workspace.aliasing.distinct_operands(calls).items():
            callee = symbols.definition(call)
            is_inactive = inactive or symbols.is_inactive_call(call)
            if callee is not None and (is_inactive or not has_rule(callee, mode)):
                rewrite.discard(call, INACTIVE_MARK)
                retarget(call, variant(callee, is_inactive, operands))
            elif inactive:
                call.attributes[INACTIVE_MARK] = ir.UnitAttr.get()
        if inactive:
            barriers.ignore_all_inputs(copy)

    variant: Variants[ir.Operation, ir.Operation, bool, Collection[int]] = Variants(declare, define)
    define(root := declare(function), function, INACTIVE_MARK in function.attributes, distinct)
    variant.finish()
    return root


def _structured(workspace: Workspace, function: ir.Operation) -> ir.Operation:
    """Return a copy of `function` that has one block and no affine ops."""
    refuse_attributes_in(function, Consumer.TRANSFORM)
    copy = workspace.copy(function, "structured")
    if copy.name == "llvm.func":
        copy = workspace.adopt(llvm_functions.as_func(copy), walk.symbol_name(copy))
    llvm_functions.convert_body(workspace.symbols, function, copy)
    rewrite.discard(copy, *(set(copy.attributes.keys()) - set(_KEPT_ATTRIBUTES)))
    with keeping_checkpoints(copy):
        lower_to_stock(copy, _LOWERED_FIRST)
        if walk.named(copy, "enzyme.get", "enzyme.set"):
            lower_to_stock(copy, ["enzyme.get"])
        if walk.prefixed(copy, "affine."):
            run_passes(copy, "lower-affine")
        if walk.named(copy, "cf.br", "cf.cond_br", "cf.switch"):
            run_passes(copy, "lift-cf-to-scf")
        if len(copy.regions[0].blocks) > 1:
            run_passes(copy, "canonicalize")
    for op in walk.nested(copy):
        if len(op.successors):
            raise error_at(op, f"cannot turn '{op.name}' into structured control flow")
    forget_promises(copy)
    return copy


def _canonicalize(symbols: Symbols, function: ir.Operation) -> None:
    for op in walk.prefixed(function, *hlo.PREFIXES):
        if not hlo.is_static(op):
            raise error_at(op, f"cannot differentiate or batch '{op.name}' on a dynamic shape")
    raise_lane_ops(function)
    with keeping_checkpoints(function):
        _apply_expansions(symbols, function)
        barriers.move_to_loads(function)
        variables_to_values(function)
        run_passes(function, "canonicalize")
        hoist_invariants(function)
        simplify(function)
        # Canonicalization makes some of the ops that have expansions.
        _apply_expansions(symbols, function)


def _apply_expansions(symbols: Symbols, function: ir.Operation) -> None:
    """Expand ops, and then the ops that the expansions made, until none changes."""
    if walk.prefixed(function, "linalg."):
        run_passes(function, "linalg-generalize-named-ops")
    changed = True
    while changed:
        changed = False
        for op in walk.named(function, *registry.expansion):
            with build.before(op):
                changed |= registry.expansion[op.name](symbols, op)


def mark_distinct(function: ir.Operation, positions: Collection[int]) -> None:
    """Say which arguments of `function` refer to memory that nothing else does."""
    marks: dict[str, ir.Attribute] = {NOALIAS: ir.UnitAttr.get()}
    kinds = enumerate(walk.body(function).arguments.types)
    distinct = [i in positions and types.is_handle(type_) for i, type_ in kinds]
    set_argument_marks(function, [marks if is_distinct else {} for is_distinct in distinct])


def pass_on_distinct(workspace: Workspace, callees: Sequence[ir.Operation]) -> None:
    """Mark the buffers that are distinct at every call of these private functions, callers first.

    Their shadows were not known to be when they were made.
    """
    users = references(workspace.symbols.module) if callees else {}
    aliasing = cache(workspace.aliasing.of)
    for callee in callees:
        calls = users.get(walk.symbol_name(callee), [])
        if not calls or any(x.name != "func.call" for x in calls) or not walk.has_body(callee):
            continue
        kinds = [x.type for x in behaviour.handles(calls[0].operands)]
        if kinds and all(types.is_memref(x) and not types.holds_handles(x) for x in kinds):
            found = (aliasing(walk.function_of(x)).distinct(list(x.operands)) for x in calls)
            known = {i for i in range(len(calls[0].operands)) if is_noalias(callee, i)}
            mark_distinct(callee, known | set.intersection(*map(set, found)))
