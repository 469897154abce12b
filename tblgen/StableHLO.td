// The elementwise ops of StableHLO and CHLO. Each takes real numbers, and most take complex ones.

include "Common.td"

class Hlo<string name> : Op<"stablehlo." # name>;
class Unary<string name, dag partial> : Holomorphic<name, (Operands $x), [partial]>;
class Binary<string name, dag first, dag second>
    : Holomorphic<name, (Operands $x, $y), [first, second]>;

def Exp : Hlo<"exponential">;
def Sqrt : Hlo<"sqrt">;
def Polygamma : Op<"chlo.polygamma">;

// Methods of `enzyme_mlir.rules.stablehlo.algebra.Algebra`.
class Scaling<string method_> : Additive<method_, method_, [0]>;
def Cast : Scaling<"convert">;
def First : Scaling<"first">;
def Second : Scaling<"second">;
def Untied : Scaling<"untied">;
def Direction : Helper<"direction">;
def BesselSlope : Helper<"bessel_slope">;

defvar oneMinusSquare = (Mul (Sub 1, $x), (Add 1, $x));
defvar onePlusSquare = (Add 1, (Mul $x, $x));
defvar squaredNorm = (Add (Mul $x, $x), (Mul $y, $y));
defvar gaussian = (Mul "1.1283791670955126", (Exp (Neg (Mul $x, $x))));

// Sums need no conjugates, so they count as real ops.
def : Elementwise<"stablehlo.add", (Operands $x, $y), [(Just Seed), (Just Seed)]>;
def : Elementwise<"stablehlo.subtract", (Operands $x, $y), [(Just Seed), (Neg Seed)]>;
def : Elementwise<"stablehlo.negate", (Operands $x), [(Neg Seed)]>;
def : Binary<"stablehlo.multiply", (Mul Seed, $y), (Mul Seed, $x)>;
def : Binary<"stablehlo.divide", (Div Seed, $y), (Mul Seed, (Neg (Div Result, $y)))>;
def : Binary<"stablehlo.remainder", (Just Seed),
             (Mul Seed, (Hlo<"round_nearest_afz"> (Div (Sub Result, $x), $y)))>;
def : Binary<"stablehlo.atan2", (Mul Seed, (Div $y, squaredNorm)),
             (Mul Seed, (Neg (Div $x, squaredNorm)))>;
// The selects keep 0 * inf out of both partials at x = 0.
def : Binary<"stablehlo.power",
  (Mul Seed, (Mul $y, (Hlo<"power"> $x,
                       (Select (Both (Equal $x, 0), (Equal $y, 0)), 0, (Sub $y, 1))))),
  (Mul Seed, (Mul Result, (Hlo<"log"> (Select (Equal $x, 0), 1, $x))))>;

def : Holomorphic<"stablehlo.fma", (Operands $x, $y, $z),
                  [(Mul Seed, $y), (Mul Seed, $x), (Just Seed)]>;

def : Unary<"chlo.square", (Mul Seed, (Add $x, $x))>;
def : Unary<"stablehlo.sqrt", (Div Seed, (Add Result, Result))>;
def : Unary<"stablehlo.rsqrt", (Mul Seed, (Div (Mul "-0.5", Result), $x))>;
def : Unary<"stablehlo.cbrt", (Div Seed, (Mul 3, (Mul Result, Result)))>;
def : Unary<"stablehlo.exponential", (Mul Seed, Result)>;
def : Unary<"stablehlo.exponential_minus_one", (Mul Seed, (Exp $x))>;
def : Unary<"stablehlo.log", (Div Seed, $x)>;
def : Unary<"stablehlo.log_plus_one", (Div Seed, (Add 1, $x))>;
def : Unary<"stablehlo.logistic", (Mul Seed, (Mul Result, (Sub 1, Result)))>;

