"""Changes the types of the derivatives in a function and its callees.

An op that is not known to mean the same on `f32` keeps its types, and gets rounded operands.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour, flow, joins
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.promote.memory_uses import Usage
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.ir import buffers, build, floats, hlo, linalg, rewrite, types, walk

_ARITHMETIC = ("arith.", "complex.", "math.", "tensor.", "vector.", *hlo.PREFIXES)
_LANE_OPS = ("enzyme.broadcast", "enzyme.concat", "enzyme.extract")
_NEED_THEIR_TYPES = frozenset(
    """arith.bitcast arith.scaling_extf arith.scaling_truncf chlo.next_after stablehlo.composite
    stablehlo.bitcast_convert stablehlo.custom_call stablehlo.get_tuple_element tensor.bitcast
    complex.bitcast vector.bitcast vector.mask""".split()
)
_READERS = frozenset(
    """arith.cmpf arith.extf math.isfinite math.isinf math.isnan stablehlo.compare stablehlo.convert
    stablehlo.is_finite tensor.dim""".split()
)
"""These take `f32` as well, whatever they return."""
_PRODUCTS = ("stablehlo.convolution", "stablehlo.dot_general")
"""These sum in the type of their result, and are far quicker on narrow operands."""
_CASTS = ("arith.extf", "arith.truncf", "stablehlo.convert")

SUMMED = "enzyme.summed"
"""Marks an access to narrow memory that may take many additions, for `residuals`.

A load or a store has a `_PLACEHOLDER` of its own, between it and the promoted value.
"""
_PLACEHOLDER = "builtin.unrealized_conversion_cast"
_UPDATES = ("memref.atomic_rmw", "enzyme.atomic_rmw", "llvm.atomicrmw")


def promoted(type_: ir.Type) -> ir.Type:
    """Return `type_` with `f32` for the `f16` or `bf16` that it is or holds."""
    if isinstance(type_, ir.ComplexType):
        return ir.ComplexType.get(promoted(type_.element_type))
    inner = types.contents(type_)
    if inner == type_:
        return ir.F32Type.get() if floats.is_half(type_) else type_
    if types.is_unranked(type_):
        return type_
    if types.is_handle(type_):
        return types.with_contents(type_, promoted(inner))
    return types.with_element(type_, promoted(types.element_or_self(inner)))


def is_narrow(type_: ir.Type) -> bool:
    return promoted(type_) != type_


def convert(value: ir.Value, type_: ir.Type) -> ir.Value:
    """Build `value` in a type that differs at most by promotion."""
    if value.type == type_:
        return value
    source, element = walk.definer(value), types.element(type_)
    if source is not None and source.name == "tensor.empty":
        return build.value(source.name, list(source.operands), type_)
    if source is not None and source.name == "tensor.splat":
        return build.splat(convert(source.operands[0], element), build.dims(value))
    if types.is_tensor(type_) and isinstance(element, (ir.ComplexType, ir.VectorType)):
        return linalg.map_elements([value], [element], lambda x: [convert(x[0], element)])[0]
    return Algebra().cast(value, types.element_or_self(type_))


class Plan(NamedTuple):
    derivatives: Marks
    wide: Marks
    """The arguments and results whose types are promoted."""
    summed: tuple[int, ...] | None = None
    """The arguments whose memory stays narrow and holds long sums, if a caller has decided."""


class Promotion:
    """Makes the promoted copy of a function, and of the callees that need one."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.usages = Usage.summaries(workspace.aliasing)
        self.variant: Variants[ir.Operation, ir.Operation, Plan] = Variants(
            workspace.copier("promoted"), lambda copy, _, plan: _Retyper(self, copy, plan).run()
        )


