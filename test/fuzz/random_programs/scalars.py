"""Numbers, indices and conditions."""

import math
import operator

from random_programs.writer import BOOL, FLOAT, INDEX, Statement, Unsuitable, away_from_zero

_FUNCTIONS = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
    "arith.maximumf": lambda a, b: a if away_from_zero(a - b) > 0 else b,
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.remui": operator.mod,
    "arith.minui": min,
    "math.absf": lambda a: abs(away_from_zero(a)),
    "math.cos": math.cos,
    "math.exp": math.exp,
    "math.sin": math.sin,
    "math.sqrt": math.sqrt,
    "math.tanh": math.tanh,
}


def apply(w, name, *operands):
    """Write a scalar op. An operand may be a Python number."""
    operands = [w.constant(x) if isinstance(x, (int, float)) else x for x in operands]
    type_ = operands[0].type

    def compute(*numbers):
        if max(map(abs, numbers)) > 100:
            raise Unsuitable
        return _FUNCTIONS[name](*numbers)

    return w.op(type_, f"{name} {', '.join(map(str, operands))} : {type_}", compute, *operands)


def fraction(w):
    return round(w.random.choice([-1, 1]) * w.random.uniform(0.1, 0.9), 3)


def number(w):
    found = w.available(FLOAT)
    return w.choose(found) if found and w.chance(0.93) else w.constant(fraction(w))


def index(w):
    found = w.available(INDEX)
    return w.choose(found) if found and w.chance(0.8) else w.constant(w.random.randint(0, 4))


def small(w, limit):
    """Return an index below `limit`."""
    return apply(w, "arith.remui", index(w), limit)


def condition(w):
    if w.chance(0.5):
        a, b = number(w), w.constant(round(fraction(w) / 2, 4))
        text = f"arith.cmpf ogt, {a}, {b} : f64"
        return w.op(BOOL, text, lambda x, y: away_from_zero(x - y) > 0, a, b)
    return less(w, small(w, 3), w.constant(w.random.randint(1, 2)))


def less(w, a, b):
    return w.op(BOOL, f"arith.cmpi slt, {a}, {b} : index", operator.lt, a, b)


def select(w, a, b, like=None):
    chosen = condition(w)
    text = f"arith.select {chosen}, {a}, {b} : {a.type}"
    return w.op(a.type, text, lambda c, x, y: x if c else y, chosen, a, b, like=like)


def mix(w, a, b):
    """Return a smooth function of both that is no larger than 1."""
    match w.random.randrange(6):
        case 0:
            return apply(w, "arith.mulf", a, b)
        case 1:
            return apply(w, "arith.mulf", apply(w, "arith.addf", a, b), 0.5)
        case 2:
            return apply(w, "math.sin", apply(w, "arith.subf", a, apply(w, "arith.mulf", b, 0.7)))
        case 3:
            return apply(
                w, "arith.divf", a, apply(w, "arith.addf", apply(w, "arith.mulf", b, b), 1.0)
            )
        case 4:
            return apply(w, "math.cos", apply(w, "arith.addf", apply(w, "arith.mulf", a, b), 0.9))
    return apply(w, "math.tanh", apply(w, "arith.addf", apply(w, "arith.mulf", a, b), a))


def summary(w):
    """Return a number that depends on those that nothing has used yet."""
    total = number(w)
    for _ in range(2):
        if unused := w.unused(FLOAT):
            total = mix(w, total, w.choose(unused))
    return total


def _complex_product(w, a, b):
    z = w.op("complex<f64>", f"complex.create {a}, {b} : complex<f64>", complex, a, b)
    square = w.op(z.type, f"complex.mul {z}, {z} : {z.type}", lambda x: x * x, z)
    return w.op(FLOAT, f"complex.re {square} : {z.type}", lambda x: x.real, square)


def _arithmetic(w):
    a, b = number(w), number(w)
    match w.random.randrange(12):
        case 0:
            w.offer(select(w, a, b))
        case 1:
            w.offer(apply(w, "arith.maximumf", a, apply(w, "arith.mulf", b, fraction(w))))
        case 2:
            w.offer(apply(w, "math.exp", apply(w, "arith.subf", mix(w, a, b), 1.0)))
        case 3:
            w.offer(apply(w, "math.absf", a))
        case 4:
            w.offer(_complex_product(w, a, b))
        case _:
            w.offer(mix(w, a, b))


def _truncated(x):
    away_from_zero(x - round(x))
    return int(x)


def _indexing(w):
    if w.chance(0.5):
        w.offer(apply(w, "arith.remui", apply(w, "arith.addi", index(w), index(w)), 5))
        return
    x = apply(w, "arith.addf", apply(w, "math.sin", number(w)), 1.4)
    whole = w.op("i32", f"arith.fptosi {x} : f64 to i32", _truncated, x)
    w.offer(w.op(INDEX, f"arith.index_cast {whole} : i32 to index", int, whole))


STATEMENTS = [Statement(_arithmetic, 5), Statement(_indexing, 1)]
