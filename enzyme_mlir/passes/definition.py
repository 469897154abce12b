"""What the pass table says about a pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from enzyme_mlir.errors import Error

if TYPE_CHECKING:
    from mlir import ir

_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


def boolean(text: str, what: str) -> bool:
    """Read a boolean as LLVM's command lines do."""
    if text.lower() not in _BOOLEANS:
        raise Error(f"{what} must be true or false, not '{text}'")
    return _BOOLEANS[text.lower()]


@cache
def _takes_target(function: Callable[..., object]) -> bool:
    return "target" in inspect.signature(function).parameters


class Option(NamedTuple):
    flag: str
    parameter: str
    default: bool | int | str | tuple[str, ...]
    help: str

    def read(self, text: str, what: str) -> object:
        if isinstance(self.default, bool):
            return boolean(text, what)
        if isinstance(self.default, int):
            try:
                return int(text)
            except ValueError:
                raise Error(f"{what} must be an integer, not '{text}'") from None
        if isinstance(self.default, tuple):
            return tuple(item.strip() for item in text.split(",")) if text else ()
        return text


class Pass(NamedTuple):
    """`passes/PassBase.td` describes the kinds."""

    kind: Literal["Pass", "ModulePass", "Stage", "Optimization", "Pipeline"]
    flag: str
    function: str
    summary: str
    options: tuple[Option, ...] = ()

    @property
    def is_stage(self) -> bool:
        return self.kind in ("Stage", "Optimization")

    def arguments(self, given: Mapping[str, str]) -> dict[str, Any]:
        """Check the options, and return the value of each that has an effect."""
        known = {option.flag: option for option in self.options}
        values: dict[str, Any] = {option.parameter: option.default for option in self.options}
        for flag, text in given.items():
            if flag not in known:
                choices = f"it has {', '.join(known)}" if known else "it has none"
                raise Error(f"{self.flag}: no such option '{flag}'; {choices}")
            values[known[flag].parameter] = known[flag].read(text, f"{self.flag}: '{flag}'")
        values.pop("", None)
        return values

    def load(self) -> Callable[..., Any]:
        module, _, name = self.function.rpartition(".")
        return getattr(import_module(f"enzyme_mlir.{module}"), name)

    def bind(self, given: Mapping[str, str]) -> Callable[[ir.Operation], object]:
        """Return a function that runs the pass with these options."""
        arguments, function = self.arguments(given), self.load()
        if not _takes_target(function):
            return lambda op: function(op, **arguments)
        from enzyme_mlir.passes.targets import target_of

        return lambda op: function(op, target=target_of(op), **arguments)
