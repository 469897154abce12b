// The elementwise ops of StableHLO and CHLO. Each takes real numbers, and most take complex ones.

include "Formulas.td"

class Unary<string name, dag partial> : Holomorphic<name, (Operands $x), [partial]>, Widened;
class Binary<string name, list<dag> partials>
    : Holomorphic<name, (Operands $x, $y), partials>, Widened;

// What `enzyme_mlir.jax` takes in place of a rule that holds over the whole range. These cost no
// more than JAX's own, and saturate and overflow where those do.
class Plain<list<dag> partials> { list<dag> plain = partials; }
class PlainSlope<dag slope> : Plain<[(Mul Seed, slope)]>;

// Methods of `enzyme_mlir.autodiff.rules.stablehlo.hlo_elementwise.Algebra`.
class Scaling<string method_> : Additive<method_, method_, [0]>;
def Cast : Scaling<"convert">;
def First : Scaling<"first">;
def Second : Scaling<"second">;
def Direction : Helper<"direction">;
def BesselSlope : Helper<"bessel_slope">;

// Sums need no conjugates, so they count as real ops.
def : Elementwise<"stablehlo.add", (Operands $x, $y), [(Just Seed), (Just Seed)]>;
def : Elementwise<"stablehlo.subtract", (Operands $x, $y), [(Just Seed), (Neg Seed)]>;
def : Elementwise<"stablehlo.negate", (Operands $x), [(Neg Seed)]>;
def : Holomorphic<"stablehlo.multiply", (Operands $x, $y), [(Mul Seed, $y), (Mul Seed, $x)]>;
def : Holomorphic<"stablehlo.fma", (Operands $x, $y, $z),
                  [(Mul Seed, $y), (Mul Seed, $x), (Just Seed)]>;
def : Holomorphic<"chlo.square", (Operands $x), [(Mul Seed, (Add $x, $x))]>;

def : Binary<"stablehlo.divide", divRule>,
      Plain<[(Div Seed, $y), (Mul (Div Seed, $y), (Neg Result))]>;
def : Binary<"stablehlo.remainder", [
  (Just Seed), (Mul Seed, (Op<"stablehlo.round_nearest_afz"> (Div (Sub Result, $x), $y)))]>;
def : Binary<"stablehlo.atan2", atan2Rule>;
defvar exponent = (Select (Both (Equal $y, 0), (Equal $x, 0)), 0, (Sub $y, 1));
def : Binary<"stablehlo.power", powRule>,
      Plain<[(Mul Seed, (Mul $y, (Pow $x, exponent))), (Mul Seed, (Mul (Log base), Result))]>;

def : Unary<"stablehlo.sqrt", sqrtRule>, PlainSlope<(Div "0.5", Result)>;
def : Unary<"stablehlo.rsqrt", rsqrtRule>;
def : Unary<"stablehlo.cbrt", cbrtRule>;
def : Unary<"stablehlo.exponential", expRule>;
def : Unary<"stablehlo.exponential_minus_one", expm1Rule>;
def : Unary<"stablehlo.log", logRule>;
def : Unary<"stablehlo.log_plus_one", log1pRule>;
def : Unary<"stablehlo.logistic", (Mul Seed, (Mul (SechSquared (Mul $x, "0.5")), "0.25"))>,
      PlainSlope<(Mul Result, (Sub 1, Result))>;

def : Unary<"stablehlo.sine", sinRule>, PlainSlope<(Cos $x)>;
def : Unary<"stablehlo.cosine", cosRule>, PlainSlope<(Neg (Sin $x))>;
def : Unary<"stablehlo.tan", tanRule>;
def : Unary<"chlo.tan", tanRule>;
def : Unary<"chlo.asin", asinRule>;
def : Unary<"chlo.acos", acosRule>;
def : Unary<"chlo.atan", atanRule>, Plain<[(Div Seed, (Add 1, (Mul $x, $x)))]>;

def : Unary<"chlo.sinh", sinhRule>, PlainSlope<(Op<"chlo.cosh"> $x)>;
def : Unary<"chlo.cosh", coshRule>, PlainSlope<(Op<"chlo.sinh"> $x)>;
def : Unary<"stablehlo.tanh", tanhRule>, PlainSlope<(Mul (Add 1, Result), (Sub 1, Result))>;
def : Unary<"chlo.asinh", asinhRule>;
def : Unary<"chlo.acosh", acoshRule>;
def : Unary<"chlo.atanh", atanhRule>;

defvar bell = (Mul (Exp (Neg (Mul $x, $x))), "1.1283791670955126");
def : Unary<"chlo.erf", erfRule>, PlainSlope<bell>;
def : Unary<"chlo.erfc", erfcRule>, PlainSlope<(Neg bell)>;
def : Unary<"chlo.erf_inv", (Mul Seed, (ErfInvSlope $x, Result))>,
      PlainSlope<(Mul (Exp (Mul Result, Result)), "0.886226925452758")>;
def : Unary<"chlo.lgamma", (Mul Seed, (Op<"chlo.digamma"> $x))>;
def : Unary<"chlo.digamma", (Mul Seed, (Trigamma $x))>;
def : Unary<"chlo.bessel_i1e", (Mul Seed, (BesselSlope $x))>;
// The order is a whole number.
def : Elementwise<"chlo.polygamma", (Operands $n, $x),
                  [(Zero), (Mul Seed, (PolygammaSlope $n, $x))]>, Widened;
// An active exponent is refused before this rule is reached.
def : Binary<"chlo.zeta", [(Zero), (Mul Seed, (ScaledZeta (Neg $x), (Add $x, 1), $y))]>;
def : Elementwise<"chlo.next_after", (Operands $x, $y), [(Just Seed), (Zero)]>;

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
  (Select (Equal Result, $x), Seed, 0),
  (Select (Equal Result, $x), 0, (Select (Equal Result, $high), Seed, 0))
]>;
