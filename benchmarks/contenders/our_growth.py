"""enzyme-mlir on small and on large jobs of one kind."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import enzyme_mlir
from benchmarks import growth, operators
from benchmarks.cells import Job, Run, Shapes, Variants
from benchmarks.contenders.ours import module_of
from benchmarks.problems import lorenz96

_STEPS = 50_000
_INPUTS = 10_000


def _first_call(family: growth.Family, size: int) -> None:
    enzyme_mlir.compile(family.source(size))["gradient"](*family.arguments())


def _compilations() -> Iterator[Run]:
    _first_call(growth.FAMILIES["nests on one buffer"], 1)  # Loads the compiler.
    return (partial(_first_call, x, n) for x in growth.FAMILIES.values() for n in x.sizes)


def _runs() -> Iterator[Run]:
    for task in (lorenz96.wide(mode, n) for mode in lorenz96.MODES for n in growth.WIDTHS):
        function = enzyme_mlir.compile(module_of(task))[task.entry]
        (run := partial(task.call, function, *lorenz96.inputs(_STEPS)))()
        yield run
    f, x = enzyme_mlir.compile(operators.SOURCE)["squares"], np.ones(_INPUTS)
    hvp, hessian = enzyme_mlir.hvp(f), enzyme_mlir.hessian(f)

    def by_products(x: np.ndarray) -> None:
        matrix, unit = np.empty((len(x), len(x))), np.zeros(len(x))
        for k, row in enumerate(matrix):
            unit[k - 1], unit[k] = 0, 1
            hvp(x, unit, out=row)

    for way in (by_products, hessian):
        way(x[:2])
        yield partial(way, x)


def variants(job: Job, shapes: Shapes) -> Variants:
    pairs = ((title, columns) for (own, title), columns in growth.PAIRS.items() if own == job)
    names = [growth.variant(title, column) for title, columns in pairs for column in columns]
    runs = _compilations() if job == growth.COMPILE_JOB else _runs()
    return {name: partial(lambda x: x, run) for name, run in zip(names, runs, strict=True)}
