"""The gradients of three convolutions of linalg, for the input and for the filter, each alone.

The filter has a static shape. The batch and the sides of the images are run-time values.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.case import Array, Case, Inputs, Size, Task

_MLIR = """\
!x = tensor<{x}x{real}>
!w = tensor<{w}x{real}>
!y = tensor<{y}x{real}>

func.func @primal(%x: !x, %w: !w, %like: !y) -> !y {{
  %zero = arith.constant 0.0 : {real}
  %zeros = linalg.fill ins(%zero : {real}) outs(%like : !y) -> !y
  %y = linalg.{op} ins(%x, %w : !x, !w) outs(%zeros : !y) -> !y
  return %y : !y
}}

func.func @{entry}(%x: !x, %w: !w, %seed: !y) -> {result} {{
  %gradient = enzyme.autodiff @primal(%x, %w, %seed, %seed) {{
    activity = [#enzyme<activity enzyme_{activities[0]}>, #enzyme<activity enzyme_{activities[1]}>,
                #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  }} : (!x, !w, !y, !y) -> {result}
  return %gradient : {result}
}}
"""
OPERANDS = ("input", "filter")
REALS = {"f64": np.float64, "f32": np.float32}


@dataclass(frozen=True)
class Convolution:
    op: str
    axes: tuple[str, str, str]
    """Those of the input, the filter and the output: n images, c channels and f features."""
    filter: Size
    size: Size

    def _shapes(self, side: int | str, n: int | str = 1) -> list[list[int | str]]:
        taps = self.filter["h"]
        padded = side + taps - 1 if isinstance(side, int) else side
        extents = [{"h": x, "w": x, "n": n} for x in (padded, taps, side)]
        return [
            [{**self.filter, **own}[axis] for axis in axes]
            for axes, own in zip(self.axes, extents, strict=True)
        ]

    def source(self, operand: str, real: str) -> str:
        x, w, y = ("x".join(map(str, shape)) for shape in self._shapes("?", "?"))
        activities = ["active" if x == operand else "const" for x in OPERANDS]
        entry, result = f"{self.op}_{operand}", "!x" if operand == "input" else "!w"
        return _MLIR.format(
            x=x, w=w, y=y, real=real, op=self.op, entry=entry, result=result, activities=activities
        )

    def inputs(self, real: str, **size: int) -> Inputs:
        """Return the input, the filter and the seed."""
        normal = np.random.default_rng(0).standard_normal
        return tuple(normal(shape, REALS[real]) for shape in self._shapes(**size))

    def taps(self, seed: Array) -> list[tuple[tuple[slice | int, ...], ...]]:
        """Return, for each tap, where its window is in the input and where it is in the filter."""
        side, count = seed.shape[self.axes[2].index("h")], self.filter["h"]
        places = [
            ({"h": slice(i, i + side), "w": slice(j, j + side)}, {"h": i, "w": j})
            for i, j in np.ndindex(count, count)
        ]
        return [
            tuple(
                tuple(at.get(axis, slice(None)) for axis in axes)
                for at, axes in zip(place, self.axes, strict=False)
            )
            for place in places
        ]

    @property
    def tap_axes(self) -> tuple[str, str, str]:
        """Those of a window, a tap and the output."""
        return self.axes[0], self.axes[1].replace("hw", ""), self.axes[2]

    def primal(self, x: Array, w: Array, seed: Array) -> Array:
        product = partial(np.einsum, "{},{}->{}".format(*self.tap_axes), optimize=True)
        return sum(product(x[window], w[tap]) for window, tap in self.taps(seed))

    def gradient(self, operand: str, x: Array, w: Array, seed: Array) -> Array:
        dx, dw, axes = np.zeros_like(x), np.zeros_like(w), self.tap_axes
        for window, tap in self.taps(seed):
            dx[window] += np.einsum("{2},{1}->{0}".format(*axes), seed, w[tap], optimize=True)
            dw[tap] = np.einsum("{2},{0}->{1}".format(*axes), seed, x[window], optimize=True)
        return dx if operand == "input" else dw

    def case(self, operand: str, real: str) -> Case:
        source = partial(self.source, operand, real)
        return Case(
            name=f"{self.op}-{operand}-{real}",
            problem="convolutions",
            inputs=partial(self.inputs, real),
            sizes={"tiny": {"side": 5, "n": 2}, "large": self.size},
            primal=Task(source, "primal", self.primal),
            derivative=Task(source, f"{self.op}_{operand}", partial(self.gradient, operand)),
        )


_LAYER = {"h": 3, "c": 32, "f": 64}, {"side": 32, "n": 8}
CONVOLUTIONS = (
    Convolution("conv_2d", ("hw", "hw", "hw"), {"h": 5}, {"side": 512}),
    Convolution("conv_2d_nhwc_hwcf", ("nhwc", "hwcf", "nhwf"), *_LAYER),
    Convolution("conv_2d_nchw_fchw", ("nchw", "fchw", "nfhw"), *_LAYER),
)
_CASES = [x.case(operand, real) for real in REALS for x in CONVOLUTIONS for operand in OPERANDS]
CASES = {case.name: case for case in _CASES}
