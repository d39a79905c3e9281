// Vectors of the instruction set being compiled, on the vector extension of GCC and Clang.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
// For loops over arrays that must live in registers.
#define UNROLL _Pragma("GCC unroll 16")

namespace halograph::INSTRUCTION_SET {

// The 64-byte build has no intrinsics of its own. So the tests can compile the same source for AVX2, on which the
// compiler does each operation in parts, and run it on a processor without AVX-512.
#if defined(WIDE_VECTORS)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
#define AVX2_VECTORS
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class Stored>
using RealOf = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

template <class Element, int count>
struct Packed {
  typedef Element type __attribute__((vector_size(count * sizeof(Element))));
};

template <class Real>
constexpr int lanes = vector_bytes / sizeof(Real);
template <class Real>
using Vector = typename Packed<Real, lanes<Real>>::type;
// What comparing two vectors gives: integers as wide as Real.
template <class Real>
using Flags = decltype(Vector<Real>{} < Vector<Real>{});
template <class Real>
using Words = typename Packed<uint32_t, lanes<Real>>::type;
template <class Real>
using Indices = typename Packed<int32_t, lanes<Real>>::type;

template <class T>
INLINE T least(T a, T b) {
  return b < a ? b : a;
}

INLINE int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

template <class To>
INLINE To read(const void* from) {
  To value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
INLINE void write(void* to, From value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class Real>
INLINE Vector<Real> splat(Real value) {
  return value - Vector<Real>{};
}

INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }
INLINE float widen(Bfloat16 x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  return read<float>(&bits);
}
INLINE float widen(Float16 x) {
#ifdef __AVX2__
  return _cvtsh_ss(x.bits);
#else
  const uint32_t exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
  const uint32_t bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float size = exponent ? read<float>(&bits) : fraction * 0x1p-24f;
  return x.bits & 0x8000 ? -size : size;
#endif
}

// Rounds to nearest, ties to even.
INLINE uint16_t half_bits(float x) {
  const uint32_t bits = read<uint32_t>(&x), sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
  if (size > 0x7F800000) return sign | 0x7E00;
  if (size >= 0x47800000) return sign | 0x7C00;
  if (size >= 0x38800000) return sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  // Subnormal: beside 0.5, a float's last place is the half's last place, so the addition does the rounding.
  const float shifted = read<float>(&size) + 0.5f;
  return sign | (read<uint32_t>(&shifted) & 0x7FF);
}

template <class Stored>
INLINE Vector<RealOf<Stored>> load(const Stored* from) {
  using V = Vector<RealOf<Stored>>;
  if constexpr (std::is_floating_point_v<Stored>) {
    return read<V>(from);
  } else {
#if defined(WIDE_VECTORS)
    static_assert(std::is_same_v<Stored, Bfloat16>);
    return (V)(__builtin_convertvector(read<typename Packed<uint16_t, lanes<float>>::type>(from), Words<float>) << 16);
#elif defined(AVX2_VECTORS)
    const __m128i halves = read<__m128i>(from);
    if constexpr (std::is_same_v<Stored, Float16>) return (V)_mm256_cvtph_ps(halves);
    return (V)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
#else
    return V{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
#endif
  }
}

template <class Stored>
INLINE void store(Stored* to, Vector<RealOf<Stored>> value) {
  if constexpr (std::is_floating_point_v<Stored>) {
    write(to, value);
  } else if constexpr (std::is_same_v<Stored, Bfloat16>) {
    const auto bits = (Words<float>)value;
    const Words<float> rounded = value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : Words<float>{} + 0x7FC0;
    write(to, __builtin_convertvector(rounded, typename Packed<uint16_t, lanes<float>>::type));
  } else {
#ifdef AVX2_VECTORS
    write(to, _mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int lane = 0; lane < lanes<float>; ++lane) to[lane].bits = half_bits(value[lane]);
#endif
  }
}

// For the end of an array, where only `count` elements may be left. The other lanes read as zeros.
template <class Real>
INLINE Vector<Real> load_some(const Real* from, int64_t count) {
  if (__builtin_expect(count >= lanes<Real>, 1)) return load(from);
  Real some[lanes<Real>] = {};
  __builtin_memcpy(some, from, count * sizeof(Real));
  return load(some);
}

template <class Real>
INLINE void store_some(Real* to, Vector<Real> value, int64_t count) {
  if (__builtin_expect(count >= lanes<Real>, 1)) return store(to, value);
  Real all[lanes<Real>];
  store(all, value);
  __builtin_memcpy(to, all, count * sizeof(Real));
}

template <class Real, int... places>
INLINE Vector<Real> shuffled(Vector<Real> a, Vector<Real> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, places...);
#else
  return __builtin_shuffle(a, b, Flags<Real>{places...});
#endif
}

// Every other lane of a and then of b, starting from `first`.
template <class Real, int first, int... lane>
INLINE Vector<Real> alternate(Vector<Real> a, Vector<Real> b, std::integer_sequence<int, lane...>) {
  return shuffled<Real, (2 * lane + first)...>(a, b);
}

template <class Real, int first>
INLINE Vector<Real> alternate(Vector<Real> a, Vector<Real> b) {
  return alternate<Real, first>(a, b, std::make_integer_sequence<int, lanes<Real>>{});
}

template <class Real>
INLINE void transpose_square(Vector<Real> (&rows)[lanes<Real>]) {
  constexpr int half = lanes<Real> / 2;
  UNROLL for (int done = 1; done <= half; done *= 2) {
    Vector<Real> next[2 * half];
    UNROLL for (int k = 0; k < half; ++k) {
      next[k] = alternate<Real, 0>(rows[2 * k], rows[2 * k + 1]);
      next[half + k] = alternate<Real, 1>(rows[2 * k], rows[2 * k + 1]);
    }
    UNROLL for (int k = 0; k < 2 * half; ++k) rows[k] = next[k];
  }
}

// to[column, row] = from[row, column], where a row of each starts every `from_step` and `to_step` elements.
template <class Real>
void transpose_matrix(const Real* from, int64_t from_step, int64_t rows, int64_t columns, Real* to, int64_t to_step) {
  constexpr int side = lanes<Real>;
  const int64_t whole_rows = rows / side * side, whole_columns = columns / side * side;
  for (int64_t top = 0; top < whole_rows; top += side) {
    for (int64_t left = 0; left < whole_columns; left += side) {
      Vector<Real> square[side];
      UNROLL for (int k = 0; k < side; ++k) square[k] = load(from + (top + k) * from_step + left);
      transpose_square<Real>(square);
      UNROLL for (int k = 0; k < side; ++k) store(to + (left + k) * to_step + top, square[k]);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column * to_step + row] = from[row * from_step + column];
    }
  }
}

template <class F>
INLINE bool any(F flags) {
#ifdef AVX2_VECTORS
  return _mm256_movemask_epi8((__m256i)flags) != 0;
#else
  const auto parts = (Packed<uint64_t, vector_bytes / 8>::type)flags;
  uint64_t all = 0;
  UNROLL for (int part = 0; part < vector_bytes / 8; ++part) all |= parts[part];
  return all != 0;
#endif
}

// Lane l of the result is the sum of the lanes of parts[l].
template <class Real>
INLINE Vector<Real> sum_each(const Vector<Real> (&parts)[lanes<Real>]) {
#ifdef AVX2_VECTORS
  if constexpr (std::is_same_v<Real, float>) {
    const auto pairs = [](__m256 a, __m256 b) { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD); };
    const __m256 low = pairs(pairs(parts[0], parts[1]), pairs(parts[2], parts[3]));
    const __m256 high = pairs(pairs(parts[4], parts[5]), pairs(parts[6], parts[7]));
    return _mm256_blend_ps(low, high, 0xF0) + _mm256_permute2f128_ps(low, high, 0x21);
  } else {
    const __m256d low = _mm256_hadd_pd(parts[0], parts[1]), high = _mm256_hadd_pd(parts[2], parts[3]);
    return _mm256_blend_pd(low, high, 0xC) + _mm256_permute2f128_pd(low, high, 0x21);
  }
#else
  Vector<Real> sums[lanes<Real>];
  UNROLL for (int part = 0; part < lanes<Real>; ++part) sums[part] = parts[part];
  UNROLL for (int pair = 0; pair < lanes<Real> - 1; ++pair) {  // a queue: each pair's sums go to its end
    const Vector<Real> a = sums[2 * pair % lanes<Real>], b = sums[(2 * pair + 1) % lanes<Real>];
    sums[pair] = alternate<Real, 0>(a, b) + alternate<Real, 1>(a, b);
  }
  return sums[lanes<Real> - 2];
#endif
}

