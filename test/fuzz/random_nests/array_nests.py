"""Programs of a few kernels over arrays, as a C front end emits them, and their checks.

A primal must have the bits of a run in Python, if its ops are correctly rounded and have no flags.
A derivative must match a complex step.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

import enzyme_mlir
from enzyme_mlir.passes.manager import run_pipeline
from random_nests import to_python
from random_nests.kernels import KERNELS
from random_nests.point import Point
from random_nests.to_mlir import SIZES, Emitter, Style, memref
from random_nests.tree import CHOICES, Assign, If, Op, fit_arrays, parts, walk, work
from random_nests.writer import Writer

_WORK, _ELEMENTS = 2e6, 2e5
"""The most that Python is to evaluate and hold for one call."""
_RANGES = [(0, 3), (1, 12), (8, 40), (40, 110), (4, 600)]
"""Those of the sizes, for each call."""


@dataclass(frozen=True)
class Request:
    is_reverse: bool
    width: int
    lanes: str
    is_alpha_active: bool
    is_expanded: bool
    """Whether `--enzyme-expand` comes before `compile`."""
    memory_budget: int | None


def _write(rng, size):
    """Return the statements of a program, its arrays, and the names of its kernels."""
    w = Writer(rng)
    kinds = rng.choices(list(KERNELS), list(KERNELS.values()), k=rng.choice([1, 1, 1, 2, 2, 3]))
    for kind in kinds[:size]:
        w.kernel(kind)
    arrays = fit_arrays(w.block)
    kernels, w.block, w.oddness = w.block, [], 0
    for array in arrays:
        for place in w.loops(*zip(array.extents)) if array.is_local else ():
            array[place] = 0.125
    return w.block + kernels, arrays, [kind.__name__ for kind in kinds[:size]]


class Case:
    def __init__(self, seed, size):
        rng = random.Random(f"style {seed}")
        self.seed = seed
        self.statements, self.variables, self.kernels = _write(random.Random(seed), size)
        self.arrays = [x for x in self.variables if x.rank and not x.is_local]
        nodes = [x for node, _ in walk(self.statements) for x in (node, *parts(node))]
        ops = {x.name for x in nodes if isinstance(x, Op)}
        is_smooth = ops.isdisjoint(CHOICES) and not any(isinstance(x, If) for x in nodes)
        self._choose_arrays(rng, {x.target.array for x in nodes if isinstance(x, Assign)})
        self.style = Style(
            real="f32" if rng.random() < 0.08 and is_smooth else "f64",
            flags=rng.choice([""] * 8 + [" fastmath<reassoc,contract>", " fastmath<fast>"]),
            affine=rng.choice([1, 1, 1, 0.7, 0, 0]),
            counts_in_i32=rng.random() < 0.25,
            has_allocas=rng.random() < 0.6,
            # Its operands may not overlap.
            has_linalg=not self.together and ("whole_arrays" in self.kernels or rng.random() < 0.2),
        )
        self.dtype = np.float32 if self.style.real == "f32" else np.float64
        is_rounded = ops.isdisjoint(["exp", "tanh"]) and not self.style.flags
        self.is_exact = is_rounded and self.dtype is np.float64
        is_reverse, has_time = rng.random() < 0.75, {"stencil", "iteration"} & set(self.kernels)
        is_tight = is_reverse and rng.random() < (0.5 if has_time else 0.12)
        self.request = Request(
            is_reverse=is_reverse,
            width=rng.choice([1] * 7 + [8, 8, 3, 4]),
            lanes=rng.choice(["innermost", "innermost", "apart" if self.together else "outermost"]),
            is_alpha_active=rng.random() < 0.5,
            is_expanded=rng.random() < (0.4 if self.together else 0.15),
            memory_budget=rng.choice([100, 4_000, 60_000]) if is_tight else None,
        )
        self.text = self._source(Emitter(rng, self.style).function(self.statements, self.variables))

    def _choose_arrays(self, rng, written):
        """Choose their activities and layouts, and those that overlap."""
        constant, odd = rng.choice([0, 0, 0.4]), rng.choice([0, 0, 0, 0, 0.3, 1])
        for x in self.arrays:
            x.is_active = x.limit is None and rng.random() >= constant / (1 + 3 * (x in written))
            if rng.random() < odd:
                x.layout = rng.choice(["padded", "padded", "strided", "flat"])
        reals = [x for x in self.arrays if x.limit is None]
        self.together = []
        if len(reals) > 1 and rng.random() < 0.25:
            self.together = rng.sample(reals, rng.choice([2, 2, len(reals)]))
        for x in self.together:
            x.is_active = True

    def _source(self, body):
        real, request = self.style.real, self.request
        wide = f"tensor<{request.width}x{real}>" if request.width > 1 else real
        primal = {f"%{x}": "index" for x in SIZES} | {"%alpha": real}
        operands, results, activities = dict(primal), [real], ["const"] * len(SIZES)
        active = "active" if request.is_reverse else "dup"
        activities.append(active if request.is_alpha_active else "const")
        if request.is_alpha_active and not request.is_reverse:
            operands["%alpha.shadow"] = wide
        for x in self.arrays:
            primal[f"%{x.name}"] = operands[f"%{x.name}"] = memref(x, real)
            activities.append("dup" if x.is_active else "const")
            if x.is_active:
                operands[f"%{x.name}.shadow"] = memref(x, real, request.width, request.lanes)
        if request.is_reverse:
            operands["%seed"] = wide
        if request.is_alpha_active or not request.is_reverse:
            results.append(wide)
        names, types = ", ".join(["%total", "%slope"][: len(results)]), ", ".join(results)
        signatures = [", ".join(map(": ".join, x.items())) for x in (primal, operands)]
        op = "autodiff" if request.is_reverse else "fwddiff"
        return f"""\
