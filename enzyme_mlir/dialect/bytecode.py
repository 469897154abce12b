"""Turns bytecode into generic text, the only form in which we can reach an op's properties.

It happens in a process of its own, because MLIR's reader aborts on some damaged files.
"""

from __future__ import annotations

import subprocess
import sys

from enzyme_mlir.errors import Error

_CONVERT = """
import sys
from mlir import ir

context = ir.Context()
context.allow_unregistered_dialects = True
try:
    module = ir.Module.parse(sys.stdin.buffer.read(), context)
except ir.MLIRError as error:
    print(*(diagnostic.message for diagnostic in error.error_diagnostics[:1]))
    sys.exit(3)
options = {"print_generic_op_form": True, "enable_debug_info": True}
sys.stdout.buffer.write(module.operation.get_asm(binary=True, **options))
"""
_REFUSED = 3


def is_bytecode(source: str | bytes) -> bool:
    return isinstance(source, bytes) and source.startswith(b"ML\xefR")


def as_text(data: bytes, filename: str) -> bytes:
    run = subprocess.run([sys.executable, "-P", "-c", _CONVERT], input=data, capture_output=True)
    if run.returncode == 0:
        return run.stdout
    reason = run.stdout.decode(errors="replace").strip() if run.returncode == _REFUSED else ""
    raise Error(f"cannot read the bytecode in '{filename}': {reason or 'it is damaged'}")
