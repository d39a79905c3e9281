// The innermost part of a dense product: a tile of the result, held in registers.
#pragma once

#include "vector.h"

namespace halograph::INSTRUCTION_SET {

// A tile is 6 rows of 2 vectors, which takes 12 of AVX2's 16 registers, or with AVX-512's 32 up to twice as wide.
constexpr int tile_rows = 6;
constexpr int widest_tile = vector_bytes > 32 ? 4 : 2;

template <class Real>
struct Strided {
  const Real* data;
  int64_t row_step, depth_step;
};

template <class T>
struct Stepped {
  T* data;
  int64_t step;  // from one row to the next
};

// Memory that the next chunk of rows will need. Tiles request it bit by bit, so that it arrives while they compute.
class Ahead {
 public:
  static constexpr int64_t step_bytes = 32;  // for each step of a tile, which is about what memory can deliver

  // Whatever is added beyond the capacity is left out.
  template <class T>
  INLINE void add(const T* start, int64_t count) {
    if (count_ == capacity || count == 0) return;
    ranges_[count_++] = {reinterpret_cast<uintptr_t>(start), blocks(count * sizeof(T), step_bytes)};
  }

  struct Range {
    uintptr_t start;
    int64_t steps;
  };

  INLINE bool is_done() const { return current_ == count_; }

  // What to request in the next steps, of which there are at most so many.
  INLINE Range take(int64_t most) {
    Range& range = ranges_[current_];
    const Range taken{range.start, least(most, range.steps)};
    range = {range.start + taken.steps * step_bytes, range.steps - taken.steps};
    current_ += range.steps == 0;
    return taken;
  }

 private:
  static constexpr int capacity = 320;
  Range ranges_[capacity];
  int count_ = 0, current_ = 0;
};

// out[rows, vectors] = start + left[rows, depth] @ right[depth, vectors]. A `start` with a step of 0 is a bias, and
// one without data is zero. Rows past the last repeat it.
template <int vectors, bool fetches, class Real>
INLINE void multiply_tile(Strided<Real> left, Stepped<const Real> right, int64_t depth, Stepped<const Real> start,
                          Stepped<Real> out, int rows, Ahead* ahead) {
  constexpr int step = lanes<Real>;
  Vector<Real> sums[tile_rows][vectors];
  const Real* from[tile_rows];
  UNROLL for (int row = 0; row < tile_rows; ++row) {
    const int64_t real_row = least(row, rows - 1);
    from[row] = left.data + real_row * left.row_step;
    UNROLL for (int k = 0; k < vectors; ++k) {
      sums[row][k] = start.data ? load(start.data + real_row * start.step + k * step) : Vector<Real>{};
    }
  }
  int64_t at = 0;
  const auto advance = [&]() __attribute__((always_inline)) {
    Vector<Real> terms[vectors];
    UNROLL for (int k = 0; k < vectors; ++k) terms[k] = load(right.data + k * step);
    UNROLL for (int row = 0; row < tile_rows; ++row) {
      UNROLL for (int k = 0; k < vectors; ++k) sums[row][k] += from[row][at] * terms[k];
    }
    right.data += right.step, at += left.depth_step;
  };
  while (fetches && depth > 0 && !ahead->is_done()) {
    auto [coming, steps] = ahead->take(depth);
    for (depth -= steps; steps > 0; --steps, coming += Ahead::step_bytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(coming), 0, 2);
      advance();
    }
  }
  _Pragma("GCC unroll 4") for (; depth > 0; --depth) advance();
  UNROLL for (int row = 0; row < tile_rows; ++row) {
    if (row >= rows) break;
    UNROLL for (int k = 0; k < vectors; ++k) store(out.data + row * out.step + k * step, sums[row][k]);
  }
}

// The same for any number of rows.
template <int vectors, class Real>
void multiply_panel(Strided<Real> left, Stepped<const Real> right, int64_t depth, Stepped<const Real> start,
                    Stepped<Real> out, int64_t rows, Ahead* ahead = nullptr) {
  for (int64_t row = 0; row < rows; row += tile_rows) {
    const Strided<Real> own{left.data + row * left.row_step, left.row_step, left.depth_step};
    const Stepped<const Real> from{start.data ? start.data + row * start.step : nullptr, start.step};
    const Stepped<Real> to{out.data + row * out.step, out.step};
    const int count = static_cast<int>(least<int64_t>(tile_rows, rows - row));
    if (ahead && !ahead->is_done()) {
      multiply_tile<vectors, true>(own, right, depth, from, to, count, ahead);
    } else {
      multiply_tile<vectors, false>(own, right, depth, from, to, count, nullptr);
    }
  }
}

// Calls body(first column, vectors) for tiles that cover the columns from `first` up to `end`, in whole vectors.
template <class Real, int vectors = widest_tile, class Body>
INLINE void in_tiles(int64_t first, int64_t end, const Body& body) {
  for (; first + vectors * lanes<Real> <= end; first += vectors * lanes<Real>) {
    body(first, std::integral_constant<int, vectors>{});
  }
  if constexpr (vectors > 1) in_tiles<Real, vectors / 2>(first, end, body);
}

// The same for any `width` in whole vectors, and operands that are in the cache.
template <class Real>
void multiply(Strided<Real> left, Stepped<const Real> right, int64_t depth, Stepped<const Real> start,
              Stepped<Real> out, int64_t rows, int64_t width, Ahead* ahead = nullptr) {
  in_tiles<Real>(0, width, [&](int64_t at, auto vectors) {
    multiply_panel<decltype(vectors)::value, Real>(left, {right.data + at, right.step}, depth,
                                                   {start.data ? start.data + at : nullptr, start.step},
                                                   {out.data + at, out.step}, rows, ahead);
  });
}

// total[width] grows by the sum of the rows. The width is in whole vectors.
template <class Real>
void add_rows(Stepped<const Real> x, int64_t rows, int64_t width, Real* total) {
  in_tiles<Real>(0, width, [&](int64_t first, auto count) {
    constexpr int vectors = decltype(count)::value;
    Vector<Real> sums[vectors] = {};
    for (int64_t row = 0; row < rows; ++row) {
      UNROLL for (int k = 0; k < vectors; ++k) sums[k] += load(x.data + row * x.step + first + k * lanes<Real>);
    }
    Real* const to = total + first;
    UNROLL for (int k = 0; k < vectors; ++k) store(to + k * lanes<Real>, load(to + k * lanes<Real>) + sums[k]);
  });
}

}  // namespace halograph::INSTRUCTION_SET
