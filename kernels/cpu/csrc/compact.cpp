// A linear layer's product and its weight's gradient, for rows of features that are lists of entries or bits.
// Both go through the outputs in stripes, each transposed on its own, so that what the entries index stays in the cache
// however wide the rows are. The order of a sum depends neither on the stripes nor on the threads.
#include "schedule.h"

namespace halograph::INSTRUCTION_SET {
namespace {

constexpr int64_t stripe_bytes = 384 << 10;  // of what is indexed at random: it should stay in the second-level cache

template <class Real, int vectors, class Body>
void in_stripe(int64_t count, int64_t first, const Body& body) {
  if (count == vectors) body(first * lanes<Real>, std::integral_constant<int, vectors>{});
  else if constexpr (vectors > 1) in_stripe<Real, vectors / 2>(count, first, body);
}

// Calls body(first output, vectors) for stripes that cover the vectors from `first` up to `end`. Each has a power of
// two of them, and at most `most` and `limit`.
template <class Real, int limit, class Body>
void for_stripes(int64_t first, int64_t end, int64_t most, const Body& body) {
  for (int64_t count = limit; first < end; first += count) {
    while (count > 1 && count > least(most, end - first)) count /= 2;
    in_stripe<Real, limit>(count, first, body);
  }
}

template <class Real>
struct Product {
  using V = Vector<Real>;
  static constexpr int step = lanes<Real>;

  int64_t rows, depth, outputs;
  const Real *values, *scale;

  Product(const Compact& x, int64_t outputs)
      : rows(x.rows),
        depth(x.width),
        outputs(outputs),
        values(static_cast<const Real*>(x.values)),
        scale(static_cast<const Real*>(x.scale)) {}

  int64_t vectors() const { return blocks(outputs, step); }
  int64_t widest_stripe() const { return stripe_bytes / (depth * vector_bytes) + 1; }

  // The stripe [depth, size] of the weight, with zeros past its last output. The threads of a region share the work.
  void pack(const Real* weight, int64_t first, Real* stripe, int64_t size) const {
    constexpr int64_t part = 512;
#pragma omp for schedule(static)
    for (int64_t at = 0; at < depth; at += part) {
      const int64_t count = least(part, depth - at), present = least(size, outputs - first);
      if (present < size) __builtin_memset(stripe + at * size, 0, count * size * sizeof(Real));
      transpose_matrix(weight + first * depth + at, depth, present, count, stripe + at * size, size);
    }
  }

  INLINE void finish(int64_t row, int64_t at, V sum, const Real* bias, Real* out) const {
    if (scale) sum *= scale[row];
    if (bias) sum += load_some(bias + at, outputs - at);
    store_some(out + row * outputs + at, sum, outputs - at);
  }

  INLINE V scaled(const Real* grad, int64_t row, int64_t at) const {
    const V term = load_some(grad + row * outputs + at, outputs - at);
    return scale ? term * scale[row] : term;
  }

