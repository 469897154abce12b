"""A program of loops over arrays. Python's operators build its subscripts and expressions."""

import math
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Affine:
    """Sizes and induction variables with their coefficients. The name "" stands for 1."""

    terms: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(x):
        if isinstance(x, Affine):
            return x
        terms = x if isinstance(x, dict) else {x: 1} if isinstance(x, str) else {"": x}
        return Affine(tuple(sorted(((k, c) for k, c in terms.items() if c), reverse=True)))

    @property
    def names(self):
        return [name for name, _ in self.terms if name]

    def __add__(self, other):
        terms = Counter(dict(self.terms))
        terms.update(dict(Affine.of(other).terms))
        return Affine.of(terms)

    def __mul__(self, factor):
        return Affine.of({name: factor * c for name, c in self.terms})

    def __sub__(self, other):
        return self + Affine.of(other) * -1

    __radd__, __rmul__ = __add__, __mul__

    def at(self, values):
        return sum(c * (values[name] if name else 1) for name, c in self.terms)

    def spell(self, variable=str):
        def term(name, c):
            return str(c) if not name else variable(name) + f" * {c}" * (c != 1)

        text = "".join(f" {'-+'[c > 0]} {term(name, abs(c))}" for name, c in self.terms)
        return text[3:] if text.startswith(" +") else f"0{text}"

    def greatest(self, scopes):
        """Return a bound in the sizes alone, given the enclosing loops from the outside in."""
        bound = self
        for scope in reversed(scopes):
            c = dict(bound.terms).get(scope.name, 0)
            end = scope.uppers[0] - 1 if c > 0 else scope.lowers[0]
            bound += (end - scope.name) * c
        return bound


def _covering(forms):
    """Return a form that is at least 0 and each of `forms`, whatever the sizes."""
    most = Counter()
    for form in forms:
        most |= Counter(dict(form.terms))
    return Affine.of(most)


def _operators(name):
    return lambda x, y: Op(name, [x, y]), lambda x, y: Op(name, [y, x])


class Expression:
    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __truediv__, __rtruediv__ = _operators("/")


@dataclass(eq=False)
class Op(Expression):
    name: str
    """A sign, a function of `math`, or one of `CHOICES`."""
    operands: list["Expression | float"]


CHOICES = ("min", "max", "minimumf", "maximumf")
"""The first two compare and select, as C does."""


@dataclass(eq=False)
class Element(Expression):
    array: "Array"
    subscripts: list[Affine]


@dataclass(eq=False)
class Array:
    """One of rank 0 is a scalar variable. Assigning to an element writes a statement."""

    name: str
    rank: int
    writer: object = field(repr=False)
    limit: Affine | None = None
    """An array of indices has integers from 0 to this."""
    is_local: bool = False
    is_dominant: bool = False
    """Whether its diagonal is far from 0."""
    layout: str = "identity"
    is_active: bool = True
    origin: list[Affine] = field(default_factory=list)
    """What was added to all its subscripts, so that none is negative."""
    extents: list[Affine] = field(default_factory=list)

    def __getitem__(self, key):
        return Element(self, list(map(Affine.of, key if isinstance(key, tuple | list) else [key])))

    def __setitem__(self, key, value):
        self.writer.block.append(Assign(self[key], value))

    def shape(self, sizes):
        return [extent.at(sizes) for extent in self.extents]


@dataclass(eq=False)
class Assign:
    target: Element
    value: Expression | float


@dataclass(eq=False)
class For:
    """From the greatest of `lowers` to the least of `uppers`."""

    name: str
    lowers: list[Affine]
    uppers: list[Affine]
    step: int = 1
    body: list = field(default_factory=list)


@dataclass(eq=False)
class Let:
    """Name an element of an array of indices, within `body`."""

    name: str
    element: Element
    body: list = field(default_factory=list)
    lowers = (Affine(),)

    @property
    def uppers(self):
        return [self.element.array.limit + 1]


@dataclass(eq=False)
class If:
    """`less < greater`, between two affine forms or two expressions."""

    less: Affine | Expression | float
    greater: Affine | Expression | float
    body: list = field(default_factory=list)
    otherwise: list = field(default_factory=list)


def parts(node):
    """Yield the elements and ops that a statement or an expression has, outside its blocks."""
    match node:
        case Element():
            yield node
        case Op(_, operands):
            yield node
            for operand in operands:
                yield from parts(operand)
        case Assign(x, y) | If(x, y):
            yield from (*parts(x), *parts(y))
        case Let(_, element):
            yield element


def walk(block, scopes=()):
    """Yield each statement with the loops and `Let`s around it."""
    for node in block:
        yield node, scopes
        if isinstance(node, If):
            yield from walk(node.body + node.otherwise, scopes)
        elif not isinstance(node, Assign):
            yield from walk(node.body, (*scopes, node))


def as_generic(loop):
    """Return the loops and the statement of a nest, if `linalg.generic` on whole arrays says it."""
    nodes = [node for node, _ in walk([loop])]
    *loops, statement = nodes
    if not all(isinstance(x, For) and len(x.body) == 1 for x in loops):
        return None
    if any((x.lowers, len(x.uppers), x.step) != ([Affine()], 1, 1) for x in loops):
        return None
    trips, target = {Affine.of(x.name): x.uppers[0] for x in loops}, statement.target
    elements = [x for x in parts(statement) if isinstance(x, Element) and x.array.name != "alpha"]
    axes = [pair for x in elements for pair in zip(x.subscripts, x.array.extents, strict=True)]
    names = {x.name for x in loops}
    is_generic = (
        all(x.subscripts and x.array.layout != "flat" for x in elements)
        and all(x.subscripts == target.subscripts for x in elements if x.array is target.array)
        and len(trips.keys() & target.subscripts) == target.array.rank
        and trips.keys() <= {index for index, _ in axes}
        and all(trips.get(index, extent) == extent for index, extent in axes)
        and all(name in names and c > 0 for index, _ in axes for name, c in index.terms)
    )
    return (loops, statement) if is_generic else None


def fit_arrays(block):
    """Give each array the least origin and extents that hold its accesses. Return the arrays."""
    uses = {}
    for node, scopes in walk(block):
        for x in parts(node):
            if isinstance(x, Element):
                uses.setdefault(x.array, {})[x, scopes] = None
    for array, found in uses.items():
        for axis in range(array.rank):
            shift = _covering((x.subscripts[axis] * -1).greatest(around) for x, around in found)
            for x in dict.fromkeys(x for x, _ in found):
                x.subscripts[axis] += shift
            array.origin.append(shift)
            ends = (x.subscripts[axis].greatest(around) + 1 for x, around in found)
            array.extents.append(_covering(ends))
    return list(uses)


def work(block, sizes):
    """Estimate how many elements and ops a run evaluates."""
    total = 0
    for node, scopes in walk(block):
        values, runs = dict(sizes), 1
        for scope in scopes:
            lower = max(x.at(values) for x in scope.lowers)
            upper = min(x.at(values) for x in scope.uppers)
            values[scope.name] = (lower + upper) / 2
            if isinstance(scope, For):
                runs *= max(1, math.ceil((upper - lower) / scope.step))
        total += runs * len(list(parts(node)))
    return total
