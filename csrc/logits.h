// Reading rows of logits a span at a time. A span is copied to the L1 cache as fp32 and its peak found on the
// way, so the pass that sums exponentials costs no memory traffic and needs no running rescale.
#pragma once

#include <cfloat>

#include "simd.h"

inline namespace ISA {

constexpr int64_t kSpan = 4096;  // ops/reference/sampling.py draws by the same spans

// An [A, B, size] tensor of any strides, seen as `count` = A·B rows. Python's `Logits` has the same fields.
struct Logits {
  const void* data;
  Dtype dtype;
  int64_t count, inner, size, outer_stride, inner_stride, stride;

  template <class T>
  const T* row(int64_t index) const {
    return static_cast<const T*>(data) + index / inner * outer_stride + index % inner * inner_stride;
  }
};

// Σ exp(z − peak) of the logits seen so far. The peak is never -inf, so that -inf − peak is not NaN.
struct Normaliser {
  float peak = -FLT_MAX;
  double mass = 0;

  // With a `scale`, one over the temperature, each mass is Σ exp((z − peak)·scale).
  void add(float other_peak, float other_mass, float scale = 1) {
    if (other_peak > peak) mass *= std::exp((peak - other_peak) * scale), peak = other_peak;
    mass += other_mass * std::exp((other_peak - peak) * scale);
  }
};

// limit · tanh(z / limit), within 1e-6 of its value. A limit of 0 is no cap.
struct SoftCap {
  float limit, inverse;

  explicit SoftCap(double limit) : limit(limit), inverse(limit > 0 ? 1 / limit : 0) {}

  // Near 0 the exponential form cancels, so a series serves there.
  Floats operator()(Floats z) const {
    if (limit == 0) return z;
    const Floats x = z * inverse, square = x * x, growth = exp2(x * (2 * kLog2E));
    const Floats series = ((square * (-17.f / 315) + 2.f / 15) * square - 1.f / 3) * square + 1.f;
    return square < 0.0625f ? z * series : limit - 2 * limit / (growth + 1.f);
  }
  float operator()(float z) const { return (*this)(broadcast(z))[0]; }

  // The derivative, given the capped logit.
  Floats slope(Floats capped) const { return 1.f - (capped * inverse) * (capped * inverse); }
};

struct Span {
  static constexpr int kStep = 4 * kLanes;  // four independent chains hide the latency of max and add

  alignas(64) float values[kSpan];  // padded with -inf to a multiple of kStep
  int64_t size;
  float peak;

  // Reads the span of `row` that begins at token `start`, with -inf in place of token `hidden`.
  template <class T>
  void read(const Logits& logits, const T* row, int64_t start, int64_t hidden = -1) {
    size = std::min(kSpan, logits.size - start);
    T gathered[kSpan];
    const T* source = row + start * logits.stride;
    if (logits.stride != 1) {
      for (int64_t i = 0; i < size; ++i) gathered[i] = source[i * logits.stride];
      source = gathered;
    }
    const int64_t whole = size / kStep * kStep;
    scan(0, whole, -FLT_MAX, [&](int64_t i) { return load(source + i); });
    if (whole < size)
      scan(whole, size, peak, [&](int64_t i) {
        return i < size ? load(source + i, size - i, -INFINITY) : broadcast(-INFINITY);
      });
    if (hidden >= start && hidden < start + size) {
      values[hidden - start] = -INFINITY;
      scan(0, size, -FLT_MAX, [&](int64_t i) { return load(values + i); });
    }
  }

  // Caps the logits that were read. The padding stays -inf.
  void apply(const SoftCap& cap) {
    if (cap.limit == 0) return;
    const int64_t padded = ceil_div(size, kStep) * kStep;
    for (int64_t i = 0; i < size; i += kLanes) store(values + i, cap(load(values + i)));
    std::fill(values + size, values + padded, -INFINITY);
    scan(0, size, -FLT_MAX, [&](int64_t i) { return load(values + i); });
  }

  // 2^((z − peak)·scale) for the vector at `i`; `scale` is log2(e) over the temperature.
  Floats weights(int64_t i, float scale) const { return exp2((load(values + i) - peak) * scale); }

  // The sum of the weights. Meanwhile the memory at `next` is fetched, which the hardware would leave idle.
  template <class T>
  float mass(float scale, const T* next) const {
    Floats sums[4] = {};
    for (int64_t i = 0; i < size; i += kStep) {
      for (size_t j = 0; j < kStep; j += 64 / sizeof(T)) __builtin_prefetch(next + i + j);
      for (int j = 0; j < 4; ++j) sums[j] += weights(i + j * kLanes, scale);
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

 private:
  template <class Source>
  void scan(int64_t begin, int64_t end, float floor, const Source& source) {
    Floats peaks[4] = {broadcast(floor), broadcast(floor), broadcast(floor), broadcast(floor)};
    for (int64_t i = begin; i < end; i += kStep)
      for (int j = 0; j < 4; ++j) {
        const Floats z = source(i + j * kLanes);
        store(values + i + j * kLanes, z);
        peaks[j] = max(z, peaks[j]);
      }
    peak = max_lanes(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
  }
};

}  // namespace ISA
