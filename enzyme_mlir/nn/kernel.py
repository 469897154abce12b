"""What every emitter returns, and the functions of row-major buffers that it holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from mlir import ir

from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import custom_rules, io
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.addresses import Span
from enzyme_mlir.nn import options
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
        values, kinds = ", ".join(map(str, operands)), ", ".join(self.types)
        return f"func.call {callee}({values}) : ({kinds}) -> ()"


@contextmanager
def new_module() -> Iterator[None]:
    """Build in an empty module, of which `finish` makes a kernel."""
    with compiling(), io.new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield


def finish() -> Kernel:
    """Return the kernel whose entry is the first function of the module being built."""
    first, *_ = functions = walk.ops(ir.InsertionPoint.current.block)
    del first.attributes["sym_visibility"]
    name, arguments = walk.symbol_name(first), walk.function_type(first).inputs
    for check in walk.named(first, "cf.assert"):
        check.attributes["msg"] = ir.StringAttr.get(f"{name}: {walk.text(check, 'msg')}")
    shape = tuple(None if x == types.DYNAMIC else x for x in types.shape(arguments[0]))
    text = "".join(io.to_text(x, local_scope=True).rstrip() + "\n" for x in functions)
    return Kernel(name, shape, tuple(map(str, arguments)), text)


def buffer_type(shape: Shape, dtype: str) -> ir.Type:
    return types.memref([types.DYNAMIC if x is None else x for x in shape], ir.Type.parse(dtype))


@contextmanager
def function(name: str, arguments: Sequence[ir.Type]) -> Iterator[list[ir.Value]]:
    """Build the body of a function without results. What that allocates is freed for it."""
    made = build.function(name, arguments, [])
    with ir.InsertionPoint(walk.body(made)):
        yield list(walk.body(made).arguments)
        build.op("func.return")
    buffers.free_locals(made)


@contextmanager
def entry(
    name: str, arguments: Mapping[str, ir.Type], in_place: bool = False
) -> Iterator[list[ir.Value]]:
    """Build the public function. Its output may overlap no input, but may be one if `in_place`."""
    with function(options.function_name(name), list(arguments.values())) as values:
        named = zip(arguments, values, strict=True)
        (output, a), *inputs = ((what, _span(x)) for what, x in named if types.is_memref(x.type))
        for what, b in inputs:
            start, end = build.arith("maxui", a.start, b.start), build.arith("minui", a.end, b.end)
            is_right = build.cmpi("ule", end, start)
            if in_place:
                is_right = build.arith("ori", is_right, build.cmpi("eq", a.start, b.start))
            build.require(is_right, f"{output} overlaps {what}")
        yield values


def _span(buffer: ir.Value) -> Span:
    return Span.between(buffer, build.index(0), build.index(build.product(build.dims(buffer))))


@contextmanager
def ruled_function(name: str, arguments: Sequence[ir.Type]) -> Iterator[list[ir.Value]]:
    """Build a function that writes its first argument, and whose tape is its other arguments.

    It needs a rule `name.reverse`, which takes that tape and then the shadow of each argument.
    """
    augmented = walk.body(build.function(f"{name}.augmented", arguments, arguments[1:]))
    with ir.InsertionPoint(augmented):
        call(name, *augmented.arguments)
        build.op("func.return", list(augmented.arguments)[1:])
    with function(name, arguments) as values:
        attributes = ir.InsertionPoint.current.block.owner.attributes
        attributes[custom_rules.AUGMENTED] = ir.FlatSymbolRefAttr.get(f"{name}.augmented")
        attributes[custom_rules.REVERSE] = ir.FlatSymbolRefAttr.get(f"{name}.reverse")
        yield values


def call(name: str, *operands: ir.Value) -> None:
    build.op("func.call", operands, attributes={"callee": ir.FlatSymbolRefAttr.get(name)})
