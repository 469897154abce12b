"""Compiling for an older CPU than this one, which can still run the code."""

import platform
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
from mlir import ir

from enzyme_mlir.backends.cpu import emit, machine
from enzyme_mlir.ir import walk
from enzyme_mlir.passes import targets
from enzyme_mlir.runtime import engines

HOST, AVX2, SSE4 = "native", "x86-64-v3", "x86-64-v2"
"""The last has no instructions for `f16`, and no fused multiply-add."""
REGISTERS = {AVX2: machine.AVX, SSE4: machine.SSE}


@contextmanager
def compiling_for(cpu):
    """Give a context in which machine code, in this process or in an object, is for `cpu`."""

    def engine_for(module, opt_level, usual=engines.engine_for):
        with module.context:
            for function in walk.named(module.operation, "llvm.func") if cpu != HOST else ():
                function.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                # Without a list of its own, a function would get the features of the host.
                features = ir.Attribute.parse('#llvm.target_features<["+sse2"]>')
                function.attributes["target_features"] = features
        return usual(module, opt_level)

    if cpu != HOST and platform.machine() != "x86_64":
        pytest.skip(f"this CPU cannot run code for {cpu}")
    target = machine.host()
    if cpu != HOST:
        target = replace(target, vector_bits=REGISTERS[cpu][0], registers=REGISTERS[cpu][1])
    with (
        mock.patch.object(engines, "engine_for", engine_for),
        mock.patch.object(emit, "CPU", cpu),
        mock.patch.object(targets, "host", lambda: target),
    ):
        yield
