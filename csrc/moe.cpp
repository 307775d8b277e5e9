// Twins of ops/reference/moe.py. A token has `slots` slots; rows are the slots sorted by expert.
#include <numeric>

#include "block.h"
#include "swiglu.h"

namespace {

// Gate and up leave the registers as the panel of the down product, rounded as if they had been stored.
template <class T>
void run_expert(Rows<T> y, Rows<const T> x, int64_t tokens, const T* gate_up, const T* down, int64_t hidden,
                int64_t width, bool gelu) {
  static thread_local Scratch scratch[4];
  constexpr int kPack = kPacked<T>;
  const Block<T> input(tokens, hidden, scratch[0]), active(tokens, width, scratch[1]);
  const Weights<T> weights{gate_up, hidden, 1, hidden};
  alignas(64) float gate[kStripSums], up[kStripSums];
  input.pack(x);
  for (int64_t row = 0; row < width; row += kStrip) {
    const int64_t rows = std::min(kStrip, width - row);
    const Factor gate_strip = weights.strip(row, rows, scratch[2]), up_strip = weights.strip(width + row, rows, scratch[3]);
    for_each_panel(tokens, [&](int64_t first, int64_t count) {
      const int64_t lanes = round_up(count);
      multiply<kPack>(gate, gate_strip, rows, input.panel(first), count, hidden);
      multiply<kPack>(up, up_strip, rows, input.panel(first), count, hidden);
      fill_panel<kPack>(active.panel(first) + row / kPack * lanes, lanes, rows, [&](int64_t r, int64_t lane) {
        const int64_t at = r * lanes + lane;
        return round_to<T>(swiglu(round_to<T>(load(gate + at)), round_to<T>(load(up + at)), gelu));
      });
    });
  }
  project<T>(y, active, {down, width, 1, width}, 0, hidden);
}

}  // namespace

// A stable counting sort. Writes each row's token and each slot's row, unless an expert is out of range.
KERNEL(sort_slots)(const int64_t* experts_TS, int64_t tokens, int64_t slots, int64_t experts, int64_t* starts,
                   int64_t* tokens_R, int64_t* rows_TS, bool* valid) {
  *valid = std::all_of(experts_TS, experts_TS + tokens * slots, [=](int64_t e) { return e >= 0 && e < experts; });
  if (!*valid) return;
  std::vector<int64_t> next(experts + 1);
  for (int64_t i = 0; i < tokens * slots; ++i) ++next[experts_TS[i] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy(next.begin(), next.end(), starts);
  for (int64_t t = 0; t < tokens; ++t)
    for (int64_t i = t * slots; i < (t + 1) * slots; ++i) tokens_R[rows_TS[i] = next[experts_TS[i]]++] = t;
}

// out[t] = Σ_s weights[t, s] · y[rows[t, s]], in the order of the slots. The weights may be absent.
KERNEL(sum_slots)(Dtype dtype, const void* y_RD, const int64_t* rows_TS, const float* weights_TS, int64_t tokens,
                  int64_t slots, int64_t hidden, void* out_TD) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(slots * hidden), [&](int64_t t) {
      const Rows<const T> y{static_cast<const T*>(y_RD), hidden, rows_TS + t * slots};
      const int64_t next = t + 1 < tokens ? slots : 0;
      T* out = static_cast<T*>(out_TD) + t * hidden;
      for_each_vector(hidden, [=](int64_t i, int64_t n) {
        Floats sum = {};
        for (int64_t s = 0; s < slots; ++s) {
          __builtin_prefetch(y[next + s] + i);
          sum += load(y[s] + i, n) * (weights_TS ? weights_TS[t * slots + s] : 1.f);
        }
        store(out + i, sum, n);
      });
    });
  });
}

KERNEL(moe)(Dtype dtype, const void* x_TD, int64_t x_stride, const void* gate_up_EGD, const void* down_EDF,
            const float* weights_TS, const int64_t* starts, const int64_t* tokens_R, const int64_t* rows_TS,
            int64_t tokens, int64_t slots, int64_t experts, int64_t hidden, int64_t width, int64_t gelu, void* out_TD) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    static thread_local Scratch scratch;
    T* y_RD = reinterpret_cast<T*>(scratch.reserve(ceil_div(tokens * slots * hidden * sizeof(T), 4)));
    const Rows<const T> x{static_cast<const T*>(x_TD), x_stride, tokens_R};
    const auto shares = share_out<T>(starts, experts, hidden);
    parallel_for(shares.size(), 1, [&](int64_t task) {
      const auto [expert, first, count] = shares[task];
      run_expert<T>({y_RD + first * hidden, hidden}, x.from(first), count,
                    static_cast<const T*>(gate_up_EGD) + expert * 2 * width * hidden,
                    static_cast<const T*>(down_EDF) + expert * hidden * width, hidden, width, gelu);
    });
    JOIN(sum_slots, ISA)(dtype, y_RD, rows_TS, weights_TS, tokens, slots, hidden, out_TD);
  });
}

// The step between the two products of the backward pass. `pulled` holds grad · down, and is overwritten with
// each row's weighted SwiGLU values, from which the gradient of `down` is made.
KERNEL(moe_backward_gate)(Dtype dtype, void* pulled_RF, const void* saved_RG, const float* weights_TS,
                          const int64_t* rows_TS, int64_t count, int64_t width, int64_t gelu, void* dsaved_RG,
                          float* dweights_TS) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(count, grain_for(4 * width), [&](int64_t slot) {
      const int64_t row = rows_TS[slot];
      const float weight = weights_TS[slot];
      const T* saved = static_cast<const T*>(saved_RG) + row * 2 * width;
      T *pulled = static_cast<T*>(pulled_RF) + row * width, *dsaved = static_cast<T*>(dsaved_RG) + row * 2 * width;
      Floats dweight = {};
      for_each_vector(width, [&](int64_t i, int64_t n) {
        const Floats gate = load(saved + i, n), up = load(saved + width + i, n), pull = load(pulled + i, n);
        const Floats active = round_to<T>(swiglu(gate, up, gelu));
        const SwigluGradient d(pull * weight, gate, up, gelu);
        dweight += pull * active;
        store(dsaved + i, d.gate, n);
        store(dsaved + width + i, d.up, n);
        store(pulled + i, active * weight, n);
      });
      dweights_TS[slot] = sum_lanes(dweight);
    });
  });
}
