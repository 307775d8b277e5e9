// The product under every matrix kernel: sums[row][lane] = Σ_word factor(row, word) · panel[word][lane].
//
// A sum takes its words in order, alone in its lane. So a token's result is the same to the bit wherever it
// falls in a batch, however the work is tiled and on any number of threads.
#pragma once

#include "panel.h"

inline namespace ISA {

// A tile's sums, one row of the panel and one broadcast word must fit the 32 or 16 vector registers.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;
constexpr int64_t kPanelLanes = 3 * kLanes;

// The operand whose words are broadcast. Its steps are in bytes.
struct Factor {
  const void* data;
  int64_t row_step, word_step;
  const void* upcoming = nullptr;  // of a widened copy: the rows, half as long, that will be copied next
};

inline Factor by_rows(const float* words, int64_t stride) { return {words, 4 * stride, 4}; }
inline Factor by_lanes(const float* panel, int64_t width) { return {panel, 4, 4 * width}; }

// `count` rows copied as words, to memory with room for round_up(words) words a row.
template <int kPack, class T>
Factor copy_factor(float* memory, Rows<const T> rows, int64_t count, int64_t depth) {
  const int64_t stride = round_up(ceil_div(depth, kPack));
  for (int64_t row = 0; row < count; ++row)
    for (int64_t k = 0; k < depth; k += kPack * kLanes)
      store(memory + row * stride + k / kPack, load_words<kPack>(rows[row] + k, depth - k));
  return by_rows(memory, stride);
}

// Calls body(first, count) for the panels of `lanes` lanes. Four vectors go as two and two, because a tile
// of one has too few sums to hide the multiplier's latency.
template <class Body>
void for_each_panel(int64_t lanes, const Body& body) {
  for (int64_t first = 0; first < lanes;) {
    const int64_t width = ceil_div(lanes - first, kLanes) == 4 ? 2 * kLanes : kPanelLanes;
    body(first, std::min(width, lanes - first));
    first += width;
  }
}

// What a product does with one word of the factor and a vector of the panel. int8_tile.h has another.
template <int kPack>
struct FloatProduct {
  using Sums = Floats;
  static Floats add(const char* word, Floats words, Floats sums) {
#ifdef __AVX512BF16__
    if constexpr (kPack == 2) return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(read<float>(word)), (__m512bh)words);
#endif
    return read<float>(word) * words + sums;
  }
};

template <class Product, int kVectors>
__attribute__((noinline)) void multiply_tiles(float* sums, const Factor& factor, int64_t rows, const float* panel,
                                              int64_t width, int64_t words, bool accumulate) {
  using Sums = typename Product::Sums;
  const auto [data, row_step, word_step, upcoming] = factor;
  for (int64_t first = 0; first < rows; first += kTileRows, sums += kTileRows * width) {
    const char* sources[kTileRows];
    Sums tile[kTileRows][kVectors];
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      sources[r] = static_cast<const char*>(data) + std::min(first + r, rows - 1) * row_step;
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) tile[r][v] = accumulate ? read<Sums>(sums + r * width + v * kLanes) : Sums{};
    }
    // Weights come from main memory, and eight interleaved rows defeat the hardware's prefetcher. Fetching the
    // tile after next takes 32 tokens from 240 to 400 GFLOP/s on a Zen 5 core.
    const char* ahead = upcoming ? static_cast<const char*>(upcoming) + first * row_step / 2 : sources[0] + 2 * kTileRows * row_step;
    const float* lanes = panel;
    for (int64_t at = 0; at < words * word_step; at += word_step, lanes += width, ahead += 4 * kTileRows) {
      __builtin_prefetch(ahead, 0, 2);
      Sums row[kVectors];
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) row[v] = read<Sums>(lanes + v * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r)
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) tile[r][v] = Product::add(sources[r] + at, row[v], tile[r][v]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r)
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) store(sums + r * width + v * kLanes, (Floats)tile[r][v]);
  }
}

// At most kPanelLanes lanes of a panel and of sums that are both `width` wide.
template <int kPack, class Product = FloatProduct<kPack>>
void multiply_lanes(float* sums, const Factor& factor, int64_t rows, const float* panel, int64_t lanes, int64_t width,
                    int64_t depth, bool accumulate = false) {
  const auto tiles = lanes > 2 * kLanes ? multiply_tiles<Product, 3>
                     : lanes > kLanes   ? multiply_tiles<Product, 2>
                                        : multiply_tiles<Product, 1>;
  tiles(sums, factor, rows, panel, width, ceil_div(depth, kPack), accumulate);
}

// Panel and sums are round_up(lanes) wide, and the sums need room for round_up(rows) rows.
template <int kPack, class Product = FloatProduct<kPack>>
void multiply(float* sums, const Factor& factor, int64_t rows, const float* panel, int64_t lanes, int64_t depth,
              bool accumulate = false) {
  for_each_panel(lanes, [&](int64_t first, int64_t count) {
    multiply_lanes<kPack, Product>(sums + first, factor, rows, panel + first, count, round_up(lanes), depth, accumulate);
  });
}

}  // namespace ISA
