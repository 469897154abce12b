"""Split reverse mode at width 1: two functions, joined by a tape that the caller holds.

    func @f(%x, %buffer) -> %y    ==>    func @primal(%x, %buffer) -> (%y, %tape)
                                         func @gradient(%tape, %shadow, %dy) -> %dx

The tape holds copies and never a handle. So the caller may overwrite or free its buffers in
between, but for those marked read-only, and may run the gradient half as often as it likes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.choices import Level
from enzyme_mlir.autodiff import assertions
from enzyme_mlir.autodiff.forward import ForwardMode
from enzyme_mlir.autodiff.prepare.globals import get_global
from enzyme_mlir.autodiff.prepare.inline import move_body
from enzyme_mlir.autodiff.requests.derivative import Builder, Slots
from enzyme_mlir.autodiff.reverse import packing, tape_remarks
from enzyme_mlir.autodiff.reverse.reverse_mode import Ports, ReverseMode
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.requests import Derivative, Role, Signature, Slot
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk


class Halves(NamedTuple):
    primal: ir.Operation
    gradient: ir.Operation


def gradient_signature(
    request: Derivative, type_: ir.FunctionType, readonly: Collection[int]
) -> Signature:
    """Return the signature of `enzyme.autodiff`, with a tape for all but read-only primals."""
    both = requests.signature(request, type_)
    operands = [x for x in both.operands if x.role is not Role.PRIMAL or x.position in readonly]
    tape = Slot(Role.PRIMAL, -1, packing.tape_type())
    return Signature([tape, *operands], [x for x in both.results if x.role is Role.GRADIENT])


class Splitter(Builder):
    def __init__(
        self,
        workspace: Workspace,
        primal: ir.Operation,
        request: Derivative,
        readonly: Collection[int],
    ) -> None:
        super().__init__(workspace, primal, request)
        self.refuse_travelling_handles()
        self.stable = [*sorted(readonly), *self.constants]
        mode = ReverseMode(workspace, self.algebra, request.atomic_add)
        self.sweeps = mode.split(primal, self.marks, self.stable)
        mode.finish()
        self.refuse_what_no_tape_holds()
        self.signature = gradient_signature(self.request, self.type, readonly)
        self.identity = f"{request.callee} {self.marks}"
        self.part_types: list[ir.Type] = []
        """What the primal half packs: the stacks or their only entries, and then the extents."""
        shadowed = [(Role.SHADOW, i) for i in [*self.given, *self.hidden] if i < self.count]
        slots = [*self.signature.operands, *self.signature.results]
        self.shaped = shadowed + [x[:2] for x in slots if x.role in (Role.SEED, Role.GRADIENT)]
        """The derivatives whose primals' shapes the gradient half needs."""

    def halves(self) -> Halves:
        first = self.define("first", self.type.inputs, self.primal_half)
        kinds = [slot.type for slot in self.signature.operands]
        return Halves(first, self.define("second", kinds, self.gradient_half))

    def refuse_travelling_handles(self) -> None:
        """Their shadows would have to be made by one half, and freed by one run of the other."""
        if not self.has_travelling_handle():
            return
        mode = ForwardMode(self.workspace, self.algebra, handles_only=True)
        variant = mode.variant(self.primal, self.marks, Level.KEPT)
        mode.variant.finish()
        for op in (
            op for function in self.workspace.closure(variant) for op in walk.nested(function)
        ):
            if op.name == behaviour.SHADOWED or behaviour.SHADOW_MARK in op.attributes:
                problem = "this active buffer is carried by a loop or branch, stored or returned"
                raise error_at(op, f"cannot split reverse mode: {problem}")

    def refuse_what_no_tape_holds(self) -> None:
        for function in self.workspace.closure(self.sweeps.forward):
            for op in walk.named(function, "enzyme.push"):
                stack, kind = op.operands[0], op.operands[1].type
                if walk.definer(stack) is None and not packing.can_pack(kind):
                    source = walk.definer(op.operands[1]) or function
                    hint = ", as for a checkpointed loop over buffers" * types.is_handle(kind)
                    problem = f"the gradient half would need this {kind} itself{hint}"
                    raise error_at(source, f"cannot split reverse mode: {problem}")

    def primal_half(self, arguments: list[ir.Value]) -> list[ir.Value]:
        primals = [*arguments, *map(get_global, self.globals.values())]
        self.check_overlaps({(Role.PRIMAL, i): x for i, x in enumerate(primals)})
        kinds = [types.stack_entry(x.forward.type) for x in self.sweeps.stacks.values()]
        stacks = list(map(buffers.new_stack, kinds))
        results = move_body(self.sweeps.forward, primals + stacks)
        parts = [_only_entry(stack) or stack for stack in stacks]
        for role, i in self.shaped:
            extents = build.dims(results[i] if role is Role.SEED else primals[i])
            parts += build.split_extents(extents)[1]
        self.part_types = [part.type for part in parts]
        needed = [i for i, x in enumerate(self.request.ret_activity) if x in requests.NEEDED]
        return [*(results[i] for i in needed), packing.pack(parts, self.identity)]

    def gradient_half(self, arguments: list[ir.Value]) -> list[ir.Value]:
        ports, count = Ports.of(self.primal, self.marks), len(self.sweeps.stacks)
        inputs = self.inputs(self.signature.operands, arguments)
        parts = packing.unpack(arguments[0], self.part_types, self.identity)
        shapes = self.checked_shapes(inputs, parts[count:])
        for i in self.hidden:
            is_global = i in self.globals
            extents = build.dims(inputs[Role.PRIMAL, i]) if is_global else shapes[Role.SHADOW, i]
            inputs[Role.SHADOW, i] = self.hidden_shadow(i, extents)
        given = {Role.PRIMAL: self.stable, Role.SHADOW: ports.shadows, Role.SEED: ports.seeds}
        operands = [inputs[role, i] for role, positions in given.items() for i in positions]
        ends = [stack.reverse for stack in self.sweeps.stacks.values()]
        for part, stack in zip(parts, ends, strict=False):
            for pop in () if types.is_stack(part.type) else walk.users(stack):
                rewrite.replace(pop, [part])
        gradients = move_body(self.sweeps.reverse, operands + parts[:count])
        for i in self.hidden:
            buffers.free(inputs[Role.SHADOW, i])
        found = dict(zip(ports.gradients, gradients, strict=True))
        return [
            found[x.position] if x.position in found else buffers.zeros(x.type, shapes[x[:2]])
            for x in self.signature.results
        ]

    def checked_shapes(
        self, inputs: Slots, extents: Sequence[ir.Value]
    ) -> dict[tuple[Role, int], list[build.Extent]]:
        """Return the shape of each derivative, having checked the shadows and seeds."""
        shapes, remaining = {}, iter(extents)
        for role, i in self.shaped:
            static = types.shape((self.type.results if role is Role.SEED else self.type.inputs)[i])
            shapes[role, i] = [next(remaining) if x == types.DYNAMIC else x for x in static]
            if (role, i) in inputs:
                what = f"the {role.value} of {'result' if role is Role.SEED else 'argument'} {i}"
                message = f"{what} does not have the shape of its primal"
                assertions.same_extents(shapes[role, i], build.dims(inputs[role, i]), message)
        return shapes


def _only_entry(stack: ir.Value) -> ir.Value | None:
    """If exactly one value is pushed on `stack`, drop that push and return the value."""
    users = walk.users(stack)
    if len(users) != 1 or users[0].name != "enzyme.push" or users[0].block != walk.block_of(stack):
        return None
    value = users[0].operands[1]
    tape_remarks.report(users[0])
    users[0].erase()
    return value
