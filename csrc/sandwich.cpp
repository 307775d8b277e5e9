// Twins of ops/reference/sandwich.py, rounding where they do. All rows are contiguous.
#include "norm.h"
#include "quantize.h"

namespace {

// The norms of the new stream. Python's `Readers` has the same fields.
struct Readers {
  int64_t count;
  const void* weights_D[3];
  void* rows_TD[3];  // their results, or in the backward pass the gradients of those
  int8_t* values_TP[3];
  float* scales_T[3];
};

// Lanes [i, i + n) of the RMSNorm of a row whose inverse RMS is `scale`.
template <class T>
Floats normed(const T* x, float scale, const T* weight, int64_t i, int64_t n) {
  return round_to<T>(round_to<T>(load(x + i, n) * scale) * load(weight + i, n));
}

// Turns the gradient of x · scale into that of x, in place. `scale` is x's inverse RMS.
template <class T>
void through_norm(float* grad, const T* x, float scale, int64_t hidden) {
  Floats dot = {};
  for_each_vector(hidden, [&](int64_t i, int64_t n) { dot += load(grad + i, n) * load(x + i, n); });
  const float along = sum_lanes(dot) * scale * scale / hidden;
  for_each_vector(hidden, [=](int64_t i, int64_t n) { store(grad + i, (load(grad + i) - load(x + i, n) * along) * scale); });
}

}  // namespace

KERNEL(sandwich_norm)(Dtype dtype, const void* y_TD, const void* y_weight_D, const void* beside_TD,
                      const void* beside_weight_D, const void* post_D, const void* residual_TD, const float* gain_T,
                      int64_t tokens, int64_t hidden, double eps, void* stream_TD, const Readers& readers) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto row = [=](const void* matrix, int64_t t = 0) { return static_cast<const T*>(matrix) + t * hidden; };
    parallel_for(tokens, grain_for(4 * hidden), [&](int64_t t) {
      const T *y = row(y_TD, t), *residual = row(residual_TD, t), *post = row(post_D);
      T* stream = static_cast<T*>(stream_TD) + t * hidden;
      if (beside_TD) {
        const T *beside = row(beside_TD, t), *y_weight = row(y_weight_D), *beside_weight = row(beside_weight_D);
        const float y_scale = inverse_rms(y, hidden, eps), beside_scale = inverse_rms(beside, hidden, eps);
        for_each_vector(hidden, [=](int64_t i, int64_t n) {
          store(stream + i, normed(y, y_scale, y_weight, i, n) + normed(beside, beside_scale, beside_weight, i, n), n);
        });
        y = stream;
      }
      const float y_scale = inverse_rms(y, hidden, eps), gain = gain_T ? gain_T[t] : 1;
      for_each_vector(hidden, [=](int64_t i, int64_t n) {
        store(stream + i, round_to<T>(normed(y, y_scale, post, i, n) + load(residual + i, n)) * gain, n);
      });
      const float scale = inverse_rms(stream, hidden, eps);
      for (int64_t r = 0; r < readers.count; ++r) {
        const T* weight = row(readers.weights_D[r]);
        T* out = static_cast<T*>(readers.rows_TD[r]) + t * hidden;
        for_each_vector(hidden, [=](int64_t i, int64_t n) { store(out + i, normed(stream, scale, weight, i, n), n); });
        if (readers.values_TP[r]) quantize_row(out, hidden, readers.values_TP[r], readers.scales_T[r], t);
      }
    });
  });
}

// Each `chunk` tokens add their part of the weights' gradients, `post`'s first, to zeroed rows of `dweights_CWD`.
KERNEL(sandwich_norm_backward)(Dtype dtype, const void* grad_TD, const Readers& readers, const void* y_TD,
                               const void* post_D, const void* stream_TD, const float* gain_T, int64_t tokens,
                               int64_t hidden, double eps, int64_t chunk, void* dy_TD, void* dresidual_TD,
                               float* dweights_CWD) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto row = [=](const void* matrix, int64_t t = 0) { return static_cast<const T*>(matrix) + t * hidden; };
    parallel_for(ceil_div(tokens, chunk), grain_for(chunk * hidden), [&](int64_t c) {
      static thread_local Scratch scratch;
      float* pulled = scratch.reserve(round_up(hidden));
      const auto add_to_weight = [=](int64_t number, int64_t i, int64_t n, Floats term) {
        if (!dweights_CWD) return;
        float* dweight = dweights_CWD + (c * (readers.count + 1) + number) * hidden + i;
        store(dweight, load(dweight, n) + term, n);
      };
      for (int64_t t = c * chunk; t < std::min(tokens, (c + 1) * chunk); ++t) {
        const T *y = row(y_TD, t), *stream = row(stream_TD, t), *grad = row(grad_TD, t), *post = row(post_D);
        T *dy = static_cast<T*>(dy_TD) + t * hidden, *dresidual = static_cast<T*>(dresidual_TD) + t * hidden;
        const float scale = inverse_rms(stream, hidden, eps), y_scale = inverse_rms(y, hidden, eps);
        const float gain = gain_T ? gain_T[t] : 1;
        for_each_vector(hidden, [&](int64_t i, int64_t n) {
          Floats sum = {};
          for (int64_t r = 0; r < readers.count; ++r) {
            const Floats g = load(row(readers.rows_TD[r], t) + i, n);
            sum += g * load(row(readers.weights_D[r]) + i, n);
            add_to_weight(r + 1, i, n, g * load(stream + i, n) * scale);
          }
          store(pulled + i, sum);
        });
        through_norm(pulled, stream, scale, hidden);
        for_each_vector(hidden, [&](int64_t i, int64_t n) {
          const Floats g = (load(pulled + i) + load(grad + i, n)) * gain;
          store(dresidual + i, g, n);
          store(pulled + i, g * load(post + i, n));
          add_to_weight(0, i, n, g * load(y + i, n) * y_scale);
        });
        through_norm(pulled, y, y_scale, hidden);
        for_each_vector(hidden, [=](int64_t i, int64_t n) { store(dy + i, load(pulled + i), n); });
      }
    });
  });
}
