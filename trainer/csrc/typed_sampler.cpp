// Neighbour sampling by message type and in time. A *run* is a node's in-edges of one type. It is in order of time, so
// what a moment sees of it is its start, and nothing after that can change a draw.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "sampling.h"

namespace {

constexpr int64_t kRowsPerChunk = 128;  // what a thread takes at a time
// Several milliseconds of work. Training keeps the cores busy meanwhile, so a second thread may take that long to join.
constexpr int64_t kRowsWorthThreads = 1 << 16;
constexpr size_t kPicksWorthThreads = 1 << 18;

using Places = Vector<const int64_t>;  // of edges in the topology, ascending
using Moments = std::optional<Vector<const double>>;

// The moment of a target, where none means after everything. Adding 0 turns -0 into 0, so equal moments hash alike.
inline double moment_of(const Moments& moments, int64_t row) { return moments ? (*moments)(row) + 0.0 : INFINITY; }

inline uint64_t bits_of(double moment) {
  uint64_t bits;
  std::memcpy(&bits, &moment, sizeof bits);
  return bits;
}

// The first place in [first, stop) that is not `before`. It bisects without branches, which would be mispredicted.
template <typename Before>
inline int64_t first_not(int64_t first, int64_t stop, Before before) {
  if (first == stop || before(stop - 1)) return stop;
  for (int64_t size = stop - first; size > 1; size -= size / 2) first += before(first + size / 2 - 1) ? size / 2 : 0;
  return first;
}

inline int64_t count_between(const int64_t* places, size_t size, int64_t first, int64_t stop) {
  const int64_t* start = std::lower_bound(places, places + size, first);
  return std::lower_bound(start, places + size, stop) - start;
}

// The visible part of a run: `degree` edges of [first, stop), the rest being hidden. `wanted` of them are sampled.
struct Run {
  int64_t first, stop, degree, wanted;
  int32_t row;
  int16_t type;
};

// What `TypedRows::find` leaves for `TypedRows::pick`.
struct Found {
  Vector<const int32_t> targets;
  Moments moments;
  Places hidden;
  std::vector<std::vector<Run>> chunks;
  std::vector<int64_t> chunk_offsets;  // where each chunk's edges start in the block, and then their total
};

// Turns ascending places that count only the run's visible edges, from `run.first` on, into places in the topology.
void skip_hidden(const Run& run, const Places& hidden, int64_t* places, int64_t count) {
  const int64_t* end = hidden.data() + hidden.shape(0);
  const int64_t* next = std::lower_bound(hidden.data(), end, run.first);
  for (int64_t i = 0, skipped = 0; i < count; ++i) {
    for (; next != end && *next <= places[i] + skipped; ++next) ++skipped;
    places[i] += skipped;
  }
}

// A typed topology. Callers check that the nodes that they ask about are in it.
class TypedRows {
 public:
  TypedRows(Vector<const int64_t> offsets, Vector<const int32_t> sources, Vector<const int16_t> types, Moments moments,
            Vector<const int64_t> keys)
      : offsets_(offsets), sources_(sources), types_(types), moments_(moments), keys_(keys) {
    const size_t edges = sources.shape(0);
    if (offsets.shape(0) != keys.shape(0) + 1 || offsets(keys.shape(0)) != static_cast<int64_t>(edges) ||
        types.shape(0) != edges || (moments && moments->shape(0) != edges))
      throw std::invalid_argument("a typed topology needs a key for each node, and a type and moment for each edge");
  }

