"""Every elementwise rule gives its derivative to a few units in the last place, wherever that is
representable, in both modes. ENZYME_RANGE_POINTS sets how many points each rule is tried at."""

import os
from functools import cache
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
import pytest
from range_references import REFERENCES, Points, mp

import enzyme_mlir
import enzyme_mlir.autodiff.rules
from enzyme_mlir.autodiff.expansions import libm
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.rules.elementwise import Partials

COUNT = int(os.environ.get("ENZYME_RANGE_POINTS", 150))
ULPS = 10
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


class Op(NamedTuple):
    name: str
    reference: str
    kinds: str
    """A letter for each operand and then the result: `x` for the type of the sweep, `r` for that
    of its parts, and `n` for an integer."""


def ops(prefix, **lists):
    """Each list, named by the kinds of its ops, holds `name` or `name=reference`."""
    pairs = [(x.split("="), kinds) for kinds, names in lists.items() for x in names.split()]
    return [Op(prefix + pair[0], pair[-1].replace("-", " "), kinds) for pair, kinds in pairs]


ANALYTIC = "rsqrt sqrt tan tanh log"
INVERSE = "acos acosh asin asinh atan atanh cosh sinh"
STOCK = f"{ANALYTIC} cos exp expm1=exp log1p sin"
ARITH = ops(
    "arith.",
    xx="negf=neg",
    xxx="addf=add subf=sub mulf=mul divf=div remf=rem maximumf=max maxnumf=max minimumf=min"
    " minnumf=min",
)
MATH = ops(
    "math.",
    xx=f"{STOCK} {INVERSE} absf=abs cbrt erf erfc exp2 log10 log2",
    xxx="atan2 copysign powf=pow",
    xnx="fpowi=powi",
    xxxx="clampf=clamp fma",
)
LLVM = ops("llvm.intr.", xx="exp10", xnx="ldexp powi")
LIBM = ops("", xx="exp10", xxx="fdim hypot", xnx="ldexp scalbn=ldexp")
COMPLEX = ops(
    "complex.",
    xx=f"{STOCK} conj neg sign",
    xr="abs angle im re",
    xxx="add atan2 div mul pow sub",
    xnx="powi",
    rrx="create",
)
EITHER_HLO = [
    *ops(
        "stablehlo.",
        xx=f"{ANALYTIC} cosine=cos exponential=exp exponential_minus_one=exp log_plus_one=log1p"
        " logistic negate=neg sine=sin",
        xr="abs",
        xxx="add atan2 divide=div multiply=mul power=pow subtract=sub",
    ),
    *ops("chlo.", xx=f"{INVERSE} square tan"),
]
REAL_HLO = [
    *ops(
        "stablehlo.",
        xx="cbrt",
        xxx="maximum=max minimum=min remainder=rem",
        xxxx="clamp=clamp-between",
    ),
    *ops("chlo.", xx="erf erf_inv erfc", xxx="next_after=first"),
]
SLOW_HLO = ops("chlo.", xx="bessel_i1e digamma lgamma", xxx="polygamma zeta")
COMPLEX_HLO = [
    *ops("stablehlo.", xx="sign", xr="imag=im real=re", rrx="complex=create"),
    *ops("chlo.", xx="conj"),
]
EXACT = """arith.extf arith.truncf arith.scaling_extf arith.scaling_truncf stablehlo.convert
    stablehlo.reduce_precision stablehlo.select stablehlo.fma""".split()
"""These pass a derivative on, or multiply it by an operand. No partial derivative is computed."""


def test_every_rule_has_a_reference():
    rules = {name: getattr(rule, "__self__", None) for name, rule in Forward.rules.items()}
    elementwise = {name for name, owner in rules.items() if isinstance(owner, Partials)}
    swept = ARITH + MATH + LLVM + LIBM + COMPLEX + EITHER_HLO + REAL_HLO + SLOW_HLO + COMPLEX_HLO
    assert not elementwise.union(libm.COMPOSITES).difference(EXACT, (x.name for x in swept))


def activities(names):
    return "[" + ", ".join(f"#enzyme<activity enzyme_{name}>" for name in names) + "]"


