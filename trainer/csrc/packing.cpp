// Rows of features in a fixed number of bytes each. trainer/features/layout.py describes the parts of a row.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace nb = nanobind;

namespace {

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// A float32 is handled as its 32 bits, so that it comes back exactly, and so that 0 sorts first.
using Word = uint32_t;
using Words = Word __attribute__((vector_size(16)));

enum Kind : uint8_t { kReal, kCode, kFlag, kListed };
constexpr int kLongestStep = 254, kSkip = 255;  // a skip moves on by the longest step, and lists nothing
// Processors may round a logarithm differently. A value this many floats from one of the palette's is that value.
constexpr Word kRounding = 4;

template <typename T>
T load(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

float as_float(Word word) { return load<float>(&word); }

template <typename Visit>
void each_nonzero(const Word* row, int64_t width, Visit visit) {
  constexpr int64_t kBlock = 16;
  int64_t start = 0;
  for (; start + kBlock <= width; start += kBlock) {
    Word any = 0;
    for (int64_t i = 0; i < kBlock; ++i) any |= row[start + i];
    if (!any) continue;
    unsigned set = 0;
    for (int64_t i = 0; i < kBlock; ++i) set |= unsigned{row[start + i] != 0} << i;
    for (; set; set &= set - 1) visit(start + __builtin_ctz(set));
  }
  for (; start < width; ++start)
    if (row[start]) visit(start);
}

// Adds `rows` to what is known of each column: its nonzero count, and its distinct nonzero values in ascending order.
// A column with more of those than `values` has room for gets a size above that room. `most` is the largest number of
// steps and of entries that a row takes for the columns marked `sparse`.
void survey(Matrix<const Word> rows, Vector<const bool> sparse, Vector<int64_t> nonzeros, Matrix<Word> values,
            Vector<int32_t> sizes, Vector<int64_t> most) {
  const size_t width = rows.shape(1);
  if (sparse.shape(0) != width || nonzeros.shape(0) != width || values.shape(0) != width || sizes.shape(0) != width ||
      most.shape(0) != 2)
    throw std::invalid_argument("survey: the arrays' shapes disagree");
  const int32_t room = values.shape(1);
  for (size_t r = 0; r < rows.shape(0); ++r) {
    const Word* row = rows.data() + r * width;
    int64_t steps = 0, entries = 0, last = -1;
    each_nonzero(row, width, [&](int64_t column) {
      ++nonzeros(column);
      if (sparse(column)) {
        steps += (column - last - 1) / kLongestStep + 1;
        ++entries;
        last = column;
      }
      int32_t& size = sizes(column);
      if (size > room) return;
      Word *known = values.data() + column * room, *place = std::lower_bound(known, known + size, row[column]);
      if (place != known + size && *place == row[column]) return;
      if (size < room) {
        std::copy_backward(place, known + size, known + size + 1);
        *place = row[column];
      }
      ++size;
    });
    most(0) = std::max(most(0), steps);
    most(1) = std::max(most(1), entries);
  }
}

class Packer {
 public:
  Packer(Vector<const uint8_t> kinds, Vector<const int32_t> starts, Vector<const Word> palette, bool divides,
         int64_t steps, int64_t entries, int64_t value_bytes)
      : kinds_(kinds.data(), kinds.data() + kinds.size()),
        starts_(starts.data(), starts.data() + starts.size()),
        palette_(palette.data(), palette.data() + palette.size()),
        divides_(divides), steps_(steps), entries_(entries), value_bytes_(value_bytes) {
    if (starts_.size() != kinds_.size() + 1 || static_cast<size_t>(starts_.back()) != palette_.size())
      throw std::invalid_argument("Packer: the arrays' lengths disagree");
    for (size_t column = 0; column < kinds_.size(); ++column) {
      if (kinds_[column] == kReal) reals_.push_back(column);
      if (kinds_[column] == kCode) codes_.push_back(column);
      if (kinds_[column] == kFlag) flags_.push_back(column);
    }
    never_zero_.resize((flags_.size() + 7) / 8);
    for (size_t i = 0; i < flags_.size(); ++i) {
      lows_.push_back(value(flags_[i], 0));
      highs_.push_back(value(flags_[i], 1));
      never_zero_[i / 8] |= (value(flags_[i], 0) != 0) << i % 8;
    }
    reals_at_ = 4 * divides;
    codes_at_ = reals_at_ + 4 * reals_.size();
    flags_at_ = codes_at_ + codes_.size();
    steps_at_ = flags_at_ + never_zero_.size();
    values_at_ = steps_at_ + steps;
    row_bytes_ = values_at_ + entries * value_bytes;
  }

  // `divisors` has one for each row if the layout divides, and is otherwise not read.
  void pack(Matrix<const Word> rows, Vector<const float> divisors, Matrix<uint8_t> packed) const {
    check(packed.shape(1), rows.shape(0) == packed.shape(0) && rows.shape(1) == kinds_.size() &&
                               (!divides_ || divisors.shape(0) == rows.shape(0)));
    for (size_t r = 0; r < rows.shape(0); ++r) {
      const Word* row = rows.data() + r * kinds_.size();
      uint8_t* out = packed.data() + r * row_bytes_;
      std::fill_n(out, row_bytes_, 0);
      if (divides_) std::memcpy(out, divisors.data() + r, 4);
      for (size_t i = 0; i < reals_.size(); ++i) std::memcpy(out + reals_at_ + 4 * i, row + reals_[i], 4);
      for (size_t i = 0; i < codes_.size(); ++i) out[codes_at_ + i] = code(codes_[i], row[codes_[i]]);
      for (size_t first = 0; first < flags_.size(); first += 8) out[flags_at_ + first / 8] = pack_flags(row, first);
      if (steps_) list(row, out);
    }
  }

  void unpack(Matrix<const uint8_t> packed, Matrix<float> rows) const {
    const size_t width = kinds_.size();
    check(packed.shape(1), rows.shape(0) == packed.shape(0) && rows.shape(1) == width);
    for (size_t r = 0; r < rows.shape(0); ++r) {
      const uint8_t* in = packed.data() + r * row_bytes_;
      float* __restrict row = rows.data() + r * width;
      if (steps_) std::fill_n(row, width, 0.0f);
      for (size_t i = 0; i < reals_.size(); ++i) row[reals_[i]] = load<float>(in + reals_at_ + 4 * i);
      for (size_t i = 0; i < codes_.size(); ++i) row[codes_[i]] = as_float(value(codes_[i], in[codes_at_ + i]));
      for (size_t first = 0; first < flags_.size(); first += 8) unpack_flags(in[flags_at_ + first / 8], first, row);
      each_listed(in, [&](int32_t column, Word word) { row[column] = as_float(word); });
      if (!divides_) continue;
      const float divisor = load<float>(in);
      for (size_t column = 0; column < width; ++column) row[column] /= divisor;
    }
  }

  // Where each row's entries will start in `unpack_entries`, and their number at the end.
  void count_entries(Matrix<const uint8_t> packed, Vector<int64_t> offsets) const {
    check(packed.shape(1), offsets.shape(0) == packed.shape(0) + 1);
    int64_t total = offsets(0) = 0;
    for (size_t r = 0; r < packed.shape(0); ++r) {
      const uint8_t* in = packed.data() + r * row_bytes_;
      each_unlisted(in, [&](int32_t, Word) { ++total; });
      int32_t listed = 0;
      for (int64_t i = 0; i < steps_; ++i) listed += static_cast<uint8_t>(in[steps_at_ + i] - 1) < kLongestStep;
      offsets(r + 1) = total += listed;
    }
  }

  // The nonzero values of the rows that `count_entries` was given. `values` may be empty, to get only the columns.
  void unpack_entries(Matrix<const uint8_t> packed, Vector<int32_t> columns, Vector<float> values) const {
    check(packed.shape(1), !values.shape(0) || values.shape(0) == columns.shape(0));
    const size_t room = columns.shape(0);
    int32_t* const column_of = columns.data();
    float* const value_of = values.shape(0) ? values.data() : nullptr;
    size_t filled = 0;
    for (size_t r = 0; r < packed.shape(0); ++r) {
      const uint8_t* in = packed.data() + r * row_bytes_;
      const float divisor = divides_ ? load<float>(in) : 1.0f;
      const auto add = [&](int32_t column, Word word) {
        if (filled == room) throw std::invalid_argument("unpack_entries: the outputs are too short");
        if (value_of) value_of[filled] = as_float(word) / divisor;
        column_of[filled++] = column;
      };
      each_unlisted(in, add);
      each_listed(in, add);
    }
  }

 private:
  void check(size_t row_bytes, bool shapes_agree) const {
    if (row_bytes != row_bytes_ || !shapes_agree) throw std::invalid_argument("Packer: the arrays' shapes disagree");
  }

  [[noreturn]] static void refuse() {
    throw std::invalid_argument("a row of features differs from those that its compact form was chosen for");
  }

  Word value(int32_t column, int code) const { return palette_[starts_[column] + code]; }

  int code(int32_t column, Word word) const {
    const Word *first = palette_.data() + starts_[column], *end = palette_.data() + starts_[column + 1];
    const Word* above = std::lower_bound(first, end, word);
    if (above != end && *above - word <= kRounding) return above - first;
    if (above != first && word - above[-1] <= kRounding) return above - first - 1;
    refuse();
  }

  // The byte that starts with flag number `first`.
  uint8_t pack_flags(const Word* row, size_t first) const {
    const size_t count = std::min<size_t>(8, flags_.size() - first);
    unsigned high = 0, low = 0;
    for (size_t i = 0; i < count; ++i) {
      const Word word = row[flags_[first + i]];
      high |= unsigned{word == highs_[first + i]} << i;
      low |= unsigned{word == lows_[first + i]} << i;
    }
    for (unsigned others = ~(high | low) & ((1u << count) - 1); others; others &= others - 1) {
      const int i = __builtin_ctz(others);
      high |= code(flags_[first + i], row[flags_[first + i]]) << i;
    }
    return high;
  }

  void unpack_flags(Word bits, size_t first, float* row) const {
    if (first + 8 <= flags_.size() && flags_[first + 7] == flags_[first] + 7) {  // side by side, as a list's are
      for (size_t half = 0; half < 8; half += 4) {
        const Words is_high = Words((Words{1, 2, 4, 8} & (bits >> half)) != 0);
        const Words high = load<Words>(&highs_[first + half]), low = load<Words>(&lows_[first + half]);
        const Words words = (high & is_high) | (low & ~is_high);
        std::memcpy(row + flags_[first] + half, &words, sizeof(Words));
      }
      return;
    }
    for (size_t i = first; i < std::min(first + 8, flags_.size()); ++i, bits >>= 1)
      row[flags_[i]] = as_float(value(flags_[i], bits & 1));
  }

  void list(const Word* row, uint8_t* out) const {
    int64_t steps = 0, entries = 0, last = -1;
    each_nonzero(row, kinds_.size(), [&](int64_t column) {
      if (kinds_[column] != kListed) return;
      const int64_t skips = (column - last - 1) / kLongestStep;
      if (steps + skips >= steps_ || entries == entries_) refuse();
      std::fill_n(out + steps_at_ + steps, skips, kSkip);
      out[steps_at_ + steps + skips] = column - last - skips * kLongestStep;
      if (value_bytes_ == 4) {
        std::memcpy(out + values_at_ + 4 * entries, row + column, 4);
      } else if (const int found = code(column, row[column]); value_bytes_) {
        out[values_at_ + entries] = found;
      }
      steps += skips + 1, ++entries, last = column;
    });
  }

  template <typename Visit>
  void each_listed(const uint8_t* in, Visit visit) const {
    const uint8_t* stored = in + values_at_;
    int32_t column = -1;
    for (const uint8_t *step = in + steps_at_, *end = in + values_at_; step != end && *step; ++step) {
      column += std::min<int>(*step, kLongestStep);
      if (*step == kSkip) continue;
      visit(column, value_bytes_ == 4 ? load<Word>(stored) : value(column, value_bytes_ ? *stored : 1));
      stored += value_bytes_;
    }
  }

  // The nonzero values of all other columns.
  template <typename Visit>
  void each_unlisted(const uint8_t* in, Visit visit) const {
    for (size_t i = 0; i < reals_.size(); ++i)
      if (const Word word = load<Word>(in + reals_at_ + 4 * i)) visit(reals_[i], word);
    for (size_t i = 0; i < codes_.size(); ++i)
      if (const Word word = value(codes_[i], in[codes_at_ + i])) visit(codes_[i], word);
    for (size_t byte = 0; byte < never_zero_.size(); ++byte) {
      const unsigned bits = in[flags_at_ + byte];
      for (unsigned set = bits | never_zero_[byte]; set; set &= set - 1) {
        const size_t bit = __builtin_ctz(set), i = 8 * byte + bit;
        visit(flags_[i], bits >> bit & 1 ? highs_[i] : lows_[i]);
      }
    }
  }

  std::vector<uint8_t> kinds_;
  std::vector<int32_t> starts_;
  std::vector<Word> palette_;
  bool divides_;
  int64_t steps_, entries_, value_bytes_;
  std::vector<int32_t> reals_, codes_, flags_;  // the columns of each kind
  std::vector<Word> lows_, highs_;              // each flag's two values
  std::vector<uint8_t> never_zero_;             // a bit for each flag
  size_t reals_at_, codes_at_, flags_at_, steps_at_, values_at_, row_bytes_;
};

}  // namespace

NB_MODULE(_packing, module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  module.def("survey", &survey, Released());
  nb::class_<Packer>(module, "Packer")
      .def(nb::init<Vector<const uint8_t>, Vector<const int32_t>, Vector<const Word>, bool, int64_t, int64_t, int64_t>())
      .def("pack", &Packer::pack, Released())
      .def("unpack", &Packer::unpack, Released())
      .def("count_entries", &Packer::count_entries, Released())
      .def("unpack_entries", &Packer::unpack_entries, Released());
}
