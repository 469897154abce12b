"""Plain loop nests, on one core: their gradients and primals, beside the primal in C.

A gradient is that of the sum of all final arrays times seeds. It is checked along one random
direction for each array, against a complex step through the C.
"""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType

import numpy as np

from benchmarks.case import Array, Arrays
from benchmarks.cells import InPlace, Job
from benchmarks.nests import dense, held_out, to_c, tuning
from benchmarks.nests.nest import TINY, Nest
from enzyme_mlir.runtime.native import THREADS_VARIABLE


def _nests_of(module: ModuleType) -> list[Nest]:
    return [x for x in vars(module).values() if isinstance(x, Nest)]


SETS = {"dense": _nests_of(dense), "tuning": _nests_of(tuning), "held out": _nests_of(held_out)}
PARTS = {"nests": SETS["dense"] + SETS["tuning"], "held-out-nests": SETS["held out"]}
NESTS = {nest.name: nest for nests in SETS.values() for nest in nests}

_STEP = 1e-30


def jobs(name: str, size: str = "large") -> list[Job]:
    """Return the jobs of our gradient, our primal and the C primal."""
    primals = [Job(name, size, contender, "primal") for contender in ("our_nests", "c_nests")]
    return [Job(name, size, "our_nests"), *primals]


def use_one_core() -> None:
    """Keep this process to one core, which is the same for every cell."""
    os.environ[THREADS_VARIABLE] = "1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def _n(name: str, size: str) -> int:
    return TINY if size == "tiny" else NESTS[name].n


def _reals(arrays: Sequence[Array]) -> Arrays:
    return tuple(x for x in arrays if x.dtype != np.intc)


def _seeds_and_directions(inputs: Arrays) -> tuple[list[Array], list[Array]]:
    random = np.random.default_rng(1)
    seeds = [random.uniform(0.5, 1, x.shape) for x in _reals(inputs)]
    return seeds, [random.standard_normal(x.shape) for x in seeds]


def runner(job: Job) -> Callable[[Callable[..., None]], InPlace]:
    """Make the job's arguments, and return what binds a compiled function to them."""
    n = _n(job.case, job.size)
    inputs = NESTS[job.case].inputs(n)
    arrays = [x.copy() for x in inputs]
    seeds, directions = _seeds_and_directions(inputs) if job.role != "primal" else ([], [])
    shadows = [x.copy() for x in seeds]
    shadow_of = dict(zip(map(id, _reals(arrays)), shadows, strict=False))
    arguments = [x for array in arrays for x in (array, shadow_of.get(id(array))) if x is not None]

    def reset() -> None:
        for array, initial in zip((*arrays, *shadows), (*inputs, *seeds), strict=True):
            np.copyto(array, initial)

    def results() -> Arrays:
        if job.role == "primal":
            return _reals(arrays)
        return (np.array(list(map(np.vdot, shadows, directions))),)

    return lambda function: InPlace(lambda: function(n, *arguments), reset, results)


@lru_cache(maxsize=1)
def _references(name: str, size: str) -> dict[str, Arrays]:
    n = _n(name, size)
    inputs = NESTS[name].inputs(n)
    primal = to_c.compiled(NESTS[name], "double complex", ["-O1"])
    seeds, directions = _seeds_and_directions(inputs)
    slopes = []
    for position, direction in enumerate(directions):
        arrays = [x if x.dtype == np.intc else x.astype(complex) for x in inputs]
        outputs = _reals(arrays)
        outputs[position].imag = _STEP * direction
        primal(n, *arrays)
        slopes.append(sum(map(np.vdot, seeds, outputs)).imag / _STEP)
    return {"primal": tuple(x.real for x in outputs), "derivative": (np.array(slopes),)}


def expected(job: Job) -> Arrays:
    return _references(job.case, job.size)[job.role]
