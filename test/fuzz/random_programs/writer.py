"""Writes MLIR, and beside each op a Python step that does the same without MLIR."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

FLOAT, INDEX, BOOL = "f64", "index", "i1"
FIXED, DYNAMIC = "memref<4xf64>", "memref<?xf64>"
STRIDED = "memref<?xf64, strided<[?], offset: ?>>"
MARGIN = 1e-3


class Unsuitable(Exception):
    """At these arguments, a failure of the program would prove nothing."""


def away_from_zero(x):
    if abs(x) < MARGIN:
        raise Unsuitable
    return float(x)


@dataclass(frozen=True)
class Value:
    """A float is at most about 1, an index is small and not negative, and no buffer is empty."""

    name: str
    type: str
    writable: bool = True
    depth: int = 0
    """A buffer lives at least as long as the enclosing block at this depth."""

    def __str__(self):
        return self.name

    @property
    def is_buffer(self):
        return self.type.startswith("memref")


def names(values):
    return ", ".join(map(str, values))


def kinds(values):
    return ", ".join(value.type for value in values)


def typed(values):
    return f"{names(values)} : {kinds(values)}" if values else ""


def declared(values):
    return ", ".join(f"{value}: {value.type}" for value in values)


def assigned(values):
    return f"{names(values)} = " if values else ""


@dataclass
class Block:
    values: list
    """What its statements may use."""
    depth: int
    in_parallel: bool = False
    is_function: bool = False
    lines: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    owned: list = field(default_factory=list)
    """The buffers to free at its end."""
    arguments: list = field(default_factory=list)
    yields: list = field(default_factory=list)

    def run(self, env, arguments=()):
        env.update(zip(map(str, self.arguments), arguments, strict=True))
        for step in self.steps:
            step(env)
        return read(env, self.yields)

    def text(self, terminator):
        return "\n".join(f"  {line}" for line in "\n".join([*self.lines, terminator]).splitlines())


def read(env, values):
    return [env[value.name] for value in values]


class Writer:
    def __init__(self, random, statements, size):
        self.random = random
        self.block = Block([], 0)
        self.symbols = []
        """The text of the globals and functions so far."""
        self.functions = []
        self.globals = {}
        self.tensor = random.choice(["tensor<3xf64>", "tensor<?xf64>"])
        self._statements = statements
        self._budget = size
        self._numbers = count()
        self._unused = set()

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def value(self, type_, writable=True):
        return Value(self.fresh("%v"), type_, writable, self.block.depth)

    def like(self, values):
        return [self.value(value.type, value.writable) for value in values]

    def emit(self, text, step):
        self.block.lines.append(text)
        self.block.steps.append(step)

    def define(self, results, text, compute):
        """Write an op with any number of results, which `compute` gets from the environment."""

        def step(env):
            env.update(zip(map(str, results), compute(env), strict=True))

        self.emit(assigned(results) + text, step)
        return results

    def op(self, type_, text, compute, *operands, like=None):
        """Write an op with one result. A view is `like` its base."""
        result = self.value(type_)
        result = replace(like, name=result.name, type=type_) if like else result
        return self.define([result], text, lambda env: [compute(*read(env, operands))])[0]

    def effect(self, text, compute, *operands):
        self.emit(text, lambda env: compute(*read(env, operands)))

    def constant(self, number):
        type_ = FLOAT if isinstance(number, float) else INDEX
        return self.op(type_, f"arith.constant {number} : {type_}", lambda: number)

    def offer(self, *values):
        """Let later statements use these values."""
        self.block.values += values
        self._unused.update(values)

    def choose(self, candidates):
        """Prefer the latest value that nothing has used, so that little of a program is dead."""
        unused = [value for value in candidates if value in self._unused]
        chosen = unused[-1] if unused and self.chance(0.75) else self.random.choice(candidates)
        self._unused.discard(chosen)
        return chosen

    def available(self, type_):
        return [value for value in self.block.values if value.type == type_]

    def unused(self, type_):
        return [value for value in self.available(type_) if value in self._unused]

    def buffers(self, writable=False):
        return [x for x in self.block.values if x.is_buffer and (x.writable or not writable)]

    @contextmanager
    def inside(self, arguments=(), parallel=False, function=False):
        """Write a new block. The iterations of a parallel one must not write what they share."""
        outer = self.block
        values = [] if function else outer.values
        values = [replace(x, writable=False) if parallel and x.is_buffer else x for x in values]
        self.block = Block(values, outer.depth + 1, parallel or outer.in_parallel, function)
        self.block.arguments = list(arguments)
        yield self.block
        for buffer in self.block.owned:
            self.effect(f"memref.dealloc {typed([buffer])}", lambda x: x.fill(float("nan")), buffer)
        self.block = outer

    def statements(self, least=1, most=3):
        """Write some statements: simple ones only, once the budget or the depth is used up."""
        for _ in range(self.random.randint(least, most)):
            self._budget -= 1
            may_nest = self._budget > 0 and self.block.depth < 5
            allowed = [x for x in self._statements if may_nest or not x.nests]
            self.random.choices(allowed, [x.weight for x in allowed])[0].write(self)

    def has_budget(self):
        return self._budget > 0


@dataclass(frozen=True)
class Statement:
    write: object
    weight: float
    nests: bool = False
