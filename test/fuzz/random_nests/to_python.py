"""A tree as Python. On complex numbers, the real parts have the bits of a run on real ones."""

import cmath
import math

from random_nests.tree import Affine, Assign, Element, For, If, Let, Op

STEP = 1e-200
"""So small that the product of two imaginary parts is 0."""

FUNCTIONS = {
    "sqrt": lambda x: complex(root := math.sqrt(x.real), x.imag / (2 * root)),
    "exp": cmath.exp,
    "tanh": cmath.tanh,
    "min_": lambda x, y: x if x.real < y.real else y,
    "max_": lambda x, y: x if x.real > y.real else y,
    "minimumf": lambda x, y: x if x.real <= y.real else y,
    "maximumf": lambda x, y: x if x.real >= y.real else y,
}


def subscripted(element):
    return f"{element.array.name}[{', '.join(x.spell() for x in element.subscripts)}]"


def lines(block, place=subscripted):
    """Yield the lines of `block`, in which `place` spells each element of an array."""

    def spell(node):
        match node:
            case Affine():
                return node.spell()
            case Element(array):
                return place(node) if array.rank else array.name
            case Op("+" | "-" | "*" | "/" as sign, [x, y]):
                return f"({spell(x)} {sign} {spell(y)})"
            case Op(name, operands):
                return f"{name}{'_' * (name not in FUNCTIONS)}({', '.join(map(spell, operands))})"
        return repr(node)

    def bound(function, forms):
        return spell(forms[0]) if len(forms) == 1 else f"{function}({', '.join(map(spell, forms))})"

    def indented(block):
        return (f"  {line}" for line in lines(block, place))

    for node in block:
        match node:
            case Assign(target, value):
                yield f"{spell(target)} = {spell(value)}"
            case For(name, lowers, uppers, step, body):
                lower, upper = bound("max", lowers), bound("min", uppers)
                yield f"for {name} in range({lower}, {upper}, {step}):"
                yield from indented(body)
            case Let(name, element, body):
                yield f"{name} = {spell(element)}"
                yield from lines(body, place)
            case If(less, greater, body, otherwise):
                yield f"if ({spell(less)}).real < ({spell(greater)}).real:"
                yield from indented(body)
                yield from ("else:", *indented(otherwise)) if otherwise else ()
