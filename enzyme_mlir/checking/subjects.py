"""Adds to a module the requests that the checks run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from mlir import ir

from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.callees import FUNCTIONS, callee_type, symbols_of
from enzyme_mlir.dialect.constraints import can_carry_lanes
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.requests import Activity, Derivative, Mode, Role, Signature, Slot
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.program import isolation


@dataclass(frozen=True)
class Call:
    """A public function that holds one request."""

    symbol: str
    slots: Signature


@dataclass
class Subject:
    """A function under check."""

    symbol: str
    title: str
    varied: Collection[int]
    """The arguments that are differentiated."""
    derivatives: dict[tuple[Mode, int], Call] = field(default_factory=dict)
    """By mode and width."""
    batch: str | None = None
    batched: Collection[int] = ()
    """The arguments that differ between the elements of the batch."""
    higher: dict[Mode, Subject] = field(default_factory=dict)
    """Its derivatives of width 1, where they are checked as functions too."""


def isolate(source: ir.Module, name: str) -> tuple[ir.Module, ir.Operation]:
    """Return a module in which only `@name` is public, with what that needs, and the function."""
    for scope in walk.named(source.operation, "builtin.module")[::-1]:
        symbols = symbols_of(scope)
        if name in symbols and symbols[name].name in FUNCTIONS:
            break
    else:
        raise Error(f"there is no function @{name} to check")
    if not walk.has_body(symbols[name]):
        raise error_at(symbols[name], f"@{name} has no body to check")
    return isolation.isolate(scope, name)


def add_requests(
    function: ir.Operation, varied: Collection[int], overlaps: bool, width: int, order: int
) -> Subject:
    """Ask for the derivatives of `function` in the arguments `varied`, and for a batch of it."""
    with ir.InsertionPoint(function.block), function.location:
        planner = _Planner(ir.SymbolTable(function.block.owner), overlaps, width)
        return planner.subject(function, f"@{walk.symbol_name(function)}", varied, order)


@dataclass(frozen=True)
class _Planner:
    table: ir.SymbolTable
    overlaps: bool
    width: int

    def subject(
        self, function: ir.Operation, title: str, varied: Collection[int], order: int
    ) -> Subject:
        subject, type_ = Subject(walk.symbol_name(function), title, varied), callee_type(function)
        can_widen = all(can_carry_lanes(type_.inputs[position]) for position in varied)
        for mode in Mode:
            single = _derivative(mode, subject.symbol, type_, varied)
            for width in sorted({1, self.width if can_widen else 1}):
                subject.derivatives[mode, width] = self.call(replace(single, width=width), type_)
            if order > 1:
                call = subject.derivatives[mode, 1]
                operands = enumerate(call.slots.operands)
                subject.higher[mode] = self.subject(
                    self.table[call.symbol].operation,
                    f"the {mode.name.lower()} derivative of {title}",
                    [i for i, x in operands if x.role is not Role.PRIMAL or x.position in varied],
                    order - 1,
                )
        if self.width > 1 and all(map(can_carry_lanes, type_.inputs)):
            self.add_batch(subject, type_)
        return subject

    def call(self, derivative: Derivative, type_: ir.FunctionType) -> Call:
        def spelt(slots: list[Slot], singles: list[ir.Type], returned: bool) -> list[ir.Type]:
            return [
                self.with_lanes(singles[slot.position], returned)
                if slot.role is Role.SHADOW and derivative.width > 1
                else slot.type
                for slot in slots
            ]

        slots = requests.signature(derivative, type_)
        inputs = spelt(slots.operands, list(type_.inputs), returned=False)
        results = spelt(slots.results, list(type_.results), returned=True)
        ask = partial(requests.build_request, derivative, results)
        return Call(self.wrapper(inputs, ask), slots)

    def add_batch(self, subject: Subject, type_: ir.FunctionType) -> None:
        singles, varied = list(enumerate(type_.inputs)), subject.varied
        subject.batched = [i for i, single in singles if i in varied or types.is_memref(single)]
        inputs = [self.with_lanes(x, False) if i in subject.batched else x for i, x in singles]
        results = [self.with_lanes(single, returned=True) for single in type_.results]
        callee, shape = ir.FlatSymbolRefAttr.get(subject.symbol), build.i64s([self.width])
        attributes = {"fn": callee, "batch_shape": shape}
        ask = partial(build.op, BatchOp.NAME, results=results, attributes=attributes)
        subject.batch = self.wrapper(inputs, ask)

    def with_lanes(self, single: ir.Type, returned: bool) -> ir.Type:
        """Each lane of a buffer has the layout of its primal, and overlaps as that does."""
        wide = types.with_lanes(single, [self.width])
        if not types.is_memref(single):
            return wide
        is_plain = types.has_identity_layout(single) and not (self.overlaps or returned)
        return wide if is_plain else types.any_layout(wide)

    def wrapper(self, inputs: Sequence[ir.Type], ask: Callable[..., ir.Operation]) -> str:
        return self.table.insert(requests.build_wrapper("check", inputs, ask)).value


def _derivative(
    mode: Mode, callee: str, type_: ir.FunctionType, varied: Collection[int]
) -> Derivative:
    """Return the request for all that can be differentiated. A returned buffer takes no seed."""

    def activity(single: ir.Type, wanted: bool) -> Activity:
        if not (wanted and types.is_differentiable(single)):
            return Activity.CONST
        return Activity.DUP if mode is Mode.FORWARD or types.is_handle(single) else Activity.ACTIVE

    arguments = [activity(x, i in varied) for i, x in enumerate(type_.inputs)]
    results = [activity(x, mode is Mode.FORWARD or not types.is_handle(x)) for x in type_.results]
    return Derivative(mode, callee, tuple(arguments), tuple(results))
