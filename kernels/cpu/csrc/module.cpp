// The Python module. Arrays arrive as addresses, which kernels/cpu/native.py takes only from tensors whose device,
// dtype, size and layout it has checked; 0 is "none". So nothing here depends on torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <tuple>

#include "indexing.h"
#include "kernels.h"

namespace nb = nanobind;

namespace halograph {
namespace {

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

enum class InstructionSet { portable, avx2, avx512 };

InstructionSet widest_instruction_set() {
#ifdef X86_KERNELS
  // Every CPU with these two has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return InstructionSet::portable;
#ifdef WIDE_VECTORS_ON_AVX2  // the tests' build: see vector.h
  return InstructionSet::avx512;
#endif
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return wide ? InstructionSet::avx512 : InstructionSet::avx2;
#else
  return InstructionSet::portable;
#endif
}

// Faulting fresh memory in 4 KB at a time takes longer than most kernels take to fill it. This is only advice.
void advise_huge_pages(Address start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Address page = 2 << 20;
  const Address first = (start + page - 1) / page * page, end = (start + bytes) / page * page;
  if (first < end) madvise(at(first), end - first, MADV_HUGEPAGE);
#endif
}

using RunArguments = std::tuple<InstructionSet, Dtype, int>;  // the widest set to use, the dtype, the threads
using MaskArguments = std::tuple<Address, Address, int32_t, double>;
using RowsArguments = std::tuple<Address, Address, int64_t>;
using NewRowsArguments = std::tuple<Address, Address, Address>;
using Tensors = std::tuple<Address, Address, Address, Address, Address>;  // value, source, destination, edge, att
using AttentionArguments =
    std::tuple<Score, int64_t, int64_t, double, Tensors, MaskArguments, Address, Address, Address>;
using CompactArguments = std::tuple<int64_t, int64_t, Address, int64_t, Address, Address, Address, Address>;
using BlockGatArguments = std::tuple<int64_t, int64_t, int64_t, int64_t, double, Address, Address, Address, Address,
                                     MaskArguments, Address, Address, Address, Activation, Address>;
using Term = std::tuple<int64_t, Address, Address>;  // depth, x, weight
using CombineArguments = std::tuple<int64_t, int64_t, Term, Term, Activation, Address>;

// Of an element of a dense product.
int64_t real_bytes(const RunArguments& run) { return std::get<1>(run) == Dtype::float64 ? 8 : 4; }

Mask mask_of(const MaskArguments& arguments) {
  const auto [first, second, threshold, scale] = arguments;
  return {at<uint32_t>(first), at<uint32_t>(second), threshold, scale};
}

Rows rows_of(const RowsArguments& arguments) {
  const auto [offsets, columns, count] = arguments;
  return {at<int64_t>(offsets), at<int32_t>(columns), count};
}

NewRows new_rows_of(const NewRowsArguments& arguments) {
  const auto [offsets, columns, slots] = arguments;
  return {at<int64_t>(offsets), at<int32_t>(columns), at<int64_t>(slots)};
}

Attention attention_of(const AttentionArguments& arguments) {
  const auto& [score, heads, channels, factor, tensors, mask, edge_words, out, log_sum] = arguments;
  const auto [value, source, destination, edge, att] = tensors;
  return {score, heads, channels, factor, at(value), at(source), at(destination), at(edge), at(att),
          mask_of(mask), at<uint32_t>(edge_words), at(out), at(log_sum)};
}

Compact compact_of(const CompactArguments& arguments) {
  const auto [rows, width, bits, row_bytes, offsets, columns, values, scale] = arguments;
  return {rows, width, at<uint8_t>(bits), row_bytes, at<int64_t>(offsets), at<int32_t>(columns), at(values), at(scale)};
}

BlockGat block_gat_of(const BlockGatArguments& arguments) {
  const auto& [heads, channels, depth, width, slope, x, weight, att_source, att_destination, mask, edge_words, scores,
               weights, activation, out] = arguments;
  return {heads, channels, depth, width, slope, at(x), at(weight), at(att_source), at(att_destination),
          mask_of(mask), at<uint32_t>(edge_words), at(scores), at(weights), activation, at(out)};
}

Combine combine_of(const CombineArguments& arguments) {
  const auto& [rows, width, first, second, activation, out] = arguments;
  const auto [depth, x, weight] = first;
  const auto [second_depth, second_x, second_weight] = second;
  return {rows, width, {depth, second_depth}, {at(x), at(second_x)}, {at(weight), at(second_weight)},
          activation, at(out)};
}

bool in_wide_vectors(const BlockGat& call) {
  return call.channels % wide_vector_width == 0 && call.width % wide_vector_width == 0;
}

#ifdef X86_KERNELS
bool allows(const RunArguments& run, InstructionSet set) {
  return set <= std::get<0>(run) && set <= widest_instruction_set();
}

bool goes_wide(const RunArguments& run, bool fits) {
  return fits && allows(run, InstructionSet::avx512) && std::get<1>(run) != Dtype::float16;
}

#define KERNEL(name, run) (allows(run, InstructionSet::avx2) ? avx2::name : portable::name)
#define WIDEST_KERNEL(name, run, fits) (goes_wide(run, fits) ? avx512::name : KERNEL(name, run))
#else
#define KERNEL(name, run) portable::name
#define WIDEST_KERNEL(name, run, fits) portable::name
#endif
#define RUN(run) Run{std::get<1>(run), std::get<2>(run)}
#define LAUNCH(name, run, ...) KERNEL(name, run)(RUN(run), __VA_ARGS__)
// `fits` says whether the call's width suits the AVX-512 kernel.
#define LAUNCH_WIDEST(name, run, fits, ...) WIDEST_KERNEL(name, run, fits)(RUN(run), __VA_ARGS__)

template <class Function>
void define(nb::module_& module, const char* name, Function function) {
  module.def(name, function, nb::call_guard<nb::gil_scoped_release>());
}

void define_kernels(nb::module_& m) {
  define(m, "spmm", [](RunArguments run, const Schedule& rows, int64_t width, Address x, Address values,
                       Address row_scale, Address column_scale, Address diagonal, Address bias, Address out) {
    const Spmm call{width, at(x), at(values), at(row_scale), at(column_scale), at(diagonal), at(bias), at(out)};
    LAUNCH_WIDEST(spmm, run, width >= wide_vector_width, rows.pattern(), call);
  });
  define(m, "edge_dot", [](RunArguments run, const Schedule& rows, int64_t width, Address by_row, Address by_column,
                           Address out) {
    const EdgeDot call{width, at(by_row), at(by_column), at(out)};
    LAUNCH_WIDEST(edge_dot, run, width % wide_vector_width == 0, rows.pattern(), call);
  });
  define(m, "extreme", [](RunArguments run, const Schedule& rows, int64_t width, bool largest, Address x, Address out,
                          Address winners) {
    const Extreme call{width, largest, at(x), at(out), at<int32_t>(winners)};
    LAUNCH_WIDEST(extreme, run, width >= wide_vector_width, rows.pattern(), call);
  });
  define(m, "extreme_backward", [](RunArguments run, const Schedule& rows, int64_t width, Address grad, Address winners,
                                   Address out) {
    LAUNCH(extreme_backward, run, rows.pattern(), ExtremeBackward{width, at(grad), at<int32_t>(winners), at(out)});
  });
  define(m, "sum_matches", [](RunArguments run, const Schedule& rows, int64_t width, Address own, Address other,
                              Address weights, Address out) {
    const SumMatches call{width, at(own), at(other), at(weights), at(out)};
    LAUNCH_WIDEST(sum_matches, run, width >= wide_vector_width, rows.pattern(), call);
  });
  define(m, "project", [](RunArguments run, int64_t rows, int64_t depth, int64_t width, int64_t depth_step,
                          int64_t width_step, Address x, Address weight, Address bias, Address addend, Address out) {
    const Project call{rows, depth, width, depth_step, width_step, at(x), at(weight), at(bias), at(addend), at(out)};
    LAUNCH_WIDEST(project, run, width > wide_vector_width, call);
  });
  define(m, "sum_outer", [](RunArguments run, int64_t rows, int64_t height, int64_t width, Address left, Address right,
                            Address out) {
    LAUNCH_WIDEST(sum_outer, run, width > wide_vector_width, SumOuter{rows, height, width, at(left), at(right), at(out)});
  });
  // The same two for groups of rows, each with its own matrix. Group g has the rows from bounds[g] up to bounds[g + 1].
  define(m, "project_groups", [](RunArguments run, int64_t groups, Address bounds, int64_t depth, int64_t width,
                                 int64_t depth_step, int64_t width_step, Address x, Address weights, Address addend,
                                 Address out) {
    const int64_t bytes = real_bytes(run), *starts = at<int64_t>(bounds);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = starts[group], written = first * width * bytes;
      const Project call{starts[group + 1] - first, depth, width, depth_step, width_step, at(x + first * depth * bytes),
                         at(weights + group * depth * width * bytes), nullptr, addend ? at(addend + written) : nullptr,
                         at(out + written)};
      LAUNCH_WIDEST(project, run, width > wide_vector_width, call);
    }
  });
  define(m, "sum_outer_groups", [](RunArguments run, int64_t groups, Address bounds, int64_t height, int64_t width,
                                   Address left, Address right, Address out) {
    const int64_t bytes = real_bytes(run), *starts = at<int64_t>(bounds);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = starts[group];
      const SumOuter call{starts[group + 1] - first, height, width, at(left + first * height * bytes),
                          at(right + first * width * bytes), at(out + group * height * width * bytes)};
      LAUNCH_WIDEST(sum_outer, run, width > wide_vector_width, call);
    }
  });
  define(m, "dropout", [](RunArguments run, int64_t rows, int64_t width, Address x, MaskArguments mask, Address out) {
    LAUNCH_WIDEST(dropout, run, width >= wide_vector_width, Dropout{rows, width, at(x), mask_of(mask), at(out)});
  });
  define(m, "attention", [](RunArguments run, const Schedule& rows, AttentionArguments call) {
    LAUNCH(attention, run, rows.pattern(), attention_of(call));
  });
  define(m, "attention_backward", [](RunArguments run, const Schedule& rows, const Schedule& transposed,
                                     AttentionArguments call, Address grad, Address slots, Tensors gradients) {
    const auto [value, source, destination, edge, att] = gradients;
    const AttentionBackward d{at(grad), at<int64_t>(slots), at(value), at(source), at(destination), at(edge), at(att)};
    LAUNCH(attention_backward, run, rows.pattern(), transposed.pattern(), attention_of(call), d);
  });
}

