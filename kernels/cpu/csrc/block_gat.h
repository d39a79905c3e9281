// The work that block_gat.cpp does along a chunk's edges. Heads go in fours, called quads.
#pragma once

#include "schedule.h"
#include "tile.h"

namespace halograph::INSTRUCTION_SET {

constexpr int64_t chunk_rows = 4 * tile_rows;
constexpr int64_t lookahead = 12;  // how many slots ahead a source's row is requested

// With `projected`, each head has `width` columns of x to itself and there is no weight. Otherwise all share them.
template <class Real, bool projected>
struct Layer {
  using V = Vector<Real>;
  using Quad = typename Packed<Real, 4>::type;
  static constexpr int step = lanes<Real>;

  Pattern pattern;
  int64_t heads, quads, channels, depth, width, outputs, stride;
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
        stride(projected ? outputs : width),
        slope(call.slope),
        kept_scale(call.mask.scale),
        x(static_cast<const Real*>(call.x)),
        weight(static_cast<const Real*>(call.weight)),
        att{static_cast<const Real*>(call.att_source), static_cast<const Real*>(call.att_destination)},
        all_scores(static_cast<Real*>(call.scores)),
        all_weights(static_cast<Real*>(call.weights)),
        padded(1, projected ? 0 : outputs * width),
        folded(2, 4 * quads * width) {
    padded.clear(), folded.clear();
    if constexpr (projected) {
      for (int side = 0; side < 2; ++side) __builtin_memcpy(folded[side], att[side], outputs * sizeof(Real));
      return;
    }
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
    return [x = x, columns = pattern.columns, step = stride](int64_t slot) { return x + columns[slot] * step; };
  }
  INLINE auto destinations() const {
    return [x = x, stride = stride](int64_t row) { return x + row * stride; };
  }

  // Where each head of a quad starts in a row of x. Those past the last head repeat it.
  struct Starts {
    int64_t of[4];
  };
  INLINE Starts starts(int64_t quad) const {
    Starts result;
    UNROLL for (int k = 0; k < 4; ++k) result.of[k] = projected ? least(4 * quad + k, heads - 1) * width : 0;
    return result;
  }

  // A weight that dropout has removed is stored negated, as the softmax's gradient still needs it.
  static INLINE Quad if_kept(Quad weights) { return weights < 0 ? Quad{} : weights; }

  void prefetch_sources(int64_t begin, int64_t end) const {
    for (int64_t slot = begin; slot < least(end, pattern.num_edges); ++slot) {
      prefetch(x + pattern.columns[slot] * stride, least<int64_t>(stride * sizeof(Real), 1024));
    }
  }

  INLINE void prefetch_after(int64_t row) const {
    const int64_t begin = pattern.offsets[row];
    prefetch_sources(begin + lookahead, least(pattern.offsets[row + 1], begin + 32) + lookahead);
  }

  // For the chunk from `top`. Short rows are quicker to fetch than to list.
  void add_sources(Ahead& ahead, int64_t top) const {
    const int64_t begin = pattern.offsets[top], end = pattern.offsets[least(top + chunk_rows, pattern.num_rows)];
    if (projected || stride * sizeof(Real) < 256) return;
    for (int64_t slot = begin; slot < end; ++slot) ahead.add(x + pattern.columns[slot] * stride, stride);
  }

