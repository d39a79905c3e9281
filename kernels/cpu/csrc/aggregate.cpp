// Sparse products, minimum and maximum. A row's channels are cut into tiles that fit the registers.
#include "schedule.h"

namespace halograph::INSTRUCTION_SET {
namespace {

// How many slots ahead a source's row is requested: about one trip to memory.
constexpr int64_t lookahead = 12;

// `count` vectors of channels. Where the width is no multiple of the vector's, the last vector is moved back to end
// with the row, so it computes some channels twice, with equal results, and nothing needs a mask.
template <int vectors, int lane_count>
struct Tile {
  static constexpr int count = vectors;
  int64_t first, last;
  INLINE int64_t at(int vector) const { return vector == count - 1 ? last : first + vector * lane_count; }
};

template <int most, int lane_count, class Body>
INLINE void last_tile(int64_t first, int64_t width, const Body& body) {
  if (width - first > (most - 1) * lane_count) body(Tile<most, lane_count>{first, width - lane_count});
  else if constexpr (most > 1) last_tile<most - 1, lane_count>(first, width, body);
}

template <int most, int lane_count, class Body>
INLINE void for_tiles(int64_t width, const Body& body) {
  for (int64_t first = 0; first < width; first += most * lane_count) {
    last_tile<most, lane_count>(first, least(width, first + most * lane_count), body);
  }
}

// The columns as seen `lookahead` slots early, except in the last rows, where that would read past their end.
INLINE const int32_t* coming_columns(const Pattern& pattern, int64_t end) {
  return pattern.columns + (end + lookahead <= pattern.num_edges ? lookahead : 0);
}

template <class Stored, class T>
INLINE void prefetch_tile(const Stored* row, T tile) {
  constexpr int per_line = 64 / (lanes<RealOf<Stored>> * sizeof(Stored));
  UNROLL for (int vector = 0; vector < T::count; vector += per_line) prefetch_line(row + tile.at(vector));
}

template <class Stored>
struct Product {
  using Real = RealOf<Stored>;
  using V = Vector<Real>;
  static constexpr int tile_vectors = 8;  // enough sums for two multiply-adds a cycle, of four cycles each

  Pattern pattern;
  int64_t width;
  const Stored* x;
  const Real *values, *row_scale, *column_scale, *diagonal, *bias;
  Stored* out;

  template <class T, class Weight>
  INLINE void add_weighted(int64_t begin, int64_t end, T tile, V* sums, const Weight& weight_of) const {
    const int32_t *columns = pattern.columns, *coming = coming_columns(pattern, end);
    const Stored* const start = x + tile.first;
    const T within{0, tile.last - tile.first};
    for (int64_t slot = begin; slot < end; ++slot) {
      prefetch_tile(start + coming[slot] * width, within);
      const Stored* source = start + columns[slot] * width;
      const Real weight = weight_of(slot, columns[slot]);
      UNROLL for (int k = 0; k < T::count; ++k) sums[k] += weight * load(source + within.at(k));
    }
  }

  // An edge takes only a few cycles, so each kind of weight has a loop of its own.
  template <class T>
  INLINE void add_slots(int64_t begin, int64_t end, T tile, V* sums) const {
    if (values) {
      add_weighted(begin, end, tile, sums, [&](int64_t slot, int64_t column) {
        return column_scale ? values[slot] * column_scale[column] : values[slot];
      });
    } else if (column_scale) {
      add_weighted(begin, end, tile, sums, [&](int64_t, int64_t column) { return column_scale[column]; });
    } else {
      add_weighted(begin, end, tile, sums, [](int64_t, int64_t) { return Real(1); });
    }
  }

  template <class T>
  INLINE void write_tile(int64_t row, T tile, V* sums) const {
    if (row_scale) {
      UNROLL for (int k = 0; k < T::count; ++k) sums[k] *= row_scale[row];
    }
    if (diagonal && row < pattern.num_columns) {
      UNROLL for (int k = 0; k < T::count; ++k) sums[k] += diagonal[row] * load(x + row * width + tile.at(k));
    }
    if (bias) {
      UNROLL for (int k = 0; k < T::count; ++k) sums[k] += load(bias + tile.at(k));
    }
    Stored* const target = out + row * width;
    UNROLL for (int k = 0; k < T::count; ++k) store(target + tile.at(k), sums[k]);
  }

