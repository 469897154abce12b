#include "common.h"

extern "C" void primal(Out result, In x, long n) { *result = log_sum_exp(x, n); }

#ifdef WITH_ENZYME
void gradient(Out dx, In x, long n) {
  clear(dx, n);
  __enzyme_autodiff((void*)log_sum_exp, enzyme_dup, x, dx, enzyme_const, n);
}
#endif
