// Requests that are right, at the edges of the calling convention.
// RUN: enzyme-opt %s | FileCheck %s
// CHECK-COUNT-9: = enzyme.

func.func private @mixed(f64, i32, memref<?xf32>) -> (f64, tensor<?xf32>)
func.func private @vector(vector<4xf32>) -> complex<f32>
func.func private @stack(!enzyme.Cache<f64>) -> f64
llvm.func @pointer(!llvm.ptr, f64) -> f64

!lanes_last = memref<3x?xf32, strided<[1, 3]>>

func.func @f(%x: f64, %n: i32, %m: memref<?xf32>, %x3: tensor<3xf64>, %m3: !lanes_last,
             %t3: tensor<3x?xf32>, %v: vector<4xf32>, %v3: tensor<3xvector<4xf32>>, %p: !llvm.ptr,
             %xs: tensor<?xf64>, %s: !enzyme.Cache<f64>, %s3: !enzyme.Cache<tensor<3xf64>>) {
  %0:3 = enzyme.fwddiff @mixed(%x, %x3, %n, %m, %m3) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dupnoneed>], width = 3}
      : (f64, tensor<3xf64>, i32, memref<?xf32>, !lanes_last) -> (f64, tensor<3xf64>, tensor<3x?xf32>)
  %1:2 = enzyme.autodiff @mixed(%x, %n, %m, %m3, %x3, %t3) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_dupnoneed>], ret_activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_activenoneed>], width = 3}
      : (f64, i32, memref<?xf32>, !lanes_last, tensor<3xf64>, tensor<3x?xf32>) -> (f64, tensor<3xf64>)
  %2 = enzyme.autodiff @mixed(%x, %n, %m) {activity = [#enzyme<activity enzyme_constnoneed>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_constnoneed>]}
      : (f64, i32, memref<?xf32>) -> f64
  %3 = enzyme.fwddiff @vector(%v, %v3) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 3}
      : (vector<4xf32>, tensor<3xvector<4xf32>>) -> tensor<3xcomplex<f32>>
  %4 = enzyme.autodiff @pointer(%p, %p, %x, %x) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]}
      : (!llvm.ptr, !llvm.ptr, f64, f64) -> f64
  %5:2 = enzyme.batch @mixed(%x3, %n, %m3) {batch_shape = array<i64: 3>}
      : (tensor<3xf64>, i32, !lanes_last) -> (tensor<3xf64>, tensor<?xf32>)
  %6 = enzyme.batch @pointer(%p, %xs) {batch_shape = array<i64: -9223372036854775808>}
      : (!llvm.ptr, tensor<?xf64>) -> tensor<?xf64>
  %7 = enzyme.fwddiff @stack(%s, %s3) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 3}
      : (!enzyme.Cache<f64>, !enzyme.Cache<tensor<3xf64>>) -> tensor<3xf64>
  %8 = enzyme.batch @stack(%s) {batch_shape = array<i64>} : (!enzyme.Cache<f64>) -> f64
  return
}
