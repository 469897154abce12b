include "Formulas.td"

class Analytic<string name, dag partial>
    : Holomorphic<"complex." # name, (Operands $x), [partial]>, Widened;

def : Holomorphic<"complex.neg", (Operands $x), [(Neg Seed)]>;
def : Holomorphic<"complex.add", (Operands $x, $y), [(Just Seed), (Just Seed)]>;
def : Holomorphic<"complex.sub", (Operands $x, $y), [(Just Seed), (Neg Seed)]>;
def : Holomorphic<"complex.mul", (Operands $x, $y), [(Mul Seed, $y), (Mul Seed, $x)]>;
def : Holomorphic<"complex.div", (Operands $x, $y), divRule>, Widened;
def : Holomorphic<"complex.atan2", (Operands $x, $y), atan2Rule>, Widened;
def : Holomorphic<"complex.pow", (Operands $x, $y), powRule>, Widened;
def : Holomorphic<"complex.powi", (Operands $x, $n), powiRule>, Widened;

def : Analytic<"sqrt", sqrtRule>;
def : Analytic<"rsqrt", rsqrtRule>;
def : Analytic<"exp", expRule>;
def : Analytic<"expm1", expm1Rule>;
def : Analytic<"log", logRule>;
def : Analytic<"log1p", log1pRule>;
def : Analytic<"sin", sinRule>;
def : Analytic<"cos", cosRule>;
def : Analytic<"tan", tanRule>;
def : Analytic<"tanh", tanhRule>;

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
                 [(Complex (Mul Seed, byRe), (Mul Seed, byIm))]>, Widened;

// At zero the direction is 1, as for the real absolute value.
defvar direction = (Unit (Select (Equal $x, 0), 1, $x));
def : Real<"abs", (Re direction), (Im direction)>;

defvar angleByRe = (Neg (AngleSlope (Im $x), (Re $x)));
defvar angleByIm = (AngleSlope (Re $x), (Im $x));
def : Real<"angle", angleByRe, angleByIm>;

// x / |x| turns with the angle. The map is symmetric.
defvar turn = (Add (Mul (Re Seed), angleByRe), (Mul (Im Seed), angleByIm));
defvar turned = (Complex (Mul turn, (Neg (Im (Unit $x)))), (Mul turn, (Re (Unit $x))));
def : Transposed<"complex.sign", (Operands $x), [turned], [turned]>, Widened;

def : Inactive<"complex.eq">;
def : Inactive<"complex.neq">;
