"""What the pass table says about a pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from enzyme_mlir.errors import Error

if TYPE_CHECKING:
    from mlir import ir

_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


def boolean(text: str, what: str) -> bool:
    """Read a boolean as LLVM's command lines do."""
    if text.lower() not in _BOOLEANS:
        raise Error(f"{what} must be true or false, not '{text}'")
    return _BOOLEANS[text.lower()]


class Option(NamedTuple):
    flag: str
    field: str
    help: str


@dataclass(frozen=True)
class Pass:
    flag: str
    summary: str
    shell: str
    needs_module: bool
    options_class: type[Any] | None = None
    options: tuple[Option, ...] = ()

    def _value(self, option: Option, text: str) -> object:
        default, what = getattr(self.options_class, option.field), f"{self.flag}: '{option.flag}'"
        if isinstance(default, bool):
            return boolean(text, what)
        if isinstance(default, int):
            try:
                return int(text)
            except ValueError:
                raise Error(f"{what} must be an integer, not '{text}'") from None
        if isinstance(default, tuple):
            return tuple(item.strip() for item in text.split(",")) if text else ()
        return text

    def bind(self, given: Mapping[str, str]) -> Callable[[ir.Operation], None]:
        """Check the options, and return a function that runs the pass with them."""
        known = {option.flag: option for option in self.options}
        for flag in given:
            if flag not in known:
                choices = f"it has {', '.join(known)}" if known else "it has none"
                raise Error(f"{self.flag}: no such option '{flag}'; {choices}")
        values = {known[flag].field: self._value(known[flag], text) for flag, text in given.items()}
        options = [self.options_class(**values)] if self.options_class else []
        module, _, name = self.shell.partition(".")
        shell = getattr(import_module(f"{__package__}.{module}"), name)
        return lambda op: shell(op, *options)
