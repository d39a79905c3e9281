// A whole GAT layer that aggregates before it projects. kernels/cpu/block_gat.py has the mathematics.
// Destinations go in chunks, whose aggregates never leave the cache, and heads in fours, called quads.
#include "activation.h"
#include "schedule.h"
#include "tile.h"

namespace halograph::INSTRUCTION_SET {
namespace {

constexpr int64_t chunk_rows = 4 * tile_rows;
constexpr int64_t lookahead = 12;  // how many slots ahead a source's row is requested

template <class Real>
struct Layer {
  using V = Vector<Real>;
  using Quad = typename Packed<Real, 4>::type;
  static constexpr int step = lanes<Real>;

  Pattern pattern;
  int64_t heads, quads, channels, depth, width, outputs;
  Real slope, kept_scale;
  const Real *x, *weight, *att[2];
  Real *all_scores, *all_weights;
  // The weight's rows as long as x's, and for sources and then destinations each head's vector of scores times them.
  Scratch<Real> padded, folded;

  Layer(const Pattern& pattern, const BlockGat& call)
      : pattern(pattern),
        heads(call.heads),
        quads(blocks(heads, 4)),
        channels(call.channels),
        depth(call.depth),
        width(call.width),
        outputs(heads * channels),
        slope(call.slope),
        kept_scale(call.mask.scale),
        x(static_cast<const Real*>(call.x)),
        weight(static_cast<const Real*>(call.weight)),
        att{static_cast<const Real*>(call.att_source), static_cast<const Real*>(call.att_destination)},
        all_scores(static_cast<Real*>(call.scores)),
        all_weights(static_cast<Real*>(call.weights)),
        padded(1, outputs * width),
        folded(2, 4 * quads * width) {
    padded.clear(), folded.clear();
    for (int64_t row = 0; row < outputs; ++row) {
      __builtin_memcpy(padded[0] + row * width, weight + row * depth, depth * sizeof(Real));
    }
    for (int side = 0; side < 2; ++side) {
      for (int64_t head = 0; head < heads; ++head) {
        multiply<Real>({att[side] + head * channels, 0, 1}, {matrix(head), width}, channels, {},
                       {folded[side] + head * width, 0}, 1, width);
      }
    }
  }

  const Real* matrix(int64_t head) const { return padded[0] + head * channels * width; }
  const Real* vectors(int side, int64_t quad) const { return folded[side] + 4 * quad * width; }
  Real* of_edges(Real* array, int64_t quad) const { return array + 4 * quad * pattern.num_edges; }
  INLINE auto sources() const {
    return [x = x, columns = pattern.columns, width = width](int64_t slot) { return x + columns[slot] * width; };
  }
  INLINE auto destinations() const {
    return [x = x, width = width](int64_t row) { return x + row * width; };
  }

  // A weight that dropout has removed is stored negated, as the softmax's gradient still needs it.
  static INLINE Quad if_kept(Quad weights) { return weights < 0 ? Quad{} : weights; }

  void prefetch_sources(int64_t begin, int64_t end) const {
    for (int64_t slot = begin; slot < least(end, pattern.num_edges); ++slot) {
      prefetch(x + pattern.columns[slot] * width, least<int64_t>(width * sizeof(Real), 1024));
    }
  }

  // out[i - begin, k] = row_of(i) . four[k]
  template <class RowOf>
  INLINE void dots(int64_t begin, int64_t end, const RowOf& row_of, const Real* four, Real* out) const {
    constexpr int group = step < 4 ? 1 : step / 4, results = 4 * group / step;
    const int64_t width = this->width;
    for (; begin < end; begin += group, out += 4 * group) {
      const Real* rows[group];
      V sums[results][step];
      UNROLL for (int k = 0; k < group; ++k) rows[k] = row_of(least(begin + k, end - 1));
      UNROLL for (int k = 0; k < 4 * group; ++k) sums[k / step][k % step] = V{};
      for (int64_t at = 0; at < width; at += step) {
        UNROLL for (int k = 0; k < 4 * group; ++k) {
          sums[k / step][k % step] += load(rows[k / 4] + at) * load(four + k % 4 * width + at);
        }
      }
      Real totals[4 * group];
      UNROLL for (int k = 0; k < results; ++k) store(totals + k * step, sum_each<Real>(sums[k]));
      UNROLL for (int k = 0; k < group; ++k) {
        if (begin + k < end) write(out + 4 * k, read<Quad>(totals + 4 * k));
      }
    }
  }

