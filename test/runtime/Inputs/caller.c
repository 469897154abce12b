/* Calls entries as docs/calling-convention.md says, from several threads. */

#include <pthread.h>
#include <stdint.h>
#include <string.h>

#define CHECK(condition) if (!(condition)) return (void *)(intptr_t)__LINE__

typedef int32_t (*entry)(void *frame);

struct program {
  entry mix, negate_row, squares, divide;
  const char *const *messages;
  void (*release)(void *owner);
};

static void *call_all(void *given) {
  struct program *p = given;
  for (int round = 0; round < 1000; round++) {
    struct {
      int8_t a; float b; _Bool c; double d[2]; int16_t e;
      int16_t sum; double im; _Bool same; float square;
    } mix = {-3, 1.5f, 1, {2, 7}, round};
    CHECK(p->mix(&mix) == 0);
    CHECK(mix.sum == round - 3 && mix.im == 7 && mix.same && mix.square == 2.25f);

    double m[2][3] = {{1, 2, 3}, {4, 5, 6}};
    struct {
      struct { double *data; int64_t sizes[2], strides[2]; } transposed;
      int64_t i;
      struct { void *owner; double *data; int64_t sizes[1], strides[1]; } row;
    } negate = {{&m[0][0], {3, 2}, {8, 24}}, 1};
    CHECK(p->negate_row(&negate) == 0 && m[0][1] == -2 && m[1][1] == -5 && m[1][2] == 6);
    CHECK(!negate.row.owner && negate.row.data == &m[0][1] && negate.row.strides[0] == 24);

    double out[3], x[] = {round, 2};
    struct {
      const double *small;
      struct { const double *data; int64_t sizes[1]; } x;
      double *out;
      struct { void *owner; double *data; int64_t sizes[1]; } y;
    } squares = {m[0], {x, {2}}, out};
    CHECK(p->squares(&squares) == 0 && out[2] == 9 && squares.y.sizes[0] == 2);

    struct { int64_t a, b, quotient; } divide = {7, 0};
    int32_t status = p->divide(&divide);
    CHECK(status > 0 && strstr(p->messages[status], "entries.mlir:29:8: error:"));

    CHECK(squares.y.data[0] == round * round);
    p->release(squares.y.owner);
  }
  return 0;
}

/* Returns 0, or the line of a check that has failed. */
int run(struct program *p) {
  pthread_t threads[4];
  void *line, *failed = 0;
  for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, call_all, p);
  for (int i = 0; i < 4; i++) {
    pthread_join(threads[i], &line);
    failed = line ? line : failed;
  }
  return (intptr_t)failed;
}
