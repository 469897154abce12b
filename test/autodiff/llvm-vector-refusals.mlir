// RUN: enzyme-opt %s --enzyme --split-input-file --verify-diagnostics

llvm.func @f(%x: f64, %n: i64) -> f64 {
  // expected-error @below {{no forward rule for 'llvm.bitcast'}}
  %bits = llvm.bitcast %x : f64 to i64
  %flipped = llvm.xor %bits, %n : i64
  %y = llvm.bitcast %flipped : i64 to f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64) -> f64 {
  %y, %dy = enzyme.fwddiff @f(%x, %x, %n) {
      activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64, i64) -> (f64, f64)
  return %dy : f64
}

// -----

llvm.func @f(%x: f64, %n: i64) -> f64 {
  %m = llvm.alloca %n x f64 : (i64) -> !llvm.ptr
  llvm.store %x, %m : f64, !llvm.ptr
  // expected-error @below {{no forward rule for 'llvm.ptrtoint'}}
  %address = llvm.ptrtoint %m : !llvm.ptr to i64
  %moved = llvm.add %address, %n : i64
  %p = llvm.inttoptr %moved : i64 to !llvm.ptr
  %y = llvm.load %p : !llvm.ptr -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64) -> f64 {
  %y, %dy = enzyme.fwddiff @f(%x, %x, %n) {
      activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64, i64) -> (f64, f64)
  return %dy : f64
}

// -----

llvm.mlir.global @last(0.0 : f64) : f64
llvm.func @f(%x: f64, %n: i64) -> f64 {
  %m = llvm.mlir.addressof @last : !llvm.ptr
  // expected-error @below {{rule for 'llvm.mlir.addressof'}}
  llvm.store %x, %m : f64, !llvm.ptr
  %again = llvm.mlir.addressof @last : !llvm.ptr
  %y = llvm.load %again : !llvm.ptr -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64, %s: f64) -> f64 {
  %y, %dx = enzyme.autodiff @f(%x, %n, %s) {
      activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_active>]} : (f64, i64, f64) -> (f64, f64)
  return %dx : f64
}

// -----

llvm.func @f(%x: f64, %n: i64) -> f64 {
  %base = llvm.alloca %n x f64 : (i64) -> !llvm.ptr
  %m = llvm.getelementptr %base[%n] : (!llvm.ptr, i64) -> !llvm.ptr, f64
  llvm.store %x, %m : f64, !llvm.ptr
  %bits = llvm.load %m : !llvm.ptr -> i64
  // expected-error @below {{cannot differentiate 'llvm.store' of i64, which may be the bits of a float}}
  llvm.store %bits, %base : i64, !llvm.ptr
  %y = llvm.load %base : !llvm.ptr -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64, %s: f64) -> f64 {
  %y, %dx = enzyme.autodiff @f(%x, %n, %s) {
      activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_active>]} : (f64, i64, f64) -> (f64, f64)
  return %dx : f64
}

// -----

llvm.func @f(%x: f64, %n: i64) -> f64 {
  %m = llvm.alloca %n x f64 : (i64) -> !llvm.ptr
  %other = llvm.alloca %n x f32 : (i64) -> !llvm.ptr
  llvm.store %x, %m : f64, !llvm.ptr
  // expected-error @below {{cannot tell what 'llvm.intr.memcpy' copies: its memory is used as f32, f64}}
  "llvm.intr.memcpy"(%other, %m, %n) <{isVolatile = false}> : (!llvm.ptr, !llvm.ptr, i64) -> ()
  %y = llvm.load %other : !llvm.ptr -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64, %s: f64) -> f64 {
  %y, %dx = enzyme.autodiff @f(%x, %n, %s) {
      activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_active>]} : (f64, i64, f64) -> (f64, f64)
  return %dx : f64
}

// -----

