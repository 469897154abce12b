"""When each op of a function runs and which elements it touches, as polynomials."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.polynomials import (
    MAX,
    MIN,
    ONE,
    ZERO,
    Interval,
    Polynomial,
    Symbol,
    no_overflow,
)
from enzyme_mlir.analysis.symbolic import Symbolic
from enzyme_mlir.ir import buffers, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.linalg import Generic

RANGING = "ranging"
"""The operation of a symbol that takes every value which its bounds allow."""
WRAPPED = "wrapped"
"""That of a symbol which stands for a polynomial that is likely to overflow."""

_SMALL = 1 << 32
_MAX_VIEWS = 8
_CASTS = ("memref.cast", "memref.memory_space_cast", "memref.assume_alignment")
VIEWS = behaviour.STRIDED_VIEWS.union(_CASTS) - {"arith.select", behaviour.REINTERPRET}
"""The ops whose result is some of the elements of their first operand."""


class Span(NamedTuple):
    """`lower <= value < upper`, in steps of `step` from `lower`."""

    value: Polynomial
    lower: Polynomial
    upper: Polynomial
    step: Polynomial


@dataclass(eq=False)
class Scope:
    """A block. Each time it runs, the symbols of its depth get new values."""

    parent: Scope | None
    depth: int
    loop: ir.Operation | None = None
    """The op that may run it repeatedly."""
    ivs: dict[ir.Value, Polynomial] = field(default_factory=dict)
    """They tell its iterations apart. A `while` has none."""
    spans: Sequence[Span] = ()
    guard: tuple[Polynomial, bool] | None = None

    @property
    def is_ordered(self) -> bool:
        """Whether a later iteration has a greater induction variable."""
        return bool(self.spans) and self.loop is not None and self.loop.name == "scf.for"

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def shared_with(self, other: Scope) -> Scope:
        """Return the innermost scope that holds both."""
        ours = set(self.outwards())
        return next(scope for scope in other.outwards() if scope in ours)


@dataclass(eq=False)
class View:
    """A name for memory."""

    value: ir.Value
    depth: int
    is_distinct: bool
    """Whether unequal subscripts are known to be different elements."""
    strides: Sequence[int]
    is_flattened: bool = False
    """Whether its static strides overlap, so that an element is known by its offset."""

    @property
    def is_injective(self) -> bool:
        """Whether unequal indices are known to be different elements."""
        return self.is_distinct and not self.is_flattened and 0 not in self.strides


class Access(NamedTuple):
    """What an op reads or writes of one memory."""

    op: ir.Operation
    position: int
    scope: Scope
    memory: Memory
    is_write: bool
    subscripts: dict[View, list[Polynomial]]
    """By the name that the op uses, and then by each that this is a view of."""
    bounds: list[tuple[Polynomial, Polynomial]]
    """Subscripts, with the extents that they stay within."""
    is_certain: bool
    """Whether it touches all of those elements, rather than any."""

    @property
    def base(self) -> View:
        return next(reversed(self.subscripts))

    @property
    def key(self) -> object:
        """What is equal for two accesses that any dependence treats alike."""
        name, subscripts = next(iter(self.subscripts.items()))
        return self.scope, self.is_write, name, *subscripts


class Model(Symbolic):
    """Translates the parts of one function that it is asked about."""

    def __init__(self, aliasing: Aliasing) -> None:
        super().__init__()
        self._aliasing = aliasing
        self._root = Scope(None, 0)
        self._scopes: dict[ir.Block, Scope] = {}
        self._varying: dict[ir.Value, int] = {}
        self.accesses, self.may_fold = cache(self._accesses), cache(self._may_fold)
        self._views, self._any_index = cache(self._views_of), cache(self._ranging)

    def may_wrap(self, op: ir.Operation) -> bool:
        return "nsw" not in str(op.attributes.get("overflowFlags"))

    def depth_of(self, value: ir.Value) -> int:
        """A pure op varies only as its operands do, wherever it stands."""

        def operands(result: ir.Value) -> list[ir.Value]:
            op = None if result in self._varying else walk.definer(result)
            is_pure = op is not None and not len(op.regions) and behaviour.is_pure(op)
            return list(op.operands) if op is not None and is_pure else []

        for x in post_order([value], operands):
            if x not in self._varying:
                own = 0 if walk.constant_int(x) is not None else self.scope(walk.block_of(x)).depth
                self._varying[x] = max(map(self._varying.__getitem__, operands(x)), default=own)
        return self._varying[value]

    def opaque(self, value: ir.Value) -> Polynomial:
        return self.scope(walk.block_of(value)).ivs.get(value) or super().opaque(value)

    def exact(self, value: Polynomial) -> Polynomial:
        """Return `value`, or an unknown in its place if it is likely to wrap around."""
        is_small = all(abs(factor) < _SMALL for factor in value.terms.values())
        return value if is_small or not no_overflow(value) else self.apply(WRAPPED, value)

    def scope(self, block: ir.Block) -> Scope:
        pending, function = [block], self._aliasing.function
        while pending[-1] not in self._scopes and (op := pending[-1].owner.operation) != function:
            pending.append(op.block)
        parent = self._root
        for each in reversed(pending):
            if each not in self._scopes:
                self._scopes[each] = self._new_scope(each, parent)
            parent = self._scopes[each]
        return parent

    def _new_scope(self, block: ir.Block, parent: Scope) -> Scope:
        op, depth = block.owner.operation, parent.depth + 1
        if op == self._aliasing.function and len(op.regions[0].blocks) == 1:
            return parent
        if op.name == "scf.if":
            return Scope(parent, depth, guard=(self.of(op.operands[0]), block == walk.body(op)))
        ivs, spans = {}, []
        for iv, controls in zip(block.arguments, self.bounds(op), strict=False):
            lower, upper, step = map(self.exact, controls)
            low, high = self.interval(lower).low, self.interval(upper).high
            is_signed = "unsignedCmp" not in op.attributes or min(low, upper.interval().low) >= 0
            interval = Interval(low, max(low, high - 1)) if is_signed else Interval(MIN, MAX)
            ivs[iv] = Polynomial.of(Symbol(interval, depth, 0, operation=RANGING))
            spans += [Span(ivs[iv], lower, upper, step)] * is_signed
        return Scope(parent, depth, op, ivs, spans)

    def _accesses(self, op: ir.Operation) -> list[Access]:
        """Return those of `op` itself, without its regions. To free a buffer is to write it."""
        effects, memory = self._aliasing.own_effects(op), self._aliasing.memory
        if not (effects.reads or effects.writes or effects.frees):
            return []
        certain: list[ir.Value] = []
        if op.name in behaviour.CALLS:
            handles = behaviour.handles([*op.operands, *op.results])
            reads = [x for x in handles if memory(x) in effects.reads]
            writes = [x for x in handles if memory(x) in effects.writes | effects.frees]
        else:
            access = behaviour.access(op)
            reads, writes = list(access.reads), [*access.writes, *access.frees]
            if op.name in ("memref.store", "enzyme.write", "memref.copy", "linalg.fill"):
                certain = writes
            elif op.name == "linalg.generic":
                parts = Generic(op)
                used = zip(op.operands, map(walk.is_used, parts.arguments), strict=True)
                reads = behaviour.handles([x for x, is_used in used if is_used])
                certain = [x.value for x in parts.outputs if x.is_visited_once]
        roles = [(x, False) for x in reads] + [(x, True) for x in writes]
        return [self._access(op, x, w, w and x in certain) for x, w in dict.fromkeys(roles)]

    def _access(
        self, op: ir.Operation, handle: ir.Value, is_write: bool, is_certain: bool
    ) -> Access:
        scope, views = self.scope(op.block), self._views(handle)
        bounds: list[tuple[Polynomial, Polynomial]] = []
        given = _indices(op)
        if given is None and types.holds_handles(handle.type):
            # It may go through the handles that it finds there, which have other names.
            views = [View(handle, scope.depth + 1, False, ())]

        def ranging(buffer: ir.Value, count: int) -> list[Polynomial]:
            found = [self._any_index(buffer, axis, scope.depth + 1) for axis in range(count)]
            bounds.extend(zip(found, self.extents_of(buffer) if count else (), strict=False))
            return found

        indices = ranging(handle, len(types.shape(handle.type)) - len(given or ()))
        indices += [self.exact(self.of(x)) for x in given or ()]
        subscripts = {views[0]: _subscripts(views[0], indices)}
        for source in views[1:]:
            view = handle.owner.operation
            if view.name == "memref.subview":
                bounds += zip(indices, self.extents_of(handle), strict=True)
            handle = source.value
            if (found := self._in_source(view, indices)) is None:
                found, is_certain = ranging(handle, len(types.shape(handle.type))), False
            indices = list(map(self.exact, found))
            subscripts[source] = _subscripts(source, indices)
        position, memory = self._aliasing.position(op), self._aliasing.memory(handle)
        return Access(op, position, scope, memory, is_write, subscripts, bounds, is_certain)

    def extents_of(self, buffer: ir.Value) -> list[Polynomial]:
        return list(map(self.exact, self.extents(buffer)))

    @staticmethod
    def _ranging(buffer: ir.Value, axis: int, depth: int) -> Polynomial:
        return Polynomial.of(Symbol(Interval(0, MAX), depth, depth, operation=RANGING))

    def _views_of(self, handle: ir.Value) -> list[View]:
        """Return `handle`, and then each buffer that it is a view of."""
        view, op = View(handle, self.depth_of(handle), True, ()), walk.definer(handle)
        if not types.is_memref(handle.type):
            return [view]
        if not types.has_identity_layout(handle.type):
            _read_layout(view)
            if not view.is_distinct and handle in walk.body(self._aliasing.function).arguments:
                view.is_distinct = self._aliasing.module.is_closed and not self._are_folds_passed
        if op is not None and op.name == "memref.reinterpret_cast":
            view.is_distinct |= self._is_dense(Slice.of(op))
        if op is None or op.name not in VIEWS or not types.is_memref(op.operands[0].type):
            return [view]
        sources = self._views(op.operands[0])
        view.is_distinct |= sources[0].is_injective and not behaviour.may_fold(op)
        return [view, *sources] if len(sources) <= _MAX_VIEWS else [view]

    def _is_dense(self, layout: Slice) -> bool:
        """Whether the strides are those of a row-major buffer, with its axes in some order."""
        extents = dict(zip(map(self.of, layout.strides), map(self.of, layout.sizes), strict=True))
        stride = ONE
        for _ in layout.strides:
            if stride not in extents:
                return False
            stride *= extents.pop(stride)
        return True

    def may_overlap_itself(self, buffer: ir.Value) -> bool:
        """Whether the module's own strides may put two elements of `buffer` in one place."""
        memory = self._aliasing.memory(buffer)
        return self.may_fold(memory) and not self._views(buffer)[0].is_injective

    def _may_fold(self, memory: Memory) -> bool:
        """Whether this or another function makes a buffer in `memory` that may overlap itself."""
        is_given = not memory.is_local or any(
            op is not None and op.name in behaviour.CALLS for op in map(walk.definer, memory.values)
        )
        if is_given and self._are_folds_passed:
            return True
        made = (x for x in memory.values if (op := walk.definer(x)) and behaviour.may_fold(op))
        return not all(self._views(x)[0].is_injective for x in made)

    @cached_property
    def _are_folds_passed(self) -> bool:
        for buffer in self._aliasing.module.passed_folds:
            _read_layout(view := View(buffer, 0, True, ()))
            if not view.is_injective:
                return True
        return False

    def _in_source(self, view: ir.Operation, indices: list[Polynomial]) -> list[Polynomial] | None:
        """Return the indices that an element of a view has in its source, if they are known."""
        if view.name in _CASTS:
            return indices
        if view.name == "memref.transpose":
            order = buffers.permutation_of(view)
            return [indices[order.index(axis)] for axis in range(len(indices))]
        if view.name == "memref.expand_shape":
            found, extents = [], self.extents(view.result)
            for group in buffers.groups_of(view):
                found.append(ZERO)
                for axis in group:
                    found[-1] = found[-1] * extents[axis] + indices[axis]
            return found
        if view.name != "memref.subview":
            return None
        part, found = Slice.of(view), []
        kept = list(zip(types.shape(view.result.type), indices, strict=True))
        for offset, size, step in zip(part.offsets, part.sizes, part.strides, strict=True):
            is_kept = kept and kept[0][0] == (size if isinstance(size, int) else types.DYNAMIC)
            found.append(self.of(offset) + (kept.pop(0)[1] * self.of(step) if is_kept else 0))
        return found


