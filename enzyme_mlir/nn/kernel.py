"""What every emitter returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from enzyme_mlir.errors import Error
from enzyme_mlir.nn.writer import Function, Shape, call_text


@dataclass(frozen=True)
class Kernel:
    """A public function that writes its first argument. `str` of it is its MLIR."""

    name: str
    shape: Shape
    """The shape of the output. None is an extent known only at run time."""
    types: tuple[str, ...]
    """The types of the arguments, the output's first."""
    text: str = field(repr=False)
    """The function, and the private ones that it needs, whose names start with `name.`."""

    def __str__(self) -> str:
        return self.text

    def call(self, *operands: str) -> str:
        """Return the op that calls the kernel on the values of these names."""
        if len(operands) != len(self.types):
            wanted = f"{len(self.types)} operands ({', '.join(self.types)})"
            raise Error(f"the kernel {self.name!r} takes {wanted}, not {len(operands)}")
        return call_text(self.name, operands, self.types)


def kernel_of(shape: Shape, entry: Function, *helpers: Function) -> Kernel:
    text = "\n".join(function.text() for function in (entry, *helpers))
    return Kernel(entry.name, shape, tuple(x.type for x in entry.arguments), text)
