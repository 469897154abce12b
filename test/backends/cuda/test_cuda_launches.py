"""Users' `gpu.launch` regions, and their derivatives."""

from functools import cache, partial

import numpy as np
import pytest
from cuda_support import Emulated, caller, random, request, with_constants

from enzyme_mlir import Error, compile

LINE = "memref<?xf64>"

# y[block] = the product of sin(x) over the block, times each thread's own x, summed by a tree.
TREE = with_constants("""
!shared = memref<8xf64, #gpu.address_space<workgroup>>
func.func private @f(%x: memref<?xf64>, %y: memref<?xf64>) {
  %blocks = memref.dim %y, %c0 : memref<?xf64>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %blocks, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c4, %sy = %c2, %sz = %c1)
             workgroup(%tile : !shared) {
    %row = gpu.thread_id y
    %start = arith.muli %row, %sx : index
    %t = arith.addi %start, %tx : index
    %first = arith.muli %bx, %c8 : index
    %i = arith.addi %first, %t : index
    %own = memref.load %x[%i] : memref<?xf64>
    %s = math.sin %own : f64
    memref.store %s, %tile[%t] : !shared
    gpu.barrier
    %kept = scf.for %level = %c0 to %c3 step %c1 iter_args(%k = %own) -> f64 {
      %half = arith.shrui %c4, %level : index
      %works = arith.cmpi ult, %t, %half : index
      scf.if %works {
        %other = arith.addi %t, %half : index
        %a = memref.load %tile[%t] : !shared
        %b = memref.load %tile[%other] : !shared
        %p = arith.mulf %a, %b : f64
        memref.store %p, %tile[%t] : !shared
      }
      gpu.barrier
      %next = arith.mulf %k, %own : f64
      scf.yield %next : f64
    }
    %all = memref.load %tile[%c0] : !shared
    %term = arith.mulf %all, %kept : f64
    %old = memref.atomic_rmw addf %term, %y[%bx] : (f64, memref<?xf64>) -> f64
    gpu.terminator
  }
  return
}
""")

# Block b rotates its values b times through shared memory, and multiplies each time.
ROTATE = with_constants("""
func.func private @f(%x: memref<?xf64>, %size: index) {
  %n = memref.dim %x, %c0 : memref<?xf64>
  %blocks = arith.divui %n, %size : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %blocks, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %size, %sy = %c1, %sz = %c1)
             workgroup(%tile : memref<64xf64, 3>) private(%own : memref<1xf64, 5>) {
    %i = gpu.global_id x
    %a = memref.load %x[%i] : memref<?xf64>
    memref.store %a, %own[%c0] : memref<1xf64, 5>
    %done = scf.while (%k = %c0) : (index) -> index {
      %more = arith.cmpi ult, %k, %bx : index
      scf.condition(%more) %k : index
    } do {
    ^bb0(%k: index):
      %v = memref.load %own[%c0] : memref<1xf64, 5>
      memref.store %v, %tile[%tx] : memref<64xf64, 3>
      gpu.barrier
      %right = arith.addi %tx, %c1 : index
      %j = arith.remui %right, %sx : index
      %w = memref.load %tile[%j] : memref<64xf64, 3>
      %p = arith.mulf %v, %w : f64
      memref.store %p, %own[%c0] : memref<1xf64, 5>
      gpu.barrier
      %next = arith.addi %k, %c1 : index
      scf.yield %next : index
    }
    %r = memref.load %own[%c0] : memref<1xf64, 5>
    memref.store %r, %x[%i] : memref<?xf64>
    gpu.terminator
  }
  return
}
""")


def tree(x):
    rows = x.reshape(*x.shape[:-1], -1, 8)
    return np.prod(np.sin(rows), axis=-1) * np.sum(rows**4, axis=-1)


def rotate(x, size):
    rows = x.reshape(*x.shape[:-1], -1, size).copy()
    for first in range(1, rows.shape[-2]):
        rows[..., first:, :] *= np.roll(rows[..., first:, :], -1, axis=-1)
    return rows.reshape(x.shape)


def jacobian(function, x):
    """Row k is the derivative along x[k], by a complex step."""
    return function(x + 1e-30j * np.eye(len(x))).imag / 1e-30


