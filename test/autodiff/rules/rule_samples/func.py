import numpy as np

from rule_samples import Sample

SAMPLES = [
    Sample(
        "expansion:func.call",
        """
        func.func private @pow(f64, f64) -> f64
        func.func private @sin(f64) -> f64
        func.func @f(%x: f64, %y: f64) -> f64 {
          %p = call @pow(%x, %y) : (f64, f64) -> f64
          %s = call @sin(%p) : (f64) -> f64
          return %s : f64
        }""",
        *(1.3, 0.4),
    ),
    Sample(
        "forward:func.call reverse:func.call batch:func.call",
        """
        func.func private @power(%x: f64, %n: index, %m: memref<f64>) -> f64 {
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %done = arith.cmpi eq, %n, %c0 : index
          %y = scf.if %done -> f64 {
            %last = memref.load %m[] : memref<f64>
            memref.store %x, %m[] : memref<f64>
            scf.yield %last : f64
          } else {
            %less = arith.subi %n, %c1 : index
            %rest = func.call @power(%x, %less, %m) : (f64, index, memref<f64>) -> f64
            %p = arith.mulf %rest, %x : f64
            scf.yield %p : f64
          }
          return %y : f64
        }
        func.func @f(%x: f64, %n: index, %m: memref<f64>) -> f64 {
          %y = call @power(%x, %n, %m) : (f64, index, memref<f64>) -> f64
          return %y : f64
        }""",
        *(0.9, 3, np.array(0.4)),
    ),
]