class Sweep:
    """One function that applies each op to operands of its own, and its derivatives."""

    def __init__(self, chosen, number_type, target="cpu", on_tensors=False):
        self.ops, self.target, self.on_tensors = chosen, target, on_tensors or target == "xla"
        self.element = number_type.removeprefix("complex ")
        self.is_complex = self.element != number_type
        self.operands = [(op, i) for op in chosen for i in range(len(op.kinds) - 1)]
        self.active = [
            (op, i)
            for op, i in self.operands
            if op.kinds[i] != "n" and (i or op.reference not in ("zeta", "polygamma"))
        ]

    def number_type(self, kind):
        if kind == "n":
            return "i32"
        return f"complex<{self.element}>" if kind == "x" and self.is_complex else self.element

    def types(self, kinds):
        extent = COUNT if self.target == "xla" else "?"
        shape = f"tensor<{extent}x{{}}>" if self.on_tensors else "{}"
        return ", ".join(shape.format(self.number_type(kind)) for kind in kinds)

    def function(self, name, given, returned, lines, results):
        arguments = ", ".join(f"{x}: {self.types(kind)}" for x, kind in given.items())
        kinds, visibility = self.types(returned), "" if name == "main" else "private"
        body = "\n".join([*lines, f"return {', '.join(results)} : {kinds}"])
        return f"func.func {visibility} @{name}({arguments}) -> ({kinds}) {{\n{body}\n}}\n"

    def source(self):
        """`@main` takes the operands, a seed for each, and one for each result. It returns the
        tangent that each active operand gives, and then their adjoints."""
        names = {key: f"%x{k}" for k, key in enumerate(self.operands)}
        given = {names[op, i]: op.kinds[i] for op, i in self.operands}
        outputs, lines, text = [op.kinds[-1] for op in self.ops], [], ""
        for k, op in enumerate(self.ops):
            operands = ", ".join(names[op, i] for i in range(len(op.kinds) - 1))
            type_ = f"({self.types(op.kinds[:-1])}) -> {self.types(op.kinds[-1])}"
            if "." in op.name:
                lines.append(f'%y{k} = "{op.name}"({operands}) : {type_}')
            else:
                callee = op.name + "f" * (self.element == "f32")
                text += f"func.func private @{callee}{type_}\n"
                lines.append(f"%y{k} = func.call @{callee}({operands}) : {type_}")
        text += self.function("f", given, outputs, lines, [f"%y{k}" for k in range(len(lines))])

        given |= {names[op, i] + "d": op.kinds[i] for op, i in self.active}
        given |= {f"%s{k}": kind for k, kind in enumerate(outputs)}

        def request(name, op, operands, activity, returns, results):
            hows = f"activity = {activities(activity)}, ret_activity = {activities(returns)}"
            type_ = f"({self.types(given[x] for x in operands)}) -> ({self.types(results)})"
            call = f"enzyme.{op} @f({', '.join(operands)}) {{{hows}}} : {type_}"
            return f"%{name}:{len(results)} = {call}"

        lines, tangents = [], {}
        for position in sorted({i for _, i in self.active}):
            varied = [key for key in self.active if key[1] == position]
            operands = [x for k, y in names.items() for x in [y, y + "d"][: 1 + (k in varied)]]
            activity = ["dup" if key in varied else "const" for key in names]
            returns = ["dupnoneed" if (x, position) in varied else "constnoneed" for x in self.ops]
            kinds = [op.kinds[-1] for op, _ in varied]
            lines.append(request(f"t{position}", "fwddiff", operands, activity, returns, kinds))
            tangents |= {key: f"%t{position}#{k}" for k, key in enumerate(varied)}
        operands = [*names.values(), *(f"%s{k}" for k in range(len(outputs)))]
        activity = ["active" if key in self.active else "const" for key in names]
        kinds, returns = [op.kinds[i] for op, i in self.active], ["activenoneed"] * len(outputs)
        lines.append(request("a", "autodiff", operands, activity, returns, kinds))
        results = [*map(tangents.get, self.active), *(f"%a#{k}" for k in range(len(kinds)))]
        returned = [*(op.kinds[-1] for op, _ in self.active), *kinds]
        return text + self.function("main", given, returned, lines, results)

    def array(self, values, kind):
        dtype = np.int32 if kind == "n" else DTYPES[self.element]
        is_complex = self.number_type(kind).startswith("complex")
        return values.astype(np.result_type(dtype, np.complex64) if is_complex else dtype)

    def seeds(self, kind):
        units = [1, 1j, -1, -1j] if self.number_type(kind).startswith("complex") else [1.0, -1.0]
        return np.resize(units, COUNT)

    def failures(self):
        known = {op: expected(op.reference, self.element, self.is_complex) for op in self.ops}
        main = enzyme_mlir.compile(self.source(), target=self.target)["main"]
        given = [
            *(self.array(known[op].points[i], op.kinds[i]) for op, i in self.operands),
            *(self.array(self.seeds(op.kinds[i]), op.kinds[i]) for op, i in self.active),
            *(self.array(self.seeds(op.kinds[-1]), op.kinds[-1]) for op in self.ops),
        ]
        if self.on_tensors:
            found = main(*given)
        else:
            found = list(map(np.array, zip(*map(main, *given), strict=True)))
        for k, (op, i) in enumerate(self.active):
            by_re, by_im = known[op].partials[i]
            change, seed = self.seeds(op.kinds[i]), self.seeds(op.kinds[-1])
            tangent = np.where(change.real, by_re, by_im)
            tangent = np.where(change.real + change.imag < 0, -tangent, tangent)
            adjoint = by_re.real * seed
            if self.is_complex:
                adjoint = (by_re.conj() * seed).real + 1j * (by_im.conj() * seed).real
                adjoint = adjoint if op.kinds[i] == "x" else adjoint.real
            modes = {"forward": (k, tangent), "reverse": (k + len(self.active), adjoint)}
            for mode, (position, wanted) in modes.items():
                got = found[position].astype(complex if self.is_complex else float)
                errors = self.errors(got, wanted, known[op], i)
                if errors[j := errors.argmax()] > ULPS:
                    point = ", ".join(repr(x[j].item()) for x in known[op].points)
                    yield (
                        f"{op.name}({point}), {mode}, operand {i}: {got[j]} for {wanted[j]},"
                        f" {errors[j]:.3g} ulps, and {(errors > ULPS).sum() - 1} more"
                    )

    def errors(self, got, wanted, known, position):
        """Return the errors in units of the last place, and 0 where nothing is promised."""
        info = ml_dtypes.finfo(DTYPES[self.element])
        largest, tiny, eps = float(info.max), float(info.tiny), float(info.eps)
        by_re, by_im = known.partials[position]
        size = np.maximum(*(np.maximum(abs(x.real), abs(x.imag)) for x in (by_re, by_im)))
        slack = np.maximum(1, known.slack * min(1, 2**-23 / eps))  # Narrow types compute in f32.
        is_promised = ~np.isnan(size) & (slack < 1 / eps / 64)
        if self.is_complex:
            is_promised &= size < largest / 2
        else:
            got, wanted = (np.clip(x.real, -largest, largest) for x in (got, wanted))
        unit = np.exp2(np.floor(np.log2(np.clip(size, tiny, largest)))) * eps * slack
        if self.target == "xla" and self.element != "f16":
            unit = np.maximum(unit, tiny)
            for x in known.points:
                is_promised &= abs(x.real) + abs(x.imag) <= largest
            for part in (abs(y) for x in known.points for y in (x.real, x.imag)):
                is_promised &= (part == 0) | (part >= tiny)
        assert is_promised.sum() > COUNT / 8
        return np.where(is_promised, np.nan_to_num(abs(got - wanted) / unit, nan=np.inf), 0)