  // Without a state, writes the finished row.
  void piece(int64_t, int64_t row, int64_t begin, int64_t end, Real* state) const {
    for_tiles<tile_vectors, lanes<Real>>(width, [&](auto tile) __attribute__((always_inline)) {
      V sums[tile.count];
      UNROLL for (int k = 0; k < tile.count; ++k) sums[k] = V{};
      add_slots(begin, end, tile, sums);
      if (!state) return write_tile(row, tile, sums);
      UNROLL for (int k = 0; k < tile.count; ++k) store(state + tile.at(k), sums[k]);
    });
  }

  INLINE void light(int64_t task, int64_t row, Real*) const {
    piece(task, row, pattern.offsets[row], pattern.offsets[row + 1], nullptr);
  }

  void merge(Real* state, const Real* later) const {
    for (int64_t channel = 0; channel < width; ++channel) state[channel] += later[channel];
  }

  void finish(int64_t row, const Real* state) const {
    for_tiles<1, lanes<Real>>(width, [&](auto tile) {
      V sum = load(state + tile.at(0));
      write_tile(row, tile, &sum);
    });
  }
};

// The state is `width` best values, then `width` winners, each in the bits of a real.
template <class Stored, bool largest>
struct Best {
  using Real = RealOf<Stored>;
  using V = Vector<Real>;
  using Winners = Flags<Real>;
  static constexpr int tile_vectors = 4;  // each needs two of the sixteen registers, and the comparison some more

  Pattern pattern;
  int64_t width;
  const Stored* x;
  Stored* out;
  int32_t* winners;

  static INLINE Winners beats(V challenger, V best) { return largest ? challenger > best : challenger < best; }
  static INLINE Winners beats_or_is_nan(V challenger, V best) {
    return beats(challenger, best) | ((challenger != challenger) & (best == best));
  }

  // Returns whether there may be a NaN, which the quick comparison passes over.
  template <bool exact, class T>
  INLINE bool scan(int64_t begin, int64_t end, T tile, V* best, Winners* winner) const {
    V total{};
    UNROLL for (int k = 0; k < T::count; ++k) {
      best[k] = load(x + pattern.columns[begin] * width + tile.at(k));
      winner[k] = Winners{} + pattern.columns[begin];
    }
    const int32_t* coming = coming_columns(pattern, end);
    prefetch_tile(x + coming[begin] * width, tile);
    for (int64_t slot = begin + 1; slot < end; ++slot) {
      prefetch_tile(x + coming[slot] * width, tile);
      const int32_t column = pattern.columns[slot];
      V sum{};
      UNROLL for (int k = 0; k < T::count; ++k) {
        const V value = load(x + column * width + tile.at(k));
        const Winners wins = exact ? beats_or_is_nan(value, best[k]) : beats(value, best[k]);
        best[k] = wins ? value : best[k];
        winner[k] = wins ? Winners{} + column : winner[k];
        sum = k == 0 ? value : sum + value;
      }
      total += sum;
    }
    return any(total != total);
  }

  __attribute__((noinline)) void scan_exactly(int64_t begin, int64_t end, int64_t at, V* best, Winners* winner) const {
    scan<true>(begin, end, Tile<1, lanes<Real>>{at, at}, best, winner);
  }

  // Calls emit(channel, best, winner) for each vector of channels.
  template <class Emit>
  INLINE void reduce(int64_t begin, int64_t end, const Emit& emit) const {
    for_tiles<tile_vectors, lanes<Real>>(width, [&](auto tile) __attribute__((always_inline)) {
      V best[tile.count];
      Winners winner[tile.count];
      if (!scan<false>(begin, end, tile, best, winner)) {
        UNROLL for (int k = 0; k < tile.count; ++k) emit(tile.at(k), best[k], winner[k]);
        return;
      }
      for (int k = 0; k < tile.count; ++k) {
        V value;
        Winners column;
        scan_exactly(begin, end, tile.at(k), &value, &column);
        emit(tile.at(k), value, column);
      }
    });
  }

