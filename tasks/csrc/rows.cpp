// Graphs derived from a graph, a range of rows at a time, so that the caller can stream them to a file.
#include <algorithm>
#include <limits>
#include <utility>

#include "graph.h"

namespace halograph {

void add_out_degrees(const Csr& graph, int64_t* degrees) {
  for (int64_t e = 0; e < graph.offsets[graph.nodes]; ++e) ++degrees[graph.neighbours[e]];
}

// Each node's in- and out-neighbours, once each and without itself. `degrees` is in-degree plus out-degree.
Rows undirected_rows(const Csr& graph, const int64_t* degrees, int32_t start, int32_t stop) {
  Rows rows;
  std::vector<int64_t> cursor(stop - start);
  int64_t size = 0;
  for (int32_t v = start; v < stop; ++v) {
    cursor[v - start] = size;
    size += degrees[v];
  }
  rows.neighbours.resize(size);
  int32_t* out = rows.neighbours.data();

  // Out-neighbours are scattered over all rows. Gathering the matches without a branch keeps the scan at
  // memory speed, and lets the scattered writes be prefetched.
  constexpr int kBatch = 4096, kAhead = 16;
  std::vector<std::pair<uint32_t, int32_t>> batch(kBatch);
  int held = 0;
  auto flush = [&] {
    for (int i = 0; i < held; ++i) {
      if (i + 2 * kAhead < held) __builtin_prefetch(&cursor[batch[i + 2 * kAhead].first]);
      if (i + kAhead < held) __builtin_prefetch(out + cursor[batch[i + kAhead].first], 1);
      out[cursor[batch[i].first]++] = batch[i].second;
    }
    held = 0;
  };
  const uint32_t count = stop - start;
  for (int32_t v = 0; v < graph.nodes; ++v) {
    for (int64_t e = graph.offsets[v], end = graph.offsets[v + 1]; e < end; ++e) {
      const uint32_t row = graph.neighbours[e] - start;
      batch[held] = {row, v};
      held += row < count;
      if (held == kBatch) flush();
    }
  }
  flush();

  std::vector<bool> taken(graph.nodes);
  int64_t kept = 0, first = 0;
  for (int32_t v = start; v < stop; first += degrees[v++]) {
    std::copy_n(graph.neighbours + graph.offsets[v], graph.degree(v), out + cursor[v - start]);
    const int64_t row_start = kept;
    for (int64_t e = first; e < first + degrees[v]; ++e) {
      const int32_t u = out[e];
      if (u == v || taken[u]) continue;
      taken[u] = true;
      out[kept++] = u;
    }
    for (int64_t e = row_start; e < kept; ++e) taken[out[e]] = false;
    rows.lengths.push_back(kept - row_start);
  }
  rows.neighbours.resize(kept);
  return rows;
}

// The graph of clusters, whose edge weights count the edges between them. Row c of `members` lists cluster c.
Rows contracted_rows(const Csr& graph, const int32_t* cluster, const Csr& members, int32_t start, int32_t stop) {
  Rows rows;
  Tally tally(members.nodes);
  for (int32_t c = start; c < stop; ++c) {
    for (int64_t i = members.offsets[c]; i < members.offsets[c + 1]; ++i) {
      tally.add_row(graph, members.neighbours[i], cluster);
    }
    const size_t before = rows.neighbours.size();
    for (int32_t other : tally.seen()) {
      if (other == c) continue;
      rows.neighbours.push_back(other);
      rows.weights.push_back(std::min<int64_t>(tally[other], std::numeric_limits<int32_t>::max()));
    }
    rows.lengths.push_back(rows.neighbours.size() - before);
    tally.clear();
  }
  return rows;
}

// The given rows one after another, with sources renamed to `position` and in the order of their `keys`.
void permute_rows(const Csr& graph, const float* weights, const int32_t* rows, int64_t count, const int32_t* position,
                  const int64_t* keys, int32_t* sources_out, float* weights_out) {
  std::vector<std::pair<int64_t, int64_t>> edges;  // (key of the source, edge)
  for (int64_t i = 0; i < count; ++i) {
    if (i + 8 < count) __builtin_prefetch(graph.offsets + rows[i + 8]);
    if (i + 4 < count) __builtin_prefetch(graph.neighbours + graph.offsets[rows[i + 4]]);
    edges.clear();
    for (int64_t e = graph.offsets[rows[i]], end = graph.offsets[rows[i] + 1]; e < end; ++e) {
      __builtin_prefetch(position + graph.neighbours[e]);
      edges.emplace_back(keys[graph.neighbours[e]], e);
    }
    if (!std::is_sorted(edges.begin(), edges.end())) std::sort(edges.begin(), edges.end());
    for (const auto& edge : edges) {
      *sources_out++ = position[graph.neighbours[edge.second]];
      if (weights) *weights_out++ = weights[edge.second];
    }
  }
}

}  // namespace halograph
