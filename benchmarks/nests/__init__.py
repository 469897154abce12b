"""Plain loop nests, on one core: their derivatives and primals, beside C and Enzyme's LLVM engine.

A derivative is checked against a complex step through the C. Each array has a random seed and a
random direction, and each lane has those times a weight of its own.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from benchmarks.case import Array, Arrays
from benchmarks.cells import InPlace, Job
from benchmarks.nests import dense, held_out, to_c, tuning
from benchmarks.nests.nest import TINY, Nest


def _nests_of(module: ModuleType) -> list[Nest]:
    return [x for x in vars(module).values() if isinstance(x, Nest)]


SETS = {"dense": _nests_of(dense), "tuning": _nests_of(tuning), "held out": _nests_of(held_out)}
PARTS = {"nests": SETS["dense"] + SETS["tuning"], "held-out-nests": SETS["held out"]}
NESTS = {nest.name: nest for nests in SETS.values() for nest in nests}

WIDTH = 8
_REQUESTS = {
    "primal": ("reverse", 1),
    "gradient": ("reverse", 1),
    "tangent": ("forward", 1),
    "wide gradient": ("reverse", WIDTH),
    "wide tangent": ("forward", WIDTH),
}
_STEP = 1e-30


class Jobs(NamedTuple):
    primal: Job
    gradient: Job
    tangent: Job
    wide_gradient: Job
    wide_tangent: Job
    c: Job
    enzyme: Job


def jobs(name: str, size: str = "large") -> Jobs:
    ours = [("our_nests", role) for role in _REQUESTS]
    peers = [("c_nests", "primal"), ("enzyme_nests", "gradient")]
    return Jobs(*(Job(name, size, *x, one_core=True) for x in ours + peers))


def request(job: Job) -> tuple[str, int]:
    """Return the mode and the width of the derivative that a job's module has."""
    return _REQUESTS[job.role]


def _n(name: str, size: str) -> int:
    return TINY if size == "tiny" else NESTS[name].n


def _reals(arrays: Sequence[Array]) -> Arrays:
    return tuple(x for x in arrays if x.dtype != np.intc)


def _seeds_and_directions(inputs: Arrays) -> tuple[list[Array], list[Array]]:
    random = np.random.default_rng(1)
    seeds = [random.uniform(0.5, 1, x.shape) for x in _reals(inputs)]
    return seeds, [random.standard_normal(x.shape) for x in seeds]


def _weights(width: int) -> Array:
    return np.linspace(1, 2, width) if width > 1 else np.ones(())


def _binder(job: Job, n: int) -> Callable[[Callable[..., None]], InPlace]:
    inputs = NESTS[job.case].inputs(n)
    arrays = [x.copy() for x in inputs]
    mode, width = request(job)
    seeds, directions = _seeds_and_directions(inputs) if job.role != "primal" else ([], [])
    given, probes = (seeds, directions) if mode == "reverse" else (directions, seeds)
    starts = [np.multiply.outer(x, _weights(width)) for x in given]
    shadows = [x.copy() for x in starts]
    lanes_first = (np.moveaxis(x, -1, 0) if width > 1 else x for x in shadows)
    shadow_of = dict(zip(map(id, _reals(arrays)), lanes_first, strict=False))
    arguments = [x for array in arrays for x in (array, shadow_of.get(id(array))) if x is not None]

    def reset() -> None:
        for array, initial in zip((*arrays, *shadows), (*inputs, *starts), strict=True):
            np.copyto(array, initial)

    def results() -> Arrays:
        if job.role == "primal":
            return _reals(arrays)
        pairs = zip(probes, shadows, strict=True)
        return (np.array([np.tensordot(probe, shadow, probe.ndim) for probe, shadow in pairs]),)

    return lambda function: InPlace(lambda: function(n, *arguments), reset, results)


def runner(job: Job) -> Callable[[Callable[..., None]], InPlace]:
    """Make the job's arguments, and return what binds a function to them.

    That calls it at a tiny size, so that the first real call has nothing left to compile.
    """
    tiny, real = _binder(job, TINY), _binder(job, _n(job.case, job.size))

    def bind(function: Callable[..., None]) -> InPlace:
        tiny(function)()
        return real(function)

    return bind


@lru_cache(maxsize=1)
def _reference(name: str, size: str) -> tuple[Arrays, Array]:
    """Return the final arrays, and the slope of each seeded one (rows) along each direction."""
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
        slopes.append([np.vdot(seed, x.imag) for seed, x in zip(seeds, outputs, strict=True)])
    return tuple(x.real for x in outputs), np.transpose(slopes) / _STEP


def expected(job: Job) -> Arrays:
    outputs, slopes = _reference(job.case, job.size)
    if job.role == "primal":
        return outputs
    mode, width = request(job)
    return (np.multiply.outer(slopes.sum(0 if mode == "reverse" else 1), _weights(width)),)


def input_bytes(name: str) -> int:
    """Return the size of a nest's arrays of reals."""
    nest = NESTS[name]
    return sum(8 * math.prod(x.shape(nest.n)) for x in nest.buffers.values() if not x.is_integer)
