import numpy as np

from rule_samples import Sample

ROW = np.array([0.9, -1.1, 0.7])

SAMPLES = [
    Sample(
        "expansion:bufferization.to_tensor expansion:bufferization.materialize_in_destination",
        """(%m: memref<?xf64>, %out: memref<?xf64>) {
          %t = bufferization.to_tensor %m restrict : memref<?xf64> to tensor<?xf64>
          %s = math.sin %t : tensor<?xf64>
          bufferization.materialize_in_destination %s in writable %out
              : (tensor<?xf64>, memref<?xf64>) -> ()
          return
        }""",
        *(ROW, 2 * ROW),
        order=1,
    ),
    Sample(
        "expansion:bufferization.to_buffer expansion:bufferization.alloc_tensor"
        " expansion:bufferization.dealloc_tensor",
        """(%t: tensor<3xf64>, %i: index) -> f64 {
          %own = bufferization.alloc_tensor() copy(%t) : tensor<3xf64>
          %s = math.sin %own : tensor<3xf64>
          %m = bufferization.to_buffer %s read_only : tensor<3xf64> to memref<3xf64>
          %y = memref.load %m[%i] : memref<3xf64>
          bufferization.dealloc_tensor %own : tensor<3xf64>
          return %y : f64
        }""",
        *(ROW, 1),
        order=1,
    ),
    Sample(
        "expansion:bufferization.clone",
        """(%m: memref<?xf64>, %x: f64, %i: index) -> f64 {
          %own = bufferization.clone %m : memref<?xf64> to memref<?xf64>
          memref.store %x, %m[%i] : memref<?xf64>
          %old = memref.load %own[%i] : memref<?xf64>
          %y = arith.mulf %old, %x : f64
          memref.dealloc %own : memref<?xf64>
          return %y : f64
        }""",
        *(ROW, 0.8, 1),
        order=1,
    ),
    Sample(
        "bufferization.dealloc",
        """(%m: memref<3xf64>, %i: index, %which: i1) -> f64 {
          %true = arith.constant true
          %a = bufferization.clone %m : memref<3xf64> to memref<3xf64>
          %b = memref.alloc() : memref<3xf64>
          linalg.mul ins(%a, %a : memref<3xf64>, memref<3xf64>) outs(%b : memref<3xf64>)
          %kept = arith.select %which, %b, %a : memref<3xf64>
          %owned = bufferization.dealloc (%a, %b, %a : memref<3xf64>, memref<3xf64>, memref<3xf64>)
              if (%true, %true, %true) retain (%kept : memref<3xf64>)
          %y = memref.load %kept[%i] : memref<3xf64>
          bufferization.dealloc (%kept : memref<3xf64>) if (%owned)
          return %y : f64
        }""",
        *(ROW, 1, True),
        order=1,
        lane_by_lane=True,
    ),
]
