import numpy as np

from rule_samples import Sample

SAMPLES = [
    Sample(
        "gpu.launch",
        """(%x: memref<6xf64>) {
          %c1 = arith.constant 1 : index
          %c2 = arith.constant 2 : index
          %c3 = arith.constant 3 : index
          gpu.launch blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
                     threads(%tx, %ty, %tz) in (%sx = %c3, %sy = %c1, %sz = %c1)
                     workgroup(%tile : memref<3xf64, 3>) {
            %i = gpu.global_id x
            %own = memref.load %x[%i] : memref<6xf64>
            memref.store %own, %tile[%tx] : memref<3xf64, 3>
            gpu.barrier
            %j = arith.subi %c2, %tx : index
            %other = memref.load %tile[%j] : memref<3xf64, 3>
            %p = arith.mulf %own, %other : f64
            memref.store %p, %x[%i] : memref<6xf64>
            gpu.terminator
          }
          return
        }""",
        np.linspace(0.8, 1.2, 6),
    ),
]
