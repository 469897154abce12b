// Partial derivatives that take care to compute, shared by all dialects.
//
// Each holds over the whole range of its type: no step overflows, underflows or cancels where the
// result does not. Each is also differentiated again, so it is an identity whatever its conditions
// choose. Scales and splits are piecewise constant, and a select picks the operands of a step that
// could fail, not its result.

#ifndef ENZYME_RULES_FORMULAS
#define ENZYME_RULES_FORMULAS

include "Common.td"

// A function of primal values. If the first is complex, `complexBody` takes the place of `body`.
class Formula<string summary_, dag operands_, dag body_, dag complexBody_ = body_> {
  string summary = summary_;
  dag operands = operands_;
  dag body = body_;
  dag complexBody = complexBody_;
}

// Marks a rule that is computed in f32 for narrower types, and rounded once.
class Widened;

// A function of `math`, or the same function in the dialect of its operands.
class Elementary<string name> : Op<"math." # name> { let method = "elementary"; }
def Abs : Elementary<"absf">;
def Cos : Elementary<"cos">;
def Exp : Elementary<"exp">;
def Floor : Elementary<"floor">;
def Log : Elementary<"log">;
def Pow : Elementary<"powf">;
def Sin : Elementary<"sin">;
def Sqrt : Elementary<"sqrt">;
def Tanh : Elementary<"tanh">;

def Less : Helper<"less">;
def Either : Helper<"either">;
// The first argument, a number, in the type of the second.
def Like : Helper<"like">;
// A power of two whose exponent is that fraction of the range of the second argument's type.
def Bound : Helper<"bound">;

// Sizes and scales

def Size : Formula<"|x|, or within a factor of 2 of it", (Operands $x),
  (Abs $x), (Add (Abs (Re $x)), (Abs (Im $x)))>;
def TimesI : Formula<"i x", (Operands $x), (Complex (Neg (Im $x)), (Re $x))>;
def Scaled : Formula<"x s, for a real s", (Operands $x, $s),
  (Mul $x, $s), (Complex (Mul (Re $x), $s), (Mul (Im $x), $s))>;

def IsSubnormal : Formula<"whether x is subnormal", (Operands $x),
  (Both (Less (Size $x), (Bound -1, (Size $x))), (Less 0, (Size $x)))>;
def IsRegular : Formula<"whether x is finite and not 0", (Operands $x),
  (Less (Mul (Size $x), "0.5"), (Size $x))>;
def IsSmall : Formula<"whether a size is near underflow when squared", (Operands $x),
  (Less $x, (Bound "-0.38", $x))>;
def IsLarge : Formula<"whether a size is near overflow when squared", (Operands $x),
  (Less (Bound "0.48", $x), $x)>;

def Shrink : Formula<"a power of two that keeps a size from being large", (Operands $x),
  (Select (IsLarge $x), (Bound "-0.53", $x), 1)>;
def Grow : Formula<"a power of two that keeps a size from being small", (Operands $x),
  (Select (IsSmall $x), (Bound "0.69", $x), 1)>;

// Quotients

// A subnormal r has too few digits to be divided again, but then y * y cannot underflow.
class Quotient<dag direct> {
  dag slope = (Neg (Div (Select direct, $x, $r), (Select direct, (Mul $y, $y), $y)));
}
def QuotientSlope : Formula<"-x / y^2, given r = x / y", (Operands $x, $y, $r),
  Quotient<(IsSubnormal $r)>.slope, Quotient<(Both (IsSubnormal $r), (Less (Size $y), 1))>.slope>;

// Complex squares may cancel, and their factors do not.
def SumOfSquares : Formula<"x^2 + y^2", (Operands $x, $y),
  (Add (Mul $x, $x), (Mul $y, $y)), (Mul (Add $x, (TimesI $y)), (Sub $x, (TimesI $y)))>;

// The scale that is left over is applied where it cannot magnify an underflow.
defvar up = (Grow (Add (Size $x), (Size $y)));
defvar down = (Shrink (Add (Size $x), (Size $y)));
defvar scale = (Mul up, down);
def AngleSlope : Formula<"x / (x^2 + y^2)", (Operands $x, $y),
  (Scaled (Div (Scaled (Scaled $x, scale), up),
               (SumOfSquares (Scaled $x, scale), (Scaled $y, scale))), down)>;

// Shrinking by more than the modulus needs would flush a small part beside a large one.
defvar nudged = (Scaled $x, (Select (IsLarge (Size $x)), "0.5", (Grow (Size $x))));
def Unit : Formula<"x / |x|, for a complex x that is not 0", (Operands $x),
  (Complex (Div (Re nudged), (Abs nudged)), (Div (Im nudged), (Abs nudged)))>;

