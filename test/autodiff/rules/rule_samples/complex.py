from rule_samples import Sample, one_op

C, Z, W = "complex<f64>", 0.6 - 0.4j, -0.3 + 0.9j
UNARY = "conj cos exp expm1 log log1p neg rsqrt sign sin sqrt tan tanh"

SAMPLES = [
    *(one_op(f"complex.{op}", C, Z) for op in UNARY.split()),
    *(one_op(f"complex.{op}", C, Z, W) for op in "add atan2 div mul pow sub".split()),
    *(one_op(f"complex.{op}", C, W, result="f64") for op in "abs angle im re".split()),
    *(one_op(f"complex.{op}", "complex<f32>", Z, W, order=1) for op in ("div", "mul")),
    Sample(
        "complex.create",
        """(%re: f64, %im: f64) -> complex<f64> {
          %z = complex.create %re, %im : complex<f64>
          return %z : complex<f64>
        }""",
        *(0.6, -0.4),
    ),
    Sample(
        "complex.powi",
        """(%z: complex<f64>, %n: i32) -> complex<f64> {
          %y = complex.powi %z, %n : complex<f64>, i32
          return %y : complex<f64>
        }""",
        *(Z, 3),
    ),
]
