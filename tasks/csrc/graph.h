// Loops over every edge that NumPy cannot express without arrays as long as the edge list.
// Each runs on one thread, so its result depends on its input alone; Dask supplies the parallelism.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <vector>

namespace halograph {

struct Csr {
  int32_t nodes;
  const int64_t* offsets;
  const int32_t* neighbours;
  const int32_t* weights;  // null means all ones

  int64_t degree(int32_t v) const { return offsets[v + 1] - offsets[v]; }
  int64_t weight(int64_t edge) const { return weights ? weights[edge] : 1; }
};

// A row-major [rows, kinds] table: what each node weighs, or each part may hold, in every balanced quantity.
struct Loads {
  const int64_t* values;
  int kinds;

  const int64_t* operator[](int64_t row) const { return values + row * kinds; }
};

// Consecutive rows of a CSR matrix.
struct Rows {
  std::vector<int64_t> lengths;
  std::vector<int32_t> neighbours;
  std::vector<int32_t> weights;
};

// The finaliser of SplitMix64.
inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// Zeros, for an array that is visited in no order. On huge pages, a visit seldom waits for the page tables too.
template <typename T>
std::vector<T> on_huge_pages(size_t size) {
  std::vector<T> values;
  values.reserve(size);
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(values.data());
  const uintptr_t first = (start + kPage - 1) / kPage * kPage, end = (start + size * sizeof(T)) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  values.resize(size);
  return values;
}

struct EdgeCounts {
  int64_t distinct = 0;
  int64_t reverses = 0;  // of those, the ones that only `undirected` added
};

// ingest.cpp
void insert_ids(int32_t* table, int64_t slots, const uint64_t* ids, int64_t count);
void find_ids(const int32_t* table, int64_t slots, const uint64_t* ids, int64_t count, int32_t* nodes);
EdgeCounts distinct_edges(const int64_t* codes, int64_t count, int32_t* src, int32_t* dst);
uint64_t imbalance(const int32_t* src, const int32_t* dst, int64_t count);
void count_nodes(const int32_t* nodes, int64_t count, int64_t* counts);

// rows.cpp
Rows undirected_rows(const Csr& graph, const int64_t* degrees, int32_t start, int32_t stop);
Rows contracted_rows(const Csr& graph, const int32_t* cluster, const Csr& members, int32_t start, int32_t stop);
void permute_rows(const Csr& graph, const float* weights, const int32_t* rows, int64_t count,
                  const int64_t* keyed_position, const int64_t* keys, int32_t* sources_out, float* weights_out);

// cluster.cpp
std::vector<int32_t> propagate_labels(const Csr& graph, Loads loads, const int64_t* limits, int rounds);
std::vector<int32_t> cuthill_mckee(const Csr& graph, const int32_t* by_degree);

// refine.cpp
void refine(const Csr& graph, Loads loads, int32_t parts, Loads lows, Loads highs, int rounds, int32_t* owner);

}  // namespace halograph
