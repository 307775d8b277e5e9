// Twins of ops/reference/int8.py, over groups of rows as in products.cpp. Depths are whole rotations.
#include "int8_tile.h"
#include "quantize.h"
#include "swiglu.h"

KERNEL(sum_slots)(Dtype, const void*, const int64_t*, const float*, int64_t, int64_t, int64_t, void*);

namespace {

// Writes columns [begin, end) of y = x · weightsᵀ + bias + update.
template <class T>
void project(Rows<T> y, const Int8Block& x, Int8Weights weights, int64_t begin, int64_t end, const T* bias = nullptr,
             Update<T>* update = nullptr) {
  static thread_local Scratch scratch;
  alignas(64) float sums[kStripSums] = {};
  for (int64_t row = begin; row < end; row += kStrip) {
    const int64_t rows = std::min(kStrip, end - row);
    Int8Strip strip(weights.from(row), rows, scratch);
    for_each_panel(x.tokens, [&](int64_t first, int64_t count) {
      const int64_t lanes = round_up(count);
      for (int64_t t = first; t < first + count; ++t) __builtin_prefetch(y[t] + row, 1);
      strip.multiply(sums, x, first, count);
      if (bias)
        fill_panel<1>(sums, lanes, rows, [&](int64_t r, int64_t lane) { return load(sums + r * lanes + lane) + to_float(bias[row + r]); });
      if (update) update->add(sums, row, rows, first, count);
      unpack_rows(y.from(first, row), sums, count, rows);
    });
  }
}

// Rotates the 8 vectors that lie `stride` apart, and returns the larger of their sizes and `size`.
inline Ints rotate_eight(float* x, int64_t stride, Ints size = Ints{}) {
  Floats parts[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) parts[i] = load(x + i * stride);
  rotate_vectors(parts);
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    store(x + i * stride, parts[i]);
    size = larger(size, parts[i]);
  }
  return size;
}

// What quantize_row and packing would give. A lane is a token here, so no value leaves its lane.
void quantize_panel(const Int8Block& block, int64_t first, int64_t count, float* x) {
  constexpr int kBits = 32 / kInt8Pack;
  const int64_t lanes = round_up(count);
  for (int64_t lane = 0; lane < lanes; lane += kLanes, x += kLanes) {
    Ints size = {};
    for (int64_t top = 0; top < block.depth; top += kRotation) {
      for (int i = 0; i < 8; ++i) rotate_eight(x + (top + 8 * i) * lanes, lanes);
      for (int i = 0; i < 8; ++i) size = rotate_eight(x + (top + i) * lanes, 8 * lanes, size);
    }
    const Levels levels(size);
    store(block.scales + first + lane, levels.scale);
    for (int64_t k = 0; k < block.depth; k += kInt8Pack) {
      Words words = {};
#pragma GCC unroll 4
      for (int i = 0; i < kInt8Pack; ++i) words |= (levels.nearest(load(x + (k + i) * lanes)) & ((1 << kBits) - 1)) << kBits * i;
      store(block.panel(first) + k / kInt8Pack * lanes + lane, (Floats)(words ^ kRaised));
    }
  }
}

// Gate and up are rounded as if they had been stored, and never leave the panels' layout.
template <class T>
void run_expert(Rows<T> y, const Int8Block& x, Int8Weights gate_up, Int8Weights down, int64_t hidden, int64_t width,
                bool gelu) {
  static thread_local Scratch scratch[3], quantized_scratch[2];
  const Block<float> active(x.tokens, down.depth, scratch[0]);
  const Int8Block quantized(x.tokens, down.depth, quantized_scratch);
  alignas(64) float gate[kStripSums], up[kStripSums];
  for (int64_t row = 0; row < width; row += kStrip) {
    const int64_t rows = std::min(kStrip, width - row);
    Int8Strip gate_strip(gate_up.from(row), rows, scratch[1]), up_strip(gate_up.from(width + row), rows, scratch[2]);
    for_each_panel(x.tokens, [&](int64_t first, int64_t count) {
      const int64_t lanes = round_up(count);
      gate_strip.multiply(gate, x, first, count);
      up_strip.multiply(up, x, first, count);
      float* panel = active.panel(first) + row * lanes;
      for (int64_t at = 0; at < rows * lanes; at += kLanes)
        store(panel + at, round_to<T>(swiglu(round_to<T>(load(gate + at)), round_to<T>(load(up + at)), gelu)));
    });
  }
  for_each_panel(x.tokens, [&](int64_t first, int64_t count) {
    float* panel = active.panel(first);
    std::fill(panel + width * round_up(count), panel + down.depth * round_up(count), 0.f);
    quantize_panel(quantized, first, count, panel);
  });
  project(y, quantized, down, 0, hidden);
}

}  // namespace

// y[r] = weight[e] · x[r] + bias + scale · b[e] · low[r]
KERNEL(int8_grouped_product)(Dtype dtype, const Int8* x_TP, const float* x_scales_T, const int64_t* x_index,
                             const Int8* weight_EOP, const float* scales_EO, int64_t groups, int64_t outputs, int64_t depth,
                             const void* bias_O, const Adapter* adapter, const int64_t* starts, void* y_RO) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    const Rows<const Int8> x{x_TP, depth, x_index};
    const Rows<const float> x_scales{x_scales_T, 1, x_index};
    for_each_part(share_out<Int8>(starts, groups, depth), depth, outputs, [&](Share share, int64_t begin, int64_t end, bool packed) {
      static thread_local Scratch scratch[2];
      const auto [group, first, count] = share;
      const Int8Block block(count, depth, scratch);
      Update<T> update(adapter, share, packed);
      if (!packed) block.pack(x.from(first), x_scales.from(first));
      project<T>({static_cast<T*>(y_RO) + first * outputs, outputs}, block,
                 Int8Weights{weight_EOP, scales_EO, depth}.from(group * outputs), begin, end,
                 static_cast<const T*>(bias_O), adapter ? &update : nullptr);
    });
  });
}

KERNEL(int8_moe)(Dtype dtype, const Int8* x_TP, const float* x_scales_T, const Int8* gate_up_EGP, const float* scales_EG,
                 const Int8* down_EDQ, const float* scales_ED, const float* weights_TS, const int64_t* starts,
                 const int64_t* tokens_R, const int64_t* rows_TS, int64_t tokens, int64_t slots, int64_t experts,
                 int64_t hidden, int64_t width, int64_t gelu, void* out_TD) {
  const Int8Weights gate_up{gate_up_EGP, scales_EG, round_up(hidden, kRotation)};
  const Int8Weights down{down_EDQ, scales_ED, round_up(width, kRotation)};
  const Rows<const Int8> x{x_TP, gate_up.depth, tokens_R};
  const Rows<const float> x_scales{x_scales_T, 1, tokens_R};
  const auto shares = share_out<Int8>(starts, experts, gate_up.depth);
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    static thread_local Scratch outputs;
    T* y_RD = reinterpret_cast<T*>(outputs.reserve(ceil_div(tokens * slots * hidden * sizeof(T), 4)));
    parallel_for(shares.size(), 1, [&](int64_t task) {
      static thread_local Scratch scratch[2];
      const auto [expert, first, count] = shares[task];
      const Int8Block block(count, gate_up.depth, scratch);
      block.pack(x.from(first), x_scales.from(first));
      run_expert<T>({y_RD + first * hidden, hidden}, block, gate_up.from(expert * 2 * width), down.from(expert * hidden),
                    hidden, width, gelu);
    });
    JOIN(sum_slots, ISA)(dtype, y_RD, rows_TS, weights_TS, tokens, slots, hidden, out_TD);
  });
}