void define_compact(nb::module_& m) {
  define(m, "project_compact", [](RunArguments run, CompactArguments x, int64_t outputs, Address weight, Address bias,
                                  Address out) {
    const CompactProduct call{outputs, at(weight), at(bias), at(out)};
    LAUNCH_WIDEST(project_compact, run, outputs > vector_width, compact_of(x), call);
  });
  define(m, "sum_outer_compact", [](RunArguments run, CompactArguments x, int64_t outputs, Address grad, Address out) {
    const CompactProduct call{outputs, at(grad), nullptr, at(out)};
    LAUNCH_WIDEST(sum_outer_compact, run, outputs > vector_width, compact_of(x), call);
  });
  define(m, "count_bits", [](RunArguments run, CompactArguments x, Address offsets) {
    LAUNCH(count_bits, run, compact_of(x), at<int64_t>(offsets));
  });
  define(m, "list_bits", [](RunArguments run, CompactArguments x, Address columns) {
    LAUNCH(list_bits, run, compact_of(x), at<int32_t>(columns));
  });
  define(m, "drop_entries", [](RunArguments run, CompactArguments x, MaskArguments mask, NewRowsArguments kept) {
    const NewRows out = new_rows_of(kept);
    LAUNCH(drop_entries, run, compact_of(x), mask_of(mask), out.offsets, out.columns, out.slots);
  });
  define(m, "drop_bits", [](RunArguments run, CompactArguments x, MaskArguments mask, Address out) {
    LAUNCH_WIDEST(drop_bits, run, true, compact_of(x), mask_of(mask), at<uint8_t>(out));
  });
}

