// Twins of ops/reference/sampling.py.
#include <numeric>
#include <vector>

#include "logits.h"

namespace {

uint64_t splitmix64(uint64_t key) {
  uint64_t bits = (key + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// The first entry whose running sum passes a share of the total; the share is the low 24 of `bits`.
// Both sums add in one order, so the entry exists and has weight.
int64_t pick(const float* weights, int64_t count, uint64_t bits) {
  double total = 0, running = 0;
  for (int64_t i = 0; i < count; ++i) total += weights[i];
  const double goal = (bits & 0xFFFFFF) * 0x1p-24 * total;
  for (int64_t i = 0; i < count; ++i)
    if ((running += weights[i]) > goal) return i;
  return 0;  // the weights hold NaN
}

struct Draw {
  int64_t token;
  float log_confidence, logprob;
};

template <class T>
Draw draw_row(const Logits& logits, const T* row, uint64_t key, float temperature, int64_t mask_id) {
  const bool greedy = !(temperature > 0);
  const float scale = std::min(kLog2E / temperature, FLT_MAX);
  const int64_t spans = ceil_div(logits.size, kSpan);
  std::vector<float> peaks(spans), masses(spans);
  Normaliser normaliser;
  Span span;
  for (int64_t s = 0; s < spans; ++s) {
    span.read(logits, row, s * kSpan, mask_id);
    const T* next = row + s * kSpan + span.size;
    const float mass = span.mass(kLog2E, next);
    normaliser.add(span.peak, mass);
    peaks[s] = mass == 0 ? -INFINITY : span.peak;
    masses[s] = greedy || temperature == 1 ? mass : span.mass(scale, next);
  }
  const float best = normaliser.peak;
  const bool drawable = normaliser.mass > 0;  // false for NaN too
  float mask_logit = -INFINITY;
  if (mask_id >= 0 && mask_id < logits.size) {
    mask_logit = to_float(row[mask_id * logits.stride]);
    normaliser.add(mask_logit, mask_logit == INFINITY ? NAN : 1);
  }

  int64_t token = mask_id == 0;
  if (drawable && greedy) {
    const int64_t start = (std::max_element(peaks.begin(), peaks.end()) - peaks.begin()) * kSpan;
    span.read(logits, row, start, mask_id);
    token = start + (std::find(span.values, span.values + span.size, best) - span.values);
  } else if (drawable) {
    const uint64_t bits = splitmix64(key);
    for (int64_t s = 0; s < spans; ++s) masses[s] *= std::exp2((peaks[s] - best) * scale);
    const int64_t start = pick(masses.data(), spans, bits >> 40) * kSpan;
    span.read(logits, row, start, mask_id);
    for (int64_t i = 0; i < span.size; i += kLanes) store(span.values + i, span.weights(i, scale));
    token = start + pick(span.values, span.size, bits);
  }
  const float gap = to_float(row[token * logits.stride]) - normaliser.peak;
  const float log_confidence = gap - std::log(float(normaliser.mass));
  if (greedy || std::isnan(log_confidence)) return {token, log_confidence, log_confidence};
  const double mass = std::accumulate(masses.begin(), masses.end(), 0.0) * std::exp2((best - normaliser.peak) * scale) +
                      std::exp2((mask_logit - normaliser.peak) * scale);
  return {token, log_confidence, gap / temperature - std::log(float(mass))};
}

}  // namespace

KERNEL(draw)(const Logits& logits, const int64_t* keys_R, const float* temperature_R, const bool* active_R,
             int64_t mask_id, int64_t* tokens_R, float* log_confidence_R, float* logprob_R) {
  with_dtype(logits.dtype, [&](auto zero) {
    parallel_for(logits.count, grain_for(logits.size), [&](int64_t r) {
      const auto [token, log_confidence, logprob] =
          active_R[r] ? draw_row(logits, logits.row<decltype(zero)>(r), keys_R[r], temperature_R[r], mask_id)
                      : Draw{mask_id, -INFINITY, -INFINITY};
      tokens_R[r] = token;
      log_confidence_R[r] = log_confidence;
      logprob_R[r] = logprob;
    });
  });
}

KERNEL(commit)(int64_t* tokens_BL, const int64_t* drawn_BL, const float* log_confidence_BL, const int64_t* k_B,
               int64_t rows, int64_t length, int64_t mask_id, int64_t use_threshold, double log_threshold) {
  parallel_for(rows, grain_for(16 * length), [&](int64_t b) {
    std::vector<std::pair<float, int64_t>> ranked;  // minus the score, then the position: the best sorts first
    for (int64_t i = b * length; i < (b + 1) * length && k_B[b] > 0; ++i)
      if (tokens_BL[i] == mask_id) ranked.push_back({std::fmin(-log_confidence_BL[i], INFINITY), i});
    std::sort(ranked.begin(), ranked.end());
    int64_t rank = 0;
    for (const auto& [doubt, i] : ranked) {
      if (use_threshold ? rank == 0 || -doubt >= float(log_threshold) : rank < k_B[b]) tokens_BL[i] = drawn_BL[i];
      ++rank;
    }
  });
}
