// Rotating rows and rounding them to int8, to the same bits as ops/reference/quantize.py.
#pragma once

#include <cfloat>

#include "panel.h"

inline namespace ISA {

constexpr int64_t kRotation = 64;  // kernels/constants.py's ROTATION
constexpr int kRotatedVectors = kRotation / kLanes;
constexpr float kRotationGain = 8;  // of sums and differences alone, over an orthonormal rotation

// Hadamard's sums and differences between whole vectors, nearest neighbours first.
template <int kCount>
__attribute__((always_inline)) inline void rotate_vectors(Floats (&x)[kCount]) {
#pragma GCC unroll 4
  for (int span = 1; span < kCount; span *= 2)
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i)
      if (!(i & span)) {
        const Floats low = x[i], high = x[i + span];
        x[i] = low + high;
        x[i + span] = low - high;
      }
}

// The same between the lanes of one vector.
template <int kSpan = 1, size_t... I>
__attribute__((always_inline)) inline Floats rotate_lanes(Floats x, std::index_sequence<I...> lanes) {
#ifdef __clang__
  const Floats partner = __builtin_shufflevector(x, x, (I ^ kSpan)...);
#else
  const Floats partner = __builtin_shuffle(x, Words{(I ^ kSpan)...});
#endif
  x = x * Floats{(I & kSpan ? -1.f : 1.f)...} + partner;
  if constexpr (2 * kSpan < kLanes) return rotate_lanes<2 * kSpan>(x, lanes);
  return x;
}

__attribute__((always_inline)) inline void rotate_block(Floats (&x)[kRotatedVectors]) {
#pragma GCC unroll 16
  for (Floats& part : x) part = rotate_lanes(part, std::make_index_sequence<kLanes>());
  rotate_vectors(x);
}

// Sizes are compared by their bits, so that NaN is the largest and reaches the scale.
inline Ints larger(Ints size, Floats x) {
  const Ints other = (Ints)x & 0x7fffffff;
  return size > other ? size : other;
}

// The 255 levels that reach the largest of some rotated values, for each lane.
struct Levels {
  Floats scale, inverse;

  explicit Levels(Ints size) {
    const Floats step = (Floats)size * (1.f / 127);
    scale = step / kRotationGain;
    inverse = 1.f / max(step, broadcast(FLT_MIN));
  }

  // In the low 16 bits. The bound keeps the product from being fused with the sum that rounds it.
  Words nearest(Floats x) const {
    const Floats level = x * inverse;
    return (Words)((level < 127.f ? level : broadcast(127.f)) + 0x1.8p23f);
  }
};

typedef int8_t Bytes __attribute__((vector_size(kLanes)));

inline void store_low_bytes(int8_t* p, Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
#else
  const Bytes bytes = __builtin_convertvector(x, Bytes);
#endif
  std::memcpy(p, &bytes, kLanes);
}

inline Floats load_levels(const int8_t* p) {
#if defined(__AVX512F__)
  const Ints levels = (Ints)_mm512_cvtepi8_epi32(read<__m128i>(p));
#elif defined(__AVX2__)
  const Ints levels = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(p)));
#else
  const Ints levels = __builtin_convertvector(read<Bytes>(p), Ints);
#endif
  return __builtin_convertvector(levels, Floats);
}

// Writes row `row` of a matrix of round_up(width, kRotation) values a row, and its scale.
template <class T>
__attribute__((noinline)) void quantize_row(const T* x, int64_t width, int8_t* values, float* scales, int64_t row) {
  static thread_local Scratch scratch;
  const int64_t padded = round_up(width, kRotation);
  float* rotated = scratch.reserve(padded);
  Ints size = {};
  for (int64_t first = 0; first < width; first += kRotation) {
    T last[kRotation];
    const T* source = x + first;
    if (first + kRotation > width) {
      std::fill(std::copy(source, x + width, last), last + kRotation, T{});
      source = last;
    }
    Floats block[kRotatedVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kRotatedVectors; ++i) block[i] = load(source + i * kLanes);
    rotate_block(block);
#pragma GCC unroll 16
    for (int i = 0; i < kRotatedVectors; ++i) {
      store(rotated + first + i * kLanes, block[i]);
      size = larger(size, block[i]);
    }
  }
  int32_t largest = 0;
  for (int i = 0; i < kLanes; ++i) largest = std::max(largest, size[i]);
  const Levels levels(Ints{} + largest);
  scales[row] = levels.scale[0];
  for (int64_t i = 0; i < padded; i += kLanes) store_low_bytes(values + row * padded + i, levels.nearest(load(rotated + i)));
}

}  // namespace ISA
