"""A nest on its way from IR through a loop tree back to IR, behind the tests that it assumes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.dependences.loop_tree import (
    Irregular,
    Node,
    Statement,
    Temporary,
    statements_of,
)
from enzyme_mlir.analysis.dependences.tree_reader import LoopTree
from enzyme_mlir.analysis.polynomial_builder import PolynomialBuilder
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.codegen.nests.boxes import Number
from enzyme_mlir.codegen.nests.emission import Builder, row_extents
from enzyme_mlir.codegen.nests.expansion import expand
from enzyme_mlir.codegen.nests.loop_distribution import Phase
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.addresses import Span, has_distinct_elements
from enzyme_mlir.ir.loops import keep_as_built, mark_minor

_MAX_OPS, _MAX_STATEMENTS = 400, 24
_SPARE_ENTRIES = 1 << 12
"""By how much a row of a temporary may exceed all the buffers of its nest."""


class Nest:
    """Raises `Irregular` if it cannot be rearranged."""

    def __init__(self, op: ir.Operation, facts: Dependences) -> None:
        if len(walk.nested(op)) > _MAX_OPS:
            raise Irregular(f"it has over {_MAX_OPS} ops")
        self.op, self._tree = op, LoopTree(op, facts)
        expand(self._tree.root)
        self.statements = statements_of(self._tree.root)
        nodes: list[Node] = [*self._tree.before, *self._tree.after]
        nodes += (x for statement in self.statements for x in statement.sites)
        used = dict.fromkeys(x.buffer for node in nodes for x in (*node.reads, *node.writes))
        self._named = named = [x for x in used if not isinstance(x, Temporary)]
        if not 0 < len(self.statements) <= _MAX_STATEMENTS:
            raise Irregular(f"it has no statement, or over {_MAX_STATEMENTS}")
        if not all(_can_view(x.type) for x in named):
            raise Irregular("it uses memory of which it cannot take views")
        self._variables = [x for x in used if isinstance(x, Temporary) and not x.loops]
        self.expanded = [x for x in used if isinstance(x, Temporary) and x.loops]
        """If there are any, the only phase is to be the blocks of the outermost loop."""
        written, memory = {x.buffer for node in nodes for x in node.writes}, facts.aliasing.memory
        self._distinct = [x for x in named if x in written and x in self._tree.folding]
        pairs = (x for x in combinations(named, 2) if not written.isdisjoint(x))
        self._apart = [(a, b) for a, b in pairs if memory(a).may_alias(memory(b))]

    def version(
        self,
        phases: Sequence[Phase],
        minor: Collection[Statement] = (),
        pays: Callable[[Number], Iterable[ir.Value]] = lambda _: (),
        is_rare: bool = True,
    ) -> Version:
        """Build `phases`, to run instead if what they assume holds, and the tests in `pays`.

        If it `is_rare` that they fail on much work, the nest as written gets no further versions.
        """
        tree, op = self._tree, self.op

        def rearranged() -> list[ir.Value]:
            builder.declare(
                self._variables, {x: n for x, n in tree.pitches.items() if x in self._named}
            )
            for init in tree.before:
                builder.node(init)
            builder.phases(phases, self.expanded)
            for result in tree.after:
                builder.node(result)
            return [builder.values[x] for x in op.results]

        with build.before(op):
            ivs = {x: build.cast_integer(iv, types.index()) for x, iv in tree.outer.items()}
            builder = Builder(tree.root, minor, PolynomialBuilder(ivs), {}, {})
            tests = [*pays(builder.numbers.number), *self._has_room(builder.numbers.number)]
            tests += (build.cmpi("sge", builder.numbers.number(x), 0) for x in tree.assumed)
            tests += map(has_distinct_elements, self._distinct)
            tests += [Span.of(a).is_apart_from(Span.of(b)) for a, b in self._apart]
            branch = build.if_else(build.all_of(tests), rearranged, lambda: list(op.results))
        if is_rare:
            mark_minor(op)
        is_tiny = is_rare and not (self._distinct or self._apart or tree.assumed)
        for loop in walk.named(op, "scf.for") if is_tiny else ():
            keep_as_built(loop)
        return Version(op, branch)

    def _has_room(self, number: Number) -> list[ir.Value]:
        """Build whether the temporaries are in proportion. Under `x[j + k]`, one may not be."""
        if not (rows := [row_extents(x, number) for x in self.expanded if x.loops[1:]]):
            return []
        sizes = [build.product(build.dims(x)) for x in self._named]
        room = reduce(build.add, [*sizes, _SPARE_ENTRIES])
        return [build.cmpi("ule", build.product(row), room) for row in rows]


def _can_view(buffer: ir.Type) -> bool:
    """A view's offset must not fold to a negative constant, which MLIR would refuse."""
    if not types.is_strided(buffer):
        return False
    strides, offset = types.layout(buffer)
    return offset == types.DYNAMIC or all(x >= 0 or x == types.DYNAMIC for x in strides)


class Version(NamedTuple):
    """A nest, and the `scf.if` before it whose other side is to hold it."""

    nest: ir.Operation
    branch: ir.Operation


def install(function: ir.Operation, versions: Sequence[Version]) -> None:
    """All versions are built before any is installed, since one may use another nest's results."""
    for nest, branch in versions:
        *_, otherwise = walk.blocks(branch)
        nest.move_before(end := walk.terminator(otherwise))
        for old, new in zip(nest.results, branch.results, strict=True):
            old.replace_all_uses_except(new, end)
    if versions:  # Subscripts are built where they are used, but later stages want them hoisted.
        hoist_invariants(function)
        run_passes(function, "canonicalize", "cse")
