// Matrix products over groups of rows, one weight matrix a group. Group e has rows starts[e] to starts[e + 1],
// and an input's row r is found at index[r] if it has an index. A dense layer is a single group.
#include "block.h"

// y[r] = weight[e] · x[r] + bias + scale · b[e] · low[r]
KERNEL(grouped_product)(Dtype dtype, const void* x, int64_t x_stride, const int64_t* x_index, const void* weight_EOI,
                        int64_t groups, int64_t outputs, int64_t inputs, int64_t group_stride, int64_t output_stride,
                        int64_t input_stride, const void* bias_O, const Adapter* adapter, const int64_t* starts,
                        void* y_RO) {
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    for_each_part(share_out<T>(starts, groups, inputs), inputs, outputs, [&](Share share, int64_t begin, int64_t end, bool packed) {
      static thread_local Scratch scratch;
      const auto [group, first, count] = share;
      const Block<T> block(count, inputs, scratch);
      Update<T> update(adapter, share, packed);
      if (!packed) block.pack(Rows<const T>{static_cast<const T*>(x), x_stride, x_index}.from(first));
      project<T>({static_cast<T*>(y_RO) + first * outputs, outputs}, block,
                 {static_cast<const T*>(weight_EOI) + group * group_stride, output_stride, input_stride, inputs}, begin,
                 end, static_cast<const T*>(bias_O), adapter ? &update : nullptr);
    });
  });
}

// dweight[e] = Σ_r grad[r]ᵀ · x[r]
KERNEL(weight_gradient)(Dtype dtype, const void* grad, int64_t grad_stride, const int64_t* grad_index, const void* x,
                        int64_t x_stride, const int64_t* x_index, const int64_t* starts, int64_t groups,
                        int64_t outputs, int64_t inputs, void* dweight_EOI) {
  constexpr int64_t kDepth = 64, kWide = 192;
  const int64_t across = ceil_div(inputs, kWide);
  int64_t tall = 128;
  while (tall > 16 && groups * across * ceil_div(outputs, tall) < thread_limit) tall /= 2;
  const int64_t down = ceil_div(outputs, tall);
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    const Rows<const T> grads{static_cast<const T*>(grad), grad_stride, grad_index};
    const Rows<const T> xs{static_cast<const T*>(x), x_stride, x_index};
    parallel_for(groups * down * across, 1, [&](int64_t task) {
      static thread_local Scratch scratch[3];
      const int64_t group = task / (down * across), top = task / across % down * tall, left = task % across * kWide;
      const int64_t rows = std::min(tall, outputs - top), columns = std::min(kWide, inputs - left);
      const int64_t width = round_up(columns);
      float* sums = scratch[0].reserve(tall * width);
      float *grad_panel = scratch[1].reserve(kDepth * tall), *x_panel = scratch[2].reserve(kDepth * width);
      std::fill_n(sums, tall * width, 0.f);
      for (int64_t r = starts[group]; r < starts[group + 1]; r += kDepth) {
        const int64_t depth = std::min(kDepth, starts[group + 1] - r);
        pack_columns<kPacked<T>>(grad_panel, grads.from(r, top), rows, depth);
        pack_columns<kPacked<T>>(x_panel, xs.from(r, left), columns, depth);
        multiply<kPacked<T>>(sums, by_lanes(grad_panel, round_up(rows)), rows, x_panel, columns, depth, true);
      }
      T* out = static_cast<T*>(dweight_EOI) + (group * outputs + top) * inputs + left;
      for (int64_t row = 0; row < rows; ++row)
        for_each_vector(columns, [=](int64_t i, int64_t n) { store(out + row * inputs + i, load(sums + row * width + i), n); });
    });
  });
}

// sum += x · weight, in fp32, for a weight whose rows are the terms. Lanes are its columns, so nothing is transposed.
KERNEL(add_product)(Dtype dtype, float* sum_TI, const void* x, int64_t x_stride, const void* weight, int64_t weight_stride,
                    int64_t tokens, int64_t terms, int64_t width) {
  if (tokens == 0 || width == 0) return;
  constexpr int64_t kDepth = 24576 / (4 * kPanelLanes), kTall = 256, kWide = 768;  // a panel stays in the L1 cache
  const int64_t tall = round_up(ceil_div(tokens, ceil_div(tokens, kTall))), down = ceil_div(tokens, tall);
  int64_t across = ceil_div(width, kWide);
  while (down * across % thread_limit && down * across < 4 * thread_limit) ++across;  // so that threads end together
  const int64_t wide = round_up(ceil_div(width, across), kPanelLanes);
  across = ceil_div(width, wide);
  with_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kPack = kPacked<T>;
    parallel_for(down * across, grain_for(tall * wide * terms / 16), [&](int64_t task) {
      static thread_local Scratch scratch[2];
      const int64_t top = task / across * tall, left = task % across * wide;
      const int64_t rows = std::min(tall, tokens - top), columns = std::min(wide, width - left);
      float *sums = scratch[0].reserve(tall * wide), *words = scratch[1].reserve(tall * kDepth);
      alignas(64) float panel[kDepth * kPanelLanes];
      std::fill_n(sums, tall * wide, 0.f);
      for (int64_t term = 0; term < terms; term += kDepth * kPack) {
        const int64_t depth = std::min(kDepth * kPack, terms - term);
        const auto factors = Rows<const T>{static_cast<const T*>(x), x_stride}.from(top, term);
        const int64_t stride = copy_factor<kPack>(words, factors, rows, depth).row_step / 4;
        const auto weights = Rows<const T>{static_cast<const T*>(weight), weight_stride}.from(term, left);
        for_each_panel(columns, [&](int64_t first, int64_t count) {
          pack_columns<kPack>(panel, weights.from(0, first), count, depth);
          // The next panel's short rows defeat the hardware's prefetcher, so a few are fetched before each strip.
          for (int64_t row = 0, fetched = 0; row < rows; row += kLanes) {
            for (; fetched < (row + kLanes) * depth / tall; ++fetched)
              for (int64_t lane = kPanelLanes - 1; lane >= 0; lane -= 64 / sizeof(T))
                __builtin_prefetch(weights[fetched] + first + count + lane, 0, 2);
            multiply<kPack>(sums + first * tall + row * round_up(count), by_rows(words + row * stride, stride),
                            std::min<int64_t>(kLanes, rows - row), panel, count, depth, true);
          }
        });
      }
      for_each_panel(columns, [&](int64_t first, int64_t count) {
        for (int64_t row = 0; row < rows; ++row) {
          float* out = sum_TI + (top + row) * width + left + first;
          const float* own = sums + first * tall + row * round_up(count);
          for_each_vector(count, [=](int64_t i, int64_t n) { store(out + i, load(out + i, n) + load(own + i), n); });
        }
      });
    });
  });
}
