from rule_samples import Sample, variants

POINTS = {
    **dict.fromkeys("addf subf mulf divf maximumf minimumf".split(), (0.6, -1.3)),
    **dict.fromkeys("maxnumf minnumf".split(), (-1.3, 0.6)),
    "negf": (0.6,),
    "remf": (-1.5, 1.0),
}

EXTREMA = ("maximumf", "minimumf", "maxnumf", "minnumf")

ELEMENTWISE = variants("arith", POINTS)
for sample in ELEMENTWISE:
    # These have an expansion only if a constant comes first.
    if (name := sample.rules[0]).removeprefix("arith.") in EXTREMA:
        sample.rules = [f"{table}:{name}" for table in ("forward", "reverse", "batch")]

SAMPLES = [
    *ELEMENTWISE,
    Sample(
        " ".join(f"expansion:arith.{name}" for name in EXTREMA),
        f"""(%x: f64) -> (f64, f64, f64, f64) {{
          %one = arith.constant 1.0 : f64
          {" ".join(f"%{name} = arith.{name} %one, %x : f64" for name in EXTREMA)}
          return {", ".join(f"%{name}" for name in EXTREMA)} : f64, f64, f64, f64
        }}""",
        0.6,
        order=1,
    ),
    Sample(
        "arith.extf arith.truncf",
        """(%x: f32, %y: tensor<2xf64>) -> (f64, tensor<2xf32>) {
          %wide = arith.extf %x : f32 to f64
          %narrow = arith.truncf %y : tensor<2xf64> to tensor<2xf32>
          return %wide, %narrow : f64, tensor<2xf32>
        }""",
        *(0.6, [0.3, -1.2]),
    ),
    Sample(
        "arith.select arith.cmpf",
        """(%x: f64, %y: f64, %t: tensor<3xf64>, %u: tensor<3xf64>)
            -> (f64, tensor<3xf64>, tensor<3xf64>) {
          %less = arith.cmpf olt, %x, %y : f64
          %each = arith.cmpf olt, %t, %u : tensor<3xf64>
          %square = arith.mulf %t, %t : tensor<3xf64>
          %a = arith.select %less, %y, %x : f64
          %b = arith.select %less, %square, %u : tensor<3xf64>
          %c = arith.select %each, %square, %u : tensor<3xi1>, tensor<3xf64>
          return %a, %b, %c : f64, tensor<3xf64>, tensor<3xf64>
        }""",
        *(0.6, 0.61, [0.3, -1.2, 0.9], [0.5, -1.4, 0.91]),
    ),
    Sample(
        "arith.fptosi arith.sitofp arith.index_cast index.mul",
        """(%x: f64) -> (f64, index) {
          %whole = arith.fptosi %x : f64 to i32
          %index = arith.index_cast %whole : i32 to index
          %square = index.mul %index, %index
          %back = arith.sitofp %whole : i32 to f64
          %y = arith.mulf %back, %x : f64
          return %y, %square : f64, index
        }""",
        3.2,
    ),
    Sample(
        "tensor.bitcast",
        """(%x: tensor<2xf64>) -> tensor<2xf32> {
          %whole = arith.fptosi %x : tensor<2xf64> to tensor<2xi32>
          %bits = tensor.bitcast %whole : tensor<2xi32> to tensor<2xf32>
          return %bits : tensor<2xf32>
        }""",
        [3.2, 1.5],
        order=1,
    ),
]
