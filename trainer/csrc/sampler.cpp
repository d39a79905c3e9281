// Neighbour sampling whose every draw is a hash of (stream, the node's key, the draw's number), so that a node gets
// the same neighbours on any rank, in any batch and with any thread count.
#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "sampling.h"

namespace {

constexpr int64_t kEdgesWorthThreads = 1 << 15;

// Fills `edges` with the chosen in-edges of each target; `block_offsets` says how many each one gets.
void pick_edges(Vector<const int64_t> offsets, Vector<const int64_t> keys, Vector<const int32_t> targets,
                Vector<const int64_t> block_offsets, uint64_t stream, Vector<int64_t> edges) {
  const int64_t count = targets.shape(0), total = edges.shape(0);
  if (block_offsets.shape(0) != targets.shape(0) + 1 || block_offsets(count) != total ||
      offsets.shape(0) != keys.shape(0) + 1)
    throw std::invalid_argument("pick_edges: the arrays' lengths disagree");
#pragma omp parallel for schedule(dynamic, 256) if (total > kEdgesWorthThreads)
  for (int64_t row = 0; row < count; ++row) {
    const int64_t node = targets(row), first = offsets(node), degree = offsets(node + 1) - first;
    const int64_t wanted = block_offsets(row + 1) - block_offsets(row);
    int64_t* chosen = edges.data() + block_offsets(row);
    if (wanted == degree) {
      for (int64_t i = 0; i < degree; ++i) chosen[i] = first + i;
    } else {
      choose(first, degree, wanted, mix(stream ^ mix(keys(node))), chosen);
    }
  }
}

// Numbers the block's nodes, targets first, and returns how many there are. `slots` is scratch space with an entry for
// each node of the graph: all -1 on entry, and again on return.
int64_t renumber(Vector<const int32_t> sources, Vector<const int64_t> edges, Vector<const int32_t> targets,
                 Vector<int32_t> slots, Vector<int32_t> block_sources, Vector<int32_t> nodes) {
  const int64_t total = edges.shape(0);
  if (block_sources.shape(0) != edges.shape(0) ||
      nodes.shape(0) < targets.shape(0) + std::min(edges.shape(0), slots.shape(0)))
    throw std::invalid_argument("renumber: the outputs are too short");
#pragma omp parallel for schedule(static) if (total > kEdgesWorthThreads)
  for (int64_t e = 0; e < total; ++e) block_sources(e) = sources(edges(e));

  int32_t count = 0;
  for (size_t row = 0; row < targets.shape(0); ++row) {
    slots(targets(row)) = count;
    nodes(count++) = targets(row);
  }
  for (int64_t e = 0; e < total; ++e) {
    if (e + kPrefetchDistance < total) __builtin_prefetch(&slots(block_sources(e + kPrefetchDistance)), 1);
    int32_t& slot = slots(block_sources(e));
    if (slot < 0) {
      slot = count;
      nodes(count++) = block_sources(e);
    }
    block_sources(e) = slot;
  }
  for (int32_t i = 0; i < count; ++i) slots(nodes(i)) = -1;
  return count;
}

}  // namespace

NB_MODULE(_sampler, module) {
  module.def("pick_edges", &pick_edges, nb::call_guard<nb::gil_scoped_release>());
  module.def("renumber", &renumber, nb::call_guard<nb::gil_scoped_release>());
  define_typed_sampler(module);
}
