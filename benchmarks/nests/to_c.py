"""A nest in C, on real numbers for timing, and on complex ones for the complex step."""

import ast
import ctypes
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.case import Array
from benchmarks.contenders import cpp
from benchmarks.nests.nest import Nest, limits, subscripts, unsupported

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Lt: "<", ast.Gt: ">"}
_PRELUDE = """\
#include <tgmath.h>
#define max(a, b) (creal(a) > creal(b) ? (a) : (b))
#define min(a, b) (creal(a) < creal(b) ? (a) : (b))"""


def _expression(node: ast.expr) -> str:
    match node:
        case ast.Name() | ast.Constant():
            return ast.unparse(node)
        case ast.Subscript(ast.Name(array)):
            return array + "".join(f"[{_expression(x)}]" for x in subscripts(node))
        case ast.BinOp(left, op, right):
            return f"({_expression(left)} {_SIGNS[type(op)]} {_expression(right)})"
        case ast.Compare(left, [op], [right]):
            return f"creal({_expression(left)}) {_SIGNS[type(op)]} creal({_expression(right)})"
        case ast.Call(ast.Name(function), arguments):
            return f"{function}({', '.join(map(_expression, arguments))})"
    raise unsupported(node)


def _lines(statements: Sequence[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        match statement:
            case ast.Assign([target], value):
                yield f"{_expression(target)} = {_expression(value)};"
            case ast.AugAssign(target, op, value):
                yield f"{_expression(target)} {_SIGNS[type(op)]}= {_expression(value)};"
            case ast.For(ast.Name(i), ast.Call(args=arguments), body):
                start, end = map(_expression, limits(arguments))
                yield f"for (long {i} = {start}; {i} < {end}; {i}++) {{"
                yield from (*_lines(body), "}")
            case ast.If(test, body, otherwise):
                yield f"if ({_expression(test)}) {{"
                yield from (*_lines(body), "} else {", *_lines(otherwise), "}")
            case _:
                raise unsupported(statement)


def source(nest: Nest, real: str = "double") -> str:
    arrays = ", ".join(
        f"{'int' if x.is_integer else real} {name}" + "".join(f"[{e}]" for e in x.extents)
        for name, x in nest.buffers.items()
    )
    scalars = [f"{'int' if is_integer else real} {x};" for x, is_integer in nest.scalars.items()]
    lines = [_PRELUDE, f"void primal(long n, {arrays}) {{", *scalars, *_lines(nest.body), "}"]
    return "\n".join(lines) + "\n"


def compiled(
    nest: Nest, real: str = "double", flags: Sequence[str] = cpp.FLAGS
) -> Callable[..., None]:
    """Return the primal, as a function of `n` and the arrays."""
    with TemporaryDirectory() as folder:
        path = Path(folder) / "nest.c"
        path.write_text(source(nest, real))
        primal = cpp.library(path, (*flags, "-xc")).primal

    def call(n: int, *arrays: Array) -> None:
        primal(ctypes.c_long(n), *(array.ctypes for array in arrays))

    return call
