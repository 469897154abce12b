"""Wraps a kernel in requests, and compares what they compute with JAX."""

from collections.abc import Callable, Sequence

import numpy as np

import enzyme_mlir
from enzyme_mlir import nn

WIDTH = 7


def is_float_buffer(type_: str) -> bool:
    return type_.startswith("memref") and type_.endswith(("f16>", "f32>", "f64>"))


def request(
    kernel: nn.Kernel, op: str, name: str, *, width: int = 1, const: Sequence[int] = (), callee=""
) -> str:
    """Return a function that asks for a derivative, and takes each primal and then its shadow."""
    types, activities = [], []
    for position, type_ in enumerate(kernel.types):
        is_dup = is_float_buffer(type_) and position not in const
        types += [type_, type_.replace("<", f"<{width}x" if width > 1 else "<")][: 1 + is_dup]
        activities.append(f"#enzyme<activity enzyme_{'dup' if is_dup else 'const'}>")
    names = [f"%a{i}" for i in range(len(types))]
    return f"""
    func.func @{name}({", ".join(map(": ".join, zip(names, types, strict=True)))}) {{
      enzyme.{op} @{callee or kernel.name}({", ".join(names)}) {{
        activity = [{", ".join(activities)}], ret_activity = [], width = {width}
      }} : ({", ".join(types)}) -> ()
      return
    }}"""


def run(function: Callable, primals: Sequence, shadows: Sequence) -> tuple[list, list]:
    """Call a request on copies. The shadows belong to the first arguments; None is no shadow."""
    primals = [x.copy() if isinstance(x, np.ndarray) else x for x in primals]
    shadows = [None if x is None else x.copy() for x in shadows]
    pairs = zip(primals, [*shadows, *[None] * len(primals)], strict=False)
    function(*(x for pair in pairs for x in pair if x is not None))
    return primals, shadows


def assert_agrees(
    kernel: nn.Kernel, reference: Callable, floats: Sequence, rest: Sequence = (), width: int = 1
) -> None:
    """`reference` gives the new output from `floats`, the first of which is the old output."""
    import jax

    source = kernel.text + request(kernel, "fwddiff", "forward", width=width)
    program = enzyme_mlir.compile(source + request(kernel, "autodiff", "reverse", width=width))
    rng = np.random.default_rng(1)
    lanes = [rng.standard_normal((width, *x.shape)) for x in floats]
    shadows = lanes if width > 1 else [x[0] for x in lanes]

    def expected(floats, lanes):
        value, pull = jax.vjp(reference, *floats)
        tangents = jax.vmap(lambda *d: jax.jvp(reference, tuple(floats), d)[1])(*lanes)
        return value, tangents, jax.vmap(pull)(lanes[0])

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        quickly = jax.jit(expected, compiler_options={"xla_backend_optimization_level": 0})
        value, tangents, gradients = jax.device_get(quickly(floats, lanes))

    def assert_close(got, wanted):
        np.testing.assert_allclose(got, np.reshape(wanted, got.shape), rtol=1e-10, atol=1e-11)

    assert value.shape == floats[0].shape
    primals, found = run(program["forward"], [*floats, *rest], shadows)
    assert_close(primals[0], value)
    assert_close(found[0], tangents)
    primals, found = run(program["reverse"], [*floats, *rest], shadows)
    assert_close(primals[0], value)
    assert_close(found[0], gradients[0])
    for got, before, gradient in zip(found[1:], lanes[1:], gradients[1:], strict=True):
        assert_close(got, before + gradient)
