from rule_samples import Sample, one_op, variants

POINTS = {
    **dict.fromkeys("acos asin atan atanh cos cosh erf erfc exp exp2 expm1".split(), (-0.4,)),
    **dict.fromkeys("absf cbrt log1p sin sinh tan tanh".split(), (-0.6,)),
    **dict.fromkeys("acosh asinh log log10 log2 rsqrt sqrt".split(), (1.9,)),
    "atan2": (0.6, -1.3),
    "copysign": (0.6, -1.3),
    "fma": (0.6, -1.3, 0.9),
    "powf": (1.4, -0.7),
}

SAMPLES = [
    *variants("math", POINTS),
    one_op("math.powf", "tensor<?xf32>", [1.4, 0.6], [-0.7, 1.2], order=1),
    Sample(
        "math.clampf",
        """(%x: f64, %low: f64, %high: f64) -> (f64, f64, f64) {
          %inside = math.clampf %x to [%low, %high] : f64
          %below = math.clampf %low to [%x, %high] : f64
          %above = math.clampf %high to [%low, %x] : f64
          return %inside, %below, %above : f64, f64, f64
        }""",
        *(0.5, -0.3, 1.2),
    ),
    Sample(
        "math.fpowi",
        """(%x: f64, %n: i32) -> f64 {
          %y = math.fpowi %x, %n : f64, i32
          return %y : f64
        }""",
        *(-1.3, -3),
    ),
    Sample(
        "expansion:math.sincos",
        """(%x: f64) -> (f64, f64) {
          %s, %c = math.sincos %x : f64
          return %s, %c : f64, f64
        }""",
        0.8,
    ),
    Sample(
        "math.floor math.ceil math.round math.roundeven math.trunc",
        """(%x: f64) -> f64 {
          %a = math.floor %x : f64
          %b = math.ceil %x : f64
          %c = math.round %x : f64
          %d = math.roundeven %x : f64
          %e = math.trunc %x : f64
          %p = math.fma %a, %x, %b : f64
          %q = math.fma %c, %p, %d : f64
          %y = math.fma %e, %q, %x : f64
          return %y : f64
        }""",
        -1.3,
    ),
]
