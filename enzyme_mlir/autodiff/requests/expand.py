"""The passes that take any mix of enzyme ops to stock MLIR."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff import lower
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.dialect.callees import FUNCTIONS
from enzyme_mlir.dialect.generated_ops import VIEWS
from enzyme_mlir.dialect.marks import DISTINCT, GENERATED, RESIDUALS, generated_functions
from enzyme_mlir.dialect.requests import REQUESTS
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm.c_interface import refuse_c_interface
from enzyme_mlir.ir import hlo, rewrite, walk

_UNLOWERED = VIEWS.keys() - lower.LOWERED


def expand_requests(module: ir.Operation, final: bool, versions: bool) -> None:
    """Leave only the enzyme ops that can be lowered.

        %dx = enzyme.autodiff @f(%x, %dy)   ==>   %dx = call @diffef(%x, %dy)
                                                  func @diffef(...) attributes {enzyme.generated}

    Until `drop_generated_marks`, a new function also says which of its buffers are distinct.
    With `versions`, it may test that on entry.
    """
    refuse_c_interface(module)
    if not walk.named(module, *_UNLOWERED):
        return
    from enzyme_mlir.autodiff.requests import expander  # The rules are slow to import.

    expander.expand(module, REQUESTS, final, versions)
    for op in walk.named(module, *_UNLOWERED):
        hint = "; run --outline-enzyme-regions first" if op.name.endswith("_region") else ""
        raise error_at(op, f"'{op.name}' has no expansion into stock ops{hint}")


def drop_generated_marks(module: ir.Operation, final: bool = False) -> None:
    """Make the generated functions ordinary ones, which any code may call.

    If the module is `final` they get no further callers, so their buffers stay distinct.
    """
    for function in generated_functions(module):
        if not final and DISTINCT not in function.attributes:
            rewrite.discard(function, "arg_attrs")
        rewrite.discard(function, GENERATED, DISTINCT)
        for op in walk.named(function, "memref.alloc"):
            rewrite.discard(op, RESIDUALS)


def lower_to_stock(module: ir.Operation) -> None:
    """Replace the enzyme ops that expansion leaves, by StableHLO where the module holds that.

    enzyme.push %stack, %x   ==>   memref.store %x, %buffer[%depth]
    """
    if hlo.holds_hlo(module):
        from enzyme_mlir.autodiff.stablehlo import raise_module

        finished = set()
        for inner in walk.named(module, "builtin.module"):
            raise_module(inner)
    else:
        # A generated function is simplified already, and stays so unless it is rewritten here.
        finished = {x for x in generated_functions(module) if not walk.named(x, *lower.LOWERED)}
    lower.lower_to_stock(module)
    for function in walk.named(module, *FUNCTIONS, "gpu.func"):
        if function not in finished:
            simplify(function)
