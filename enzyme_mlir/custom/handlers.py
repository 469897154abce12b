"""Puts a user's handlers in the rule tables."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from mlir import ir

import enzyme_mlir.autodiff.rules  # noqa: F401 (a user's rules come after ours, and replace them)
from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.choices import Level
from enzyme_mlir.analysis.generated_inactive import INACTIVE_OPS
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.interface import ForwardHelper, Helper, ReverseHelper
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.compiling import interruptible
from enzyme_mlir.custom.sending import remember_handler
from enzyme_mlir.dialect.custom_rules import HANDLED
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir.bindings import op_views
from enzyme_mlir.plugins import describe

ForwardHandler = Callable[[ForwardHelper, ir.Operation], None]
ReverseHandler = Callable[[ReverseHelper, ir.Operation], None]
_ForwardRule = Callable[[Forward, ir.Operation], None]
_Helper = TypeVar("_Helper")

_REWRITTEN = ("affine", "cf", "enzyme", "func", "linalg", "scf")
"""The dialects whose ops the transforms rewrite or rely on before they look up any rule."""
_ARITHMETIC = "plus minus times over total add sub mul div neg select apply".split()
"""The methods of `Algebra` that are public."""


def forward(
    *, op: str | None = None, callee: str | None = None, readonly: Collection[int] = ()
) -> Callable[[ForwardHandler], ForwardHandler]:
    """Decorate the forward rule of an op, or of the calls of a function.

    `readonly` lists the operands that are buffers which the op does not write.
    """
    key = _key(op, callee, readonly)

    def add(handler: ForwardHandler) -> ForwardHandler:
        describe_op(key, readonly)
        Forward.rules[key] = _forward_rule(
            guarded(lambda f, op: handler(_helper(f, ForwardHelper, f.level_of_shadows(op)), op))
        )
        HANDLED[Mode.FORWARD].update([callee] if callee else [])
        remember_handler(partial(forward, op=op, callee=callee, readonly=[*readonly]), handler)
        return handler

    return add


def reverse(
    *, op: str | None = None, callee: str | None = None, readonly: Collection[int] = ()
) -> Callable[[ReverseHandler], ReverseHandler]:
    """Decorate the reverse rule of an op, or of the calls of a function. See `forward`."""
    key = _key(op, callee, readonly)

    def add(handler: ReverseHandler) -> ReverseHandler:
        describe_op(key, readonly)
        Reverse.rules[key] = guarded(
            lambda r, op: handler(_helper(r, ReverseHelper, r.level_of_seeds(op)), op)
        )
        registry.before_reverse.pop(key, None)
        HANDLED[Mode.REVERSE].update([callee] if callee else [])
        if op:
            Forward.rules.setdefault(op, _forward_rule(None))
        remember_handler(partial(reverse, op=op, callee=callee, readonly=[*readonly]), handler)
        return handler

    return add


def describe_op(key: str, readonly: Collection[int] = ()) -> None:
    """Tell the analyses of an op or `@callee` that a user has given a rule."""
    if behaviour.dialect(key) in _REWRITTEN:
        hint = "put it in a function, and give that the rule"
        raise Error(f"'{key}' cannot have a custom rule: {hint}")
    behaviour.DESCRIBED[key] = behaviour.DESCRIBED.get(key, frozenset()).union(readonly)
    INACTIVE_OPS.discard(key)
    registry.expansion.pop(key, None)


def guarded(
    handler: Callable[[_Helper, ir.Operation], None],
) -> Callable[[_Helper, ir.Operation], None]:
    """Return `handler`, with what it raises turned into an error at the op."""

    def rule(helper: _Helper, op: ir.Operation) -> None:
        try:
            with interruptible(), op_views():
                handler(helper, op)
        except (Error, RecursionError):
            raise
        except Exception as error:
            problem = f"the custom rule of '{op.name}' raised {describe(error)}"
            raise error_at(op, problem) from error

    return rule


def check_function_name(option: str, name: object) -> None:
    if not isinstance(name, str) or not name or name.startswith("@"):
        raise Error(f"{option} must be the name of a function, without its '@', not {name!r}")


def _key(op: str | None, callee: str | None, readonly: Collection[int]) -> str:
    """Return the key in the rule tables. A misspelt one would be a rule that never fires."""
    if (op is None) == (callee is None):
        raise Error("a handler is for either an op or a callee: give one of 'op' and 'callee'")
    if not isinstance(readonly, Collection) or not all(isinstance(x, int) for x in readonly):
        raise Error(f"readonly must list the positions of operands, not {readonly!r}")
    if op is None:
        check_function_name("callee", callee)
    elif not isinstance(op, str) or "." not in op:
        raise Error(f"op must be a name with its dialect, such as 'my.pow', not {op!r}")
    return op or f"@{callee}"


def _forward_rule(handler: _ForwardRule | None) -> _ForwardRule:
    """Reverse mode borrows the forward driver to move handles, which is no work for a handler."""

    def rule(f: Forward, op: ir.Operation) -> None:
        if f.mode.handles_only:
            if any(map(f.has_shadow, op.results)):
                raise f.refusal(op, f"'{op.name}' has a custom rule and returns an active buffer")
        elif handler is None:
            raise f.refusal(op, f"no forward rule for '{op.name}'")
        else:
            handler(f, op)

    return rule


def _helper(driver: Helper, interface: type, level: Level) -> Any:
    """Return an object with just the documented members of `interface`, which act on `driver`.

    `level` is that of the derivatives that the handler starts from.
    """
    algebra = Algebra(strong_zero=True) if level.needs_guard else driver.algebra
    members = {name: getattr(driver, name) for name in dir(interface) if not name.startswith("_")}
    members["algebra"] = SimpleNamespace(**{name: getattr(algebra, name) for name in _ARITHMETIC})
    return SimpleNamespace(**members)
