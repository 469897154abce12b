"""A load is repeated in the reverse sweep only if nothing overwrites its element in between.
Otherwise the element is taped, and only once if it is read often.

Each nest is a Python function. On complex arrays it gives derivatives, and traced it gives MLIR.
"""

import re
from unittest import mock

import numpy as np
import pytest
from asking import ask, reverse
from llvm_effort import unoptimised
from numpy.testing import assert_allclose

import enzyme_mlir
from enzyme_mlir.ir import remarks
from enzyme_mlir.passes import pipelines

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

    def __ne__(self, other):
        return self.new(f"arith.cmpi ne, {self.name}, {other.name} : index", False)

    def __iter__(self):
        """A loop over a condition is a branch."""
        self.lines.append(f"scf.if {self.name} {{")
        yield
        self.lines.append("}")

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
    return f"func.func private @{name}(%a: {M}, %b: {M}){attributes} {{\n{ops}\nreturn\n}}\n"


def when(condition):
    return range(condition) if isinstance(condition, bool) else condition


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


def burgers(a, b, n, loop):
    """A stencil, whose loads share a snapshot at each step."""
    for _ in loop(0, 2):
        for i in loop(1, n - 1):
            for j in loop(1, n - 1):
                b[i, j] = a[i, j] * a[i, j + 1] - a[i - 1, j] * a[i + 1, j - 1]
        for i in loop(1, n - 1):
            for j in loop(1, n - 1):
                a[i, j] = b[i, j]


def reflections(a, b, n, loop):
    """As in Levinson's recursion, two loops read a growing row in opposite directions."""
    for k in loop(1, n):
        for i in loop(0, k):
            b[0, i] = a[0, i] * a[1, i]
        for i in loop(0, k):
            b[1, i] = a[0, k - i - 1] * a[2, i]
        for i in loop(0, k):
            a[0, i] = b[0, i] + b[1, i]


def tridiagonal(a, b, n, loop):
    """Quotients are stored, and read by two loops, before the next system overwrites them."""
    for c in loop(1, n):
        for i in loop(1, n):
            b[0, i] = a[c, i] / (b[0, i - 1] + 1.0)
        for i in loop(1, n):
            b[c, n - i - 1] -= b[0, n - i] * a[c, i]


def flat(a, b, n, loop):
    """The first row holds a matrix, whose rows are `n - 3` apart."""
    for _ in loop(0, n):
        for i in loop(0, 2):
            for j in loop(0, 2):
                b[i, j] += a[0, i * (n - 3) + j] * a[1, j]
    a[0, 0] = b[0, 0]


def banded(a, b, n, loop):
    """A box around the band would be mostly empty."""
    for _ in loop(0, n):
        for i in loop(0, n - 1):
            for j in loop(i, i + 2):
                b[i, j] += a[i, j] * a[i, j]
    a[0, 0] = b[0, 0]


def tetrahedron(a, b, n, loop):
    for i in loop(0, n):
        for j in loop(i, n):
            for k in loop(i + 1, j):
                a[i, j] = a[i, j] * b[j, k]


def gauss_jordan(a, b, n, loop):
    for k in loop(0, n):
        for i in loop(0, n):
            for _ in when(i != k):
                factor = a[i, k] / a[k, k]
                for j in loop(k + 1, n):
                    a[i, j] -= factor * a[k, j]


def never_run(a, b, n, loop):
    """The bounds inside a loop without iterations may be anything."""
    for _ in loop(n, N):
        for k in loop(0, n * 2**25 * 2**25):
            b[0, 0] += a[0, k] * a[0, k]
    a[0, 0] = b[0, 0]


def roots(a, b, n, loop):
    for i in loop(0, n):
        for j in loop(0, n):
            a[i, j] = np.sqrt(a[i, j])


def crossed(a, b, n, loop):
    for i in loop(1, n):
        b[i - 1, 0] = a[i, 0] * a[i, 0]


