"""Choosing the machine for which the stages of a back end work."""

from __future__ import annotations

from dataclasses import replace

from mlir import ir

from enzyme_mlir.backends.cpu.machine import host
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.errors import Error


def target_of(module: ir.Operation) -> Target:
    return Target.of(module) or host()


def attach_target(module: ir.Operation, machine: str, **sizes: int) -> None:
    from enzyme_mlir.backends.cuda.chip import GPU  # Slow to import, with the launcher.

    if machine not in ("cpu", "cuda"):
        raise Error(f"enzyme-attach-target: the machine '{machine}' is unknown; use cpu, cuda")
    usual, attached = GPU if machine == "cuda" else host(), Target.of(module)
    target = attached if attached and bool(attached.grid) == bool(usual.grid) else usual
    given = {name: size for name, size in sizes.items() if size}
    if any(size.bit_length() > 63 for size in given.values()):
        raise Error("enzyme-attach-target: a size must fit in 64 bits")
    replace(target, **given).attach(module)
    Target.of(module)  # Refuses a size that no machine has.