  // Calls body(first output, vectors, zeroed sums [depth, vectors], part) for each stripe, and writes out the sums.
  template <int limit, class Body>
  void sum_by_stripe(int threads, int64_t most, Real* out, const Body& body) const {
    const int64_t parts = least<int64_t>(threads, vectors());
    const Scratch<Real> all_sums(parts, depth * least<int64_t>(most, limit) * step);
#pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
    for (int64_t part = 0; part < parts; ++part) {
      Real* const sums = all_sums[part];
      const int64_t begin = vectors() * part / parts, end = vectors() * (part + 1) / parts;
      for_stripes<Real, limit>(begin, end, most, [&](int64_t first, auto count) {
        __builtin_memset(sums, 0, depth * count * vector_bytes);
        body(first, count, sums, part);
        const int64_t size = count * step;
        transpose_matrix(sums, size, depth, least(size, outputs - first), out + first * depth, depth);
      });
    }
  }
};

// Lists of entries.

template <class Real>
void project_lists(int threads, const Compact& x, const CompactProduct& call) {
  using V = Vector<Real>;
  constexpr int step = lanes<Real>;
  const Product<Real> shared(x, call.outputs);
  const auto *weight = static_cast<const Real*>(call.right), *bias = static_cast<const Real*>(call.bias);
  const int64_t most = least<int64_t>(shared.widest_stripe(), 8);
  const Scratch<Real> packed(1, x.width * most * step);
#pragma omp parallel num_threads(threads) if ((x.offsets[x.rows] + x.width) * call.outputs > 8 * parallel_elements)
  for_stripes<Real, 8>(0, shared.vectors(), most, [&](int64_t first, auto count) {
    constexpr int vectors = decltype(count)::value;
    const Product<Real> p = shared;
    const int32_t* const columns = x.columns;
    Real *const stripe = packed[0], *const out = static_cast<Real*>(call.out);
    p.pack(weight, first, stripe, vectors * step);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < p.rows; ++row) {
      V sums[vectors];
      UNROLL for (int k = 0; k < vectors; ++k) sums[k] = V{};
      for (int64_t slot = x.offsets[row], end = x.offsets[row + 1]; slot < end; ++slot) {
        const Real value = p.values ? p.values[slot] : 1, *from = stripe + int64_t{columns[slot]} * vectors * step;
        UNROLL for (int k = 0; k < vectors; ++k) sums[k] += value * load(from + k * step);
      }
      UNROLL for (int k = 0; k < vectors; ++k) p.finish(row, first + k * step, sums[k], bias, out);
    }
  });
}

template <class Real>
void sum_outer_lists(int threads, const Compact& x, const CompactProduct& call) {
  constexpr int step = lanes<Real>;
  const Product<Real> shared(x, call.outputs);
  const auto add_rows = [&](int64_t first, auto count, Real* sums, int64_t) {
    constexpr int vectors = decltype(count)::value;
    const Product<Real> p = shared;
    const int32_t* const columns = x.columns;
    const auto* const grad = static_cast<const Real*>(call.right);
    for (int64_t row = 0; row < p.rows; ++row) {
      prefetch(grad + least(row + 4, p.rows - 1) * p.outputs + first, vectors * vector_bytes);
      Vector<Real> terms[vectors];
      UNROLL for (int k = 0; k < vectors; ++k) terms[k] = p.scaled(grad, row, first + k * step);
      for (int64_t slot = x.offsets[row], end = x.offsets[row + 1]; slot < end; ++slot) {
        const Real value = p.values ? p.values[slot] : 1;
        Real* const to = sums + int64_t{columns[slot]} * vectors * step;
        UNROLL for (int k = 0; k < vectors; ++k) store(to + k * step, load(to + k * step) + value * terms[k]);
      }
    }
  };
  shared.template sum_by_stripe<8>(threads, shared.widest_stripe(), static_cast<Real*>(call.out), add_rows);
}

// Bits, by the method of the four Russians (Arlazarov, Dinic, Kronrod and Faradzev 1970). A word's 32 bits choose among
// 32 terms. Each four of those have a table of their 16 sums, so a word takes 8 additions. With stripes of 4 vectors
// the tables fit the first-level cache, which those of whole bytes would not.

constexpr int word_bits = 32, bit_vectors = 4;
constexpr int64_t table_size = 8 * 16 * bit_vectors;  // in vectors

// term(bit, vector) gives the terms.
template <class Real, int vectors, class Term>
INLINE void fill_tables(Real* tables, const Term& term) {
  for (int table = 0; table < 8; ++table) {
    for (int k = 0; k < vectors; ++k) {
      Vector<Real> sums[16];
      sums[0] = Vector<Real>{};
      UNROLL for (int bit = 0; bit < 4; ++bit) {
        const Vector<Real> next = term(4 * table + bit, k);
        UNROLL for (int low = 0; low < 1 << bit; ++low) sums[low + (1 << bit)] = low ? sums[low] + next : next;
      }
      UNROLL for (int at = 0; at < 16; ++at) store(tables + ((table * 16 + at) * vectors + k) * lanes<Real>, sums[at]);
    }
  }
}

// Adds to each of `count` rows of sums the terms that its word chooses.
template <class Real, int vectors>
void add_chosen(const Real* tables, const uint32_t* words, int64_t count, Real* sums) {
  constexpr int step = lanes<Real>;
  for (int64_t row = 0; row < count; ++row, sums += vectors * step) {
    const uint32_t word = words[row];
    Vector<Real> own[vectors];
    UNROLL for (int table = 0; table < 8; ++table) {
      const Real* from = tables + (word >> 4 * table & 15) * vectors * step;
      asm("" : "+r"(from));  // one address for all the loads, which then need no index
      UNROLL for (int k = 0; k < vectors; ++k) {
        const Vector<Real> term = load(from + (table * 16 * vectors + k) * step);
        own[k] = table ? own[k] + term : term;
      }
    }
    UNROLL for (int k = 0; k < vectors; ++k) store(sums + k * step, load(sums + k * step) + own[k]);
  }
}

// Of a row of bits, without those past its width.
template <class Word>
INLINE Word word_at(const Compact& x, int64_t row, int64_t index) {
  constexpr int size = 8 * sizeof(Word);
  const uint8_t* const from = x.bits + row * x.row_bytes + index * sizeof(Word);
  const int64_t left = x.width - index * size;
  if (left >= size) return read<Word>(from);
  Word word = 0;
  for (int64_t at = 0; 8 * at < left; ++at) word |= Word{from[at]} << 8 * at;
  return word & ((Word{1} << left) - 1);
}

template <class Real>
void project_bits(int threads, const Compact& x, const CompactProduct& call) {
  constexpr int step = lanes<Real>;
  const Product<Real> p(x, call.outputs);
  const auto *weight = static_cast<const Real*>(call.right), *bias = static_cast<const Real*>(call.bias);
  // Tables are made again for each part of the rows, whose sums should stay in the second-level cache.
  const int64_t words = blocks(x.width, word_bits), parts = blocks(blocks(x.rows, 1024), threads) * threads;
  const int64_t part_rows = blocks(x.rows, parts);
  const Scratch<uint32_t> by_word(words, x.rows);
  const Scratch<Real> packed(1, x.width * bit_vectors * step);
  const Scratch<Real> all_tables(threads, table_size * step), all_sums(threads, part_rows * bit_vectors * step);
#pragma omp parallel num_threads(threads) if (x.rows * words > parallel_elements / 8)
  {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t word = 0; word < words; ++word) by_word[word][row] = word_at<uint32_t>(x, row, word);
    }
    Real *const tables = all_tables[omp_get_thread_num()], *const sums = all_sums[omp_get_thread_num()];
    for_stripes<Real, bit_vectors>(0, p.vectors(), bit_vectors, [&](int64_t first, auto count) {
      constexpr int vectors = decltype(count)::value;
      p.pack(weight, first, packed[0], vectors * step);
#pragma omp for schedule(static)
      for (int64_t top = 0; top < x.rows; top += part_rows) {
        const int64_t rows = least(part_rows, x.rows - top);
        __builtin_memset(sums, 0, rows * vectors * vector_bytes);
        for (int64_t word = 0; word < words; ++word) {
          fill_tables<Real, vectors>(tables, [&](int bit, int k) {
            const int64_t column = word * word_bits + bit;
            return column < x.width ? load(packed[0] + (column * vectors + k) * step) : Vector<Real>{};
          });
          add_chosen<Real, vectors>(tables, by_word[word] + top, rows, sums);
        }
        for (int64_t row = 0; row < rows; ++row) {
          UNROLL for (int k = 0; k < vectors; ++k) {
            const Vector<Real> sum = load(sums + (row * vectors + k) * step);
            p.finish(top + row, first + k * step, sum, bias, static_cast<Real*>(call.out));
          }
        }
      }
    });
  }
}

