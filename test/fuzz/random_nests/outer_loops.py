"""Long loops whose iterations are often independent, and sometimes only seem to be."""

import cmath
import random
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import enzyme_mlir

MATRIX, VECTOR = "memref<?x?xf64>", "memref<?xf64>"
BUFFERS = {"x": MATRIX, "w": MATRIX, "t": VECTOR, "out": VECTOR, "s": VECTOR}
"""`x` is n by d, `w` is k by d, `t` and `out` have n elements, and the scratch `s` has d."""


class Writer:
    def __init__(self, rng, size):
        self.rng, self.budget, self.count = rng, size, 0
        self.mlir, self.python, self.depth = [], [], 1
        self.floats, self.indices = ["a"], {"n": [], "k": ["c0"], "d": ["c0"]}
        self.has_scratch, self.writes = False, rng.random() < 0.3

    def emit(self, mlir, python):
        self.mlir.append("  " * self.depth + mlir)
        self.python.append("  " * self.depth + python)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def define(self, mlir, python):
        name = self.name()
        self.emit(f"%{name} = {mlir}", f"{name} = {python}")
        return name

    @contextmanager
    def block(self):
        outer = list(self.floats), {k: list(v) for k, v in self.indices.items()}
        self.depth += 1
        self.emit("", "pass")
        yield
        self.depth -= 1
        self.floats, self.indices = outer

    def number(self):
        return self.rng.choice(self.floats[-4:] if self.rng.random() < 0.7 else self.floats)

    def index(self, extent):
        if self.rng.random() < 0.88:
            return self.indices[extent][-1]
        return self.define(f"arith.remui %i, %{extent} : index", f"i % {extent}")

    def binary(self, op, a, b, flags=""):
        python = {"addf": "{} + {}", "subf": "{} - {}", "mulf": "{} * {}"}
        python["maximumf"] = "max({}, {}, key=real)"
        return self.define(f"arith.{op} %{a}, %{b} {flags} : f64", python[op].format(a, b))

    def load(self, buffer, *indices):
        place = f"%{buffer}[{', '.join('%' + x for x in indices)}] : {BUFFERS[buffer]}"
        return self.define(f"memref.load {place}", f"{buffer}[{']['.join(indices)}]")

    def store(self, value, buffer, index):
        self.emit(
            f"memref.store %{value}, %{buffer}[%{index}] : {VECTOR}", f"{buffer}[{index}] = {value}"
        )

    def term(self):
        axes = self.rng.choice(["xnd", "xnd", "wkd", "wkd", "tn", *["sd"] * 2 * self.has_scratch])
        loaded = self.load(axes[0], *map(self.index, axes[1:]))
        value = self.binary(
            self.rng.choice(["addf", "subf", "mulf", "maximumf"]), loaded, self.number()
        )
        if self.rng.random() < 0.4:
            value = self.define(f"math.tanh %{value} : f64", f"tanh({value})")
        return self.binary("mulf", value, "half")

    def statements(self, least=0):
        """Write some statements, and return a number that depends on them all."""
        total = self.term()
        for _ in range(self.rng.randint(least, 2)):
            self.floats.append(total)
            if self.budget > 0 and self.depth < 6:
                self.budget -= 1
                kinds = [self.loop] * 4 + [
                    self.branch,
                    self.branch,
                    self.repeat,
                    self.write,
                    self.write,
                ]
                total = self.binary("addf", total, self.rng.choice(kinds)())
        return total

    def write(self):
        value = self.term()
        if self.writes and self.rng.random() < 0.5:
            index = self.rng.choice(["i", "i", "i", "c0", "next"])
            if self.rng.random() < 0.5:
                old = self.load("out", self.rng.choice([index, index, index, "i"]))
                value = self.binary("addf", old, value, self.rng.choice(["", "fastmath<reassoc>"]))
            self.store(value, "out", index)
        elif self.has_scratch:
            self.store(value, "s", self.index("d"))
        return "half"

    def loop(self, start=None):
        extent, result, counter, carry = (
            self.rng.choice("ddk"),
            self.name(),
            self.name(),
            self.name(),
        )
        upper = self.index(extent) if self.rng.random() < 0.15 else extent
        init = start or self.number()
        self.emit("", f"{result} = {init}")
        head = f"%{result} = scf.for %{counter} = %c0 to %{upper} step %c1"
        self.emit(
            f"{head} iter_args(%{carry} = %{init}) -> f64 {{", f"for {counter} in range({upper}):"
        )
        with self.block():
            self.emit("", f"{carry} = {result}")
            self.indices[extent].append(counter)
            op = "addf" if start else self.rng.choice(["addf", "subf", "maximumf"])
            value = self.binary(op, carry, self.statements())
            self.emit(f"scf.yield %{value} : f64 }}", f"{result} = {value}")
        return result if start else self.define(f"math.tanh %{result} : f64", f"tanh({result})")

    def branch(self):
        a, result = self.rng.choice([self.term(), self.load("w", "c0", "c0")]), self.name()
        test = self.define(f"arith.cmpf ogt, %{a}, %bar : f64", f"real({a}) > bar")
        self.emit(f"%{result} = scf.if %{test} -> f64 {{", f"if {test}:")
        for is_first in (True, False):
            with self.block():
                kind = self.rng.choice([self.statements, self.statements, self.number, self.square])
                value = kind()
                self.emit(f"scf.yield %{value} : f64", f"{result} = {value}")
            self.emit(*(("} else {", "else:") if is_first else ("}", "")))
        return result

    def square(self):
        return self.binary("mulf", self.number(), self.number())

    def repeat(self):
        """Halve a number until it is small."""
        start, result, now, then = self.term(), self.name(), self.name(), self.name()
        self.emit(
            f"""%{result} = scf.while (%{now} = %{start}) : (f64) -> f64 {{
              %{now}c = arith.cmpf ogt, %{now}, %bar : f64
              scf.condition(%{now}c) %{now} : f64
            }} do {{ ^bb0(%{then}: f64):
              %{then}h = arith.mulf %{then}, %half : f64
              scf.yield %{then}h : f64 }}""",
            f"{result} = halved({start})",
        )
        return result

    def iteration(self):
        rng = self.rng
        self.indices["n"].append("i")
        self.emit("%after = arith.addi %i, %c1 : index", "")
        self.emit("%next = arith.remui %after, %n : index", "next = (i + 1) % n")
        if rng.random() < 0.6:
            # From the second element on, the buffer only looks like scratch.
            first, j = rng.choice(["c0"] * 5 + ["c1"]), self.name()
            self.emit(
                f"scf.for %{j} = %{first} to %d step %c1 {{", f"for {j} in range({first}, d):"
            )
            with self.block():
                self.indices["d"].append(j)
                self.has_scratch = rng.random() < 0.1
                self.store(self.term(), "s", j)
            self.emit("}", "")
            self.has_scratch = True
        if rng.random() < 0.1:
            # The feedback is weak, or hundreds of iterations would magnify rounding errors.
            weak = self.binary("mulf", self.binary("mulf", "total", "bar"), "bar")
            self.floats.append(self.define(f"math.tanh %{weak} : f64", f"tanh({weak})"))
        self.floats.append(self.loop())
        value = self.statements(1)
        if rng.random() < 0.2:
            total = self.binary("addf", self.loop("total"), value)
        else:
            total = self.binary(rng.choice(["addf", "addf", "subf"]), "total", value)
        other = self.binary(rng.choice(["addf"] * 4 + ["maximumf"]), "other", self.number())
        self.emit(f"scf.yield %{total}, %{other} : f64, f64", f"total, other = {total}, {other}")


