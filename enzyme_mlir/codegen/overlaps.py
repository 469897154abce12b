"""Checks, before each request, that its buffers do not overlap in a way that would spoil it.

A check is built only for buffers that may come from one allocation. So a request on distinct
arguments of a public function has none, except in the code for calls whose arrays overlap.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import combinations, product
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.origins import GLOBALS, Origins
from enzyme_mlir.dialect.callees import callee_type, module_of
from enzyme_mlir.dialect.custom_rules import READONLY, has_rule, readonly_arguments
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.requests import REQUESTS, Mode, Role, derivative_of, signature
from enzyme_mlir.ir import build, footprints, types, walk
from enzyme_mlir.ir.footprints import Footprint, correspond, either
from enzyme_mlir.ir.symbols import public_functions


def check_overlaps(module: ir.Operation, overlapping: bool = False) -> None:
    """With `overlapping`, callers may give public functions arguments that share memory.

    enzyme.autodiff @f(%x, %dx)   ==>   cf.assert %apart, "the shadow of argument 0 overlaps ..."
                                        enzyme.autodiff @f(%x, %dx)
    """
    requests = [op for op in walk.named(module, *REQUESTS) if behaviour.handles(op.operands)]
    origins = {
        scope: Origins(Symbols(scope), public_functions(scope) if overlapping else ())
        for scope in set(map(module_of, requests))
    }
    for request in requests:
        with build.before(request):
            guard = _Guard(request, origins[module_of(request)])
            guard.batch() if request.name == BatchOp.NAME else guard.derivative()


class _Buffer(NamedTuple):
    name: str
    handle: ir.Value
    is_written: bool
    lanes: int = 0
    """How many of its first dimensions are lanes, or those of a batch."""
    reach: range | None = None
    """The bytes that the callee accesses through a pointer, if those are known."""


class _Guard:
    def __init__(self, request: ir.Operation, origins: Origins) -> None:
        self._request, self._origins = request, origins
        self._callee = origins.symbols[walk.text(request, "fn")]
        self._footprints: dict[ir.Value, Footprint] = {}

    def derivative(self) -> None:
        request = derivative_of(self._request)
        slots = signature(request, callee_type(self._callee)).operands
        primals, shadows = dict[int, _Buffer](), dict[int, _Buffer]()
        for slot, operand in zip(slots, self._request.operands, strict=True):
            if not footprints.has_footprint(operand.type):
                continue
            if slot.role is Role.PRIMAL:
                primals[slot.position] = self._argument(slot.position, operand)
            elif slot.position in primals and types.is_differentiable(operand.type):
                primal = primals[slot.position]
                shadows[slot.position] = primal._replace(
                    name=f"the shadow of {primal.name}",
                    handle=operand,
                    is_written=primal.is_written or request.mode is Mode.REVERSE,
                    lanes=int(request.width > 1),
                )
        for i, j in product(readonly_arguments(self._callee), primals):
            if i in primals and i != j and primals[j].is_written:
                self._require_apart(primals[j], primals[i], f", which is marked {READONLY}")
        for shadow, primal in product(shadows.values(), [*primals.values(), *self._globals()]):
            self._require_apart(shadow, primal)
        for i, shadow in shadows.items():
            self._require_size(primals[i], shadow)
            self._require_distinct_lanes(shadow)
            if primals[i].is_written and (self._may_fold(primals[i]) or self._may_fold(shadow)):
                self._require_same_folds(primals[i], shadow)
        for i, j in combinations(shadows, 2):
            if primals[i].is_written or primals[j].is_written:
                self._require_same_overlap([primals[i], primals[j]], [shadows[i], shadows[j]])
            elif shadows[i].lanes:
                self._require_lanes_apart(shadows[i], shadows[j], "in different lanes")

    def batch(self) -> None:
        lanes, kinds = len(BatchOp(self._request).batch_shape), callee_type(self._callee).inputs
        operands = [
            self._argument(i, x)._replace(lanes=lanes * (x.type != kinds[i]))
            for i, x in enumerate(self._request.operands)
            if footprints.has_footprint(x.type)
        ]
        batched = [x for x in operands if x.lanes]
        for buffer in batched:
            self._require_distinct_lanes(buffer, "elements of the batch in")
        for first, second in combinations(batched, 2):
            self._require_lanes_apart(first, second, "in different elements of the batch")
        # A batch that writes only to shared memory runs in order, and so needs no check.
        shared = [*(x for x in operands if not x.lanes), *self._globals()]
        for buffer, other in product([x for x in batched if x.is_written], shared):
            self._require_apart(buffer, other, ", which all elements of the batch share")

    def _argument(self, position: int, handle: ir.Value) -> _Buffer:
        origins, callee, reach = self._origins, self._callee, None
        if types.is_pointer(handle.type) and walk.has_body(callee) and not has_rule(callee):
            reach = origins.reach(walk.body(callee).arguments[position])
        return _Buffer(f"argument {position}", handle, origins.writes(callee, position), 0, reach)

    def _globals(self) -> Iterator[_Buffer]:
        """Yield the globals that the callee uses, if an operand may be one."""
        origins = self._origins
        makers = (op for x in behaviour.handles(self._request.operands) for op in origins.makers(x))
        if not any(op.name in GLOBALS for op in makers):
            return
        uses: dict[str, list[ir.Value]] = {}
        for function in post_order([self._callee], partial(_callees, origins.symbols)):
            for op in walk.named(function, *GLOBALS):
                uses.setdefault(walk.text(op, GLOBALS[op.name]), []).append(op.result)
        for name, found in uses.items():
            yield _Buffer(f"the global '{name}'", found[0], any(map(origins.may_be_written, found)))

    def _footprint(self, buffer: _Buffer) -> Footprint:
        handle = buffer.handle
        if handle not in self._footprints:
            is_operand = handle in list(self._request.operands)
            here = handle if is_operand else handle.owner.clone().operation.result
            self._footprints[handle] = Footprint.of(here)
        return self._footprints[handle]._replace(reach=buffer.reach)

    def _may_clash(self, first: _Buffer, second: _Buffer) -> bool:
        is_written = first.is_written or second.is_written
        return is_written and self._origins.may_overlap(first.handle, second.handle)

    def _may_fold(self, buffer: _Buffer) -> bool:
        """Whether two of its elements may lie in one place. Python passes no such array."""
        type_ = buffer.handle.type
        is_strided = types.is_memref(type_) and not types.has_identity_layout(type_)
        return is_strided and any(map(behaviour.may_fold, self._origins.makers(buffer.handle)))

    def _require_apart(self, first: _Buffer, second: _Buffer, remark: str = "") -> None:
        if self._may_clash(first, second):
            is_apart = self._footprint(first).is_apart_from(self._footprint(second))
            build.require(is_apart, f"{first.name} overlaps {second.name}{remark}")

    def _require_size(self, primal: _Buffer, shadow: _Buffer) -> None:
        pair = primal.handle, shadow.handle
        if types.is_pointer(primal.handle.type) and all(map(self._origins.is_whole_argument, pair)):
            fits = build.cmpi("ule", *map(footprints.object_bytes, pair))
            build.require(fits, f"{shadow.name} is shorter than its primal")

    def _require_distinct_lanes(self, buffer: _Buffer, what: str = "lanes of") -> None:
        if buffer.lanes and buffer.is_written and self._may_fold(buffer):
            footprint = self._footprint(buffer)
            is_apart = footprint.lanes_are_apart_from(footprint, buffer.lanes)
            build.require(is_apart, f"the {what} {buffer.name} overlap")

    def _require_lanes_apart(self, first: _Buffer, second: _Buffer, where: str) -> None:
        if self._may_clash(first, second):
            a, b = self._footprint(first), self._footprint(second)
            is_right = either(a.is_apart_from(b), lambda: a.lanes_are_apart_from(b, first.lanes))
            build.require(is_right, f"{first.name} and {second.name} overlap {where}")

    def _require_same_folds(self, primal: _Buffer, shadow: _Buffer) -> None:
        x, dx = self._footprint(primal), self._footprint(shadow)
        are_distinct = partial(build.all_of, (each.has_distinct_elements() for each in (x, dx)))
        problem = f"{primal.name} overlaps itself in one way, and its shadow in another"
        build.require(either(correspond([x], [dx]), are_distinct), problem)

    def _require_same_overlap(self, primals: list[_Buffer], shadows: list[_Buffer]) -> None:
        if not (doubtful := [pair for pair in (primals, shadows) if self._may_clash(*pair)]):
            return
        these, those = ([self._footprint(x) for x in pair] for pair in (primals, shadows))

        def are_alike() -> ir.Value:
            lanes_apart = those[0].lanes_are_apart_from(those[1], shadows[0].lanes)
            return build.all_of([correspond(these, those), lanes_apart])

        apart = (self._footprint(a).is_apart_from(self._footprint(b)) for a, b in doubtful)
        both = f"{primals[0].name} and {primals[1].name}"
        problem = f"{both} must overlap as their shadows do, since one of them may be written"
        build.require(either(build.all_of(apart), are_alike), problem)


def _callees(symbols: Symbols, function: ir.Operation) -> list[ir.Operation]:
    ops = walk.named(function, *behaviour.CALLS, *REQUESTS)
    names = (walk.text(op, key) for op in ops for key in ("callee", "fn") if key in op.attributes)
    return [symbols[name] for name in names]
