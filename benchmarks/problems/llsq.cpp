#include "common.h"

static double loss(In x, In t, long n, long m) {
  double sum = 0;
  for (long i = 0; i < n; i++) {
    double error = t[i] == 0 ? 0 : copysign(1, t[i]), power = 1;
    for (long j = 0; j < m; j++) {
      error -= x[j] * power;
      power *= t[i];
    }
    sum += error * error;
  }
  return 0.5 * sum;
}

extern "C" void primal(Out result, In x, In t, long n, long m) { *result = loss(x, t, n, m); }

#ifdef WITH_ENZYME
void gradient(Out dx, In x, In t, long n, long m) {
  clear(dx, m);
  __enzyme_autodiff((void*)loss, enzyme_dup, x, dx, enzyme_const, t, n, m);
}
#endif
