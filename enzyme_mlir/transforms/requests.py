"""Replaces `enzyme.fwddiff`, `enzyme.autodiff` and `enzyme.batch` by calls of new functions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

from mlir import ir

import enzyme_mlir.rules  # noqa: F401 (fills the rule tables)
from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.dialect.callees import MODULES, callee_type, module_of
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.requests import Derivative, Mode, Role, derivative_of, signature
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.transforms import batching
from enzyme_mlir.transforms.accumulations import reorder_accumulations
from enzyme_mlir.transforms.derivative import differentiate
from enzyme_mlir.transforms.normalize import Normalizer, mark_distinct
from enzyme_mlir.transforms.parallel import restore_parallel_loops
from enzyme_mlir.transforms.prune import prune
from enzyme_mlir.transforms.simplify import simplify
from enzyme_mlir.transforms.workspace import Workspace

REQUESTS = (Mode.FORWARD.value, Mode.REVERSE.value, BatchOp.NAME)

MAX_ORDER = 16
"""How deeply requests may nest."""

_STACK_FRAMES = 10_000
"""The drivers recurse into regions, and use about ten Python frames for each level."""


class Batching(NamedTuple):
    callee: str
    shape: tuple[int, ...]


class _Request(NamedTuple):
    what: Derivative | Batching
    type: ir.FunctionType

    @staticmethod
    def of(op: ir.Operation) -> _Request:
        type_ = ir.FunctionType.get([operand.type for operand in op.operands], op.results.types)
        if op.name == BatchOp.NAME:
            return _Request(Batching(BatchOp(op).fn, BatchOp(op).batch_shape), type_)
        return _Request(derivative_of(op), type_)

    @property
    def name(self) -> str:
        """The name that upstream Enzyme gives the function."""
        what = self.what
        if isinstance(what, Batching):
            return f"batched_{what.callee}"
        prefix = "fwddiffe" if what.mode is Mode.FORWARD else "diffe"
        return f"{prefix}{what.width if what.width > 1 else ''}{what.callee}"


def expand_requests(
    module: ir.Operation,
    names: Collection[str],
    postprocess: Callable[[ir.Operation], None] | None = None,
) -> None:
    """Expand the ops with these names, here and in nested modules.

    A request inside a function that is differentiated or batched is expanded for that purpose,
    whatever its name. `postprocess` gets each function that a request was replaced by a call of.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
    with module.context, module.location, mlir_errors():
        for inner in walk.named(module, *MODULES):
            if found := [op for op in walk.named(inner, *names) if module_of(op) == inner]:
                workspace = Workspace(inner)
                try:
                    made = _Expander(workspace).expand(found)
                finally:
                    workspace.close()
                for function in made if postprocess else ():
                    postprocess(function)


