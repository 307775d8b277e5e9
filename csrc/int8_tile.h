// Eight-bit operands for the product in tile.h. Every build gives the same exact integer sums.
//
// VNNI multiplies four unsigned bytes by four signed ones. So activations are raised by 128 in their panel, and
// 128 times the sum of a row of weights is taken off afterwards. The portable build does the same, with that
// one instruction spelt out. AVX2's product of bytes saturates, so it and plain AVX-512 multiply pairs of int16.
#pragma once

#include "block.h"

inline namespace ISA {

#if defined(__AVX512VNNI__) || !defined(__AVX2__)
constexpr int kInt8Pack = 4;
#else
constexpr int kInt8Pack = 2;
#endif
constexpr uint32_t kRaised = kInt8Pack == 4 ? 0x80808080 : 0;  // to be xored with a word of activations

struct Int8 { int8_t value; };

template <>
inline constexpr int kPacked<Int8> = kInt8Pack;

// Each lane's sum, plus the products of the values in that lane's two words.
inline Ints dot(Ints sums, Ints activations, Ints weights) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)activations, (__m512i)weights);
#elif defined(__AVX512F__)
  return sums + (Ints)_mm512_madd_epi16((__m512i)activations, (__m512i)weights);
#elif defined(__AVX2__)
  return sums + (Ints)_mm256_madd_epi16((__m256i)activations, (__m256i)weights);
#else
  typedef uint16_t Unsigned __attribute__((vector_size(sizeof(Ints))));
  typedef int16_t Signed __attribute__((vector_size(sizeof(Ints))));
  const Signed even = (Signed)((Unsigned)activations & 0xff) * ((Signed)((Unsigned)weights << 8) >> 8);
  const Signed odd = (Signed)((Unsigned)activations >> 8) * ((Signed)weights >> 8);
  const auto halves = [](Signed x) { return ((Ints)((Words)x << 16) >> 16) + ((Ints)x >> 16); };
  return sums + halves(even) + halves(odd);
#endif
}

struct Int8Product {
  using Sums = Ints;
  static Ints add(const char* word, Ints words, Ints sums) { return dot(sums, words, Ints{} + read<int32_t>(word)); }
};

// A vector of words. Rows are whole rotations long, so there is never a part of one.
inline Ints load_int8_words(const Int8* p) {
#if defined(__AVX512VNNI__) || !defined(__AVX2__)
  return read<Ints>(p);
#elif defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(p));
#else
  return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(p));
#endif
}

// What pack_rows reads of activations.
template <int kPack>
Floats load_words(const Int8* p, int64_t) { return (Floats)((Words)load_int8_words(p) ^ kRaised); }

// A [rows, depth] matrix, and each row's scale.
struct Int8Weights {
  const Int8* values;
  const float* scales;
  int64_t depth;

  Int8Weights from(int64_t row) const { return {values + row * depth, scales + row, depth}; }
};

// The panels of some tokens, and the scale of each.
struct Int8Block : Block<Int8> {
  float* scales;

  Int8Block(int64_t tokens, int64_t depth, Scratch (&scratch)[2])
      : Block(tokens, depth, scratch[0]), scales(scratch[1].reserve(round_up(tokens))) {}

  void pack(Rows<const Int8> values, Rows<const float> their_scales) const {
    Block::pack(values);
    for (int64_t t = 0; t < round_up(tokens); ++t) scales[t] = *their_scales[std::min(t, tokens - 1)];
  }
};

// The first `rows` rows of some weights, at most kStrip, as they meet each panel of a block in turn.
class Int8Strip {
  Int8Weights weights;
  int64_t rows;
  Factor factor;
  int32_t excess[kStrip] = {};

 public:
  Int8Strip(Int8Weights weights, int64_t rows, Scratch& scratch)
      : weights(weights), rows(rows), factor{weights.values, weights.depth, 4} {
    if constexpr (kInt8Pack == 2) {
      float* memory = scratch.reserve(kStrip * weights.depth / 2);
      for (int64_t i = 0; i < rows * weights.depth; i += 2 * kLanes)
        store(memory + i / 2, (Floats)load_int8_words(weights.values + i));
      factor = {memory, 2 * weights.depth, 4, weights.from(rows).values};
    }
  }

  // Gives fp32 sums [row][lane], with both scales applied. The block's first panel must come first.
  __attribute__((noinline)) void multiply(float* sums, const Int8Block& block, int64_t first, int64_t count) {
    ISA::multiply<kInt8Pack, Int8Product>(sums, factor, rows, block.panel(first), count, weights.depth);
    if (kRaised && first == 0) find_excess();  // only now are the rows in the cache
    const int64_t lanes = round_up(count);
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      const Floats scale = load(block.scales + first + lane);
      for (int64_t r = 0; r < rows; ++r) {
        float* sum = sums + r * lanes + lane;
        const Ints exact = kRaised ? read<Ints>(sum) - excess[r] : read<Ints>(sum);
        store(sum, __builtin_convertvector(exact, Floats) * scale * weights.scales[r]);
      }
    }
  }

 private:
  // Lane i of a vector is made the sum of row i, so that one transposition serves kLanes rows.
  void find_excess() {
    for (int64_t top = 0; top < rows; top += kLanes) {
      Ints parts[kLanes] = {};
      for (int64_t k = 0; k < weights.depth; k += 4 * kLanes)
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          const Int8* row = weights.from(std::min(top + i, rows - 1)).values;
          parts[i] = dot(parts[i], (Ints)(Words{} + kRaised), load_int8_words(row + k));
        }
      Floats square[kLanes];
      std::memcpy(square, parts, sizeof square);
      transpose(square);
      Ints total = {};
      for (const Floats& part : square) total += (Ints)part;
      std::memcpy(excess + top, &total, sizeof total);
    }
  }
};

}  // namespace ISA
