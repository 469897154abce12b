#include "common.h"

static inline void swap(long* columns, long i, long j) {
  long first = columns[i];
  columns[i] = columns[j];
  columns[j] = first;
}

static double expand(In a, long* __restrict columns, long row, long n) {
  if (row + 1 == n) return a[row * n + columns[row]];
  double sum = 0;
  for (long j = row; j < n; j++) {
    double entry = a[row * n + columns[j]];
    swap(columns, row, j);
    double product = entry * expand(a, columns, row + 1, n);
    swap(columns, row, j);
    sum += j == row ? product : -product;
  }
  return sum;
}

static double determinant(In a, long n) {
  long* columns = (long*)malloc(n * sizeof(long));
  for (long j = 0; j < n; j++) columns[j] = j;
  double result = expand(a, columns, 0, n);
  free(columns);
  return result;
}

extern "C" void primal(Out result, In a, long n) { *result = determinant(a, n); }

#ifdef WITH_ENZYME
void gradient(Out da, In a, long n) {
  clear(da, n * n);
  __enzyme_autodiff((void*)determinant, enzyme_dup, a, da, enzyme_const, n);
}
#endif