_MLIR = """
func.func @f(%x: {M}, %w: {M}, %t: {V}, %out: {V}, %a: f64) -> f64 {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %half = arith.constant 0.5 : f64
  %bar = arith.constant 0.1 : f64
  %n = memref.dim %x, %c0 : {M}
  %d = memref.dim %x, %c1 : {M}
  %k = memref.dim %w, %c0 : {M}
  %s = memref.alloc(%d) : {V}
  linalg.fill ins(%a : f64) outs(%s : {V})
  %r:2 = scf.for %i = %{lower} to %n step %{step} iter_args(%total = %a, %other = %half)
      -> (f64, f64) {{
{body}
  }}
  %kept = {kept}
  memref.dealloc %s : {V}
  %both = arith.{join} %r#0, %r#1 : f64
  %y = arith.addf %both, %kept : f64
  return %y : f64
}}
func.func @gradient(%x: {M}, %dx: {DM}, %w: {M}, %dw: {DM}, %t: {V}, %dt: {DV},
                    %out: {V}, %dout: {DV}, %a: f64, %seed: {D}) -> (f64, {D}) {{
  %r:2 = enzyme.autodiff @f(%x, %dx, %w, %dw, %t, %dt, %out, %dout, %a, %seed) {{
    activity = [{dup}, {dup}, {dup}, {dup}, #enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_active>], width = {width}
  }} : ({M}, {DM}, {M}, {DM}, {V}, {DV}, {V}, {DV}, f64, {D}) -> (f64, {D})
  return %r#0, %r#1 : f64, {D}
}}
"""
_PYTHON = """
def real(x):
  return x.real
def halved(x):
  return halved(x / 2) if x.real > bar else x
c0, c1, c2, half, bar = 0, 1, 2, 0.5, 0.1
def f(x, w, t, out, a):
 n, d, k = len(x), len(x[0]), len(w)
 s, total, other = [a] * d, a, half
 for i in range({lower}, n, {step}):
{body}
 return total {join} other + {kept}
"""


