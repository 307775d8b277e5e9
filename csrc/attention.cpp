// Twins of ops/reference/attention.py.
//
// Lanes are queries and rows are keys, so the softmax runs down the rows and nothing is reduced across lanes.
#include "heads.h"

namespace {

constexpr int64_t kKeys = 128;     // scored at a time: their scores for one panel stay in the L1 cache
constexpr int64_t kQueries = 480;  // that share one packing of the keys and values

inline void scale_rows(float* rows, int64_t stride, int64_t count, Floats factor) {
  for (int64_t r = 0; r < count; ++r) store(rows + r * stride, load(rows + r * stride) * factor);
}

template <class T>
void attend(Rows<T> out, Rows<const T> q, Rows<const T> k, Rows<const T> v, int64_t queries, int64_t keys, int64_t width) {
  static thread_local Scratch scratch[4];
  constexpr int kPack = kPacked<T>;
  const int64_t room = round_up(width), lanes = round_up(queries);
  const float scale = kLog2E / std::sqrt(float(width));
  float *q_panels = scratch[0].reserve(lanes * room), *sums = scratch[1].reserve(lanes * room);
  float *k_words = scratch[2].reserve(kKeys * room), *v_panel = scratch[3].reserve(kKeys * room);
  alignas(64) float scores[kKeys * kPanelLanes];
  Floats peaks[kQueries / kLanes], masses[kQueries / kLanes];
  std::fill_n(peaks, lanes / kLanes, broadcast(-FLT_MAX));
  std::fill_n(masses, lanes / kLanes, Floats{});
  if (keys == 0) std::fill_n(sums, lanes * room, 0.f);

  for_each_panel(queries, [&](int64_t first, int64_t count) {
    pack_rows<kPack>(q_panels + first * room, q.from(first), count, width, queries - first - count);
  });
  for (int64_t key = 0; key < keys; key += kKeys) {
    const int64_t depth = std::min(kKeys, keys - key);
    const Factor k_factor = copy_factor<kPack>(k_words, k.from(key), depth, width);
    pack_columns<kPack>(v_panel, v.from(key), width, depth);
    for_each_panel(queries, [&](int64_t first, int64_t count) {
      const int64_t stride = round_up(count);
      float* sum = sums + first * room;
      const int64_t ahead = first == 0 ? std::min(keys, key + 2 * kKeys) : 0;
      prefetch_rows(k, key + kKeys, ahead, width);
      multiply<kPack>(scores, k_factor, depth, q_panels + first * room, count, width);
      prefetch_rows(v, key + kKeys, ahead, width);
      for (int64_t lane = 0; lane < count; lane += kLanes) {
        const int64_t i = (first + lane) / kLanes;
        const Floats shrink = exponentiate(scores + lane, stride, depth, scale, peaks[i], masses[i]);
        if (key > 0) scale_rows(sum + lane, stride, width, shrink);
      }
      if (kPack > 1) fill_panel<kPack>(scores, stride, depth, [&](int64_t r, int64_t lane) { return load(scores + r * stride + lane); });
      multiply<kPack>(sum, by_lanes(v_panel, room), width, scores, count, depth, key > 0);
    });
  }
  for_each_panel(queries, [&](int64_t first, int64_t count) {
    for (int64_t lane = 0; lane < count && keys > 0; lane += kLanes)
      scale_rows(sums + first * room + lane, round_up(count), width, 1.f / masses[(first + lane) / kLanes]);
    unpack_rows(out.from(first), sums + first * room, count, width);
  });
}

// The gradients that one key head of one sequence gathers from its queries, all in fp32.
template <class T>
class Backward {
  int64_t keys, width, room = round_up(width);
  Factor k_rows, v_rows;
  float *k_words, *dk, *dv, *weights, *dscores, *panel, *sums;

 public:
  Backward(Rows<const T> k, Rows<const T> v, int64_t keys, int64_t width) : keys(keys), width(width) {
    static thread_local Scratch scratch[8];
    const int64_t size = round_up(keys) * room;
    k_rows = copy_factor<1>(k_words = scratch[0].reserve(size), k, keys, width);
    v_rows = copy_factor<1>(scratch[1].reserve(size), v, keys, width);
    std::fill_n(dk = scratch[2].reserve(size), size, 0.f);
    std::fill_n(dv = scratch[3].reserve(size), size, 0.f);
    weights = scratch[4].reserve(round_up(keys) * kPanelLanes), dscores = scratch[5].reserve(round_up(keys) * kPanelLanes);
    panel = scratch[6].reserve(room * kPanelLanes), sums = scratch[7].reserve(room * kPanelLanes);
  }

