"""A load is repeated in the reverse sweep only if nothing overwrites its element in between.

Each nest is a Python function. On complex arrays it gives derivatives, and traced it gives MLIR.
"""

import re

import numpy as np
import pytest
from asking import ask, expanded, reverse
from llvm_effort import unoptimised
from numpy.testing import assert_allclose

import enzyme_mlir
from enzyme_mlir.ir import remarks

M, N = "memref<?x?xf64>", 5
CHECKPOINTED = "{enzyme.enable_checkpointing = true}"


class Traced:
    """An index, a number or a matrix, whose operators append ops to `lines`."""

    def __init__(self, lines, name, is_index=False):
        self.lines, self.name, self.is_index = lines, name, is_index

    def new(self, op, is_index):
        self.lines.append(f"%v{len(self.lines)} = {op}")
        return Traced(self.lines, f"%v{len(self.lines) - 1}", is_index)

    def operand(self, x):
        if isinstance(x, Traced):
            return x.name
        return self.new(f"arith.constant {x} : {'index' if isinstance(x, int) else 'f64'}", 0).name

    def binary(self, name, other):
        name, kind = (f"{name}i", "index") if self.is_index else (f"{name}f", "f64")
        return self.new(f"arith.{name} {self.name}, {self.operand(other)} : {kind}", self.is_index)

    def __add__(self, other):
        return self.binary("add", other)

    def __sub__(self, other):
        return self.binary("sub", other)

    def __mul__(self, other):
        return self.binary("mul", other)

    def __truediv__(self, other):
        return self.binary("div", other)

    def sqrt(self):
        return self.new(f"math.sqrt {self.name} : f64", False)

    def place(self, indices):
        return f"{self.name}[{', '.join(map(self.operand, indices))}] : {M}"

    def __getitem__(self, indices):
        return self.new(f"memref.load {self.place(indices)}", False)

    def __setitem__(self, indices, value):
        self.lines.append(f"memref.store {value.name}, {self.place(indices)}")


def body(nest, mark=""):
    """Return the ops of `nest` on `%a` and `%b`. The outermost loops get `mark`."""
    lines, depth = ["%c1 = arith.constant 1 : index", f"%n = memref.dim %a, %c1 : {M}"], []
    a, b, n = Traced(lines, "%a"), Traced(lines, "%b"), Traced(lines, "%n", True)

    def loop(lower, upper):
        bounds = f"{n.operand(lower)} to {n.operand(upper)} step %c1"
        depth.append(f"%i{len(lines)}")
        lines.append(f"scf.for {depth[-1]} = {bounds} {{")
        yield Traced(lines, depth[-1], True)
        depth.pop()
        lines.append("}" if depth else f"}} {mark}")

    nest(a, b, n, loop)
    return "\n".join(lines)


def function(name, ops, attributes=""):
    return f"func.func @{name}(%a: {M}, %b: {M}){attributes} {{\n{ops}\nreturn\n}}\n"


def elimination(a, b, n, loop):
    for k in loop(0, n):
        for i in loop(k + 1, n):
            a[i, k] /= a[k, k]
            for j in loop(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]