def : Unary<"stablehlo.sine", (Mul Seed, (Hlo<"cosine"> $x))>;
def : Unary<"stablehlo.cosine", (Mul Seed, (Neg (Hlo<"sine"> $x)))>;
foreach dialect = ["stablehlo", "chlo"] in
  def : Unary<dialect # ".tan", (Mul Seed, (Add 1, (Mul Result, Result)))>;
def : Unary<"chlo.asin", (Div Seed, (Sqrt oneMinusSquare))>;
def : Unary<"chlo.acos", (Div Seed, (Neg (Sqrt oneMinusSquare)))>;
def : Unary<"chlo.atan", (Div Seed, onePlusSquare)>;

def : Unary<"chlo.sinh", (Mul Seed, (Op<"chlo.cosh"> $x))>;
def : Unary<"chlo.cosh", (Mul Seed, (Op<"chlo.sinh"> $x))>;
def : Unary<"stablehlo.tanh", (Mul Seed, (Mul (Sub 1, Result), (Add 1, Result)))>;
def : Unary<"chlo.asinh", (Div Seed, (Sqrt onePlusSquare))>;
def : Unary<"chlo.acosh", (Div Seed, (Mul (Sqrt (Sub $x, 1)), (Sqrt (Add $x, 1))))>;
def : Unary<"chlo.atanh", (Div Seed, oneMinusSquare)>;

def : Unary<"chlo.erf", (Mul Seed, gaussian)>;
def : Unary<"chlo.erfc", (Mul Seed, (Neg gaussian))>;
def : Unary<"chlo.erf_inv", (Mul Seed, (Mul "0.886226925452758", (Exp (Mul Result, Result))))>;
def : Unary<"chlo.lgamma", (Mul Seed, (Op<"chlo.digamma"> $x))>;
def : Unary<"chlo.digamma", (Mul Seed, (Polygamma 1, $x))>;
def : Unary<"chlo.bessel_i1e", (Mul Seed, (BesselSlope $x))>;
// The order is a whole number.
def : Elementwise<"chlo.polygamma", (Operands $n, $x),
                  [(Zero), (Mul Seed, (Polygamma (Add $n, 1), $x))]>;
// An active exponent is refused before this rule is reached.
def : Binary<"chlo.zeta", (Zero), (Mul Seed, (Neg (Mul $x, (Op<"chlo.zeta"> (Add $x, 1), $y))))>;
def : Binary<"chlo.next_after", (Just Seed), (Zero)>;

// A derivative is converted to the type that it needs, which takes the real part if need be.
foreach name = ["convert", "real", "reduce_precision"] in
  def : Elementwise<"stablehlo." # name, (Operands $x), [(Just Seed)]>;
def : Transposed<"stablehlo.imag", (Operands $x), [(Im Seed)], [(Complex 0, Seed)]>;
def : Transposed<"stablehlo.complex", (Operands $x, $y),
                 [(Complex Seed, 0), (Complex 0, Seed)], [(Re Seed), (Im Seed)]>;
def : Elementwise<"chlo.conj", (Operands $x), [(Conj Seed)]>;
def : Transposed<"stablehlo.abs", (Operands $x), [(Mul Seed, (Conj (Direction $x)))],
                 [(Mul (Cast Seed, $x), (Direction $x))]>;

def : Elementwise<"stablehlo.select", (Operands $p, $x, $y),
                  [(Zero), (Select $p, Seed, 0), (Select $p, 0, Seed)]>;
foreach name = ["maximum", "minimum"] in
  def : Elementwise<"stablehlo." # name, (Operands $x, $y),
                    [(First Seed, $x, $y, Result), (Second Seed, $x, $y, Result)]>;
def : Elementwise<"stablehlo.clamp", (Operands $low, $x, $high), [
  (Select (Equal Result, $x), 0, (Select (Equal Result, $high), 0, Seed)),
  (Untied (Untied (Select (Equal Result, $x), Seed, 0), $x, $low), $x, $high),
  (Select (Equal Result, $x), 0, (Select (Equal Result, $high), Seed, 0))
]>;
