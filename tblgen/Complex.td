include "Common.td"

class Analytic<string name, dag partial> : Holomorphic<"complex." # name, (Operands $x), [partial]>;

def : Holomorphic<"complex.add", (Operands $x, $y), [(Just Seed), (Just Seed)]>;
def : Holomorphic<"complex.sub", (Operands $x, $y), [(Just Seed), (Neg Seed)]>;
def : Holomorphic<"complex.mul", (Operands $x, $y), [(Mul Seed, $y), (Mul Seed, $x)]>;
def : Holomorphic<"complex.div", (Operands $x, $y),
                  [(Div Seed, $y), (Mul Seed, (Neg (Div Result, $y)))]>;

def : Analytic<"neg", (Neg Seed)>;
def : Analytic<"sqrt", (Div Seed, (Add Result, Result))>;
def : Analytic<"rsqrt", (Mul Seed, (Neg (Div Result, (Add $x, $x))))>;
def : Analytic<"exp", (Mul Seed, Result)>;
def : Analytic<"expm1", (Mul Seed, (Op<"complex.exp"> $x))>;
def : Analytic<"log", (Div Seed, $x)>;
def : Analytic<"log1p", (Div Seed, (Add 1, $x))>;
def : Analytic<"sin", (Mul Seed, (Op<"complex.cos"> $x))>;
def : Analytic<"cos", (Mul Seed, (Neg (Op<"complex.sin"> $x)))>;
def : Analytic<"tan", (Mul Seed, (Add 1, (Mul Result, Result)))>;
def : Analytic<"tanh", (Mul Seed, (Sub 1, (Mul Result, Result)))>;

defvar sumOfSquares = (Add (Mul $x, $x), (Mul $y, $y));
def : Holomorphic<"complex.atan2", (Operands $y, $x),
                  [(Mul Seed, (Div $x, sumOfSquares)), (Mul Seed, (Neg (Div $y, sumOfSquares)))]>;

def : Holomorphic<"complex.pow", (Operands $x, $y), [
  (Mul Seed, (Mul $y, (Op<"complex.pow"> $x,
                       (Select (Both (Equal $x, 0), (Equal $y, 0)), 0, (Sub $y, 1))))),
  (Mul Seed, (Mul Result, (Op<"complex.log"> (Select (Equal $x, 0), 1, $x))))
]>;
def : Holomorphic<"complex.powi", (Operands $x, $n), [
  (Mul Seed, (Mul (Convert $n, $x),
                  (Op<"complex.powi"> $x, (Select (Equal $n, 0), 0, (Sub $n, 1))))),
  (Zero)
]>;

// The rest are not complex-differentiable. Their adjoints are transposes over the real numbers.
def : Transposed<"complex.conj", (Operands $x), [(Conj Seed)], [(Conj Seed)]>;
def : Transposed<"complex.re", (Operands $x), [(Re Seed)], [(Complex Seed, 0)]>;
def : Transposed<"complex.im", (Operands $x), [(Im Seed)], [(Complex 0, Seed)]>;
def : Transposed<"complex.create", (Operands $x, $y),
                 [(Complex Seed, 0), (Complex 0, Seed)], [(Re Seed), (Im Seed)]>;

// A real function of a complex number, with its gradient.
class Real<string name, dag byRe, dag byIm>
    : Transposed<"complex." # name, (Operands $x),
                 [(Add (Mul (Re Seed), byRe), (Mul (Im Seed), byIm))],
                 [(Complex (Mul Seed, byRe), (Mul Seed, byIm))]>;

// At zero the direction is 1, as for the real absolute value.
defvar length = (Select (Equal Result, 0), 1, Result);
def : Real<"abs", (Select (Equal Result, 0), 1, (Div (Re $x), length)), (Div (Im $x), length)>;
def : Real<"angle", (Im (Div 1, $x)), (Re (Div 1, $x))>;

// x / |x| turns with the part of the seed that is perpendicular to it. The map is symmetric.
defvar turn = (Div (Sub (Mul (Im Seed), (Re Result)), (Mul (Re Seed), (Im Result))),
                   (Re (Mul $x, (Conj Result))));
defvar turned = (Complex (Mul turn, (Neg (Im Result))), (Mul turn, (Re Result)));
def : Transposed<"complex.sign", (Operands $x), [turned], [turned]>;

def : Inactive<"complex.eq">;
def : Inactive<"complex.neq">;
