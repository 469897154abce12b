import numpy as np

from rule_samples import Sample

SAMPLES = [
    Sample(
        "enzyme.broadcast",
        """(%x: f64, %t: tensor<2xf64>) -> tensor<3x2xf64> {
          %a = "enzyme.broadcast"(%x) {shape = array<i64: 3, 2>} : (f64) -> tensor<3x2xf64>
          %b = "enzyme.broadcast"(%t) {shape = array<i64: 3>} : (tensor<2xf64>) -> tensor<3x2xf64>
          %p = arith.mulf %a, %b : tensor<3x2xf64>
          return %p : tensor<3x2xf64>
        }""",
        *(0.9, [0.4, -1.2]),
    ),
    Sample(
        "enzyme.ignore_derivatives",
        """(%x: f64) -> f64 {
          %same = enzyme.ignore_derivatives %x : f64 -> f64
          %whole = math.floor %same : f64
          %y = arith.mulf %whole, %x : f64
          return %y : f64
        }""",
        2.5,
    ),
    Sample(
        "enzyme.init enzyme.push enzyme.pop",
        """(%x: f64, %n: index) -> f64 {
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %stack = "enzyme.init"() : () -> !enzyme.Cache<f64>
          %top = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> f64 {
            "enzyme.push"(%stack, %a) : (!enzyme.Cache<f64>, f64) -> ()
            %p = arith.mulf %a, %x : f64
            scf.yield %p : f64
          }
          %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %top) -> f64 {
            %b = "enzyme.pop"(%stack) : (!enzyme.Cache<f64>) -> f64
            %p = math.fma %a, %x, %b : f64
            scf.yield %p : f64
          }
          return %r : f64
        }""",
        *(0.9, 3),
    ),
    Sample(
        "enzyme.read enzyme.write",
        """(%m: memref<3x2xf64>, %i: index, %j: index) {
          %column = "enzyme.read"(%m, %i) : (memref<3x2xf64>, index) -> tensor<3xf64>
          %p = arith.mulf %column, %column : tensor<3xf64>
          "enzyme.write"(%p, %m, %j) : (tensor<3xf64>, memref<3x2xf64>, index) -> ()
          return
        }""",
        *(np.array([[0.9, 0.2], [-1.1, 0.4], [0.7, 0.6]]), 0, 1),
    ),
]