def cholesky(a, b, n, loop):
    for i in loop(0, n):
        for j in loop(0, i):
            for k in loop(0, j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in loop(0, i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = np.sqrt(a[i, i])


def substitution(a, b, n, loop):
    for i in loop(0, n):
        for j in loop(0, n):
            for k in loop(0, i):
                b[i, j] -= a[i, k] * b[k, j]


def wavefront(a, b, n, loop):
    """The upper and left neighbours are final, and the lower one is not."""
    for i in loop(1, n - 1):
        for j in loop(1, n):
            a[i, j] = a[i - 1, j] * a[i, j - 1] + a[i + 1, j] * a[i + 1, j]


def overwritten_later(a, b, n, loop):
    """The second nest overwrites only the diagonal of what the first has read."""
    substitution(a, b, n, loop)
    for i in loop(0, n):
        b[i, i] = a[i, i] * b[i, i]


def repeated(a, b, n, loop):
    for _ in loop(0, 2):
        elimination(a, b, n, loop)


def twice(a, b, n, loop):
    elimination(a, b, n, loop)
    elimination(a, b, n, loop)


def triangular_product(a, b, n, loop):
    """Each element of `b` is read only before its row is updated."""
    for i in loop(0, n):
        for j in loop(0, n):
            for k in loop(i + 1, n):
                b[i, j] += a[k, i] * b[k, j]


def squared_back(a, b, n, loop):
    """A product, whose operand a second nest overwrites."""
    for i in loop(0, n):
        for j in loop(0, n):
            for k in loop(0, n):
                b[i, j] += a[i, k] * a[k, j]
    for i in loop(0, n):
        for j in loop(0, n):
            a[i, j] = b[i, j]


def correlation(a, b, n, loop):
    """Each element is updated from those to its right."""
    for i in loop(0, n):
        for j in loop(0, n):
            for k in loop(1, n - j):
                a[i, j] += b[0, k] * a[i, j + k]


def mixed_product(a, b, n, loop):
    """Some elements of `b` are read before their update, and some after."""
    for i in loop(0, n):
        for j in loop(0, n):
            for k in loop(0, n):
                b[i, j] += a[k, i] * b[k, j] * 0.1


def crossed(a, b, n, loop):
    for i in loop(1, n):
        b[i - 1, 0] = a[i, 0] * a[i, 0]


NESTS = [elimination, cholesky, substitution, wavefront, overwritten_later, repeated]
NESTS += [triangular_product, squared_back, correlation, mixed_product]
CALL = f"func.call @callee(%a, %b) : ({M}, {M}) -> ()\n"
CASES = {
    **{nest.__name__: (nest, body(nest)) for nest in NESTS},
    "called": (elimination, CALL),
    "called_twice": (twice, 2 * CALL),
    "checkpointed": (cholesky, body(cholesky, CHECKPOINTED)),
}
CALLEE = function("callee", body(elimination), " attributes {no_inline}")


@pytest.fixture(scope="module")
def gradients():
    source = CALLEE
    for name, (_, ops) in CASES.items():
        source = ask(
            source + function(name, ops), "autodiff", "dup dup", callee=name, name=f"d{name}"
        )
    with unoptimised():
        yield enzyme_mlir.compile(source)


def check(nest, gradient, is_aliased=False):
    """Compare with a complex step, along one direction."""
    a, b, da, db, va, vb = np.random.default_rng(0).uniform(0.1, 0.5, (6, N, N))
    a, b = a + 2 * np.eye(N), b + 2 * np.eye(N)
    x, y = a + 1e-30j * va, b + 1e-30j * vb
    if is_aliased:
        y, b, db, vb = x, a, da, va
    nest(x, y, N, range)
    wanted = np.vdot(da, x.imag) + np.vdot(db, y.imag)
    gradient(a, da, b, db)
    assert_allclose([a, b], [x.real, y.real])
    assert_allclose(np.vdot(da, va) + np.vdot(db, vb), 1e30 * wanted, rtol=1e-11)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_agrees_with_a_complex_step(gradients, name):
    check(CASES[name][0], gradients[f"d{name}"])


def test_arguments_that_overlap_are_not_told_apart():
    """Each row is read before `i` comes to it, and is then overwritten under its other name."""
    with unoptimised():
        check(crossed, reverse(function("f", body(crossed)), "dup dup"), is_aliased=True)


@pytest.mark.parametrize(
    ("name", "depths"),
    [("elimination", {2}), ("cholesky", {1, 2}), ("called", {2}), ("repeated", {3, 4})],
)
def test_what_survives_is_not_taped(name, depths):
    """The remarks tell for how many loops each value is saved."""
    with remarks.collecting() as found:
        expanded(ask(CALLEE + function("f", CASES[name][1]), "autodiff", "dup dup"))
    loops = [re.search(r"^taped f64 .*? at lines? (.*?), 8 bytes", x.message) for x in found]
    assert {len(re.findall(r"\d+", x[1])) for x in loops if x} == depths


@pytest.mark.parametrize("name", ["triangular_product", "squared_back", "correlation"])
def test_what_is_read_as_it_came_is_copied_once(name):
    with remarks.collecting() as found:
        enzyme_mlir.compile(ask(function("f", CASES[name][1]), "autodiff", "dup dup"))
    taped = [x.message.partition(":")[0] for x in found if x.message.startswith("taped")]
    assert taped == ["taped the whole buffer, once"]


def test_an_argument_is_not_copied_for_each_of_many_calls():
    """They might each work on a part of it, and at the same time."""
    source = ask(function("f", body(correlation)), "autodiff", "dup dup", name="gradient")
    source += f"""func.func @many(%a: {M}, %da: {M}, %b: {M}, %db: {M}, %n: index) {{
      affine.for %i = 0 to %n {{
        func.call @gradient(%a, %da, %b, %db) : ({M}, {M}, {M}, {M}) -> ()
      }}
      return
    }}"""
    with remarks.collecting() as found:
        enzyme_mlir.compile(source)
    assert not any("whole buffer" in x.message for x in found)


def test_an_argument_is_not_copied_for_a_row_that_the_caller_picks():
    def one_row(a, b, n, loop):
        for _ in loop(0, n):
            for j in loop(0, n):
                for k in loop(0, n):
                    b[j, k] += a[n - 1, k] * a[n - 1, j]
        a[n - 1, 0] = b[0, 0]

    with remarks.collecting() as found:
        enzyme_mlir.compile(ask(function("f", body(one_row)), "autodiff", "dup dup"))
    assert not any("whole buffer" in x.message for x in found)
