"""The signature of a derivative stays, so sums in a caller's shadow go through a wide copy."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.flow import Marks, Port
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.analysis.reductions import SUM
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.promote import residuals
from enzyme_mlir.autodiff.promote.memory_uses import Usage
from enzyme_mlir.autodiff.promote.retype import Plan, Promotion, convert, is_narrow, promoted
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.addresses import Span, has_distinct_elements


class Callers(NamedTuple):
    """What is known of the uses of a derivative."""

    distinct: Collection[int] = ()
    """The arguments whose memory nothing else refers to."""
    atomic: bool = False
    """Whether other threads may add to the same elements of a shadow."""
    may_differentiate: bool = True


def promote(
    workspace: Workspace, function: ir.Operation, derivatives: Marks, callers: Callers
) -> ir.Operation:
    """Return a promoted copy of `function` that has the same type."""
    if not callers.may_differentiate:
        function = _without_rules(workspace, function)
    promotion, type_ = Promotion(workspace), walk.function_type(function)
    shadows = _Shadows(promotion, function, derivatives, callers.distinct)
    wrapper = workspace.function(function, "promoted", type_.inputs, type_.results)
    arguments = list(walk.body(wrapper).arguments)

    def variant(copied: Sequence[int]) -> ir.Operation:
        made = promotion.variant(function, Plan(derivatives, Marks(tuple(copied), ())))
        promotion.variant.finish()
        return made

    def refusal(copied: Sequence[int]) -> Error | None:
        return residuals.refusal(workspace, variant(copied))

    def run(copied: Sequence[int]) -> list[ir.Value]:
        copies = {i: _Copy(arguments[i], i in shadows.observed) for i in copied}
        operands = [copies[i].buffer if i in copies else x for i, x in enumerate(arguments)]
        call = build.call(variant(copied), operands)
        for copy in copies.values():
            copy.flush(callers)
        return list(call.results)

    if (problem := refusal(shadows.copied)) is not None:
        raise problem
    with ir.InsertionPoint(walk.body(wrapper)):
        tests = shadows.tests(arguments)
        if tests and (problem := refusal(())) is None:
            choice = build.if_else(
                build.all_of(tests), partial(run, shadows.copied), partial(run, ())
            )
            build.op("func.return", list(choice.results))
        else:
            if problem is not None:
                build.require(build.all_of(tests), problem.message)
            build.op("func.return", run(shadows.copied))
    residuals.keep_residuals(workspace, walk.named(wrapper, "func.call"))
    for call in walk.named(wrapper, "func.call"):
        inline_call(call, workspace.symbols[walk.text(call, "callee")])
    return wrapper


def _without_rules(workspace: Workspace, root: ir.Operation) -> ir.Operation:
    """Return `root`, or a copy that calls the bodies of ruled functions on narrow buffers.

    A call of a function with a custom rule keeps its types, since the rule is written for them.
    Once no derivative is still to come the rule has no use, and the body can be promoted.
    """
    symbols = workspace.symbols

    def is_closed(call: ir.Operation) -> bool:
        is_ruled = symbols.definition(call) is not None and symbols.callee(call) is None
        return is_ruled and any(is_narrow(x.type) for x in behaviour.handles(call.operands))

    @cache
    def body_of(function: ir.Operation) -> ir.Operation | None:
        # A body may hold what no transform can take: that is one reason to give it a rule.
        with suppress(Error):
            return normalize(workspace, function)
        return None

    def define(copy: ir.Operation, _: ir.Operation) -> None:
        for call in walk.named(copy, "func.call"):
            callee = body_of(symbols.definition(call)) if is_closed(call) else symbols.callee(call)
            if callee is not None:
                retarget(call, variant(callee))

    if not any(is_closed(x) for f in workspace.closure(root) for x in walk.named(f, "func.call")):
        return root
    variant = Variants(workspace.copier("opened"), define)
    opened = variant(root)
    variant.finish()
    return opened


class _Shadows:
    """Chooses the shadows among the arguments that are to be copied."""

    def __init__(
        self, promotion: Promotion, function: ir.Operation, marks: Marks, distinct: Collection[int]
    ) -> None:
        usage = Usage(promotion.workspace.aliasing.of(function), promotion.usages)
        self._types = walk.function_type(function).inputs
        shadows = {i: x for i in marks.arguments if (x := usage.ports.get(Port(False, i)))}
        self.observed = {i for i, memory in shadows.items() if memory in usage.observed}
        self._shared = [i for i in shadows if i not in distinct]
        fit = {i for i in shadows if self._can_copy(i)}
        returned = {memory for port, memory in usage.ports.items() if port.is_result}
        self.copied = [
            i
            for i, memory in shadows.items()
            if fit.issuperset(memory.arguments)
            and memory not in returned
            and memory not in usage.pinned
            and usage.may_hold_sums(memory)
        ]

    def _can_copy(self, position: int) -> bool:
        kinds = [self._types[i] for i in (position, *self._rivals(position))]
        is_plain = all(types.is_memref(x) and not types.holds_handles(x) for x in kinds)
        return is_plain and is_narrow(kinds[0])

    def _rivals(self, position: int) -> list[int]:
        """Return the shadows that may overlap this one, unless both are only added to."""
        others = self._shared if position in self._shared else []
        return [i for i in others if i != position and {i, position} & self.observed]

    def tests(self, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Build the conditions under which the copies behave as the shadows would."""
        pairs = {(min(i, j), max(i, j)) for i in self.copied for j in self._rivals(i)}
        spans = [[Span.of(arguments[i]) for i in pair] for pair in sorted(pairs)]
        alone = [arguments[i] for i in self.copied if i in self.observed and i in self._shared]
        strided = [x for x in alone if not types.has_identity_layout(x.type)]
        return [*(a.is_apart_from(b) for a, b in spans), *map(has_distinct_elements, strided)]


