// Graphs derived from a graph, a range of rows at a time, so that the caller can stream them to a file.
#include <algorithm>
#include <limits>
#include <utility>

#include "graph.h"
#include "tally.h"

namespace halograph {
namespace {

// For rows that are visited in no order: asks for a later row's offset, and for a nearer row's first entries.
void prefetch_rows(const Csr& graph, const int32_t* rows, int64_t i, int64_t count) {
  if (i + 12 < count) __builtin_prefetch(graph.offsets + rows[i + 12]);
  if (i + 6 >= count) return;
  const int64_t first = graph.offsets[rows[i + 6]];
  for (int64_t e : {first, first + 16, first + 32}) {
    __builtin_prefetch(graph.neighbours + std::min(e, graph.offsets[rows[i + 6] + 1]));
  }
}

// Asks for the values of a row's first neighbours.
template <typename T>
void prefetch_values(const Csr& graph, int32_t v, const T* values) {
  const int64_t end = std::min(graph.offsets[v + 1], graph.offsets[v] + Tally::kAhead);
  for (int64_t e = graph.offsets[v]; e < end; ++e) __builtin_prefetch(values + graph.neighbours[e]);
}

struct KeyedEdge {
  int64_t key;  // the upper half of the source's, and then the source's position
  int64_t edge;

  bool operator<(const KeyedEdge& other) const { return key < other.key; }
};

// Keys are hashes, so their top bits deal a row into buckets of which few hold two, and little is left to compare.
class KeySorter {
 public:
  std::vector<KeyedEdge>& sorted(const std::vector<KeyedEdge>& edges) {
    int bits = 1;
    while ((size_t{1} << bits) < 2 * edges.size() && bits < kMostBits) ++bits;
    auto bucket = [&](const KeyedEdge& each) { return (uint64_t(each.key) ^ uint64_t{1} << 63) >> (64 - bits); };
    starts_.assign(size_t{1} << bits, 0);
    uint32_t fullest = 0, start = 0;
    for (const KeyedEdge& each : edges) fullest = std::max(fullest, ++starts_[bucket(each)]);
    for (uint32_t& size : starts_) start += std::exchange(size, start);
    sorted_.resize(edges.size());
    for (const KeyedEdge& each : edges) sorted_[starts_[bucket(each)]++] = each;
    if (fullest > kMostInserted) {
      std::sort(sorted_.begin(), sorted_.end());
      return sorted_;
    }
    for (size_t i = 1; i < sorted_.size(); ++i) {
      for (size_t j = i; j > 0 && sorted_[j] < sorted_[j - 1]; --j) std::swap(sorted_[j], sorted_[j - 1]);
    }
    return sorted_;
  }

 private:
  static constexpr int kMostBits = 20;
  static constexpr uint32_t kMostInserted = 32;  // into one bucket, as insertion is quadratic

  std::vector<uint32_t> starts_;
  std::vector<KeyedEdge> sorted_;
};

}  // namespace

// Each node's in- and out-neighbours, once each and without itself. `degrees` is in-degree plus out-degree.
Rows undirected_rows(const Csr& graph, const int64_t* degrees, int32_t start, int32_t stop) {
  Rows rows;
  auto cursor = on_huge_pages<int64_t>(stop - start);
  int64_t size = 0;
  for (int32_t v = start; v < stop; ++v) {
    cursor[v - start] = size;
    size += degrees[v];
  }
  rows.neighbours = on_huge_pages<int32_t>(size);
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
  const int64_t count = members.offsets[members.nodes];
  for (int32_t c = start; c < stop; ++c) {
    const int64_t first = members.offsets[c], last = members.offsets[c + 1];
    int64_t edges = 0;
    for (int64_t i = first; i < last; ++i) edges += graph.degree(members.neighbours[i]);
    tally.reset(edges);
    for (int64_t i = first; i < last; ++i) {
      prefetch_rows(graph, members.neighbours, i, count);
      if (i + 1 < count) prefetch_values(graph, members.neighbours[i + 1], cluster);
      tally.add_row(graph, members.neighbours[i], cluster, members.neighbours[i] + 1);
    }
    const size_t before = rows.neighbours.size();
    for (int64_t i = 0; i < tally.size(); ++i) {
      const auto [other, weight] = tally[i];
      if (other == c) continue;
      rows.neighbours.push_back(other);
      rows.weights.push_back(std::min<int64_t>(weight, std::numeric_limits<int32_t>::max()));
    }
    rows.lengths.push_back(rows.neighbours.size() - before);
  }
  return rows;
}

// The given rows one after another, with sources renamed to their positions and in the order of their `keys`.
// A node's `keyed_position` is its key with its position as the lower half, so that an edge takes one miss to memory.
void permute_rows(const Csr& graph, const float* weights, const int32_t* rows, int64_t count,
                  const int64_t* keyed_position, const int64_t* keys, int32_t* sources_out, float* weights_out) {
  auto undecided = [](const KeyedEdge& a, const KeyedEdge& b) { return a.key >> 32 == b.key >> 32; };
  auto by_whole_key = [&](const KeyedEdge& a, const KeyedEdge& b) {
    return std::pair(keys[graph.neighbours[a.edge]], a.edge) < std::pair(keys[graph.neighbours[b.edge]], b.edge);
  };
  std::vector<KeyedEdge> edges;
  KeySorter sorter;
  for (int64_t i = 0; i < count; ++i) {
    prefetch_rows(graph, rows, i, count);
    edges.resize(graph.degree(rows[i]));
    for (int64_t k = 0, e = graph.offsets[rows[i]]; k < int64_t(edges.size()); ++k, ++e) {
      edges[k] = {keyed_position[graph.neighbours[e]], e};
    }
    if (i + 1 < count) prefetch_values(graph, rows[i + 1], keyed_position);
    std::vector<KeyedEdge>& row = sorter.sorted(edges);
    if (std::adjacent_find(row.begin(), row.end(), undecided) != row.end()) {
      std::sort(row.begin(), row.end(), by_whole_key);
    }
    for (const KeyedEdge& each : row) {
      *sources_out++ = int32_t(each.key);
      if (weights) *weights_out++ = weights[each.edge];
    }
  }
}

}  // namespace halograph