NESTS = [elimination, cholesky, substitution, wavefront, overwritten_later, repeated]
NESTS += [triangular_product, squared_back, correlation, mixed_product]
NESTS += [burgers, reflections, tridiagonal, flat, banded, tetrahedron, never_run, roots]
NESTS += [gauss_jordan]
CALL = f"func.call @callee(%a, %b) : ({M}, {M}) -> ()\n"
BRANCH = f"""%c0 = arith.constant 0 : index
%rows = memref.dim %a, %c0 : {M}
%any = arith.cmpi ne, %rows, %c0 : index
scf.if %any {{\n{body(squared_back)}\n}}"""
CASES = {
    **{nest.__name__: (nest, body(nest)) for nest in NESTS},
    "called": (elimination, CALL),
    "called_twice": (twice, 2 * CALL),
    "checkpointed": (cholesky, body(cholesky, CHECKPOINTED)),
    "in_branch": (squared_back, BRANCH),
}
CALLEE = function("callee", body(elimination), " attributes {no_inline}")


@pytest.fixture(scope="module")
def compiled():
    """Return the gradients, and what the remarks say of the tape of each case.

    Threads would double the time to compile, and these sizes would not use them.
    """
    source, owners = CALLEE, []
    for name, (_, ops) in CASES.items():
        owners += ["callee"] * (source.count("\n") - len(owners))
        source += function(name, ops)
        source = ask(source, "autodiff", "dup dup", callee=name, name=f"d{name}")
        owners += [name] * (source.count("\n") - len(owners))
    sequential = [x for x in pipelines.TO_LOOPS if x != "enzyme-parallelize-loops"]
    with unoptimised(), mock.patch.object(pipelines, "TO_LOOPS", sequential):
        with remarks.collecting() as found:
            program = enzyme_mlir.compile(source)
        tapes = {name: set() for name in owners}
        for position, message in found:
            if tape := re.match(r"taped f64 .n an? \w* ?(snapshot|tape|stack)(.*?), 8 by", message):
                loops = len(re.findall(r"\d+", tape[2]))
                tapes[owners[position.line - 1]].add(f"{tape[1]} {loops}")
        yield program, tapes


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
def test_the_gradient_agrees_with_a_complex_step(compiled, name):
    check(CASES[name][0], compiled[0][f"d{name}"])


def test_arguments_that_overlap_are_not_told_apart():
    """Each row is read before `i` comes to it, and is then overwritten under its other name."""
    with unoptimised():
        check(crossed, reverse(function("f", body(crossed)), "dup dup"), is_aliased=True)


def test_the_greatest_integer_may_stand_for_no_limit():
    source = f"""func.func private @f(%a: {M}, %limit: index) {{
      affine.for %i = 0 to 40 {{
        affine.for %j = 0 to min affine_map<(i)[s] -> (i, s)>(%i)[%limit] {{
          %x = affine.load %a[0, %j + 2] : {M}
          %y = affine.load %a[1, %i] : {M}
          %sum = math.fma %x, %x, %y : f64
          affine.store %sum, %a[1, %i] : {M}
        }}
      }}
      %last = affine.load %a[1, 0] : {M}
      affine.store %last, %a[0, 2] : {M}
      return
    }}"""
    a, da = np.ones((2, 42)), np.repeat([[0.0], [1.0]], 42, axis=1)
    with unoptimised():
        reverse(source, "dup const")(a, da, 2**63 - 1)
    assert da[0].tolist() == [0, 0, *range(78, -1, -2)]


TAPES = {
    "elimination": {"tape 2"},
    "cholesky": {"tape 2"},
    "callee": {"stack 2"},
    "repeated": {"tape 2", "tape 3", "snapshot 1"},
    "triangular_product": {"snapshot 0"},
    "squared_back": {"snapshot 0"},
    "correlation": {"snapshot 0"},
    "burgers": {"snapshot 1"},
    "reflections": {"snapshot 1"},
    "tridiagonal": {"snapshot 1"},
    "flat": {"snapshot 0"},
    "banded": {"tape 3"},
    "tetrahedron": {"tape 3"},
    "gauss_jordan": {"snapshot 1"},
    "roots": set(),
}
"""How the floats of a case are saved, and for how many loops."""


@pytest.mark.parametrize("name", TAPES)
def test_each_value_is_taped_at_most_once(compiled, name):
    assert compiled[1][name] == TAPES[name]
