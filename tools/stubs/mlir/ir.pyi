# The bindings' stubs for `mlir.ir`, plus what the bindings add to that module when they load.

from mlir._mlir_libs._mlir.ir import *  # noqa: F403
from mlir._mlir_libs._mlir.ir import DiagnosticInfo

class MLIRError(Exception):
    message: str
    error_diagnostics: list[DiagnosticInfo]