llvm.func @f(%x: f64, %n: i64) -> f64 {
  // expected-error @below {{cannot give 'llvm.alloca' a shadow of width 3}}
  %base = llvm.alloca %n x f64 : (i64) -> !llvm.ptr
  %m = llvm.getelementptr %base[%n] : (!llvm.ptr, i64) -> !llvm.ptr, f64
  llvm.store %x, %m : f64, !llvm.ptr
  %y = llvm.load %m : !llvm.ptr -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64, %s: tensor<3xf64>) -> tensor<3xf64> {
  %y, %dx = enzyme.autodiff @f(%x, %n, %s) {
      activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_active>], width = 3} : (f64, i64, tensor<3xf64>) -> (f64, tensor<3xf64>)
  return %dx : tensor<3xf64>
}

// -----

llvm.func @update(!llvm.ptr)
llvm.func @f(%x: f64, %n: i64) -> f64 {
  %m = llvm.alloca %n x f64 : (i64) -> !llvm.ptr
  llvm.store %x, %m : f64, !llvm.ptr
  // expected-error @below {{@update has no body, no rule and no enzyme_inactive mark}}
  llvm.call @update(%m) : (!llvm.ptr) -> ()
  %y = llvm.load %m : !llvm.ptr -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64, %s: f64) -> f64 {
  %y, %dx = enzyme.autodiff @f(%x, %n, %s) {
      activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_active>]} : (f64, i64, f64) -> (f64, f64)
  return %dx : f64
}

// -----

llvm.func @f(%x: f64, %n: i64) -> f64 {
  %p = llvm.inttoptr %n : i64 to !llvm.ptr
  // expected-error @below {{it is indirect or variadic}}
  %y = llvm.call %p(%x) : !llvm.ptr, (f64) -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64) -> f64 {
  %y, %dy = enzyme.fwddiff @f(%x, %x, %n) {
      activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64, i64) -> (f64, f64)
  return %dy : f64
}

// -----

llvm.func @first(%s: !llvm.struct<(ptr)>) -> f64 attributes {no_inline} {
  %p = llvm.extractvalue %s[0] : !llvm.struct<(ptr)>
  %y = llvm.load %p : !llvm.ptr -> f64
  llvm.return %y : f64
}
llvm.func @f(%x: f64, %n: i64) -> f64 {
  %m = llvm.alloca %n x f64 : (i64) -> !llvm.ptr
  llvm.store %x, %m : f64, !llvm.ptr
  %zero = llvm.mlir.zero : !llvm.struct<(ptr)>
  // expected-error @below {{'llvm.insertvalue' on a value that holds pointers}}
  %s = llvm.insertvalue %m, %zero[0] : !llvm.struct<(ptr)>
  %y = llvm.call @first(%s) : (!llvm.struct<(ptr)>) -> f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64) -> f64 {
  %y, %dy = enzyme.fwddiff @f(%x, %x, %n) {
      activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64, i64) -> (f64, f64)
  return %dy : f64
}

// -----

llvm.func @f(%x: f64, %n: i64) -> f64 {
  %v = vector.broadcast %x : f64 to vector<[2]xf64>
  // expected-error @below {{cannot differentiate this kind of 'vector.reduction' on this type}}
  %y = vector.reduction <mul>, %v : vector<[2]xf64> into f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64) -> f64 {
  %y, %dy = enzyme.fwddiff @f(%x, %x, %n) {
      activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64, i64) -> (f64, f64)
  return %dy : f64
}

// -----

llvm.func @f(%x: f64, %n: i64) -> f64 {
  %square = arith.mulf %x, %x : f64
  %v = vector.from_elements %x, %square : vector<2xf64>
  // expected-error @below {{no forward rule for 'vector.bitcast'}}
  %halves = vector.bitcast %v : vector<2xf64> to vector<4xf32>
  %half = vector.extract %halves[1] : f32 from vector<4xf32>
  %y = arith.extf %half : f32 to f64
  llvm.return %y : f64
}
func.func @d(%x: f64, %n: i64) -> f64 {
  %y, %dy = enzyme.fwddiff @f(%x, %x, %n) {
      activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64, i64) -> (f64, f64)
  return %dy : f64
}
