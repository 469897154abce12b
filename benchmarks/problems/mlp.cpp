#include "common.h"

constexpr long INPUTS = 64, HIDDEN = 32, OUTPUTS = 10;

static inline double affine(In row, In x, double bias, long n) {
  for (long j = 0; j < n; j++) bias += row[j] * x[j];
  return bias;
}

static double loss(In w1, In b1, In w2, In b2, In x, In y) {
  double hidden[HIDDEN], sum = 0;
  for (long i = 0; i < HIDDEN; i++) hidden[i] = affine(w1 + i * INPUTS, x, b1[i], INPUTS);
  for (long i = 0; i < HIDDEN; i++) hidden[i] = tanh(hidden[i]);
  for (long i = 0; i < OUTPUTS; i++) {
    double error = affine(w2 + i * HIDDEN, hidden, b2[i], HIDDEN) - y[i];
    sum += error * error;
  }
  return 0.5 * sum;
}

extern "C" void primal(Out losses, In w1, In b1, In w2, In b2, In xs, In ys, long batch) {
  for (long i = 0; i < batch; i++)
    losses[i] = loss(w1, b1, w2, b2, xs + i * INPUTS, ys + i * OUTPUTS);
}

#ifdef WITH_ENZYME
static inline double* cleared_row(double* matrix, long row, long columns) {
  clear(matrix + row * columns, columns);
  return matrix + row * columns;
}

void gradients(Out dw1, Out db1, Out dw2, Out db2, In w1, In b1, In w2, In b2, In xs, In ys,
               long batch) {
  for (long i = 0; i < batch; i++) {
    double *w1_row = cleared_row(dw1, i, HIDDEN * INPUTS), *b1_row = cleared_row(db1, i, HIDDEN);
    double *w2_row = cleared_row(dw2, i, OUTPUTS * HIDDEN), *b2_row = cleared_row(db2, i, OUTPUTS);
    __enzyme_autodiff((void*)loss, enzyme_dup, w1, w1_row, enzyme_dup, b1, b1_row,
                      enzyme_dup, w2, w2_row, enzyme_dup, b2, b2_row,
                      enzyme_const, xs + i * INPUTS, enzyme_const, ys + i * OUTPUTS);
  }
}
#endif
