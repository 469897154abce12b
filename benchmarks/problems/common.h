// Shared by the C++ forms of the problems, which have the same loops as the MLIR.
//
// An entry takes its results, which hold garbage, then its input arrays, then the numbers of its
// size. The derivatives are compiled only for Enzyme, with WITH_ENZYME.

// The Clang in enzyme-ad has no <stddef.h>, so it cannot read the system's headers.
extern "C" {
double exp(double), log(double), sqrt(double), sin(double), cos(double), tanh(double);
double copysign(double, double);
void *malloc(__SIZE_TYPE__), free(void*);
}
#define INFINITY __builtin_inf()

// The arguments of an entry do not overlap, as enzyme-mlir also knows.
typedef const double* __restrict In;
typedef const long* __restrict Indices;
typedef double* __restrict Out;

static inline double* allocate(long n) { return (double*)malloc(n * sizeof(double)); }
static inline void clear(double* x, long n) { __builtin_memset(x, 0, n * sizeof(double)); }
static inline void copy(const double* from, double* to, long n) {
  __builtin_memcpy(to, from, n * sizeof(double));
}

static inline double log_sum_exp(In x, long n) {
  double shift = -INFINITY, sum = 0;
  for (long i = 0; i < n; i++) shift = x[i] > shift ? x[i] : shift;
  for (long i = 0; i < n; i++) sum += exp(x[i] - shift);
  return shift + log(sum);
}

#ifdef WITH_ENZYME
extern int enzyme_const, enzyme_dup, enzyme_dupv, enzyme_width;
template <class Result = void, class... Arguments>
Result __enzyme_autodiff(void*, Arguments...);
template <class... Arguments>
void __enzyme_fwddiff(void*, Arguments...);
#endif
