// Neighbour sampling whose every draw is a hash of (stream, the node's key, the draw's number), so that a node gets
// the same neighbours on any rank, in any batch and with any thread count.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <vector>

#include "sampling.h"

namespace {

constexpr int64_t kEdgesWorthThreads = 1 << 15;
constexpr int64_t kRowsAtOnce = 128;  // their sources are read together, so that the misses in memory overlap

// A node's in-edges, and the ascending places of those among them that are hidden.
struct Row {
  Row(const int64_t* offsets, const Vector<const int64_t>& all_hidden, int32_t node) : first(offsets[node]) {
    const int64_t* end = all_hidden.data() + all_hidden.shape(0);
    hidden = std::lower_bound(all_hidden.data(), end, first);
    hidden_end = std::lower_bound(hidden, end, offsets[node + 1]);
    degree = offsets[node + 1] - first - (hidden_end - hidden);
  }

  void pick(int64_t wanted, uint64_t stream, int64_t key, int64_t* chosen) const {
    if (wanted == degree) {
      for (int64_t i = 0; i < degree; ++i) chosen[i] = first + i;
    } else {
      choose(first, degree, wanted, mix(stream ^ mix(key)), chosen);
    }
    if (hidden == hidden_end) return;
    const int64_t* next = hidden;
    for (int64_t i = 0; i < wanted; ++i) {
      while (next != hidden_end && *next <= chosen[i] + (next - hidden)) ++next;
      chosen[i] += next - hidden;
    }
  }

  int64_t first, degree;  // `degree` counts the visible ones
  const int64_t *hidden, *hidden_end;
};

// Gives each target `fanout` edges, or all that it has if they are fewer or `fanout` is negative. `scale` gets each
// one's degree over that number. Returns whether any edge is left out.
bool count_edges(Vector<const int64_t> offsets, Vector<const int64_t> hidden, Vector<const int32_t> targets,
                 int64_t fanout, Vector<int64_t> block_offsets, Vector<double> scale) {
  const size_t rows = targets.shape(0);
  if (block_offsets.shape(0) != rows + 1 || scale.shape(0) != rows)
    throw std::invalid_argument("count_edges: the arrays' lengths disagree");
  const int32_t* target = targets.data();
  int64_t* ends = block_offsets.data();
  bool leaves_out = false;
  ends[0] = 0;
  for (size_t i = 0; i < rows; ++i) {
    const int64_t degree = Row(offsets.data(), hidden, target[i]).degree;
    const int64_t wanted = fanout < 0 ? degree : std::min(degree, fanout);
    ends[i + 1] = ends[i] + wanted;
    scale.data()[i] = static_cast<double>(std::max<int64_t>(degree, 1)) / std::max<int64_t>(wanted, 1);
    leaves_out |= wanted < degree;
  }
  return leaves_out;
}

// Chooses as many in-edges of each target as `count_edges` said, and leaves their sources in `block_sources`.
// `places` gets the edges' places in the topology, if it is given.
void pick_sources(Vector<const int64_t> offsets, Vector<const int32_t> sources, Vector<const int64_t> keys,
                  Vector<const int64_t> hidden, Vector<const int32_t> targets, Vector<const int64_t> block_offsets,
                  uint64_t stream, Vector<int32_t> block_sources, std::optional<Vector<int64_t>> places) {
  const int64_t rows = targets.shape(0), total = block_sources.shape(0);
  if (block_offsets.shape(0) != targets.shape(0) + 1 || block_offsets(rows) != total ||
      offsets.shape(0) != keys.shape(0) + 1 || (places && places->shape(0) != block_sources.shape(0)))
    throw std::invalid_argument("pick_sources: the arrays' lengths disagree");
  const int64_t *starts = block_offsets.data(), *key = keys.data();
  const int32_t *target = targets.data(), *source = sources.data();
#pragma omp parallel if (total > kEdgesWorthThreads)
  {
    std::vector<int64_t> scratch;
#pragma omp for schedule(dynamic)
    for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
      const int64_t stop = std::min(first + kRowsAtOnce, rows), base = starts[first], count = starts[stop] - base;
      if (!places && static_cast<int64_t>(scratch.size()) < count) scratch.resize(count);
      int64_t* chosen = places ? places->data() + base : scratch.data();
      for (int64_t i = first; i < stop; ++i) {
        if (i + kPrefetchDistance < rows) {
          __builtin_prefetch(offsets.data() + target[i + kPrefetchDistance]);
          __builtin_prefetch(key + target[i + kPrefetchDistance]);
        }
        const Row row(offsets.data(), hidden, target[i]);
        row.pick(starts[i + 1] - starts[i], stream, key[target[i]], chosen + starts[i] - base);
      }
      int32_t* found = block_sources.data() + base;
      for (int64_t e = 0; e < count; ++e) found[e] = source[chosen[e]];
    }
  }
}

// Numbers the block's nodes, targets first, rewrites `sources` with those numbers, and returns how many there are.
// `slots` is scratch space with an entry for each node of the graph: all -1 on entry, and again on return.
int64_t renumber(Vector<const int32_t> targets, Vector<int32_t> sources, Vector<int32_t> slots, Vector<int32_t> nodes) {
  const size_t total = sources.shape(0);
  if (nodes.shape(0) <= targets.shape(0) + std::min(total, slots.shape(0)))
    throw std::invalid_argument("renumber: the output is too short");
  int32_t *slot_of = slots.data(), *source = sources.data(), *node = nodes.data(), count = 0;
  for (size_t row = 0; row < targets.shape(0); ++row, ++count) slot_of[node[count] = targets(row)] = count;
  for (size_t e = 0; e < total; ++e) {
    if (e + kPrefetchDistance < total) __builtin_prefetch(slot_of + source[e + kPrefetchDistance], 1);
    // Without a branch, as whether a source is new is hard to predict. That takes one spare entry in `nodes`.
    const int32_t from = source[e], is_new = slot_of[from] < 0;
    node[count] = from;
    source[e] = slot_of[from] += is_new * (count + 1);
    count += is_new;
  }
  for (int32_t i = 0; i < count; ++i) slot_of[node[i]] = -1;
  return count;
}

}  // namespace

NB_MODULE(_sampler, module) {
  using namespace nb::literals;
  using Released = nb::call_guard<nb::gil_scoped_release>;
  module.def("count_edges", &count_edges, Released());
  module.def("pick_sources", &pick_sources, "offsets"_a, "sources"_a, "keys"_a, "hidden"_a, "targets"_a,
             "block_offsets"_a, "stream"_a, "block_sources"_a, "places"_a.none(), Released());
  module.def("renumber", &renumber, Released());
  define_typed_sampler(module);
}
