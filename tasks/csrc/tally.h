// What clustering, contraction and refinement all ask of a node: how much of its edges' weight goes to each group.
#pragma once

#include <algorithm>

#include "graph.h"

namespace halograph {

// Sums edge weights by the group at the far end, and resets in time proportional to the groups seen.
// A few edges among many groups go into a small hash table, as a table of all groups would miss the cache on each.
class Tally {
 public:
  struct Sum {
    int32_t group;
    int64_t weight;  // 0 in a free slot
  };

  static constexpr int64_t kAhead = 32;  // edges, which are enough to cover a miss to memory

  explicit Tally(int64_t groups) : groups_(groups) { make_room(0); }

  // Forgets the sums, and makes room for those of so many edges.
  void reset(int64_t edges) {
    for (int64_t i = 0; i < count_; ++i) slots_[seen_[i]].weight = 0;
    count_ = most_ = 0;
    if (groups_ > int64_t{1} << kFewestBits) make_room(edges);
  }

  // Groups are asked for ahead of their use, as far as the start of row `until`. Those of a row that is not visited
  // next would be misses to memory for nothing.
  template <typename Group>
  void add_row(const Csr& graph, int32_t v, const Group* group, int32_t until) {
    const int64_t prefetch_end = graph.offsets[until] - kAhead;
    // Copies of the members, which the compiler would otherwise read again after every store.
    const Table table = this->table();
    const Csr rows = graph;
    uint32_t* seen = seen_.data();
    int64_t count = count_, most = most_;
    for (int64_t e = rows.offsets[v], end = rows.offsets[v + 1]; e < end; ++e) {
      if (e < prefetch_end) __builtin_prefetch(group + rows.neighbours[e + kAhead]);
      const int32_t u = rows.neighbours[e];
      if (u == v) continue;
      const int32_t g = group[u];
      const uint32_t slot = table.find(g);
      Sum& sum = table.slots[slot];
      seen[count] = slot;
      count += sum.weight == 0;  // no branch, since new and known groups come in no pattern
      sum = {g, sum.weight + rows.weight(e)};
      most = std::max(most, sum.weight);
    }
    count_ = count, most_ = most;
  }

  // Starts again with one row, in a sweep over all.
  template <typename Group>
  void of_row(const Csr& graph, int32_t v, const Group* group) {
    reset(graph.degree(v));
    add_row(graph, v, group, graph.nodes);
  }

  int64_t weight_of(int32_t group) { return slots_[table().find(group)].weight; }
  int64_t most() const { return most_; }

  // The groups seen, in the order of their first edges.
  int64_t size() const { return count_; }
  const Sum& operator[](int64_t i) const { return slots_[seen_[i]]; }

 private:
  static constexpr int64_t kSlotsPerEdge = 16;  // so that few look-ups need a second try
  static constexpr int kFewestBits = 11;         // 32 kB of slots, which the nearest cache holds

  struct Table {
    Sum* slots;
    uint32_t factor, shift, last;

    uint32_t find(int32_t group) const {
      uint32_t slot = uint32_t(group) * factor >> shift;
      // While the slot is taken, and by another group: as one comparison, so that it is one branch and seldom taken.
      while (__builtin_expect(std::min<uint64_t>(slots[slot].weight, uint32_t(slots[slot].group ^ group)) != 0, 0)) {
        slot = (slot + 1) & last;  // only a hashed table gets here
      }
      return slot;
    }
  };

  void make_room(int64_t edges) {
    int bits = kFewestBits;
    while ((int64_t{1} << bits) < kSlotsPerEdge * edges) ++bits;
    const bool hashed = (int64_t{1} << bits) < groups_;
    factor_ = hashed ? 0x9e3779b1u : 1;  // 2^32 over the golden ratio
    shift_ = hashed ? 32 - bits : 0;
    last_ = hashed ? (uint32_t{1} << bits) - 1 : std::max<int64_t>(groups_ - 1, 0);
    if (slots_.size() > last_) return;
    slots_.resize(size_t{last_} + 1);
    seen_.resize(size_t{last_} + 2);
  }

  Table table() { return {slots_.data(), factor_, shift_, last_}; }

  int64_t groups_, count_ = 0, most_ = 0;
  uint32_t factor_ = 1, shift_ = 0, last_ = 0;
  std::vector<Sum> slots_;
  std::vector<uint32_t> seen_;
};

// Whether at least half the weight of v's edges stays in its own group, so that no other group can have more.
// That is so for most nodes, and takes a fraction of a tally's time to find. For use in a sweep over all rows.
template <typename Group>
bool is_mostly_at_home(const Csr& graph, int32_t v, const Group* group) {
  const int64_t prefetch_end = graph.offsets[graph.nodes] - Tally::kAhead;
  const Group own = group[v];
  int64_t lead = 0;
  for (int64_t e = graph.offsets[v], end = graph.offsets[v + 1]; e < end; ++e) {
    if (e < prefetch_end) __builtin_prefetch(group + graph.neighbours[e + Tally::kAhead]);
    const int32_t u = graph.neighbours[e];
    if (u != v) lead += (2 * (group[u] == own) - 1) * graph.weight(e);
  }
  return lead >= 0;
}

}  // namespace halograph
