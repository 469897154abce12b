// The ops of the enzyme dialect.

include "EnzymeBase.td"

def Activity : Enum<"How an argument or result takes part in a derivative.", [
  Case<"const">, Case<"constnoneed">, Case<"dup">, Case<"dupnoneed">, Case<"active">,
  Case<"activenoneed">], "enzyme_">;

def AtomicKind : IntEnum<"What an atomic update does, numbered as in `memref.atomic_rmw`.", [
  Case<"addf", 0>, Case<"addi", 1>, Case<"andi", 2>, Case<"assign", 3>, Case<"maximumf", 4>,
  Case<"maxnumf", 5>, Case<"maxs", 6>, Case<"maxu", 7>, Case<"minimumf", 8>, Case<"minnumf", 9>,
  Case<"mins", 10>, Case<"minu", 11>, Case<"mulf", 12>, Case<"muli", 13>, Case<"ori", 14>,
  Case<"xori", 15>]>;

def Ordering : IntEnum<"The memory ordering of an atomic update, numbered as in LLVM.", [
  Case<"not_atomic", 0>, Case<"unordered", 1>, Case<"monotonic", 2>, Case<"acquire", 4>,
  Case<"release", 5>, Case<"acq_rel", 6>, Case<"seq_cst", 7>]>;

def ActivitiesAttr : Attr<"activities", "array of Activity", "Activity">;

//===----------------------------------------------------------------------===//
// Requests
//===----------------------------------------------------------------------===//

defvar callee = (ins Variadic<AnyType>:$inputs, SymbolAttr:$fn);
defvar outlinedName = (ins Variadic<AnyType>:$inputs, OptionalAttr<StrAttr>:$fn);
defvar forward = (ins ActivitiesAttr:$activity, ActivitiesAttr:$ret_activity,
                      DefaultValuedAttr<I64Attr, 1>:$width,
                      DefaultValuedAttr<BoolAttr, false>:$strong_zero);
defvar reverse = !con(forward, (ins DefaultValuedAttr<BoolAttr, false>:$atomic_add));

