"""Random loop nests around an access, with a run in Python that tells if it is in bounds."""

import itertools
import operator
import random

ARGUMENTS = ("%n", "%k", "%rows", "%length")
"""Two free integers, and the extents of the two buffers."""


def signed(number, bits=64):
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def unsigned(number):
    return number % (1 << 64)


def truncated(a, b):
    return abs(a) // b * (1 if a >= 0 else -1)


BINARY = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "minsi": min,
    "maxsi": max,
    "minui": lambda a, b: min(unsigned(a), unsigned(b)),
    "maxui": lambda a, b: max(unsigned(a), unsigned(b)),
    "andi": operator.and_,
}
DIVISIONS = {
    "divsi": truncated,
    "remsi": lambda a, b: a - b * truncated(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "divui": lambda a, b: unsigned(a) // b,
    "remui": lambda a, b: unsigned(a) % b,
}
ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
PREDICATES = {"eq": operator.eq, "ne": operator.ne}
PREDICATES |= {f"s{name}": order for name, order in ORDERS.items()}
PREDICATES |= {f"u{x}": lambda a, b, f=f: f(unsigned(a), unsigned(b)) for x, f in ORDERS.items()}


class TooLong(Exception):
    """The arguments make a loop run for too long."""


class Nest:
    """Each value is a name. Its meaning is a function of the arguments and induction variables."""

    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        self.meanings = {name: operator.itemgetter(name) for name in ARGUMENTS}
        self.names = (f"%v{number}" for number in itertools.count())
        self.run = self.block([], self.random.randint(1, 3))
        body = "\n".join(self.lines)
        self.text = f"""
        func.func @f{seed}(%n: index, %k: index, %x: memref<?xindex>, %y: memref<?xindex>) {{
          %c0 = arith.constant 0 : index
          %rows = memref.dim %x, %c0 : memref<?xindex>
          %length = memref.dim %y, %c0 : memref<?xindex>
          {body}
          return
        }}"""

    def fits(self, *arguments):
        """Whether the access stays in bounds."""
        return self.run(dict(zip(ARGUMENTS, arguments, strict=True)))

    def define(self, text, function, *operands):
        self.lines.append(f"{(name := next(self.names))} = {text}")
        parts = [self.meanings[operand] for operand in operands]
        self.meanings[name] = lambda env: signed(function(*(part(env) for part in parts)))
        return name

    def constant(self, *choices):
        number = self.random.choice(choices)
        return self.define(f"arith.constant {number} : index", lambda: number)

    def binary(self, name, a, b):
        return self.define(f"arith.{name} {a}, {b} : index", (BINARY | DIVISIONS)[name], a, b)

    def integer(self, inductions, size):
        choose, kind = self.random.choice, self.random.random()
        if size <= 0 or kind < 0.1:
            name = choose([*inductions * 4, *ARGUMENTS, None])
            return name or self.constant(-1, 0, 0, 1, 2)
        a = self.integer(inductions, size - 1)
        if kind < 0.35:
            return self.binary(choose(["addi", "subi", "muli"]), a, self.constant(1, 1, 2, 3))
        if kind < 0.7:
            name = choose([*BINARY, "addi", "subi", "minsi"])
            return self.binary(name, a, self.integer(inductions, size - 1))
        if kind < 0.85:
            divisor = self.binary("maxsi", self.integer([], 0), self.constant(1, 2, 4))
            return self.binary(choose([*DIVISIONS]), a, choose([divisor, self.constant(2, 3)]))
        if kind < 0.9:
            bits, back = choose([3, 32]), choose(["index_cast", "index_castui"])
            narrow = self.define(f"arith.index_cast {a} : index to i{bits}", int, a)
            wrap = (lambda x: x % (1 << bits)) if "ui" in back else lambda x: signed(x, bits)
            return self.define(f"arith.{back} {narrow} : i{bits} to index", wrap, narrow)
        test, b = self.condition(inductions), self.integer(inductions, size - 1)
        text = f"arith.select {test}, {a}, {b} : index"
        return self.define(text, lambda c, x, y: x if c else y, test, a, b)

    def condition(self, inductions):
        if self.random.random() < 0.25:
            name, function = self.random.choice([("andi", operator.and_), ("ori", operator.or_)])
            a, b = self.condition(inductions), self.condition(inductions)
            return self.define(f"arith.{name} {a}, {b} : i1", function, a, b)
        name = self.random.choice([*PREDICATES])
        a, b = self.integer(inductions, 1), self.integer(inductions, 0)
        return self.define(f"arith.cmpi {name}, {a}, {b} : index", PREDICATES[name], a, b)

    def block(self, inductions, depth):
        if not depth:
            return self.access(inductions)
        if inductions and self.random.random() < 0.4:
            return self.branch(inductions, depth)
        lower = self.integer(inductions, 1) if self.random.random() < 0.3 else self.constant(0, 1)
        upper, step = self.integer(inductions, self.random.randint(0, 1)), self.constant(1, 1, 2, 3)
        self.meanings[name] = operator.itemgetter(name := next(self.names))
        self.lines.append(f"scf.for {name} = {lower} to {upper} step {step} {{")
        body = self.block([*inductions, name], depth - 1)
        self.lines.append("}")

        def run(env):
            values = range(*(self.meanings[bound](env) for bound in (lower, upper, step)))
            if values.stop - values.start > 100:
                raise TooLong
            return all([body({**env, name: value}) for value in values])  # noqa: C419

        return run

    def branch(self, inductions, depth):
        test, side = self.condition(inductions), self.random.random() < 0.7
        self.lines.append(f"scf.if {test} {{" if side else f"scf.if {test} {{}} else {{")
        body = self.block(inductions, depth - 1)
        self.lines.append("}")
        return lambda env: bool(self.meanings[test](env)) != side or body(env)

    def access(self, inductions):
        index = self.integer(inductions, self.random.randint(0, 2))
        buffer, extent = self.random.choice([("%x", "%rows"), ("%y", "%length")])
        self.lines.append(f"{next(self.names)} = memref.load {buffer}[{index}] : memref<?xindex>")
        return lambda env: 0 <= self.meanings[index](env) < env[extent]
