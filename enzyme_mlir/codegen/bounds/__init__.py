"""Run-time checks that every access stays within its buffer or tensor.

They go into the user's functions before any request is expanded. A shadow has the shape of its
primal, so one check serves the primal, its tangent and its adjoint.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff.lower import lower_to_stock
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.codegen.bounds.check_placement import check_function
from enzyme_mlir.dialect.callees import FUNCTIONS, MODULES
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import rewrite, types, walk

_LOOPS = ("scf.for", "scf.while", "scf.parallel", "scf.forall")


def check_bounds(module: ir.Operation) -> None:
    """Add a `cf.assert` for each op that may reach outside its operands."""
    lower_to_stock(module, ["enzyme.affine_atomic_rmw"])
    for scope in walk.named(module, *MODULES):
        functions = [op for op in walk.ops(walk.body(scope)) if op.name in (*FUNCTIONS, "gpu.func")]
        for function in functions:
            if walk.prefixed(function, "affine."):
                with keeping_checkpoints(function):
                    run_passes(function, "lower-affine")
        _inline_accessors(Symbols(scope), functions)
        for function in functions:
            check_function(function)


def drop_alignment(module: ir.Operation) -> None:
    """The promise gains too little to be worth a check, and a false one ends the process."""
    for op in walk.named(module, "memref.assume_alignment"):
        rewrite.replace(op, list(op.operands))


def _inline_accessors(symbols: Symbols, functions: list[ir.Operation]) -> None:
    """Inline what a loop calls to reach single elements, so that the checks can be hoisted."""
    calls = [call for function in functions for call in walk.named(function, "func.call")]
    repeated = [call for call in calls if any(x.name in _LOOPS for x in walk.ancestors(call))]
    accessors = set(filter(_is_accessor, set(filter(None, map(symbols.callee, repeated)))))

    def target(call: ir.Operation) -> ir.Operation | None:
        callee = symbols.callee(call)
        return callee if callee in accessors and "no_inline" not in call.attributes else None

    for function in functions if accessors else ():
        inline_calls(function, target)


def _is_accessor(function: ir.Operation) -> bool:
    inputs = walk.function_type(function).inputs
    return (
        "no_inline" not in function.attributes
        and len(walk.blocks(function)) == 1
        and any(isinstance(x, (ir.IndexType, ir.IntegerType)) for x in inputs)
        and not walk.named(function, *_LOOPS, *behaviour.ALLOCATIONS, *behaviour.CALLS)
        and any(map(types.shape, inputs))
        and not any(map(types.is_pointer, inputs))  # Their marks, such as `byval`, would be lost.
    )
