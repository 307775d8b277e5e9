// Twins of ops/reference/block_attention.py.
//
// A lane is one query under one of the heads that share a key head. A panel of neighbouring lanes lists the keys
// that any of them sees, and gathers those a chunk at a time. Products are in fp32 and take keys in the text's order,
// and a hidden key adds an exact zero. So a query's bits depend neither on its neighbours nor on where its keys lie,
// provided that each query's ranges, end to end, spell out a text from its start.
#include "heads.h"

namespace {

constexpr int64_t kChunk = 32;          // keys gathered at a time: they stay in the L1 cache beside the panel
constexpr int64_t kBackwardTasks = 24;  // at most: each holds sums for the keys that it sees

// The int32 [queries, count, 2] ranges of keys.
struct Spans {
  const int32_t* data;
  int64_t count;

  // Calls body(start, end) for the ranges of queries [first, last) that are not empty.
  template <class Body>
  void for_each(int64_t first, int64_t last, const Body& body) const {
    for (const int32_t* span = data + 2 * count * first; span < data + 2 * count * last; span += 2)
      if (span[0] < span[1]) body(span[0], span[1]);
  }

  bool within(int64_t queries, int64_t keys) const {
    bool inside = true;
    for_each(0, queries, [&](int32_t start, int32_t end) { inside &= start >= 0 && end <= keys; });
    return inside;
  }
};

// Keys [first, first + count) of a panel's list, and the whole vectors of lanes outside which nothing sees them.
struct Chunk {
  int64_t first, count, lane, lanes;
};

class Panel {
  struct Edge {
    int32_t key, position;
    int16_t query, step;
  };
  // Keys [start, end), which the same lanes see. The first is at `position` in their text.
  struct Stretch {
    int32_t position, start, end;
    uint64_t seeing;
  };
  std::vector<Edge> edges;
  std::vector<Stretch> stretches;
  std::vector<uint64_t> viewers;  // of each listed key, a bit a lane
  int64_t tokens[kPanelLanes], heads[kPanelLanes];

 public:
  std::vector<int64_t> keys;
  int64_t lanes, stride;

  // Becomes the panel of that number under a key head, whose `sharing` heads lie side by side for each query.
  void select(const Spans& spans, int64_t queries, int64_t sharing, int64_t number, int64_t key_head) {
    const int64_t first = number * kPanelLanes;
    lanes = std::min(kPanelLanes, queries * sharing - first), stride = round_up(lanes);
    uint64_t lanes_of[kPanelLanes] = {};
    for (int64_t lane = 0, token = first / sharing, head = first % sharing; lane < lanes; ++lane) {
      tokens[lane] = token, heads[lane] = key_head * sharing + head;
      lanes_of[token - tokens[0]] |= uint64_t(1) << lane;
      if (++head == sharing) head = 0, ++token;
    }
    edges.clear(), stretches.clear(), viewers.clear(), keys.clear();
    bool is_rising = true;
    for (int64_t token = tokens[0]; token <= tokens[lanes - 1]; ++token) {
      const int16_t query = token - tokens[0];
      int32_t position = 0, last = 0;
      spans.for_each(token, token + 1, [&](int32_t start, int32_t end) {
        edges.push_back({start, position, query, 1}), edges.push_back({end, 0, query, -1});
        is_rising &= start >= last, last = end, position += end - start;
      });
    }
    std::sort(edges.begin(), edges.end(), [](const Edge& a, const Edge& b) { return a.key < b.key; });
    int open[kPanelLanes] = {};  // counted, since one range of a query may start where another ends
    int32_t to_position[kPanelLanes];  // added to a key of each query's open range
    uint64_t seeing = 0;
    for (size_t i = 0; i + 1 < edges.size(); ++i) {
      const auto [from, position, query, step] = edges[i];
      if (step > 0) to_position[query] = position - from;
      seeing = (open[query] += step) ? seeing | lanes_of[query] : seeing & ~lanes_of[query];
      if (seeing && from < edges[i + 1].key)
        stretches.push_back({from + to_position[tokens[__builtin_ctzll(seeing)] - tokens[0]], from, edges[i + 1].key, seeing});
    }
    if (!is_rising)  // a KV cache puts text wherever it has room
      std::sort(stretches.begin(), stretches.end(), [](const Stretch& a, const Stretch& b) {
        return a.position != b.position ? a.position < b.position : a.start < b.start;
      });
    for (const Stretch& stretch : stretches)
      for (int64_t key = stretch.start; key < stretch.end; ++key) keys.push_back(key), viewers.push_back(stretch.seeing);
  }

