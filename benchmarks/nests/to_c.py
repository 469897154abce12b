"""A nest in C: on reals for timing, on complex numbers for the complex step, and for Enzyme."""

import ast
import ctypes
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.contenders import cpp
from benchmarks.nests.nest import Nest, limits, subscripts, unsupported

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Lt: "<", ast.Gt: ">"}
_CHOICES = """\
#define max(a, b) (creal(a) > creal(b) ? (a) : (b))
#define min(a, b) (creal(a) < creal(b) ? (a) : (b))"""
_PRELUDE = f"#include <tgmath.h>\n{_CHOICES}"
_ENZYME_PRELUDE = f'#include "common.h"\n#define creal(x) (x)\n{_CHOICES}'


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


def _body(nest: Nest, real: str) -> list[str]:
    scalars = [f"{'int' if is_integer else real} {x};" for x, is_integer in nest.scalars.items()]
    return [*scalars, *_lines(nest.body)]


def source(nest: Nest, real: str = "double") -> str:
    arrays = ", ".join(
        f"{'int' if x.is_integer else real} {name}" + "".join(f"[{e}]" for e in x.extents)
        for name, x in nest.buffers.items()
    )
    return "\n".join([_PRELUDE, f"void primal(long n, {arrays}) {{", *_body(nest, real), "}\n"])


def for_enzyme(nest: Nest) -> str:
    """Return C++ whose `gradient` has the arguments of the MLIR's, with `restrict` on each."""
    primal, gradient, request = ["long n"], ["long n"], ["(void*)primal, enzyme_const, n"]
    for name, x in nest.buffers.items():
        element, rows = "int" if x.is_integer else "double", [f"[{e}]" for e in x.extents[1:]]
        names = [name] if x.is_integer else [name, f"{name}_shadow"]
        primal.append(f"{element} (*__restrict {name}){''.join(rows)}")
        gradient += [f"{element}* __restrict {x}" for x in names]
        request += ["enzyme_const" if x.is_integer else "enzyme_dup", *names]
    lines = [
        _ENZYME_PRELUDE,
        f"static void primal({', '.join(primal)}) {{",
        *_body(nest, "double"),
        "}",
        f"void gradient({', '.join(gradient)}) {{ __enzyme_autodiff({', '.join(request)}); }}\n",
    ]
    return "\n".join(lines)


def from_python(function: Callable[..., Any]) -> Callable[..., None]:
    """Return a function of `ctypes` as one of `n` and the arrays."""
    return lambda n, *arrays: function(ctypes.c_long(n), *(array.ctypes for array in arrays))


def compiled(
    nest: Nest, real: str = "double", flags: Sequence[str] = cpp.FLAGS
) -> Callable[..., None]:
    """Return the primal, as a function of `n` and the arrays."""
    with TemporaryDirectory() as folder:
        path = Path(folder) / "nest.c"
        path.write_text(source(nest, real))
        return from_python(cpp.library(path, (*flags, "-xc")).primal)