def _indices(op: ir.Operation) -> list[ir.Value] | None:
    """Return the indices, in the last dimensions, of an op that touches only those elements."""
    if op.name in ("memref.atomic_rmw", "memref.generic_atomic_rmw"):
        return list(op.operands)[1 + (op.name == "memref.atomic_rmw") :]
    return element.indices if (element := Element.of(op)) is not None else None


def _read_layout(view: View) -> None:
    """Note whether each stride steps over all that the smaller ones reach."""
    type_, reach = view.value.type, 0
    if not types.is_strided(type_):
        view.is_distinct = False
        return
    view.strides = types.layout(type_).strides
    axes = zip(view.strides, types.shape(type_), strict=True)
    moving = sorted((abs(stride), extent) for stride, extent in axes if stride and extent != 1)
    is_static = all(extent != types.DYNAMIC for _, extent in moving[:-1])
    view.is_distinct = is_static and all(step != -types.DYNAMIC for step, _ in moving)
    for step, extent in moving if view.is_distinct else ():
        view.is_flattened |= step <= reach
        reach += step * (extent - 1)


def _subscripts(view: View, indices: list[Polynomial]) -> list[Polynomial]:
    """Return what tells the element with these indices from the others of `view`."""
    pairs = list(zip(indices, view.strides, strict=False))
    if view.is_flattened:
        return [sum((x * stride for x, stride in pairs if stride != types.DYNAMIC), ZERO)]
    return [x if stride else ZERO for x, stride in pairs] or indices


def slope(subscript: Polynomial, level: int, loop: Scope | None) -> int | None:
    """Return the factor of the induction variable, if nothing else varies inside `level`."""
    varying = {x: k for x, k in subscript.terms.items() if x and x[-1].depth > level}
    ivs = [iv.symbols[0] for iv in loop.ivs.values()] if loop else []
    factor = varying.pop((ivs[0],), 0) if len(ivs) == 1 else 0
    return None if varying else factor


def never_equal(
    ours: Sequence[Polynomial],
    theirs: Sequence[Polynomial],
    level: int,
    loop: Scope | None,
    later: bool | None,
) -> bool:
    """Settle subscripts that are a constant apart, as most are, without loading isl.

    The arguments mean what they do for `Execution.meet`.
    """
    for a, b in zip(ours, theirs, strict=True):
        if (gap := (a - b).constant) is not None and (factor := slope(a, level, loop)) is not None:
            is_directed = later is not None and loop is not None and loop.is_ordered
            is_against = is_directed and (gap * factor > 0) != later
            if (gap == 0 or gap % factor or is_against) if factor else gap:
                return True
    return False