  // Finds the targets' runs. Fills in the block's `offsets`, and how many in-edges each target sees.
  Found find(Vector<const int32_t> targets, Moments moments, Places hidden, int64_t fanout, Vector<int64_t> offsets,
             Vector<int64_t> seen) const {
    const int64_t rows = targets.shape(0), chunks = (rows + kRowsPerChunk - 1) / kRowsPerChunk;
    if (offsets.shape(0) != targets.shape(0) + 1 || seen.shape(0) != targets.shape(0) ||
        (moments && moments->shape(0) != targets.shape(0)))
      throw std::invalid_argument("find: the arrays' lengths disagree");
    Found found{targets, moments, hidden, std::vector<std::vector<Run>>(chunks), {}};
#pragma omp parallel for schedule(dynamic) if (rows > kRowsWorthThreads)
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      std::vector<Run> runs;
      runs.reserve(2 * kRowsPerChunk);
      for (int64_t row = chunk * kRowsPerChunk; row < std::min(rows, (chunk + 1) * kRowsPerChunk); ++row) {
        prefetch_ahead(targets, row);
        int64_t degrees = 0, count = 0;
        each_run(targets(row), moment_of(moments, row), [&](int64_t first, int64_t stop) {
          const int64_t degree = stop - first - count_between(hidden.data(), hidden.shape(0), first, stop);
          const int64_t wanted = fanout < 0 ? degree : std::min(degree, fanout);
          if (wanted) runs.push_back({first, stop, degree, wanted, static_cast<int32_t>(row), types_(first)});
          degrees += degree;
          count += wanted;
        });
        seen(row) = degrees;
        offsets(row + 1) = count;
      }
      found.chunks[chunk] = std::move(runs);
    }
    offsets(0) = 0;
    std::partial_sum(offsets.data(), offsets.data() + rows + 1, offsets.data());
    for (int64_t chunk = 0; chunk <= chunks; ++chunk)
      found.chunk_offsets.push_back(offsets(std::min(rows, chunk * kRowsPerChunk)));
    return found;
  }

  // Samples each run, and fills in what the block holds of each edge. The `sources` are nodes of the whole graph.
  void pick(const Found& found, Vector<const int64_t> message_keys, bool latest, uint64_t stream,
            std::optional<Vector<int64_t>> places, Vector<int32_t> sources, Vector<int16_t> types,
            Vector<int64_t> degrees, std::optional<Vector<double>> moments) const {
    const size_t total = found.chunk_offsets.back();
    if (sources.shape(0) != total || types.shape(0) != total || degrees.shape(0) != total ||
        (places && places->shape(0) != total) || (moments && (!moments_ || moments->shape(0) != total)))
      throw std::invalid_argument("pick: the arrays' lengths disagree");
    bool lacks_key = false;
#pragma omp parallel if (total > kPicksWorthThreads) reduction(|| : lacks_key)
    {
      std::vector<int64_t> own_places;
#pragma omp for schedule(dynamic)
      for (size_t chunk = 0; chunk < found.chunks.size(); ++chunk) {
        const int64_t start = found.chunk_offsets[chunk], count = found.chunk_offsets[chunk + 1] - start;
        if (!places) own_places.resize(count);
        int64_t* chosen = places ? places->data() + start : own_places.data();
        int64_t done = 0;
        for (const Run& run : found.chunks[chunk]) {
          if (static_cast<size_t>(run.type) >= message_keys.shape(0)) {
            lacks_key = true;
            break;
          }
          pick_run(found, run, message_keys(run.type), latest, stream, chosen + done);
          std::fill_n(types.data() + start + done, run.wanted, run.type);
          std::fill_n(degrees.data() + start + done, run.wanted, run.degree);
          done += run.wanted;
        }
        // In loops of their own, so that many reads from memory are under way at once.
        for (int64_t i = 0; i < done; ++i) sources.data()[start + i] = sources_.data()[chosen[i]];
        if (moments)
          for (int64_t i = 0; i < done; ++i) moments->data()[start + i] = moments_->data()[chosen[i]];
      }
    }
    if (lacks_key) throw std::invalid_argument("the topology has a message type for which there is no key");
  }

