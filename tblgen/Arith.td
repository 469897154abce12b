include "Formulas.td"

def : Elementwise<"arith.addf", (Operands $x, $y), [(Just Seed), (Just Seed)]>;
def : Elementwise<"arith.subf", (Operands $x, $y), [(Just Seed), (Neg Seed)]>;
def : Elementwise<"arith.negf", (Operands $x), [(Neg Seed)]>;
def : Elementwise<"arith.mulf", (Operands $x, $y), [(Mul Seed, $y), (Mul Seed, $x)]>;
def : Elementwise<"arith.divf", (Operands $x, $y), divRule>, Widened;

// The quotient comes from the remainder, because x / y may round up to the next integer.
def : Elementwise<"arith.remf", (Operands $x, $y),
                  [(Just Seed), (Mul Seed, (Op<"math.round"> (Div (Sub Result, $x), $y)))]>,
      Widened;

// A derivative is converted to the float type that it needs, so these have nothing else to do.
def : Elementwise<"arith.extf", (Operands $x), [(Just Seed)]>;
def : Elementwise<"arith.truncf", (Operands $x), [(Just Seed)]>;

// The derivative follows the operand that was chosen. A tie goes to the first.
foreach name = ["maximumf", "minimumf", "maxnumf", "minnumf"] in
  def : Elementwise<"arith." # name, (Operands $x, $y),
                    [(Select (Equal Result, $x), Seed, 0), (Select (Equal Result, $x), 0, Seed)]>;

foreach name = ["cmpf", "cmpi", "fptosi", "fptoui", "sitofp", "uitofp"] in
  def : Inactive<"arith." # name>;
