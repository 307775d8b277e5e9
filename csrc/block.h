// Multiplying a block of tokens by a weight matrix. The block's panels stay in the L2 cache while the weights
// stream past once, a strip of rows at a time.
#pragma once

#include "tile.h"

inline namespace ISA {

constexpr int64_t kStrip = 32;  // so that a token's bf16 outputs fill a cache line
constexpr int64_t kStripSums = kStrip * kPanelLanes;

// A [rows, depth] matrix with one stride of 1.
template <class T>
struct Weights {
  const T* data;
  int64_t row_stride, depth_stride, depth;

  // Rows [first, first + count) where they lie, or else converted into `scratch`.
  Factor strip(int64_t first, int64_t count, Scratch& scratch) const {
    constexpr int kPack = kPacked<T>;
    const T* start = data + first * row_stride;
    if (depth_stride == 1 && sizeof(T) * kPack == 4 && depth % kPack == 0)
      return {start, row_stride * int64_t(sizeof(T)), 4};
    float* memory = scratch.reserve(kStrip * round_up(depth));
    if (depth_stride == 1) return copy_factor<kPack, T>(memory, {start, row_stride}, count, depth);
    pack_columns<kPack, T>(memory, {start, depth_stride}, count, depth);
    return by_lanes(memory, round_up(count));
  }
};

// The panels of some tokens, one after another.
template <class T>
struct Block {
  int64_t tokens, depth, room = round_up(ceil_div(depth, kPacked<T>));
  float* memory;

  Block(int64_t tokens, int64_t depth, Scratch& scratch)
      : tokens(tokens), depth(depth), memory(scratch.reserve(round_up(tokens) * room)) {}

  float* panel(int64_t first) const { return memory + first * room; }

  void pack(Rows<const T> x) const {
    for_each_panel(tokens, [&](int64_t first, int64_t count) {
      pack_rows<kPacked<T>>(panel(first), x.from(first), count, depth, tokens - first - count);
    });
  }

  // Writes columns [begin, end) of y = x · weightsᵀ + bias.
  void project(Rows<T> y, const Weights<T>& weights, int64_t begin, int64_t end, const T* bias = nullptr) const {
    static thread_local Scratch scratch;
    alignas(64) float sums[kStripSums] = {};
    for (int64_t row = begin; row < end; row += kStrip) {
      const int64_t rows = std::min(kStrip, end - row);
      const Factor strip = weights.strip(row, rows, scratch);
      for_each_panel(tokens, [&](int64_t first, int64_t count) {
        for (int64_t t = first; t < first + count; ++t) __builtin_prefetch(y[t] + row, 1);
        if (bias)
          fill_panel<1>(sums, round_up(count), rows, [&](int64_t r, int64_t) { return broadcast(to_float(bias[row + r])); });
        multiply<kPacked<T>>(sums, strip, rows, panel(first), count, depth, bias);
        unpack_rows(y.from(first, row), sums, count, rows);
      });
    }
  }
};

struct Share {
  int64_t group, first, count;
};

// Cuts groups of rows into blocks of at most 384 KiB, largest first so that threads finish together.
template <class T>
std::vector<Share> share_out(const int64_t* starts, int64_t groups, int64_t depth) {
  const int64_t panel_bytes = 4 * kPanelLanes * std::max<int64_t>(depth / kPacked<T>, 1);
  // Weights that have to be converted for each block are worth more tokens than the cache holds.
  const int64_t least = sizeof(T) * kPacked<T> == 4 ? 1 : 96 / kPanelLanes;
  const int64_t most = kPanelLanes * std::clamp<int64_t>((384 << 10) / panel_bytes, least, 192 / kPanelLanes);
  std::vector<Share> shares;
  for (int64_t group = 0; group < groups; ++group)
    for (int64_t first = starts[group], count; first < starts[group + 1]; first += count) {
      const int64_t left = starts[group + 1] - first;
      count = std::min(left, round_up(ceil_div(left, ceil_div(left, most))));
      shares.push_back({group, first, count});
    }
  std::stable_sort(shares.begin(), shares.end(), [](auto& a, auto& b) { return a.count > b.count; });
  return shares;
}

}  // namespace ISA