  // How many in-edges from other nodes each node has at its moment.
  void degrees(Vector<const int32_t> nodes, Moments moments, Places hidden, Vector<int64_t> seen) {
    const int64_t rows = nodes.shape(0);
    if (seen.shape(0) != nodes.shape(0) || (moments && moments->shape(0) != nodes.shape(0)))
      throw std::invalid_argument("degrees: the arrays' lengths disagree");
    std::call_once(loops_found_, [this] {
      for (size_t node = 0; node < keys_.shape(0); ++node)
        for (int64_t edge = offsets_(node); edge < offsets_(node + 1); ++edge)
          if (sources_(edge) == static_cast<int32_t>(node)) loops_.push_back(edge);
    });
#pragma omp parallel for schedule(dynamic, kRowsPerChunk) if (rows > kRowsWorthThreads)
    for (int64_t row = 0; row < rows; ++row) {
      prefetch_ahead(nodes, row);
      seen(row) = 0;
      each_run(nodes(row), moment_of(moments, row), [&](int64_t first, int64_t stop) {
        seen(row) += stop - first - count_between(hidden.data(), hidden.shape(0), first, stop) -
                     count_between(loops_.data(), loops_.size(), first, stop);  // a loop is never hidden
      });
    }
  }

  // The places of all edges from `sources[i]` to `targets[i]`, ascending. The pairs are distinct and ascending.
  std::vector<int64_t> edges_between(Vector<const int64_t> targets, Vector<const int64_t> sources) const {
    if (targets.shape(0) != sources.shape(0)) throw std::invalid_argument("edges_between: the lengths disagree");
    std::vector<int64_t> places;
    for (size_t pair = 0, next = 0; pair < targets.shape(0); pair = next) {
      while (next < targets.shape(0) && targets(next) == targets(pair)) ++next;
      const int64_t *sought = sources.data() + pair, *sought_end = sources.data() + next;
      const int64_t row_stop = offsets_(targets(pair) + 1);
      const size_t earlier = places.size();
      for (int64_t first = offsets_(targets(pair)), stop; first < row_stop; first = stop) {
        stop = run_stop(first, row_stop);
        if (moments_ && (*moments_)(first) != (*moments_)(stop - 1)) {  // not in key order
          for (int64_t edge = first; edge < stop; ++edge)
            if (std::binary_search(sought, sought_end, sources_(edge))) places.push_back(edge);
          continue;
        }
        for (const int64_t* source = sought; source != sought_end; ++source) {
          const int64_t key = keys_(*source);
          int64_t edge = first_not(first, stop, [&](int64_t at) { return keys_(sources_(at)) < key; });
          for (; edge < stop && keys_(sources_(edge)) == key; ++edge)
            if (sources_(edge) == *source) places.push_back(edge);
        }
      }
      std::sort(places.begin() + earlier, places.end());
    }
    return places;
  }

 private:
  int64_t run_stop(int64_t first, int64_t row_stop) const {
    const int16_t* types = types_.data();
    return first_not(first + 1, row_stop, [types, type = types[first]](int64_t at) { return types[at] == type; });
  }

  // Calls `visit(first, stop)` with the part of each of the node's runs that lies before the moment.
  template <typename Visit>
  void each_run(int32_t node, double moment, Visit visit) const {
    const double* moments = moments_ ? moments_->data() : nullptr;
    for (int64_t first = offsets_(node), row_stop = offsets_(node + 1), stop; first < row_stop; first = stop) {
      stop = run_stop(first, row_stop);
      visit(first, moments ? first_not(first, stop, [=](int64_t at) { return moments[at] < moment; }) : stop);
    }
  }

  // Always inlined, or else GCC takes it for a function without effect and drops the call.
  __attribute__((always_inline)) void prefetch_ahead(const Vector<const int32_t>& nodes, size_t row) const {
    if (row + kPrefetchDistance >= nodes.shape(0)) return;
    __builtin_prefetch(offsets_.data() + nodes(row + kPrefetchDistance));
    const int64_t first = offsets_(nodes(row + kPrefetchDistance / 2));
    __builtin_prefetch(types_.data() + first);
    if (moments_) __builtin_prefetch(moments_->data() + first);
  }

  bool has_times(const Run& run, const Places& hidden) const {
    int64_t last = run.first + run.degree - 1;
    if (last != run.stop - 1) skip_hidden(run, hidden, &last, 1);
    return moments_ && (*moments_)(last) > -INFINITY;
  }

