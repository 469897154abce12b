#include "common.h"

static inline double dot(In a, In b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

static inline void cross(In a, In b, Out result) {
  result[0] = a[1] * b[2] - a[2] * b[1];
  result[1] = a[2] * b[0] - a[0] * b[2];
  result[2] = a[0] * b[1] - a[1] * b[0];
}

static inline void rotate(In rotation, In v, Out result) {
  double square = dot(rotation, rotation), normal[3];
  if (square != 0) {
    double angle = sqrt(square), c = cos(angle), s = sin(angle), inverse = 1 / angle, axis[3];
    for (int i = 0; i < 3; i++) axis[i] = inverse * rotation[i];
    cross(axis, v, normal);
    double lift = dot(axis, v) * (1 - c);
    for (int i = 0; i < 3; i++) result[i] = c * v[i] + s * normal[i] + lift * axis[i];
  } else {
    cross(rotation, v, normal);
    for (int i = 0; i < 3; i++) result[i] = v[i] + normal[i];
  }
}

static void reprojection(In camera, In point, In weight, In feature, Out error) {
  double relative[3], seen[3];
  for (int i = 0; i < 3; i++) relative[i] = point[i] - camera[3 + i];
  rotate(camera, relative, seen);
  double plane[2] = {seen[0] / seen[2], seen[1] / seen[2]};
  double r2 = plane[0] * plane[0] + plane[1] * plane[1];
  double zoom = camera[6] * (1 + (camera[9] + camera[10] * r2) * r2);
  for (int i = 0; i < 2; i++) error[i] = *weight * (zoom * plane[i] + camera[7 + i] - feature[i]);
}

static double weight_error(double weight) { return 1 - weight * weight; }

extern "C" void primal(Out errors, Out weight_errors, In cameras, In points, Indices c, Indices p,
                       In weights, In features, long observations) {
  for (long i = 0; i < observations; i++) {
    reprojection(cameras + 11 * c[i], points + 3 * p[i], weights + i, features + 2 * i,
                 errors + 2 * i);
    weight_errors[i] = weight_error(weights[i]);
  }
}

#ifdef WITH_ENZYME
void jacobian(Out dcameras, Out dpoints, Out dweights, Out dweight_errors, In cameras, In points,
              Indices c, Indices p, In weights, In features, long observations) {
  for (long i = 0; i < observations; i++) {
    const double *camera = cameras + 11 * c[i], *point = points + 3 * p[i];
    double *dcamera = dcameras + 22 * i, *dpoint = dpoints + 6 * i, *dweight = dweights + 2 * i;
    double error[2], seeds[4] = {1, 0, 0, 1};
    clear(dcamera, 22);
    clear(dpoint, 6);
    clear(dweight, 2);
#ifdef VECTOR_MODE
    __enzyme_autodiff((void*)reprojection, enzyme_width, 2,
                      enzyme_dup, camera, dcamera, dcamera + 11,
                      enzyme_dup, point, dpoint, dpoint + 3,
                      enzyme_dup, weights + i, dweight, dweight + 1,
                      enzyme_const, features + 2 * i, enzyme_dup, error, seeds, seeds + 2);
#else
    for (int row = 0; row < 2; row++)
      __enzyme_autodiff((void*)reprojection, enzyme_dup, camera, dcamera + 11 * row,
                        enzyme_dup, point, dpoint + 3 * row, enzyme_dup, weights + i, dweight + row,
                        enzyme_const, features + 2 * i, enzyme_dup, error, seeds + 2 * row);
#endif
    dweight_errors[i] = __enzyme_autodiff<double>((void*)weight_error, weights[i]);
  }
}
#endif
