from rule_samples import Sample

SAMPLES = [
    Sample(
        "ub.poison",
        """(%x: f64, %n: index) -> f64 {
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %none = ub.poison : memref<f64>
          %element = memref.alloc() : memref<f64>
          memref.store %x, %element[] : memref<f64>
          %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %none, %b = %none)
              -> (memref<f64>, memref<f64>) {
            scf.yield %b, %element : memref<f64>, memref<f64>
          }
          %y = memref.load %r#0[] : memref<f64>
          %padding = ub.poison : f64
          %pair = vector.from_elements %y, %padding : vector<2xf64>
          %both = vector.broadcast %x : f64 to vector<2xf64>
          %products = arith.mulf %pair, %both : vector<2xf64>
          %p = vector.extract %products[0] : f64 from vector<2xf64>
          memref.dealloc %element : memref<f64>
          return %p : f64
        }""",
        *(0.9, 2),
    ),
]