// Inverse trigonometric and hyperbolic functions

// Written so, 1 - x and 1 + x keep the sign of a zero imaginary part, which picks a side of a cut.
defvar oneMinus = (Complex (Sub 1, (Re $x)), (Neg (Im $x)));
defvar onePlus = (Complex (Add 1, (Re $x)), (Im $x));

def CosOfAsin : Formula<"sqrt(1 - x^2)", (Operands $x),
  (Sqrt (Mul (Sub 1, $x), (Add 1, $x))), (Mul (Sqrt oneMinus), (Sqrt onePlus))>;
def SinhOfAcosh : Formula<"sqrt(x - 1) sqrt(x + 1)", (Operands $x),
  (Mul (Sqrt (Sub $x, 1)), (Sqrt (Add $x, 1))), (Mul (Sqrt (Neg oneMinus)), (Sqrt onePlus))>;
def AtanhSlope : Formula<"1 / (1 - x^2)", (Operands $x),
  (Div 1, (Mul (Sub 1, $x), (Add 1, $x))), (Mul (Div 1, oneMinus), (Div 1, onePlus))>;

defvar shrink = (Shrink (Abs $x));
defvar shrunkNorm = (SumOfSquares shrink, (Mul $x, shrink));
def AtanSlope : Formula<"1 / (1 + x^2)", (Operands $x),
  (Mul (Div shrink, shrunkNorm), shrink), (AtanhSlope (TimesI $x))>;
def AsinhSlope : Formula<"1 / sqrt(1 + x^2)", (Operands $x),
  (Div shrink, (Sqrt shrunkNorm)), (Div 1, (CosOfAsin (TimesI $x)))>;

// Hyperbolic functions and tails

// XLA's sinh and cosh add log(1/2) to x, and exp magnifies the rounding of that.
defvar isNear = (Less (Abs $x), 2);
defvar near = (Select isNear, $x, 0);
defvar rootOfExp = (Exp (Mul (Abs $x), "0.5"));
defvar rising = (Mul (Mul rootOfExp, "0.5"), rootOfExp);
defvar falling = (Div "0.25", rising);
def RealCosh : Formula<"cosh(x), for a real x", (Operands $x),
  (Select isNear, (Elementary<"cosh"> near), (Add rising, falling))>;
def RealSinh : Formula<"sinh(x), for a real x", (Operands $x),
  (Select isNear, (Elementary<"sinh"> near),
          (Select (Less $x, 0), (Sub falling, rising), (Sub rising, falling)))>;

// The complex functions of MLIR and XLA subtract exponentials, which cancel.
def Cosh : Formula<"cosh(x)", (Operands $x), (RealCosh $x),
  (Complex (Mul (RealCosh (Re $x)), (Cos (Im $x))), (Mul (RealSinh (Re $x)), (Sin (Im $x))))>;
def Sinh : Formula<"sinh(x)", (Operands $x), (RealSinh $x),
  (Complex (Mul (RealSinh (Re $x)), (Cos (Im $x))), (Mul (RealCosh (Re $x)), (Sin (Im $x))))>;
def Cosine : Formula<"cos(x)", (Operands $x), (Cos $x), (Cosh (TimesI $x))>;
def Sine : Formula<"sin(x)", (Operands $x), (Sin $x), (Neg (TimesI (Sinh (TimesI $x))))>;

defvar decay = (Exp (Mul (Abs $x), -2));
def RealSechSquared : Formula<"1 / cosh(x)^2, for a real x", (Operands $x),
  (Div (Mul decay, 4), (Mul (Add 1, decay), (Add 1, decay)))>;
// XLA's tanh loses digits as it nears 1.
def RealTanh : Formula<"tanh(x), for a real x", (Operands $x),
  (Select isNear, (Tanh $x), (Div (Select (Less $x, 0), (Sub decay, 1), (Sub 1, decay)),
                                  (Add 1, decay)))>;
// cosh(a + i b) is cosh(a) times this.
defvar phase = (Complex (Cos (Im $x)), (Mul (RealTanh (Re $x)), (Sin (Im $x))));
def SechSquared : Formula<"1 / cosh(x)^2", (Operands $x),
  (RealSechSquared $x), (Scaled (Div 1, (Mul phase, phase)), (RealSechSquared (Re $x)))>;
def SecSquared : Formula<"1 / cos(x)^2, given r = tan(x)", (Operands $x, $r),
  (Add 1, (Mul $r, $r)), (SechSquared (TimesI $x))>;