  INLINE void write_vector(int64_t at, V best, Winners winner) const {
    store(out + at, best);
    write(winners + at, __builtin_convertvector(winner, Indices<Real>));
  }

  INLINE void light(int64_t, int64_t row, Real*) const {
    const int64_t begin = pattern.offsets[row], end = pattern.offsets[row + 1];
    if (begin == end) {
      for_tiles<1, lanes<Real>>(width, [&](auto tile) { write_vector(row * width + tile.at(0), V{}, Winners{} - 1); });
    } else {
      reduce(begin, end, [&](int64_t at, V best, Winners winner) { write_vector(row * width + at, best, winner); });
    }
  }

  void piece(int64_t, int64_t, int64_t begin, int64_t end, Real* state) const {
    reduce(begin, end, [&](int64_t at, V best, Winners winner) {
      store(state + at, best);
      write(state + width + at, winner);
    });
  }

  void merge(Real* state, const Real* later) const {
    for_tiles<1, lanes<Real>>(width, [&](auto tile) {
      const int64_t at = tile.at(0);
      const Winners wins = beats_or_is_nan(load(later + at), load(state + at));
      store(state + at, wins ? load(later + at) : load(state + at));
      write(state + width + at, wins ? read<Winners>(later + width + at) : read<Winners>(state + width + at));
    });
  }

  void finish(int64_t row, const Real* state) const {
    for_tiles<1, lanes<Real>>(width, [&](auto tile) {
      write_vector(row * width + tile.at(0), load(state + tile.at(0)), read<Winners>(state + width + tile.at(0)));
    });
  }
};

template <class Stored>
struct Matches {
  using Real = RealOf<Stored>;
  using V = Vector<Real>;
  static constexpr int tile_vectors = 4;

  Pattern pattern;
  int64_t width;
  const Stored *own, *other;
  const Real* weights;
  Real* out;

  void piece(int64_t, int64_t row, int64_t begin, int64_t end, Real* state) const {
    const int32_t* coming = coming_columns(pattern, end);
    for_tiles<tile_vectors, lanes<Real>>(width, [&](auto tile) __attribute__((always_inline)) {
      V wanted[tile.count], sums[tile.count];
      UNROLL for (int k = 0; k < tile.count; ++k) wanted[k] = load(own + row * width + tile.at(k)), sums[k] = V{};
      for (int64_t slot = begin; slot < end; ++slot) {
        prefetch_tile(other + coming[slot] * width, tile);
        if (weights) prefetch_tile(weights + coming[slot] * width, tile);
        const int64_t start = pattern.columns[slot] * width;
        UNROLL for (int k = 0; k < tile.count; ++k) {
          const V weight = weights ? load(weights + start + tile.at(k)) : splat(Real(1));
          sums[k] += load(other + start + tile.at(k)) == wanted[k] ? weight : V{};
        }
      }
      UNROLL for (int k = 0; k < tile.count; ++k) store(state + tile.at(k), sums[k]);
    });
  }

  void light(int64_t task, int64_t row, Real*) const {
    piece(task, row, pattern.offsets[row], pattern.offsets[row + 1], out + row * width);
  }

  void merge(Real* state, const Real* later) const {
    for (int64_t channel = 0; channel < width; ++channel) state[channel] += later[channel];
  }