void define_layers(nb::module_& m) {
  define(m, "block_gat", [](RunArguments run, const Schedule& rows, BlockGatArguments arguments, Address bias) {
    const BlockGat call = block_gat_of(arguments);
    LAUNCH_WIDEST(block_gat, run, in_wide_vectors(call), rows.pattern(), call, at(bias));
  });
  define(m, "block_gat_backward", [](RunArguments run, const Schedule& rows, BlockGatArguments arguments, Address grad,
                                     Tensors gradients) {
    const BlockGat call = block_gat_of(arguments);
    const auto [x, weight, att_source, att_destination, bias] = gradients;
    const BlockGatBackward d{at(grad), at(x), at(weight), at(att_source), at(att_destination), at(bias)};
    LAUNCH_WIDEST(block_gat_backward, run, in_wide_vectors(call), rows.pattern(), call, d);
  });
  define(m, "combine", [](RunArguments run, CombineArguments arguments, Address bias) {
    const Combine call = combine_of(arguments);
    LAUNCH_WIDEST(combine, run, call.width % wide_vector_width == 0, call, at(bias));
  });
  define(m, "combine_backward", [](RunArguments run, CombineArguments arguments, Address grad, Tensors gradients) {
    const Combine call = combine_of(arguments);
    const auto [x, weight, second_x, second_weight, bias] = gradients;
    const int64_t widths = call.width | (x ? call.depth[0] : 0) | (second_x ? call.depth[1] : 0);
    const CombineBackward d{at(grad), {at(x), at(second_x)}, {at(weight), at(second_weight)}, at(bias)};
    LAUNCH_WIDEST(combine_backward, run, widths % wide_vector_width == 0, call, d);
  });
  define(m, "activate", [](RunArguments run, Activation kind, int64_t count, Address x, Address out) {
    LAUNCH_WIDEST(activate, run, true, kind, count, at(x), at(out));
  });
  define(m, "activate_backward", [](RunArguments run, Activation kind, int64_t count, Address result, Address grad,
                                    Address out) {
    LAUNCH_WIDEST(activate_backward, run, true, kind, count, at(result), at(grad), at(out));
  });
}

