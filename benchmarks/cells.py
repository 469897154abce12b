"""Measuring each cell in a process of its own, so that a crash costs only that cell."""

from __future__ import annotations

import ctypes
import math
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.case import Arrays, check

Run = Callable[[], Any]
Shapes = Sequence[tuple[int, ...]]
"""Those of a job's results."""
Variants = Mapping[str, Callable[[], Run]]
"""The ways in which a contender can do a job. Each compiles, and returns what to time."""

BURST_SECONDS = 0.03
CELL_SECONDS = 4.0
"""A cell whose bursts have taken this long gets no more."""

# glibc keeps freed memory, so that no contender is timed on the page faults of a tape or a result.
_KEEP_FREED_MEMORY = ":".join(
    f"glibc.malloc.{x}" for x in ("mmap_max=0", f"trim_threshold={1 << 34}", "arena_max=1")
)
_ONE_THREAD = {"ENZYME_MLIR_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Job(NamedTuple):
    """What one cell measures."""

    case: str
    size: str
    contender: str
    """A module of `benchmarks.contenders`, which has a function `variants(job, shapes)`."""
    role: str = "derivative"
    one_core: bool = False
    """Whether it is kept to one core, which is the same for every cell."""


@dataclass(frozen=True)
class InPlace:
    """A run that overwrites its arguments. Only `call` is timed."""

    call: Run
    reset: Callable[[], None]
    """Gives the arguments their first values again."""
    results: Callable[[], Arrays]

    def __call__(self) -> None:
        self.call()


@dataclass(frozen=True)
class Cell:
    """The figures of a job's fastest variant, or why there are none."""

    seconds: float = math.nan
    compile_seconds: float = math.nan
    peak_bytes: float = math.nan
    """The growth of resident memory from the source to the first results."""
    call_bytes: float = math.nan
    """That during the first call alone. It is the tape, if the build has compiled everything."""
    error: float = math.nan
    variant: str = ""
    tried: Mapping[str, float | str] = field(default_factory=dict)
    """The time or the failure of each variant, when they were compared."""
    failure: str = ""


def _burst(run: Run) -> float:
    """Return the least time of as many calls as fit in a burst, and of at least one."""
    best, now = math.inf, time.perf_counter()
    end = now + BURST_SECONDS
    while now < end:
        if isinstance(run, InPlace):
            run.reset()
        start = time.perf_counter()
        run()
        now = time.perf_counter()
        best = min(best, now - start)
    return best


def _settle() -> None:
    """Wait while idle threads spin, as OpenBLAS's do, or they would slow the next cell."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.002)
        if time.process_time() - used < 0.0005:
            return


def _peak_bytes() -> float:
    """Return the most memory that has been resident. Only Linux tells."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024.0 * int(found[1])
    return math.nan


class _Span(NamedTuple):
    value: Any
    seconds: float
    resident_bytes: float
    """At the start."""
    peak_bytes: float


def _watch(function: Run) -> _Span:
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    resident, start = _peak_bytes(), time.perf_counter()
    value = function()
    return _Span(value, time.perf_counter() - start, resident, _peak_bytes())


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:300]


def _try_variant(build: Callable[[], Run], expected: Arrays | None) -> tuple[Run, Cell]:
    """Compile, check and time one variant. Without `expected`, the run is itself a compilation."""
    built = _watch(build)
    run = built.value
    if isinstance(run, InPlace):
        run.reset()
    called = _watch(run)
    first = built.seconds + called.seconds
    cell = Cell(
        peak_bytes=max(built.peak_bytes, called.peak_bytes) - built.resident_bytes,
        call_bytes=called.peak_bytes - called.resident_bytes,
    )
    if expected is None:
        return run, replace(cell, seconds=first)
    error = check(run.results() if isinstance(run, InPlace) else called.value, expected)
    del called
    seconds = min(_burst(run), _burst(run))
    return run, replace(cell, seconds=seconds, compile_seconds=max(first - seconds, 0), error=error)


def _fastest(variants: Variants, expected: Arrays | None) -> tuple[Run | None, Cell]:
    fastest, best = None, Cell(seconds=math.inf)
    tried: dict[str, float | str] = {}
    for name, build in variants.items():
        try:
            run, cell = _try_variant(build, expected)
        except Exception as error:
            tried[name] = _reason(error)
            continue
        tried[name] = cell.seconds
        if cell.seconds < best.seconds:
            fastest, best = run, replace(cell, variant=name)
    if fastest is None:
        return None, Cell(tried=tried, failure="; ".join(dict.fromkeys(map(str, tried.values()))))
    return fastest, replace(best, tried=tried)


def _serve(job: Job, parent: Connection) -> None:
    """Get ready, then check the job, and then time bursts, each when the parent asks."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    expected = parent.recv()
    shapes = [array.shape for array in expected or ()]
    try:
        variants = import_module(f"benchmarks.contenders.{job.contender}").variants(job, shapes)
    except Exception as error:
        parent.send(Cell(failure=_reason(error)))
        return
    if job.one_core and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    def answer(message: object) -> None:
        _settle()
        parent.send(message)
        parent.recv()

    answer(Cell())
    run, cell = _fastest(variants, expected)
    answer(cell)
    while run is not None:
        answer(_burst(run))


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class _Worker:
    """The process of one cell. Once it is ready, it runs only while its parent waits for it."""

    def __init__(self, job: Job, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        tunables = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _KEEP_FREED_MEMORY)}
        with _environment(tunables | (_ONE_THREAD if job.one_core else {})):
            self._process.start()
        theirs.close()
        self._timeout, self._spent, self.cell = timeout, 0.0, Cell()

    def send(self, request: object = None) -> None:
        """A process that has died is noticed when its answer is due."""
        with suppress(OSError):
            self._pipe.send(request)

    def _receive(self) -> Any:
        """Return the answer, or None, having made the cell a failure."""
        try:
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
            failure = f"timed out after {self._timeout:g} s"
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode or 0
            failure = f"crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
        self.stop()
        self.cell = Cell(failure=failure)
        return None

    def wait(self) -> None:
        if not self.cell.failure:
            self.cell = self._receive() or self.cell

    def check(self) -> None:
        if not self.cell.failure:
            self.send()
            self.wait()
            self._spent = self.cell.seconds

    def time_again(self) -> None:
        if not self.cell.failure and self._spent < CELL_SECONDS:
            self.send()
            if seconds := self._receive():
                self._spent += seconds
                self.cell = replace(self.cell, seconds=min(seconds, self.cell.seconds))

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def measure(
    jobs: Sequence[Job], expect: Callable[[Job], Arrays | None], rounds: int, timeout: float
) -> Iterator[tuple[Job, Cell]]:
    """Start the jobs together, check them one by one, and then time them in turn.

    That way a busy spell costs all.
    """
    workers: dict[Job, _Worker] = {}
    try:
        for job in jobs:
            workers[job] = _Worker(job, timeout)
        for job, worker in workers.items():
            try:
                worker.send(expect(job))
            except (OSError, subprocess.CalledProcessError) as error:
                worker.stop()
                worker.cell = Cell(failure=f"no reference: {_reason(error)}")
        for step in (_Worker.wait, _Worker.check, *[_Worker.time_again] * rounds):
            for worker in workers.values():
                step(worker)
    finally:
        for worker in workers.values():
            worker.stop()
    return ((job, worker.cell) for job, worker in workers.items())
