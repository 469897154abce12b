"""Compiling the public functions of a module with XLA, for JAX's default device."""

from __future__ import annotations

from typing import Any

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.autodiff.references import rename
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.dialect import io, jaxlib
from enzyme_mlir.errors import error_at, position_of
from enzyme_mlir.ir import walk
from enzyme_mlir.ir.symbols import copy_of, public_functions
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.passes.pipelines import EXPAND_FOR_XLA, TO_STABLEHLO
from enzyme_mlir.runtime import arguments
from enzyme_mlir.runtime.function import Function
from enzyme_mlir.runtime.signature import Kind, Signature


def to_stablehlo(module: ir.Operation, name: str) -> str:
    """Return, for jaxlib, a module whose `@main` is the function `name` of an expanded module."""
    with module.context, module.location:
        source, meshes = Symbols(module), walk.named(module, "sdy.mesh")
        copy = copy_of([*meshes, *post_order([source[name]], source.definitions)], module.location)
        rename(Symbols(copy.operation)[name], "main")
        run_pipeline(copy.operation, TO_STABLEHLO)
        return io.to_jaxlib(copy.operation)


class XlaFunction(Function):
    """Takes NumPy or JAX arrays, and returns NumPy arrays."""

    def __init__(self, signature: Signature, text: str) -> None:
        self._signature = signature
        self._buffers, self._staged = [], []
        self._encoders = [arguments.array_checker(slot) for slot in signature.arguments]
        kinds = [
            [(x.shape, x.element) for x in side]
            for side in (signature.arguments, signature.results)
        ]
        self._executable = jaxlib.executable(text, position_of, *kinds)

    def _run(self, values: list[Any], is_general: bool) -> Any:
        slots = self._signature.arguments
        returned = self._executable(
            *(x.view(slot.element) for x, slot in zip(values, slots, strict=True))
        )
        results = [
            np.array(result)[()] if slot.kind is Kind.SCALAR else np.array(result)
            for result, slot in zip(returned, self._signature.results, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results) or None


class Xla:
    """Lowers a module at once, so that its errors show, and has XLA compile on demand."""

    def __init__(self, module: ir.Module) -> None:
        jaxlib.require()
        functions = public_functions(module.operation)
        self._signatures = {walk.symbol_name(x): signature_of(x) for x in functions}
        for function, signature in zip(functions, self._signatures.values(), strict=True):
            for slot in [*signature.arguments, *signature.results]:
                if slot.kind not in (Kind.SCALAR, Kind.TENSOR) or None in slot.shape or slot.vector:
                    raise error_at(
                        function, f"XLA needs numbers or static tensors, not {slot.text}"
                    )
        self.names = list(self._signatures)
        run_pipeline(module.operation, EXPAND_FOR_XLA)
        self._texts = {name: to_stablehlo(module.operation, name) for name in self.names}

    def function(self, name: str) -> Function:
        return XlaFunction(self._signatures[name], self._texts[name])
