"""The primal's loops in C++, by the system's compiler: $CXX, or else c++."""

import ctypes
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.case import PROBLEMS, Arrays
from benchmarks.cells import Job, Run, Shapes, Variants
from benchmarks.problems import EVERY_CASE
from enzyme_mlir.runtime.arguments import address_of

COMPILER = os.environ.get("CXX", "c++")
FLAGS = ("-O3", "-march=native")


def library(source: Path, flags: Sequence[str] = FLAGS) -> ctypes.CDLL:
    with TemporaryDirectory() as folder:
        output = Path(folder) / "loops.so"
        command = [COMPILER, *flags, "-shared", "-fPIC", str(source), "-o", str(output)]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(output))


def runner(job: Job, shapes: Shapes) -> Callable[[Any], Run]:
    """Make the job's inputs, and return what binds a function of `ctypes` to them."""
    case = EVERY_CASE[job.case]
    size = case.sizes[job.size]
    arrays = [x for x in case.inputs(**size) if isinstance(x, np.ndarray)]

    def bind(function: Any) -> Run:
        function.restype = None
        pointers = len(shapes) + len(arrays)
        function.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_long] * len(size)

        def run() -> Arrays:
            results = tuple([np.empty(shape) for shape in shapes])
            function(*map(address_of, (*results, *arrays)), *size.values())
            return results

        return run

    return bind


def variants(job: Job, shapes: Shapes) -> Variants:
    case, bind = EVERY_CASE[job.case], runner(job, shapes)
    return {"": lambda: bind(library(PROBLEMS / f"{case.problem}.cpp")[case.task(job.role).entry])}
