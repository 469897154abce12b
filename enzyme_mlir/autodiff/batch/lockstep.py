"""Has all lanes take one path through StableHLO code, where a loop over them would be slow.

    %y = scf.if %c { f(%x) } else { g(%x) }   ==>   %y = select %c, f(%x), g(%x)

    scf.while test(%x) { %x = f(%x) }         ==>   scf.while lane_max(%c = test(%x)) {
                                                      %x = select %c, f(%x), %x }

This is done to the function of one lane, just before it is batched. A lane is *idle* in a region
that it would not have entered. Nothing in StableHLO can fault, so it computes there like the rest,
but it keeps no inner loop going and adds nothing to a derivative. If an effect or a collective in
the region can *observe* idle lanes, it finds them as under JAX's `vmap`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.lanes import Lanes
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.stablehlo.lane_max import lane_max, lane_maxima
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.checkpoints import attributes_of
from enzyme_mlir.ir import build, hlo, loops, rewrite, types, walk

Values = list[ir.Value]


def put_in_lockstep(workspace: Workspace, function: ir.Operation, lanes: Lanes) -> bool:
    """Rewrite the divergent ops that allow it. Return whether the lanes must be found again."""
    if not lanes.divergent or not hlo.holds_hlo(function):
        return False
    divergent = [op for op in walk.named(function, *joins.STRUCTURED) if op in lanes.divergent]
    rigid = {op for op in divergent if not _may_idle(workspace, op)}
    chosen = [op for op in divergent if rigid.isdisjoint([op, *walk.ancestors(op)])]
    # A callee would not know which lanes are idle.
    calls = dict.fromkeys(x for op in chosen for x in walk.named(op, "func.call"))
    if looping := [x for x in calls if _may_not_end(workspace.symbols.within(x))]:
        for call in looping:
            inline_call(call, workspace.symbols[walk.text(call, "callee")])
        return True
    fences = [_fences(workspace, op, lanes) for op in chosen]
    for op, uses in zip(chosen, fences, strict=True):
        with build.before(op):
            _Predication(op, uses, _is_observed(workspace, op)).run()
    return bool(chosen)


def _may_idle(workspace: Workspace, op: ir.Operation) -> bool:
    """Whether `op` is harmless in a lane that would not have run it."""

    def is_harmless(inner: ir.Operation) -> bool:
        if inner.name in registry.may_idle:
            return registry.may_idle[inner.name](inner)
        if inner.name == "func.call":
            callee = workspace.symbols.callee(inner)
            return callee is not None and not workspace.is_recursive(callee)
        may_fail = inner.name == "cf.assert" or behaviour.may_fault(inner)
        is_on_values = hlo.is_static(inner) and not behaviour.handles(walk.defined(inner))
        return is_on_values and behaviour.access(inner) is behaviour.NOTHING and not may_fail

    return all(map(is_harmless, workspace.symbols.within(op)))


def _is_observed(workspace: Workspace, op: ir.Operation) -> bool:
    inside = filter(hlo.is_hlo, workspace.symbols.within(op))
    return workspace.is_collective(op) or any(map(hlo.has_effects, inside))


def _ops_in(block: ir.Block) -> list[ir.Operation]:
    return [x for op in walk.ops(block) for x in walk.nested(op)]


def _may_not_end(ops: Sequence[ir.Operation]) -> bool:
    counted = (op for op in ops if op.name == "scf.for")
    is_dynamic = any(joins.Range.of(op).static_count() is None for op in counted)
    return is_dynamic or any(op.name == "scf.while" for op in ops)


def _fences(workspace: Workspace, op: ir.Operation, lanes: Lanes) -> list[joins.Use]:
    """Return the operands of custom calls in `op`, whose rules may make NaN of a zero seed.

    Guards see to that in all other ops. A fence gives lanes to its value, which JAX does to all
    that a branch takes, and to nothing that a loop does.
    """
    return [
        joins.Use(call, position)
        for call in walk.named(op, "func.call", "stablehlo.custom_call")
        if not lanes.values.isdisjoint(call.operands)
        and any(x.name == "stablehlo.custom_call" for x in workspace.symbols.within(call))
        for position, x in enumerate(call.operands)
        if types.is_differentiable(x.type)
        and (x in lanes.values or (op.name == "scf.if" and hlo.number_in(x) is None))
    ]


def _fenced(value: ir.Value, mask: ir.Value) -> ir.Value:
    """Return `value`, with no derivative in the lanes that are idle."""
    is_float = types.is_differentiable(value.type)
    fixed = build.value("enzyme.ignore_derivatives", [value]) if is_float else value
    return build.select(mask, value, fixed)


def _selected(mask: ir.Value, a: Values, b: Values) -> Values:
    return [build.select(mask, x, y) for x, y in zip(a, b, strict=True)]


class _Predication:
    """Rewrites one op, once those inside it are in lockstep."""

    def __init__(self, op: ir.Operation, fences: Sequence[joins.Use], is_observed: bool) -> None:
        self.op = op
        self.fences = fences
        self.is_observed = is_observed

    def run(self) -> None:
        make = {"scf.if": self.branches, "scf.for": self.for_loop, "scf.while": self.while_loop}
        rewrite.replace(self.op, make[self.op.name]())

    def predicated(self, block: ir.Block, arguments: Values, mask: ir.Value) -> Values:
        """Move `block` here, for the lanes in which `mask` holds. Return what it yields."""
        if not self.is_observed:
            inside = set(_ops_in(block))
            for use in (use for use in self.fences if use.op in inside):
                with build.before(use.op):
                    use.op.operands[use.position] = _fenced(use.value, mask)
            for op in filter(inside.__contains__, lane_maxima(self.op)):
                with build.before(op):
                    number = op.operands[0]
                    op.operands[0] = build.select(mask, number, hlo.constant(0, number.type))
        return rewrite.move_block(block, arguments)

    def branches(self) -> Values:
        condition, given = self.op.operands[0], walk.captured(self.op)
        masks = condition, build.arith("xori", condition, 1)
        sides = list(map(partial(self.branch, given), walk.blocks(self.op), masks))
        return _selected(condition, sides[0], sides[-1])

    def branch(self, given: Values, block: ir.Block, mask: ir.Value) -> Values:
        if self.is_observed:
            fenced = {x: _fenced(x, mask) for x in given if walk.constant_int(x) is None}
            for op in walk.ops(block):
                rewrite.substitute(op, fenced)
        elif _may_not_end(_ops_in(block)):
            choice = build.if_else(
                lane_max(mask),
                lambda: self.predicated(block, [], mask),
                lambda: [build.value("ub.poison", [], x) for x in self.op.results.types],
            )
            return list(choice.results)
        return self.predicated(block, [], mask)

    def for_loop(self) -> Values:
        """If all lanes start from one induction variable, they go on sharing it."""
        iterations = joins.Range.of(self.op)
        count = build.index(iterations.count())

        def body(iteration: ir.Value, carries: Values) -> Values:
            mask = build.cmpi("slt", iteration, count)
            iv = iterations.iv(
                build.select(mask, iteration, count) if self.is_observed else iteration
            )
            following = self.predicated(walk.body(self.op), [iv, *carries], mask)
            return _selected(mask, following, carries)

        return self.marked(build.for_loop(0, lane_max(count), loops.inits_of(self.op), body))

    def while_loop(self) -> Values:
        (first, second), count = walk.blocks(self.op), len(self.op.results)

        def test(carries: Values) -> tuple[ir.Value, Values]:
            mask, *passed = rewrite.move_block(first, carries)
            return lane_max(mask), [*passed, mask, *carries]

        def body(given: Values) -> Values:
            mask, *carries = given[count:]
            return _selected(mask, self.predicated(second, given[:count], mask), carries)

        return self.marked(build.while_loop(list(self.op.operands), test, body))[:count]

    def marked(self, loop: ir.Operation) -> Values:
        """Give `loop` the checkpoints of the one that it replaces, and return its results."""
        for name, attribute in attributes_of(self.op).items():
            loop.attributes[name] = attribute
        return list(loop.results)
