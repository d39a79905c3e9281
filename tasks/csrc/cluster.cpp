// Traversals of an undirected graph that bring neighbours together: into clusters, or into one order.
#include <algorithm>
#include <numeric>

#include "graph.h"
#include "tally.h"

namespace halograph {
namespace {

class Clustering {
 public:
  Clustering(const Csr& graph, Loads loads, const int64_t* limits)
      : label(on_huge_pages<int32_t>(graph.nodes)),
        graph_(graph),
        loads_(loads),
        limits_(limits),
        held_(on_huge_pages<int64_t>(int64_t{graph.nodes} * loads.kinds)),
        tally_(graph.nodes) {
    std::iota(label.begin(), label.end(), 0);
    std::copy(loads[0], loads[graph.nodes], held_.begin());
  }

  // Moves each node to the cluster with room that it has most edges to, and returns how many moved.
  int64_t sweep(uint64_t round) {
    int64_t moved = 0;
    for (int32_t v = 0; v < graph_.nodes; ++v) {
      if (round > 0 && is_mostly_at_home(graph_, v, label.data())) continue;
      tally_.of_row(graph_, v, label.data());
      if (tally_.weight_of(label[v]) == tally_.most()) continue;
      const uint64_t salt = mix(round << 32 | v);
      // A look at a cluster's room is a miss to memory, and the first choice nearly always has some.
      int32_t best = choose(v, salt, tally_.most(), [](int32_t) { return true; });
      if (!fits(v, best)) best = choose(v, salt, 0, [&](int32_t c) { return fits(v, c); });
      if (best != label[v]) move(v, best), ++moved;
    }
    return moved;
  }

  // The leaves of a full hub, and isolated nodes, have no cluster to join and would never shrink.
  // Those that wanted the same cluster are interchangeable to a partitioner, so they join each other.
  void gather_loners() {
    std::vector<int32_t> size(graph_.nodes), waiting(int64_t{graph_.nodes} + 1, -1);
    for (int32_t c : label) ++size[c];
    for (int32_t v = 0; v < graph_.nodes; ++v) {
      if (size[label[v]] != 1) continue;
      tally_.of_row(graph_, v, label.data());
      Tally::Sum wanted = {graph_.nodes, 0};
      for (int64_t i = 0; i < tally_.size(); ++i) {
        if (tally_[i].weight > wanted.weight) wanted = tally_[i];
      }
      int32_t& open = waiting[wanted.group];
      if (open >= 0 && fits(v, open)) {
        move(v, open);
      } else {
        open = label[v];
      }
    }
  }

  std::vector<int32_t> label;

 private:
  int64_t* held(int32_t cluster) { return held_.data() + int64_t{cluster} * loads_.kinds; }

  // The cluster that v has most edges to, by its tally, of those that are `open`. Staying wins a tie. Other ties go by
  // a hash: by index, one label would flood the graph across community borders.
  template <typename Open>
  int32_t choose(int32_t v, uint64_t salt, int64_t fewest_edges, Open open) {
    Tally::Sum best = {label[v], tally_.weight_of(label[v])};
    uint64_t best_draw = UINT64_MAX;
    for (int64_t i = 0; i < tally_.size(); ++i) {
      const Tally::Sum other = tally_[i];
      if (other.weight < fewest_edges) continue;
      const uint64_t draw = mix(salt + other.group);
      if (((other.weight > best.weight) | ((other.weight == best.weight) & (draw > best_draw))) && open(other.group)) {
        best = other, best_draw = draw;
      }
    }
    return best.group;
  }

  bool fits(int32_t v, int32_t cluster) {
    for (int k = 0; k < loads_.kinds; ++k) {
      if (held(cluster)[k] + loads_[v][k] > limits_[k]) return false;
    }
    return true;
  }

  void move(int32_t v, int32_t cluster) {
    for (int k = 0; k < loads_.kinds; ++k) {
      held(label[v])[k] -= loads_[v][k];
      held(cluster)[k] += loads_[v][k];
    }
    label[v] = cluster;
  }

  const Csr& graph_;
  Loads loads_;
  const int64_t* limits_;
  std::vector<int64_t> held_;
  Tally tally_;
};

}  // namespace

// Size-constrained label propagation. Clusters are numbered from 0 by first appearance.
std::vector<int32_t> propagate_labels(const Csr& graph, Loads loads, const int64_t* limits, int rounds) {
  Clustering clustering(graph, loads, limits);
  for (int round = 0; round < rounds; ++round) {
    if (clustering.sweep(round) <= graph.nodes / 100) break;
  }
  clustering.gather_loners();
  std::vector<int32_t> number(graph.nodes, -1);
  int32_t count = 0;
  for (int32_t& c : clustering.label) {
    if (number[c] < 0) number[c] = count++;
    c = number[c];
  }
  return std::move(clustering.label);
}

// Breadth first from each component's node of least degree, taking a node's new neighbours by rising degree.
// SciPy's version sorts them by insertion, which is quadratic at a hub.
std::vector<int32_t> cuthill_mckee(const Csr& graph, const int32_t* by_degree) {
  std::vector<int32_t> order;
  order.reserve(graph.nodes);
  std::vector<bool> reached(graph.nodes);
  auto reach = [&](int32_t v) {
    if (reached[v]) return;
    reached[v] = true;
    order.push_back(v);
  };
  size_t next = 0;
  for (int32_t i = 0; i < graph.nodes; ++i) {
    reach(by_degree[i]);
    while (next < order.size()) {
      if (next + 8 < order.size()) __builtin_prefetch(graph.offsets + order[next + 8]);
      if (next + 4 < order.size()) __builtin_prefetch(graph.neighbours + graph.offsets[order[next + 4]]);
      const int32_t v = order[next++];
      const size_t first = order.size();
      for (int64_t e = graph.offsets[v]; e < graph.offsets[v + 1]; ++e) reach(graph.neighbours[e]);
      std::sort(order.begin() + first, order.end(), [&](int32_t a, int32_t b) {
        return std::pair(graph.degree(a), a) < std::pair(graph.degree(b), b);
      });
    }
  }
  return order;
}

}  // namespace halograph
