// What the RMSNorm kernels share.
#pragma once

#include "simd.h"

inline namespace ISA {

template <class T>
float inverse_rms(const T* x, int64_t size, float eps) {
  Floats squares = {};
  for_each_vector(size, [&](int64_t i, int64_t n) { squares += load(x + i, n) * load(x + i, n); });
  return 1 / std::sqrt(sum_lanes(squares) / size + eps);
}

}  // namespace ISA
