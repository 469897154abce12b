"""Seeded loop nests, each written twice: in MLIR, and in Python for a complex step."""

from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

from random_nests import array_nests, outer_loops

_EAGER = {
    "codegen.contractions._MIN_POINTS": 1,
    "codegen.contractions._MIN_DYNAMIC_POINTS": 1,
    "codegen.contractions.tile_plan._DEPTH": 7,
    "codegen.parallel.work.MIN_WORK": 1,
    "codegen.parallel.work.CHUNK_WORK": 1,
    "codegen.parallel.tasks._WORK_PER_ELEMENT": 1,
    "codegen.parallel.parallelize._STRIP": 96,
    "codegen.parallel.parallelize._MIN_VECTOR_WORK": 1,
    "codegen.outer_vectorization.cost_model._WORTHWHILE": 1e9,
    "codegen.innermost.partial_vectorization._WORTHWHILE": 1e9,
    "codegen.loops.time_tiling._CACHE_SHARE": 1e-4,
    "codegen.nests._MIN_EXTENT": 1,
    "codegen.nests._MIN_POINTS": 1,
    "codegen.nests.emission._EDGE": 3,
    "codegen.nests.emission._ROWS": 5,
}
"""Settings under which loops small enough for Python get the rewrites that are for large ones."""
_ANY_GAIN = {"autodiff.requests.time_loops._GAIN": 0}
"""A small memory budget then checkpoints loops whose tapes are hardly larger than their state."""


@dataclass(frozen=True)
class Trial:
    case: array_nests.Case | outer_loops.Case
    settings: dict[str, float]

    def __str__(self):
        return "".join(f"// {name} = {x}\n" for name, x in self.settings.items()) + str(self.case)

    def check(self):
        with ExitStack() as stack:
            for name, value in self.settings.items():
                stack.enter_context(mock.patch(f"enzyme_mlir.{name}", value))
            self.case.check()


def generate(seed, size=10):
    if seed % 7 == 0:
        return Trial(outer_loops.generate(seed, size), _EAGER if seed % 4 else {})
    case = array_nests.Case(seed, size)
    gain = _ANY_GAIN if case.request.memory_budget and seed % 3 else {}
    return Trial(case, gain | (_EAGER if seed % 2 else {}))