  // four[k] is set to, or grows by, the sum of factors[i - begin, k] * row_of(i).
  template <bool grows, class RowOf>
  INLINE void weighted(int64_t begin, int64_t end, const RowOf& row_of, const Real* factors, Real* four) const {
    const int64_t width = this->width;
    in_tiles<Real>(0, width, [&](int64_t first, auto count) __attribute__((always_inline)) {
      constexpr int size = decltype(count)::value;
      V sums[4][size];
      UNROLL for (int k = 0; k < 4 * size; ++k) sums[k / size][k % size] = V{};
      const Real* own = factors;
      for (int64_t index = begin; index < end; ++index, own += 4) {
        const Real* const row = row_of(index) + first;
        UNROLL for (int k = 0; k < 4 * size; ++k) sums[k % 4][k / 4] += own[k % 4] * load(row + k / 4 * step);
      }
      UNROLL for (int k = 0; k < 4 * size; ++k) {
        Real* const to = four + k / size * width + first + k % size * step;
        store(to, grows ? load(to) + sums[k / size][k % size] : sums[k / size][k % size]);
      }
    });
  }

  // Writes the weights after dropout to `factors`, by slot, and the rows' aggregates [rows, 4, width].
  void aggregate(int64_t quad, int64_t top, int64_t bottom, Real* factors, Real* aggregates) const {
    const int64_t* const offsets = pattern.offsets;
    const Real* const weights = of_edges(all_weights, quad);
    for (int64_t at = 4 * offsets[top]; at < 4 * offsets[bottom]; at += 4) {
      write(factors + at, if_kept(read<Quad>(weights + at)) * kept_scale);
    }
    for (int64_t row = top; row < bottom; ++row, aggregates += 4 * width) {
      prefetch_sources(offsets[row] + lookahead, least(offsets[row + 1], offsets[row] + 32) + lookahead);
      weighted<false>(offsets[row], offsets[row + 1], sources(), factors + 4 * offsets[row], aggregates);
    }
  }

  // The softmax of each row's scores.
  void weigh(int64_t quad, int64_t top, int64_t bottom) const {
    const int64_t *const offsets = pattern.offsets, begin = offsets[top], end = offsets[bottom];
    Real *const scores = of_edges(all_scores, quad), *const weights = of_edges(all_weights, quad);
    Real own[4 * chunk_rows];
    dots(top, bottom, destinations(), vectors(1, quad), own);
    for (int64_t slot = begin; slot < end; slot += 4) {
      prefetch_sources(slot + lookahead, slot + lookahead + 4);
      dots(slot, least(slot + 4, end), sources(), vectors(0, quad), scores + 4 * slot);
    }
    for (int64_t row = top; row < bottom; ++row) {
      const int64_t first = 4 * offsets[row], last = 4 * offsets[row + 1];
      Quad peak = Quad{} - Real(__builtin_inf());
      for (int64_t at = first; at < last; at += 4) {
        const Quad score = read<Quad>(scores + at) + read<Quad>(own + 4 * (row - top));
        const Quad active = score > 0 ? score : score * slope;
        write(scores + at, score);
        write(weights + at, active);
        peak = active > peak ? active : peak;
      }
      for (int64_t at = first; at < last; at += 4) write(weights + at, read<Quad>(weights + at) - peak);
    }
    for (int64_t at = 4 * begin; at < 4 * end; at += step) {
      store_some(weights + at, exp<Real>(load_some(weights + at, 4 * end - at)), 4 * end - at);
    }
    for (int64_t row = top; row < bottom; ++row) {
      const int64_t first = 4 * offsets[row], last = 4 * offsets[row + 1];
      Quad total{};
      for (int64_t at = first; at < last; at += 4) total += read<Quad>(weights + at);
      const Quad inverse = 1 / total;
      for (int64_t at = first; at < last; at += 4) write(weights + at, read<Quad>(weights + at) * inverse);
    }
  }

