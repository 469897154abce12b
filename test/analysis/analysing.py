"""The dependence analysis of a function that is given as text."""

from contextlib import contextmanager

from mlir import ir

from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.dialect import io
from enzyme_mlir.ir import walk


@contextmanager
def analysed(text):
    """Yield the dependences of the first function, and its ops by their `id`."""
    module = io.parse(text)
    with module.context, ir.Location.unknown():
        function = walk.ops(module.body)[0]
        named = {x.attributes["id"].value: x for x in walk.nested(function) if "id" in x.attributes}
        yield Dependences(ModuleAliasing(Symbols(module.operation)).of(function)), named
