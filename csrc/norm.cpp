// Twins of ops/reference/norm.py and rope.py, rounding where they do.
#include "norm.h"

#include "quantize.h"

namespace {

// The angles of one position. `turn` is 1, or -1 to rotate back.
struct Angles {
  const float *cos, *sin;
  int64_t pairs;
  float turn;
};

// Normalises a head if there is a weight, and rotates it. Never inlined, so that every caller gets the same bits.
template <class T>
__attribute__((noinline)) void rotate_head(T* out, const T* x, const T* weight, int64_t width, float eps, Angles angles) {
  const int64_t pairs = angles.pairs, turned = 2 * pairs;
  const float scale = weight ? inverse_rms(x, width, eps) : 1;
  const auto normed = [=](int64_t i, int64_t n) __attribute__((always_inline)) {
    return weight ? round_to<T>(round_to<T>(load(x + i, n) * scale) * load(weight + i, n)) : load(x + i, n);
  };
  for_each_vector(pairs, [=](int64_t j, int64_t n) {
    const Floats low = normed(j, n), high = normed(pairs + j, n);
    const Floats c = load(angles.cos + j, n), s = load(angles.sin + j, n) * angles.turn;
    store(out + j, low * c - high * s, n);
    store(out + pairs + j, high * c + low * s, n);
  });
  for_each_vector(width - turned, [=](int64_t i, int64_t n) { store(out + turned + i, normed(turned + i, n), n); });
}

bool all_below(const int64_t* indices, int64_t count, int64_t limit) {
  return std::all_of(indices, indices + count, [=](int64_t i) { return i >= 0 && i < limit; });
}

}  // namespace

// With a residual, x + residual is written to `sum_TD` and normalised in place of x. Given `values_TP`, each row
// of the result is also quantised while it is in the cache.
KERNEL(rms_norm)(Dtype dtype, const void* x_TD, int64_t x_stride, const void* residual_TD, int64_t residual_stride,
                 const void* weight_D, int64_t tokens, int64_t hidden, double eps, void* out_TD, void* sum_TD,
                 int8_t* values_TP, float* scales_T) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(hidden), [&](int64_t t) {
      const T *x = static_cast<const T*>(x_TD) + t * x_stride, *weight = static_cast<const T*>(weight_D);
      if (residual_TD) {
        const T* residual = static_cast<const T*>(residual_TD) + t * residual_stride;
        T* sum = static_cast<T*>(sum_TD) + t * hidden;
        for_each_vector(hidden, [=](int64_t i, int64_t n) { store(sum + i, load(x + i, n) + load(residual + i, n), n); });
        x = sum;
      }
      const float scale = inverse_rms(x, hidden, eps);
      T* out = static_cast<T*>(out_TD) + t * hidden;
      for_each_vector(hidden, [=](int64_t i, int64_t n) {
        store(out + i, round_to<T>(load(x + i, n) * scale) * load(weight + i, n), n);
      });
      if (values_TP) quantize_row(out, hidden, values_TP, scales_T, t);
    });
  });
}

// Each `chunk` tokens add their part of the weight's gradient to one zeroed row of `dweight_CD`, if it is given.
KERNEL(rms_norm_backward)(Dtype dtype, const void* grad_TD, const void* grad_sum_TD, const void* x_TD,
                          const void* weight_D, int64_t tokens, int64_t hidden, double eps, int64_t chunk, void* dx_TD,
                          float* dweight_CD) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    const T *weight = static_cast<const T*>(weight_D), *grad_sum = static_cast<const T*>(grad_sum_TD);
    parallel_for(ceil_div(tokens, chunk), grain_for(chunk * hidden), [&](int64_t c) {
      float* dweight = dweight_CD ? dweight_CD + c * hidden : nullptr;
      for (int64_t t = c * chunk; t < std::min(tokens, (c + 1) * chunk); ++t) {
        const T *x = static_cast<const T*>(x_TD) + t * hidden, *grad = static_cast<const T*>(grad_TD) + t * hidden;
        T* dx = static_cast<T*>(dx_TD) + t * hidden;
        const float scale = inverse_rms(x, hidden, eps);
        Floats dot = {};
        for_each_vector(hidden, [&](int64_t i, int64_t n) { dot += load(grad + i, n) * load(weight + i, n) * load(x + i, n); });
        const float along = sum_lanes(dot) * scale / hidden;
        for_each_vector(hidden, [=](int64_t i, int64_t n) {
          const Floats unit = load(x + i, n) * scale, g = load(grad + i, n);
          const Floats bypass = grad_sum ? load(grad_sum + t * hidden + i, n) : Floats{};
          store(dx + i, (g * load(weight + i, n) - unit * along) * scale + bypass, n);
          if (dweight) store(dweight + i, load(dweight + i, n) + g * unit, n);
        });
      }
    });
  });
}