  void pick_run(const Found& found, const Run& run, int64_t message_key, bool latest, uint64_t stream,
                int64_t* chosen) const {
    if (run.wanted == run.degree || (latest && has_times(run, found.hidden))) {
      std::iota(chosen, chosen + run.wanted, run.first + run.degree - run.wanted);
    } else {
      const uint64_t of_node = mix(stream ^ mix(keys_(found.targets(run.row))));
      const uint64_t state = mix(mix(of_node ^ message_key) ^ bits_of(moment_of(found.moments, run.row)));
      choose(run.first, run.degree, run.wanted, state, chosen);
    }
    if (run.degree != run.stop - run.first) skip_hidden(run, found.hidden, chosen, run.wanted);
  }

  Vector<const int64_t> offsets_;
  Vector<const int32_t> sources_;
  Vector<const int16_t> types_;
  Moments moments_;
  Vector<const int64_t> keys_;
  std::once_flag loops_found_;
  std::vector<int64_t> loops_;  // the places of the self loops
};

// The rows with those of one moment side by side, and where each moment's rows start, followed by their total.
std::pair<std::vector<int32_t>, std::vector<int32_t>> rows_by_moment(const Moments& moments, int32_t rows) {
  std::unordered_map<double, int32_t> numbers;
  std::vector<int32_t> groups(rows), order(rows);
  for (int32_t row = 0; row < rows; ++row) {
    const double moment = moment_of(moments, row);
    const bool as_last = row && moment == moment_of(moments, row - 1);
    groups[row] = as_last ? groups[row - 1] : numbers.try_emplace(moment, numbers.size()).first->second;
  }
  std::vector<int32_t> starts(numbers.size() + 1);
  for (const int32_t group : groups) ++starts[group];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int32_t row = rows - 1; row >= 0; --row) order[--starts[groups[row]]] = row;
  return {std::move(order), std::move(starts)};
}

// Numbers the block's (node, moment) pairs, targets first, rewrites `sources` with those numbers, and returns how many
// there are. A source has its target's moment, so one moment is numbered after another, in `slots` as for `renumber`.
int64_t renumber_in_time(Vector<const int32_t> targets, Moments moments, Vector<const int64_t> offsets,
                         Vector<int32_t> sources, Vector<int32_t> slots, Vector<int32_t> nodes,
                         std::optional<Vector<double>> node_moments) {
  const size_t rows = targets.shape(0), total = sources.shape(0);
  if (rows + total > INT32_MAX) throw std::overflow_error("a block has over 2^31 edges: lower the fanouts");
  if (offsets.shape(0) != rows + 1 || nodes.shape(0) < rows + total || (moments && moments->shape(0) != rows) ||
      (node_moments && node_moments->shape(0) != nodes.shape(0)))
    throw std::invalid_argument("renumber_in_time: the arrays' lengths disagree");
  const auto [order, starts] = rows_by_moment(moments, rows);
  int32_t *slot_of = slots.data(), *source = sources.data(), *node = nodes.data(), count = rows;
  bool repeats = false;
  for (size_t group = 0; group + 1 < starts.size(); ++group) {
    const int32_t *first = order.data() + starts[group], *stop = order.data() + starts[group + 1], earlier = count;
    const double moment = moment_of(moments, *first);
    for (const int32_t* row = first; row != stop; ++row) {
      repeats |= slot_of[targets(*row)] >= 0;
      slot_of[node[*row] = targets(*row)] = *row;
      if (node_moments) (*node_moments)(*row) = moment;
    }
    for (const int32_t* row = first; row != stop; ++row) {
      for (size_t edge = offsets(*row), end = offsets(*row + 1); edge < end; ++edge) {
        // A later edge may have its number already, which must not be taken for a node.
        if (edge + kPrefetchDistance < total)
          __builtin_prefetch(slot_of + std::min<size_t>(source[edge + kPrefetchDistance], slots.shape(0)), 1);
        // Without a branch, as whether a source is new is hard to predict.
        const int32_t from = source[edge], is_new = slot_of[from] < 0;
        node[count] = from;
        source[edge] = slot_of[from] += is_new * (count + 1);
        count += is_new;
      }
    }
    for (const int32_t* row = first; row != stop; ++row) slot_of[targets(*row)] = -1;
    for (int32_t i = earlier; i < count; ++i) slot_of[node[i]] = -1;
    if (node_moments) std::fill(node_moments->data() + earlier, node_moments->data() + count, moment);
  }
  if (repeats) throw std::invalid_argument("targets must be distinct, or else be seen from distinct moments");
  return count;
}

