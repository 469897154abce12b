"""What a loop nest consists of. It is written once, as a Python function, and translated.

The function takes `n` and arrays, each annotated with a `Buffer`, and works in place. It may use
`for` over a `range` with a step of 1, `if` on one `<` or `>`, scalars, the four operations, `min`,
`max` and functions of `math`. Integers and reals do not mix, except that a literal may be either.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from numpy.random import Generator

from benchmarks.case import Array, Arrays

Shape = tuple[int, ...]
TINY = 11
"""The `n` of the tests."""


def _positive(random: Generator, shape: Shape) -> Array:
    return random.uniform(0.5, 1, shape)


def _dominant(random: Generator, shape: Shape) -> Array:
    """Return a matrix that can be factored without pivoting."""
    return _positive(random, shape) / shape[0] + 2 * np.eye(shape[0])


def nearby(random: Generator, shape: Shape) -> Array:
    """Return, in each row, the numbers of other rows, all different and at most 64 further on."""
    rows, count = shape
    reach = min(64, rows - 1)
    offsets = 1 + random.random((rows, reach)).argsort(axis=1)[:, :count]
    return (np.arange(rows)[:, None] + offsets) % rows


def _row_starts(random: Generator, shape: Shape) -> Array:
    return np.r_[0, random.integers(1, 17, shape[0] - 1).cumsum()]


def _columns(random: Generator, shape: Shape) -> Array:
    return random.integers(0, shape[0] // 16, shape)


@dataclass(frozen=True)
class Buffer:
    """An array argument, of C's `double` or `int`. All those of `double` are active."""

    extents: tuple[int | str, ...]
    """Each is a number, or an expression in `n`."""
    fill: Callable[[Generator, Shape], Array] = _positive
    is_integer: bool = False

    def shape(self, n: int) -> Shape:
        return tuple(eval(str(extent), {"n": n}) for extent in self.extents)

    def sample(self, random: Generator, n: int) -> Array:
        return self.fill(random, self.shape(n)).astype(np.intc if self.is_integer else np.float64)


Vector = Annotated[Array, Buffer(("n",))]
Matrix = Annotated[Array, Buffer(("n", "n"), _dominant)]
Grid = Annotated[Array, Buffer(("n", "n"))]
Cube = Annotated[Array, Buffer(("n", "n", "n"))]
Points = Annotated[Array, Buffer(("n", 3))]

# Compressed sparse rows, of 1 to 16 entries each.
RowStarts = Annotated[Array, Buffer(("n + 1",), _row_starts, is_integer=True)]
Columns = Annotated[Array, Buffer(("16 * n",), _columns, is_integer=True)]
Entries = Annotated[Array, Buffer(("16 * n",))]


@dataclass(frozen=True)
class Nest:
    function: Callable[..., None]
    n: int

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        _, *arrays = inspect.signature(self.function).parameters.values()
        return {array.name: array.annotation.__metadata__[0] for array in arrays}

    @cached_property
    def body(self) -> list[ast.stmt]:
        """The statements, without the docstring."""
        (definition,) = ast.parse(inspect.getsource(self.function)).body
        assert isinstance(definition, ast.FunctionDef)
        return definition.body[bool(ast.get_docstring(definition)) :]

    @cached_property
    def scalars(self) -> dict[str, bool]:
        """Whether each local variable is an integer, as one read from an array of them is."""
        found = {}
        for node in ast.walk(ast.Module(self.body, [])):
            match node:
                case ast.Assign([ast.Name(name)], ast.Subscript(ast.Name(array))):
                    found[name] = self.buffers[array].is_integer
                case ast.Assign([ast.Name(name)]):
                    found[name] = False
        return found

    def inputs(self, n: int) -> Arrays:
        """Return the same arrays every time."""
        random = np.random.default_rng(0)
        return tuple(buffer.sample(random, n) for buffer in self.buffers.values())


def nest(n: int) -> Callable[[Callable[..., None]], Nest]:
    return lambda function: Nest(function, n)


def subscripts(element: ast.Subscript) -> Sequence[ast.expr]:
    return element.slice.elts if isinstance(element.slice, ast.Tuple) else [element.slice]


def limits(arguments: Sequence[ast.expr]) -> Sequence[ast.expr]:
    """Return the start and the end of a `range`."""
    return arguments if len(arguments) == 2 else [ast.Constant(0), *arguments]


def unsupported(node: ast.AST) -> ValueError:
    return ValueError(f"a nest cannot have `{ast.unparse(node)}`")