// exp would magnify the rounding of x * x, so x is split into a head whose square is exact, and a
// rest. From 32 on, the result is 0 in every type.
defvar capped = (Select (Less 32, (Abs $x)), 32, $x);
defvar head = (Mul (Floor (Mul capped, 256)), "0.00390625");
def ErfSlope : Formula<"2 exp(-x^2) / sqrt(pi)", (Operands $x),
  (Mul (Mul (Exp (Mul (Sub head, capped), (Add head, capped))), "1.1283791670955126"),
       (Exp (Neg (Mul head, head))))>;

// Powers

def Half : Formula<"about y / 2, and whole if y is real", (Operands $y),
  (Floor (Mul $y, "0.5")), (Mul $y, "0.5")>;
def IsInexactLessOne : Formula<"whether rounding y - 1 could spoil a power", (Operands $y),
  (Either (Less $y, "0.5"), (Less 16777216, $y)), (Less (Size $y), "0.5")>;

// Where y - 1 would be rounded, x^y is divided by x instead. Where a large y would magnify what an
// underflow has lost, the power is taken in two factors. At y = 0, 1 / x must be finite.
defvar divides = (Both (Both (IsRegular $x), (IsInexactLessOne $y)),
                       (Either (Less 0, (Size $y)),
                               (Less (Bound -1, (Size $x)), (Mul (Size $x), 4))));
defvar split = (Select (Both (Less 4, (Size $y)),
                             (Both (IsRegular $x), (Less (Size $r), (Bound "-0.9", (Size $r))))),
                       (Half $y), 0);
defvar lowered = (Select (Either divides, (Equal $y, 0)), $y, (Sub $y, 1));
def PowerSlope : Formula<"y x^(y - 1), given r = x^y", (Operands $x, $y, $r),
  (Mul (Div (Mul $y, (Pow $x, (Sub lowered, split))), (Select divides, $x, 1)), (Pow $x, split))>;

// The logarithm may bring a power that is out of range back into it.
defvar isFar = (Both (IsRegular $x),
                     (Less (Select (Less (Size $r), (Bound 1, (Size $r))), (Size $r), 0),
                           (Bound "-0.8", (Size $r))));
defvar base = (Select (Equal $x, 0), 1, $x);
defvar root = (Pow base, (Select isFar, (Mul $y, "0.5"), 0));
def ExponentSlope : Formula<"x^y log(x), given r = x^y, and 0 at x = 0", (Operands $x, $y, $r),
  (Mul (Mul (Select isFar, root, $r), (Log base)), root)>;

// x / r has half the error of r * r.
def CbrtSquared : Formula<"r^2, given r = cbrt(x)", (Operands $x, $r),
  (Div (Select (IsRegular $x), $x, (Mul $r, $r)), (Select (IsRegular $x), $r, 1))>;

// For an integer n, too, a large power is taken in two factors.
// A constant n leaves constant exponents.
class WholePower<Op power> {
  defvar half = (Select (Either (Less $n, -4), (Less 4, $n)), (Div $n, 2), 0);
  defvar rest = (Select (Equal $n, 0), 0, (Sub (Sub $n, half), 1));
  dag slope = (Mul (Mul (Convert $n, $x), (power $x, rest)), (power $x, half));
}
def WholePowerSlope : Formula<"n x^(n - 1)", (Operands $x, $n),
  WholePower<Op<"math.fpowi">>.slope, WholePower<Op<"complex.powi">>.slope>;

// Functions that only CHLO has

def Zeta : Op<"chlo.zeta">;
def Nearest : Op<"stablehlo.round_nearest_even">;
defvar pi = "3.141592653589793";

// exp magnifies the error of r, so this follows one step of Newton's method from r.
defvar plainSlope = (Mul (Exp (Mul $r, $r)), "0.886226925452758");
defvar isInside = (Less (Abs $x), 1);
defvar newtonStep = (Mul (Sub (Op<"chlo.erfc"> (Abs $r)), (Sub 1, (Abs $x))),
                         (Select isInside, plainSlope, 0));
def ErfInvSlope : Formula<"sqrt(pi) exp(r^2) / 2, given r = erf_inv(x)", (Operands $x, $r),
  (Mul plainSlope, (Add 1, (Mul (Mul (Select isInside, (Abs $r), 0), 2), newtonStep)))>;

// XLA's zeta underflows early, so far out the Euler-Maclaurin series takes over.
defvar isDistant = (Less (Mul $s, 256), $x);
defvar distant = (Select isDistant, $x, (Mul $s, 256));
defvar ratio = (Div $s, distant);
defvar cubic = (Mul (Div (Add $s, 1), distant), (Div (Add $s, 2), distant));
defvar series = (Add (Div 1, (Sub $s, 1)),
                     (Div (Add (Mul (Sub 1, (Div cubic, 60)), (Div ratio, 12)), "0.5"), distant));
