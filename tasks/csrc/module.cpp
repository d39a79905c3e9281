// halograph.tasks._graph. Private: callers pass arrays of matching lengths whose indices are in range.
// Every loop runs without the GIL, so that a Dask worker keeps answering its scheduler.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <utility>

#include "graph.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace halograph {
namespace {

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Longs = Vector<const int64_t>;
using Ints = Vector<const int32_t>;
using Words = Vector<const uint64_t>;
template <typename T>
using Slots = nb::ndarray<T, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;

Csr csr(const Longs& offsets, const Ints& neighbours, const Ints& weights = {}) {
  return {int32_t(offsets.size() - 1), offsets.data(), neighbours.data(), weights.data()};
}

Loads table(const Table& values) { return {values.data(), int(values.shape(1))}; }

template <typename Function>
auto unlocked(Function function) {
  nb::gil_scoped_release release;
  return function();
}

template <typename T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T>&& values) {
  auto* kept = new std::vector<T>(std::move(values));
  nb::capsule owner(kept, [](void* pointer) noexcept { delete static_cast<std::vector<T>*>(pointer); });
  return {kept->data(), {kept->size()}, owner};
}

nb::tuple to_numpy(Rows&& rows) {
  return nb::make_tuple(to_numpy(std::move(rows.lengths)), to_numpy(std::move(rows.neighbours)),
                        to_numpy(std::move(rows.weights)));
}

}  // namespace

NB_MODULE(_graph, m) {
  m.def(
      "insert_ids",
      [](Slots<int32_t> table, Words ids) {
        unlocked([&] { insert_ids(table.data(), table.shape(0), ids.data(), ids.size()); });
      },
      "table"_a.noconvert(), "ids"_a);
  m.def(
      "find_ids",
      [](Slots<const int32_t> table, Words ids, Vector<int32_t> nodes) {
        unlocked([&] { find_ids(table.data(), table.shape(0), ids.data(), ids.size(), nodes.data()); });
      },
      "table"_a, "ids"_a, "nodes"_a.noconvert());
  m.def(
      "distinct_edges",
      [](Longs codes, Vector<int32_t> src, Vector<int32_t> dst) {
        const auto found = unlocked([&] { return distinct_edges(codes.data(), codes.size(), src.data(), dst.data()); });
        return nb::make_tuple(found.distinct, found.reverses);
      },
      "codes"_a, "src"_a.noconvert(), "dst"_a.noconvert());
  m.def("imbalance",
        [](Ints src, Ints dst) { return unlocked([&] { return imbalance(src.data(), dst.data(), src.size()); }); });
  m.def(
      "count_nodes",
      [](Ints nodes, Vector<int64_t> counts) {
        unlocked([&] { count_nodes(nodes.data(), nodes.size(), counts.data()); });
      },
      "nodes"_a, "counts"_a.noconvert());
  m.def("undirected_rows", [](Longs offsets, Ints sources, Longs degrees, int32_t start, int32_t stop) {
    return to_numpy(unlocked([&] { return undirected_rows(csr(offsets, sources), degrees.data(), start, stop); }));
  });
  m.def(
      "contracted_rows",
      [](Longs offsets, Ints neighbours, Ints weights, Ints cluster, Longs member_offsets, Ints members, int32_t start,
         int32_t stop) {
        const Csr graph = csr(offsets, neighbours, weights), lists = csr(member_offsets, members);
        return to_numpy(unlocked([&] { return contracted_rows(graph, cluster.data(), lists, start, stop); }));
      },
      "offsets"_a, "neighbours"_a, "weights"_a.none(), "cluster"_a, "member_offsets"_a, "members"_a, "start"_a,
      "stop"_a);
  m.def(
      "permute_rows",
      [](Longs offsets, Ints sources, Vector<const float> weights, Ints rows, Longs positions, Longs keys,
         Vector<int32_t> sources_out, Vector<float> weights_out) {
        unlocked([&] {
          permute_rows(csr(offsets, sources), weights.data(), rows.data(), rows.size(), positions.data(), keys.data(),
                       sources_out.data(), weights_out.data());
        });
      },
      "offsets"_a, "sources"_a, "weights"_a.none(), "rows"_a, "keyed_positions"_a.noconvert(), "keys"_a,
      "sources_out"_a.noconvert(), "weights_out"_a.noconvert().none());
  m.def(
      "propagate_labels",
      [](Longs offsets, Ints neighbours, Ints weights, Table loads, Longs limits, int rounds) {
        const Csr graph = csr(offsets, neighbours, weights);
        return to_numpy(unlocked([&] { return propagate_labels(graph, table(loads), limits.data(), rounds); }));
      },
      "offsets"_a, "neighbours"_a, "weights"_a.none(), "loads"_a, "limits"_a, "rounds"_a);
  m.def("cuthill_mckee", [](Longs offsets, Ints neighbours, Ints by_degree) {
    return to_numpy(unlocked([&] { return cuthill_mckee(csr(offsets, neighbours), by_degree.data()); }));
  });
  m.def(
      "refine",
      [](Longs offsets, Ints neighbours, Ints weights, Table loads, Table lows, Table highs, int rounds,
         Vector<int32_t> owner) {
        const Csr graph = csr(offsets, neighbours, weights);
        unlocked([&] { refine(graph, table(loads), lows.shape(0), table(lows), table(highs), rounds, owner.data()); });
      },
      "offsets"_a, "neighbours"_a, "weights"_a.none(), "loads"_a, "lows"_a, "highs"_a, "rounds"_a,
      "owner"_a.noconvert());
}

}  // namespace halograph