void define_indexing(nb::module_& m) {
  define(m, "compress", [](int threads, Address rows, Address columns, int64_t edges, int64_t num_rows,
                           NewRowsArguments out) {
    compress(threads, at<int64_t>(rows), at<int64_t>(columns), edges, num_rows, new_rows_of(out));
  });
  define(m, "transpose", [](int threads, RowsArguments rows, int64_t num_columns, NewRowsArguments out) {
    transpose(threads, rows_of(rows), num_columns, new_rows_of(out));
  });
  define(m, "same_bytes", [](int threads, Address left, Address right, int64_t bytes) {
    return same_bytes(threads, at<char>(left), at<char>(right), bytes);
  });
  define(m, "is_pattern", [](RowsArguments rows, int64_t num_edges, int64_t num_columns) {
    return is_pattern(rows_of(rows), num_edges, num_columns);
  });
  define(m, "mask_words", [](Address keys, int64_t count, int64_t seed, Address first, Address second) {
    mask_words(at<uint64_t>(keys), count, seed, at<uint32_t>(first), at<uint32_t>(second));
  });
  define(m, "count_loops", [](RowsArguments rows) { return count_loops(rows_of(rows)); });
  define(m, "replace_loops", [](RowsArguments rows, int64_t added, NewRowsArguments out) {
    replace_loops(rows_of(rows), added, new_rows_of(out));
  });
  define(m, "rows_are_sorted", [](RowsArguments rows, Address keys) {
    return rows_are_sorted(rows_of(rows), at<int64_t>(keys));
  });
  define(m, "sort_rows", [](int threads, RowsArguments rows, Address keys, Address out) {
    sort_rows(threads, rows_of(rows), at<int64_t>(keys), at<int32_t>(out));
  });
}

}  // namespace

void* allocate(int64_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, bytes > 0 ? bytes : 1) != 0) throw std::bad_alloc();
  advise_huge_pages(reinterpret_cast<Address>(memory), bytes);
  return memory;
}

}  // namespace halograph

NB_MODULE(_native, m) {
  using namespace halograph;
  // Graphs that are alive when Python exits are not leaks.
  nb::set_leak_warnings(false);
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);
  nb::enum_<InstructionSet>(m, "InstructionSet")
      .value("portable", InstructionSet::portable)
      .value("avx2", InstructionSet::avx2)
      .value("avx512", InstructionSet::avx512);
  nb::enum_<Score>(m, "Score").value("gat", Score::gat).value("gatv2", Score::gatv2).value("dot", Score::dot);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("elu", Activation::elu);
  nb::class_<Schedule>(m, "Schedule").def("__init__", [](Schedule* self, RowsArguments rows, int64_t num_columns) {
    new (self) Schedule(rows_of(rows), num_columns);
  });
  m.attr("VECTOR_WIDTH") = vector_width;
  m.attr("PIECE_EDGES") = piece_edges;
  m.def("widest_instruction_set", widest_instruction_set);
  m.def("advise_huge_pages", advise_huge_pages);
  define_kernels(m);
  define_compact(m);
  define_layers(m);
  define_indexing(m);
}
