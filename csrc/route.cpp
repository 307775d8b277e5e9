// Twin of ops/reference/route.py. Each lane routes one token, so nothing is reduced across lanes.
#include <numeric>

#include "panel.h"

namespace {

// In a panel that is ranked, NaN means "taken". So a NaN of the model's ranks first, and shows in the weights.
Floats rankable(Floats z) { return z == z ? z : broadcast(INFINITY); }

Floats sigmoid(Floats z) { return 1.f / (1.f + exp(-z)); }

struct Best {
  Floats value, index;
};

// Takes each of `count` lanes' best of `size` entries, the first of equals.
Best take_best(float* panel, int64_t size, int64_t count) {
  Best best = {broadcast(-INFINITY), {}};
  for (int64_t e = size - 1; e >= 0; --e) {
    const Floats z = load(panel + e * kLanes);
    best.index = z >= best.value ? broadcast(e) : best.index;
    best.value = max(z, best.value);
  }
  for (int64_t t = 0; t < count; ++t) panel[int64_t(best.index[t]) * kLanes + t] = NAN;
  return best;
}

template <class T>
void route_lanes(Rows<const T> logits, int64_t count, int64_t experts, int64_t slots, bool renormalize,
                 const T* scales, float* weights, int64_t* chosen) {
  static thread_local Scratch scratch;
  float* panel = scratch.reserve(round_up(experts) * kLanes);
  pack_rows<1>(panel, logits, count, experts);
  Floats peak = broadcast(-INFINITY), mass = {}, chosen_mass = {};
  for (int64_t e = 0; e < experts; ++e) peak = max(load(panel + e * kLanes), peak);
  for (int64_t e = 0; e < experts; ++e) {
    const Floats z = load(panel + e * kLanes);
    mass += exp(z - peak);
    store(panel + e * kLanes, rankable(z));
  }
  for (int64_t s = 0; s < slots; ++s) {
    const auto [best, expert] = take_best(panel, experts, count);
    const Floats weight = exp(best - peak) / mass;
    chosen_mass += weight;
    for (int64_t t = 0; t < count; ++t) {
      weights[t * slots + s] = weight[t];
      chosen[t * slots + s] = expert[t];
    }
  }
  for (int64_t t = 0; t < count && renormalize; ++t)
    for (int64_t s = 0; s < slots; ++s) weights[t * slots + s] /= chosen_mass[t];
  for (int64_t i = 0; scales && i < count * slots; ++i) weights[i] *= to_float(scales[chosen[i]]);
}

// Leaves the unbiased sigmoids of the chosen experts in `scores`.
template <class T>
void group_route_lanes(Rows<const T> logits, const float* bias, int64_t count, int64_t experts, int64_t slots,
                       int64_t groups, int64_t top_groups, float* scores, int64_t* chosen) {
  static thread_local Scratch scratch;
  float* unbiased = scratch.reserve((round_up(experts) + experts + groups) * kLanes);
  float *biased = unbiased + round_up(experts) * kLanes, *merits = biased + experts * kLanes;
  const int64_t members = experts / groups;
  pack_rows<1>(unbiased, logits, count, experts);
  for (int64_t g = 0; g < groups; ++g) {
    Floats first = broadcast(-INFINITY), second = first;
    for (int64_t e = g * members; e < (g + 1) * members; ++e) {
      const Floats score = sigmoid(load(unbiased + e * kLanes)), z = rankable(score + bias[e]);
      store(unbiased + e * kLanes, score);
      store(biased + e * kLanes, z);
      second = z > first ? first : max(z, second);
      first = max(z, first);
    }
    store(merits + g * kLanes, rankable(first + second));
  }
  for (int64_t g = 0; g < top_groups; ++g) take_best(merits, groups, count);
  for (int64_t g = 0; g < groups; ++g) {
    const Floats merit = load(merits + g * kLanes);
    for (int64_t e = g * members; e < (g + 1) * members; ++e)
      store(biased + e * kLanes, merit == merit ? broadcast(NAN) : load(biased + e * kLanes));
  }
  for (int64_t s = 0; s < slots; ++s) {
    const Floats expert = take_best(biased, experts, count).index;
    for (int64_t t = 0; t < count; ++t) {
      chosen[t * slots + s] = expert[t];
      scores[t * slots + s] = unbiased[int64_t(expert[t]) * kLanes + t];
    }
  }
}

}  // namespace

KERNEL(route)(Dtype dtype, const void* logits_TE, int64_t stride, int64_t tokens, int64_t experts, int64_t slots,
              int64_t renormalize, const void* scales_E, float* weights_TS, int64_t* experts_TS) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(ceil_div(tokens, kLanes), grain_for(kLanes * experts * slots), [&](int64_t task) {
      const int64_t first = task * kLanes;
      route_lanes<T>({static_cast<const T*>(logits_TE) + first * stride, stride}, std::min<int64_t>(kLanes, tokens - first),
                     experts, slots, renormalize, static_cast<const T*>(scales_E), weights_TS + first * slots,
                     experts_TS + first * slots);
    });
  });
}

KERNEL(group_route)(Dtype dtype, const void* logits_TE, int64_t stride, const float* bias_E, int64_t tokens,
                    int64_t experts, int64_t slots, int64_t groups, int64_t top_groups, int64_t renormalize, double scale,
                    double tiny, float* weights_TS, int64_t* experts_TS) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(ceil_div(tokens, kLanes), grain_for(kLanes * experts * slots), [&](int64_t task) {
      const int64_t first = task * kLanes, count = std::min<int64_t>(kLanes, tokens - first);
      group_route_lanes<T>({static_cast<const T*>(logits_TE) + first * stride, stride}, bias_E, count, experts, slots,
                           groups, top_groups, weights_TS + first * slots, experts_TS + first * slots);
      for (int64_t t = first; t < first + count; ++t) {
        float* weights = weights_TS + t * slots;
        const float factor = renormalize ? scale / (std::accumulate(weights, weights + slots, 0.f) + tiny) : scale;
        for (int64_t s = 0; s < slots; ++s) weights[s] *= factor;
      }
    });
  });
}

KERNEL(group_route_backward)(Dtype dtype, const void* logits_TE, int64_t stride, const int64_t* experts_TS,
                             const float* grad_TS, int64_t tokens, int64_t experts, int64_t slots, int64_t renormalize,
                             double scale, double tiny, void* dlogits_TE) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tokens, grain_for(experts + 2 * kLanes * slots), [&](int64_t t) {
      const T* logits = static_cast<const T*>(logits_TE) + t * stride;
      const int64_t* chosen = experts_TS + t * slots;
      const float* grad = grad_TS + t * slots;
      const auto score_of = [=](int64_t s) { return sigmoid(load(logits + chosen[s], 1))[0]; };
      float total = renormalize ? tiny : 1, along = 0;
      for (int64_t s = 0; s < slots && renormalize; ++s) {
        const float score = score_of(s);
        total += score;
        along += grad[s] * score;
      }
      T* dlogits = static_cast<T*>(dlogits_TE) + t * experts;
      std::fill_n(dlogits, experts, zero);
      for (int64_t s = 0; s < slots; ++s) {
        const float score = score_of(s);
        store(dlogits + chosen[s], broadcast(scale * (grad[s] - along / total) / total * score * (1 - score)), 1);
      }
    });
  });
}
