// Twin of ops/reference/linear_draw.py.
#include <numeric>

#include "logits.h"

// Python's `Tally` has the same fields.
struct Tally {
  float* best_R;
  int64_t* argmax_R;
  float *decay_R, *peaks_RN, *masses_RN, *moments_RN;
  int64_t* tokens_RN;
  float* gaps_RN;
};

namespace {

constexpr float kFaintest = -32;  // kernels/constants.py's FAINTEST
constexpr int64_t kPart = 64, kParts = kSpan / kPart;  // a span's token is found by its part, and then within that

// The low 24 bits, as a number in [0, 1).
double uniform(uint64_t bits) { return (bits & 0xFFFFFF) * 0x1p-24; }

double total_of(const float* weights, int64_t count) { return std::accumulate(weights, weights + count, 0.0); }

// The first entry whose running sum passes `goal`, which is left as what remains within that entry. If rounding
// lets none pass, it is the last that has weight, or else 0.
int64_t pass(const float* weights, int64_t count, double& goal) {
  int64_t last = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!(weights[i] > 0)) continue;
    if (weights[i] > goal) return i;
    goal -= weights[i], last = i;
  }
  return last;
}

Floats weigh(Floats gap) { return gap <= kFaintest ? Floats{} : exp(gap); }

// The gaps of a row's logits below its peak so far. They are held between kFaintest and 0, and NaN stays NaN.
struct Gaps {
  SoftCap cap;
  float peak, scale;

  Floats operator()(Floats logits) const {
    const Floats gap = max(broadcast(kFaintest), (cap(logits) - peak) * scale);
    return gap > 0 ? Floats{} : gap;
  }
};

// Turns the `size` logits of one span into weights, and fills entry `at` of the tally.
template <class T>
void weigh_span(T* logits, int64_t size, int64_t first, const Gaps gaps_of, uint64_t bits, const Tally& tally,
                int64_t at) {
  alignas(64) float gaps[kSpan], weights[kPart], masses[kParts];
  const int64_t parts = ceil_div(size, kPart);
  // The cap and the exponential have a loop each. Together their chain is too long for iterations to overlap.
  for_each_vector(size, [&](int64_t i, int64_t count) { store(gaps + i, gaps_of(load(logits + i, count))); });
  std::fill(gaps + size, gaps + parts * kPart, kFaintest);
  Floats moment = {};
  for (int64_t part = 0; part < parts; ++part) {
    Floats mass = {}, own_moment = {};
    for_each_vector(std::min(kPart, size - part * kPart), [&](int64_t i, int64_t count) {
      const Floats gap = load(gaps + part * kPart + i), weight = weigh(gap);
      store(logits + part * kPart + i, weight, count);
      mass += weight, own_moment += weight * gap;
    });
    masses[part] = sum_lanes(mass), moment += own_moment;
  }

  const double mass = total_of(masses, parts);
  double goal = uniform(bits) * mass;
  const int64_t start = pass(masses, parts, goal) * kPart;
  for (int64_t i = 0; i < kPart; i += kLanes) store(weights + i, weigh(load(gaps + start + i)));
  const int64_t drawn = start + pass(weights, kPart, goal);
  tally.peaks_RN[at] = gaps_of.peak, tally.masses_RN[at] = mass, tally.moments_RN[at] = sum_lanes(moment);
  tally.tokens_RN[at] = first + drawn, tally.gaps_RN[at] = gaps[drawn];
}

}  // namespace

KERNEL(weigh_chunk)(Dtype dtype, void* logits_RC, int64_t rows, int64_t size, int64_t first, const int64_t* bits_R,
                    const float* scale_R, double softcap, const Tally& tally, int64_t spans) {
  const SoftCap cap(softcap);
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    const Logits logits{logits_RC, dtype, rows, rows, size, 0, size, 1};
    parallel_for(rows, grain_for(4 * size), [&](int64_t r) {
      T* row = static_cast<T*>(logits_RC) + r * size;
      float& best = tally.best_R[r];
      const float old_best = best;
      Span span;
      for (int64_t start = 0; start < size; start += kSpan) {
        span.read(logits, row, start);
        if (span.peak <= best) continue;
        best = span.peak;
        tally.argmax_R[r] = first + start + (std::find(span.values, span.values + span.size, best) - span.values);
      }
      const Gaps gaps_of{cap, cap(best), scale_R[r]};
      tally.decay_R[r] = weigh(gaps_of(broadcast(old_best)))[0];
      for (int64_t start = 0; start < size; start += kSpan)
        weigh_span(row + start, std::min(kSpan, size - start), first + start, gaps_of, bits_R[r], tally,
                   r * spans + (first + start) / kSpan);
    });
  });
}
