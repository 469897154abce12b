"""Changing an `scf.for`, and the hints that one carries for LLVM and for later stages."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.ir import rewrite, walk

ANNOTATION = "loop_annotation"
MINOR = "enzyme.minor"
"""On a nest that never does much of the work, and so is not worth further versions."""
ROW = "enzyme.row"
"""On a short innermost loop that is meant to become one vector, even if that fills no register."""

_ROLLED = "#llvm.loop_annotation<unroll = <disable = true>>"
_AS_BUILT = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <disable = true>>"


def is_innermost(loop: ir.Operation) -> bool:
    return walk.named(loop, "scf.for", "scf.while") == [loop]


def inits_of(loop: ir.Operation) -> list[ir.Value]:
    """Return the values that the carries of `loop` start from."""
    return list(loop.operands)[3:]


def restrict(
    loop: ir.Operation,
    lower: ir.Value | None = None,
    upper: ir.Value | None = None,
    inits: Sequence[ir.Value] = (),
) -> ir.Operation:
    """Have `loop` run between other bounds, or its carries start from other values. Return it."""
    for position, value in enumerate([lower, upper, None, *inits]):
        if value is not None:
            loop.operands[position] = value
    return loop


def add_carries(
    loop: ir.Operation, inits: Sequence[ir.Value]
) -> tuple[ir.Operation, list[ir.Value]]:
    """Return a loop that replaces `loop`, and its new carries. It must `also_yield` for them.

    A Python reference to an argument of the body still names the old loop, so fetch those again.
    """
    loop = rewrite.rebuild(loop, [*loop.operands, *inits], [x.type for x in inits])
    return loop, [walk.body(loop).add_argument(x.type, x.location) for x in inits]


def also_yield(loop: ir.Operation, values: Sequence[ir.Value]) -> list[ir.Value]:
    """Give the carries that were added to `loop` their next values. Return its results for them."""
    end = walk.terminator(walk.body(loop))
    known = len(end.operands)
    rewrite.rebuild(end, [*end.operands, *values])
    return list(loop.results)[known:]


def keep_rolled(loop: ir.Operation) -> None:
    """Tell LLVM not to unroll `loop`."""
    loop.attributes[ANNOTATION] = ir.Attribute.parse(_ROLLED)


def keep_as_built(loop: ir.Operation) -> None:
    """Tell LLVM, and our own stages, neither to vectorize `loop` nor to unroll it."""
    loop.attributes[ANNOTATION] = ir.Attribute.parse(_AS_BUILT)


def is_kept_as_built(loop: ir.Operation) -> bool:
    given = loop.attributes.get(ANNOTATION)
    return given is not None and given == ir.Attribute.parse(_AS_BUILT)


def mark_minor(nest: ir.Operation) -> None:
    nest.attributes[MINOR] = ir.UnitAttr.get()


def is_minor(op: ir.Operation) -> bool:
    """Whether `op` is such a nest, or lies in one."""
    return any(MINOR in x.attributes for x in (op, *walk.ancestors(op)))