// Nothing is written if a position lies outside the tables.
KERNEL(qk_norm_rope)(Dtype dtype, const void* x_THK, int64_t token_stride, int64_t head_stride, const void* weight_K,
                     const int64_t* positions_T, const float* cos_PJ, const float* sin_PJ, int64_t table_size,
                     int64_t pairs, int64_t tokens, int64_t heads, int64_t width, double eps, double turn, void* out_THK,
                     bool* valid) {
  *valid = all_below(positions_T, tokens, table_size);
  if (!*valid) return;
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(heads * width), [&](int64_t t) {
      const Angles angles{cos_PJ + positions_T[t] * pairs, sin_PJ + positions_T[t] * pairs, pairs, float(turn)};
      for (int64_t h = 0; h < heads; ++h)
        rotate_head(static_cast<T*>(out_THK) + (t * heads + h) * width,
                    static_cast<const T*>(x_THK) + t * token_stride + h * head_stride, static_cast<const T*>(weight_K),
                    width, eps, angles);
    });
  });
}

// A token's heads are its queries, keys and values, in that order. Nothing is written if a position lies outside the
// tables, or a cell outside the cache.
KERNEL(rope_into_cache)(Dtype dtype, const void* qkv_TXK, const void* q_weight_K, const void* k_weight_K,
                        const int64_t* positions_T, const float* cos_PJ, const float* sin_PJ, int64_t table_size,
                        int64_t pairs, int64_t tokens, int64_t heads, double eps, const int64_t* cells_T, void* keys_CGK,
                        void* values_CGK, int64_t cells, int64_t key_heads, int64_t width, int64_t cell_stride,
                        int64_t values_from_keys, int64_t normalizes_values, void* q_THK, bool* valid_positions,
                        bool* valid_cells) {
  *valid_positions = all_below(positions_T, tokens, table_size), *valid_cells = all_below(cells_T, tokens, cells);
  if (!*valid_positions || !*valid_cells) return;
  const int64_t queries = heads * width, keys = key_heads * width, to_values = values_from_keys ? 0 : keys;
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(queries + 2 * keys), [&](int64_t t) {
      const Angles angles{cos_PJ + positions_T[t] * pairs, sin_PJ + positions_T[t] * pairs, pairs, 1};
      const T *q = static_cast<const T*>(qkv_TXK) + t * (queries + keys + to_values), *k = q + queries, *v = k + to_values;
      T *q_out = static_cast<T*>(q_THK) + t * queries, *k_out = static_cast<T*>(keys_CGK) + cells_T[t] * cell_stride;
      T* v_out = static_cast<T*>(values_CGK) + cells_T[t] * cell_stride;
      for (int64_t at = 0; at < queries; at += width)
        rotate_head(q_out + at, q + at, static_cast<const T*>(q_weight_K), width, eps, angles);
      for (int64_t at = 0; at < keys; at += width)
        rotate_head(k_out + at, k + at, static_cast<const T*>(k_weight_K), width, eps, angles);
      if (!normalizes_values) std::copy_n(v, keys, v_out);
      for (int64_t at = 0; normalizes_values && at < keys; at += width) {
        const float scale = inverse_rms(v + at, width, eps);
        for_each_vector(width, [=](int64_t i, int64_t n) { store(v_out + at + i, load(v + at + i, n) * scale, n); });
      }
    });
  });
}
