func.func @step(%u: memref<4xf64>, %next: memref<4xf64>) {
  memref.copy %u, %next : memref<4xf64> to memref<4xf64>
  return
}
