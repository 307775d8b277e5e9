// Twins of ops/reference/logprobs.py. A row has `group` targets, and its logits are those of the tokens from
// `first` on. Its scale is one over its temperature, and applies after the soft cap.
#include <vector>

#include "logits.h"

namespace {

bool ignored(const int64_t* targets, int64_t group) {
  return std::all_of(targets, targets + group, [](int64_t target) { return target < 0; });
}

template <class T>
Normaliser normaliser_of(const Logits& logits, const T* row, const SoftCap& cap, float scale) {
  Normaliser normaliser;
  Span span;
  for (int64_t start = 0; start < logits.size; start += kSpan) {
    span.read(logits, row, start);
    span.apply(cap);
    normaliser.add(span.peak, span.mass(kLog2E * scale, row + start + span.size), scale);
  }
  return normaliser;
}

template <class T>
void write_row(const Logits& logits, const T* row, const int64_t* targets, const float* grads, int64_t group,
               int64_t first, const SoftCap cap, float scale, float peak, float mass, T* out) {
  double total = 0;
  for (int64_t g = 0; g < group; ++g) total += grads[g];
  const float factor = -total / mass;

  // Repeated targets nearly cancel, so their terms meet in fp32 and are rounded once. They are computed
  // before the row is written, since `out` may be the row itself.
  std::vector<std::pair<int64_t, float>> hits;
  for (int64_t g = 0; g < group; ++g) {
    const int64_t column = targets[g] - first;
    if (column < 0 || column >= logits.size) continue;
    auto hit = std::find_if(hits.begin(), hits.end(), [&](const auto& seen) { return seen.first == column; });
    const float logit = cap(to_float(row[column * logits.stride]));
    if (hit != hits.end()) hit->second += grads[g];
    else hits.push_back({column, grads[g] + factor * std::exp((logit - peak) * scale)});
  }
  if (cap.limit > 0)
    for (auto& [column, value] : hits) value *= cap.slope(cap(load(row + column * logits.stride, 1)))[0];

  if (logits.stride != 1) {
    for (int64_t i = 0; i < logits.size; ++i) out[i] = row[i * logits.stride];
    row = out;
  }
  for_each_vector(logits.size, [=](int64_t i, int64_t count) {
    const Floats z = cap(load(row + i, count)), gradient = exp((z - peak) * scale) * factor;
    store(out + i, cap.limit > 0 ? gradient * cap.slope(z) : gradient, count);
  });
  for (const auto& [column, value] : hits) store(out + column, broadcast(value), 1);
}

}  // namespace

KERNEL(reduce_logits)(const Logits& logits, const int64_t* targets_RG, int64_t group, int64_t first,
                      double softcap, const float* scale_R, float* picked_RG, float* peak_R, float* mass_R) {
  const SoftCap cap(softcap);
  with_dtype(logits.dtype, [&](auto zero) {
    parallel_for(logits.count, grain_for(logits.size), [&](int64_t r) {
      const auto* row = logits.row<decltype(zero)>(r);
      const int64_t* targets = targets_RG + r * group;
      const Normaliser normaliser =
          ignored(targets, group) ? Normaliser{0, 1} : normaliser_of(logits, row, cap, scale_R[r]);
      peak_R[r] = normaliser.peak;
      mass_R[r] = normaliser.mass;
      for (int64_t g = 0; g < group; ++g) {
        const int64_t column = targets[g] - first;
        picked_RG[r * group + g] = column >= 0 && column < logits.size ? cap(to_float(row[column * logits.stride])) : 0;
      }
    });
  });
}

KERNEL(write_logit_gradient)(const Logits& logits, const int64_t* targets_RG, int64_t group, int64_t first,
                             double softcap, const float* scale_R, const float* peak_R, const float* mass_R,
                             const float* grad_RG, void* out_RC) {
  const SoftCap cap(softcap);
  with_dtype(logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(logits.count, grain_for(logits.size), [&](int64_t r) {
      const int64_t* targets = targets_RG + r * group;
      T* out = static_cast<T*>(out_RC) + r * logits.size;
      if (ignored(targets, group)) std::fill_n(out, logits.size, zero);
      else
        write_row(logits, logits.row<T>(r), targets, grad_RG + r * group, group, first, cap, scale_R[r],
                  peak_R[r], mass_R[r], out);
    });
  });
}
