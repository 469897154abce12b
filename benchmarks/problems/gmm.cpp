#include "common.h"

static inline double square_norm(In x, long n) {
  double sum = 0;
  for (long j = 0; j < n; j++) sum += x[j] * x[j];
  return sum;
}

static double posterior(In alpha, In mu, In q, In l, In x, long n, long d, long k) {
  long triangle = d * (d - 1) / 2;
  double *diagonal = allocate(k * d), *offset = allocate(k), *scores = allocate(k);
  double *centred = allocate(d), *y = allocate(d);

  double frobenius = 0;
  for (long c = 0; c < k; c++) {
    double sum = alpha[c];
    for (long j = 0; j < d; j++) {
      diagonal[c * d + j] = exp(q[c * d + j]);
      sum += q[c * d + j];
    }
    offset[c] = sum;
    frobenius += square_norm(diagonal + c * d, d) + square_norm(l + c * triangle, triangle);
  }

  double likelihood = 0;
  for (long i = 0; i < n; i++) {
    for (long c = 0; c < k; c++) {
      for (long j = 0; j < d; j++) {
        centred[j] = x[i * d + j] - mu[c * d + j];
        y[j] = diagonal[c * d + j] * centred[j];
      }
      for (long column = 0, start = 0; column < d; column++) {
        long first = column + 1, length = d - first;
        double gap = centred[column];
        for (long j = 0; j < length; j++) y[first + j] += l[c * triangle + start + j] * gap;
        start += length;
      }
      scores[c] = offset[c] - 0.5 * square_norm(y, d);
    }
    likelihood += log_sum_exp(scores, k);
  }

  free(diagonal);
  free(offset);
  free(scores);
  free(centred);
  free(y);
  return likelihood - n * log_sum_exp(alpha, k) - 0.5 * frobenius;
}

extern "C" void primal(Out result, In alpha, In mu, In q, In l, In x, long n, long d, long k) {
  *result = posterior(alpha, mu, q, l, x, n, d, k);
}

#ifdef WITH_ENZYME
void gradient(Out dalpha, Out dmu, Out dq, Out dl, In alpha, In mu, In q, In l, In x,
              long n, long d, long k) {
  clear(dalpha, k);
  clear(dmu, k * d);
  clear(dq, k * d);
  clear(dl, k * d * (d - 1) / 2);
  __enzyme_autodiff((void*)posterior, enzyme_dup, alpha, dalpha, enzyme_dup, mu, dmu,
                    enzyme_dup, q, dq, enzyme_dup, l, dl, enzyme_const, x, n, d, k);
}
#endif