let results = (outs Variadic<AnyType>:$outputs) in {

def FwddiffOp : Op<"fwddiff", CallSyntax> {
  let summary = "Calls the forward-mode derivative of a function.";
  let description = [{
    Each shadow follows its primal. At `width` N, shadows gain a leading dimension of N and the
    primal takes effect once. With `strong_zero`, a zero tangent stays zero even against inf or NaN.
  }];
  let example = [{
    %dy = enzyme.fwddiff @square(%x, %dx) {
      activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2
    } : (f64, tensor<2xf64>) -> tensor<2xf64>
  }];
  let arguments = !con(callee, forward);
}

def AutodiffOp : Op<"autodiff", CallSyntax> {
  let summary = "Calls the reverse-mode derivative of a function.";
  let description = [{
    Seeds follow all arguments, and gradients follow all kept results. With `atomic_add`, sums
    into shadow memory are atomic.
  }];
  let example = [{
    %y, %dx = enzyme.autodiff @square(%x, %dy) {
      activity = [#enzyme<activity enzyme_active>],
      ret_activity = [#enzyme<activity enzyme_active>]
    } : (f64, f64) -> (f64, f64)
  }];
  let arguments = !con(callee, reverse);
}

def BatchOp : Op<"batch", CallSyntax> {
  let summary = "Calls a function on every element of a batch.";
  let description = [{
    `batch_shape` is prepended to each operand and result, except those that keep the callee's
    type: all elements share these.
  }];
  let example = [{
    %ys = enzyme.batch @square(%xs) {batch_shape = array<i64: 3>}
        : (tensor<3xf64>) -> tensor<3xf64>
  }];
  let arguments = !con(callee, (ins ShapeAttr:$batch_shape));
}

def FwddiffRegionOp : Op<"fwddiff_region", RegionSyntax> {
  let summary = "`enzyme.fwddiff` of a region.";
  let description = [{
    The block's arguments are the primals. Values from outside the region are constants.
  }];
  let example = [{
    %dy = enzyme.fwddiff_region(%x, %dx) {
    ^bb0(%a: f64):
      %b = math.sin %a : f64
      enzyme.yield %b : f64
    } attributes {activity = [#enzyme<activity enzyme_dup>],
                  ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  }];
  let arguments = !con(outlinedName, forward);
  let hasBody = true;
}

def AutodiffRegionOp : Op<"autodiff_region", RegionSyntax> {
  let summary = "`enzyme.autodiff` of a region.";
  let description = FwddiffRegionOp.description;
  let example = [{
    %dx = enzyme.autodiff_region(%x, %dy) {
    ^bb0(%a: f64):
      %b = math.sin %a : f64
      enzyme.yield %b : f64
    } attributes {activity = [#enzyme<activity enzyme_active>],
                  ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
  }];
  let arguments = !con(outlinedName, reverse);
  let hasBody = true;
}

def JacobianOp : Op<"jacobian", CallSyntax> {
  let summary = "Stands for the Jacobian of a function.";
  let description = [{
    It is read and printed, and no pass expands it. Use a `width` with unit seeds instead.
  }];
  let example = [{
    %j = enzyme.jacobian @square(%x) {
      activity = [#enzyme<activity enzyme_active>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]
    } : (f64) -> f64
  }];
  let arguments = !con(callee, forward);
}

} // let results

def YieldOp : Op<"yield", OperandsSyntax> {
  let summary = "Gives the results of a differentiated region.";
  let example = "enzyme.yield %y : f64";
  let arguments = (ins Variadic<AnyType>:$values);
}

def IgnoreDerivativesOp : Op<"ignore_derivatives", CastSyntax> {
  let summary = "The identity, with a derivative of zero.";
  let example = "%c = enzyme.ignore_derivatives %x : f64 -> f64";
  let arguments = (ins AnyType:$input);
  let results = (outs AnyType:$output);
}

//===----------------------------------------------------------------------===//
// Lanes
//===----------------------------------------------------------------------===//

def BroadcastOp : Op<"broadcast"> {
  let summary = "Repeats a value along new leading dimensions.";
  let example = [{
    %xs = "enzyme.broadcast"(%x) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  }];
  let arguments = (ins Numeric:$input, ShapeAttr:$shape);
  let results = (outs Tensor:$output);
}

def ConcatOp : Op<"concat", ListSyntax> {
  let summary = "Stacks values of one type along a new leading dimension.";
  let example = "%xs = enzyme.concat(%x, %y) : (f64, f64) -> tensor<2xf64>";
  let arguments = (ins Variadic<Numeric>:$inputs);
  let results = (outs Tensor:$output);
}

def ExtractOp : Op<"extract", ExtractSyntax> {
  let summary = "Takes one entry of the leading dimension.";
  let example = "%second = enzyme.extract %xs[1] : (tensor<2xf64>) -> f64";
  let arguments = (ins Tensor:$input, I64Attr:$index);
  let results = (outs Numeric:$output);
}

def ReadOp : Op<"read"> {
  let summary = "Copies the leading dimensions of a buffer into a tensor.";
  let description = [{
    The indices address the trailing dimensions. With none, the result is the whole buffer.
  }];
  let example = [{
    %lanes = "enzyme.read"(%shadow, %i) : (memref<2x8xf64>, index) -> tensor<2xf64>
  }];
  let arguments = (ins MemRef:$memref, Variadic<Index>:$indices);
  let results = (outs Tensor:$output);
}

def WriteOp : Op<"write"> {
  let summary = "Copies a tensor into the leading dimensions of a buffer.";
  let description = "It is the converse of `enzyme.read`.";
  let example = [{
    "enzyme.write"(%lanes, %shadow, %i) : (tensor<2xf64>, memref<2x8xf64>, index) -> ()
  }];
  let arguments = (ins Tensor:$value, MemRef:$memref, Variadic<Index>:$indices);
}

//===----------------------------------------------------------------------===//
// Stacks and slots
//===----------------------------------------------------------------------===//

def InitOp : Op<"init"> {
  let summary = "Makes an empty stack or a slot.";
  let description = "Either holds scalars, tensors or memrefs.";
  let example = [{%stack = "enzyme.init"() : () -> !enzyme.Cache<f64>}];
  let results = (outs StackOrSlot:$output);
}

def PushOp : Op<"push"> {
  let summary = "Puts a value on a stack.";
  let example = [{"enzyme.push"(%stack, %x) : (!enzyme.Cache<f64>, f64) -> ()}];
  let arguments = (ins Stack:$cache, AnyType:$value);
}

def PopOp : Op<"pop"> {
  let summary = "Takes the last value off a stack.";
  let example = [{%last = "enzyme.pop"(%stack) : (!enzyme.Cache<f64>) -> f64}];
  let arguments = (ins Stack:$cache);
  let results = (outs AnyType:$output);
}

def DepthOp : Op<"depth"> {
  let summary = "Counts the values on a stack.";
  let example = [{%count = "enzyme.depth"(%stack) : (!enzyme.Cache<f64>) -> index}];
  let arguments = (ins Stack:$cache);
  let results = (outs Index:$output);
}

def SetOp : Op<"set"> {
  let summary = "Puts a value in a slot.";
  let example = [{"enzyme.set"(%slot, %x) : (!enzyme.Gradient<f64>, f64) -> ()}];
  let arguments = (ins Slot:$gradient, AnyType:$value);
}

def GetOp : Op<"get"> {
  let summary = "Reads a slot.";
  let example = [{%held = "enzyme.get"(%slot) : (!enzyme.Gradient<f64>) -> f64}];
  let arguments = (ins Slot:$gradient);
  let results = (outs AnyType:$output);
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

def FillZeroOp : Op<"fill_zero", OperandsSyntax> {
  let summary = "Sets every element of a buffer to zero.";
  let example = "enzyme.fill_zero %buffer : memref<8xf64>";
  let arguments = (ins MemRef:$memref);
}

defvar atomicUpdate = (ins AnyType:$value, MemRef:$memref, Variadic<Index>:$indices,
                           IntEnumAttr<AtomicKind>:$kind, OptionalAttr<FastMathAttr>:$fastmath,
                           OptionalAttr<I64Attr>:$alignment);

def AtomicRmwOp : Op<"atomic_rmw", AtomicSyntax> {
  let summary = "Updates one element of a buffer atomically, and returns its old value.";
  let example = [{
    %old = enzyme.atomic_rmw addf %x, %buffer[%i] monotonic : (f64, memref<8xf64>) -> f64
  }];
  let arguments = !con(atomicUpdate, (ins IntEnumAttr<Ordering>:$ordering));
  let results = (outs AnyType:$output);
}

def AffineAtomicRmwOp : Op<"affine_atomic_rmw", AffineAtomicSyntax> {
  let summary = "`enzyme.atomic_rmw` at the element that an affine map selects.";
  let example = [{
    %old = enzyme.affine_atomic_rmw addf %x, %buffer, (affine_map<(d0) -> (d0 + 1)>) [%i]
        : (f64, memref<8xf64>) -> f64
  }];
  let arguments = !con(atomicUpdate, (ins AffineMapAttr:$map,
                                          OptionalAttr<IntEnumAttr<Ordering>>:$ordering));
  let results = (outs AnyType:$output);
}

//===----------------------------------------------------------------------===//
// Used by the transforms
//===----------------------------------------------------------------------===//

def BinomialProgressOp : Op<"binomial_progress", BinarySyntax> {
  let summary = "How many steps a binomial schedule advances before its next checkpoint.";
  let example = "%advance = enzyme.binomial_progress %steps, %budget : index";
  let arguments = (ins IntegerLike:$steps, IntegerLike:$budget);
  let results = (outs IntegerLike:$output);
}

def PlaceholderOp : Op<"placeholder"> {
  let summary = "Stands for a value that is not yet known.";
  let description = "It is read and printed, and cannot be lowered.";
  let example = [{%later = "enzyme.placeholder"() : () -> f64}];
  let results = (outs AnyType:$output);
}

def ShadowedOp : Op<"shadowed"> {
  let summary = "A primal, paired with its shadow.";
  let description = "It exists only while reverse mode runs.";
  let example = [{
    %pair = "enzyme.shadowed"(%buffer, %buffer) : (memref<8xf64>, memref<8xf64>) -> memref<8xf64>
  }];
  let arguments = (ins AnyType:$primal, AnyType:$shadow);
  let results = (outs AnyType:$output);
}