class _Copy:
    """A promoted stand-in for a shadow. It starts from zero if it is only added to."""

    def __init__(self, shadow: ir.Value, is_observed: bool) -> None:
        self._shadow = shadow
        self._storage, self.buffer = _allocate(promoted(shadow.type), build.dims(shadow))
        self._initial = buffers.read(shadow) if is_observed else None
        if self._initial is None:
            buffers.clear(self._storage)
        else:
            buffers.write(convert(self._initial, promoted(self._initial.type)), self.buffer)

    def flush(self, callers: Callers) -> None:
        """Round into the shadow. Elements that did not change may belong to another thread."""
        is_scalar = isinstance(types.element(self._shadow.type), ir.FloatType)

        def element(indices: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
            for index in indices if types.has_identity_layout(self._shadow.type) else ():
                walk.block_of(index).owner.attributes[PARALLEL_MARK] = ir.UnitAttr.get()
            value = change = buffers.load(self.buffer, indices)
            if self._initial is not None:
                initial = convert(buffers.load(self._initial, indices), value.type)
                change = Algebra().sub(value, initial)
            elif not types.admits_row_major(self.buffer.type):
                # Such a layout may reach an element twice.
                buffers.write(build.constant(0, value.type), self.buffer, indices)
            store = partial(self._store, value, indices)
            add = partial(self._add_atomically, change, indices)
            if not is_scalar:
                return store()
            if callers.atomic and callers.may_differentiate:
                return add()
            # A change of zero may still have a derivative.
            unchanged = add if callers.may_differentiate else list
            has_changed = build.cmpf("une", change, build.constant(0, change.type))
            build.if_else(has_changed, add if callers.atomic else store, unchanged)
            return []

        build.loop_nest(build.dims(self._shadow), [], element)
        buffers.free(self._storage)

    def _store(self, value: ir.Value, indices: Sequence[ir.Value]) -> list[ir.Value]:
        if self._initial is None:
            known = convert(buffers.load(self._shadow, indices), value.type)
            value = Algebra().plus(known, value)
        buffers.write(convert(value, types.element(self._shadow.type)), self._shadow, indices)
        return []

    def _add_atomically(self, change: ir.Value, indices: Sequence[ir.Value]) -> list[ir.Value]:
        term = convert(change, types.element(self._shadow.type))
        SUM.atomically(term, self._shadow, indices)
        return []


@contextmanager
def add_through_copy(shadow: ir.Value) -> Iterator[ir.Value]:
    """Yield zeros to stand in for a narrow `shadow`, and then add them to it.

    Code that cannot be promoted then rounds its own terms, and not the sum of all its calls.
    """
    storage, terms = _allocate(shadow.type, build.dims(shadow))
    buffers.clear(storage)
    yield terms

    def element(indices: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
        term = buffers.load(terms, indices)
        # A layout may reach an element twice.
        buffers.write(build.constant(0, term.type), terms, indices)
        buffers.write(Algebra().plus(buffers.load(shadow, indices), term), shadow, indices)
        return []

    build.loop_nest(build.dims(shadow), [], element)
    buffers.free(storage)


def _allocate(type_: ir.Type, extents: Sequence[build.Extent]) -> tuple[ir.Value, ir.Value]:
    """Return new memory, and a view of it that has this type, whatever its strides."""
    element = types.element(type_)
    if types.admits_row_major(type_):
        storage = buffers.allocate(extents, element, like=type_)
        return storage, buffers.cast(storage, type_)
    layout, span = types.layout(type_), build.index(1)
    for extent, stride in zip(extents, layout.strides, strict=True):
        if stride != types.DYNAMIC:
            span = build.arith("addi", span, build.arith("muli", extent, abs(stride)))
    strides: list[build.Extent] = list(layout.strides)
    offset: build.Extent = span if layout.offset == types.DYNAMIC else layout.offset
    for axis in [axis for axis, x in enumerate(strides) if x == types.DYNAMIC][::-1]:
        strides[axis], span = span, build.arith("muli", span, extents[axis])
    storage = buffers.allocate([build.arith("addi", offset, span)], element, like=type_)
    view = buffers.Slice([offset], list(extents), strides)
    return storage, view.apply("memref.reinterpret_cast", [storage], type_)