class _Expander:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.normalizer = Normalizer(workspace, self.expand_nested)
        self.made: dict[tuple[_Request, frozenset[int]], ir.Operation] = {}
        self.in_progress: list[str] = []

    def expand(self, ops: list[ir.Operation]) -> list[ir.Operation]:
        """Expand requests in the user's functions, which stay as they are until all is built."""
        groups: dict[_Request, list[ir.Operation]] = {}
        for op in ops:
            groups.setdefault(_Request.of(op), []).append(op)
        distinct = self.distinct_operands(ops)
        built = {
            request: self.build(group[0], frozenset.intersection(*(distinct[x] for x in group)))
            for request, group in groups.items()
        }
        published = []
        for request, group in groups.items():
            with ir.InsertionPoint(walk.body(self.workspace.symbols.module)):
                function = self.workspace.adopt(built[request].clone().operation, request.name)
            published.append(function)
            for op in group:
                _replace_by_call(op, function)
        kept = [reached for function in published for reached in self.workspace.keep(function)]
        for function in kept:
            if reorder_accumulations(self.workspace, function):
                simplify(function)
        restore_parallel_loops(self.workspace, kept)
        for function in kept:
            rewrite.discard(function, "arg_attrs")
        return published

    def expand_nested(self, function: ir.Operation) -> None:
        if walk.named(function, "enzyme.fwddiff_region", "enzyme.autodiff_region"):
            first = walk.named(function, "enzyme.fwddiff_region", "enzyme.autodiff_region")[0]
            raise error_at(first, f"outline '{first.name}' first, with --outline-enzyme-regions")
        ops = walk.named(function, *REQUESTS)
        distinct = self.distinct_operands(ops)
        for op, made in [(op, self.build(op, distinct[op])) for op in ops]:
            _replace_by_call(op, made)

    def distinct_operands(self, ops: list[ir.Operation]) -> dict[ir.Operation, frozenset[int]]:
        """Return, for each request, the buffers that it is given and nothing else refers to."""
        analyses: dict[ir.Operation, Aliasing] = {}
        found = dict.fromkeys(ops, frozenset[int]())
        for op in ops:
            function = next((x for x in walk.ancestors(op) if x.name == "func.func"), None)
            if function is not None and behaviour.handles(op.operands):
                if function not in analyses:
                    analyses[function] = self.workspace.aliasing.of(function)
                found[op] = frozenset(analyses[function].distinct(list(op.operands)))
        return found

    def build(self, op: ir.Operation, distinct: frozenset[int]) -> ir.Operation:
        request = _Request.of(op)
        if (request, distinct) in self.made:
            return self.made[request, distinct]
        name = request.what.callee
        callee = self.workspace.symbols[name]
        if not walk.has_body(callee):
            raise error_at(op, f"'{op.name}' needs the body of {op.attributes['fn']}")
        if name in self.in_progress:
            problem = f"{op.attributes['fn']} leads to an '{op.name}' of itself, without end"
            raise error_at(op, problem)
        if len(self.in_progress) == MAX_ORDER:
            raise error_at(op, f"requests are nested more than {MAX_ORDER} deep")
        self.in_progress.append(name)
        with op.location:
            if isinstance(request.what, Batching):
                function = self.batch(callee, request.what, request.type, distinct)
            else:
                function = self.derivative(callee, request.what, request.type, distinct)
            mark_distinct(function, distinct)
        self.in_progress.pop()
        self.made[request, distinct] = function
        return function

    def derivative(
        self,
        callee: ir.Operation,
        request: Derivative,
        type_: ir.FunctionType,
        distinct: frozenset[int],
    ) -> ir.Operation:
        slots = signature(request, callee_type(callee))
        primals = [i for i, slot in enumerate(slots.operands) if slot.role is Role.PRIMAL]
        positions = [position for position, i in enumerate(primals) if i in distinct]
        primal = self.normalizer.normalize(callee, positions)
        function = self.tidy(differentiate(self.workspace, primal, request))
        if request.width == 1:
            return function
        marks = Marks(
            *(
                tuple(i for i, slot in enumerate(side) if slot.role is not Role.PRIMAL)
                for side in (slots.operands, slots.results)
            )
        )
        function = batching.widen(self.workspace, function, marks, request.width)
        return self.tidy(batching.adapt(self.workspace, function, type_, 1))

    def batch(
        self,
        callee: ir.Operation,
        request: Batching,
        type_: ir.FunctionType,
        distinct: frozenset[int],
    ) -> ir.Operation:
        single = callee_type(callee)
        marks = Marks(
            *(
                tuple(i for i, (a, b) in enumerate(zip(*pair, strict=True)) if a != b)
                for pair in ((type_.inputs, single.inputs), (type_.results, single.results))
            )
        )
        function = self.normalizer.normalize(callee, distinct)
        function = batching.batch_all(self.workspace, function, marks, request.shape)
        return self.tidy(batching.adapt(self.workspace, function, type_, len(request.shape)))

    def tidy(self, root: ir.Operation) -> ir.Operation:
        functions = self.workspace.closure(root)
        for function in functions:
            simplify(function)
        for function in functions:
            if prune(self.workspace, function):
                simplify(function)
        return root


def _replace_by_call(op: ir.Operation, function: ir.Operation) -> None:
    with build.before(op):
        call = build.call(function, list(op.operands))
    rewrite.replace(op, list(call.results))
