// Twins of ops/reference/sampling.py.
#include <functional>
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

// Whether any of the Span::kStep values reaches `floor`.
bool reaches(const float* values, float floor) {
  const Floats best = max(max(load(values), load(values + kLanes)),
                          max(load(values + 2 * kLanes), load(values + 3 * kLanes)));
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(best, broadcast(floor), _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(best >= floor));
#else
  return max_lanes(best) >= floor;
#endif
}

float kth_largest(std::vector<float>& values, int64_t k) {
  std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<float>());
  return values[k - 1];
}

enum class Remasking : int64_t { low_confidence, entropy, margin, random };

struct Draw {
  int64_t token;
  float score, logprob, entropy;
};

// One row's softmax, without the mask token until `draw` adds it to the normalisers.
template <class T>
class Row {
 public:
  Row(const Logits& logits, int64_t index, int64_t mask_id, float temperature, int64_t top_k)
      : logits(logits), row(logits.row<T>(index)), mask_id(mask_id), spans(ceil_div(logits.size, kSpan)),
        temperature(temperature), scale(std::min(kLog2E / temperature, FLT_MAX)), greedy(!(temperature > 0)),
        top_k(greedy || top_k >= logits.size ? 0 : top_k), peaks(spans), masses(spans) {}

  Draw draw(uint64_t key, float top_p, Remasking remasking) {
    survey();
    const float best = normaliser.peak;
    const bool drawable = normaliser.mass > 0;  // false for NaN too
    const float mask_logit = mask_id >= 0 && mask_id < logits.size ? logit(mask_id) : -INFINITY;
    add(mask_logit, mask_logit == INFINITY ? NAN : 1, 0);
    if (!drawable || std::isnan(normaliser.mass)) return {mask_id == 0, NAN, NAN, NAN};

    const float peak = normaliser.peak, log_mass = std::log(normaliser.mass);
    const float entropy = log_mass - moment / normaliser.mass;
    int64_t token;
    float logprob;
    if (greedy) {
      token = first_best();
      logprob = best - peak - log_mass;
    } else {
      for (int64_t s = 0; s < spans; ++s) masses[s] *= std::exp2((peaks[s] - best) * scale);
      const double tempered = total() * std::exp2((best - peak) * scale) + std::exp2((mask_logit - peak) * scale);
      token = truncated_draw(splitmix64(key), top_p, best);
      logprob = (logit(token) - peak) / temperature - std::log(float(tempered));
    }
    float score = logit(token) - peak - log_mass;
    if (remasking == Remasking::entropy) score = -entropy;
    if (remasking == Remasking::margin)
      score = (std::exp(best - peak) - std::exp(second_best() - peak)) / normaliser.mass;
    if (remasking == Remasking::random) score = (splitmix64(~key) >> 40) * 0x1p-24f;
    return {token, score, logprob, entropy};
  }

 private:
  const Logits& logits;
  const T* const row;
  const int64_t mask_id, spans;
  const float temperature, scale;
  const bool greedy;
  const int64_t top_k;
  std::vector<float> peaks, masses;  // of each span; the masses are tempered
  std::vector<float> maxima;         // for top-k: of the tokens that are equal modulo its size, a power of two
  Normaliser normaliser;
  double moment = 0;  // Σ (z − peak)·exp(z − peak), for the entropy
  Span span;

  float logit(int64_t token) const { return to_float(row[token * logits.stride]); }
  void read(int64_t s) { span.read(logits, row, s * kSpan, mask_id); }
  double total() const { return std::accumulate(masses.begin(), masses.end(), 0.0); }

  void add(float peak, float mass, float own_moment) {
    const double top = std::max(peak, normaliser.peak);
    const double old_gap = normaliser.peak - top, gap = std::max(peak, -FLT_MAX) - top;
    moment = (moment + normaliser.mass * old_gap) * std::exp(old_gap) + (own_moment + mass * gap) * std::exp(gap);
    normaliser.add(peak, mass);
  }

  // The one pass that every draw makes over the whole row.
  void survey() {
    int64_t groups = 256;
    while (groups < std::min(4 * top_k, logits.size)) groups *= 2;
    if (top_k > 0) maxima.assign(groups, -INFINITY);
    for (int64_t s = 0; s < spans; ++s) {
      read(s);
      const T* next = row + s * kSpan + span.size;
      Floats sums[4] = {}, moments[4] = {};
      for (int64_t i = 0; i < span.size; i += Span::kStep) {
        for (size_t j = 0; j < Span::kStep; j += 64 / sizeof(T)) __builtin_prefetch(next + i + j);
        for (int j = 0; j < 4; ++j) {
          // Held above -inf, which a weight of 0 would turn into NaN.
          const Floats gap = max(broadcast(-100), load(span.values + i + j * kLanes) - span.peak), weight = exp(gap);
          sums[j] += weight, moments[j] += weight * gap;
        }
      }
      const float mass = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
      add(span.peak, mass, sum_lanes((moments[0] + moments[1]) + (moments[2] + moments[3])));
      peaks[s] = mass == 0 ? -INFINITY : span.peak;
      masses[s] = greedy || temperature == 1 ? mass : span.mass(scale, next);
      for (int64_t i = 0; top_k > 0 && i < span.size; i += kLanes) {
        float* group = maxima.data() + ((s * kSpan + i) & (groups - 1));
        store(group, max(load(span.values + i), load(group)));
      }
    }
  }

