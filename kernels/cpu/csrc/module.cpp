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

bool has_avx2() {
#ifdef HAVE_AVX2
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C too
#else
  return false;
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

using RunArguments = std::tuple<bool, Dtype, int>;  // whether to use AVX2, the dtype, the threads
using MaskArguments = std::tuple<Address, Address, int32_t, double>;
using RowsArguments = std::tuple<Address, Address, int64_t>;
using NewRowsArguments = std::tuple<Address, Address, Address>;
using Tensors = std::tuple<Address, Address, Address, Address, Address>;  // value, source, destination, edge, att
using AttentionArguments = std::tuple<Score, int64_t, int64_t, double, Tensors, MaskArguments, Address, Address>;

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
  const auto& [score, heads, channels, factor, tensors, mask, out, log_sum] = arguments;
  const auto [value, source, destination, edge, att] = tensors;
  return {score,    heads,   channels,      factor,  at(value),  at(source), at(destination),
          at(edge), at(att), mask_of(mask), at(out), at(log_sum)};
}

#ifdef HAVE_AVX2
#define KERNEL(name, run) (std::get<0>(run) && has_avx2() ? avx2::name : portable::name)
#else
#define KERNEL(name, run) portable::name
#endif
#define LAUNCH(name, run, ...) KERNEL(name, run)(Run{std::get<1>(run), std::get<2>(run)}, __VA_ARGS__)

template <class Function>
void define(nb::module_& module, const char* name, Function function) {
  module.def(name, function, nb::call_guard<nb::gil_scoped_release>());
}

void define_kernels(nb::module_& m) {
  define(m, "spmm", [](RunArguments run, const Schedule& rows, int64_t width, Address x, Address values,
                       Address row_scale, Address column_scale, Address diagonal, Address bias, Address out) {
    const Spmm call{width, at(x), at(values), at(row_scale), at(column_scale), at(diagonal), at(bias), at(out)};
    LAUNCH(spmm, run, rows.pattern(), call);
  });
  define(m, "edge_dot", [](RunArguments run, const Schedule& rows, int64_t width, Address by_row, Address by_column,
                           Address out) {
    LAUNCH(edge_dot, run, rows.pattern(), EdgeDot{width, at(by_row), at(by_column), at(out)});
  });
  define(m, "extreme", [](RunArguments run, const Schedule& rows, int64_t width, bool largest, Address x, Address out,
                          Address winners) {
    LAUNCH(extreme, run, rows.pattern(), Extreme{width, largest, at(x), at(out), at<int32_t>(winners)});
  });
  define(m, "extreme_backward", [](RunArguments run, const Schedule& rows, int64_t width, Address grad, Address winners,
                                   Address out) {
    LAUNCH(extreme_backward, run, rows.pattern(), ExtremeBackward{width, at(grad), at<int32_t>(winners), at(out)});
  });
  define(m, "sum_matches", [](RunArguments run, const Schedule& rows, int64_t width, Address own, Address other,
                              Address weights, Address out) {
    LAUNCH(sum_matches, run, rows.pattern(), SumMatches{width, at(own), at(other), at(weights), at(out)});
  });
  define(m, "project", [](RunArguments run, int64_t rows, int64_t depth, int64_t width, int64_t depth_step,
                          int64_t width_step, Address x, Address weight, Address bias, Address out) {
    LAUNCH(project, run, Project{rows, depth, width, depth_step, width_step, at(x), at(weight), at(bias), at(out)});
  });
  define(m, "sum_outer", [](RunArguments run, int64_t rows, int64_t height, int64_t width, Address left, Address right,
                            Address out) {
    LAUNCH(sum_outer, run, SumOuter{rows, height, width, at(left), at(right), at(out)});
  });
  define(m, "dropout", [](RunArguments run, int64_t rows, int64_t width, Address x, MaskArguments mask, Address out) {
    LAUNCH(dropout, run, Dropout{rows, width, at(x), mask_of(mask), at(out)});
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
  nb::enum_<Score>(m, "Score").value("gat", Score::gat).value("gatv2", Score::gatv2).value("dot", Score::dot);
  nb::class_<Schedule>(m, "Schedule").def("__init__", [](Schedule* self, RowsArguments rows, int64_t num_columns) {
    new (self) Schedule(rows_of(rows), num_columns);
  });
  m.attr("VECTOR_WIDTH") = vector_width;
  m.attr("PIECE_EDGES") = piece_edges;
  m.def("has_avx2", has_avx2);
  m.def("advise_huge_pages", advise_huge_pages);
  define_kernels(m);
  define_indexing(m);
}