class Expected(NamedTuple):
    points: list
    partials: np.ndarray
    """By operand, by its real and imaginary part, and by point. NaN where there is none."""
    slack: np.ndarray


@cache
def expected(name, element, is_complex):
    reference, drawn = REFERENCES[name], Points(DTYPES[element], COUNT, is_complex)
    points = [drawn.rounded(x) if i == 0 else x for i, x in enumerate(reference.points(drawn))]
    partials, slack = np.full((len(points), 2, COUNT), np.nan, complex), np.ones(COUNT)
    for j in range(COUNT):
        point = [mp.convert(x[j].item()) for x in points]
        try:
            slopes = reference.partials(*point)
        except (ZeroDivisionError, ValueError):  # At a pole.
            continue
        slack[j] = reference.slack(*point) if reference.slack else 1
        for i, slope in enumerate(slopes):
            if slope is not None and (is_complex or not isinstance(slope, mp.mpc)):
                partials[i, :, j] = slope if isinstance(slope, tuple) else (slope, 1j * slope)
    return Expected(points, partials, slack)


WITH_KERNELS = [x for x in MATH if x.reference in "cos cosh erf exp pow sin sinh tanh".split()]
SWEEPS = {
    **{x: Sweep(ARITH + MATH + LLVM, x) for x in ("f16", "bf16")},
    **{x: Sweep(ARITH + MATH + LLVM + LIBM, x) for x in ("f32", "f64")},
    **{x: Sweep(COMPLEX, x) for x in ("complex f32", "complex f64")},
    **{f"{x} vectors": Sweep(WITH_KERNELS, x, on_tensors=True) for x in ("f32", "f64")},
    **{f"{x} XLA": Sweep(EITHER_HLO + REAL_HLO, x, "xla") for x in ("f16", "bf16")},
    **{f"{x} XLA": Sweep(EITHER_HLO + REAL_HLO + SLOW_HLO, x, "xla") for x in ("f32", "f64")},
    **{
        f"{x} XLA": Sweep(EITHER_HLO + COMPLEX_HLO, x, "xla")
        for x in ("complex f32", "complex f64")
    },
}


@pytest.fixture
def quick_xla():
    """XLA still simplifies the algebra, which is what could spoil a formula."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.usefixtures("quick_xla")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.jax] * x.endswith("XLA")) for x in SWEEPS]
)
def test_the_whole_range(name):
    with np.errstate(all="ignore"):
        failures = list(SWEEPS[name].failures())
    assert not failures, "\n".join(failures)
