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
