"""What every emitter returns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mlir import ir

from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import io
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import walk
from enzyme_mlir.nn.options import Shape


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
        with compiling():
            callee = str(ir.FlatSymbolRefAttr.get(self.name, ir.Context()))
        return (
            f"func.call {callee}({', '.join(map(str, operands))}) : ({', '.join(self.types)}) -> ()"
        )


@contextmanager
def new_module() -> Iterator[None]:
    """Build in an empty module, of which `finish` makes a kernel."""
    with compiling(), io.new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield


def finish() -> Kernel:
    """Return the kernel whose entry is the first function of the module being built."""
    entry, *_ = functions = walk.ops(ir.InsertionPoint.current.block)
    name, arguments = walk.symbol_name(entry), walk.function_type(entry).inputs
    for check in walk.named(entry, "cf.assert"):
        check.attributes["msg"] = ir.StringAttr.get(f"{name}: {walk.text(check, 'msg')}")
    output = ir.MemRefType(arguments[0])
    shape = tuple(None if output.is_dynamic_size(x) else x for x in output.shape)
    text = "".join(io.to_text(x, local_scope=True).rstrip() + "\n" for x in functions)
    return Kernel(name, shape, tuple(map(str, arguments)), text)
