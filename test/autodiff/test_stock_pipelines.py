"""What MLIR's usual pipelines make of a program has the derivatives of that program.

Each of `programs/` has `@f`, from a 3x5 matrix to a number.
"""

import functools
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from asking import ask, signature
from llvm_effort import unoptimised
from mlir import ir
from mlir.dialects.transform import interpreter
from mlir.passmanager import PassManager

import enzyme_mlir

POINT = np.random.default_rng(0).uniform(0.4, 0.9, (3, 5))


def source_of(name):
    return (Path(__file__).parent / "Inputs" / f"{name}.mlir").read_text()


def through(text, steps):
    """Apply each step: a pass pipeline, or the body of a transform script if it has a `%`."""
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(text)
        for step in steps:
            if "%" not in step:
                PassManager.parse(f"builtin.module({step})").run(module.operation)
                continue
            script = ir.Module.parse(f"""
            !op = !transform.any_op
            module attributes {{transform.with_named_sequence}} {{
              transform.named_sequence @__transform_main(%root: !op {{transform.readonly}}) {{
                {step}
                transform.yield
              }}
            }}""")
            interpreter.apply_named_sequence(module.operation, script.body.operations[0], script)
        printed = "\n".join(op.operation.get_asm(use_local_scope=True) for op in module.body)
    return printed


def each(names, action):
    """Return a script that does `action` to every op with one of `names`, which it calls %op."""
    listed = ", ".join(f'"{name}"' for name in names.split())
    return f"""
    %found = transform.structured.match ops{{[{listed}]}} in %root : (!op) -> !op
    transform.foreach %found : !op {{
    ^bb0(%each: !op):
      transform.sequence %each : !op failures(suppress) {{
      ^bb0(%op: !op):
        {action}
      }}
    }}"""


@functools.cache
def reference(name):
    """Return the value and, by central differences, the gradient of the program as it is."""
    with unoptimised():
        f = enzyme_mlir.compile(source_of(name))["f"]
        steps = 1e-6 * np.eye(POINT.size).reshape(-1, *POINT.shape)
        slopes = [(f(POINT + step) - f(POINT - step)) / 2e-6 for step in steps]
    return f(POINT.copy()), np.reshape(slopes, POINT.shape)


def check(text, value, gradient, widths):
    """Check `@f`, and both its derivatives at each width. Only the optimiser exploits poison."""
    is_buffer = signature(text, "f")[0][0].startswith("memref")
    for width in widths:
        text = ask(text, "fwddiff", "dup", "dupnoneed", width, name=f"forward{width}")
        how = "dup" if is_buffer else "active"
        text = ask(text, "autodiff", how, "activenoneed", width, name=f"reverse{width}")
    close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)
    with nullcontext() if "ub.poison" in text else unoptimised():
        program = enzyme_mlir.compile(text)
        close(program["f"](POINT.copy()), value)
        for width in widths:
            lanes = (width,) * (width > 1)
            directions = np.random.default_rng(1).uniform(0.5, 1, lanes + POINT.shape)
            slopes = program[f"forward{width}"](POINT.copy(), directions.copy())
            close(slopes, np.tensordot(directions, gradient))
            seeds, found = directions[..., 0, 0].copy(), np.zeros_like(directions)
            if is_buffer:
                program[f"reverse{width}"](POINT.copy(), found, seeds[()])
            else:
                found = program[f"reverse{width}"](POINT, seeds[()])
            close(found, np.multiply.outer(seeds, gradient))


BUFFERIZE = "one-shot-bufferize{allow-return-allocs-from-loops bufferize-function-boundaries}"
ROW_MAJOR = BUFFERIZE.replace("}", " function-boundary-type-conversion=identity-layout-map}")
TILE = each(
    "linalg.generic",
    "%tile, %loop = transform.structured.tile_using_for %op tile_sizes [2] : (!op) -> (!op, !op)",
)
PAD = each(
    "linalg.generic",
    """%padded, %pads, %copies = transform.structured.pad %op {copy_back_op = "none",
        padding_values = [0.0 : f64, 0.0 : f64], padding_dimensions = [0]}
        : (!op) -> (!op, !op, !op)""",
)
VECTORIZE = each("linalg.generic", "transform.structured.vectorize %op vector_sizes [3, 6] : !op")

PIPELINES = {
    "ownership": ("steps", 1, [ROW_MAJOR, "ownership-based-buffer-deallocation"]),
    "strided-metadata": (
        *("shapes", 3),
        [BUFFERIZE, "buffer-deallocation-pipeline", "expand-strided-metadata"],
    ),
    "masks": ("windows", 1, [VECTORIZE]),
    "padding": ("windows", 1, [TILE, PAD]),
    "padded-buffers": ("windows", 1, [TILE, PAD, ROW_MAJOR]),
    "pack": ("layers", 1, ["linalg-block-pack-matmul{block-factors=2,2,2}"]),
    "affine": (
        *("nests", 3),
        ["func.func(affine-super-vectorize{virtual-vector-size=2,3})", "convert-vector-to-scf"],
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_derivatives_survive(name):
    program, width, steps = PIPELINES[name]
    check(through(source_of(program), steps), *reference(program), [width])


VIEWS = """
!any = memref<3x4xf64, strided<[?, ?], offset: ?>>
!part = memref<2x?xf64, strided<[?, ?], offset: ?>>
func.func @f(%x: !any, %n: index) -> f64 {
  %part = memref.subview %x[1, 0] [2, %n] [1, 2] : !any to !part
  %y = affine.load %part[1, 1] : !part
  return %y : f64
}
func.func @flat(%x: memref<3x4xf64>, %n: index) -> f64 {
  %all = memref.collapse_shape %x [[0, 1]] : memref<3x4xf64> into memref<12xf64>
  %y = memref.load %all[%n] : memref<12xf64>
  return %y : f64
}
"""
WIDE = """
!lanes = memref<2x3x4xf64, strided<[?, ?, ?], offset: ?>>
func.func @wide(%x: memref<3x4xf64>, %dx: !lanes, %n: index) -> tensor<2xf64> {
  %dy = enzyme.fwddiff @flat(%x, %dx, %n) {width = 2,
      ret_activity = [#enzyme<activity enzyme_dupnoneed>],
      activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>]}
      : (memref<3x4xf64>, !lanes, index) -> tensor<2xf64>
  return %dy : tensor<2xf64>
}"""


def test_spelled_out_strides_serve_a_shadow_of_another_layout():
    text = through(VIEWS, ["expand-strided-metadata"])
    program = enzyme_mlir.compile(ask(text, "fwddiff", "dup const", "dupnoneed") + WIDE)

    def layouts(start):
        elements = np.arange(start, start + 60.0).reshape(6, 10)
        return [
            elements[:3, 1:5].copy(),
            elements[:4, :3].T,
            elements[::-2, 7:0:-2],
            elements[3:, 4::-1][:, 1:],
        ]

    for x in layouts(0):
        for dx in layouts(100):
            assert program["main"](x, dx, 2) == dx[2, 2]
    x, dx = np.zeros((3, 4)), np.moveaxis(np.arange(24.0).reshape(3, 4, 2), 2, 0)
    assert program["wide"](x, dx, 7).tolist() == [14, 15]
    with pytest.raises(enzyme_mlir.Error, match="the layout of its shadow"):
        program["wide"](x, np.asfortranarray(dx), 7)
