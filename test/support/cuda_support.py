"""Compiling for the emulated grid, and comparing with the CPU back end."""

import re
import subprocess
from functools import cache
from importlib import metadata

import cuda_traces
import numpy as np
import pytest
from emulator import Emulator
from llvm_effort import unoptimised

import enzyme_mlir
from enzyme_mlir import launcher
from enzyme_mlir.program import cuda, load

ANY = -(1 << 63)
"""The extent of a batch of any size."""


@cache
def _ptxas():
    try:
        return next(x.locate() for x in metadata.files("nvidia-cuda-nvcc") if x.name == "ptxas")
    except metadata.PackageNotFoundError:
        pytest.skip("the extra 'cuda' is not installed")


@cache
def assemble(ptx, chip):
    """Return what ptxas reports."""
    command = [_ptxas(), "-v", f"-arch={chip}", "-", "-o", "/dev/null"]
    run = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stderr


@cache
def plan_of(source):
    """Return the lowered module and the plan. Tests that name one source share them."""
    _ptxas()
    lowered = cuda.lowered(load(source))
    return lowered, cuda.plan_of(lowered)


class Emulated:
    """A program whose kernels assemble for sm_80 and sm_90, and run on the emulated grid.

    If it is `traced`, each launch is checked for races and misaligned accesses.
    """

    def __init__(self, source, traced=False, **options):
        lowered, plan = plan_of(source)
        self.source, self.ptx = source, plan.ptx
        self.report = [assemble(plan.ptx, chip) for chip in ("sm_80", "sm_90")][-1]
        self.device = Emulator(lowered, observer=self._observe if traced else None, **options)
        self.program = launcher.Program(plan, lambda: self.device)
        self._cpu, self._traces = None, []

    def _observe(self, accesses, shared):
        cuda_traces.check(accesses, is_shared=False)
        cuda_traces.check(shared, is_shared=True)
        self._traces.append(accesses)

    def kernels_of(self, name):
        """Return the PTX of the kernels of one public function."""
        pattern = rf"\.entry k\d+_{name}\(.*?^}}"
        return "\n".join(re.findall(pattern, self.ptx, re.MULTILINE | re.DOTALL))

    def forget(self):
        """Drop what is known of the launches so far."""
        self.device.launches.clear()
        self._traces.clear()

    @property
    def accesses(self):
        """How many accesses to device memory each launch of the last call made."""
        return [len(x["address"]) for x in self._traces]

    @property
    def sectors(self):
        """How many 32-byte sectors the warps' accesses touched in the last call."""
        return sum(cuda_traces.traffic(x)[0] for x in self._traces)

    @property
    def waste(self):
        """Those sectors, over the fewest that could hold as much."""
        return self.sectors / sum(cuda_traces.traffic(x)[1] for x in self._traces)

    def __call__(self, *arguments, name="main"):
        self.forget()
        before = set(self.device.buffers)
        try:
            return self.program[name](*arguments)
        finally:
            assert before.issuperset(self.device.buffers)

    def agrees(self, *arguments, name="main", rtol=1e-10):
        """Assert that the results and the buffers are as on the CPU."""
        with unoptimised():
            self._cpu = self._cpu or enzyme_mlir.compile(self.source)
            reference = self._cpu[name]
        sides = []
        for run in (lambda *x: self(*x, name=name), reference):
            copies = [x.copy("K") if isinstance(x, np.ndarray) else x for x in arguments]
            results = run(*copies)
            results = results if isinstance(results, tuple) else [results]
            sides.append([x for x in (*results, *copies) if x is not None])
        for got, want in zip(*sides, strict=True):
            assert np.asarray(got).dtype == np.asarray(want).dtype
            assert np.shape(got) == np.shape(want)
            np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol, equal_nan=False)

    @property
    def threads(self):
        """How many threads each launch of the last call had."""
        return [x.blocks * x.threads for x in self.device.launches]


def request(op, callee, arguments, results="", width=1):
    """Return the start of a request, up to its operands, and its attributes."""

    def spell(names):
        return ", ".join(f"#enzyme<activity enzyme_{name}>" for name in names.split())

    marks = f"activity = [{spell(arguments)}], ret_activity = [{spell(results)}], width = {width}"
    return f"enzyme.{op} @{callee}", f"{{{marks}}}"


def batch(callee, *shape):
    return f"enzyme.batch @{callee}", f"{{batch_shape = array<i64: {', '.join(map(str, shape))}>}}"


def caller(name, op, operands, results=()):
    """Return a function that only applies `op`, from `request` or `batch`, to its arguments."""
    names = [f"%a{k}" for k in range(len(operands))]
    parameters = ", ".join(f"{x}: {type_}" for x, type_ in zip(names, operands, strict=True))
    outputs, values = ", ".join(results), ", ".join(f"%r{k}" for k in range(len(results)))
    line = f"{op[0]}({', '.join(names)}) {op[1]} : ({', '.join(operands)}) -> ({outputs})"
    body = f"{values} = {line}\n return {values} : {outputs}" if results else f"{line}\n return"
    visibility = "" if name.startswith("main") else "private "
    return f"func.func {visibility}@{name}({parameters}) -> ({outputs}) {{\n {body}\n}}\n"


def with_constants(text):
    """Define, at the start of each function, the `%cN` indices that `text` uses."""
    numbers = sorted(set(re.findall(r"%c(\d+)\b", text)))
    lines = " ".join(f"%c{number} = arith.constant {number} : index" for number in numbers)
    return re.sub(r"(func\.func .*\{)$", rf"\1 {lines}", text, flags=re.MULTILINE)


def random(*shape, dtype=np.float64):
    return np.random.default_rng(shape).uniform(0.2, 0.9, shape).astype(dtype)
