// A whole GAT layer on a block, from its inputs or their projections. kernels/cpu/block_gat.py has the mathematics.
// Destinations go in chunks, whose aggregates never leave the cache.
#include "block_gat.h"

#include "activation.h"

namespace halograph::INSTRUCTION_SET {
namespace {

template <class Real>
INLINE void copy_rows(Stepped<const Real> from, const Real* bias, Stepped<Real> to, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < width; at += lanes<Real>) {
      const Vector<Real> value = from.data ? load(from.data + row * from.step + at) : Vector<Real>{};
      store(to.data + row * to.step + at, bias ? value + load(bias + at) : value);
    }
  }
}

template <class Real, bool projected>
void forward_as(int threads, const Pattern& pattern, const BlockGat& call, const Real* bias) {
  const Layer<Real, projected> layer(pattern, call);
  const int64_t width = layer.width, outputs = layer.outputs, channels = layer.channels;
  const Scratch<Real> by_input(projected ? 0 : layer.heads, width * channels), factors(1, 4 * pattern.num_edges);
  const Scratch<Real> all_aggregates(threads, chunk_rows * 4 * width);
  for (int64_t head = 0; !projected && head < layer.heads; ++head) {
    transpose_matrix(layer.matrix(head), width, channels, width, by_input[head], channels);
  }
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads) if (pattern.num_edges * width > parallel_elements)
  for (int64_t top = 0; top < pattern.num_rows; top += chunk_rows) {
    const int64_t bottom = least(pattern.num_rows, top + chunk_rows), count = bottom - top;
    Real* const aggregates = all_aggregates[omp_get_thread_num()];
    Real* const out = static_cast<Real*>(call.out) + top * outputs;
    Ahead ahead;
    layer.add_sources(ahead, bottom);
    ahead.add(out + count * outputs, least(chunk_rows, pattern.num_rows - bottom) * outputs);
    for (int64_t quad = 0; quad < layer.quads; ++quad) {
      layer.weigh(quad, top, bottom);
      if (call.mask.first) layer.drop(quad, top, bottom, call.mask, call.edge_words);
      layer.find_factors(quad, top, bottom, factors[0]);
      layer.aggregate(quad, top, bottom, factors[0], aggregates, false);
      for (int64_t head = 4 * quad; head < least(layer.heads, 4 * quad + 4); ++head) {
        const Real* const own = aggregates + head % 4 * width;
        const Real* const own_bias = bias ? bias + head * channels : nullptr;
        const Stepped<Real> to{out + head * channels, outputs};
        if constexpr (projected) {
          copy_rows<Real>({own, 4 * width}, own_bias, to, count, channels);
        } else {
          multiply<Real>({own, 4 * width, 1}, {by_input[head], channels}, layer.depth, {own_bias, 0}, to, count,
                         channels, &ahead);
        }
      }
    }
    activate_values(call.activation, out, out, count * outputs);
  }
}

// From the gradients of the padded weight and of the folded vectors, to those of the layer's parameters.
template <class Real>
void unfold(const Layer<Real, false>& layer, const Real* d_padded, const Real* d_folded, const BlockGatBackward& d) {
  const int64_t width = layer.width, side_size = 4 * layer.quads * width;
  Real* const d_att[] = {static_cast<Real*>(d.att_source), static_cast<Real*>(d.att_destination)};
  for (int64_t row = 0; row < layer.outputs; ++row) {
    const Real* const of_head = d_folded + row / layer.channels * width;
    Vector<Real> sums[2] = {};
    for (int64_t at = 0; at < layer.depth; at += lanes<Real>) {
      Vector<Real> total = load(d_padded + row * width + at);
      UNROLL for (int side = 0; side < 2; ++side) {
        total += layer.att[side][row] * load(of_head + side * side_size + at);
        sums[side] += load(layer.padded[0] + row * width + at) * load(of_head + side * side_size + at);
      }
      store_some(static_cast<Real*>(d.weight) + row * layer.depth + at, total, layer.depth - at);
    }
    for (int side = 0; side < 2; ++side) d_att[side][row] = sum_of<Real>(sums[side]);
  }
}

