"""What a derivative rule is given. The drivers implement this, for our rules and for a user's."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from mlir import ir

from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.errors import Error


class Saved(NamedTuple):
    """What `save` kept for `restore`."""

    value: ir.Value
    type: ir.Type


class Helper(Protocol):
    """The part of the helper that both modes have. A rule is written for width 1."""

    algebra: Algebra
    """Builds arithmetic on scalars, vectors and tensors, honouring `strong_zero`."""

    def is_active(self, value: ir.Value, /) -> bool:
        """Whether an operand or result has a derivative."""

    def is_needed(self, result: ir.Value, /) -> bool:
        """Whether anything uses the primal value of a result."""

    def primal(self, value: ir.Value, /) -> ir.Value:
        """Return an operand or result. In reverse mode, a buffer is as the op found it."""

    def refusal(self, op: ir.Operation, problem: str, /) -> Error:
        """Return an error at `op` for the rule to raise, which also names an active operand."""

    def replace_primal(self, op: ir.Operation, values: Sequence[ir.Value], /) -> None:
        """Have `values` take the place of the results of `op`, which then does not run."""


class ForwardHelper(Helper, Protocol):
    """What a forward rule is given. The rule builds just after its op."""

    def shadow(self, value: ir.Value, /) -> ir.Value | None:
        """Return the shadow of an operand, or None where it is zero."""

    def dense(self, value: ir.Value, /) -> ir.Value:
        """Return the shadow of a value or an active buffer, building a zero if need be."""

    def set_shadow(self, value: ir.Value, shadow: ir.Value | None, /) -> None:
        """Give a result its shadow. None, like no call at all, makes it zero."""


class ReverseHelper(Helper, Protocol):
    """What a reverse rule is given. The rule builds in the reverse pass."""

    @property
    def is_split(self) -> bool:
        """Whether the two passes are in separate functions, so that other code runs between."""

    def shadow(self, handle: ir.Value, /) -> ir.Value:
        """Return the shadow of an active buffer."""

    def is_atomic(self, handle: ir.Value, /) -> bool:
        """Whether additions to the shadow of a buffer must be atomic."""

    def take(self, value: ir.Value, /) -> ir.Value | None:
        """Return the adjoint of a result, or None if it is zero, and reset it to zero."""

    def take_dense(self, value: ir.Value, /) -> ir.Value:
        """Like `take`, building a zero if need be."""

    def add(self, value: ir.Value, adjoint: ir.Value | None, /) -> None:
        """Add to the adjoint of an operand, if it is active."""

    def is_overwritten(self, buffer: ir.Value, /, *, after: bool = False) -> bool:
        """Whether `buffer` may change or go between the op's start, or end, and its reverse."""

    def augmented(self) -> AbstractContextManager[None]:
        """Build in the forward pass, just before the op."""

    def save(self, value: ir.Value, /, *, after: bool = False) -> Saved:
        """Keep a value, or what a buffer holds at the op's start, or end. Copy only if need be."""

    def restore(self, saved: Saved, /) -> ir.Value:
        """Return what was saved. A buffer is for reading, and lasts until the rule returns."""