class _Retyper:
    def __init__(self, promotion: Promotion, function: ir.Operation, plan: Plan) -> None:
        self._promotion, self._plan, self._function = promotion, plan, function
        self._symbols = promotion.workspace.symbols
        self._originals: dict[ir.Value, ir.Type] = {}
        """The types that the promoted values had."""
        self._converted: dict[ir.Value, ir.Value] = {}
        self._derivatives: set[ir.Value] = set()
        self._wide_handles: list[ir.Value] = []
        self._summed: set[ir.Value] = set()
        """The handles of the memories that stay narrow, and may take many additions."""
        self._analyze()

    def _analyze(self) -> None:
        plan = self._plan
        activity = self._promotion.workspace.activity(self._function, plan.derivatives)
        graph, usage = activity.graph, Usage(activity.aliasing, self._promotion.usages)
        primals = [x for i, x in enumerate(graph.results) if i not in plan.derivatives.results]
        primals += [x for i, x in enumerate(graph.arguments) if i not in plan.derivatives.arguments]
        # An external rule returns both, and so seems to make its primal from a derivative.
        nodes = activity.varied - flow.reachable(graph.predecessors, primals)
        self._derivatives.update(x for x in nodes if isinstance(x, ir.Value))
        is_wide = {x: port.position in plan.wide[port.is_result] for port, x in usage.ports.items()}
        for memory in activity.aliasing.memories():
            if memory in nodes:
                self._derivatives.update(memory.values)
            if is_wide.get(memory, memory in nodes and memory not in usage.pinned):
                self._wide_handles += memory.values
            elif plan.summed is not None and memory.arguments:
                self._summed.update(memory.values if {*memory.arguments} & {*plan.summed} else ())
            elif memory in nodes and usage.may_hold_long_sums(memory):
                self._summed.update(memory.values)
        # An addition to narrow memory must keep its form, or its loop could not run in parallel.
        wide = {*self._wide_handles, *self._summed}
        narrow = (x for x in usage.additions if x.element.buffer not in wide)
        self._derivatives -= {x.step.op.result for x in narrow}

    def run(self) -> None:
        entry = walk.body(self._function)
        self._retype(
            [*self._wide_handles, *(entry.arguments[i] for i in self._plan.wide.arguments)]
        )
        self._visit(entry, self._plan.wide.results)
        for op in walk.named(self._function, *_CASTS):
            if op.result.type == op.operands[0].type:
                rewrite.replace(op, list(op.operands))
        for op in walk.named(self._function, "memref.copy"):
            source, target = op.operands
            if types.element(source.type) != types.element(target.type):
                with build.before(op):
                    contents = buffers.read(source)
                    type_ = types.tensor(types.shape(source.type), types.element(target.type))
                    buffers.write(convert(contents, type_), target)
                op.erase()
        rewrite.refresh_signature(self._function)

    def _retype(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if is_narrow(value.type):
                self._originals[value] = value.type
                value.set_type(promoted(value.type))

    def _wants(self, values: Iterable[ir.Value]) -> bool:
        return any(x in self._derivatives and is_narrow(x.type) for x in values)

    def _pass(self, op: ir.Operation, wide: Iterable[int]) -> None:
        """Give `op` these operands in promoted types, and the others in their original ones."""
        wide = set(wide)
        for position, value in enumerate(op.operands):
            type_ = promoted(value.type) if position in wide else self._originals.get(value)
            if type_ is not None and type_ != value.type and not types.is_handle(type_):
                if value not in self._converted:
                    with build.after_definition(value):
                        self._converted[value] = convert(value, type_)
                op.operands[position] = self._converted[value]

    def _visit(self, block: ir.Block, wide_yields: Iterable[int]) -> None:
        *ops, end = walk.ops(block)
        for op in ops:
            if op.name in joins.STRUCTURED:
                self._structured(op)
            elif op.name == linalg.GENERIC and len(op.results):
                self._generic(linalg.Generic(op))
            elif (callee := self._symbols.callee(op)) is not None:
                self._call(op, callee)
            elif self._is_summed(op):
                self._summed_access(op)
            elif self._follows(op):
                self._whole(op)
            else:
                self._pass(op, ())
                self._retype(op.results if op.name in _PRODUCTS and self._wants(op.results) else ())
        self._pass(end, wide_yields)

    def _is_summed(self, op: ir.Operation) -> bool:
        if op.name not in (*behaviour.LOADS, *behaviour.STORES, *_UPDATES):
            return False
        moved = op.result if len(op.results) else op.operands[0]
        type_ = self._originals.get(moved, moved.type)
        is_number = is_narrow(type_) and not types.is_handle(type_)
        return is_number and any(x in self._summed for x in op.operands)

    def _summed_access(self, op: ir.Operation) -> None:
        op.attributes[SUMMED] = ir.UnitAttr.get()
        if op.name in behaviour.LOADS:
            with build.after(op):
                wide = build.value(_PLACEHOLDER, [op.result], promoted(op.result.type))
            op.result.replace_all_uses_except(wide, wide.owner.operation)
            self._originals[wide] = op.result.type
            self._derivatives.add(wide)
        elif op.name in behaviour.STORES:
            narrow = self._originals.get(op.operands[0], op.operands[0].type)
            self._pass(op, [0])
            with build.before(op):
                op.operands[0] = build.value(_PLACEHOLDER, [op.operands[0]], narrow)
        else:
            self._pass(op, ())

    def _follows(self, op: ir.Operation) -> bool:
        """Whether `op` is to take and make nothing but promoted types."""
        if handles := behaviour.handles([*op.operands, *op.results]):
            return any(x in self._originals for x in handles)
        if op.name in _READERS and any(x in self._originals for x in op.operands):
            return True
        if op.name in _NEED_THEIR_TYPES or op.name in _PRODUCTS or "roundingmode" in op.attributes:
            return False
        return op.name.startswith((*_ARITHMETIC, *_LANE_OPS)) and self._wants(op.results)

    def _whole(self, op: ir.Operation) -> None:
        self._pass(op, range(len(op.operands)))
        self._retype(op.results)
        for block in walk.blocks(op):
            self._retype(block.arguments)
            self._derivatives.update(x for inner in walk.ops(block) for x in inner.results)
            self._visit(block, range(len(walk.ops(block)[-1].operands)))

    def _structured(self, op: ir.Operation) -> None:
        wide = [join for join in joins.joins(op) if self._wants(_numbers(join.targets))]
        self._retype(x for join in wide for x in join.targets)

        def positions(user: ir.Operation) -> list[int]:
            return [use.position for join in wide for use in join.sources if use.op == user]

        self._pass(op, positions(op))
        for block in walk.blocks(op):
            self._visit(block, positions(walk.terminator(block)))

    def _generic(self, parts: linalg.Generic) -> None:
        """An input stays as it is, so the body extends one element at a time."""
        op, first = parts.op, len(parts.inputs)
        inputs = [i for i, x in enumerate(parts.inputs) if x.value in self._originals]
        outputs = [i for i, x in enumerate(op.results) if self._wants([x])]
        wide = [*inputs, *(first + i for i in outputs)]
        self._pass(op, wide)
        self._retype([*(parts.arguments[i] for i in wide), *(op.results[i] for i in outputs)])
        self._visit(parts.body, outputs)

    def _call(self, op: ir.Operation, callee: ir.Operation) -> None:
        derivatives = Marks.of(op, self._derivatives)
        self._retype(x for x in _numbers(op.results) if x in self._derivatives)
        wide = Marks.of(op, self._originals)
        self._pass(op, wide.arguments)
        if any(derivatives) or any(wide):
            summed = Marks.of(op, self._summed).arguments
            retarget(op, self._promotion.variant(callee, Plan(derivatives, wide, summed)))


def _numbers(values: Sequence[ir.Value]) -> list[ir.Value]:
    return [x for x in values if not types.is_handle(x.type)]