template <class Real, bool projected>
void backward_as(int threads, const Pattern& pattern, const BlockGat& call, const BlockGatBackward& d) {
  const Layer<Real, projected> layer(pattern, call);
  const int64_t width = layer.width, outputs = layer.outputs, channels = layer.channels, rows = pattern.num_rows;
  const auto *const grad = static_cast<const Real*>(d.grad), *const result = static_cast<const Real*>(call.out);
  Real* const d_x = static_cast<Real*>(d.x);
  // Each part of the rows has its own sums for the weight, the folded vectors and the bias.
  const int64_t chunks = blocks(rows, chunk_rows), parts = least<int64_t>(16, blocks(chunks, 16));
  const int64_t side_size = 4 * layer.quads * width, folded_at = projected ? 0 : outputs * width;
  const int64_t bias_at = folded_at + 2 * side_size, sources = pattern.num_columns;
  // One thread adds to x's gradient as it goes. Several first keep the aggregates' gradients, and then each takes a
  // range of x's rows and passes over the others' edges. Either way a row's terms come in the same order.
  const bool is_shared = threads > 1 && parts > 1, keeps = is_shared && d_x;
  const Scratch<Real> partials(parts, bias_at + outputs), per_edge(2, 4 * pattern.num_edges), d_own(1, 4 * rows);
  const Scratch<Real> all_aggregates(threads, chunk_rows * 4 * width), slopes(threads, chunk_rows * outputs);
  const Scratch<Real> all_d_aggregates(keeps ? chunks : threads, chunk_rows * 4 * width);
  Real *const factors = per_edge[0], *const d_scores = per_edge[1];
  partials.clear();

  const auto differentiate = [&](int64_t quad, int64_t chunk, Real* sums, int thread) {
    const int64_t top = chunk * chunk_rows, bottom = least(rows, top + chunk_rows), count = bottom - top;
    Real *const aggregates = all_aggregates[thread], *const d_aggregates = all_d_aggregates[keeps ? chunk : thread];
    Real* const slope = slopes[thread];
    differentiate_values(call.activation, result ? result + top * outputs : nullptr, grad + top * outputs, slope,
                         count * outputs);
    if (quad == 0) add_rows<Real>({slope, outputs}, count, outputs, sums + bias_at);
    Ahead ahead;
    layer.add_sources(ahead, bottom);
    ahead.add(grad + bottom * outputs, least(chunk_rows, rows - bottom) * outputs);
    if (result) ahead.add(result + bottom * outputs, least(chunk_rows, rows - bottom) * outputs);
    layer.find_factors(quad, top, bottom, factors);
    if constexpr (!projected) layer.aggregate(quad, top, bottom, factors, aggregates, true);
    for (int64_t head = 4 * quad; head < 4 * quad + 4; ++head) {
      const Stepped<Real> d_aggregate{d_aggregates + head % 4 * width, 4 * width};
      const Real* const own = head < layer.heads ? slope + head * channels : nullptr;
      if (projected || !own) {
        copy_rows<Real>({own, outputs}, nullptr, d_aggregate, count, width);
        continue;
      }
      Real* const d_matrix = sums + head * channels * width;
      multiply<Real>({own, outputs, 1}, {layer.matrix(head), width}, channels, {}, d_aggregate, count, width, &ahead);
      multiply<Real>({own, 1, outputs}, {aggregates + head % 4 * width, 4 * width}, count, {d_matrix, width},
                     {d_matrix, width}, channels, width, &ahead);
    }
    layer.differentiate(quad, top, bottom, factors, d_aggregates, d_scores, d_own[0]);
    const int64_t begin = pattern.offsets[top], end = pattern.offsets[bottom];
    Real* const d_folded = sums + folded_at + 4 * quad * width;
    layer.template weighted<true>(quad, begin, end, layer.sources(), d_scores + 4 * begin, d_folded);
    layer.template weighted<true>(quad, top, bottom, layer.destinations(), d_own[0] + 4 * top, d_folded + side_size);
    if (d_x && !keeps) layer.pass_back(quad, top, bottom, factors, d_aggregates, d_scores, d_own[0], 0, sources, d_x);
  };

#pragma omp parallel num_threads(threads) if (is_shared)
  {
    const int thread = omp_get_thread_num(), team = omp_get_num_threads();
    const int64_t low = sources * thread / team, high = sources * (thread + 1) / team;
    if (d_x) __builtin_memset(d_x + low * layer.stride, 0, (high - low) * layer.stride * sizeof(Real));
    for (int64_t quad = 0; quad < layer.quads; ++quad) {
#pragma omp for schedule(dynamic)
      for (int64_t part = 0; part < parts; ++part) {
        for (int64_t chunk = chunks * part / parts; chunk < chunks * (part + 1) / parts; ++chunk) {
          differentiate(quad, chunk, partials[part], thread);
        }
      }
      for (int64_t chunk = 0, top = 0; keeps && chunk < chunks; ++chunk, top += chunk_rows) {
        layer.pass_back(quad, top, least(rows, top + chunk_rows), factors, all_d_aggregates[chunk], d_scores, d_own[0],
                        low, high, d_x);
      }
#pragma omp barrier
    }
  }
  Real* const total = partials[0];
  add_rows<Real>({partials[1], partials.step()}, parts - 1, bias_at + outputs, total);
  if constexpr (projected) {
    __builtin_memcpy(d.att_source, total, outputs * sizeof(Real));
    __builtin_memcpy(d.att_destination, total + side_size, outputs * sizeof(Real));
  } else {
    unfold(layer, total, total + folded_at, d);
  }
  __builtin_memcpy(d.bias, total + bias_at, outputs * sizeof(Real));
}

}  // namespace

void block_gat(Run run, const Pattern& pattern, const BlockGat& call, const void* bias) {
  with_real(run.dtype, [&](auto real) {
    using Real = decltype(real);
    const auto forward = call.weight ? forward_as<Real, false> : forward_as<Real, true>;
    forward(run.threads, pattern, call, static_cast<const Real*>(bias));
  });
}

void block_gat_backward(Run run, const Pattern& pattern, const BlockGat& call, const BlockGatBackward& gradients) {
  with_real(run.dtype, [&](auto real) {
    using Real = decltype(real);
    (call.weight ? backward_as<Real, false> : backward_as<Real, true>)(run.threads, pattern, call, gradients);
  });
}

}  // namespace halograph::INSTRUCTION_SET