defvar rootOfTerm = (Pow distant, (Mul (Sub 1, $s), "0.5"));
def PositiveZeta : Formula<"c zeta(s, x), for x > 0", (Operands $c, $s, $x),
  (Select isDistant, (Mul (Mul (Mul $c, series), rootOfTerm), rootOfTerm),
          (Mul $c, (Zeta $s, (Select isDistant, 1, $x))))>;

// It is also wrong below about -9, so these reflect a negative x.
defvar isNegative = (Less $x, 0);
defvar mirrored = (PositiveZeta (Like 1, $x), (Like 2, $x), (Select isNegative, (Sub 1, $x), $x));
defvar sinc = (Div (Sin (Mul (Select isNegative, (Sub $x, (Nearest $x)), "0.5"), pi)), pi);
def Trigamma : Formula<"polygamma(1, x)", (Operands $x),
  (Select isNegative, (Sub (Div 1, (Mul sinc, sinc)), mirrored), mirrored)>;

def Alternating : Formula<"(-1)^n", (Operands $n), (Pow -1, $n)>;
defvar pastPole = (Select isNegative, (Sub $x, (Floor $x)), $x);
defvar beforePole = (Select isNegative, (Sub (Neg $x), (Floor (Neg $x))), 1);
defvar skipped = (Sub (Zeta $s, beforePole), (Zeta $s, (Select isNegative, (Sub 1, $x), 1)));
def ScaledZeta : Formula<"c zeta(s, x)", (Operands $c, $s, $x),
  (Add (PositiveZeta $c, $s, pastPole),
       (Select isNegative, (Mul (Mul $c, (Alternating $s)), skipped), 0))>;

// By Stirling's series, since exp would magnify the error of lgamma.
defvar stirling = !foldl((Just "-0.0019175269175269176"),
  ["0.0008417508417508417", "-0.0005952380952380953", "0.0007936507936507937",
   "-0.002777777777777778", "0.08333333333333333"], sum, term, (Add (Div sum, (Mul $n, $n)), term));
defvar rootOfPower = (Pow $n, (Mul $n, "0.5"));
def Factorial : Formula<"n!, for n > 0", (Operands $n),
  (Nearest (Mul (Mul (Mul rootOfPower, (Exp (Neg $n))), rootOfPower),
                (Mul (Sqrt (Mul $n, "6.283185307179586")), (Exp (Div stirling, $n)))))>;
def PolygammaSlope : Formula<"polygamma(n + 1, x)", (Operands $n, $x),
  (ScaledZeta (Mul (Alternating $n), (Factorial (Add $n, 1))), (Add $n, 2), $x)>;

// The rules that more than one dialect has, for `$x` and then `$y`

defvar divRule = [(Div Seed, $y), (Mul Seed, (QuotientSlope $x, $y, Result))];
defvar powRule = [(Mul Seed, (PowerSlope $x, $y, Result)),
                  (Mul Seed, (ExponentSlope $x, $y, Result))];
defvar atan2Rule = [(Mul Seed, (AngleSlope $y, $x)), (Mul Seed, (Neg (AngleSlope $x, $y)))];
defvar powiRule = [(Mul Seed, (WholePowerSlope $x, $n)), (Zero)];

defvar sqrtRule = (Div Seed, (Add Result, Result));
defvar rsqrtRule = (Mul Seed, (Div (Mul "-0.5", Result), $x));
defvar cbrtRule = (Div Seed, (Mul 3, (CbrtSquared $x, Result)));
defvar expRule = (Mul Seed, Result);
defvar expm1Rule = (Mul Seed, (Exp $x));
defvar logRule = (Div Seed, $x);
defvar log1pRule = (Div Seed, (Add 1, $x));

defvar sinRule = (Mul Seed, (Cosine $x));
defvar cosRule = (Mul Seed, (Neg (Sine $x)));
defvar tanRule = (Mul Seed, (SecSquared $x, Result));
defvar asinRule = (Div Seed, (CosOfAsin $x));
defvar acosRule = (Div Seed, (Neg (CosOfAsin $x)));
defvar atanRule = (Mul Seed, (AtanSlope $x));

defvar sinhRule = (Mul Seed, (Cosh $x));
defvar coshRule = (Mul Seed, (Sinh $x));
defvar tanhRule = (Mul Seed, (SechSquared $x));
defvar asinhRule = (Mul Seed, (AsinhSlope $x));
defvar acoshRule = (Div Seed, (SinhOfAcosh $x));
defvar atanhRule = (Mul Seed, (AtanhSlope $x));

defvar erfRule = (Mul Seed, (ErfSlope $x));
defvar erfcRule = (Mul Seed, (Neg (ErfSlope $x)));

#endif
