import numpy as np

from rule_samples import Sample

SAMPLES = [
    Sample(
        "scf.for",
        """(%x: f64, %y: f64, %from: index, %to: index, %step: index) -> (f64, f64) {
          %r:2 = scf.for %i = %from to %to step %step iter_args(%a = %x, %b = %y) -> (f64, f64) {
            %p = arith.mulf %a, %b : f64
            scf.yield %b, %p : f64, f64
          }
          return %r#0, %r#1 : f64, f64
        }""",
        *(0.9, -1.1, -2, 6, 3),
    ),
    Sample(
        "scf.while scf.if",
        """(%x: f64, %n: index) -> f64 {
          %c1 = arith.constant 1 : index
          %r:2 = scf.while (%i = %c1, %a = %x) : (index, f64) -> (f64, index) {
            %more = arith.cmpi slt, %i, %n : index
            %p = arith.mulf %a, %x : f64
            scf.condition(%more) %p, %i : f64, index
          } do {
          ^bb0(%b: f64, %j: index):
            %next = arith.addi %j, %j : index
            %first = arith.cmpi eq, %j, %c1 : index
            %c = scf.if %first -> f64 {
              %square = arith.mulf %b, %b : f64
              scf.yield %square : f64
            } else {
              scf.yield %b : f64
            }
            scf.yield %next, %c : index, f64
          }
          return %r#0 : f64
        }""",
        *(0.9, 4),
    ),
    Sample(
        "scf.if scf.while",
        """(%x: f64, %limit: f64) -> f64 {
          %r = scf.while (%a = %x) : (f64) -> f64 {
            %more = arith.cmpf olt, %a, %limit : f64
            scf.condition(%more) %a : f64
          } do {
          ^bb0(%b: f64):
            %p = arith.mulf %b, %x : f64
            scf.yield %p : f64
          }
          %above = arith.cmpf ogt, %x, %limit : f64
          %y = scf.if %above -> f64 {
            scf.yield %x : f64
          } else {
            %p = arith.mulf %r, %limit : f64
            scf.yield %p : f64
          }
          return %y : f64
        }""",
        *(1.3, 2.1),
        lane_by_lane=True,
    ),
    Sample(
        "scf.index_switch scf.execute_region",
        """(%x: f64, %y: f64, %k: index) -> f64 {
          %r = scf.index_switch %k -> f64
          case 2 { scf.yield %x : f64 }
          case 5 {
            %p = scf.execute_region -> f64 no_inline {
              %q = arith.mulf %x, %y : f64
              scf.yield %q : f64
            }
            scf.yield %p : f64
          }
          default { scf.yield %y : f64 }
          return %r : f64
        }""",
        *(0.9, -1.1, 5),
    ),
    Sample(
        "scf.parallel",
        """(%a: f64, %m: memref<?xf64>) -> f64 {
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %n = memref.dim %m, %c0 : memref<?xf64>
          %r = scf.parallel (%i) = (%c0) to (%n) step (%c1) init (%a) -> f64 {
            %x = memref.load %m[%i] : memref<?xf64>
            %p = arith.mulf %a, %x : f64
            memref.store %p, %m[%i] : memref<?xf64>
            scf.reduce(%x : f64) {
            ^bb0(%u: f64, %v: f64):
              %w = arith.mulf %u, %v : f64
              scf.reduce.return %w : f64
            }
          }
          return %r : f64
        }""",
        *(0.9, np.array([1.2, 0.0, -0.8])),
    ),
    Sample(
        "scf.forall",
        """(%t: tensor<4xf64>) -> tensor<4xf64> {
          %r = scf.forall (%i) = (0) to (4) step (2) shared_outs(%out = %t) -> tensor<4xf64> {
            %part = tensor.extract_slice %t[%i] [2] [1] : tensor<4xf64> to tensor<2xf64>
            %p = arith.mulf %part, %part : tensor<2xf64>
            scf.forall.in_parallel {
              tensor.parallel_insert_slice %p into %out[%i] [2] [1]
                : tensor<2xf64> into tensor<4xf64>
            }
          }
          return %r : tensor<4xf64>
        }""",
        [0.9, -1.1, 0.3, 0.5],
    ),
]