  template <class Body>
  void for_each_chunk(const Body& body) const {
    for (int64_t first = 0, total = keys.size(); first < total; first += kChunk) {
      const int64_t count = std::min(kChunk, total - first);
      uint64_t any = 0;
      for (int64_t i = first; i < first + count; ++i) any |= viewers[i];
      const int64_t lane = __builtin_ctzll(any) / kLanes * kLanes;
      body(Chunk{first, count, lane, std::min(lanes, round_up(64 - __builtin_clzll(any))) - lane});
    }
  }

  // x in those of the lanes from `lane` on that see the i-th listed key, and `hidden` in the others.
  Floats where_seen(int64_t i, int64_t lane, Floats x, float hidden) const {
    static constexpr uint32_t kBits[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    return (read<Words>(kBits) & uint32_t(viewers[i] >> lane)) != 0 ? x : broadcast(hidden);
  }

  // Each lane's row of x. `offsets` must outlive the result.
  template <class T>
  Rows<T> rows(const Heads& x, int64_t (&offsets)[kPanelLanes]) const {
    for (int64_t lane = 0; lane < lanes; ++lane) offsets[lane] = tokens[lane] * x.token_stride + heads[lane] * x.head_stride;
    return {static_cast<T*>(x.data), 1, offsets};
  }

  // A lane's place in a contiguous [queries, heads] tensor.
  int64_t place(int64_t lane, int64_t all_heads) const { return tokens[lane] * all_heads + heads[lane]; }

  // The listed keys' rows of x.
  template <class T>
  Rows<const T> listed(const Heads& x, int64_t key_head) const {
    return {x.rows<const T>(0, key_head).data, x.token_stride, keys.data()};
  }
};

// Copies rows as fp32 [row][round_up(width)], which serves a product both as its factor and as its panel.
template <class T>
__attribute__((noinline)) void gather(float* memory, Rows<const T> rows, int64_t count, int64_t width) {
  for (int64_t r = 0; r < count; ++r, memory += round_up(width)) {
    const T* row = rows[r];
    for_each_vector(width, [&](int64_t i, int64_t n) { store(memory + i, load(row + i, n)); });
  }
}

template <class T>
void store_row(T* row, const float* sums, int64_t width, float factor = 1) {
  for_each_vector(width, [&](int64_t i, int64_t n) { store(row + i, load(sums + i) * factor, n); });
}

inline void add_row(float* sums, const float* terms, int64_t room) {
  for (int64_t i = 0; i < room; i += kLanes) store(sums + i, load(sums + i) + load(terms + i));
}

// What the forward and the backward pass both read.
struct Inputs {
  const Heads &q, &k, &v;
  Spans spans;
  float scale;
  int64_t width = q.width, room = round_up(width), sharing = q.heads / k.heads;
  int64_t panels = ceil_div(q.tokens * sharing, kPanelLanes);

  const Panel& panel(int64_t number, int64_t key_head) const {
    static thread_local Panel panel;
    panel.select(spans, q.tokens, sharing, number, key_head);
    return panel;
  }

  // scores[key][lane] = keys[key] · packed[lane], for the chunk's lanes.
  void score(float* scores, const float* keys, const float* packed, const Chunk& chunk, int64_t stride) const {
    multiply_lanes<1>(scores + chunk.lane, by_rows(keys, room), chunk.count, packed + chunk.lane, chunk.lanes, stride, width);
  }

