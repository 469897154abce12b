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
from contextlib import suppress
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


class Job(NamedTuple):
    """What one cell measures."""

    case: str
    size: str
    contender: str
    """A module of `benchmarks.contenders`, which has a function `variants(job, shapes)`."""
    role: str = "derivative"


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


def _reset_peak() -> None:
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes() -> float:
    """Return the most memory that has been resident since `_reset_peak`. Only Linux tells."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024.0 * int(found[1])
    return math.nan


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:300]


def _try_variant(build: Callable[[], Run], expected: Arrays | None) -> tuple[Run, Cell]:
    """Compile, check and time one variant. Without `expected`, the run is itself a compilation."""
    _reset_peak()
    resident, start = _peak_bytes(), time.perf_counter()
    run = build()
    results = run()
    first, peak = time.perf_counter() - start, _peak_bytes() - resident
    if expected is None:
        return run, Cell(seconds=first, peak_bytes=peak)
    error = check(run.results() if isinstance(run, InPlace) else results, expected)
    del results
    seconds = min(_burst(run), _burst(run))
    return run, Cell(seconds, max(first - seconds, 0.0), peak, error)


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
    """Send the cell, and then the time of one more burst for each request."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    expected = parent.recv()
    shapes = [array.shape for array in expected or ()]
    try:
        variants = import_module(f"benchmarks.contenders.{job.contender}").variants(job, shapes)
    except Exception as error:
        parent.send(Cell(failure=_reason(error)))
        return
    run, cell = _fastest(variants, expected)
    parent.send(cell)
    while run is not None:
        parent.recv()
        parent.send(_burst(run))


class _Worker:
    """The process of one cell. It runs only while its parent waits for it."""

    def __init__(self, job: Job, expected: Arrays | None, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._timeout, self.cell = timeout, Cell()
        self.cell = self._ask(expected) or self.cell
        self._spent = self.cell.seconds

    def _ask(self, request: object) -> Any:
        """Return the answer, or None, having made the cell a failure."""
        try:
            self._pipe.send(request)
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

    def time_again(self) -> None:
        if not self.cell.failure and self._spent < CELL_SECONDS and (seconds := self._ask(None)):
            self._spent += seconds
            self.cell = replace(self.cell, seconds=min(seconds, self.cell.seconds))

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def measure(
    jobs: Sequence[Job], expect: Callable[[Job], Arrays | None], rounds: int, timeout: float
) -> Iterator[tuple[Job, Cell]]:
    """Check the jobs one by one, and then time them in turn, so that a busy spell costs all."""
    os.environ.setdefault("GLIBC_TUNABLES", _KEEP_FREED_MEMORY)
    workers: dict[Job, _Worker] = {}
    unchecked: dict[Job, Cell] = {}
    try:
        for job in jobs:
            try:
                expected = expect(job)
            except (OSError, subprocess.CalledProcessError) as error:
                unchecked[job] = Cell(failure=f"no reference: {_reason(error)}")
            else:
                workers[job] = _Worker(job, expected, timeout)
        for _ in range(rounds):
            for worker in workers.values():
                worker.time_again()
    finally:
        for worker in workers.values():
            worker.stop()
    return ((job, unchecked.get(job) or workers[job].cell) for job in jobs)
