#include "common.h"

constexpr unsigned long N = 8;

static inline void rates(In x, Out rate) {
  for (unsigned long i = 0; i < N; i++)
    rate[i] = (x[(i + 1) % N] - x[(i + 6) % N]) * x[(i + 7) % N] - x[i] + 8;
}

static inline void advance(In x, double h, In rate, Out out) {
  for (unsigned long i = 0; i < N; i++) out[i] = x[i] + h * rate[i];
}

extern "C" void lorenz96(Out x, In x0, long steps) {
  const double h = 1e-4;
  double state[N], trial[N], k1[N], k2[N], k3[N], k4[N];
  copy(x0, state, N);
  for (long step = 0; step < steps; step++) {
    rates(state, k1);
    advance(state, h / 2, k1, trial);
    rates(trial, k2);
    advance(state, h / 2, k2, trial);
    rates(trial, k3);
    advance(state, h, k3, trial);
    rates(trial, k4);
    for (unsigned long i = 0; i < N; i++) state[i] += h / 6 * (k1[i] + k4[i] + 2 * (k2[i] + k3[i]));
  }
  copy(state, x, N);
}

#ifdef WITH_ENZYME
#ifdef VECTOR_MODE
#define DIFFERENTIATE(request, dx, dx0)                                         \
  request((void*)lorenz96, enzyme_width, 8, enzyme_dupv, N * sizeof(double), x, \
          dx, enzyme_dupv, N * sizeof(double), x0, dx0, enzyme_const, steps)
#else
#define DIFFERENTIATE(request, dx, dx0)                                          \
  for (unsigned long i = 0; i < N; i++)                                          \
  request((void*)lorenz96, enzyme_dup, x, dx + N * i, enzyme_dup, x0, dx0 + N * i, \
          enzyme_const, steps)
#endif

static inline void set_identity(double* matrix) {
  for (unsigned long i = 0; i < N * N; i++) matrix[i] = i % (N + 1) == 0;
}

// Templates, so that only the derivative that is called is made.
template <class = void>
void forward8(Out columns, In x0, long steps) {
  double x[N], seeds[N * N];
  set_identity(seeds);
  DIFFERENTIATE(__enzyme_fwddiff, columns, seeds);
}

template <class = void>
void reverse8(Out rows, In x0, long steps) {
  double x[N], seeds[N * N];
  set_identity(seeds);
  clear(rows, N * N);
  DIFFERENTIATE(__enzyme_autodiff, seeds, rows);
}
#endif