  void drop(int64_t quad, int64_t top, int64_t bottom, const Mask& mask, const uint32_t* edge_words) const {
    using Four = Packed<uint32_t, 4>::type;
    using Choice = decltype(Quad{} < Quad{});
    const Four counter = Four{0, 1, 2, 3} + static_cast<uint32_t>(4 * quad);
    Real* const weights = of_edges(all_weights, quad);
    for (int64_t row = top; row < bottom; ++row) {
      for (int64_t slot = pattern.offsets[row]; slot < pattern.offsets[row + 1]; ++slot) {
        const uint32_t first = mask.first[pattern.columns[slot]] ^ (edge_words ? edge_words[slot] : 0);
        const auto drawn = (Packed<int32_t, 4>::type)draw<Four>(Four{} + first, Four{} + mask.second[row], counter);
        const Quad own = read<Quad>(weights + 4 * slot);
        write(weights + 4 * slot, __builtin_convertvector(drawn >= mask.threshold, Choice) ? own : -own);
      }
    }
  }

  // Writes the gradients of the edges' scores, by slot, and of the destinations' own, by row.
  void differentiate(int64_t quad, int64_t top, int64_t bottom, const Real* factors, const Real* d_aggregates,
                     Real* d_scores, Real* d_own) const {
    const int64_t* const offsets = pattern.offsets;
    const Real *const scores = of_edges(all_scores, quad), *const weights = of_edges(all_weights, quad);
    for (int64_t row = top; row < bottom; ++row, d_aggregates += 4 * width) {
      dots(offsets[row], offsets[row + 1], sources(), d_aggregates, d_scores + 4 * offsets[row]);
    }
    for (int64_t row = top; row < bottom; ++row) {
      const int64_t first = 4 * offsets[row], last = 4 * offsets[row + 1];
      Quad common{}, total{};
      for (int64_t at = first; at < last; at += 4) common += read<Quad>(factors + at) * read<Quad>(d_scores + at);
      for (int64_t at = first; at < last; at += 4) {
        const Quad stored = read<Quad>(weights + at), weight = stored < 0 ? -stored : stored;
        const Quad d_active = read<Quad>(factors + at) * read<Quad>(d_scores + at) - weight * common;
        const Quad d_score = read<Quad>(scores + at) > 0 ? d_active : d_active * slope;
        write(d_scores + at, d_score);
        total += d_score;
      }
      write(d_own + 4 * row, total);
    }
  }