template <class Real>
INLINE Real sum_of(Vector<Real> x) {
#ifdef AVX2_VECTORS
  if constexpr (std::is_same_v<Real, float>) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
  }
#endif
  Real parts[lanes<Real>];
  write(parts, x);
  UNROLL for (int half = lanes<Real> / 2; half > 0; half /= 2) {
    UNROLL for (int lane = 0; lane < half; ++lane) parts[lane] += parts[lane + half];
  }
  return parts[0];
}

template <class Real>
INLINE Real largest_of(Vector<Real> x) {
#ifdef AVX2_VECTORS
  if constexpr (std::is_same_v<Real, float>) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
  }
#endif
  Real largest = x[0];
  UNROLL for (int lane = 1; lane < lanes<Real>; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

template <class Real>
INLINE Vector<Real> magnitude(Vector<Real> x) {
  return (Vector<Real>)((Flags<Real>)x & ~(Flags<Real>)splat(Real(-0.0)));
}

// Writes `count` vectors. Lane l of vector k is rows[l][k].
template <class Real>
INLINE void transpose_rows(const Real* const (&rows)[lanes<Real>], int64_t count, Real* out) {
  int64_t at = 0;
#ifdef AVX2_VECTORS
  if constexpr (std::is_same_v<Real, float>) {
    for (; at + 4 <= count; at += 4) {
      const auto pair = [&](int row) { return _mm256_loadu2_m128(rows[row + 4] + at, rows[row] + at); };
      const __m256 a = pair(0), b = pair(1), c = pair(2), d = pair(3);
      const __m256 ab_low = _mm256_unpacklo_ps(a, b), ab_high = _mm256_unpackhi_ps(a, b);
      const __m256 cd_low = _mm256_unpacklo_ps(c, d), cd_high = _mm256_unpackhi_ps(c, d);
      write(out + 8 * at, _mm256_shuffle_ps(ab_low, cd_low, 0x44));
      write(out + 8 * at + 8, _mm256_shuffle_ps(ab_low, cd_low, 0xEE));
      write(out + 8 * at + 16, _mm256_shuffle_ps(ab_high, cd_high, 0x44));
      write(out + 8 * at + 24, _mm256_shuffle_ps(ab_high, cd_high, 0xEE));
    }
  }
#endif
  for (; at < count; ++at) {
    Vector<Real> column{};
    UNROLL for (int lane = 0; lane < lanes<Real>; ++lane) column[lane] = rows[lane][at];
    write(out + at * lanes<Real>, column);
  }
}

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }

