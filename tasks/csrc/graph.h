// Loops over every edge that NumPy cannot express without arrays as long as the edge list.
// Each runs on one thread, so its result depends on its input alone; Dask supplies the parallelism.
#pragma once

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

// Sums edge weights by the group at the far end, and resets in time proportional to the groups seen.
class Tally {
 public:
  explicit Tally(int64_t groups) : totals_(groups) {}

  void add_row(const Csr& graph, int32_t v, const int32_t* group) {
    // Far enough ahead to cover a miss to memory. It runs on into the next row, which is usually visited next.
    constexpr int64_t kAhead = 24;
    const int64_t prefetch_end = graph.offsets[graph.nodes] - kAhead;
    for (int64_t e = graph.offsets[v], end = graph.offsets[v + 1]; e < end; ++e) {
      if (e < prefetch_end) __builtin_prefetch(group + graph.neighbours[e + kAhead]);
      const int32_t u = graph.neighbours[e];
      if (u == v) continue;
      const int32_t g = group[u];
      if (totals_[g] == 0) seen_.push_back(g);
      totals_[g] += graph.weight(e);
    }
  }

  void clear() {
    for (int32_t g : seen_) totals_[g] = 0;
    seen_.clear();
  }

  int64_t operator[](int32_t group) const { return totals_[group]; }
  const std::vector<int32_t>& seen() const { return seen_; }

 private:
  std::vector<int64_t> totals_;
  std::vector<int32_t> seen_;
};

// rows.cpp
void add_out_degrees(const Csr& graph, int64_t* degrees);
Rows undirected_rows(const Csr& graph, const int64_t* degrees, int32_t start, int32_t stop);
Rows contracted_rows(const Csr& graph, const int32_t* cluster, const Csr& members, int32_t start, int32_t stop);
void permute_rows(const Csr& graph, const float* weights, const int32_t* rows, int64_t count, const int32_t* position,
                  const int64_t* keys, int32_t* sources_out, float* weights_out);

// cluster.cpp
std::vector<int32_t> propagate_labels(const Csr& graph, Loads loads, const int64_t* limits, int rounds);
std::vector<int32_t> cuthill_mckee(const Csr& graph, const int32_t* by_degree);

// refine.cpp
void refine(const Csr& graph, Loads loads, int32_t parts, Loads lows, Loads highs, int rounds, int32_t* owner);

}  // namespace halograph