  // target_of(i) grows by the sum of factors[i, k] * four[k], wherever it is not null.
  template <class TargetOf>
  INLINE void spread(int64_t begin, int64_t end, const TargetOf& target_of, const Real* factors,
                     const Real* four) const {
    const int64_t width = this->width;
    in_tiles<Real>(0, width, [&](int64_t first, auto count) __attribute__((always_inline)) {
      constexpr int size = decltype(count)::value;
      V terms[4][size];
      UNROLL for (int k = 0; k < 4 * size; ++k) {
        terms[k / size][k % size] = load(four + k / size * width + first + k % size * step);
      }
      for (int64_t index = begin; index < end; ++index) {
        Real* const target = target_of(index);
        if (!target) continue;
        const Quad own = read<Quad>(factors + 4 * index);
        UNROLL for (int k = 0; k < size; ++k) {
          V sum = load(target + first + k * step);
          UNROLL for (int head = 0; head < 4; ++head) sum += own[head] * terms[head][k];
          store(target + first + k * step, sum);
        }
      }
    });
  }
};

template <class Real>
void forward_as(int threads, const Pattern& pattern, const BlockGat& call, const Real* bias) {
  Real* const out = static_cast<Real*>(call.out);
  const Layer<Real> layer(pattern, call);
  const int64_t width = layer.width, outputs = layer.outputs, channels = layer.channels;
  const Scratch<Real> by_input(layer.heads, width * channels), factors(1, 4 * pattern.num_edges);
  const Scratch<Real> all_aggregates(threads, chunk_rows * 4 * width);
  for (int64_t head = 0; head < layer.heads; ++head) {
    transpose_matrix(layer.matrix(head), width, channels, width, by_input[head], channels);
  }
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads) if (pattern.num_edges * width > parallel_elements)
  for (int64_t top = 0; top < pattern.num_rows; top += chunk_rows) {
    const int64_t bottom = least(pattern.num_rows, top + chunk_rows);
    Real* const aggregates = all_aggregates[omp_get_thread_num()];
    Ahead ahead;
    ahead.add(out + bottom * outputs, least(chunk_rows, pattern.num_rows - bottom) * outputs);
    for (int64_t quad = 0; quad < layer.quads; ++quad) {
      layer.weigh(quad, top, bottom);
      if (call.mask.first) layer.drop(quad, top, bottom, call.mask, call.edge_words);
      layer.aggregate(quad, top, bottom, factors[0], aggregates);
      for (int64_t head = 4 * quad; head < least(layer.heads, 4 * quad + 4); ++head) {
        multiply<Real>({aggregates + head % 4 * width, 4 * width, 1}, {by_input[head], channels}, layer.depth,
                       {bias ? bias + head * channels : nullptr, 0}, {out + top * outputs + head * channels, outputs},
                       bottom - top, channels, &ahead);
      }
    }
    activate_values(call.activation, out + top * outputs, out + top * outputs, (bottom - top) * outputs);
  }
}

// The gradient of the rows from `low` up to `high`. Each thread takes a range, and passes over the others' edges.
template <class Real>
void differentiate_inputs(const Layer<Real>& layer, int64_t quad, int64_t low, int64_t high, const Real* factors,
                          const Real* d_aggregates, const Real* d_scores, const Real* d_own, Real* d_sources,
                          Real* d_x) {
  using Quad = typename Layer<Real>::Quad;
  const int64_t *const offsets = layer.pattern.offsets, width = layer.width, rows = layer.pattern.num_rows;
  const int32_t* const columns = layer.pattern.columns;
  __builtin_memset(d_sources + 4 * low, 0, 4 * (high - low) * sizeof(Real));
  for (int64_t slot = 0; slot < layer.pattern.num_edges; ++slot) {
    if (columns[slot] < low || columns[slot] >= high) continue;
    Real* const to = d_sources + 4 * int64_t{columns[slot]};
    write(to, read<Quad>(to) + read<Quad>(d_scores + 4 * slot));
  }
  for (int64_t top = low; top < high; top += chunk_rows) {
    const int64_t bottom = least(high, top + chunk_rows);
    multiply<Real>({d_sources + 4 * top, 4, 1}, {layer.vectors(0, quad), width}, 4,
                   {quad ? d_x + top * width : nullptr, width}, {d_x + top * width, width}, bottom - top, width);
    const auto own_row = [=](int64_t row) { return d_x + row * width; };
    layer.spread(top, least(bottom, rows), own_row, d_own, layer.vectors(1, quad));
  }
  const auto source = [=](int64_t slot) {
    return low <= columns[slot] && columns[slot] < high ? d_x + columns[slot] * width : nullptr;
  };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t slot = offsets[row + 1]; slot < least(offsets[least(row + 2, rows)], offsets[row + 1] + 16); ++slot) {
      if (const Real* coming = source(slot)) prefetch(coming, least<int64_t>(width * sizeof(Real), 1024));
    }
    layer.spread(offsets[row], offsets[row + 1], source, factors, d_aggregates + row * 4 * width);
  }
}

