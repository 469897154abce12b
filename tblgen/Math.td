include "Formulas.td"

class Unary<string name, dag partial>
    : Elementwise<"math." # name, (Operands $x), [partial]>, Widened;

def CopySign : Op<"math.copysign">;

def : Unary<"sqrt", sqrtRule>;
def : Unary<"rsqrt", rsqrtRule>;
def : Unary<"cbrt", cbrtRule>;

def : Unary<"exp", expRule>;
def : Unary<"expm1", expm1Rule>;
def : Unary<"log", logRule>;
def : Unary<"log1p", log1pRule>;
def : Unary<"log2", (Div (Mul Seed, "1.4426950408889634"), $x)>;
def : Unary<"log10", (Div (Mul Seed, "0.4342944819032518"), $x)>;
// The result overflows before its derivative does.
defvar rootOfExp2 = (Op<"math.exp2"> (Mul $x, "0.5"));
def : Unary<"exp2", (Mul Seed, (Mul (Mul rootOfExp2, "0.6931471805599453"), rootOfExp2))>;

def : Unary<"sin", sinRule>;
def : Unary<"cos", cosRule>;
def : Unary<"tan", tanRule>;
def : Unary<"asin", asinRule>;
def : Unary<"acos", acosRule>;
def : Unary<"atan", atanRule>;

def : Unary<"sinh", sinhRule>;
def : Unary<"cosh", coshRule>;
def : Unary<"tanh", tanhRule>;
def : Unary<"asinh", asinhRule>;
def : Unary<"acosh", acoshRule>;
def : Unary<"atanh", atanhRule>;

def : Unary<"erf", erfRule>;
def : Unary<"erfc", erfcRule>;

// abs'(0) = 1.
def : Elementwise<"math.absf", (Operands $x), [(Select (AtLeast $x, 0), Seed, (Neg Seed))]>;
def : Elementwise<"math.copysign", (Operands $x, $y),
                  [(Mul Seed, (Mul (CopySign 1, $x), (CopySign 1, $y))), (Zero)]>;

def : Elementwise<"math.fma", (Operands $x, $y, $z), [(Mul Seed, $y), (Mul Seed, $x), (Just Seed)]>;

def : Elementwise<"math.atan2", (Operands $x, $y), atan2Rule>, Widened;
def : Elementwise<"math.powf", (Operands $x, $y), powRule>, Widened;
def : Elementwise<"math.fpowi", (Operands $x, $n), powiRule>, Widened;

// At a bound, the derivative goes to the value.
def : Elementwise<"math.clampf", (Operands $x, $low, $high), [
  (Select (Equal Result, $x), Seed, 0),
  (Select (Equal Result, $x), 0, (Select (Equal Result, $low), Seed, 0)),
  (Select (Equal Result, $x), 0, (Select (Equal Result, $low), 0, Seed))
]>;

foreach name = ["ceil", "floor", "round", "roundeven", "trunc",
                "isfinite", "isinf", "isnan", "isnormal"] in
  def : Inactive<"math." # name>;