@dataclass
class Case:
    text: str
    python: str
    seed: int
    width: int

    def __str__(self):
        return self.text

    def evaluate(self, args):
        """Return the result, and `out` after the call."""
        scope = {"tanh": cmath.tanh}
        exec(self.python, scope)
        lists = [np.asarray(x, complex).tolist() for x in args]
        return scope["f"](*lists), np.array(lists[3])

    def check(self):
        rng = np.random.default_rng(self.seed)
        program = enzyme_mlir.compile(self.text)
        for n in (5, int(rng.integers(64, 260))):
            k, d = rng.integers(1, 5, 2)
            shapes = [(n, d), (k, d), (n,), (n,), ()]
            self.check_at(program, [rng.uniform(-1, 1, shape) for shape in shapes], rng)

    def check_at(self, program, args, rng):
        def close(got, wanted, message):
            np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-9, err_msg=message)

        directions = [rng.uniform(-1, 1, x.shape) for x in args]
        y, out = self.evaluate([x + 1e-30j * v for x, v in zip(args, directions, strict=True)])
        *buffers, a = [x.copy() for x in args]
        close(program["f"](*buffers, float(a)), y.real, "the primal is wrong")
        close(buffers[3], out.real, "the primal's buffer is wrong")

        lanes = (self.width,) if self.width > 1 else ()
        *buffers, a = [x.copy() for x in args]
        seed, shadows = rng.uniform(-1, 1, lanes), [np.zeros(lanes + x.shape) for x in buffers]
        shadows[3] = rng.uniform(-1, 1, shadows[3].shape)
        wanted = (seed * y.imag + shadows[3] @ out.imag) * 1e30
        paired = [x for pair in zip(buffers, shadows, strict=True) for x in pair]
        again, da = program["gradient"](*paired, float(a), seed if lanes else float(seed))
        close(again, y.real, "the primal of the gradient is wrong")
        pairs = zip([*shadows, da], directions, strict=True)
        close(sum(np.tensordot(x, v, v.ndim) for x, v in pairs), wanted, "the gradient is wrong")


def generate(seed, size=10):
    rng = random.Random(seed)
    w = Writer(rng, rng.randint(1, size))
    w.iteration()
    width = rng.choice([1, 1, 1, 1, 3])
    lanes = f"{width}x" * (width > 1)
    bounds = {"lower": rng.choice(["c0", "c0", "c1"]), "step": rng.choice(["c1"] * 4 + ["c2"])}
    join = rng.choice([("addf", "+"), ("addf", "+"), ("mulf", "*")])
    kept = ("arith.constant 0.0 : f64", "0")
    if rng.random() < 0.1:
        kept = (f"memref.load %s[%c0] : {VECTOR}", "s[0]")
    text = _MLIR.format(
        M=MATRIX,
        V=VECTOR,
        DM=f"memref<{lanes}?x?xf64>",
        DV=f"memref<{lanes}?xf64>",
        D=f"tensor<{lanes}f64>" if lanes else "f64",
        dup="#enzyme<activity enzyme_dup>",
        body="\n".join(line for line in w.mlir if line.strip()),
        width=width,
        join=join[0],
        kept=kept[0],
        **bounds,
    )
    python = _PYTHON.format(body="\n".join(w.python), join=join[1], kept=kept[1], **bounds)
    return Case(text, python, seed, width)