// From the gradients of the padded weight and of the folded vectors, to those of the layer's parameters.
template <class Real>
void unfold(const Layer<Real>& layer, const Real* d_padded, const Real* d_folded, const BlockGatBackward& d) {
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

template <class Real>
void backward_as(int threads, const Pattern& pattern, const BlockGat& call, const BlockGatBackward& d) {
  const Layer<Real> layer(pattern, call);
  const int64_t width = layer.width, outputs = layer.outputs, channels = layer.channels, rows = pattern.num_rows;
  const auto *const grad = static_cast<const Real*>(d.grad), *const result = static_cast<const Real*>(call.out);
  // Each part of the rows has its own sums for the weight, the folded vectors and the bias.
  const int64_t chunks = blocks(rows, chunk_rows), parts = least<int64_t>(16, blocks(chunks, 16));
  const int64_t side_size = 4 * layer.quads * width, folded_at = outputs * width, bias_at = folded_at + 2 * side_size;
  const Scratch<Real> partials(parts, bias_at + outputs), per_edge(2, 4 * pattern.num_edges), d_own(1, 4 * rows);
  const Scratch<Real> spare(2 * threads, chunk_rows * 4 * width), d_sources(1, d.x ? 4 * pattern.num_columns : 0);
  const Scratch<Real> slopes(threads, chunk_rows * outputs);
  Real *const factors = per_edge[0], *const d_scores = per_edge[1];
  partials.clear();
#pragma omp parallel num_threads(threads) if (parts > 1)
  for (int64_t quad = 0; quad < layer.quads; ++quad) {
#pragma omp for schedule(dynamic)
    for (int64_t part = 0; part < parts; ++part) {
      Real *const sums = partials[part], *const aggregates = spare[2 * omp_get_thread_num()];
      for (int64_t chunk = chunks * part / parts; chunk < chunks * (part + 1) / parts; ++chunk) {
        const int64_t top = chunk * chunk_rows, bottom = least(rows, top + chunk_rows), count = bottom - top;
        // Only x's gradient needs those of the aggregates afterwards.
        Real* const d_aggregates =
            d.x ? static_cast<Real*>(d.aggregates) + top * 4 * width : spare[2 * omp_get_thread_num() + 1];
        Real* const slope = slopes[omp_get_thread_num()];
        differentiate_values(call.activation, result ? result + top * outputs : nullptr, grad + top * outputs, slope,
                             count * outputs);
        if (quad == 0) add_rows<Real>({slope, outputs}, count, outputs, sums + bias_at);
        Ahead ahead;
        ahead.add(grad + bottom * outputs, least(chunk_rows, rows - bottom) * outputs);
        if (result) ahead.add(result + bottom * outputs, least(chunk_rows, rows - bottom) * outputs);
        layer.aggregate(quad, top, bottom, factors, aggregates);
        for (int64_t head = 4 * quad; head < 4 * quad + 4; ++head) {
          const Stepped<Real> d_aggregate{d_aggregates + head % 4 * width, 4 * width};
          if (head >= layer.heads) {
            multiply<Real>({grad, 0, 0}, {layer.x, 0}, 0, {}, d_aggregate, count, width);  // zeros
            continue;
          }
          const Real* const own = slope + head * channels;
          Real* const d_matrix = sums + head * channels * width;
          multiply<Real>({own, outputs, 1}, {layer.matrix(head), width}, channels, {}, d_aggregate, count, width,
                         &ahead);
          multiply<Real>({own, 1, outputs}, {aggregates + head % 4 * width, 4 * width}, count, {d_matrix, width},
                         {d_matrix, width}, channels, width, &ahead);
        }
        layer.differentiate(quad, top, bottom, factors, d_aggregates, d_scores, d_own[0]);
        const int64_t begin = pattern.offsets[top], end = pattern.offsets[bottom];
        Real* const d_folded = sums + folded_at + 4 * quad * width;
        layer.template weighted<true>(begin, end, layer.sources(), d_scores + 4 * begin, d_folded);
        layer.template weighted<true>(top, bottom, layer.destinations(), d_own[0] + 4 * top, d_folded + side_size);
      }
    }
    if (!d.x) continue;
    const int64_t ranges = omp_get_num_threads(), sources = pattern.num_columns;
#pragma omp for schedule(static)
    for (int64_t range = 0; range < ranges; ++range) {
      differentiate_inputs(layer, quad, sources * range / ranges, sources * (range + 1) / ranges, factors,
                           static_cast<const Real*>(d.aggregates), d_scores, d_own[0], d_sources[0],
                           static_cast<Real*>(d.x));
    }
  }
  Real* const total = partials[0];
  add_rows<Real>({partials[1], partials.step()}, parts - 1, bias_at + outputs, total);
  unfold(layer, total, total + folded_at, d);
  __builtin_memcpy(d.bias, total + bias_at, outputs * sizeof(Real));
}

}  // namespace

void block_gat(Run run, const Pattern& pattern, const BlockGat& call, const void* bias) {
  with_real(run.dtype, [&](auto real) {
    forward_as(run.threads, pattern, call, static_cast<const decltype(real)*>(bias));
  });
}

void block_gat_backward(Run run, const Pattern& pattern, const BlockGat& call, const BlockGatBackward& gradients) {
  with_real(run.dtype, [&](auto real) { backward_as<decltype(real)>(run.threads, pattern, call, gradients); });
}

}  // namespace halograph::INSTRUCTION_SET