  // Leaves the token's span in `span`.
  int64_t first_best() {
    const int64_t s = std::max_element(peaks.begin(), peaks.end()) - peaks.begin();
    read(s);
    return s * kSpan + (std::find(span.values, span.values + span.size, peaks[s]) - span.values);
  }

  float second_best() {
    const int64_t token = first_best();
    span.values[token % kSpan] = -INFINITY;
    float second = *std::max_element(span.values, span.values + span.size);
    for (int64_t s = 0; s < spans; ++s)
      if (s != token / kSpan) second = std::max(second, peaks[s]);
    return second;
  }

  // The k-th largest of the groups' maxima is a lower bound, which few more than k logits pass.
  float kth_best() {
    const float bound = kth_largest(maxima, top_k), floor = std::nextafter(bound, INFINITY);
    std::vector<float> better;
    int64_t count = 0;
    for (int64_t s = 0; s < spans; ++s) {
      if (peaks[s] < floor) continue;
      read(s);
      better.resize(count + kSpan);
      for (int64_t i = 0; i < span.size; i += Span::kStep)
        if (reaches(span.values + i, floor))
          for (int64_t j = i; j < i + Span::kStep; ++j) better[count] = span.values[j], count += span.values[j] > bound;
    }
    better.resize(count);
    return count < top_k ? bound : kth_largest(better, top_k);
  }

  Floats weights_from(float floor, int64_t i) const {
    return load(span.values + i) >= floor ? span.weights(i, scale) : Floats{};
  }

  // Leaves in `masses` only the tokens whose logits reach `floor`.
  void weigh_from(float floor, float best) {
    for (int64_t s = 0; s < spans; ++s) {
      masses[s] = 0;
      if (peaks[s] < floor) continue;
      read(s);
      Floats sums[4] = {};
      for (int64_t i = 0; i < span.size; i += Span::kStep)
        if (reaches(span.values + i, floor))
          for (int j = 0; j < 4; ++j) sums[j] += weights_from(floor, i + j * kLanes);
      masses[s] = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) * std::exp2((peaks[s] - best) * scale);
    }
  }

  int64_t truncated_draw(uint64_t bits, float top_p, float best) {
    float floor = top_k > 0 ? kth_best() : -INFINITY;
    if (top_k > 0) weigh_from(floor, best);
    for (const double nucleus = top_p * total();; bits = splitmix64(bits)) {
      const int64_t s = pick(masses.data(), spans, bits >> 40);
      read(s);
      for (int64_t i = 0; i < span.size; i += kLanes) store(span.values + i, weights_from(floor, i));
      const int64_t token = s * kSpan + pick(span.values, span.size, bits);
      if (!(top_p < 1) || logit(token) == best) return token;
      weigh_from(floor = std::nextafter(logit(token), INFINITY), best);
      if (!(total() >= nucleus)) return token;
    }
  }
};

}  // namespace

KERNEL(draw)(const Logits& logits, const int64_t* keys_R, const float* temperature_R, const float* top_p_R,
             const int64_t* top_k_R, const bool* active_R, int64_t mask_id, Remasking remasking,
             int64_t* tokens_R, float* score_R, float* logprob_R, float* entropy_R) {
  with_dtype(logits.dtype, [&](auto zero) {
    parallel_for(logits.count, grain_for(logits.size), [&](int64_t r) {
      Draw draw{mask_id, -INFINITY, -INFINITY, 0};
      if (active_R[r])
        draw = Row<decltype(zero)>(logits, r, mask_id, temperature_R[r], top_k_R[r])
                   .draw(keys_R[r], top_p_R[r], remasking);
      tokens_R[r] = draw.token, score_R[r] = draw.score, logprob_R[r] = draw.logprob, entropy_R[r] = draw.entropy;
    });
  });
}

KERNEL(commit)(int64_t* tokens_BL, const int64_t* drawn_BL, const float* score_BL, const int64_t* k_B,
               int64_t rows, int64_t length, int64_t mask_id, int64_t use_threshold, double log_threshold,
               double log_editing) {
  parallel_for(rows, grain_for(16 * length), [&](int64_t b) {
    std::vector<std::pair<float, int64_t>> ranked;  // minus the score, then the position: the best sorts first
    for (int64_t i = b * length; i < (b + 1) * length; ++i) {
      if (tokens_BL[i] == mask_id) {
        if (k_B[b] > 0) ranked.push_back({std::fmin(-score_BL[i], INFINITY), i});
      } else if (score_BL[i] > float(log_editing)) {
        tokens_BL[i] = drawn_BL[i];
      }
    }
    std::sort(ranked.begin(), ranked.end());
    int64_t rank = 0;
    for (const auto& [doubt, i] : ranked) {
      if (use_threshold ? rank == 0 || -doubt >= float(log_threshold) : rank < k_B[b]) tokens_BL[i] = drawn_BL[i];
      ++rank;
    }
  });
}
