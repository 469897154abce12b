"""Replaces `enzyme.fwddiff`, `enzyme.autodiff` and `enzyme.batch` by calls of new functions."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

from mlir import ir

import enzyme_mlir.autodiff.rules  # noqa: F401 (fills the rule tables)
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.origins import with_distinct_buffers
from enzyme_mlir.autodiff.batch import batching
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct, normalize, pass_on_distinct
from enzyme_mlir.autodiff.promote import Callers, promote
from enzyme_mlir.autodiff.references import reachable, referenced_names
from enzyme_mlir.autodiff.requests import overlap_versions
from enzyme_mlir.autodiff.requests.budgets import Budget
from enzyme_mlir.autodiff.requests.derivative import Builder
from enzyme_mlir.autodiff.requests.regions import REGION_FORMS
from enzyme_mlir.autodiff.requests.split import Halves, Splitter, gradient_signature
from enzyme_mlir.autodiff.requests.time_loops import within_budget
from enzyme_mlir.autodiff.reverse import tape_remarks
from enzyme_mlir.autodiff.reverse.derived_rules import linearize_calls
from enzyme_mlir.autodiff.rule_functions import caller
from enzyme_mlir.autodiff.rules.reinterpretations import lower_reinterpretations
from enzyme_mlir.autodiff.stablehlo import raise_if_stablehlo
from enzyme_mlir.autodiff.stablehlo.absorbing import lower_absorbing
from enzyme_mlir.autodiff.stablehlo.lane_max import drop_lane_maxima
from enzyme_mlir.autodiff.tidy.prune import simplify_and_prune
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Workspace, retarget
from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.callees import MODULES, callee_type, module_of, symbols_of
from enzyme_mlir.dialect.custom_rules import has_rule, readonly_arguments
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.marks import AS_LOOPS, DISTINCT, GENERATED, LOOP_IF_SMALL
from enzyme_mlir.dialect.requests import REQUESTS, Derivative, Mode, Role, Signature
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, floats, rewrite, types, walk

MAX_ORDER = 16
"""How deeply requests may nest. Each level may double the code, or worse."""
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
        return _Request(requests.derivative_of(op), type_)

    @property
    def handles(self) -> frozenset[int]:
        return frozenset(i for i, type_ in enumerate(self.type.inputs) if types.is_handle(type_))

    @property
    def name(self) -> str:
        """The name that upstream Enzyme gives the function."""
        what = self.what
        if isinstance(what, Batching):
            return f"batched_{what.callee}"
        prefix = "fwddiffe" if what.mode is Mode.FORWARD else "diffe"
        return f"{prefix}{what.width if what.width > 1 else ''}{what.callee}"


def expand(
    module: ir.Operation, names: Collection[str], final: bool = False, versions: bool = False
) -> list[ir.Operation]:
    """Expand the ops with these names, here and in nested modules. Return the functions they call.

    A request inside a function that is differentiated or batched is expanded for that purpose,
    whatever its name. If the result is `final`, nothing will differentiate it again. With
    `versions`, a function whose buffers may overlap tests that on entry, where that pays.
    """
    published = []
    with module.context, module.location, mlir_errors():
        for inner in walk.named(module, *MODULES):
            if found := [op for op in walk.named(inner, *names) if module_of(op) == inner]:
                with closing(Workspace(inner)) as workspace:
                    published += _Expander(workspace, final).expand(found, versions)
                tape_remarks.report(inner)
    return published


def add_halves(
    module: ir.Operation, request: Derivative, names: Mapping[str, str], strided: bool = False
) -> list[ir.Operation]:
    """Add the halves of a valid reverse-mode request as private functions, and return them.

    `names` maps "primal", "gradient" or both to a name, which gains a number if it is taken. With
    `strided`, the shadow buffers of a width above 1 may have any strides.
    """
    workspace = Workspace(module)
    location = workspace.symbols[request.callee].location
    with module.context, location, mlir_errors(), closing(workspace):
        expander = _Expander(workspace)
        halves = expander.halves(request, strided)._asdict()
        made = [expander.publish(halves[half], name) for half, name in names.items()]
    tape_remarks.report(module)
    return made


@contextmanager
def open_workspace(module: ir.Operation) -> Iterator[Workspace]:
    """Give a workspace whose `expand_requests` works, for JAX to compose the transforms in."""
    with closing(Workspace(module, as_jax=True)) as workspace:
        yield _Expander(workspace).workspace


class _Expander:
    def __init__(self, workspace: Workspace, final: bool = False) -> None:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
        _check_order(workspace.symbols.module)
        self.workspace = workspace
        self.final = final
        workspace.expand_requests = self.expand_nested
        self.made: dict[tuple[_Request, frozenset[int], bool, Budget | None], ir.Operation] = {}
        self.in_progress: list[Derivative | Batching] = []
        self.has_made_final = False
        """Whether something in `made` cannot be differentiated again."""

    @property
    def order(self) -> int:
        """How many derivatives are in progress."""
        return sum(isinstance(what, Derivative) for what in self.in_progress)

    def expand(self, ops: list[ir.Operation], versions: bool) -> list[ir.Operation]:
        """Expand requests in the user's functions, which stay as they are until all is built."""
        groups: dict[_Request, list[ir.Operation]] = {}
        for op in ops:
            groups.setdefault(_Request.of(op), []).append(op)
        distinct = self.workspace.aliasing.distinct_operands(ops)
        doubtful = self.worth_testing(groups, distinct) if versions else set()
        for op in with_distinct_buffers(self.workspace.aliasing, list(doubtful)):
            distinct[op] = tuple(_Request.of(op).handles)
            doubtful.remove(op)
        built = []
        for group in groups.values():
            known = frozenset.intersection(*(frozenset(distinct[x]) for x in group))
            given = group[0], known, Budget.of(*group)
            is_tested = not doubtful.isdisjoint(group)
            built.append(self.versions(*given) if is_tested else (self.build(*given), {}))
        published, roots = [], [x for function, roles in built for x in roles or [function]]
        callees = [x for x in self.workspace.closure(*roots) if x not in roots and self.final]
        for (request, group), (function, roles) in zip(groups.items(), built, strict=True):
            name = self.workspace.unused_name(request.name)
            for call in walk.named(function, "func.call") if roles else ():
                version = self.workspace.symbols[walk.text(call, "callee")]
                own = self.workspace.unused_name(f"{name}.{roles[version]}")
                retarget(call, self.publish(version, own))
            published.append(self.publish(function, name))
            for op in group:
                _replace_by_call(op, published[-1])
        pass_on_distinct(self.workspace, callees[::-1])
        return published

    def worth_testing(
        self,
        groups: Mapping[_Request, list[ir.Operation]],
        distinct: Mapping[ir.Operation, Collection[int]],
    ) -> set[ir.Operation]:
        """Return the requests whose buffers may overlap, and would gain if they did not."""
        symbols, found = self.workspace.symbols, set[ir.Operation]()
        for request, group in groups.items():
            doubtful = [op for op in group if not request.handles.issubset(distinct[op])]
            if doubtful and overlap_versions.gains_from_distinct(symbols, group[0], self.final):
                found.update(doubtful)
        # Every thread of a kernel would make the test.
        return set() if found and walk.prefixed(symbols.module, "gpu.") else found

    def versions(
        self, op: ir.Operation, known: frozenset[int], budget: Budget | None
    ) -> tuple[ir.Operation, dict[ir.Operation, str]]:
        """Return the function that replaces a request, and the versions that it calls, named."""
        distinct = self.build(op, _Request.of(op).handles, budget)
        if not (pairs := overlap_versions.assumed_apart(self.workspace, distinct, known)):
            return distinct, {}
        distinct.attributes[DISTINCT] = ir.UnitAttr.get()
        # A replay puts back whole buffers. Only entries check that no shadow lies in one.
        general = self.build(op, known, budget if self.workspace.aliasing.is_closed else None)
        for function in self.workspace.closure(general):
            tape_remarks.amend(function, " (in the version for buffers that overlap)")
        with op.location:
            function = overlap_versions.dispatcher(self.workspace, pairs, distinct, general)
            simplify(function)
        return function, {distinct: "distinct", general: "overlapping"}

    def publish(self, function: ir.Operation, name: str) -> ir.Operation:
        """Keep a copy of `function` and its callees, without the ops that only transforms know."""
        with ir.InsertionPoint(walk.body(self.workspace.symbols.module)):
            copy = self.workspace.adopt(function.clone().operation, name)
        for kept in self.workspace.keep(copy):
            kept.attributes[GENERATED] = ir.UnitAttr.get()
            lower_absorbing(kept)
            drop_lane_maxima(kept)
            if lower_reinterpretations(kept):
                simplify(kept)
        return copy

    def expand_nested(self, function: ir.Operation) -> None:
        for op in walk.named(function, *REGION_FORMS):
            raise error_at(op, f"outline '{op.name}' first, with --outline-enzyme-regions")
        ops = walk.named(function, *REQUESTS)
        distinct = self.workspace.aliasing.distinct_operands(ops)
        for op, made in [
            (op, self.build(op, frozenset(distinct[op]), self.nested_budget(op))) for op in ops
        ]:
            _replace_by_call(op, made)

    def nested_budget(self, op: ir.Operation) -> Budget | None:
        """Each tangent multiplies the tape. Reverse mode would tape all that a replay computes."""
        budget = Budget.of(op)
        for outer in self.in_progress:
            if budget is None or isinstance(outer, Batching) or outer.mode is Mode.REVERSE:
                return None
            budget = budget._replace(bytes=max(budget.bytes // (1 + outer.width), 1))
        return budget

    def build(
        self, op: ir.Operation, distinct: frozenset[int], budget: Budget | None
    ) -> ir.Operation:
        request = _Request.of(op)
        key = request, distinct, self.has_made_final and self.order > 0, budget
        if key in self.made:
            return self.made[key]
        what = request.what
        callee = self.workspace.symbols[what.callee]
        if not walk.has_body(callee) and not has_rule(callee):
            raise error_at(op, f"'{op.name}' needs the body of {op.attributes['fn']}")
        if any(outer.callee == what.callee for outer in self.in_progress):
            problem = f"{op.attributes['fn']} leads to an '{op.name}' of itself, without end"
            raise error_at(op, problem)
        with op.location, ExitStack() as stack:
            self.in_progress.append(what)
            stack.callback(self.in_progress.pop)  # Promotion goes on after some errors.
            if isinstance(what, Batching):
                function = self.batch(callee, op, request.type, distinct)
            else:
                function = self.derivative(callee, what, request.type, distinct, budget)
            mark_distinct(function, distinct)
            raise_if_stablehlo(self.workspace.symbols, function, self.workspace.closure)
        self.made[key] = function
        return function

    def derivative(
        self,
        callee: ir.Operation,
        request: Derivative,
        type_: ir.FunctionType,
        distinct: frozenset[int],
        budget: Budget | None,
    ) -> ir.Operation:
        slots = requests.signature(request, callee_type(callee))
        primals = [i for i, slot in enumerate(slots.operands) if slot.role is Role.PRIMAL]
        positions = [position for position, i in enumerate(primals) if i in distinct]
        normalized = partial(self.normalized, callee, positions, request.mode)

        def derive(primal: ir.Operation) -> ir.Operation:
            mark_distinct(made := Builder(self.workspace, primal, request).derivative(), distinct)
            return self.tidy(made)

        is_narrow = self.has_narrow_floats(primal := normalized())
        if budget is None:
            function = derive(primal)
        else:
            function = within_budget(self.workspace, budget, primal, normalized, derive)
        function = self.widened(function, slots, type_, request.width)
        if not is_narrow:
            return function
        is_final = self.final and self.order == 1
        self.has_made_final |= is_final
        return self.promoted(function, slots, Callers(distinct, request.atomic_add, not is_final))

    def halves(self, request: Derivative, strided: bool) -> Halves:
        callee = self.workspace.symbols[request.callee]
        if not walk.has_body(callee) and not has_rule(callee):
            raise error_at(callee, f"split reverse mode needs the body of @{request.callee}")
        type_ = callee_type(callee)
        readonly = [i for i in readonly_arguments(callee) if types.is_handle(type_.inputs[i])]
        self.in_progress.append(request)
        primal = self.normalized(callee, (), request.mode)
        is_narrow = self.has_narrow_floats(primal)
        first, second = map(self.tidy, Splitter(self.workspace, primal, request, readonly).halves())
        slots = gradient_signature(request, type_, readonly)
        kinds = [
            types.loosened(x.type) if strided and x.role is Role.SHADOW else x.type
            for x in slots.operands
        ]
        wanted = ir.FunctionType.get(kinds, [slot.type for slot in slots.results])
        second = self.widened(second, slots, wanted, request.width)
        if is_narrow:
            second = self.promoted(second, slots, Callers(atomic=request.atomic_add))
        return Halves(first, second)

    def widened(
        self, function: ir.Operation, slots: Signature, type_: ir.FunctionType, width: int
    ) -> ir.Operation:
        if width == 1:
            return function
        function = batching.widen(self.workspace, function, _derivatives(slots), width)
        return self.tidy(batching.adapt(self.workspace, function, type_, 1))

    def has_narrow_floats(self, function: ir.Operation) -> bool:
        return any(map(floats.halves_in, self.workspace.closure(function)))

    def promoted(self, function: ir.Operation, slots: Signature, callers: Callers) -> ir.Operation:
        return self.tidy(promote(self.workspace, function, _derivatives(slots), callers))

    def batch(
        self,
        callee: ir.Operation,
        request: ir.Operation,
        type_: ir.FunctionType,
        distinct: frozenset[int],
    ) -> ir.Operation:
        single = callee_type(callee)
        marks = Marks(
            _differing(type_.inputs, single.inputs), _differing(type_.results, single.results)
        )
        function = self.normalized(callee, distinct, None)
        shape, schedule = BatchOp(request).batch_shape, request.attributes
        if AS_LOOPS in schedule and not self.order:
            function = batching.batch_as_loops(self.workspace, function, marks, shape)
        else:
            limit = schedule.get(LOOP_IF_SMALL) if len(self.in_progress) == 1 else None
            small = limit.value if isinstance(limit, ir.IntegerAttr) else 0
            function = batching.batch_all(self.workspace, function, marks, shape, small)
        return self.tidy(batching.adapt(self.workspace, function, type_, len(shape)))

    def normalized(
        self, callee: ir.Operation, distinct: Collection[int], mode: Mode | None
    ) -> ir.Operation:
        """Return the copy of a request's callee that the transforms start from."""
        distinct = {*distinct, *readonly_arguments(callee)}
        source = caller(self.workspace, callee) if has_rule(callee) else callee
        function = normalize(self.workspace, source, distinct, mode)
        if mode is Mode.REVERSE:
            linearize_calls(self.workspace, function)
        return function

    def tidy(self, root: ir.Operation) -> ir.Operation:
        simplify_and_prune(self.workspace, self.workspace.closure(root))
        return root


def _check_order(module: ir.Operation) -> None:
    """Refuse requests that nest too deeply, before any work is spent on them."""
    if len(walk.named(module, *REQUESTS)) <= MAX_ORDER:
        return
    orders: dict[str, int] = {}
    for symbol in reachable(module, symbols_of(module).values()):
        order = max((orders.get(name, 0) for name in referenced_names(symbol)), default=0)
        for op in walk.named(symbol, *REQUESTS):
            order = max(order, 1 + orders.get(walk.text(op, "fn"), 0))
            if order > MAX_ORDER:
                raise error_at(op, f"requests are nested more than {MAX_ORDER} deep")
        orders[walk.symbol_name(symbol)] = order


def _derivatives(slots: Signature) -> Marks:
    """Return the operands and results that are shadows, seeds or gradients."""
    sides = (enumerate(slots.operands), enumerate(slots.results))
    return Marks(*(tuple(i for i, x in side if x.role is not Role.PRIMAL) for side in sides))


def _differing(ours: Sequence[ir.Type], theirs: Sequence[ir.Type]) -> tuple[int, ...]:
    return tuple(i for i, type_ in enumerate(ours) if type_ != theirs[i])


def _replace_by_call(op: ir.Operation, function: ir.Operation) -> None:
    with build.before(op):
        rewrite.replace(op, list(build.call(function, list(op.operands)).results))