  // sums[lane] += Σ weights[key][lane] · keys[key], for the chunk's lanes.
  void mix(float* sums, const float* weights, const float* keys, const Chunk& chunk, int64_t stride) const {
    multiply<1>(sums + chunk.lane * room, by_lanes(weights + chunk.lane, stride), chunk.lanes, keys, width, chunk.count, true);
  }
};

template <class T>
void attend(const Inputs& in, int64_t number, int64_t key_head, const Heads& out, float* lse) {
  static thread_local Scratch scratch[4];
  const Panel& panel = in.panel(number, key_head);
  const int64_t width = in.width, room = in.room, stride = panel.stride, keys = panel.keys.size();
  float *packed = scratch[0].reserve(kPanelLanes * room), *sums = scratch[1].reserve(kPanelLanes * room);
  float *gathered = scratch[2].reserve(kChunk * room), *scores = scratch[3].reserve(round_up(keys + 1, 256) * kPanelLanes);
  const Rows<const T> k = panel.listed<T>(in.k, key_head), v = panel.listed<T>(in.v, key_head);
  int64_t offsets[kPanelLanes];
  float peaks[kPanelLanes], masses[kPanelLanes];

  pack_rows<1>(packed, panel.rows<const T>(in.q, offsets), panel.lanes, width);
  panel.for_each_chunk([&](const Chunk& chunk) {
    gather(gathered, k.from(chunk.first), chunk.count, width);
    in.score(scores + chunk.first * stride, gathered, packed, chunk, stride);
  });
  for (int64_t lane = 0; lane < stride; lane += kLanes) {
    float* column = scores + lane;
    for (int64_t i = 0; i < keys; ++i) store(column + i * stride, panel.where_seen(i, lane, load(column + i * stride), -INFINITY));
    Floats peak = broadcast(-FLT_MAX), mass = {};
    exponentiate(column, stride, keys, in.scale * kLog2E, peak, mass);
    store(peaks + lane, peak), store(masses + lane, mass);
  }
  std::fill_n(sums, stride * room, 0.f);
  panel.for_each_chunk([&](const Chunk& chunk) {
    gather(gathered, v.from(chunk.first), chunk.count, width);
    in.mix(sums, scores + chunk.first * stride, gathered, chunk, stride);
  });
  const Rows<T> out_rows = panel.rows<T>(out, offsets);
  for (int64_t lane = 0; lane < panel.lanes; ++lane) {
    const bool blind = masses[lane] == 0;
    store_row(out_rows[lane], sums + lane * room, width, blind ? 0 : 1 / masses[lane]);
    lse[panel.place(lane, out.heads)] = blind ? 0 : peaks[lane] * in.scale + std::log(masses[lane]);
  }
}

// A run of panels, with its own sums of dk and dv for the keys that it sees. The runs depend on the shapes alone
// and are added in order, so the gradients are the same on any number of threads.
struct Run {
  int64_t first, last, seen = 0;
  std::vector<int32_t> slots;  // of each key among those seen, or -1
  float* memory = nullptr;     // [key head][slot][dk, dv][room]

  Run(const Inputs& in, int64_t first, int64_t last) : first(first), last(last), slots(in.k.tokens + 1) {
    const int64_t end = std::min(in.q.tokens, ceil_div(last * kPanelLanes, in.sharing));
    in.spans.for_each(first * kPanelLanes / in.sharing, end, [&](int32_t from, int32_t to) { ++slots[from], --slots[to]; });
    int64_t open = 0;
    for (int32_t& slot : slots) slot = (open += slot) ? seen++ : -1;
  }

