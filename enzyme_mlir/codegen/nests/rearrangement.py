"""A nest on its way from IR through a loop tree back to IR, behind the tests that it assumes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import combinations

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.dependences.loop_tree import (
    Irregular,
    LoopTree,
    Node,
    Statement,
    Temporary,
    statements_of,
)
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.codegen.bounds.conditions import Emitter
from enzyme_mlir.codegen.nests.contractions import Number
from enzyme_mlir.codegen.nests.distribution import Phase
from enzyme_mlir.codegen.nests.emission import Builder
from enzyme_mlir.codegen.nests.expansion import expand
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.ir.addresses import Span, has_distinct_elements
from enzyme_mlir.ir.loops import keep_as_built, mark_minor

_MAX_OPS, _MAX_STATEMENTS = 400, 24


class Nest:
    """Raises `Irregular` if it cannot be rearranged. The IR stays as it is until `install`.

    A nest may refer to the results of an earlier one, so the later must be installed first.
    """

    def __init__(self, op: ir.Operation, facts: Dependences) -> None:
        if len(walk.nested(op)) > _MAX_OPS:
            raise Irregular(f"it has over {_MAX_OPS} ops")
        self.op, self._tree = op, LoopTree(op, facts)
        expand(self._tree.root)
        self.statements = statements_of(self._tree.root)
        nodes: list[Node] = [*self._tree.before, *self._tree.after]
        nodes += (x for statement in self.statements for x in statement.sites)
        used = dict.fromkeys(x.buffer for node in nodes for x in (*node.reads, *node.writes))
        named = [x for x in used if not isinstance(x, Temporary)]
        if len(self.statements) > _MAX_STATEMENTS:
            raise Irregular(f"it has over {_MAX_STATEMENTS} statements")
        if not all(types.is_strided(x.type) for x in named):
            raise Irregular("it uses memory that is no strided buffer")
        self._variables = [x for x in used if isinstance(x, Temporary) and not x.loops]
        self.expanded = [x for x in used if isinstance(x, Temporary) and x.loops]
        """If there are any, the only phase is to be the blocks of the outermost loop."""
        written, memory = {x.buffer for node in nodes for x in node.writes}, facts.aliasing.memory
        self._distinct = [x for x in named if x in written and x in self._tree.folding]
        pairs = (x for x in combinations(named, 2) if not written.isdisjoint(x))
        self._apart = [(a, b) for a, b in pairs if memory(a).may_alias(memory(b))]

    def install(
        self,
        phases: Sequence[Phase],
        minor: Collection[Statement] = (),
        pays: Callable[[Number], Iterable[ir.Value]] = lambda _: (),
    ) -> None:
        """Run `phases` instead, unless buffers overlap or a test in `pays` fails."""
        tree, op = self._tree, self.op
        with build.before(op):
            ivs = {x: build.cast_integer(iv, types.index()) for x, iv in tree.outer.items()}
            builder = Builder(tree.root, minor, Emitter(ivs), {}, {})
            tests = [*pays(builder.numbers.number), *map(has_distinct_elements, self._distinct)]
            tests += [Span.of(a).is_apart_from(Span.of(b)) for a, b in self._apart]
            holds = build.all_of(tests) if tests else None

        def rearranged() -> list[ir.Value]:
            builder.declare(self._variables)
            for init in tree.before:
                builder.node(init)
            builder.phases(phases, self.expanded)
            for result in tree.after:
                builder.node(result)
            return [builder.values[x] for x in op.results]

        if holds is None:
            with build.before(op):
                results = rearranged()
            return rewrite.replace(op, results)
        rewrite.make_conditional(op, holds, False, rearranged)
        mark_minor(op)
        for loop in () if self._distinct or self._apart else walk.named(op, "scf.for"):
            keep_as_built(loop)


def tidy(function: ir.Operation) -> None:
    """Subscripts are built where they are used, but later stages expect invariants outside."""
    hoist_invariants(function)
    run_passes(function, "canonicalize", "cse")
