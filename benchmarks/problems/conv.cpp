#include "common.h"

constexpr long INPUTS = 16, OUTPUTS = 32, SIDE = 32, TAPS = 3, PADDED = SIDE + TAPS - 1;
constexpr long AREA = SIDE * SIDE, FILTER = INPUTS * TAPS * TAPS;

// The windows of an image become the columns of a matrix, as in enzyme_mlir.nn.
static inline void unfold(In image, Out padded, Out windows) {
  clear(padded, INPUTS * PADDED * PADDED);
  for (long c = 0; c < INPUTS; c++)
    for (long i = 0; i < SIDE; i++)
      for (long j = 0; j < SIDE; j++)
        padded[(c * PADDED + i + 1) * PADDED + j + 1] = image[c * AREA + i * SIDE + j];
  for (long r = 0; r < FILTER; r++) {
    const double* corner = padded + (r / (TAPS * TAPS) * PADDED + r / TAPS % TAPS) * PADDED + r % TAPS;
    for (long i = 0; i < SIDE; i++)
      for (long j = 0; j < SIDE; j++) windows[r * AREA + i * SIDE + j] = corner[i * PADDED + j];
  }
}

static double loss(In x, In w, long batch) {
  double *padded = allocate(INPUTS * PADDED * PADDED), *windows = allocate(FILTER * AREA);
  double *y = allocate(batch * OUTPUTS * AREA), sum = 0;
  clear(y, batch * OUTPUTS * AREA);
  for (long n = 0; n < batch; n++) {
    unfold(x + n * INPUTS * AREA, padded, windows);
    for (long o = 0; o < OUTPUTS; o++)
      for (long r = 0; r < FILTER; r++)
        for (long p = 0; p < AREA; p++)
          y[(n * OUTPUTS + o) * AREA + p] += w[o * FILTER + r] * windows[r * AREA + p];
  }
  for (long i = 0; i < batch * OUTPUTS * AREA; i++) sum += y[i] * y[i];
  free(padded), free(windows), free(y);
  return 0.5 * sum;
}

extern "C" void primal(Out result, In x, In w, long batch) { *result = loss(x, w, batch); }

#ifdef WITH_ENZYME
void gradient(Out dx, Out dw, In x, In w, long batch) {
  clear(dx, batch * INPUTS * AREA), clear(dw, OUTPUTS * FILTER);
  __enzyme_autodiff((void*)loss, enzyme_dup, x, dx, enzyme_dup, w, dw, enzyme_const, batch);
}
#endif
