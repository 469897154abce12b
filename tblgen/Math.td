include "Common.td"

class Unary<string name, dag partial> : Elementwise<"math." # name, (Operands $x), [partial]>;

def Cos : Op<"math.cos">;
def Exp : Op<"math.exp">;
def Sqrt : Op<"math.sqrt">;
def CopySign : Op<"math.copysign">;

defvar ln2 = "0.6931471805599453";
defvar ln10 = "2.302585092994046";
defvar twoOverRootPi = "1.1283791670955126";
defvar oneMinusSquare = (Mul (Sub 1, $x), (Add 1, $x));
defvar gaussian = (Mul twoOverRootPi, (Exp (Neg (Mul $x, $x))));

def : Unary<"sqrt", (Div Seed, (Mul 2, Result))>;
def : Unary<"rsqrt", (Mul Seed, (Div (Mul "-0.5", Result), $x))>;
def : Unary<"cbrt", (Div Seed, (Mul 3, (Mul Result, Result)))>;

def : Unary<"exp", (Mul Seed, Result)>;
def : Unary<"exp2", (Mul Seed, (Mul ln2, Result))>;
def : Unary<"expm1", (Mul Seed, (Exp $x))>;
def : Unary<"log", (Div Seed, $x)>;
def : Unary<"log2", (Div Seed, (Mul ln2, $x))>;
def : Unary<"log10", (Div Seed, (Mul ln10, $x))>;
def : Unary<"log1p", (Div Seed, (Add 1, $x))>;

def : Unary<"sin", (Mul Seed, (Cos $x))>;
def : Unary<"cos", (Mul Seed, (Neg (Op<"math.sin"> $x)))>;
def : Unary<"tan", (Mul Seed, (Add 1, (Mul Result, Result)))>;
def : Unary<"asin", (Div Seed, (Sqrt oneMinusSquare))>;
def : Unary<"acos", (Div Seed, (Neg (Sqrt oneMinusSquare)))>;
def : Unary<"atan", (Div Seed, (Add 1, (Mul $x, $x)))>;

def : Unary<"sinh", (Mul Seed, (Op<"math.cosh"> $x))>;
def : Unary<"cosh", (Mul Seed, (Op<"math.sinh"> $x))>;
def : Unary<"tanh", (Mul Seed, (Mul (Sub 1, Result), (Add 1, Result)))>;
def : Unary<"asinh", (Div Seed, (Sqrt (Add 1, (Mul $x, $x))))>;
def : Unary<"acosh", (Div Seed, (Mul (Sqrt (Sub $x, 1)), (Sqrt (Add $x, 1))))>;
def : Unary<"atanh", (Div Seed, oneMinusSquare)>;

def : Unary<"erf", (Mul Seed, gaussian)>;
def : Unary<"erfc", (Mul Seed, (Neg gaussian))>;

// abs'(0) = 1.
def : Unary<"absf", (Select (AtLeast $x, 0), Seed, (Neg Seed))>;
def : Elementwise<"math.copysign", (Operands $x, $y),
                  [(Mul Seed, (Mul (CopySign 1, $x), (CopySign 1, $y))), (Zero)]>;

defvar squaredNorm = (Add (Mul $x, $x), (Mul $y, $y));
def : Elementwise<"math.atan2", (Operands $y, $x),
                  [(Mul Seed, (Div $x, squaredNorm)), (Mul Seed, (Neg (Div $y, squaredNorm)))]>;

def : Elementwise<"math.fma", (Operands $x, $y, $z), [(Mul Seed, $y), (Mul Seed, $x), (Just Seed)]>;

// The selects keep 0 * inf out of both partials at x = 0, and change nothing elsewhere, so that
// higher derivatives are right too.
def : Elementwise<"math.powf", (Operands $x, $y), [
  (Mul Seed, (Mul $y, (Op<"math.powf"> $x,
                       (Select (Both (Equal $x, 0), (Equal $y, 0)), 0, (Sub $y, 1))))),
  (Mul Seed, (Mul Result, (Op<"math.log"> (Select (Equal $x, 0), 1, $x))))
]>;
def : Elementwise<"math.fpowi", (Operands $x, $n), [
  (Mul Seed, (Mul (Convert $n, $x), (Op<"math.fpowi"> $x, (Select (Equal $n, 0), 0, (Sub $n, 1))))),
  (Zero)
]>;

// At a bound, the derivative goes to the value.
def : Elementwise<"math.clampf", (Operands $x, $low, $high), [
  (Select (Equal Result, $x), Seed, 0),
  (Select (Equal Result, $x), 0, (Select (Equal Result, $low), Seed, 0)),
  (Select (Equal Result, $x), 0, (Select (Equal Result, $low), 0, Seed))
]>;

foreach name = ["ceil", "floor", "round", "roundeven", "trunc",
                "isfinite", "isinf", "isnan", "isnormal"] in
  def : Inactive<"math." # name>;
