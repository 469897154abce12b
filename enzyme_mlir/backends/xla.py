"""The XLA back end: a module becomes pure StableHLO, and JAX compiles it for its default device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.attributes import Consumer, refuse_attributes
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.guards import shorten_guards
from enzyme_mlir.autodiff.references import rename
from enzyme_mlir.autodiff.rules.stablehlo.common import is_on_elements
from enzyme_mlir.autodiff.rules.stablehlo.reduce import depends_on_schedule
from enzyme_mlir.autodiff.stablehlo import raise_functions
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.codegen.symbols import copy_of, public_functions
from enzyme_mlir.dialect import custom_rules, io, jaxlib
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.errors import error_at, position_of
from enzyme_mlir.ir import build, hlo, rewrite, walk
from enzyme_mlir.passes import pipelines
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.runtime import arguments
from enzyme_mlir.runtime.function import Function
from enzyme_mlir.runtime.signature import Kind, Signature

_OUR_ATTRIBUTES = (*custom_rules.ATTRIBUTES, "no_inline", hlo.SHARED_TIES)


def lower(module: ir.Operation, name: str) -> str:
    """Return, for jaxlib, a module whose `@main` is the function `name` of an expanded module."""
    with module.context, module.location, mlir_errors():
        source = Symbols(module)
        meshes = walk.named(module, "sdy.mesh")
        copy = copy_of([*meshes, *post_order([source[name]], source.definitions)], module.location)
        ops = walk.nested(copy.operation)
        for op in ops:
            refuse_attributes(op, Consumer.XLA)
            rewrite.discard(op, *_OUR_ATTRIBUTES)
            if op.name.startswith("check."):
                raise error_at(op, f"XLA cannot run '{op.name}'")
            if op.name == "func.call" and source.definition(op) is None:
                raise error_at(op, f"XLA cannot call {op.attributes['callee']}, which has no body")
        for op in walk.named(copy.operation, "enzyme.ignore_derivatives"):
            rewrite.replace(op, list(op.operands))
        shorten_guards(copy.operation)
        simplify(copy.operation)
        symbols = Symbols(copy.operation)
        _fix_schedules(symbols, copy.operation)
        main = symbols[name]
        raise_functions(symbols, main, lambda root: post_order([root], symbols.definitions))
        *callees, _ = post_order([main], symbols.definitions)
        for function in walk.named(copy.operation, "func.func"):
            if function != main and function not in callees:
                function.erase()
        rename(main, "main")
        return io.to_jaxlib(copy.operation)


def _fix_schedules(symbols: Symbols, module: ir.Operation) -> None:
    """Reduce as the derivatives of a function do, wherever XLA's own way could differ."""
    for op in walk.named(module, "stablehlo.reduce", "stablehlo.reduce_window"):
        is_plain = hlo.is_static(op) and all(map(is_on_elements, walk.ops(walk.body(op))[:-1]))
        if is_plain and depends_on_schedule(op):
            with build.before(op):
                registry.expansion[op.name](symbols, op)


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

    def _call(self, given: Sequence[Any]) -> Any:
        values: list[Any] = []
        try:
            for check, value in zip(self._encoders, given, strict=True):
                values.append(check(value))
        except arguments.Mismatch as mismatch:
            raise self._refusal(len(values), str(mismatch)) from None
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
        passes = [*pipelines.PREPARE, "enzyme-expand-requests", *pipelines.TIDY_DERIVATIVES]
        run_pipeline(module.operation, [*passes, "enzyme-drop-generated-marks"])
        self._texts = {name: lower(module.operation, name) for name in self.names}

    def function(self, name: str) -> Function:
        return XlaFunction(self._signatures[name], self._texts[name])
