/* NAdamW and an average in one pass over memory: five arrays read, four written. It is the limit
   for speed, so its scalar factors are simply those of a late step. */
#include <math.h>

void step(long n, float *restrict p, const float *restrict g, float *restrict m, float *restrict v,
          float *restrict a) {
#pragma omp parallel for simd if (parallel : n > 32768)
  for (long i = 0; i < n; i++) {
    m[i] += 0.1f * (g[i] - m[i]);
    v[i] = 0.999f * v[i] + 0.001f * g[i] * g[i];
    p[i] -= (1e-4f * g[i] + 9e-4f * m[i]) / (sqrtf(v[i]) + 1e-8f) + 1e-5f * p[i];
    a[i] += 0.001f * (p[i] - a[i]);
  }
}
