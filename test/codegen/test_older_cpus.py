"""Tests of what LLVM lowers differently without AVX-512, run again for a plain AVX2 CPU."""

import numpy as np
import pytest
import test_math
import test_short_loops
import test_tiles
from cpu_models import AVX2, compiling_for
from parallel import test_batch_loops

import enzyme_mlir


@pytest.fixture(autouse=True)
def avx2():
    with compiling_for(AVX2):
        yield


def test_math_on_narrow_floats():
    test_math.test_every_op("bf16", "tensor<12x{}>")


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="no wider type to compare with")
@pytest.mark.parametrize(
    "case", [("exp", 1.5, "loop", "f32"), ("log", 1.5, "vectors", "f64"), ("sin", 2, "loop", "f64")]
)
def test_math_kernels(case):
    test_math.test_stated_accuracy(*case)


def test_lanes():
    test_short_loops.test_lanes_that_meet_stay_together()


def test_elements_in_lanes():
    test_batch_loops.test_a_guarded_access_is_not_run_for_other_elements()


def test_streaming_stores():
    test_batch_loops.test_results_too_large_for_the_caches()


def test_register_tiles():
    test_tiles.test_a_strided_convolution_and_empty_operands()


@pytest.mark.parametrize("element", ["f64", "bf16"])
def test_gathers_scatters_and_masks(element):
    text = """
    !row = vector<16xT>
    !mask = vector<16xi1>
    func.func @f(%x: memref<?xT>, %y: memref<?xT>, %at: vector<16xi32>, %n: index) {
      %c0 = arith.constant 0 : index
      %ones = arith.constant dense<1.0> : !row
      %mask = vector.create_mask %n : !mask
      %a = vector.gather %x[%c0] [%at], %mask, %ones
          : memref<?xT>, vector<16xi32>, !mask, !row into !row
      %b = vector.maskedload %x[%c0], %mask, %ones : memref<?xT>, !mask, !row into !row
      %product = arith.mulf %a, %b : !row
      vector.scatter %y[%c0] [%at], %mask, %product : memref<?xT>, vector<16xi32>, !mask, !row
      vector.maskedstore %x[%c0], %mask, %a : memref<?xT>, !mask, !row
      return
    }"""
    x, y = np.array([range(11), [0] * 11], test_math.DTYPES[element])
    at = np.arange(16, dtype=np.int32) * 3 % 11
    enzyme_mlir.compile(text.replace("T", element))["f"](x, y, at, 11)
    assert x.tolist() == at[:11].tolist()
    assert y[at[:11]].tolist() == (at[:11] * np.arange(11)).tolist()