// For the 32 rows from `top`, a word for each column. Each lane transposes a square of bits, by swapping quarters.
void words_of_columns(const Compact& x, int64_t top, uint32_t* out) {
  constexpr int side = lanes<float>;
  const int64_t words = blocks(x.width, word_bits), rows = least<int64_t>(word_bits, x.rows - top);
  for (int64_t first = 0; first < words; first += side) {
    const int64_t count = least<int64_t>(side, words - first);
    uint32_t squares[word_bits][side] = {};
    for (int64_t row = 0; row < rows; ++row) {
      for (int lane = 0; lane < count; ++lane) squares[row][lane] = word_at<uint32_t>(x, top + row, first + lane);
    }
    uint32_t mask = 0xFFFF;
    for (int span = 16; span > 0; span /= 2, mask ^= mask << span) {
      for (int row = 0; row < word_bits; row = (row + span + 1) & ~span) {
        const auto low = read<Words<float>>(squares[row]), high = read<Words<float>>(squares[row + span]);
        const Words<float> swapped = (low >> span ^ high) & mask;
        write(squares[row], low ^ swapped << span);
        write(squares[row + span], high ^ swapped);
      }
    }
    for (int lane = 0; lane < count; ++lane) {
      for (int bit = 0; bit < word_bits; ++bit) out[(first + lane) * word_bits + bit] = squares[bit][lane];
    }
  }
}

