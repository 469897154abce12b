// The classes in which derivative rules are written.
//
// A rule names the operands of an op and gives one expression for each: what a change `Seed` in that
// operand does to the result. The expression must be linear in `Seed`. It may use the operands by
// name, `Result`, integers, and other numbers as strings such as "0.5".

#ifndef ENZYME_RULES_COMMON
#define ENZYME_RULES_COMMON

def Operands;
def Seed;
def Result;

// The whole expression, for an operand that has no derivative.
def Zero;
// The whole expression, where it is just its one argument.
def Just;

// A method of `enzyme_mlir.autodiff.algebra.Algebra`. This class, `Additive` and `Rule` only serve
// to define the rest, and may change.
class Helper<string method_> {
  string method = method_;
  // The method to use when an argument depends on `Seed`, or "" if none may.
  string linearMethod = "";
  // The arguments that may depend on `Seed`.
  list<int> linearIn = [];
  // Whether all of those must do so together, or be 0, as in a sum. Otherwise only one may.
  bit additive = false;
}

class Additive<string method_, string linear, list<int> arguments> : Helper<method_> {
  let linearMethod = linear;
  let linearIn = arguments;
  let additive = true;
}

// Real or complex arithmetic. A product or quotient with `Seed` honours `strong_zero`.
def Add : Additive<"add", "plus", [0, 1]>;
def Sub : Additive<"sub", "minus", [0, 1]>;
def Neg : Additive<"neg", "neg", [0]>;
def Div : Additive<"div", "over", [0]>;
def Mul : Helper<"mul"> {
  let linearMethod = "times";
  let linearIn = [0, 1];
}

def Select : Additive<"select", "select", [1, 2]>;
def Equal : Helper<"equal">;
def AtLeast : Helper<"at_least">;
def Both : Helper<"both">;
// The first argument, an integer or a float, in the type of the second.
def Convert : Helper<"convert">;

def Re : Additive<"re", "re", [0]>;
def Im : Additive<"im", "im", [0]>;
def Conj : Additive<"conj", "conj", [0]>;
def Complex : Additive<"complex", "complex", [0, 1]>;

// Any op whose result has the type of its first operand.
class Op<string name> : Helper<"apply"> {
  string opName = name;
}

class Rule<string name, dag operands_> {
  string opName = name;
  dag operands = operands_;
}

// A real elementwise op. Its Jacobian is diagonal, so one expression serves both modes.
class Elementwise<string name, dag operands_, list<dag> partials_> : Rule<name, operands_> {
  list<dag> partials = partials_;
}

// A complex-differentiable op. Reverse mode multiplies by the conjugate of the derivative.
class Holomorphic<string name, dag operands_, list<dag> partials_>
    : Elementwise<name, operands_, partials_>;

// An elementwise op for which reverse mode needs expressions of its own.
class Transposed<string name, dag operands_, list<dag> partials_, list<dag> adjoints_>
    : Elementwise<name, operands_, partials_> {
  list<dag> adjoints = adjoints_;
}

// An op whose results have no derivative, or a derivative of zero wherever one exists.
class Inactive<string name> {
  string opName = name;
}

#endif
