// The loops of ingestion that touch every edge: looking up ids, and taking sorted edge codes apart.
#include <algorithm>

#include "graph.h"

namespace halograph {
namespace {

constexpr int64_t kAhead = 32;  // look-ups whose slots are on their way from memory

// A slot is three 32-bit words: both halves of the id, and then the node's index, or -1 if it is free.
constexpr int kSlotWords = 3;

int64_t home(uint64_t id, int64_t slots) { return __uint128_t{mix(id)} * uint64_t(slots) >> 64; }

// The slot that holds `id`, or the free one that would.
int64_t probe(const int32_t* table, int64_t slots, uint64_t id, int64_t slot) {
  for (;; slot = slot + 1 == slots ? 0 : slot + 1) {
    const int32_t* held = table + slot * kSlotWords;
    if ((held[0] == int32_t(id) && held[1] == int32_t(id >> 32)) || held[2] < 0) return slot;
  }
}

template <typename Visit>
void probe_all(const int32_t* table, int64_t slots, const uint64_t* ids, int64_t count, Visit visit) {
  int64_t homes[kAhead];
  for (int64_t i = -kAhead; i < count; ++i) {
    int64_t& waiting = homes[(i + kAhead) % kAhead];
    if (i >= 0) visit(i, probe(table, slots, ids[i], waiting) * kSlotWords);
    if (i + kAhead >= count) continue;
    waiting = home(ids[i + kAhead], slots);
    __builtin_prefetch(table + waiting * kSlotWords);
    __builtin_prefetch(table + std::min(waiting + 1, slots - 1) * kSlotWords + 2);
  }
}

uint64_t edge_hash(int32_t src, int32_t dst) { return mix(uint64_t(dst) << 32 | uint64_t(src) << 1); }

}  // namespace

// `table` starts as all -1, and has more slots than there are ids.
void insert_ids(int32_t* table, int64_t slots, const uint64_t* ids, int64_t count) {
  probe_all(table, slots, ids, count, [&](int64_t i, int64_t at) {
    table[at] = int32_t(ids[i]), table[at + 1] = int32_t(ids[i] >> 32), table[at + 2] = int32_t(i);
  });
}

void find_ids(const int32_t* table, int64_t slots, const uint64_t* ids, int64_t count, int32_t* nodes) {
  probe_all(table, slots, ids, count, [&](int64_t i, int64_t at) { nodes[i] = table[at + 2]; });
}

// Each edge among sorted codes, once. A code is dst << 32 | src << 1, with a low bit if the edge is an added reverse.
EdgeCounts distinct_edges(const int64_t* codes, int64_t count, int32_t* src, int32_t* dst) {
  EdgeCounts counts;
  for (int64_t i = 0; i < count; ++i) {
    if (i > 0 && codes[i] >> 1 == codes[i - 1] >> 1) continue;
    src[counts.distinct] = uint32_t(codes[i]) >> 1;
    dst[counts.distinct++] = codes[i] >> 32;
    counts.reverses += codes[i] & 1;
  }
  return counts;
}

uint64_t imbalance(const int32_t* src, const int32_t* dst, int64_t count) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += edge_hash(src[i], dst[i]) - edge_hash(dst[i], src[i]);
  return sum;
}

void count_nodes(const int32_t* nodes, int64_t count, int64_t* counts) {
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(counts + nodes[i + kAhead], 1);
    ++counts[nodes[i]];
  }
}

}  // namespace halograph