  void finish(int64_t row, const Real* state) const { __builtin_memcpy(out + row * width, state, width * sizeof(Real)); }
};

template <class Stored>
void edge_dot_as(int threads, const Pattern& pattern, const EdgeDot& call) {
  using Real = RealOf<Stored>;
  const auto *by_row = static_cast<const Stored*>(call.by_row), *by_column = static_cast<const Stored*>(call.by_column);
  const int64_t width = call.width;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (pattern.num_tasks > 1)
  for (int64_t index = 0; index < pattern.num_tasks; ++index) {
    const Task task = pattern.tasks[index];
    int64_t row = task.first_row;
    for (int64_t slot = task.first_slot; slot < task.end_slot; ++slot) {
      while (pattern.offsets[row + 1] <= slot) ++row;
      const int64_t coming = pattern.columns[least(slot + lookahead, pattern.num_edges - 1)];
      prefetch(by_column + coming * width, least<int64_t>(width * sizeof(Stored), 512));
      const Stored *left = by_row + row * width, *right = by_column + pattern.columns[slot] * width;
      Vector<Real> sum{};
      for (int64_t at = 0; at < width; at += lanes<Real>) sum += load(left + at) * load(right + at);
      static_cast<Real*>(call.out)[slot] = sum_of<Real>(sum);
    }
  }
}

// One addition for each element of the gradient, rather than for each edge and channel. Threads own channels, and
// each goes through the rows in order, so no two write to one place and the sums' order is fixed.
template <class Stored>
void extreme_backward_as(int threads, const Pattern& pattern, const ExtremeBackward& call) {
  using Real = RealOf<Stored>;
  constexpr int64_t line = 64 / sizeof(Real);
  const int64_t width = call.width, lines = (width + line - 1) / line, parts = least<int64_t>(threads, lines);
  const auto* grad = static_cast<const Stored*>(call.grad);
  const int32_t* winners = call.winners;
  auto* out = static_cast<Real*>(call.out);
#pragma omp parallel num_threads(threads) if ((pattern.num_rows + pattern.num_columns) * width > parallel_elements)
  {
#pragma omp for schedule(static)
    for (int64_t at = 0; at < pattern.num_columns * width; ++at) out[at] = 0;
#pragma omp for schedule(static) nowait
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t first = lines * part / parts * line, end = least(width, lines * (part + 1) / parts * line);
      for (int64_t row = 0; row < pattern.num_rows; ++row) {
        const int64_t coming = least(row + 8, pattern.num_rows - 1) * width + first;
        prefetch(winners + coming, least<int64_t>(end - first, 128) * sizeof(int32_t));
        prefetch(grad + coming, least<int64_t>(end - first, 128) * sizeof(Stored));
        if (pattern.offsets[row] == pattern.offsets[row + 1]) continue;
        for (int64_t channel = first; channel < end; ++channel) {
          out[winners[row * width + channel] * width + channel] += widen(grad[row * width + channel]);
        }
      }
    }
  }
}

}  // namespace

void spmm(Run run, const Pattern& pattern, const Spmm& call) {
  with_dtype(run.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    const auto real = [](const void* array) { return static_cast<const Real*>(array); };
    const Product<Stored> kernel{pattern,             call.width,           static_cast<const Stored*>(call.x),
                                 real(call.values),   real(call.row_scale), real(call.column_scale),
                                 real(call.diagonal), real(call.bias),      static_cast<Stored*>(call.out)};
    run_rows<Real>(pattern, run.threads, call.width, kernel);
  });
}

void edge_dot(Run run, const Pattern& pattern, const EdgeDot& call) {
  with_dtype(run.dtype, [&](auto stored) { edge_dot_as<decltype(stored)>(run.threads, pattern, call); });
}

void extreme(Run run, const Pattern& pattern, const Extreme& call) {
  with_dtype(run.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const auto launch = [&](auto largest) {
      const Best<Stored, largest.value> kernel{pattern, call.width, static_cast<const Stored*>(call.x),
                                               static_cast<Stored*>(call.out), call.winners};
      run_rows<RealOf<Stored>>(pattern, run.threads, 2 * call.width, kernel);
    };
    call.largest ? launch(std::true_type{}) : launch(std::false_type{});
  });
}

void sum_matches(Run run, const Pattern& pattern, const SumMatches& call) {
  with_dtype(run.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    const auto *own = static_cast<const Stored*>(call.own), *other = static_cast<const Stored*>(call.other);
    const Matches<Stored> kernel{
        pattern, call.width, own, other, static_cast<const Real*>(call.weights), static_cast<Real*>(call.out)};
    run_rows<Real>(pattern, run.threads, call.width, kernel);
  });
}

void extreme_backward(Run run, const Pattern& pattern, const ExtremeBackward& call) {
  with_dtype(run.dtype, [&](auto stored) { extreme_backward_as<decltype(stored)>(run.threads, pattern, call); });
}

}  // namespace halograph::INSTRUCTION_SET