template <class Real, int term, int last>
INLINE Vector<Real> exp_series(Vector<Real> x) {
  constexpr Real coefficient = inverse_factorial(term);
  if constexpr (term == last) return splat(coefficient);
  else return coefficient + x * exp_series<Real, term + 1, last>(x);
}

// e^x for x up to about 80, within two units in the last place, as 2^n e^r with |r| <= ln(2) / 2.
// Results so small that their products would be subnormal, and so slow on some CPUs, are 0. NaN stays NaN.
// With `less_one` it is e^x - 1, and as exact near 0.
template <class Real, bool less_one = false>
INLINE Vector<Real> exp(Vector<Real> x) {
  constexpr bool single = std::is_same_v<Real, float>;
  constexpr Real floor = single ? -64 : -600;
  constexpr Real rounder = single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;  // leaves n + bias in the low bits of a sum
  constexpr Real ln2_high = single ? 0x1.62ep-1 : 0x1.62e42feep-1;      // short, so that n * ln2_high is exact
  constexpr Real ln2_low = single ? 0x1.0bfbe8e7bcd5ep-15 : 0x1.a39ef35793c76p-33;
  using Bits = typename Packed<std::conditional_t<single, uint32_t, uint64_t>, lanes<Real>>::type;
  const Vector<Real> shifted = x * Real(1.4426950408889634) + rounder, n = shifted - rounder;
  const Vector<Real> r = x - n * ln2_high - n * ln2_low;
  const auto power = (Vector<Real>)((Bits)shifted << (single ? 23 : 52));
  if constexpr (less_one) {
    return x < floor ? splat(Real(-1)) : r * exp_series<Real, 1, single ? 7 : 13>(r) * power + (power - 1);
  }
  const Vector<Real> result = exp_series<Real, 0, single ? 7 : 13>(r) * power;
  return x < floor ? Vector<Real>{} : result;
}

INLINE float log(float x) { return __builtin_logf(x); }
INLINE double log(double x) { return __builtin_log(x); }

// Equals `draw` in kernels/hashing.py, for one word or a vector of them.
template <class Word>
INLINE Word draw(Word first, Word second, Word counter) {
  Word x = first + counter * 0x9E3779B9u;
  x = (x ^ x >> 17) * 0xED5AD4BBu ^ second;
  x = (x ^ x >> 11) * 0xAC4C1B51u;
  x = (x ^ x >> 15) * 0x31848BABu;
  return x >> 8;
}

// Which lanes dropout keeps.
template <class Real>
INLINE Flags<Real> kept(Words<Real> first, Words<Real> second, Words<Real> counter, int32_t threshold) {
  return __builtin_convertvector((Indices<Real>)draw(first, second, counter) >= threshold, Flags<Real>);
}

template <class Real>
INLINE Indices<Real> lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Indices<Real>>(numbers);
}

// GCC takes a function that only prefetches for one without effect, and drops its calls. The empty statement is one.
INLINE void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

INLINE void prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) prefetch_line(static_cast<const char*>(start) + at);
}

// Calls body with a value of the C++ type that stores dtype.
template <class Body>
void with_dtype(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::float32: return body(float{});
    case Dtype::float64: return body(double{});
    case Dtype::bfloat16: return body(Bfloat16{});
#ifdef WIDE_VECTORS
    case Dtype::float16: __builtin_trap();  // its conversions need intrinsics, so module.cpp leaves it to AVX2
#else
    case Dtype::float16: return body(Float16{});
#endif
  }
}

// The same for the kernels that take only float32 and float64.
template <class Body>
void with_real(Dtype dtype, Body body) {
  dtype == Dtype::float64 ? body(double{}) : body(float{});
}

}  // namespace halograph::INSTRUCTION_SET