func.func @f({signatures[0]}) -> {real} {{
{body}
}}
func.func @derivative({signatures[1]}) -> ({types}) {{
  {names} = enzyme.{op} @f({", ".join(operands)}) {{
    activity = [{", ".join(f"#enzyme<activity enzyme_{x}>" for x in activities)}],
    ret_activity = [#enzyme<activity enzyme_{active}>], width = {request.width}
  }} : ({", ".join(operands.values())}) -> ({types})
  return {names} : {types}
}}
"""

    def __str__(self):
        notes = [", ".join(self.kernels), self.request, *to_python.lines(self.statements)]
        return "".join(f"// {x}\n" for x in notes) + self.text

    def _sizes(self, rng, least, most):
        sizes = {x: int(rng.integers(least, most + 1)) for x in "nmk"}
        if rng.random() < 0.25:
            sizes = dict.fromkeys(sizes, sizes["n"])
        sizes["w"] = int(rng.integers(least > 0, min(most, 7) + 1))
        sizes["steps"] = int(rng.integers(least > 0, min(most, 24) + 1))
        # Static sizes may be too large by themselves.
        for _ in range(200):
            elements = max((math.prod(x.shape(sizes)) for x in self.arrays), default=0)
            if work(self.statements, sizes) < _WORK and elements < _ELEMENTS:
                break
            name = str(rng.choice(list(sizes)))
            sizes[name] -= sizes[name] // 4
        return sizes

    def points(self):
        rng = np.random.default_rng(self.seed)
        arrays = [x for x in self.variables if x.rank]
        margin = 0 if self.request.width > 1 and self.request.lanes == "outermost" else 8
        for number, limits in enumerate(_RANGES):
            # Stand-alone code has both versions, and chooses as it runs.
            together = [] if self.request.is_expanded and number == 2 else self.together
            point = Point(arrays, self._sizes(rng, *limits), together, margin, rng)
            if point.evaluate(self.statements, self.dtype, self.request.is_alpha_active):
                yield point

    def check(self):
        module, budget = enzyme_mlir.parse(str(self)), self.request.memory_budget
        if self.request.is_expanded:
            options = f"{{memory-budget={budget}}}" if budget else ""
            run_pipeline(module.operation, [f"enzyme-expand{options}"])
        program = enzyme_mlir.compile(module, memory_budget=budget)
        for point in self.points():
            self.check_at(program, point)

    def check_at(self, program, point):
        self._call(program["f"], point, "the primal")
        check = self._check_gradient if self.request.is_reverse else self._check_tangents
        check(program["derivative"], point)

    def _close(self, got, wanted, message, scale=None):
        scale = np.max(np.abs(wanted), initial=1) if scale is None else scale
        tolerance = scale * (1e-4 if self.dtype is np.float32 else 1e-10)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=message)

    def _call(self, function, point, title, shadows=None, before=(), after=()):
        """Check what a call leaves in the primal's buffers. Return its second result, if any."""
        blocks = {x: block.copy() for x, block in point.inputs.items()}
        arguments = [*point.sizes.values(), point.alpha, *before]
        for x in self.arrays:
            holders = [blocks, shadows] if shadows and x.is_active else [blocks]
            arguments += [point.view(x, holder, x.layout == "flat") for holder in holders]
        results = function(*arguments, *after)
        total, slope = results if isinstance(results, tuple) else (results, 0)
        scale = 0 if self.is_exact else None
        for x, wanted in point.outputs.items():
            if not x.is_local:
                self._close(blocks[x], wanted, f"{title} is wrong in {x.name} {point}", scale)
        self._close(total, point.total, f"{title} returns a wrong total {point}", scale)
        return slope

    def _shadows(self, point, fill):
        """Return blocks with lanes in the request's layout, for the active arguments."""
        order = "F" if self.request.lanes == "innermost" else "C"
        blocks = [x for x in point.direction if x.is_active and not x.is_local]
        return {x: np.array(fill(x), self.dtype, order=order) for x in blocks}

    def _lanes(self, point, *shape):
        lanes = [self.request.width] if self.request.width > 1 else []
        return point.rng.uniform(-1, 1, (*lanes, *shape)).astype(self.dtype)[()]

    def _check_tangents(self, function, point):
        weights = self._lanes(point)
        shadows = self._shadows(point, lambda x: np.multiply.outer(weights, point.direction[x]))
        before = [weights] * self.request.is_alpha_active
        slope = self._call(function, point, "the tangent's primal", shadows, before)
        for x, shadow in shadows.items():
            wanted = np.multiply.outer(weights, point.tangents[x])
            self._close(shadow, wanted, f"the tangent of {x.name} is wrong {point}")
        self._close(slope, weights * point.total_tangent, f"the total's tangent is wrong {point}")

    def _check_gradient(self, function, point):
        seed = self._lanes(point)
        shadows = self._shadows(point, lambda x: self._lanes(point, point.lengths[x]))
        wanted = seed * point.total_tangent + sum(shadows[x] @ point.tangents[x] for x in shadows)
        slope = self._call(function, point, "the gradient's primal", shadows, after=[seed])
        got = slope + sum(shadows[x] @ point.direction[x] for x in shadows)
        scale = 1 + abs(point.total_tangent) + sum(map(np.linalg.norm, point.tangents.values()))
        self._close(got, wanted, f"the gradient is wrong {point}", scale)
