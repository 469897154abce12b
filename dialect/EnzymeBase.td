// The classes from which the enzyme ops are defined. They follow MLIR's ODS in spirit.

#ifndef ENZYME_BASE
#define ENZYME_BASE

def ins;
def outs;

//===----------------------------------------------------------------------===//
// Enums
//===----------------------------------------------------------------------===//

class Case<string keyword_, int value_ = 0> {
  string keyword = keyword_;
  int value = value_;
}

// An enum that is stored by name: the prefix, then the keyword.
class Enum<string summary_, list<Case> cases_, string prefix_ = ""> {
  string summary = summary_;
  list<Case> cases = cases_;
  string prefix = prefix_;
}

// An enum that is stored as an integer attribute.
class IntEnum<string summary_, list<Case> cases_> : Enum<summary_, cases_>;

//===----------------------------------------------------------------------===//
// Types of operands and results
//===----------------------------------------------------------------------===//

// `constraint` names an object in enzyme_mlir/dialect/constraints.py.
class Type<string constraint_, string summary_> {
  string constraint = constraint_;
  string summary = summary_;
  bit variadic = false;
}

class Variadic<Type base> : Type<base.constraint, base.summary> {
  let variadic = true;
}

def AnyType : Type<"", "any type">;
def Index : Type<"INDEX", "index">;
def IntegerLike : Type<"INTEGER_LIKE", "integer or index, or a tensor of them">;
def Numeric : Type<"NUMERIC", "scalar, complex, vector or ranked tensor">;
def Tensor : Type<"TENSOR", "ranked tensor">;
def MemRef : Type<"MEMREF", "ranked memref">;
def Stack : Type<"STACK", "`!enzyme.Cache<t>`">;
def Slot : Type<"SLOT", "`!enzyme.Gradient<t>`">;
def StackOrSlot : Type<"STACK_OR_SLOT", "`!enzyme.Cache<t>` or `!enzyme.Gradient<t>`">;

//===----------------------------------------------------------------------===//
// Attributes
//===----------------------------------------------------------------------===//

// `reader` names a function in enzyme_mlir/dialect/attributes.py, which checks the attribute and
// returns it as a Python value. With an `enumeration`, it takes that and returns such a function.
class Attr<string reader_, string summary_, string enumeration_ = ""> {
  string reader = reader_;
  string summary = summary_;
  string enumeration = enumeration_;
  bit optional = false;
  int defaultValue = ?;
}

class OptionalAttr<Attr base> : Attr<base.reader, base.summary, base.enumeration> {
  let optional = true;
}

class DefaultValuedAttr<Attr base, int value> : OptionalAttr<base> {
  let defaultValue = value;
}

def BoolAttr : Attr<"boolean", "boolean">;
def I64Attr : Attr<"integer", "integer">;
def StrAttr : Attr<"string", "string">;
def SymbolAttr : Attr<"symbol", "symbol of a `func.func` or `llvm.func`">;
def ShapeAttr : Attr<"shape", "`array<i64: ...>`">;
def AffineMapAttr : Attr<"affine_map", "affine map">;
def FastMathAttr : Attr<"fastmath", "`#arith.fastmath<...>`">;

class IntEnumAttr<IntEnum enum> : Attr<"numbered", !cast<string>(enum), !cast<string>(enum)>;

//===----------------------------------------------------------------------===//
// Ops
//===----------------------------------------------------------------------===//

// A custom form: a key of the tables in enzyme_mlir/dialect/reader.py and printer.py.
class Syntax<string name_> {
  string name = name_;
}

def GenericSyntax : Syntax<"generic">;
def CallSyntax : Syntax<"call">;                   // @f(%a) {...} : (t) -> t
def RegionSyntax : Syntax<"region">;               // (%a) {body} attributes {...} : (t) -> t
def ListSyntax : Syntax<"list">;                   // (%a, %b) : (t, t) -> t
def OperandsSyntax : Syntax<"operands">;           // %a, %b : t, t
def CastSyntax : Syntax<"cast">;                   // %a : t -> t
def BinarySyntax : Syntax<"binary">;               // %a, %b : t
def ExtractSyntax : Syntax<"extract">;             // %a[1] : (t) -> t
def AtomicSyntax : Syntax<"atomic">;               // addf %v, %m[%i] monotonic : (t, m) -> t
def AffineAtomicSyntax : Syntax<"affine_atomic">;  // addf %v, %m, (#map) [%i] : (t, m) -> t

// A variadic operand or result comes last. Checks that relate several of an op's parts are in
// enzyme_mlir/dialect/verifier.py.
class Op<string mnemonic_, Syntax syntax_ = GenericSyntax> {
  string mnemonic = mnemonic_;
  Syntax syntax = syntax_;
  string summary = "";
  string description = "";
  string example = "";
  dag arguments = (ins);
  dag results = (outs);
  bit hasBody = false;
}

#endif // ENZYME_BASE
