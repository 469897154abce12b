"""Programs that once failed, cut down to their cause."""

import numpy as np
import pytest

from enzyme_mlir import Error, check_derivatives, compile


def test_a_callee_has_a_buffer_of_dynamic_size():
    source = """
    func.func private @square(%x: f64, %n: index, %i: index) -> f64 attributes {no_inline} {
      %m = memref.alloca(%n) : memref<?xf64>
      linalg.fill ins(%x : f64) outs(%m : memref<?xf64>)
      %y = memref.load %m[%i] : memref<?xf64>
      %p = arith.mulf %x, %y : f64
      return %p : f64
    }
    func.func @f(%x: f64, %n: index, %i: index) -> f64 {
      %y = call @square(%x, %n, %i) : (f64, index, index) -> f64
      return %y : f64
    }"""
    check_derivatives(source, "f", 0.7, 4, 2)


def test_a_batch_that_runs_lane_by_lane_returns_a_dynamic_shape():
    source = """
    func.func @f(%x: f64, %a: memref<f64>, %b: memref<f64>, %t: tensor<?xf64>) -> tensor<?xf64> {
      %zero = arith.constant 0.0 : f64
      %positive = arith.cmpf ogt, %x, %zero : f64
      %m = arith.select %positive, %a, %b : memref<f64>
      memref.store %x, %m[] : memref<f64>
      return %t : tensor<?xf64>
    }"""
    check_derivatives(source, "f", 0.7, np.array(1.0), np.array(2.0), [0.1, 0.2], width=4)


def test_const_buffers_that_overlap_and_meet_in_a_select():
    source = """
    func.func @f(%x: f64, %first: i1, %a: memref<f64>, %b: memref<f64>) -> f64 {
      memref.store %x, %a[] : memref<f64>
      %m = arith.select %first, %a, %b : memref<f64>
      %y = memref.load %m[] : memref<f64>
      return %y : f64
    }"""
    element = np.array(1.0)
    check_derivatives(source, "f", 0.7, False, element, np.array(2.0), const=[2, 3])
    with pytest.raises(Error, match="overlap, so both must be enzyme_dup"):
        check_derivatives(source, "f", 0.7, False, element, element, const=[2, 3])


def test_const_buffers_that_overlap_when_one_is_returned():
    source = """
    func.func private @f(%x: f64, %a: memref<f64>, %b: memref<f64>) -> memref<f64> {
      memref.store %x, %a[] : memref<f64>
      return %b : memref<f64>
    }
    func.func @main(%x: f64, %a: memref<f64>, %b: memref<f64>) -> f64 {
      %dm = enzyme.fwddiff @f(%x, %x, %a, %b) {
        activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>,
                    #enzyme<activity enzyme_const>],
        ret_activity = [#enzyme<activity enzyme_dupnoneed>]
      } : (f64, f64, memref<f64>, memref<f64>) -> memref<f64>
      %dy = memref.load %dm[] : memref<f64>
      return %dy : f64
    }"""
    main, element = compile(source)["main"], np.array(1.0)
    assert main(0.7, element, np.array(2.0)) == 0
    with pytest.raises(Error, match="overlap, so both must be enzyme_dup"):
        main(0.7, element, element)
