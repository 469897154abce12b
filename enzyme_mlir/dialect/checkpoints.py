"""The attributes with which a loop asks for checkpoints, and how they outlast its rewriting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import hlo, walk

ENABLE = "enzyme.enable_checkpointing"
PERIOD = "enzyme.checkpoint_period"
BINOMIAL = "enzyme.binomial_checkpointing"
SPELLINGS = {
    spelling: name
    for name in (ENABLE, PERIOD, BINOMIAL)
    for spelling in (name, name.replace("enzyme", "enzymexla"))
}
"""Enzyme-JAX once spelled them `enzymexla.*`."""

MEMORY_BUDGET = "enzyme.memory_budget"
"""Ours: the bytes that a request may tape, or that a loop's tape and checkpoints may take."""
UNLIMITED = 1 << 62

STRETCH = "enzyme.stretch"
"""Ours: how many iterations the binomial schedule takes for one step, and tapes at once."""

UNROLL = "enzyme.unroll"
"""Ours: how many iterations of a loop, and of its derivatives, XLA is to see side by side.

Until then it stays a loop, even with one iteration. Rewrites keep this mark like the others."""

NESTS = ("affine.parallel", "scf.forall", "scf.parallel")
LOOPS = ("affine.for", "scf.for", "scf.while", "stablehlo.while", *NESTS)

_MAX_CHECKPOINTS = 2**31 - 1
_TAGS = map("checkpointed loop {}".format, count())


def attributes_of(loop: ir.Operation) -> dict[str, ir.Attribute]:
    return {SPELLINGS[name]: x for name, x in loop.attributes.items() if name in SPELLINGS}


class Schedule(NamedTuple):
    checkpoints: int
    """How many to keep, or 0 for the square root of the number of iterations."""
    binomial: bool
    budget: int = 0
    """If given, the bytes within which the schedule is chosen at run time."""
    stretch: int = 1

    @staticmethod
    def of(loop: ir.Operation) -> Schedule | None:
        """Return what `loop` asks for, which any of the attributes does unless it is disabled."""
        if MEMORY_BUDGET in loop.attributes:
            return Schedule(0, True, ir.IntegerAttr(loop.attributes[MEMORY_BUDGET]).value)
        given = attributes_of(loop)

        def is_set(name: str) -> bool:
            flag = given[name]
            if not isinstance(flag, (ir.UnitAttr, ir.BoolAttr)):
                raise error_at(loop, f"{name} must be true or false, not {flag}")
            return isinstance(flag, ir.UnitAttr) or flag.value

        binomial = BINOMIAL in given and is_set(BINOMIAL)
        if not (is_set(ENABLE) if ENABLE in given else binomial or PERIOD in given):
            return None
        period, least = given.get(PERIOD), 2 if binomial else 1
        if period is None and not binomial:
            return Schedule(0, False)
        if not isinstance(period, ir.IntegerAttr) or period.value < least:
            raise error_at(loop, f"{PERIOD} must give a number of checkpoints, at least {least}")
        if period.value > _MAX_CHECKPOINTS:
            raise error_at(loop, f"{PERIOD} may be at most {_MAX_CHECKPOINTS}")
        return Schedule(period.value, binomial, 0, hlo.integer(loop, STRETCH, 1))


@contextmanager
def keeping_checkpoints(*roots: ir.Operation) -> Iterator[None]:
    """Give the checkpoint attributes of each loop in `roots` to the loop that replaces it.

    A rewrite may drop the attributes of a loop, but it builds at the location of that loop. So
    that gets a tag meanwhile. A loop of several induction variables hands them to a whole nest.
    """
    tagged: dict[str, tuple[dict[str, ir.Attribute], int]] = {}
    for loop in (x for root in roots for x in walk.named(root, *LOOPS)):
        given = attributes_of(loop)
        if UNROLL in loop.attributes:
            given[UNROLL] = loop.attributes[UNROLL]
        if given:
            arguments = walk.body(loop).arguments.types if loop.name in NESTS else []
            depth = max(sum(isinstance(x, ir.IndexType) for x in arguments), 1)
            tagged[tag := next(_TAGS)] = given, depth
            loop.location = ir.Location.name(tag, loop.location, loop.context)
    yield

    def untagged(location: ir.Location) -> tuple[str | None, ir.Location]:
        if location.is_a_name() and location.name_str in tagged:
            return location.name_str, location.child_loc
        if location.is_a_callsite():
            tag, callee = untagged(location.callee)
            return tag, ir.Location.callsite(callee, [location.caller], location.context)
        return None, location

    heirs: dict[ir.Operation, str] = {}
    for op in (x for root in roots if tagged for x in walk.nested(root)):
        found, op.location = untagged(op.location)
        if found is not None and op.name in LOOPS:
            heirs[op], (given, depth) = found, tagged[found]
            if sum(heirs.get(outer) == found for outer in walk.ancestors(op)) < depth:
                for name, attribute in given.items():
                    op.attributes[name] = attribute
