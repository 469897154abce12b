"""What the host does in a call: it computes sizes, allocates and launches.

The host knows only integers. An address is one, and so are the bits of a float that it passes on.
These classes and their fields are what `archive` stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from enzyme_mlir.errors import Error
from enzyme_mlir.runtime.signature import Signature

Operand = int | str
"""A number, or the name of a register."""

WARP = 32

FAILED, LACKED, COUNTED = STATUS = range(3)
"""The words of a kernel's status: the number of a failed check, the scratch that a thread wanted
and did not have, and the most scratch that a dry run found a thread to need."""


class Compute(NamedTuple):
    """Apply an operation of `integers` to numbers of `bits` bits, and keep the result signed."""

    target: str
    operation: str
    bits: int
    operands: Sequence[Operand]


class Move(NamedTuple):
    """Assign all targets at once."""

    targets: Sequence[str]
    sources: Sequence[Operand]


class Allocate(NamedTuple):
    """Get as many bytes as the product of `factors`. They last at most until the call ends."""

    target: str
    factors: Sequence[Operand]


class Free(NamedTuple):
    address: Operand


class Locate(NamedTuple):
    """Get the address of a global of the device code."""

    target: str
    symbol: str


class Read(NamedTuple):
    """Wait for the device, and fetch consecutive integers of `bits` bits."""

    targets: Sequence[str]
    address: Operand
    bits: int


class Require(NamedTuple):
    condition: Operand
    check: int


class Launch(NamedTuple):
    """Run `kernel(trip count, status, scratch, scratch bytes per thread, *arguments)`.

    Every parameter is 64 bits. A kernel covers all its iterations on a grid of any size.
    """

    kernel: str
    trip_count: Operand
    threads: int
    """In each block."""
    iterations_per_block: int
    arguments: Sequence[Operand]
    scratch: Operand
    """The bytes that each thread needs, or that each thread of the `dry_run` starts with."""
    reports: bool
    """Whether it may set its status."""
    dry_run: str | None
    """A kernel with the same parameters that runs first, to find the scratch that this needs."""
    updated: Sequence[Sequence[Operand]]
    """The address and bytes of each buffer to restore after the `dry_run`."""


class If(NamedTuple):
    condition: Operand
    then: Sequence[Step]
    otherwise: Sequence[Step]


class While(NamedTuple):
    test: Sequence[Step]
    condition: Operand
    body: Sequence[Step]


Step = Compute | Move | Allocate | Free | Locate | Read | Require | Launch | If | While


@dataclass(frozen=True)
class Routine:
    """The host's side of one public function."""

    signature: Signature
    written: Sequence[int]
    """The positions of the arguments that it may write."""
    inputs: Sequence[Sequence[str]]
    """For each argument, its bits, or its address, extents and strides in elements."""
    steps: Sequence[Step]
    outputs: Sequence[Sequence[Operand]]
    """For each result, the address and extents of a row-major buffer of its own."""


@dataclass(frozen=True)
class Plan:
    ptx: str
    routines: Sequence[Routine]
    checks: Sequence[Error]
    """What each run-time check says when it fails. They count from 1."""
