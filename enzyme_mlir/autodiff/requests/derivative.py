"""A derivative at width 1, with the signature that a request asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from mlir import ir

from enzyme_mlir.analysis import behaviour, flow, pointees
from enzyme_mlir.analysis.activity import Activity
from enzyme_mlir.analysis.aliasing import is_noalias
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff import assertions, rule_functions
from enzyme_mlir.autodiff.algebra import Algebra, zero_like
from enzyme_mlir.autodiff.forward import ForwardMode
from enzyme_mlir.autodiff.prepare.globals import get_global, pass_globals
from enzyme_mlir.autodiff.prepare.inline import move_body
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.autodiff.prepare.punning import guard_types
from enzyme_mlir.autodiff.reverse import loop_preparation
from enzyme_mlir.autodiff.reverse.reverse_mode import Ports, ReverseMode
from enzyme_mlir.autodiff.rules.stablehlo.custom_calls import tell_varied
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.requests import Derivative, Mode, Role
from enzyme_mlir.ir import buffers, build, types, walk

Slots = dict[tuple[Role, int], ir.Value]
"""The operands or results of a derivative, by their role and their position in the callee."""


class Builder:
    """Readies a normalized function, which is used up, and makes its derivative at width 1.

    Errors and run-time checks that concern the request as a whole get the current location.
    """

    def __init__(self, workspace: Workspace, primal: ir.Operation, request: Derivative) -> None:
        self.workspace = workspace
        self.primal = primal
        self.request = replace(request, width=1)
        self.is_wide = request.width > 1
        self.algebra = Algebra(request.strong_zero, workspace.as_jax)
        self.type = walk.function_type(primal)
        self.count = len(self.type.inputs)
        """The number of arguments of the callee. The globals that it uses follow them."""
        self.globals = dict(enumerate(pass_globals(workspace, primal), self.count))
        self.constants = [i for i, x in self.globals.items() if "constant" in x.attributes]
        distinct = [i for i in range(self.count) if is_noalias(primal, i)]
        mark_distinct(primal, distinct + self.constants)
        self.has_pointers = guard_types(workspace, primal)

        self.given = _positions(request.activity, self.type.inputs, requests.DUPLICATED)
        """The arguments whose shadow the caller gives."""
        varied = self.given + _positions(request.activity, self.type.inputs, requests.ACTIVE)
        tell_varied(workspace, primal, varied)
        if request.mode is Mode.REVERSE:
            loop_preparation.prepare_for_reverse(workspace, primal)
        seeded = requests.DUPLICATED if request.mode is Mode.FORWARD else requests.ACTIVE
        results = _positions(request.ret_activity, self.type.results, seeded)
        self.activity = workspace.activity(primal, Marks(varied, results))
        handles = set(behaviour.handles(walk.body(primal).arguments)) & self.activity.values
        active = flow.positions(walk.body(primal).arguments, handles)
        self.hidden = [i for i in active if i not in self.given]
        """The buffers through which active values pass, and whose shadow it does not give."""
        self.marks = Marks(tuple(sorted([*varied, *self.hidden])), results)
        self.mark_unneeded()
        rule_functions.refuse_active_globals(workspace, self.activity, self.globals)

    def derivative(self) -> ir.Operation:
        signature, graph = requests.signature(self.request, self.type), self.activity.graph

        def body(arguments: list[ir.Value]) -> list[ir.Value]:
            inputs = self.inputs(signature.operands, arguments)
            for i in self.given:
                what = f"the shadow of argument {i}"
                assertions.same_shape(inputs[Role.PRIMAL, i], inputs[Role.SHADOW, i], what)
            self.check_overlaps(inputs)
            for i in self.hidden:
                inputs[Role.SHADOW, i] = self.hidden_shadow(i, build.dims(inputs[Role.PRIMAL, i]))
            returned = [graph.results[i] for i in self.marks.results]
            temporary = [i for i in self.hidden if graph.arguments[i] not in returned]
            derive = self.forward if self.request.mode is Mode.FORWARD else self.reverse
            outputs = derive(inputs, Activity(graph, self.marks) if self.hidden else self.activity)
            for i in temporary:
                buffers.free(inputs[Role.SHADOW, i])
            return [self.output(slot, inputs, outputs) for slot in signature.results]

        return self.define("derivative", [slot.type for slot in signature.operands], body)

    def inputs(self, slots: Sequence[requests.Slot], arguments: Sequence[ir.Value]) -> Slots:
        """Name the arguments of a new function, and build the globals, which count as primals."""
        inputs: Slots = {slot[:2]: value for slot, value in zip(slots, arguments, strict=True)}
        return inputs | {(Role.PRIMAL, i): get_global(x) for i, x in self.globals.items()}

    def define(
        self,
        role: str,
        kinds: Sequence[ir.Type],
        body: Callable[[list[ir.Value]], Sequence[ir.Value]],
    ) -> ir.Operation:
        """Make a finished function, without the ops and marks that steered the transforms."""
        function = self.workspace.define(self.primal, role, kinds, body)
        rule_functions.finish(self.workspace, function)
        for reached in self.workspace.closure(function):
            for store in walk.named(reached, *behaviour.STORES):
                if behaviour.UNNEEDED_MARK in store.attributes:
                    store.erase()
            if self.has_pointers:
                pointees.unmark(reached)
        return function

    def forward(self, inputs: Slots, activity: Activity) -> Slots:
        marks = ForwardMode(self.workspace, self.algebra, is_wide=self.is_wide).in_place(activity)
        shadows = _pick(inputs, Role.SHADOW, marks.arguments)
        return self.run(inputs, shadows, Role.SHADOW, marks.results)

    def reverse(self, inputs: Slots, activity: Activity) -> Slots:
        ports, carried = Ports.of(self.primal, activity.marks), Marks((), ())
        if self.has_travelling_handle():
            handles = ForwardMode(self.workspace, self.algebra, handles_only=True)
            carried = handles.in_place(activity)
            activity = self.workspace.activity(self.primal, self.marks)
        ReverseMode(self.workspace, self.algebra, self.request.atomic_add).in_place(activity)
        shadows = _pick(inputs, Role.SHADOW, [*carried.arguments, *ports.shadows])
        seeds = _pick(inputs, Role.SEED, ports.seeds)
        return self.run(inputs, shadows + seeds, Role.GRADIENT, ports.gradients)

    def has_travelling_handle(self) -> bool:
        *callees, _ = self.workspace.closure(self.primal)
        analyses = chain([self.activity.aliasing], map(self.workspace.aliasing.of, callees))
        return any(memory.travels for aliasing in analyses for memory in aliasing.memories())

    def run(
        self, inputs: Slots, more: list[ir.Value], role: Role, positions: Sequence[int]
    ) -> Slots:
        """Move the transformed primal here. Its own results come first, those of `role` last."""
        primals = _pick(inputs, Role.PRIMAL, range(self.count + len(self.globals)))
        results = move_body(self.primal, primals + more)
        outputs = {(Role.PRIMAL, i): results[i] for i in range(len(self.type.results))}
        last = results[len(results) - len(positions) :]
        return outputs | {(role, i): value for i, value in zip(positions, last, strict=True)}

    def output(self, slot: requests.Slot, inputs: Slots, outputs: Slots) -> ir.Value:
        """Return a result of the derivative. That of an integer is zero."""
        if (slot.role, slot.position) in outputs:
            return outputs[slot.role, slot.position]
        like = (inputs if slot.role is Role.GRADIENT else outputs)[Role.PRIMAL, slot.position]
        if not types.is_handle(like.type):
            return zero_like(like)
        problem = f"cannot make a shadow of type {like.type}"
        return buffers.zeros(like.type, build.dims(like), problem)

    def hidden_shadow(self, argument: int, extents: Sequence[build.Extent]) -> ir.Value:
        problem = f"an active value passes through {self.describe(argument)}: mark it enzyme_dup"
        return buffers.zeros(walk.body(self.primal).arguments[argument].type, extents, problem)

    def describe(self, argument: int) -> str:
        if argument in self.globals:
            return f"the global '{walk.symbol_name(self.globals[argument])}'"
        return f"argument {argument}"

    def check_overlaps(self, inputs: Slots) -> None:
        """Check that no derivative can escape through `const` memory."""
        activity, aliasing = self.activity, self.activity.aliasing
        shared = {
            i: aliasing.memory(x)
            for i, x in enumerate(walk.body(self.primal).arguments)
            if types.is_pointer(x.type)
            or (types.is_memref(x.type) and types.is_differentiable(x.type))
            if aliasing.memory(x).shared
        }
        last_read = {}
        for op in aliasing.ops if len(shared) > 1 else ():
            last_read.update(dict.fromkeys(aliasing.own_effects(op).reads, op))
            if op.name == "func.return":
                last_read.update({aliasing.memory(x): op for x in behaviour.handles(op.operands)})
        for i, written in shared.items():
            writers = (x for x in aliasing.ops if written in aliasing.own_effects(x).writes)
            if not last_read or (first := next(writers, None)) is None:
                continue
            for j, read in shared.items():
                if i == j or read not in last_read or read not in activity.useful:
                    continue
                if (i in self.given and j in self.given) or min(i, j) >= self.count:
                    continue
                loses = written in activity.varied or read in activity.varied
                if loses and aliasing.earliest(first) <= aliasing.position(last_read[read]):
                    both = f"{self.describe(i)} and {self.describe(j)}"
                    message = f"{both} overlap, so both must be enzyme_dup"
                    assertions.disjoint(inputs[Role.PRIMAL, i], inputs[Role.PRIMAL, j], message)

    def mark_unneeded(self) -> None:
        """Mark the unneeded results, and the stores to `dupnoneed` buffers that nothing reads."""
        results = [i for i, x in enumerate(self.request.ret_activity) if x not in requests.NEEDED]
        end = walk.terminator(walk.body(self.primal))
        end.attributes[behaviour.UNNEEDED_MARK] = build.i64s(results)
        unneeded = {i for i, x in enumerate(self.request.activity) if x is x.DUPNONEED}
        if not unneeded:
            return
        aliasing = self.activity.aliasing
        effects = aliasing.effects(self.primal)
        for op in walk.named(self.primal, *behaviour.STORES):
            memory = aliasing.memory(op.operands[1])
            if (
                memory.arguments
                and unneeded.issuperset(memory.arguments)
                and not (memory.travels or effects.opaque)
                and not any(map(memory.may_alias, effects.reads))
            ):
                op.attributes[behaviour.UNNEEDED_MARK] = ir.UnitAttr.get()


def _positions(
    activities: Sequence[requests.Activity],
    kinds: Sequence[ir.Type],
    wanted: frozenset[requests.Activity],
) -> tuple[int, ...]:
    """Return where the activity is one of `wanted`, but for integers, whose derivative is zero."""
    chosen = [i for i, activity in enumerate(activities) if activity in wanted]
    for type_ in (kinds[i] for i in chosen):
        element = types.element_or_self(types.contents(type_))
        plain = isinstance(element, (ir.IntegerType, ir.IndexType))
        if types.is_unranked(type_) or not (plain or types.is_differentiable(type_)):
            problem = f"a value of type {type_} has no derivative: mark it enzyme_const"
            raise build.error(problem)
    return tuple(i for i in chosen if types.is_differentiable(kinds[i]))


def _pick(slots: Slots, role: Role, positions: Sequence[int]) -> list[ir.Value]:
    return [slots[role, position] for position in positions]
