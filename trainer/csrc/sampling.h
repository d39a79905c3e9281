// What the plain and the typed sampler share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>

namespace nb = nanobind;

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr uint64_t kGoldenGamma = 0x9e3779b97f4a7c15ULL;
constexpr int64_t kPrefetchDistance = 16;
constexpr int64_t kMostWords = 256;  // of the bitmap of chosen edges, which is on the stack

// The output function of SplitMix64.
inline uint64_t mix(uint64_t z) {
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31);
}

// Advances `state`, and returns a number from 0 to `last`.
inline int64_t draw(uint64_t& state, int64_t last) {
  state += kGoldenGamma;
  return static_cast<int64_t>((static_cast<unsigned __int128>(mix(state)) * (last + 1)) >> 64);
}

// Floyd's algorithm: `count` distinct edges of [first, first + degree), uniformly, left in ascending order.
inline void choose(int64_t first, int64_t degree, int64_t count, uint64_t state, int64_t* chosen) {
  // A bitmap gives the same edges as the sorted list below, and sooner unless most of its words stay empty.
  if (const int64_t words = (degree + 63) / 64; words <= std::min(kMostWords, 4 * count)) {
    uint64_t is_chosen[kMostWords];
    std::fill_n(is_chosen, words, 0);
    for (int64_t last = degree - count; last < degree; ++last) {
      const int64_t drawn = draw(state, last), edge = is_chosen[drawn >> 6] >> (drawn & 63) & 1 ? last : drawn;
      is_chosen[edge >> 6] |= uint64_t{1} << (edge & 63);
    }
    for (int64_t word = 0; word < words; ++word)
      for (uint64_t bits = is_chosen[word]; bits; bits &= bits - 1)
        *chosen++ = first + 64 * word + __builtin_ctzll(bits);
    return;
  }
  for (int64_t held = 0; held < count; ++held) {
    const int64_t last = degree - count + held, edge = first + draw(state, last);
    int64_t* place = std::lower_bound(chosen, chosen + held, edge);
    if (place != chosen + held && *place == edge) {
      chosen[held] = first + last;  // above all that are held
    } else {
      std::copy_backward(place, chosen + held, chosen + held + 1);
      *place = edge;
    }
  }
}

void define_typed_sampler(nb::module_& module);
