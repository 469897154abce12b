"""Forward mode at width 1: beside each active value, compute its shadow.

    func @f(%x) -> %y              func @f.tangent(%x, %dx) -> (%y, %dy)
      %y = math.sin %x       ==>     %y = math.sin %x
                                     %dy = arith.mulf %dx, math.cos %x

Shadow arguments and results follow all the primal ones. Reverse mode borrows this driver to carry
the shadows of buffers whose handles travel, and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.activity import Activity, with_ancestors
from enzyme_mlir.analysis.choices import Level
from enzyme_mlir.analysis.discards import DiscardedTangents
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import Algebra, zero_like
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.interface import ForwardHelper
from enzyme_mlir.autodiff.workspace import Variants, Workspace
from enzyme_mlir.ir import build, rewrite, types, walk


class ForwardMode:
    """Makes the tangent of a normalized function, and of the callees that need one."""

    def __init__(
        self,
        workspace: Workspace,
        algebra: Algebra,
        handles_only: bool = False,
        is_wide: bool = False,
    ) -> None:
        self.workspace = workspace
        self.algebra = algebra
        self.handles_only = handles_only
        self.is_wide = is_wide
        """Whether the shadows will be given lanes."""
        role = "shadowed" if handles_only else "tangent"
        self.variant = Variants(workspace.copier(role), self._define)
        """Returns the tangent of a callee, for its marks and the level of its shadows."""

    def in_place(self, activity: Activity) -> Marks:
        """Turn a function that nothing calls into its tangent. Return what it has `shadowed`."""
        shadowed = self.shadowed(activity.graph.function, activity.marks)
        Forward(self, activity, Level.KEPT).run(shadowed)
        self.variant.finish()
        return shadowed

    def _define(
        self, copy: ir.Operation, function: ir.Operation, marks: Marks, shadows: Level
    ) -> None:
        driver = Forward(self, self.workspace.activity(copy, marks), shadows)
        driver.run(self.shadowed(function, marks))

    def shadowed(self, function: ir.Operation, marks: Marks) -> Marks:
        """Return the arguments and results whose shadows the variant takes and returns."""
        if not self.handles_only:
            return marks
        travelling = [x for x in self.workspace.aliasing.summaries[function].memories if x.travels]
        return Marks(
            tuple(i for i in marks.arguments if any(i in x.arguments for x in travelling)),
            tuple(i for i in marks.results if any(i in x.results for x in travelling)),
        )


class Forward(Differentiator, ForwardHelper):
    """Adds shadows to one function in place. This is what a forward rule is given."""

    direction = "forward"
    rules: ClassVar[registry.Table[Callable[[Forward, ir.Operation], None]]] = registry.Table()
    """Each computes the shadows of an op's results, or updates shadow memory, after the op."""

    def __init__(self, mode: ForwardMode, activity: Activity, shadows: Level) -> None:
        super().__init__(mode.workspace, mode.algebra, activity)
        self.mode = mode
        self._shadows: dict[ir.Value, ir.Value] = {}
        self.discards = DiscardedTangents(activity, self.workspace.chooses, shadows)
        self._carrying = self.active
        needed = filter(self.activity.is_needed, self.aliasing.ops)
        if mode.handles_only:
            travelling = (x for x in self.aliasing.memories() if x.travels)
            self._carrying = {x for memory in travelling for x in memory.values} & self.active
            needed = filter(self._moves_handles, needed)
        self.needed = with_ancestors(needed)

    def has_shadow(self, value: ir.Value) -> bool:
        """Whether `value` is one of those that this transform gives a shadow."""
        return value in self._carrying

    def primal(self, value: ir.Value) -> ir.Value:
        return value

    def shadow(self, value: ir.Value) -> ir.Value | None:
        return self._shadows.get(value)

    def dense(self, value: ir.Value) -> ir.Value:
        shadow = self._shadows.get(value)
        return zero_like(value) if shadow is None else shadow

    def set_shadow(self, value: ir.Value, shadow: ir.Value | None) -> None:
        if shadow is not None and value in self._carrying:
            self.check_type(value, shadow)
            self._shadows[value] = shadow

    def level_of_shadows(self, op: ir.Operation) -> Level:
        """Return the level for the tangent of a function that does the work of `op`."""
        return max(Level.UNUSED, self.discards.highest([op, *op.operands]))

    def linear(self, op: ir.Operation, positions: Sequence[int] | None = None) -> None:
        """The rule of an op that is linear in these operands together, by default its floats."""
        if positions is None:
            positions = [i for i, x in enumerate(op.operands) if types.is_differentiable(x.type)]
        if any(op.operands[position] in self._shadows for position in positions):
            self.repeat(op, positions)

    def repeat(self, op: ir.Operation, linear: Sequence[int]) -> ir.Operation:
        """Run `op` on the shadows of these operands."""
        shadows = {position: self.dense(op.operands[position]) for position in linear}
        copy = op.clone().operation
        for position, shadow in shadows.items():
            copy.operands[position] = shadow
        if "fastmath" in copy.attributes:  # A finite primal may have an infinite derivative.
            copy.attributes["fastmath"] = self.algebra.relaxed["fastmath"]
        for result, shadow in zip(op.results, copy.results, strict=True):
            self.set_shadow(result, shadow)
        return copy

    def extend(
        self, op: ir.Operation, operands: Sequence[ir.Value], results: Sequence[int]
    ) -> ir.Operation:
        """Rebuild `op` with more operands, and more results: the shadows of its own `results`."""
        old = list(op.results)
        flags = [(x in self.active, x in self._carrying) for x in old]
        self.active.difference_update(old)
        self._carrying.difference_update(old)
        self.needed.discard(op)
        levels = [self.discards.forget(x) for x in [*old, op]]
        made = rewrite.rebuild(op, [*op.operands, *operands], [old[i].type for i in results])
        new = list(made.results)
        for result, (active, carrying) in zip(new, flags, strict=False):
            self.active.update([result] * active)
            self._carrying.update([result] * carrying)
        self.discards.assign(zip(new[: len(old)], levels, strict=False))
        for position, shadow in zip(results, new[len(old) :], strict=True):
            self.set_shadow(new[position], shadow)
        return made

    def visit(self, ops: Sequence[ir.Operation]) -> None:
        for op in [op for op in ops if op in self.needed]:
            rule = self.rule(self.rules, op)
            with build.after(op):
                rule(self, op)

    def inline(
        self, block: ir.Block, arguments: Sequence[ir.Value], shadows: Sequence[ir.Value | None]
    ) -> tuple[list[ir.Value], list[ir.Value | None]]:
        """Build a copy of `block` and its tangent here. Return what it yields, and the shadows."""
        copies, yielded = self.copy_block(block, arguments)
        for argument, shadow in zip(arguments, shadows, strict=True):
            self.set_shadow(argument, shadow)
        # A rule may replace an op, and only the op's users learn of it.
        holder = build.op("func.return", yielded)
        self.visit(copies)
        yielded = list(holder.operands)
        holder.erase()
        return yielded, [self.shadow(value) for value in yielded]

    def forget_value(self, value: ir.Value) -> None:
        super().forget_value(value)
        self._shadows.pop(value, None)

    def run(self, shadowed: Marks) -> None:
        entry = walk.body(self.function)
        for position in shadowed.arguments:
            argument = entry.arguments[position]
            self._shadows[argument] = entry.add_argument(argument.type, argument.location)
        self.visit(walk.ops(entry))
        end = walk.terminator(entry)
        with build.before(end):
            shadows = [self.dense(end.operands[position]) for position in shadowed.results]
        rewrite.rebuild(end, [*end.operands, *shadows])
        for op, values in reversed(self._replaced):
            rewrite.replace(op, values)
        rewrite.discard(self.function, "res_attrs")
        rewrite.refresh_signature(self.function)
        if self.mode.handles_only:
            self._pair_with_shadows()

    def _moves_handles(self, op: ir.Operation) -> bool:
        if op.name == "func.call" or any(map(self.has_shadow, op.results)):
            return True
        carried = [x for x in op.operands if self.has_shadow(x)]
        return len(carried) > 1 or bool(carried and behaviour.access(op).frees)

    def _pair_with_shadows(self) -> None:
        """Tell the reverse sweep the shadow of each handle that is read, written or passed."""
        for handle, shadow in self._shadows.items():
            if types.holds_handles(handle.type):
                continue
            for user, position in [(x.owner.operation, x.operand_number) for x in handle.uses]:
                access = behaviour.access(user)
                if handle in access.reads or handle in access.writes:
                    with build.before(user):
                        user.operands[position] = build.value(behaviour.SHADOWED, [handle, shadow])
