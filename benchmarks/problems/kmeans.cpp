#include "common.h"

static double cost(In centroids, In points, long n, long d, long k) {
  double sum = 0;
  for (long i = 0; i < n; i++) {
    double least = INFINITY;
    for (long c = 0; c < k; c++) {
      double distance = 0;
      for (long j = 0; j < d; j++) {
        double gap = points[i * d + j] - centroids[c * d + j];
        distance += gap * gap;
      }
      least = distance < least ? distance : least;
    }
    sum += least;
  }
  return sum;
}

extern "C" void primal(Out result, In centroids, In points, long n, long d, long k) {
  *result = cost(centroids, points, n, d, k);
}

#ifdef WITH_ENZYME
static void add_gradient(In centroids, In points, Out gradient, long n, long d, long k) {
  __enzyme_autodiff((void*)cost, enzyme_dup, centroids, gradient, enzyme_const, points, n, d, k);
}

void direction(Out result, In centroids, In points, long n, long d, long k) {
  double *ones = allocate(k * d), *gradient = allocate(k * d), *diagonal = allocate(k * d);
  for (long i = 0; i < k * d; i++) ones[i] = 1;
  clear(gradient, k * d);
  clear(diagonal, k * d);
  __enzyme_fwddiff((void*)add_gradient, enzyme_dup, centroids, ones, enzyme_const, points,
                   enzyme_dup, gradient, diagonal, n, d, k);
  for (long i = 0; i < k * d; i++) result[i] = gradient[i] / diagonal[i];
  free(ones);
  free(gradient);
  free(diagonal);
}
#endif
