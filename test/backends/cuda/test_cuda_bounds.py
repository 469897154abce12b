"""Bounds checks: no thread gets past one that fails, and those that pass cost no parallelism."""

from functools import cache

import numpy as np
import pytest
from cuda_support import ANY, Emulated, batch, caller, random, request, with_constants

from enzyme_mlir import Error

VECTOR, MATRIX, KEYS = "memref<?xf64>", "memref<?x?xf64>", "memref<?xindex>"
ROWS, ANY_ROW = "memref<?x6xf64>", "memref<?xf64, strided<[1], offset: ?>>"
FAR = 1 << 40
"""An access at this index would end the process."""

SOURCE = with_constants(f"""
func.func private @gather(%x: {VECTOR}, %keys: {KEYS}, %y: {VECTOR}) {{
  %n = memref.dim %keys, %c0 : {KEYS}
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {{
    %k = memref.load %keys[%i] : {KEYS}
    %a = memref.load %x[%k] : {VECTOR} // gather
    %b = math.sin %a : f64
    memref.store %b, %y[%i] : {VECTOR} // result
  }}
  return
}}
func.func @main_rows(%x: {ROWS}, %keys: {KEYS}, %order: {KEYS}, %y: {ROWS}) {{
  %n = memref.dim %y, %c0 : {ROWS}
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {{
    %place = memref.load %order[%i] : {KEYS}
    %k = memref.load %keys[%place] : {KEYS} // key
    %total = arith.constant 0.0 : f64
    scf.for %j = %c0 to %c6 step %c1 iter_args(%before = %total) -> f64 {{
      %a = memref.load %x[%k, %j] : {ROWS} // row
      %sum = arith.addf %before, %a : f64
      memref.store %sum, %y[%i, %j] : {ROWS}
      scf.yield %sum : f64
    }}
  }}
  return
}}
func.func private @pick(%x: tensor<6xf64>, %keys: tensor<6xindex>) -> tensor<6xf64> {{
  %y = scf.for %j = %c0 to %c6 step %c1 iter_args(%t = %x) -> tensor<6xf64> {{
    %k = tensor.extract %keys[%j] : tensor<6xindex>
    %a = tensor.extract %t[%k] : tensor<6xf64> // pick
    %u = tensor.insert %a into %t[%j] : tensor<6xf64>
    scf.yield %u : tensor<6xf64>
  }}
  return %y : tensor<6xf64>
}}
func.func private @copy_row(%x: {ANY_ROW}, %y: {ANY_ROW}, %n: index, %skipped: index) {{
  scf.parallel (%j) = (%c0) to (%n) step (%c1) {{
    %hash = arith.xori %j, %skipped : index
    %is_kept = arith.cmpi ugt, %hash, %c3 : index
    scf.if %is_kept {{
      %a = memref.load %x[%j] : {ANY_ROW} // skipping
      memref.store %a, %y[%j] : {ANY_ROW} // skipping
    }}
  }}
  return
}}
func.func @main_product(%a: tensor<?x?xf64>, %x: tensor<?xf64>, %y: tensor<?xf64>)
    -> tensor<?xf64> {{
  %r = linalg.matvec ins(%a, %x : tensor<?x?xf64>, tensor<?xf64>) // product
      outs(%y : tensor<?xf64>) -> tensor<?xf64>
  return %r : tensor<?xf64>
}}
func.func @main_look_up(%x: tensor<?xf64>, %keys: tensor<100xindex>) -> tensor<100xf64> {{
  %empty = tensor.empty() : tensor<100xf64>
  %y = linalg.map ins(%keys : tensor<100xindex>) outs(%empty : tensor<100xf64>)
      (%k: index, %old: f64) {{
    %a = tensor.extract %x[%k] : tensor<?xf64> // look up
    linalg.yield %a : f64
  }}
  return %y : tensor<100xf64>
}}
func.func @main_sized(%sizes: {KEYS}, %k: index) -> tensor<?xf64> {{
  %n = memref.load %sizes[%k] : {KEYS} // size
  %one = arith.constant 1.0 : f64
  %y = tensor.splat %one[%n] : tensor<?xf64>
  return %y : tensor<?xf64>
}}
func.func @main_quotients(%a: tensor<?xi32>, %b: tensor<?xi32>, %c: i8, %e: i8,
    %d: tensor<3xi8>) -> (tensor<?xi32>, i8, tensor<3xi8>) {{
  %q = arith.divsi %a, %b : tensor<?xi32>
  %r = arith.remui %e, %c : i8
  %s = arith.divui %d, %d : tensor<3xi8>
  return %q, %r, %s : tensor<?xi32>, i8, tensor<3xi8>
}}
func.func @main_temporaries(%sizes: {KEYS}, %x: {VECTOR}) {{
  %count = memref.dim %sizes, %c0 : {KEYS}
  scf.parallel (%i) = (%c0) to (%count) step (%c1) {{
    %n = memref.load %sizes[%i] : {KEYS}
    %square = memref.alloc(%n, %n) : {MATRIX}
    %a = memref.load %x[%i] : {VECTOR}
    memref.store %a, %square[%i, %c0] : {MATRIX}
    %b = memref.load %square[%i, %c0] : {MATRIX}
    memref.store %b, %x[%i] : {VECTOR}
    memref.dealloc %square : {MATRIX}
  }}
  return
}}
func.func private @shuffle(%x: {VECTOR}, %keys: {KEYS}, %y: {VECTOR}) {{
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c20, %sy = %c1, %sz = %c1)
             workgroup(%tile : memref<20xf64, #gpu.address_space<workgroup>>) {{
    %i = gpu.global_id x
    %k = memref.load %keys[%i] : {KEYS}
    %a = memref.load %x[%k] : {VECTOR} // launch
    memref.store %a, %tile[%tx] : memref<20xf64, #gpu.address_space<workgroup>>
    gpu.barrier
    %j = arith.subi %c19, %tx : index
    %b = memref.load %tile[%j] : memref<20xf64, #gpu.address_space<workgroup>>
    memref.store %b, %y[%i] : {VECTOR} // mirrored
    gpu.terminator
  }}
  return
}}
""")
SHADOWED = [VECTOR, VECTOR, KEYS, VECTOR, VECTOR]
for function in ("gather", "shuffle"):
    for mode in ("fwddiff", "autodiff"):
        SOURCE += caller(
            f"main_{function}_{mode}", request(mode, function, "dup const dup"), SHADOWED
        )
