// Vectors of fp32 lanes, as wide as the instruction set allows, over fp32, bf16 and fp16 memory.
//
// They are compiler vector types: + - * / < ?: and [] work, scalars broadcast, and a * b + c is fused.
#pragma once

#include <cmath>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernel.h"

inline namespace ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

constexpr float kLog2E = 1.44269504088896341f;

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
enum class Dtype : int64_t { float32, bfloat16, float16 };

// Calls body with a value of the element type: with_dtype(dtype, [&](auto zero) { using T = decltype(zero); }).
template <class Body>
void with_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float32) body(float{});
  else if (dtype == Dtype::bfloat16) body(BFloat16{});
  else body(Float16{});
}

template <class To>
To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Floats broadcast(float x) { return x - Floats{}; }

inline Words widen(Shorts x) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

// Loads and stores need no alignment. Stores round to nearest even, as torch does.

inline Floats load(const float* p) { return read<Floats>(p); }
inline Floats load(const BFloat16* p) { return (Floats)(widen(read<Shorts>(p)) << 16); }
inline Floats load(const Float16* p) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(p));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(p));
#else
  const Words half = widen(read<Shorts>(p)), magnitude = (half & 0x7fff) << 13;
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);  // moves the exponent's bias from 15 to 127
  return (Floats)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

inline void store(float* p, Floats x) { std::memcpy(p, &x, sizeof x); }
inline void store(BFloat16* p, Floats x) {
#ifdef __AVX512BF16__
  const auto narrow = _mm512_cvtneps_pbh(x);  // flushes subnormals to zero
#else
  const Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Shorts narrow = __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Shorts);
#endif
  std::memcpy(p, &narrow, sizeof narrow);
}
inline void store(Float16* p, Floats x) {
#if defined(__AVX512F__)
  const auto narrow = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  const auto narrow = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  const Words bits = (Words)x & 0x7fffffff;
  const Floats size = (Floats)bits;
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(size + 0.5f) & 0x7ff;  // beside 0.5, fp32's spacing is fp16's smallest
  const Words beyond = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : beyond;
  const Shorts narrow = __builtin_convertvector(half | ((Words)x >> 16 & 0x8000), Shorts);
#endif
  std::memcpy(p, &narrow, sizeof narrow);
}

// The first `count` lanes only, touching no memory beyond them. Without masked moves that takes a copy, which is
// kept out of line so that unrolled loops stay small.

template <class T>
__attribute__((noinline)) Floats load_slowly(const T* p, int64_t count, float fill) {
  T part[kLanes] = {};
  std::copy_n(p, count, part);
  Floats lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane < float(count) ? load(part) : broadcast(fill);
}

template <class T>
__attribute__((noinline)) void store_slowly(T* p, Floats x, int64_t count) {
  T part[kLanes];
  store(part, x);
  std::copy_n(part, count, p);
}

template <class T>
Floats load(const T* p, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(p);
#ifdef __AVX512F__
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) return _mm512_mask_loadu_ps(broadcast(fill), mask, p);
  const __m256i part = _mm256_maskz_loadu_epi16(mask, p);
  return _mm512_mask_mov_ps(broadcast(fill), mask, load(reinterpret_cast<const T*>(&part)));
#else
  return load_slowly(p, count, fill);
#endif
}

template <class T>
void store(T* p, Floats x, int64_t count) {
  if (count >= kLanes) return store(p, x);
#ifdef __AVX512F__
  T part[kLanes];
  store(part, x);
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(p, (1u << count) - 1, x);
  else _mm256_mask_storeu_epi16(p, (1u << count) - 1, read<__m256i>(part));
#else
  store_slowly(p, x, count);
#endif
}

// Calls body(i, count) over [0, size). count is the constant kLanes in every call but the last.
template <class Body>
__attribute__((always_inline)) inline void for_each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

template <class T>
float to_float(T x) { return load(&x, 1)[0]; }

// x as it would be after a trip through memory of type T.
template <class T>
Floats round_to(Floats x) {
  T memory[kLanes];
  store(memory, x);
  return load(memory);
}

inline Floats max(Floats a, Floats b) { return a > b ? a : b; }  // b, if either is NaN

inline float max_lanes(Floats x) {
#ifdef __AVX512F__
  return _mm512_reduce_max_ps(x);
#else
  float best = x[0];
  for (int i = 1; i < kLanes; ++i) best = std::max(best, x[i]);
  return best;
#endif
}

inline float sum_lanes(Floats x) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(x);
#else
  for (int half = kLanes / 2; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) x[i] += x[i + half];
  return x[0];
#endif
}

// 2^x within 2e-7 of its value, exact at 0, NaN for NaN. Below 2^-125 it is 0, because subnormals are slow.
inline Floats exp2(Floats x) {
#ifdef __AVX512F__
  const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  x = x > 128.f ? broadcast(128.f) : x;
  const Floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f);  // round(x) is in shifted's low bits
#endif
  // The minimax polynomial for 2^f on [-1/2, 1/2] whose constant term is 1.
  const Floats high = (0.00132647273f * f + 0.00967151305f) * f + 0.0555073375f;
  const Floats power = ((high * f + 0.240222421f) * f + 0.693146978f) * f + 1.f;
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(-125.f), _CMP_NLT_UQ), power, x - f);
#else
  return x < -125.f ? Floats{} : power * (Floats)(((Words)shifted + 127) << 23);
#endif
}

inline Floats exp(Floats x) { return exp2(x * kLog2E); }

}  // namespace ISA
