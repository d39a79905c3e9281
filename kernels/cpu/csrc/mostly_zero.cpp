// A layer's two dense products for inputs that are mostly zeros, such as counts of words. They are stored like any
// other: finding the entries that count takes a small part of the time that multiplying all of them would.
// Every sum runs in the order of its terms, so no result depends on the threads.
#include "schedule.h"

namespace halograph::INSTRUCTION_SET {
namespace {

constexpr int word = 64;  // entries that are searched at once, so that there is one unpredictable branch for them all

// Bit i says whether x[i] is other than zero, as NaN is.
template <class Real>
INLINE uint64_t nonzero_bits(const Real* x) {
  uint64_t bits = 0;
#ifdef AVX2_VECTORS
  UNROLL for (int at = 0; at < word; at += lanes<Real>) {
    const auto flags = load(x + at) != 0;
    const int found = sizeof(Real) == 4 ? _mm256_movemask_ps((__m256)flags) : _mm256_movemask_pd((__m256d)flags);
    bits |= uint64_t(found) << at;
  }
#else
  for (int at = 0; at < word; ++at) bits |= uint64_t(x[at] != 0) << at;
#endif
  return bits;
}

// Lists the places from `begin` up to `end` where x is not zero, and returns their number.
template <class Real>
INLINE int64_t find_nonzero(const Real* x, int64_t begin, int64_t end, int64_t* places) {
  int64_t count = 0, at = begin;
  for (; at + word <= end; at += word) {
    for (uint64_t bits = nonzero_bits(x + at); bits; bits &= bits - 1) places[count++] = at + __builtin_ctzll(bits);
  }
  for (; at < end; ++at) {
    places[count] = at;
    count += x[at] != 0;
  }
  return count;
}

// Calls body(first column, vectors) over `width` columns, eight vectors at a time while there are so many.
template <class Real, class Body>
INLINE void in_strips(int64_t width, Body body) {
  int64_t at = 0;
  for (; at + 8 * lanes<Real> <= width; at += 8 * lanes<Real>) body(at, std::integral_constant<int, 8>{});
  for (; at + 2 * lanes<Real> <= width; at += 2 * lanes<Real>) body(at, std::integral_constant<int, 2>{});
  for (; at < width; at += lanes<Real>) body(at, std::integral_constant<int, 1>{});
}

template <class Real>
void project_as(int threads, const MostlyZero& call, const Real* weight, const Real* bias, Real* out) {
  const int64_t depth = call.depth, width = call.width;
  const Scratch<int64_t> lists(threads, depth);
#pragma omp parallel for num_threads(threads) schedule(dynamic, 64) if (call.rows * depth > parallel_elements)
  for (int64_t row = 0; row < call.rows; ++row) {
    const Real* const x = static_cast<const Real*>(call.x) + row * depth;
    int64_t* const places = lists[omp_get_thread_num()];
    const int64_t count = find_nonzero(x, 0, depth, places);
    in_strips<Real>(width, [&](int64_t first, auto size) {
      constexpr int vectors = decltype(size)::value;
      Vector<Real> sums[vectors];
      UNROLL for (int part = 0; part < vectors; ++part) sums[part] = load(bias + first + part * lanes<Real>);
      for (int64_t index = 0; index < count; ++index) {
        const Real value = x[places[index]], *from = weight + places[index] * width + first;
        UNROLL for (int part = 0; part < vectors; ++part) sums[part] += value * load(from + part * lanes<Real>);
      }
      Real* const to = out + row * width + first;
      UNROLL for (int part = 0; part < vectors; ++part) store(to + part * lanes<Real>, sums[part]);
    });
  }
}

// Each thread takes some of x's columns, and so some of the result's rows.
template <class Real>
void sum_outer_as(int threads, const MostlyZero& call, const Real* right, Real* out) {
  const int64_t depth = call.depth, width = call.width, share = (depth + threads * word - 1) / (threads * word) * word;
  const Scratch<int64_t> lists(threads, share);
#pragma omp parallel for num_threads(threads) schedule(static) if (call.rows * depth > parallel_elements)
  for (int64_t begin = 0; begin < depth; begin += share) {
    const int64_t end = least(depth, begin + share);
    int64_t* const places = lists[omp_get_thread_num()];
    __builtin_memset(out + begin * width, 0, (end - begin) * width * sizeof(Real));
    for (int64_t row = 0; row < call.rows; ++row) {
      const Real* const x = static_cast<const Real*>(call.x) + row * depth;
      const int64_t count = find_nonzero(x, begin, end, places);
      in_strips<Real>(width, [&](int64_t first, auto size) {
        constexpr int vectors = decltype(size)::value;
        Vector<Real> terms[vectors];
        const Real* const from = right + row * width + first;
        UNROLL for (int part = 0; part < vectors; ++part) terms[part] = load(from + part * lanes<Real>);
        for (int64_t index = 0; index < count; ++index) {
          const Real value = x[places[index]];
          Real* to = out + places[index] * width + first;
          UNROLL for (int part = 0; part < vectors; ++part, to += lanes<Real>) {
            store(to, load(to) + value * terms[part]);
          }
        }
      });
    }
  }
}

template <class Body>
void with_real(Dtype dtype, Body body) {
  dtype == Dtype::float64 ? body(double{}) : body(float{});
}

}  // namespace

void project_mostly_zero(Run run, const MostlyZero& call, const void* weight, const void* bias, void* out) {
  with_real(run.dtype, [&](auto real) {
    using Real = decltype(real);
    project_as(run.threads, call, static_cast<const Real*>(weight), static_cast<const Real*>(bias),
               static_cast<Real*>(out));
  });
}

void sum_outer_mostly_zero(Run run, const MostlyZero& call, const void* right, void* out) {
  with_real(run.dtype, [&](auto real) {
    using Real = decltype(real);
    sum_outer_as(run.threads, call, static_cast<const Real*>(right), static_cast<Real*>(out));
  });
}

}  // namespace halograph::INSTRUCTION_SET
