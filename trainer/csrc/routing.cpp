// Which rows must cross between ranks, given each node's owner. The planner counts what these functions list, and the
// ranks send it. No result depends on how the nodes are numbered, as the two number them differently.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace nb = nanobind;

namespace {

template <typename T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByLink = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;  // [sender, receiver]
using Ints = std::vector<int32_t>;

template <typename T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T>& values) {
  auto* kept = new std::vector<T>(std::move(values));
  nb::capsule owner(kept, [](void* pointer) noexcept { delete static_cast<std::vector<T>*>(pointer); });
  return {kept->data(), {kept->size()}, owner};
}

struct Pairs {
  Ints nodes, ranks;

  void add(int32_t node, int32_t rank) {
    nodes.push_back(node);
    ranks.push_back(rank);
  }
  nb::tuple release() { return nb::make_tuple(to_numpy(nodes), to_numpy(ranks)); }
};

// The nodes of rank r are nodes[starts[r]] to nodes[starts[r + 1]].
struct Members {
  Ints starts, nodes;

  Members(const Vector<int32_t>& owner, int32_t ranks) : starts(ranks + 1), nodes(owner.size()) {
    for (size_t v = 0; v < owner.size(); ++v) ++starts[owner(v) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    Ints next = starts;
    for (size_t v = 0; v < owner.size(); ++v) nodes[next[owner(v)]++] = v;
  }
};

// The remote nodes whose first layer each rank computes again, and those whose features it holds besides.
// A neighbour is recomputed if it has fewer in-edges than `recompute` says, and held if `hold` is set or a recomputed
// node needs it.
nb::tuple copies(Vector<int64_t> offsets, Vector<int32_t> sources, Vector<int32_t> owner, ByLink recompute,
                 ByLink hold) {
  Pairs recomputed, held;
  {
    nb::gil_scoped_release release;
    const int32_t ranks = hold.shape(0);
    const Members members(owner, ranks);
    Ints seen(owner.size(), -1), taken(owner.size(), -1);
    for (int32_t rank = 0; rank < ranks; ++rank) {
      const size_t first_recomputed = recomputed.nodes.size();
      for (int32_t m = members.starts[rank]; m < members.starts[rank + 1]; ++m)
        seen[members.nodes[m]] = taken[members.nodes[m]] = rank;
      for (int32_t m = members.starts[rank]; m < members.starts[rank + 1]; ++m) {
        const int32_t v = members.nodes[m];
        for (int64_t e = offsets(v); e < offsets(v + 1); ++e) {
          const int32_t u = sources(e);
          if (seen[u] == rank) continue;
          seen[u] = rank;
          const bool again = offsets(u + 1) - offsets(u) < recompute(owner(u), rank);
          if (!again && !hold(owner(u), rank)) continue;
          (again ? recomputed : held).add(u, rank);
          taken[u] = rank;
        }
      }
      for (size_t r = first_recomputed; r < recomputed.nodes.size(); ++r) {
        const int32_t v = recomputed.nodes[r];
        for (int64_t e = offsets(v); e < offsets(v + 1); ++e)
          if (std::exchange(taken[sources(e)], rank) != rank) held.add(sources(e), rank);
      }
    }
  }
  return nb::make_tuple(recomputed.release(), held.release());
}

// The edges over one link, grouped by destination.
struct Cut {
  Ints targets;
  std::vector<int64_t> starts, edges;
};

// The sources in a minimum vertex cover of a bipartite graph; destinations cover the other edges (Konig's theorem).
// They are the sources that alternating paths reach from unmatched destinations, whichever maximum matching is found.
std::vector<char> covering_sources(const std::vector<int64_t>& starts, const Ints& source_of, int32_t sources) {
  const int32_t targets = starts.size() - 1;
  Ints source_mate(sources, -1), target_mate(targets, -1), parent(sources), root(targets), queue;
  std::vector<char> reached;
  // Each phase grows a tree from every unmatched destination at once, and flips at most one path in each.
  for (bool grew = true; grew;) {
    grew = false;
    reached.assign(sources, false);
    queue.clear();
    for (int32_t t = 0; t < targets; ++t)
      if (target_mate[t] < 0) queue.push_back(root[t] = t);
    for (size_t head = 0; head < queue.size(); ++head) {
      const int32_t t = queue[head];
      for (int64_t e = starts[t]; e < starts[t + 1] && target_mate[root[t]] < 0; ++e) {
        int32_t s = source_of[e];
        if (std::exchange(reached[s], true)) continue;
        parent[s] = t;
        if (source_mate[s] >= 0) {
          root[source_mate[s]] = root[t];
          queue.push_back(source_mate[s]);
          continue;
        }
        for (grew = true; s >= 0; s = std::exchange(target_mate[parent[s]], s)) source_mate[s] = parent[s];
      }
    }
  }
  return reached;
}

// How one layer's remote edges are served: (source, consumer) for whole rows, (destination, contributor) for partial
// sums, the summed edges with their destinations, and how many edges each rank serves from whole rows.
// Edges from a rank's `local` copies, which are listed by rank, need neither.
// Pairs of ranks with one number in `covers` share a cover; those with -1 send whole rows only.
nb::tuple crossings(Vector<int64_t> offsets, Vector<int32_t> sources, Vector<int32_t> owner,
                    Vector<int32_t> local_nodes, Vector<int32_t> local_ranks, ByLink covers, int32_t num_covers) {
  Pairs rows, partials;
  std::vector<int64_t> summed;
  Ints summed_targets;
  std::vector<int64_t> far_edges(covers.shape(0));
  {
    nb::gil_scoped_release release;
    const int32_t ranks = covers.shape(0);
    const Members members(owner, ranks);
    std::vector<Cut> cuts(num_covers);
    Ints served(owner.size(), -1);  // by node: the last rank to have it locally, or that plus `ranks` to receive it
    size_t next_local = 0;
    for (int32_t rank = 0; rank < ranks; ++rank) {
      for (; next_local < local_nodes.size() && local_ranks(next_local) == rank; ++next_local)
        served[local_nodes(next_local)] = rank;
      for (int32_t m = members.starts[rank]; m < members.starts[rank + 1]; ++m) served[members.nodes[m]] = rank;
      for (int32_t m = members.starts[rank]; m < members.starts[rank + 1]; ++m) {
        const int32_t v = members.nodes[m];
        for (int64_t e = offsets(v); e < offsets(v + 1); ++e) {
          const int32_t u = sources(e);
          if (served[u] == rank) continue;
          ++far_edges[rank];
          if (served[u] == rank + ranks) continue;
          const int64_t cover = covers(owner(u), rank);
          if (cover < 0) {
            served[u] = rank + ranks;
            rows.add(u, rank);
            continue;
          }
          Cut& cut = cuts[cover];
          if (cut.targets.empty() || cut.targets.back() != v) {
            cut.targets.push_back(v);
            cut.starts.push_back(cut.edges.size());
          }
          cut.edges.push_back(e);
        }
      }
    }

    Ints number(num_covers ? owner.size() : 0, -1), nodes, source_of;
    for (Cut& cut : cuts) {
      nodes.clear();
      source_of.clear();
      for (int64_t e : cut.edges) {
        if (number[sources(e)] < 0) {
          number[sources(e)] = nodes.size();
          nodes.push_back(sources(e));
        }
        source_of.push_back(number[sources(e)]);
      }
      for (int32_t u : nodes) number[u] = -1;
      cut.starts.push_back(cut.edges.size());
      const std::vector<char> whole = covering_sources(cut.starts, source_of, nodes.size());
      Ints last_consumer(nodes.size(), -1), last_target(ranks, -1);  // destinations come rank by rank
      for (size_t t = 0; t < cut.targets.size(); ++t) {
        const int32_t v = cut.targets[t];
        for (int64_t i = cut.starts[t]; i < cut.starts[t + 1]; ++i) {
          const int32_t s = source_of[i], u = nodes[s];
          if (whole[s]) {
            if (std::exchange(last_consumer[s], owner(v)) != owner(v)) rows.add(u, owner(v));
            continue;
          }
          if (std::exchange(last_target[owner(u)], v) != v) partials.add(v, owner(u));
          summed.push_back(cut.edges[i]);
          summed_targets.push_back(v);
          --far_edges[owner(v)];
        }
      }
      cut = {};
    }
  }
  return nb::make_tuple(rows.release(), partials.release(), to_numpy(summed), to_numpy(summed_targets),
                        to_numpy(far_edges));
}

}  // namespace

NB_MODULE(_routing, module) {
  module.def("copies", &copies);
  module.def("crossings", &crossings);
}
