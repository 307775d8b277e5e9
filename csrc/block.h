// Multiplying a block of tokens by a weight matrix. The block's panels stay in the L2 cache while the weights
// stream past once, a strip of rows at a time.
#pragma once

#include <atomic>

#include "tile.h"

inline namespace ISA {

constexpr int64_t kStrip = 32;  // so that a token's bf16 outputs fill a cache line
constexpr int64_t kStripSums = kStrip * kPanelLanes;

// A [rows, depth] matrix with one stride of 1.
template <class T>
struct Weights {
  const T* data;
  int64_t row_stride, depth_stride, depth;

  // Rows [first, first + count) where they lie, or else converted into `scratch`.
  Factor strip(int64_t first, int64_t count, Scratch& scratch) const {
    constexpr int kPack = kPacked<T>;
    const T* start = data + first * row_stride;
    if (depth_stride == 1 && sizeof(T) * kPack == 4 && depth % kPack == 0)
      return {start, row_stride * int64_t(sizeof(T)), 4};
    float* memory = scratch.reserve(kStrip * round_up(depth));
    if (depth_stride == 1) {
      Factor copy = copy_factor<kPack, T>(memory, {start, row_stride}, count, depth);
      copy.upcoming = start + count * row_stride;
      return copy;
    }
    pack_columns<kPack, T>(memory, {start, depth_stride}, count, depth);
    return by_lanes(memory, round_up(count));
  }
};

// The panels of some tokens, one after another.
template <class T>
struct Block {
  int64_t tokens, depth, room = round_up(ceil_div(depth, kPacked<T>));
  float* memory;

  Block(int64_t tokens, int64_t depth, Scratch& scratch)
      : tokens(tokens), depth(depth), memory(scratch.reserve(round_up(tokens) * room)) {}

  float* panel(int64_t first) const { return memory + first * room; }

  void pack(Rows<const T> x) const {
    for_each_panel(tokens, [&](int64_t first, int64_t count) {
      pack_rows<kPacked<T>>(panel(first), x.from(first), count, depth, tokens - first - count);
    });
  }
};

struct Share {
  int64_t group, first, count;
};

constexpr int kMostParts = 3;

// An adapter's part of a product, scale · low · bᵀ, with a b for each group. The outputs may be several parts, such
// as q, k and v, each with `rank` columns of `low` to itself. Python's `Adapter` has the same fields.
struct Adapter {
  const void *low_RL, *b_EOK;
  double scale;
  int64_t rank, parts, ends[kMostParts];
};

// An adapter's terms for one share of rows, which join the sums before they are stored.
template <class T>
class Update {
  const Adapter* adapter;
  Share share;
  Factor strips[kMostParts] = {};

  Block<T> low(int64_t part) const {
    static thread_local Scratch scratch[kMostParts];
    return {share.count, adapter->rank, scratch[part]};
  }

 public:
  // `packed` says that this thread's last update had the same share.
  Update(const Adapter* adapter, Share share, bool packed) : adapter(adapter), share(share) {
    if (!adapter || packed) return;
    const Rows<const T> rows{static_cast<const T*>(adapter->low_RL), adapter->parts * adapter->rank};
    for (int64_t part = 0; part < adapter->parts; ++part) low(part).pack(rows.from(share.first, part * adapter->rank));
  }

  // Rounds both terms as if they had been stored. A strip's first panel must come first.
  __attribute__((noinline)) void add(float* sums, int64_t row, int64_t rows, int64_t first, int64_t count) {
    static thread_local Scratch scratch[kMostParts];
    alignas(64) float update[kStripSums];
    const int64_t rank = adapter->rank, lanes = round_up(count), *ends = adapter->ends;
    const Weights<T> b{static_cast<const T*>(adapter->b_EOK) + share.group * ends[adapter->parts - 1] * rank, rank, 1, rank};
    const float scale = adapter->scale;
    for (int64_t part = 0; part < adapter->parts; ++part) {
      const int64_t top = std::max(row, part ? ends[part - 1] : 0), height = std::min(row + rows, ends[part]) - top;
      if (height <= 0) continue;
      if (first == 0) strips[part] = b.strip(top, height, scratch[part]);
      multiply<kPacked<T>>(update, strips[part], height, low(part).panel(first), count, rank);
      float* own = sums + (top - row) * lanes;
      for (int64_t at = 0; at < height * lanes; at += kLanes)
        store(own + at, round_to<T>(load(update + at)) * scale + round_to<T>(load(own + at)));
    }
  }
};

// Writes columns [begin, end) of y = x · weightsᵀ + bias + update.
template <class T>
void project(Rows<T> y, const Block<T>& x, const Weights<T>& weights, int64_t begin, int64_t end, const T* bias = nullptr,
             Update<T>* update = nullptr) {
  static thread_local Scratch scratch;
  alignas(64) float sums[kStripSums] = {};
  for (int64_t row = begin; row < end; row += kStrip) {
    const int64_t rows = std::min(kStrip, end - row);
    const Factor strip = weights.strip(row, rows, scratch);
    for_each_panel(x.tokens, [&](int64_t first, int64_t count) {
      for (int64_t t = first; t < first + count; ++t) __builtin_prefetch(y[t] + row, 1);
      if (bias)
        fill_panel<1>(sums, round_up(count), rows, [&](int64_t r, int64_t) { return broadcast(to_float(bias[row + r])); });
      multiply<kPacked<T>>(sums, strip, rows, x.panel(first), count, x.depth, bias);
      if (update) update->add(sums, row, rows, first, count);
      unpack_rows(y.from(first, row), sums, count, rows);
    });
  }
}

// Cuts groups of rows into blocks of at most 384 KiB, largest first so that threads finish together.
template <class T>
std::vector<Share> share_out(const int64_t* starts, int64_t groups, int64_t depth) {
  const int64_t panel_bytes = 4 * kPanelLanes * std::max<int64_t>(depth / kPacked<T>, 1);
  // Weights that have to be converted for each block are worth more tokens than the cache holds.
  const int64_t least = sizeof(T) * kPacked<T> == 4 ? 1 : 96 / kPanelLanes;
  const int64_t most = kPanelLanes * std::clamp<int64_t>((384 << 10) / panel_bytes, least, 192 / kPanelLanes);
  std::vector<Share> shares;
  for (int64_t group = 0; group < groups; ++group)
    for (int64_t first = starts[group], count; first < starts[group + 1]; first += count) {
      const int64_t left = starts[group + 1] - first;
      count = std::min(left, round_up(ceil_div(left, ceil_div(left, most))));
      shares.push_back({group, first, count});
    }
  std::stable_sort(shares.begin(), shares.end(), [](auto& a, auto& b) { return a.count > b.count; });
  return shares;
}

// Calls body(share, begin, end, packed) to cover every output of every share. So that the threads finish together,
// the last shares are divided by outputs. `packed` says that this thread's call before had the same share.
template <class Body>
void for_each_part(const std::vector<Share>& shares, int64_t inputs, int64_t outputs, const Body& body) {
  if (shares.empty() || outputs == 0) return;
  const int64_t divided = thread_limit == 1 ? 0 : std::min<int64_t>(shares.size(), thread_limit), whole = shares.size() - divided;
  const int64_t span = round_up(std::max<int64_t>(outputs * divided / (16 * thread_limit), 1), kStrip), parts = ceil_div(outputs, span);
  static std::atomic<int64_t> packings = 0;
  const int64_t first_packing = packings.fetch_add(shares.size());
  parallel_for(whole + divided * parts, grain_for(shares[0].count * inputs * (whole ? outputs : span) / 16), [&](int64_t task) {
    static thread_local int64_t packed = -1;
    const int64_t share = task < whole ? task : whole + (task - whole) / parts;
    const int64_t begin = task < whole ? 0 : (task - whole) % parts * span;
    const int64_t end = task < whole ? outputs : std::min(begin + span, outputs);
    body(shares[share], begin, end, std::exchange(packed, first_packing + share) == first_packing + share);
  });
}

}  // namespace ISA
