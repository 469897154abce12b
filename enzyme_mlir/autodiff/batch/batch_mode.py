"""Batching: give a leading dimension of lanes to the values that need one, and to no others.

    func @f(%k: f64, %x: f64)         func @f.batched(%k: f64, %x: tensor<4xf64>)
      %c = math.cos %k          ==>     %c = math.cos %k
      %y = arith.mulf %c, %x            %y = arith.mulf (enzyme.broadcast %c), %x

A buffer with lanes has fully dynamic strides in its type, so that buffers of any layout can meet.
Canonicalization and LLVM find the static strides again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff import assertions, registry
from enzyme_mlir.autodiff.batch.lockstep import put_in_lockstep
from enzyme_mlir.autodiff.batch.strides import Loosener
from enzyme_mlir.autodiff.workspace import Variants, Workspace
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

LANE_LOOP = "enzyme.lane_by_lane"
"""Marks a loop that runs one op once for each lane."""


class BatchMode:
    """Batches a normalized function, and the callees that get lanes."""

    def __init__(self, workspace: Workspace, size: int) -> None:
        self.workspace = workspace
        self.size = size
        self.loosener = Loosener(workspace)
        self.variant = Variants(workspace.copier("batched"), self._define)
        """Returns a function with lanes on what its marks list. It is complete after `finish`."""

    def _define(self, copy: ir.Operation, _: ir.Operation, marks: Marks) -> None:
        Batch(self, copy, marks).run()

    def run(self, function: ir.Operation, marks: Marks) -> ir.Operation:
        """Return a complete `variant`."""
        batched = self.variant(function, marks)
        self.finish()
        return batched

    def finish(self) -> None:
        self.variant.finish()
        self.loosener.variant.finish()


class Batch:
    """Batches one function in place. This is what a batch rule is given.

    When a rule runs, the operands of its op have their lanes, and the results don't yet.
    """

    rules: ClassVar[registry.Table[Callable[[Batch, ir.Operation], None]]] = registry.Table()
    """Each makes an op act on all lanes, or hands it to `lane_by_lane`. It builds before the op."""

    def __init__(self, mode: BatchMode, function: ir.Operation, marks: Marks) -> None:
        self.mode = mode
        self.size = mode.size
        self.function = function
        self._marks = marks
        self._lanes = mode.workspace.lanes(function, marks, mode.size)
        while put_in_lockstep(mode.workspace, function, self._lanes):
            self._lanes = mode.workspace.lanes(function, marks, mode.size)
        self._single: dict[ir.Value, ir.Type] = {}

    def has_lanes(self, value: ir.Value) -> bool:
        return value in self._lanes.values

    def confine(self, values: Sequence[ir.Value]) -> None:
        """Give lanes to these values and to no others, whatever depends on them."""
        self._lanes.values.intersection_update(values)
        self.retype(values)

    def diverges(self, op: ir.Operation) -> bool:
        """Whether the lanes may need different paths, shapes or handles inside `op`."""
        return op in self._lanes.divergent

    def marks_of(self, call: ir.Operation) -> Marks:
        return Marks.of(call, self._lanes.values)

    def single_type(self, value: ir.Value) -> ir.Type:
        """Return the type of one lane of `value`."""
        return self._single.get(value, value.type)

    def batched_type(self, single: ir.Type) -> ir.Type:
        return types.loosened(types.with_lanes(single, [self.size]))

    def widen(self, value: ir.Value) -> ir.Value:
        """Return `value` with lanes, broadcasting it here if it has none."""
        if self.has_lanes(value):
            return value
        source = walk.definer(value)
        if source is not None and source.name in ("tensor.empty", "tensor.splat"):
            return build.value(source.name, list(source.operands), self.batched_type(value.type))
        if source is not None and source.name == "arith.constant":
            number = source.attributes["value"]
            if isinstance(number, ir.DenseElementsAttr) and types.is_tensor(value.type):
                number = number.get_splat_value() if number.is_splat else number
            if isinstance(number, (ir.FloatAttr, ir.IntegerAttr)):
                type_ = self.batched_type(value.type)
                splat = ir.DenseElementsAttr.get_splat(type_, number)
                return build.value("arith.constant", [], type_, {"value": splat})
        return buffers.broadcast(value, [self.size])

    def widen_operands(self, op: ir.Operation, positions: Sequence[int]) -> None:
        with build.before(op):
            for position in positions:
                op.operands[position] = self.widen(op.operands[position])

    def retype(self, values: Sequence[ir.Value]) -> None:
        """Give their batched types, in place, to those of `values` that have lanes."""
        for value in values:
            if self.has_lanes(value) and value not in self._single:
                self._single[value] = value.type
                value.set_type(self.batched_type(value.type))

    def replace(self, op: ir.Operation, values: Sequence[ir.Value], pending: bool = False) -> None:
        """Erase `op`. Each of `values` has lanes if the result that it replaces was to have.

        With `pending`, they don't have them yet: they come from ops that are still to be visited.
        """
        for result, value in zip(op.results, values, strict=True):
            if self.has_lanes(result):
                self._lanes.values.add(value)
                if not pending:
                    self._single.setdefault(value, result.type)
            result.replace_all_uses_with(value)
        # Erasing frees addresses for new ops and values, which must not inherit these facts.
        for inner in walk.nested(op):
            self._lanes.divergent.discard(inner)
            for value in walk.defined(inner):
                self._lanes.values.discard(value)
                self._single.pop(value, None)
        op.erase()

    def visit(self, ops: Sequence[ir.Operation]) -> None:
        for op in ops:
            values = [*op.operands, *op.results]
            if op.name not in joins.STRUCTURED:
                values += walk.captured(op) if len(op.regions) else ()
                is_reached = any(map(self.has_lanes, values)) or self.diverges(op)
                if not is_reached and not self.mode.workspace.is_collective(op):
                    continue
            rule = self.rules.find(op) or self.rules.get(f"{behaviour.dialect(op.name)}.*")
            if self.size == 0 and op.name not in (*registry.lanes, *joins.STRUCTURED, "func.call"):
                rule = Batch._without_elements
            for value in filter(self.has_lanes, values):
                if types.is_unranked(value.type):
                    raise error_at(op, f"cannot batch '{op.name}' on an unranked type")
            with build.before(op):
                (rule or Batch.lane_by_lane)(self, op)

    def _without_elements(self, op: ir.Operation) -> None:
        """A batch of size 0, for which many ops have no form."""
        kinds = map(self.batched_type, op.results.types)
        self.replace(op, [build.value("ub.poison", [], kind) for kind in kinds])

    def lane_by_lane(self, op: ir.Operation, count: build.Extent | None = None) -> None:
        """The fallback: a loop over the lanes, around `op` alone."""
        count = self.size if count is None else count
        used = [x for x in dict.fromkeys(walk.inputs(op)) if self.has_lanes(x)]
        results = [result for result in op.results if walk.is_used(result)]
        uses = list(filter(None, rewrite.uses_of(op)))
        for value in used + results:
            plain = types.is_memref(value.type) and not types.holds_handles(value.type)
            if types.is_handle(value.type) and (value in results or not plain):
                raise error_at(op, f"cannot run '{op.name}' lane by lane on a {value.type}")

        def start(type_: ir.Type) -> ir.Value:
            extents = [build.index(0) if x == types.DYNAMIC else x for x in types.shape(type_)]
            return build.empty([count, *extents], types.element(type_))

        def body(lane: ir.Value, stacked: list[ir.Value]) -> list[ir.Value]:
            values = {x: buffers.lane(x, lane, self.single_type(x)) for x in used}
            rewrite.move_here(op)
            rewrite.substitute(op, values)
            slices = {new: self.single_type(old) for old, new in values.items()}
            filled = [_stack(x, lane, y) for x, y in zip(stacked, results, strict=True)]
            self.mode.loosener.loosen(op, slices, self._lanes.values)
            return filled

        with build.before(op):
            loop = _lane_loop(count, [start(result.type) for result in results], body, results)
        loop.attributes[LANE_LOOP] = ir.UnitAttr.get()
        for result, stacked in zip(results, loop.results, strict=False):
            self._lanes.values.add(stacked)
            self._single[stacked] = result.type
        rewrite.redirect(uses, list(loop.results)[: len(uses)])

    def run(self) -> None:
        entry = walk.body(self.function)
        self.retype(list(entry.arguments))
        self.visit(walk.ops(entry)[:-1])
        self.widen_operands(walk.terminator(entry), self._marks.results)
        rewrite.refresh_signature(self.function)


def _lane_loop(
    count: build.Extent,
    inits: list[ir.Value],
    body: Callable[[ir.Value, list[ir.Value]], list[ir.Value]],
    singles: Sequence[ir.Value],
) -> ir.Operation:
    """Build a loop whose first results are its carries.

    MLIR takes the carry of an `scf.for` to keep the shape that it starts with, so a loop that
    learns a shape from its first lane is an `scf.while`.
    """
    if not any(types.is_dynamic(single.type) for single in singles):
        return build.for_loop(0, count, inits, body)
    end = build.index(count)
    return build.while_loop(
        [*inits, build.index(0)],
        lambda state: (build.cmpi("slt", state[-1], end), state),
        lambda state: [*body(state[-1], state[:-1]), build.arith("addi", state[-1], 1)],
    )


def _stack(stacked: ir.Value, lane: ir.Value, single: ir.Value) -> ir.Value:
    """Put one lane in place. The first lane decides the extents that are not static."""
    if types.is_dynamic(single.type):
        extents, known = build.dims(single), stacked
        count = build.dim(stacked, 0)
        stacked = build.if_else(
            build.cmpi("eq", lane, 0),
            lambda: [build.empty([count, *extents], types.element(single.type))],
            lambda: [known],
        ).result
        message = "the elements of a batch give results of different shapes"
        assertions.same_extents(build.dims(stacked)[1:], extents, message)
    return buffers.with_lane(stacked, lane, single)