template <class Real>
void sum_outer_bits(int threads, const Compact& x, const CompactProduct& call) {
  constexpr int step = lanes<Real>;
  const Product<Real> p(x, call.outputs);
  const int64_t groups = blocks(x.rows, word_bits);
  const Scratch<uint32_t> by_group(groups, blocks(x.width, word_bits) * word_bits);
  const Scratch<Real> all_tables(threads, table_size * step);
#pragma omp parallel for schedule(static) num_threads(threads) if (groups * x.width > parallel_elements)
  for (int64_t group = 0; group < groups; ++group) words_of_columns(x, group * word_bits, by_group[group]);
  const auto add_rows = [&](int64_t first, auto count, Real* sums, int64_t part) {
    constexpr int vectors = decltype(count)::value;
    for (int64_t group = 0; group < groups; ++group) {
      fill_tables<Real, vectors>(all_tables[part], [&](int bit, int k) {
        const int64_t row = group * word_bits + bit;
        return row < x.rows ? p.scaled(static_cast<const Real*>(call.right), row, first + k * step) : Vector<Real>{};
      });
      add_chosen<Real, vectors>(all_tables[part], by_group[group], x.width, sums);
    }
  };
  p.template sum_by_stripe<bit_vectors>(threads, bit_vectors, static_cast<Real*>(call.out), add_rows);
}

}  // namespace

void project_compact(Run run, const Compact& x, const CompactProduct& call) {
  with_real(run.dtype, [&](auto real) {
    (x.bits ? project_bits<decltype(real)> : project_lists<decltype(real)>)(run.threads, x, call);
  });
}

void sum_outer_compact(Run run, const Compact& x, const CompactProduct& call) {
  with_real(run.dtype, [&](auto real) {
    (x.bits ? sum_outer_bits<decltype(real)> : sum_outer_lists<decltype(real)>)(run.threads, x, call);
  });
}

void count_bits(Run, const Compact& x, int64_t* offsets) {
  const int64_t words = blocks(x.width, 64);
  int64_t total = offsets[0] = 0;
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t word = 0; word < words; ++word) total += __builtin_popcountll(word_at<uint64_t>(x, row, word));
    offsets[row + 1] = total;
  }
}

void list_bits(Run, const Compact& x, int32_t* columns) {
  const int64_t words = blocks(x.width, 64);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t first = 0; first < words; first += 64) {
      // Finding the words that are not zero first spares an unpredictable branch for each of the others.
      uint64_t present = 0;
      for (int64_t word = least(words, first + 64); word-- > first;) {
        present = present << 1 | (word_at<uint64_t>(x, row, word) != 0);
      }
      for (; present; present &= present - 1) {
        const int64_t word = first + __builtin_ctzll(present);
        for (uint64_t bits = word_at<uint64_t>(x, row, word); bits; bits &= bits - 1) {
          *columns++ = static_cast<int32_t>(64 * word + __builtin_ctzll(bits));
        }
      }
    }
  }
}

void drop_entries(Run, const Compact& x, const Mask& mask, int64_t* offsets, int32_t* columns, int64_t* slots) {
  int64_t count = offsets[0] = 0;
  for (int64_t row = 0; row < x.rows; ++row) {
    const uint32_t first = mask.first[row], second = mask.second[row];
    for (int64_t slot = x.offsets[row], end = x.offsets[row + 1]; slot < end; ++slot) {
      columns[count] = x.columns[slot];
      if (slots) slots[count] = slot;
      count += static_cast<int32_t>(draw<uint32_t>(first, second, x.columns[slot])) >= mask.threshold;
    }
    offsets[row + 1] = count;
  }
}

// Draws for every column, a word in each lane. Where many bits are set, that is quicker than finding them.
void drop_bits(Run run, const Compact& x, const Mask& mask, uint8_t* out) {
  constexpr int side = lanes<float>;
  const int64_t bytes = blocks(x.width, 8), words = blocks(x.width, word_bits);
#pragma omp parallel for schedule(static) num_threads(run.threads) if (x.rows * x.width > parallel_elements)
  for (int64_t row = 0; row < x.rows; ++row) {
    const Words<float> first = Words<float>{} + mask.first[row], second = Words<float>{} + mask.second[row];
    for (int64_t word = 0; word < words; word += side) {
      const Words<float> columns = ((Words<float>)lane_numbers<float>() + static_cast<uint32_t>(word)) * word_bits;
      Words<float> keep{};
      for (uint32_t bit = 0; bit < word_bits; ++bit) {
        keep |= (Words<float>)kept<float>(first, second, columns + bit, mask.threshold) & 1u << bit;
      }
      Words<float> bits{};
      const int64_t count = least<int64_t>(vector_bytes, bytes - 4 * word);
      __builtin_memcpy(&bits, x.bits + row * x.row_bytes + 4 * word, count);
      bits &= keep;
      __builtin_memcpy(out + row * bytes + 4 * word, &bits, count);
    }
  }
}

}  // namespace halograph::INSTRUCTION_SET
