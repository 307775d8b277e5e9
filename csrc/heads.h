// What the attention kernels share. Their scores are [key][lane], with a query's head in each lane.
#pragma once

#include <cfloat>

#include "tile.h"

inline namespace ISA {

// A [tokens, heads, width] tensor whose last stride is 1. Python's `Heads` has the same fields.
struct Heads {
  void* data;
  int64_t tokens, heads, width, token_stride, head_stride;

  template <class T>
  Rows<T> rows(int64_t token, int64_t head) const {
    return {static_cast<T*>(data) + token * token_stride + head * head_stride, token_stride};
  }
};

// Replaces scores [key][lane] by exp2((score − peak) · scale), after raising the peak to their maximum.
// Returns the factor by which terms under the old peak shrink.
inline Floats exponentiate(float* scores, int64_t stride, int64_t keys, float scale, Floats& peak, Floats& mass) {
  Floats top = peak, other = peak, sum = {};
  for (int64_t k = 0; k < keys; k += 2) {  // two chains hide the latency of max
    top = max(load(scores + k * stride), top);
    other = max(load(scores + std::min(k + 1, keys - 1) * stride), other);
  }
  top = max(top, other);
  for (int64_t k = 0; k < keys; ++k) {
    const Floats weight = exp2((load(scores + k * stride) - top) * scale);
    store(scores + k * stride, weight);
    sum += weight;
  }
  const Floats shrink = exp2((peak - top) * scale);
  peak = top, mass = mass * shrink + sum;
  return shrink;
}

template <class T>
void prefetch_rows(Rows<const T> rows, int64_t begin, int64_t end, int64_t width) {
  for (int64_t r = begin; r < end; ++r)
    for (int64_t i = 0; i < width; i += 64 / sizeof(T)) __builtin_prefetch(rows[r] + i, 0, 2);
}

}  // namespace ISA
