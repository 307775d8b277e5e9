// Twins of ops/reference/quantize.py.
#include "quantize.h"

KERNEL(quantize)(Dtype dtype, const void* x_TI, int64_t x_stride, int64_t tokens, int64_t width, int8_t* values_TP,
                 float* scales_T) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(width), [&](int64_t t) {
      quantize_row(static_cast<const T*>(x_TI) + t * x_stride, width, values_TP, scales_T, t);
    });
  });
}

KERNEL(dequantize)(Dtype dtype, const int8_t* values_TP, const float* scales_T, int64_t tokens, int64_t width, void* x_TI) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(width), [&](int64_t t) {
      const int8_t* values = values_TP + t * round_up(width, kRotation);
      const float scale = scales_T[t] / kRotationGain;
      T* x = static_cast<T*>(x_TI) + t * width;
      for (int64_t first = 0; first < width; first += kRotation) {
        Floats block[kRotatedVectors];
#pragma GCC unroll 16
        for (int i = 0; i < kRotatedVectors; ++i) block[i] = load_levels(values + first + i * kLanes);
        rotate_block(block);
#pragma GCC unroll 16
        for (int i = 0; i < kRotatedVectors; ++i)
          if (const int64_t at = first + i * kLanes; at < width) store(x + at, block[i] * scale, width - at);
      }
    });
  });
}