  void add_panel(Rows<T> dq, Rows<const T> grad, Rows<const T> q, int64_t count) {
    const int64_t stride = round_up(count);
    const float scale = 1 / std::sqrt(float(width));
    pack_rows<1>(panel, q, count, width);
    multiply<1>(weights, k_rows, keys, panel, count, width);
    pack_rows<1>(panel, grad, count, width);
    multiply<1>(dscores, v_rows, keys, panel, count, width);
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      Floats peak = broadcast(-FLT_MAX), mass = {}, mean = {};
      exponentiate(weights + lane, stride, keys, scale * kLog2E, peak, mass);
      scale_rows(weights + lane, stride, keys, 1.f / mass);
      for (int64_t i = lane; i < keys * stride; i += stride) mean += load(weights + i) * load(dscores + i);
      for (int64_t i = lane; i < keys * stride; i += stride)
        store(dscores + i, load(weights + i) * (load(dscores + i) - mean) * scale);
    }
    multiply<1>(sums, by_lanes(k_words, room), width, dscores, count, keys);
    unpack_rows(dq, sums, count, width);
    pack_columns<1>(panel, q, width, count);
    multiply<1>(dk, by_rows(dscores, stride), keys, panel, width, count, true);
    pack_columns<1>(panel, grad, width, count);
    multiply<1>(dv, by_rows(weights, stride), keys, panel, width, count, true);
  }

  void write(Rows<T> dk_out, Rows<T> dv_out) const {
    for (int64_t key = 0; key < keys; ++key)
      for_each_vector(width, [&](int64_t i, int64_t n) {
        store(dk_out[key] + i, load(dk + key * room + i), n);
        store(dv_out[key] + i, load(dv + key * room + i), n);
      });
  }
};

bool runs_to(const int32_t* cumulative, int64_t sequences, int64_t end) {
  return sequences >= 0 && cumulative[0] == 0 && cumulative[sequences] == end &&
         std::is_sorted(cumulative, cumulative + sequences + 1);
}

}  // namespace

KERNEL(attention)(Dtype dtype, const Heads& q, const Heads& k, const Heads& v, const int32_t* cu_q, const int32_t* cu_k,
                  int64_t sequences, const Heads& out, bool* valid) {
  *valid = runs_to(cu_q, sequences, q.tokens) && runs_to(cu_k, sequences, k.tokens);
  if (!*valid) return;
  const int64_t most = std::clamp(round_up(q.tokens * q.heads / (4 * thread_limit), kPanelLanes), kPanelLanes, kQueries);
  std::vector<std::pair<int64_t, int64_t>> chunks;  // a sequence and its first query
  for (int64_t s = 0; s < sequences; ++s)
    for (int64_t first = cu_q[s]; first < cu_q[s + 1]; first += most) chunks.push_back({s, first});
  if (chunks.empty()) return;
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(chunks.size() * q.heads, grain_for(4 * k.tokens / sequences * k.width), [&](int64_t task) {
      const auto [s, first] = chunks[task / q.heads];
      const int64_t head = task % q.heads, key_head = head / (q.heads / k.heads);
      attend<T>(out.rows<T>(first, head), q.rows<const T>(first, head), k.rows<const T>(cu_k[s], key_head),
                v.rows<const T>(cu_k[s], key_head), std::min(most, cu_q[s + 1] - first), cu_k[s + 1] - cu_k[s], q.width);
    });
  });
}

KERNEL(attention_backward)(Dtype dtype, const Heads& grad, const Heads& q, const Heads& k, const Heads& v,
                           const int32_t* cu_q, const int32_t* cu_k, int64_t sequences, const Heads& dq, const Heads& dk,
                           const Heads& dv, bool* valid) {
  *valid = runs_to(cu_q, sequences, q.tokens) && runs_to(cu_k, sequences, k.tokens);
  if (!*valid || sequences == 0) return;
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(sequences * k.heads, grain_for(8 * k.tokens / sequences * k.width), [&](int64_t task) {
      const int64_t s = task / k.heads, key_head = task % k.heads, sharing = q.heads / k.heads;
      Backward<T> backward(k.rows<const T>(cu_k[s], key_head), v.rows<const T>(cu_k[s], key_head), cu_k[s + 1] - cu_k[s], k.width);
      for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; ++head)
        for_each_panel(cu_q[s + 1] - cu_q[s], [&](int64_t offset, int64_t count) {
          const int64_t first = cu_q[s] + offset;
          backward.add_panel(dq.rows<T>(first, head), grad.rows<const T>(first, head), q.rows<const T>(first, head), count);
        });
      backward.write(dk.rows<T>(cu_k[s], key_head), dv.rows<T>(cu_k[s], key_head));
    });
  });
}