@cache
def trees():
    source = TREE + caller("main", ("func.call @f", ""), [LINE] * 2)
    for op in ("fwddiff", "autodiff"):
        for width, shadow in ((1, LINE), (3, "memref<3x?xf64>")):
            derivative = request(op, "f", "dup dup", width=width)
            source += caller(f"main_{op}_{width}", derivative, [LINE, shadow] * 2)
    return Emulated(source, traced=True, max_blocks=2)


@cache
def rotations():
    source = ROTATE
    for op in ("fwddiff", "autodiff"):
        source += caller(f"main_{op}", request(op, "f", "dup const"), [LINE, LINE, "index"])
    return Emulated(source, max_blocks=1), compile(source)


def test_a_launch_keeps_its_blocks_shared_memory_and_barriers():
    gpu = trees()
    x, y = random(24), np.ones(3)
    gpu(x, y)
    np.testing.assert_allclose(y, 1 + tree(x))
    assert [[x.blocks, x.threads] for x in gpu.device.launches] == [[2, 32]]
    assert "bar.sync" in gpu.kernels_of("main")
    assert "ld.shared" in gpu.kernels_of("main")


@pytest.mark.parametrize("lanes", [(), (3,)])
@pytest.mark.parametrize("op", ["fwddiff", "autodiff"])
def test_derivatives_through_shared_memory_and_barriers(op, lanes):
    gpu = trees()
    x, dx, y, dy = random(24), random(*lanes, 24) / 2, np.zeros(3), random(*lanes, 3)
    matrix = jacobian(tree, x)
    want = (dx.copy(), dy + dx @ matrix) if op == "fwddiff" else (dx + dy @ matrix.T, dy.copy())
    gpu(x, dx, y, dy, name=f"main_{op}_{3 if lanes else 1}")
    for got, expected in zip((y, dx, dy), (tree(x), *want), strict=True):
        np.testing.assert_allclose(got, expected)
    assert [[x.blocks, x.threads] for x in gpu.device.launches] == [[2, 32]] * (
        1 + (op == "autodiff")
    )


@pytest.mark.parametrize("op", ["fwddiff", "autodiff"])
def test_barriers_in_a_loop_whose_length_differs_between_blocks(op):
    gpu, cpu = rotations()
    for run in (partial(gpu, name=f"main_{op}"), cpu[f"main_{op}"]):
        x, dx = random(15), random(15) / 2
        matrix = jacobian(lambda z: rotate(z, 5), x)
        want = rotate(x, 5), dx @ matrix if op == "fwddiff" else matrix @ dx
        run(x, dx, 5)
        np.testing.assert_allclose((x, dx), want)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%row = gpu.thread_id y", "%row = gpu.lane_id", "'gpu.lane_id' is not supported inside"),
        ("workgroup(", "dynamic_shared_memory_size %bytes workgroup(", "dynamic shared memory"),
        (
            "%s = math.sin %own : f64",
            "%m = memref.alloc() : memref<f64> gpu.barrier %s = memref.load %m[] : memref<f64>",
            "cannot keep this memref<f64> across a 'gpu.barrier'",
        ),
    ],
)
def test_unsupported_launches_are_refused(old, new, message):
    source = TREE.replace(old, new).replace(
        "%blocks =", "%bytes = arith.constant 8 : i32 %blocks ="
    )
    with pytest.raises(Error, match=rf"<string>:\d+:\d+: error: .*{message}"):
        compile(source + caller("main", ("func.call @f", ""), [LINE] * 2), target="cuda")


def test_a_block_stops_at_the_barrier_after_a_failed_check():
    check = '%ok = arith.cmpi ne, %i, %c3 : index cf.assert %ok, "three" %own ='
    source = TREE.replace("%own =", check) + caller("main", ("func.call @f", ""), [LINE] * 2)
    gpu = Emulated(source)
    y = gpu.program.to_device(np.ones(2))
    with pytest.raises(Error, match="three"):
        gpu.program["main"](random(16), y)
    np.testing.assert_allclose(y.numpy(), [1, 1 + tree(random(16))[1]])
