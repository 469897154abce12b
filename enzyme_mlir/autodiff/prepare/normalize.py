"""Brings a function and its callees to the form that the transforms work on.

A normalized function is a private copy with one block. Its control flow is `scf.for`, `scf.while`,
`scf.if` and the calls that were not worth inlining. It holds no request, and no op that has an
expansion.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import NOALIAS
from enzyme_mlir.analysis.attributes import Consumer, forget_promises, refuse_attributes_in
from enzyme_mlir.analysis.calls import INACTIVE_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.lower import lower_to_stock, raise_lane_ops
from enzyme_mlir.autodiff.prepare import barriers
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.dialect.custom_rules import has_rule
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm import llvm_functions
from enzyme_mlir.ir import build, hlo, rewrite, types, walk

_KEPT_ATTRIBUTES = ("sym_name", "sym_visibility", "function_type", "no_inline")
_LOWERED_FIRST = tuple(
    f"enzyme.{name}"
    for name in ("affine_atomic_rmw", "atomic_rmw", "concat", "extract", "fill_zero")
)


class _Key(NamedTuple):
    function: ir.Operation
    inactive: bool
    distinct: tuple[int, ...]
    is_root: bool = False
    """Nothing calls the copy of the root, so its user may change it freely."""


class Normalizer:
    def __init__(self, workspace: Workspace, expand_requests: Callable[[ir.Operation], None]):
        self._workspace = workspace
        self._symbols = workspace.symbols
        self._expand_requests = expand_requests
        self._structured: dict[ir.Operation, ir.Operation] = {}

    def normalize(
        self, function: ir.Operation, distinct: Collection[int] = (), mode: Mode | None = None
    ) -> ir.Operation:
        """Return a normalized copy of `function`, whose callees are copies of its own too.

        `distinct` lists the arguments whose memory nothing else refers to. A call of a function
        with a custom rule stays as it is, unless the function has a body and no rule for `mode`.
        """

        def declare(key: _Key) -> ir.Operation:
            return self._workspace.copy(self._structure(key.function), "primal")

        def define(key: _Key, copy: ir.Operation) -> None:
            mark_distinct(copy, key.distinct)
            self._flatten(copy, mode)
            calls = walk.named(copy, *behaviour.CALLS)
            distinct = self._workspace.aliasing.distinct_operands(calls)
            for call in calls:
                if (callee := self._callee(call, mode, key.inactive)) is not None:
                    inactive = key.inactive or self._symbols.is_inactive_call(call)
                    rewrite.discard(call, INACTIVE_MARK)
                    retarget(call, variants[_Key(callee, inactive, distinct[call])])
                elif key.inactive:
                    call.attributes[INACTIVE_MARK] = ir.UnitAttr.get()
            if key.inactive:
                barriers.ignore_all_inputs(copy)

        variants = Variants(declare, define)
        inactive = INACTIVE_MARK in function.attributes
        root = variants[_Key(function, inactive, tuple(sorted(distinct)), is_root=True)]
        variants.finish()
        return root

    def _callee(self, call: ir.Operation, mode: Mode | None, inactive: bool) -> ir.Operation | None:
        """Return the function whose body is to be transformed for `call`, if there is one."""
        callee = self._symbols.definition(call)
        if callee is None or inactive or self._symbols.is_inactive_call(call):
            return callee
        return None if has_rule(callee, mode) else callee

    def _flatten(self, function: ir.Operation, mode: Mode | None) -> None:
        inline_calls(function, partial(self._inlined_body, mode))
        self._expand_requests(function)
        inline_calls(function, partial(self._inlined_body, mode))
        for op in walk.prefixed(function, *hlo.PREFIXES):
            if not hlo.is_static(op):
                raise error_at(op, f"cannot differentiate or batch '{op.name}' on a dynamic shape")
        raise_lane_ops(function)
        with keeping_checkpoints(function):
            self._apply_expansions(function)
            barriers.move_to_loads(function)
            run_passes(function, "canonicalize")
            hoist_invariants(function)
            simplify(function)
            # Canonicalization makes some of the ops that have expansions.
            self._apply_expansions(function)

    def _inlined_body(self, mode: Mode | None, call: ir.Operation) -> ir.Operation | None:
        callee = self._callee(call, mode, False)
        if callee is None or self._symbols.is_inactive_call(call):
            return None
        if "no_inline" in call.attributes or "no_inline" in callee.attributes:
            return None
        structured = self._structure(callee)
        return None if "no_inline" in structured.attributes else structured

    def _structure(self, function: ir.Operation) -> ir.Operation:
        """Return a copy of `function` that has one block and no affine ops."""
        if function not in self._structured:
            refuse_attributes_in(function, Consumer.TRANSFORM)
            copy = self._workspace.copy(function, "structured")
            if copy.name == "llvm.func":
                copy = self._workspace.adopt(llvm_functions.as_func(copy), walk.symbol_name(copy))
            llvm_functions.convert_body(self._symbols, function, copy)
            self._structured[function] = copy
            rewrite.discard(copy, *(set(copy.attributes.keys()) - set(_KEPT_ATTRIBUTES)))
            with keeping_checkpoints(copy):
                _structure(copy)
            forget_promises(copy)
        return self._structured[function]

    def _apply_expansions(self, function: ir.Operation) -> None:
        """Expand ops, and then the ops that the expansions made, until none changes."""
        if walk.prefixed(function, "linalg."):
            run_passes(function, "linalg-generalize-named-ops")
        changed = True
        while changed:
            changed = False
            for op in walk.named(function, *registry.expansion):
                with build.before(op):
                    changed |= registry.expansion[op.name](self._symbols, op)


def _structure(function: ir.Operation) -> None:
    lower_to_stock(function, _LOWERED_FIRST)
    if walk.named(function, "enzyme.get", "enzyme.set"):
        lower_to_stock(function, ["enzyme.get"])
    if walk.prefixed(function, "affine."):
        run_passes(function, "lower-affine")
    if walk.named(function, "cf.br", "cf.cond_br", "cf.switch"):
        run_passes(function, "lift-cf-to-scf")
    if len(function.regions[0].blocks) > 1:
        run_passes(function, "canonicalize")
    for op in walk.nested(function):
        if len(op.successors):
            raise error_at(op, f"cannot turn '{op.name}' into structured control flow")


def mark_distinct(function: ir.Operation, positions: Collection[int]) -> None:
    """Say which arguments of `function` refer to memory that nothing else does."""
    marked = ir.DictAttr.get({NOALIAS: ir.UnitAttr.get()})
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(
        [
            marked if position in positions and types.is_handle(type_) else ir.DictAttr.get({})
            for position, type_ in enumerate(walk.body(function).arguments.types)
        ]
    )
