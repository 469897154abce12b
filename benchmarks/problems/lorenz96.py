"""The Jacobian of the Lorenz-96 example, at width 8 and at other widths."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.case import PROBLEMS, Array, Case, Inputs, Task, mlir_file
from benchmarks.problems import complex_step

STATES, FORCING, STEP = 8, 8.0, 1e-4
MODES = {"forward": "fwddiff", "reverse": "autodiff"}
WIDTHS = (3, 28, 64)

_EXAMPLE = (PROBLEMS.parents[1] / "examples" / "lorenz96.mlir").read_text
_NEXT, _PREVIOUS, _SECOND = ((np.arange(STATES) + shift) % STATES for shift in (1, -1, -2))
_REQUEST = """
!shadow = memref<{width}x8xf64>
!state = memref<8xf64>
func.func @wide(%x0: !state, %dx0: !shadow, %x: !state, %dx: !shadow, %steps: index) {{
  enzyme.{op} @lorenz96(%x0, %dx0, %x, %dx, %steps) {{
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>,
                #enzyme<activity enzyme_const>],
    ret_activity = [], width = {width}
  }} : (!state, !shadow, !state, !shadow, index) -> ()
  return
}}
"""


def inputs(steps: int) -> Inputs:
    return FORCING + np.sin(np.arange(STATES)), steps


def _rates(x: Array) -> Array:
    return (x[..., _NEXT] - x[..., _SECOND]) * x[..., _PREVIOUS] - x + FORCING


def primal(x: Array, steps: int) -> Array:
    for _ in range(steps):
        k1 = _rates(x)
        k2 = _rates(x + STEP / 2 * k1)
        k3 = _rates(x + STEP / 2 * k2)
        k4 = _rates(x + STEP * k3)
        x = x + STEP / 6 * (k1 + 2 * (k2 + k3) + k4)
    return x


@cache
def _jacobian(x0: tuple[float, ...], steps: int) -> Array:
    return complex_step.jacobian(partial(primal, steps=steps), np.array(x0))


def _call_primal(function: Callable[..., Any], x0: Array, steps: int) -> Array:
    x = np.empty(STATES)
    function(x0, x, steps)
    return x


def _derivative(mode: str, source: Callable[[], str], entry: str, seeds: Array) -> Task:
    """The product of the Jacobian with each row of `seeds`: J s forward, and s J in reverse."""

    def reference(x0: Array, steps: int) -> Array:
        jacobian = _jacobian(tuple(x0), steps)
        return seeds @ (jacobian.T if mode == "forward" else jacobian)

    def call(function: Callable[..., Any], x0: Array, steps: int) -> Array:
        given, products = seeds.copy(), np.zeros(seeds.shape)
        dx0, dx = (given, products) if mode == "forward" else (products, given)
        function(x0, dx0, np.empty(STATES), dx, steps)
        return products

    return Task(source, entry, reference, call)


def wide(mode: str, width: int) -> Task:
    """The derivative in `width` random directions."""
    request = _REQUEST.format(op=MODES[mode], width=width)
    seeds = np.random.default_rng(0).standard_normal((width, STATES))
    return _derivative(mode, lambda: _EXAMPLE() + request, "wide", seeds)


def _case(mode: str) -> Case:
    return Case(
        name=f"lorenz96-{mode}",
        problem="lorenz96",
        inputs=inputs,
        sizes={"tiny": {"steps": 50}, "small": {"steps": 1_000}, "large": {"steps": 10_000}},
        primal=Task(_EXAMPLE, "lorenz96", primal, _call_primal),
        derivative=_derivative(mode, _EXAMPLE, f"{mode}8", np.eye(STATES)),
    )


FORWARD, REVERSE = map(_case, MODES)
BY_HAND = replace(
    FORWARD,
    name="lorenz96-by-hand",
    derivative=replace(
        FORWARD.derivative,
        source=mlir_file("lorenz96_by_hand"),
        entry="by_hand",
        call=lambda *arguments: FORWARD.derivative.call(*arguments).T,
    ),
)
AT_WIDTH = {
    (mode, width): replace(FORWARD, name=f"lorenz96-{mode}-{width}", derivative=wide(mode, width))
    for mode in MODES
    for width in WIDTHS
}