SOURCE += caller(
    "main_picks", batch("pick", ANY), ["tensor<?x6xf64>", "tensor<?x6xindex>"], ["tensor<?x6xf64>"]
)
SOURCE += caller("main_copies", batch("copy_row", ANY), [MATRIX, MATRIX, "index", "index"])


@cache
def gpu():
    return Emulated(SOURCE, traced=True)


def fails(mark, *arguments, name):
    """Assert an error at the line with this comment, and that no thread left its buffers."""
    with pytest.raises(Error, match="is out of bounds") as caught:
        gpu()(*arguments, name=f"main_{name}")
    assert SOURCE.splitlines()[caught.value.position.line - 1].endswith(f"// {mark}")


def keys(count, limit, wrong=None):
    found = np.arange(count) * 7 % limit
    found[count // 2] = found[count // 2] if wrong is None else wrong
    return found


@pytest.mark.parametrize("mode", ["fwddiff", "autodiff"])
@pytest.mark.parametrize(
    ("function", "marks"), [("gather", ["gather", "result"]), ("shuffle", ["launch", "mirrored"])]
)
def test_derivatives_share_the_checks_of_their_primal(function, marks, mode):
    name = f"{function}_{mode}"
    gpu().agrees(*random(2, 50), keys(40, 50), *random(2, 40), name=f"main_{name}")
    assert 1 not in gpu().threads
    for wrong in (50, -1, FAR):
        fails(marks[0], *random(2, 50), keys(40, 50, wrong), *random(2, 40), name=name)
        assert len(gpu().threads) == 1
    fails(marks[1], *random(2, 50), keys(40, 50), *random(2, 39), name=name)


def test_a_warp_checks_its_rows_before_it_copies_them():
    x, y = random(50, 6), np.zeros((70, 6))
    gpu().agrees(x, keys(70, 50), np.arange(70), y, name="main_rows")
    assert gpu().waste < 1.5
    for wrong in (70, -1, FAR):
        fails("row", x, keys(70, 50, wrong), np.arange(70), y, name="rows")
        fails("key", x, keys(70, 50), keys(70, 70, wrong), y, name="rows")
    fails("row", x[:0], keys(70, 50), np.arange(70), y, name="rows")


def test_a_check_in_a_loop_leaves_the_copies_around_it():
    gpu().agrees(random(70, 6), keys(420, 6).reshape(70, 6), name="main_picks")
    assert gpu().waste < 1.15
    fails("pick", random(70, 6), keys(420, 6, FAR).reshape(70, 6), name="picks")


def test_a_dry_run_is_launched_only_where_the_quick_test_fails():
    gpu().agrees(random(3, 100), np.zeros((3, 100)), 100, 0, name="main_copies")
    assert gpu().threads == [384]
    gpu().agrees(random(3, 100), np.zeros((3, 100)), 104, 100, name="main_copies")
    assert gpu().threads == [128, 384]
    fails("skipping", random(3, 100), np.zeros((3, 100)), 104, 0, name="copies")
    assert gpu().threads == [128]
    gpu().agrees(random(0, 100), np.zeros((0, 100)), 104, 0, name="main_copies")


def test_the_host_alone_checks_what_it_knows():
    routines = {x.signature.name: x for x in gpu().program._plan.routines}
    for name in ("main_copies", "main_product"):
        assert not any(getattr(step, "reports", False) for step in routines[name].steps)
    fails("product", random(70, 5), random(4), random(70), name="product")
    assert gpu().threads == []


def test_a_division_by_zero_is_an_error_as_on_the_cpu():
    a, b, c = np.arange(-50, 50, dtype="i4"), np.arange(100, dtype="i4"), np.arange(3, dtype="i1")
    gpu().agrees(a, b + 1, 3, 7, c + 1, name="main_quotients")
    for wrong in ([b, 3, 7, c + 1], [b + 1, 0, 7, c + 1], [b + 1, 3, 7, c]):
        with pytest.raises(Error, match=r":\d+:\d+: error: integer division by zero"):
            gpu()(a, *wrong, name="main_quotients")


def test_a_thread_gets_no_buffer_of_an_impossible_size():
    gpu().agrees(np.full(9, 9), random(9), name="main_temporaries")
    for wrong in (-1, 1 << 32):
        with pytest.raises(Error, match="cannot allocate this buffer"):
            gpu()(np.array([9] * 8 + [wrong]), random(9), name="main_temporaries")


def test_a_failure_in_any_kernel_ends_the_call():
    gpu().agrees(random(9), keys(100, 9), name="main_look_up")
    fails("look up", random(9), keys(100, 9, FAR), name="look_up")
    assert gpu()(np.array([3]), 0, name="main_sized").tolist() == [1, 1, 1]
    fails("size", np.array([3]), FAR, name="sized")
    assert gpu().threads in ([], [1])