// Fills `found` with the distinct nodes and `places` with each node's place among them. Returns how many there are.
int64_t distinct(Vector<const int32_t> nodes, Vector<int32_t> found, Vector<int32_t> places) {
  if (found.shape(0) != nodes.shape(0) || places.shape(0) != nodes.shape(0))
    throw std::invalid_argument("distinct: the arrays' lengths disagree");
  const size_t total = nodes.shape(0);
  const uint32_t* node = reinterpret_cast<const uint32_t*>(nodes.data());
  const size_t range = total ? *std::max_element(node, node + total) + size_t{1} : 0;
  // A table of places in `found`: with an entry for each node if that is small, and else hashed and a quarter full.
  const bool direct = range <= 16 * total;
  std::vector<int32_t> table(direct ? range : 4 * total, -1);
  const auto home = [&](size_t i) -> size_t {
    return direct ? node[i] : (static_cast<unsigned __int128>(node[i] * kGoldenGamma) * table.size()) >> 64;
  };
  int32_t count = 0;
  for (size_t i = 0; i < total; ++i) {
    if (i + kPrefetchDistance < total) __builtin_prefetch(&table[home(i + kPrefetchDistance)], 1);
    size_t at = home(i);
    while (!direct && table[at] >= 0 && found(table[at]) != nodes(i)) at = (at + 1) % table.size();
    const int32_t is_new = table[at] < 0;
    found(count) = nodes(i);
    places(i) = table[at] += is_new * (count + 1);
    count += is_new;
  }
  return count;
}

nb::ndarray<nb::numpy, int64_t> edges_between(const TypedRows& rows, Vector<const int64_t> targets,
                                              Vector<const int64_t> sources) {
  std::vector<int64_t>* places;
  {
    nb::gil_scoped_release released;
    places = new std::vector<int64_t>(rows.edges_between(targets, sources));
  }
  nb::capsule owner(places, [](void* held) noexcept { delete static_cast<std::vector<int64_t>*>(held); });
  return {places->data(), {places->size()}, owner};
}

}  // namespace

void define_typed_sampler(nb::module_& module) {
  using namespace nb::literals;
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Found>(module, "Found");
  nb::class_<TypedRows>(module, "TypedRows")
      .def(nb::init<Vector<const int64_t>, Vector<const int32_t>, Vector<const int16_t>, Moments,
                    Vector<const int64_t>>(),
           "offsets"_a, "sources"_a, "types"_a, "moments"_a.none(), "keys"_a)
      .def("find", &TypedRows::find, "targets"_a, "moments"_a.none(), "hidden"_a, "fanout"_a, "offsets"_a, "seen"_a,
           Released())
      .def("pick", &TypedRows::pick, "found"_a, "message_keys"_a, "latest"_a, "stream"_a, "places"_a.none(),
           "sources"_a, "types"_a, "degrees"_a, "moments"_a.none(), Released())
      .def("degrees", &TypedRows::degrees, "nodes"_a, "moments"_a.none(), "hidden"_a, "seen"_a, Released())
      .def("edges_between", &edges_between);
  module.def("renumber_in_time", &renumber_in_time, "targets"_a, "moments"_a.none(), "offsets"_a, "sources"_a,
             "slots"_a, "nodes"_a, "node_moments"_a.none(), Released());
  module.def("distinct", &distinct, Released());
}
