"""`jax.jit` of each formulation in the problem's JAX file."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import numpy as np

from benchmarks.case import Inputs
from benchmarks.cells import Job, Run, Shapes, Variants
from benchmarks.problems import EVERY_CASE

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)


def on_device(inputs: Inputs) -> list[jax.Array]:
    return jax.block_until_ready([jax.device_put(x) for x in inputs if isinstance(x, np.ndarray)])


def jitted(function: Callable[..., Any], arrays: list[jax.Array]) -> Run:
    """Return a call that waits for its results. They all come at once, so the first will do."""
    compiled = jax.jit(lambda *arguments: jax.tree.leaves(function(*arguments)))

    def run() -> list[jax.Array]:
        results = compiled(*arrays)
        results[0].block_until_ready()
        return results

    return run


def variants(job: Job, shapes: Shapes) -> Variants:
    case = EVERY_CASE[job.case]
    inputs = case.inputs(**case.sizes[job.size])
    arrays, counts = on_device(inputs), [x for x in inputs if isinstance(x, int)]
    formulations = import_module(f"benchmarks.problems.{case.problem}_jax").FORMULATIONS
    jitted(jax.grad(jax.numpy.sin), on_device((np.zeros(()),)))()

    def build(function: Callable[..., Any]) -> Run:
        return jitted(lambda *traced: function(*traced, *counts), arrays)

    return {name: partial(build, f) for name, f in formulations[case.task(job.role).entry].items()}
