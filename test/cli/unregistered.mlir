// RUN: enzyme-opt %s --allow-unregistered-dialect --canonicalize | FileCheck %s
// RUN: not enzyme-opt %s --allow-unregistered-dialect --inline 2>&1 | FileCheck %s --check-prefix=INLINE

// CHECK: "other.op"() <{a = 1 : i64}> ({
// CHECK: "other.use"(%arg0) {to = @g} : (!other.type) -> ()
// INLINE: error: inline cannot run around 'other.op', an unknown op with a region
func.func private @g()
func.func @f(%x: !other.type) {
  "other.op"() <{a = 1}> ({ "other.end"() : () -> () }) : () -> ()
  "other.use"(%x) {to = @g} : (!other.type) -> ()
  return
}
