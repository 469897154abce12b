// RUN: enzyme-opt %s --enzyme-inline-tensor-functions | FileCheck %s --implicit-check-not=@once

func.func private @once(%x: tensor<?xf64>) -> tensor<?xf64> {
  %y = math.sin %x : tensor<?xf64>
  return %y : tensor<?xf64>
}
func.func private @twice(%x: tensor<?xf64>) -> tensor<?xf64> {
  %y = math.cos %x : tensor<?xf64>
  return %y : tensor<?xf64>
}

// CHECK-LABEL: func.func @main(
// CHECK-NEXT: math.sin
// CHECK-COUNT-2: call @twice(
func.func @main(%x: tensor<?xf64>) -> tensor<?xf64> {
  %a = call @once(%x) : (tensor<?xf64>) -> tensor<?xf64>
  %b = call @twice(%a) : (tensor<?xf64>) -> tensor<?xf64>
  %c = call @twice(%b) : (tensor<?xf64>) -> tensor<?xf64>
  return %c : tensor<?xf64>
}