  // out[i - begin, k] = row_of(i) . four[k]
  template <class RowOf>
  INLINE void dots(int64_t quad, int64_t begin, int64_t end, const RowOf& row_of, const Real* four, Real* out) const {
    constexpr int group = step < 4 ? 1 : step / 4, results = 4 * group / step;
    const int64_t width = this->width;
    const Starts start = starts(quad);
    for (; begin < end; begin += group, out += 4 * group) {
      const Real* rows[group];
      V sums[results][step];
      UNROLL for (int k = 0; k < group; ++k) rows[k] = row_of(least(begin + k, end - 1));
      UNROLL for (int k = 0; k < 4 * group; ++k) sums[k / step][k % step] = V{};
      for (int64_t at = 0; at < width; at += step) {
        UNROLL for (int k = 0; k < 4 * group; ++k) {
          sums[k / step][k % step] += load(rows[k / 4] + start.of[k % 4] + at) * load(four + k % 4 * width + at);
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
  INLINE void weighted(int64_t quad, int64_t begin, int64_t end, const RowOf& row_of, const Real* factors,
                       Real* four) const {
    const int64_t width = this->width;
    const Starts start = starts(quad);
    in_tiles<Real>(0, width, [&](int64_t first, auto count) __attribute__((always_inline)) {
      constexpr int size = decltype(count)::value;
      V sums[4][size];
      UNROLL for (int k = 0; k < 4 * size; ++k) sums[k / size][k % size] = V{};
      const Real* own = factors;
      for (int64_t index = begin; index < end; ++index, own += 4) {
        const Real* const row = row_of(index) + first;
        UNROLL for (int k = 0; k < 4 * size; ++k) {
          sums[k % 4][k / 4] += own[k % 4] * load(row + start.of[k % 4] + k / 4 * step);
        }
      }
      UNROLL for (int k = 0; k < 4 * size; ++k) {
        Real* const to = four + k / size * width + first + k % size * step;
        store(to, grows ? load(to) + sums[k / size][k % size] : sums[k / size][k % size]);
      }
    });
  }

  // Writes the weights after dropout, by slot.
  void find_factors(int64_t quad, int64_t top, int64_t bottom, Real* factors) const {
    const int64_t* const offsets = pattern.offsets;
    const Real* const weights = of_edges(all_weights, quad);
    for (int64_t at = 4 * offsets[top]; at < 4 * offsets[bottom]; at += 4) {
      write(factors + at, if_kept(read<Quad>(weights + at)) * kept_scale);
    }
  }

  // Writes [rows, 4, width]. `is_cold` says that the sources' rows have not been read just now.
  void aggregate(int64_t quad, int64_t top, int64_t bottom, const Real* factors, Real* aggregates, bool is_cold) const {
    const int64_t* const offsets = pattern.offsets;
    for (int64_t row = top; row < bottom; ++row, aggregates += 4 * width) {
      if (is_cold) prefetch_after(row);
      weighted<false>(quad, offsets[row], offsets[row + 1], sources(), factors + 4 * offsets[row], aggregates);
    }
  }

  // The softmax of each row's scores.
  void weigh(int64_t quad, int64_t top, int64_t bottom) const {
    const int64_t *const offsets = pattern.offsets, begin = offsets[top], end = offsets[bottom];
    Real *const scores = of_edges(all_scores, quad), *const weights = of_edges(all_weights, quad);
    Real own[4 * chunk_rows];
    dots(quad, top, bottom, destinations(), vectors(1, quad), own);
    for (int64_t slot = begin; slot < end; slot += 4) {
      prefetch_sources(slot + lookahead, slot + lookahead + 4);
      dots(quad, slot, least(slot + 4, end), sources(), vectors(0, quad), scores + 4 * slot);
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
      if (projected) prefetch_after(row);
      dots(quad, offsets[row], offsets[row + 1], sources(), d_aggregates, d_scores + 4 * offsets[row]);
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
  INLINE void spread(int64_t quad, int64_t begin, int64_t end, const TargetOf& target_of, const Real* factors,
                     const Real* four) const {
    const int64_t width = this->width;
    const Starts start = starts(quad);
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
          Real* const to = target + first + k * step;
          V sum{};
          UNROLL for (int head = 0; head < 4; ++head) {
            if (projected || head == 0) sum = load(to + start.of[head]);
            sum += own[head] * terms[head][k];
            if (projected || head == 3) store(to + start.of[head], sum);
          }
        }
      }
    });
  }

  // Adds a chunk's part to the gradient of x's rows from `low` up to `high`.
  void pass_back(int64_t quad, int64_t top, int64_t bottom, const Real* factors, const Real* d_aggregates,
                 const Real* d_scores, const Real* d_own, int64_t low, int64_t high, Real* d_x) const {
    const auto of_row = [=, stride = stride](int64_t row) {
      return low <= row && row < high ? d_x + row * stride : nullptr;
    };
    const auto of_slot = [=, columns = pattern.columns](int64_t slot) { return of_row(columns[slot]); };
    for (int64_t row = top; row < bottom; ++row, d_aggregates += 4 * width) {
      const int64_t begin = pattern.offsets[row], end = pattern.offsets[row + 1];
      const int64_t last_coming = least(least(end, begin + 32) + lookahead, pattern.num_edges);
      for (int64_t slot = begin + lookahead; slot < last_coming; ++slot) {
        if (const Real* coming = of_slot(slot)) prefetch(coming, least<int64_t>(stride * sizeof(Real), 1024));
      }
      spread(quad, begin, end, of_slot, factors, d_aggregates);
      spread(quad, begin, end, of_slot, d_scores, vectors(0, quad));
    }
    spread(quad, top, bottom, of_row, d_own, vectors(1, quad));
  }
};

}  // namespace halograph::INSTRUCTION_SET
