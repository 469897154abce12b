"""A nest in MLIR, as a C front end emits it, with a request for a derivative.

Loops and accesses are affine where they can be, and scf and memref elsewhere. Scalars are in
allocas, and no op has an attribute or a fast-math flag.
"""

import ast
from collections.abc import Sequence

from benchmarks.nests.nest import Buffer, Nest, limits, subscripts, unsupported

ENTRIES = {"reverse": "gradient", "forward": "tangent"}
_REQUESTS = {"reverse": "autodiff", "forward": "fwddiff"}
_OPS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_PREDICATES = {ast.Lt: "olt", ast.Gt: "ogt", "min": "olt", "max": "ogt"}
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}


def _type(buffer: Buffer) -> str:
    extents = "".join(f"{x}x" if isinstance(x, int) else "?x" for x in buffer.extents)
    return f"memref<{extents}{'i32' if buffer.is_integer else 'f64'}>"


def _shadow_type(buffer: Buffer, width: int) -> str:
    """The lanes are innermost in memory."""
    if width == 1:
        return _type(buffer)
    strides: list[int | str] = [width]
    for extent in reversed(buffer.extents[1:]):
        inner = strides[0]
        is_static = isinstance(inner, int) and isinstance(extent, int)
        strides.insert(0, inner * extent if is_static else "?")
    wide = _type(Buffer((width, *buffer.extents)))
    return f"{wide[:-1]}, strided<[1, {', '.join(map(str, strides))}]>>"


class _Emitter:
    def __init__(self, nest: Nest) -> None:
        scalars = {name: Buffer((), is_integer=x) for name, x in nest.scalars.items()}
        self._memory = nest.buffers | scalars
        self._dimensions: list[str] = []
        """The induction variables of the enclosing affine loops."""
        self._depth = 1
        self.lines: list[str] = []
        for name, buffer in scalars.items():
            self._line(f"%{name} = memref.alloca() : {_type(buffer)}")

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _op(self, text: str) -> str:
        result = f"%{len(self.lines)}"
        self._line(f"{result} = {text}")
        return result

    def _affine(self, node: ast.expr, sigil: str = "") -> str | None:
        """Spell an affine expression for a map, or with the sigil for a subscript."""
        match node:
            case ast.Constant(number):
                return str(number)
            case ast.Name("n"):
                return "symbol(%n)" if sigil else "n"
            case ast.Name(name) if name in self._dimensions:
                return sigil + name
            case ast.BinOp(left, ast.Add() | ast.Sub() as op, right) | ast.BinOp(
                ast.Constant() as left, ast.Mult() as op, right
            ):
                x, y = self._affine(left, sigil), self._affine(right, sigil)
                return x and y and f"({x} {_SIGNS[type(op)]} {y})"
        return None

    def _place(self, node: ast.expr) -> tuple[str, str]:
        """Return the dialect that can access a scalar or an element, and how that op names it."""
        match node:
            case ast.Name(name):
                indices: Sequence[ast.expr] = ()
            case ast.Subscript(ast.Name(name)):
                indices = subscripts(node)
            case _:
                raise unsupported(node)
        dialect, spelled = "affine", [self._affine(x, "%") or "" for x in indices]
        if not all(spelled):
            dialect, spelled = "memref", [self._index(x) for x in indices]
        return dialect, f"%{name}[{', '.join(spelled)}] : {_type(self._memory[name])}"

    def _index(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(number):
                return self._op(f"arith.constant {number} : index")
            case ast.Name(name) if name not in self._memory:
                return f"%{name}"
            case ast.BinOp(left, op, right):
                x, y = self._index(left), self._index(right)
                return self._op(f"arith.{_OPS[type(op)]}i {x}, {y} : index")
        return self._op(f"arith.index_cast {self._value(node)} : i32 to index")

    def _value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number) | float(number)):
                return self._op(f"arith.constant {number:#.17g} : f64")
            case ast.BinOp(left, op, right):
                x, y = self._value(left), self._value(right)
                return self._op(f"arith.{_OPS[type(op)]}f {x}, {y} : f64")
            case ast.Compare(left, [op], [right]):
                x, y = self._value(left), self._value(right)
                return self._op(f"arith.cmpf {_PREDICATES[type(op)]}, {x}, {y} : f64")
            case ast.Call(ast.Name("min" | "max" as function), [left, right]):
                x, y = self._value(left), self._value(right)
                is_first = self._op(f"arith.cmpf {_PREDICATES[function]}, {x}, {y} : f64")
                return self._op(f"arith.select {is_first}, {x}, {y} : f64")
            case ast.Call(ast.Name(function), [argument]):
                return self._op(f"math.{function} {self._value(argument)} : f64")
        dialect, place = self._place(node)
        return self._op(f"{dialect}.load {place}")

    def _store(self, value: str, target: ast.expr) -> None:
        dialect, place = self._place(target)
        self._line(f"{dialect}.store {value}, {place}")

    def _region(self, opening: str, body: Sequence[ast.stmt]) -> None:
        self._line(opening + " {")
        self._depth += 1
        self.block(body)
        self._depth -= 1
        self._line("}")

    def _loop(self, i: str, bounds: Sequence[ast.expr], body: Sequence[ast.stmt]) -> None:
        if not all(map(self._affine, bounds)):
            start, end, step = map(self._index, (*bounds, ast.Constant(1)))
            self._region(f"scf.for %{i} = {start} to {end} step {step}", body)
            return
        names, operands = ", ".join(self._dimensions), ", ".join(f"%{x}" for x in self._dimensions)
        start, end = (
            f"affine_map<({names})[n] -> ({self._affine(x)})>({operands})[%n]" for x in bounds
        )
        self._dimensions.append(i)
        self._region(f"affine.for %{i} = {start} to {end}", body)
        self._dimensions.pop()

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([target], value):
                    self._store(self._value(value), target)
                case ast.AugAssign(target, op, value):
                    self._store(self._value(ast.BinOp(target, op, value)), target)
                case ast.For(ast.Name(i), ast.Call(args=arguments), body):
                    self._loop(i, limits(arguments), body)
                case ast.If(test, body, otherwise):
                    self._region(f"scf.if {self._value(test)}", body)
                    if otherwise:
                        self._region("else", otherwise)
                case _:
                    raise unsupported(statement)


def _signature(arguments: dict[str, str]) -> str:
    return ", ".join(f"{name}: {type_}" for name, type_ in arguments.items())


def source(nest: Nest, mode: str = "reverse", width: int = 1) -> str:
    """Return @primal, and the mode's entry, in which a shadow follows each array of reals."""
    primal, paired, activities = {"%n": "index"}, {"%n": "index"}, ["const"]
    for name, buffer in nest.buffers.items():
        primal[f"%{name}"] = paired[f"%{name}"] = _type(buffer)
        activities.append("const" if buffer.is_integer else "dup")
        if not buffer.is_integer:
            paired[f"%{name}.shadow"] = _shadow_type(buffer, width)
    emitter = _Emitter(nest)
    emitter.block(nest.body)
    body = "\n".join(emitter.lines)
    return f"""\
func.func @primal({_signature(primal)}) {{
{body}
  return
}}

func.func @{ENTRIES[mode]}({_signature(paired)}) {{
  enzyme.{_REQUESTS[mode]} @primal({", ".join(paired)}) {{
    activity = [{", ".join(f"#enzyme<activity enzyme_{x}>" for x in activities)}],
    ret_activity = [], width = {width}
  }} : ({", ".join(paired.values())}) -> ()
  return
}}
"""
