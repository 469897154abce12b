#include "common.h"

static inline void diffuse(In u, Out next, long n) {
  for (long i = 1; i < n - 1; i++)
    for (long j = 1; j < n - 1; j++) {
      double centre = u[i * n + j];
      double vertical = u[(i - 1) * n + j] + u[(i + 1) * n + j];
      double horizontal = u[i * n + j - 1] + u[i * n + j + 1];
      next[i * n + j] = centre + 0.2 * (vertical + horizontal - 4 * centre);
    }
}

static double loss(In initial, In target, long n, long steps) {
  double *a = allocate(n * n), *b = allocate(n * n), *u = a, *next = b;
  copy(initial, a, n * n);
  copy(initial, b, n * n);
  for (long step = 0; step < steps; step++) {
    diffuse(u, next, n);
    double* spare = u;
    u = next;
    next = spare;
  }
  double sum = 0;
  for (long i = 0; i < n; i++)
    for (long j = 0; j < n; j++) {
      double error = u[i * n + j] - target[i * n + j];
      sum += error * error;
    }
  free(a);
  free(b);
  return 0.5 * sum;
}

extern "C" void primal(Out result, In initial, In target, long n, long steps) {
  *result = loss(initial, target, n, steps);
}

#ifdef WITH_ENZYME
void gradient(Out dinitial, In initial, In target, long n, long steps) {
  clear(dinitial, n * n);
  __enzyme_autodiff((void*)loss, enzyme_dup, initial, dinitial, enzyme_const, target, n, steps);
}
#endif
