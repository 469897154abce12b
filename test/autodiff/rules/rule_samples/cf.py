from rule_samples import Sample

SAMPLES = [
    Sample(
        "batch:cf.assert",
        """(%x: f64) -> f64 {
          %zero = arith.constant 0.0 : f64
          %is_positive = arith.cmpf ogt, %x, %zero : f64
          cf.assert %is_positive, "no logarithm"
          %y = math.log %x : f64
          return %y : f64
        }""",
        0.9,
        order=1,
    ),
]
