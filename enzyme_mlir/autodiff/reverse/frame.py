"""Keeps the stack frame of a function until its reverse sweep has run.

The reverse sweep may read again what the entry block allocated, tapes included. So no
`llvm.intr.stackrestore` may go back to a point of that block and free it.
"""

from __future__ import annotations

from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.ir import build, walk

_SAVE, _RESTORE = "llvm.intr.stacksave", "llvm.intr.stackrestore"


def keep_frame(aliasing: Aliasing) -> None:
    """Limit the restores of a function that holds both sweeps. Freeing less is always safe."""
    function = aliasing.function
    for restore in walk.named(function, _RESTORE):
        sources = map(walk.definer, aliasing.memory(restore.operands[0]).values)
        saves = [op.result for op in sources if op is not None and op.name == _SAVE]
        outer = list(walk.ancestors(restore))
        outer = outer[: outer.index(function)]
        if outer and saves and all(is_inside(save, outer[-1]) for save in saves):
            continue
        loops = [op for op in outer if op.name != "scf.if"]
        if loops and not any(is_inside(save, loops[-1]) for save in saves):
            with build.before(loops[-1]):
                restore.operands[0] = build.value(_SAVE, [], restore.operands[0].type)
        else:
            restore.erase()