  float* sums(int64_t key_head, int64_t slot, int64_t room) const { return memory + (key_head * seen + slot) * 2 * room; }
};

template <class T>
void differentiate(const Inputs& in, int64_t number, int64_t key_head, const Heads& grad, const Heads& out,
                   const float* lse, const Heads& dq, const Run& run) {
  static thread_local Scratch scratch[2];
  const Panel& panel = in.panel(number, key_head);
  const int64_t width = in.width, room = in.room, stride = panel.stride, size = kPanelLanes * room;
  float *q_packed = scratch[0].reserve(5 * size), *grad_packed = q_packed + size, *q_rows = grad_packed + size;
  float *grad_rows = q_rows + size, *dq_sums = grad_rows + size;
  float *k_rows = scratch[1].reserve(2 * kChunk * room), *spare = k_rows + kChunk * room;
  const Rows<const T> k = panel.listed<T>(in.k, key_head), v = panel.listed<T>(in.v, key_head);
  alignas(64) float weights[kChunk * kPanelLanes], dscores[kChunk * kPanelLanes];
  float shifts[kPanelLanes] = {}, means[kPanelLanes] = {};
  int64_t offsets[kPanelLanes];

  gather(q_rows, panel.rows<const T>(in.q, offsets), panel.lanes, width);
  gather(grad_rows, panel.rows<const T>(grad, offsets), panel.lanes, width);
  pack_rows<1, float>(q_packed, {q_rows, room}, panel.lanes, room);
  pack_rows<1, float>(grad_packed, {grad_rows, room}, panel.lanes, room);
  const Rows<const T> out_rows = panel.rows<const T>(out, offsets);
  for (int64_t lane = 0; lane < panel.lanes; ++lane) {
    Floats sum = {};
    for_each_vector(width, [&](int64_t i, int64_t n) { sum += load(out_rows[lane] + i, n) * load(grad_rows + lane * room + i); });
    means[lane] = sum_lanes(sum), shifts[lane] = lse[panel.place(lane, out.heads)];
  }
  std::fill_n(dq_sums, stride * room, 0.f);

  panel.for_each_chunk([&](const Chunk& chunk) {
    gather(spare, v.from(chunk.first), chunk.count, width);
    in.score(dscores, spare, grad_packed, chunk, stride);
    gather(k_rows, k.from(chunk.first), chunk.count, width);
    in.score(weights, k_rows, q_packed, chunk, stride);
    for (int64_t lane = chunk.lane; lane < chunk.lane + chunk.lanes; lane += kLanes) {
      const Floats shift = load(shifts + lane), mean = load(means + lane), scale = broadcast(in.scale);
      for (int64_t i = 0, at = lane; i < chunk.count; ++i, at += stride) {
        const Floats weight = panel.where_seen(chunk.first + i, lane, exp(load(weights + at) * scale - shift), 0);
        store(weights + at, weight);
        store(dscores + at, weight * (load(dscores + at) - mean) * scale);
      }
    }
    in.mix(dq_sums, dscores, k_rows, chunk, stride);
    const auto add_to_keys = [&](int64_t part, const float* factors, const float* rows) {
      multiply<1>(spare, by_rows(factors + chunk.lane, stride), chunk.count, rows + chunk.lane * room, width, chunk.lanes);
      for (int64_t i = 0; i < chunk.count; ++i)
        add_row(run.sums(key_head, run.slots[panel.keys[chunk.first + i]], room) + part * room, spare + i * room, room);
    };
    add_to_keys(0, dscores, q_rows);
    add_to_keys(1, weights, grad_rows);
  });
  const Rows<T> dq_rows = panel.rows<T>(dq, offsets);
  for (int64_t lane = 0; lane < panel.lanes; ++lane) store_row(dq_rows[lane], dq_sums + lane * room, width);
}

std::vector<Run> plan_runs(const Inputs& in) {
  static thread_local Scratch scratch;
  const int64_t count = std::min(ceil_div(kBackwardTasks, in.k.heads), ceil_div(in.panels, 8));
  std::vector<Run> runs;
  int64_t seen = 0;
  for (int64_t i = 0; i < count; ++i) seen += runs.emplace_back(in, in.panels * i / count, in.panels * (i + 1) / count).seen;
  float* memory = scratch.reserve(seen * in.k.heads * 2 * in.room);
  for (Run& run : runs) run.memory = memory, memory = run.sums(in.k.heads, 0, in.room);
  return runs;
}

template <class T>
void add_runs(const Inputs& in, const std::vector<Run>& runs, const Heads& dk, const Heads& dv) {
  parallel_for(in.k.tokens, grain_for(2 * in.k.heads * in.width), [&](int64_t key) {
    static thread_local Scratch scratch;
    float* sums = scratch.reserve(2 * in.room);
    for (int64_t head = 0; head < in.k.heads; ++head) {
      std::fill_n(sums, 2 * in.room, 0.f);
      for (const Run& run : runs)
        if (run.slots[key] >= 0) add_row(sums, run.sums(head, run.slots[key], in.room), 2 * in.room);
      store_row(dk.rows<T>(key, head)[0], sums, in.width);
      store_row(dv.rows<T>(key, head)[0], sums + in.room, in.width);
    }
  });
}

}  // namespace

KERNEL(block_attention)(Dtype dtype, const Heads& q, const Heads& k, const Heads& v, const int32_t* spans, int64_t count,
                        double scale, const Heads& out, float* lse, bool* valid) {
  const Inputs in{q, k, v, {spans, count}, float(scale)};
  if (!(*valid = in.spans.within(q.tokens, k.tokens))) return;
  with_dtype(dtype, [&](auto zero) {
    parallel_for(in.panels * k.heads, 1, [&](int64_t task) { attend<decltype(zero)>(in, task / k.heads, task % k.heads, out, lse); });
  });
}

KERNEL(block_attention_backward)(Dtype dtype, const Heads& q, const Heads& k, const Heads& v, const int32_t* spans,
                                 int64_t count, double scale, const Heads& grad, const Heads& out, const float* lse,
                                 const Heads& dq, const Heads& dk, const Heads& dv, bool* valid) {
  const Inputs in{q, k, v, {spans, count}, float(scale)};
  if (!(*valid = in.spans.within(q.tokens, k.tokens))) return;
  const std::vector<Run> runs = plan_runs(in);
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(runs.size() * k.heads, 1, [&](int64_t task) {
      const Run& run = runs[runs.size() - 1 - task / k.heads];  // later queries see more keys, so they start first
      const int64_t key_head = task % k.heads;
      std::fill_n(run.sums(key_head, 0, in.room), run.seen * 2 * in.room, 0.f);
      for (int64_t number = run.first; number < run.last; ++number) differentiate<T>(in, number, key_head, grad, out, lse, dq, run);
    });
    add_runs<T>(in, runs, dk, dv);
  });
}
