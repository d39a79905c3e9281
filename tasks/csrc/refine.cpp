// Moves single nodes between parts: first until every load is within its bounds, then while the cut shrinks.
#include <algorithm>
#include <queue>
#include <utility>

#include "graph.h"
#include "tally.h"

namespace halograph {
namespace {

// A node of higher degree is not looked at again whenever a neighbour moves, which would be quadratic on a star.
constexpr int64_t kHubDegree = 256;

struct Move {
  int32_t to = -1;
  int64_t gain = 0;  // the fall in the cut's weight
};

template <typename Part>
class Refiner {
 public:
  Refiner(const Csr& graph, Loads loads, int32_t parts, Loads lows, Loads highs, Part* owner)
      : graph_(graph),
        loads_(loads),
        lows_(lows),
        highs_(highs),
        parts_(parts),
        owner_(owner),
        held_(int64_t{parts} * loads.kinds),
        tally_(parts) {
    for (int32_t v = 0; v < graph.nodes; ++v) add(v, owner[v], 1);
  }

  // Makes the cheapest moves that bring loads nearer their bounds. A move makes its neighbours' moves cheaper,
  // so whole regions change hands. Where each node weighs 1 in one kind, this always ends within the bounds.
  void balance() {
    for (bool progress = true; progress && !balanced();) {
      progress = false;
      std::priority_queue<std::pair<float, int32_t>> queue;
      auto offer = [&](int32_t v) {
        const Move move = best_relief(v);
        if (move.to >= 0) queue.emplace(priority(v, move), v);
      };
      for (int32_t v = 0; v < graph_.nodes; ++v) offer(v);
      while (!queue.empty() && !balanced()) {
        const auto [promised, v] = queue.top();
        queue.pop();
        const Move move = best_relief(v);
        if (move.to < 0) continue;
        if (priority(v, move) < promised) {
          queue.emplace(priority(v, move), v);
          continue;
        }
        const int32_t from = owner_[v];
        apply(v, move.to);
        progress = true;
        // The bound keeps the queue's memory proportional to the nodes.
        for (int64_t e = graph_.offsets[v]; e < graph_.offsets[v + 1] && queue.size() / 2 < size_t(graph_.nodes); ++e) {
          const int32_t u = graph_.neighbours[e];
          if (owner_[u] == from && graph_.degree(u) <= kHubDegree) offer(u);
        }
      }
    }
  }

  // Greedy sweeps. After the first, only the nodes near a move and those that lacked room are visited.
  void improve(int rounds) {
    std::vector<bool> active(graph_.nodes, true);
    for (int round = 0; round < rounds; ++round) {
      bool moved = false;
      for (int32_t v = 0; v < graph_.nodes; ++v) {
        if (!active[v]) continue;
        active[v] = !is_mostly_at_home(graph_, v, owner_);
        if (!active[v]) continue;
        tally_.of_row(graph_, v, owner_);
        const int64_t at_home = tally_.weight_of(owner_[v]);
        Move best;
        bool blocked = false;
        for (int64_t i = 0; i < tally_.size(); ++i) {
          const int32_t part = tally_[i].group;
          const int64_t gain = tally_[i].weight - at_home;
          if (part == owner_[v] || gain <= best.gain) continue;
          if (relief(v, part) >= 0) {
            best = {part, gain};
          } else {
            blocked = true;
          }
        }
        active[v] = blocked;
        if (best.to < 0) continue;
        apply(v, best.to);
        moved = true;
        for (int64_t e = graph_.offsets[v]; e < graph_.offsets[v + 1]; ++e) active[graph_.neighbours[e]] = true;
      }
      if (!moved) break;
    }
  }

 private:
  int64_t excess(int32_t part, int kind, int64_t change) const {
    const int64_t load = held_[int64_t{part} * loads_.kinds + kind] + change;
    return std::max<int64_t>({0, load - highs_[part][kind], lows_[part][kind] - load});
  }

  bool balanced() const {
    for (int32_t part = 0; part < parts_; ++part) {
      for (int k = 0; k < loads_.kinds; ++k) {
        if (excess(part, k, 0) > 0) return false;
      }
    }
    return true;
  }

  // How much nearer their bounds the loads come if v moves; -1 if any kind ends up further away.
  int64_t relief(int32_t v, int32_t to) const {
    const int32_t from = owner_[v];
    int64_t total = 0;
    for (int k = 0; k < loads_.kinds; ++k) {
      const int64_t load = loads_[v][k];
      const int64_t fall = excess(from, k, 0) + excess(to, k, 0) - excess(from, k, -load) - excess(to, k, load);
      if (fall < 0) return -1;
      total += fall;
    }
    return total;
  }

  Move best_relief(int32_t v) {
    Move best;
    for (int32_t part = 0; part < parts_; ++part) {
      if (part == owner_[v] || relief(v, part) <= 0) continue;
      if (best.to < 0) tally_.of_row(graph_, v, owner_);
      const int64_t gain = tally_.weight_of(part) - tally_.weight_of(owner_[v]);
      if (best.to < 0 || gain > best.gain) best = {part, gain};
    }
    return best;
  }

  float priority(int32_t v, Move move) const { return float(move.gain) / float(relief(v, move.to)); }

  void add(int32_t v, int32_t part, int sign) {
    for (int k = 0; k < loads_.kinds; ++k) held_[int64_t{part} * loads_.kinds + k] += sign * loads_[v][k];
  }

  void apply(int32_t v, int32_t to) {
    add(v, owner_[v], -1);
    add(v, to, 1);
    owner_[v] = to;
  }

  const Csr& graph_;
  Loads loads_, lows_, highs_;
  int32_t parts_;
  Part* owner_;
  std::vector<int64_t> held_;
  Tally tally_;
};

}  // namespace

void refine(const Csr& graph, Loads loads, int32_t parts, Loads lows, Loads highs, int rounds, int32_t* owner) {
  auto run = [&](auto* owners) {
    Refiner refiner(graph, loads, parts, lows, highs, owners);
    refiner.balance();
    refiner.improve(rounds);
  };
  if (parts > 256) return run(owner);
  // Every edge looks up an owner, and four times as many of these fit in the processor's caches.
  auto narrow = on_huge_pages<uint8_t>(graph.nodes);
  std::copy_n(owner, graph.nodes, narrow.begin());
  run(narrow.data());
  std::copy(narrow.begin(), narrow.end(), owner);
}

}  // namespace halograph
