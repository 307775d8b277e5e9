// Twins of ops/reference/swiglu.py.
#include "swiglu.h"

#include "quantize.h"

// Given `values_TP`, each row of the result is also quantised while it is in the cache.
KERNEL(swiglu)(Dtype dtype, const void* gate_TF, int64_t gate_stride, const void* up_TF, int64_t up_stride,
               int64_t tokens, int64_t width, int64_t gelu, void* out_TF, int8_t* values_TP, float* scales_T) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(width), [&](int64_t t) {
      const T *gate = static_cast<const T*>(gate_TF) + t * gate_stride, *up = static_cast<const T*>(up_TF) + t * up_stride;
      T* out = static_cast<T*>(out_TF) + t * width;
      for_each_vector(width, [=](int64_t i, int64_t n) { store(out + i, swiglu(load(gate + i, n), load(up + i, n), gelu), n); });
      if (values_TP) quantize_row(out, width, values_TP, scales_T, t);
    });
  });
}

KERNEL(swiglu_backward)(Dtype dtype, const void* grad_TF, int64_t grad_stride, const void* gate_TF, int64_t gate_stride,
                        const void* up_TF, int64_t up_stride, int64_t tokens, int64_t width, int64_t gelu,
                        void* dgate_TF, void* dup_TF) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(width), [&](int64_t t) {
      const T* grad = static_cast<const T*>(grad_TF) + t * grad_stride;
      const T *gate = static_cast<const T*>(gate_TF) + t * gate_stride, *up = static_cast<const T*>(up_TF) + t * up_stride;
      T *dgate = static_cast<T*>(dgate_TF) + t * width, *dup = static_cast<T*>(dup_TF) + t * width;
      for_each_vector(width, [=](int64_t i, int64_t n) {
        const SwigluGradient d(load(grad + i, n), load(gate + i, n), load(up + i, n), gelu);
        store(dgate + i, d.gate, n);
        store(dup + i, d.up, n);
      });
    });
  });
}
