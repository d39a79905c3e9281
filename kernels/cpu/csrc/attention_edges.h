// What the three attention passes share: a row is walked a group of edges at a time, one edge to a lane. Products run
// along the channels, and are then summed so that each lane holds one edge's score, which is the layout in which the
// exponential and the dropout hash want them, whatever the number of heads. Each step is done for all heads before the
// next, so that the processor can overlap the heads' long chains of dependent instructions.
#pragma once

#include "schedule.h"

namespace halograph::INSTRUCTION_SET {

// `known_channels` is the number of channels where it is a constant of the build, and otherwise 0.
template <class Stored, Score score, bool has_edge, int known_channels, bool by_source>
struct Edges {
  using Real = RealOf<Stored>;
  using V = Vector<Real>;
  using Operand = std::conditional_t<score == Score::gat, Real, Stored>;
  static constexpr int size = lanes<Real>;

  // A short group repeats its last edge, so that every load is valid and every loop has a fixed length.
  struct Group {
    int count;
    Flags<Real> live;
    int64_t row;
    int64_t other[size];  // the node at the far end
    int64_t slot[size];   // in the pattern by destination; set only with edge features
    Words<Real> first, second;

    INLINE int64_t source(int lane) const { return by_source ? row : other[lane]; }
    INLINE int64_t destination(int lane) const { return by_source ? other[lane] : row; }
  };

  Pattern pattern;
  const int64_t* slots;  // by source only
  int64_t heads, channels, width;
  Real factor;
  const Stored* value;
  const Operand *source, *destination, *edge;
  const Real* att;
  Mask mask;
  const uint32_t* edge_words;

  Edges(const Pattern& pattern, const int64_t* slots, const Attention& call)
      : pattern(pattern),
        slots(slots),
        heads(call.heads),
        channels(call.channels),
        width(call.heads * call.channels),
        factor(call.factor),
        value(static_cast<const Stored*>(call.value)),
        source(static_cast<const Operand*>(score == Score::gatv2 ? call.value : call.source)),
        destination(static_cast<const Operand*>(call.destination)),
        edge(static_cast<const Operand*>(call.edge)),
        att(static_cast<const Real*>(call.att)),
        mask(call.mask),
        edge_words(call.edge_words) {}

  INLINE int64_t operand_width() const { return score == Score::gat ? heads : width; }

  template <class T>
  static INLINE void prefetch_row(const T* array, int64_t node, int64_t row_width) {
    const auto* start = reinterpret_cast<const char*>(array + node * row_width);
    const int64_t bytes = row_width * sizeof(T);
    // A loop would take several instructions for each line, so the first four are written out.
    prefetch_line(start);
    if (bytes <= 64) return;
    prefetch_line(start + 64);
    if (bytes <= 128) return;
    prefetch_line(start + 128);
    prefetch_line(start + 192);
    if (bytes > 256) prefetch(start + 256, least<int64_t>(bytes - 256, 768));  // the hardware follows a longer row
  }

  INLINE void prefetch_source(int64_t node) const {
    prefetch_row(value, node, width);
    if constexpr (score != Score::gatv2) prefetch_row(source, node, operand_width());
  }

  // Calls visit(group, fetch_third) along slots [begin, end). Between its steps, `visit` calls fetch_third with 0, 1
  // and 2, which calls fetch(node) for the nodes some way ahead, also in the next rows. All of a group's requests at
  // once would be more than the processor can have under way, and it would stall with nothing to compute.
  template <class Fetch, class Visit>
  INLINE void walk(int64_t row, int64_t begin, int64_t end, const Fetch& fetch, const Visit& visit) const {
    Group group;
    group.row = row;
    for (int64_t start = begin; start < end; start += size) {
      group.count = least<int64_t>(size, end - start);
      group.live = __builtin_convertvector(lane_numbers<Real>() < group.count, Flags<Real>);
      UNROLL for (int lane = 0; lane < size; ++lane) {
        const int64_t slot = least(start + lane, end - 1);
        group.other[lane] = pattern.columns[slot];
        if constexpr (has_edge) group.slot[lane] = by_source ? slots[slot] : slot;
      }
      const int64_t coming = start + 2 * size, coming_end = least(coming + group.count, pattern.num_edges);
      const auto fetch_third = [&](int third) __attribute__((always_inline)) {
        constexpr int step = (size + 2) / 3;
        const int64_t first = coming + third * step, last = least(first + step, coming_end);
        for (int64_t slot = first; slot < last; ++slot) fetch(pattern.columns[slot]);
      };
      group.first = group.second = Words<Real>{};
      if (mask.first) {
        UNROLL for (int lane = 0; lane < size; ++lane) {
          group.first[lane] = mask.first[group.source(lane)];
          group.second[lane] = mask.second[group.destination(lane)];
        }
        if (edge_words) {
          UNROLL for (int lane = 0; lane < size; ++lane) {
            const int64_t slot = least(start + lane, end - 1);
            group.first[lane] ^= edge_words[by_source ? slots[slot] : slot];
          }
        }
      }
      visit(group, fetch_third);
    }
  }

  template <class Body>
  INLINE void for_channels(int64_t head, const Body& body) const {
    // Hiding the counter keeps one index for all the rows of a group. Otherwise the compiler steps a pointer for each,
    // which takes more instructions than the arithmetic, and more registers than there are.
    if constexpr (known_channels > 0) {
      int64_t first = head * known_channels;
      asm("" : "+r"(first));
      UNROLL for (int step = 0; step < known_channels; step += size) body(first + step);
    } else {
      int64_t at = head * channels;
      const int64_t end = at + channels;
      do {
        asm("" : "+r"(at));
        body(at);
      } while ((at += size) < end);
    }
  }

  // Lane l is the sum over one head's channels of left(l, at) * right(l, at).
  template <class Left, class Right>
  INLINE V dots(int64_t head, const Left& left, const Right& right) const {
    V sums[size];
    UNROLL for (int lane = 0; lane < size; ++lane) sums[lane] = V{};
    for_channels(head, [&](int64_t at) {
      UNROLL for (int lane = 0; lane < size; ++lane) sums[lane] += left(lane, at) * right(lane, at);
    });
    return sum_each<Real>(sums);
  }

  // Adds to target the sum over the group of weights[l] * vector(l, at), for one head's channels.
  template <class Term>
  INLINE void add_weighted(int64_t head, Real* target, const Real* weights, const Term& vector) const {
    V spread[size];
    UNROLL for (int lane = 0; lane < size; ++lane) spread[lane] = splat(weights[lane]);
    for_channels(head, [&](int64_t at) {
      V sums[2] = {load(target + at) + spread[0] * vector(0, at), spread[1] * vector(1, at)};
      UNROLL for (int lane = 2; lane < size; ++lane) sums[lane % 2] += spread[lane] * vector(lane, at);
      store(target + at, sums[0] + sums[1]);
    });
  }

  // Where the group's rows of one array start. The row's own node has one, which the compiler then loads from once.
  template <class T, bool shared>
  struct Rows {
    const T* start[shared ? 1 : size];
    INLINE auto operator()(int lane, int64_t at) const { return load(start[shared ? 0 : lane] + at); }

    // A function of `at` below `count`, whose lane l is that element of row l. `room` holds `count` vectors.
    INLINE auto across(int64_t count, Real* room) const {
      if constexpr (shared) {
        return [row = start[0]](int64_t at) { return splat(row[at]); };
      } else {
        transpose_rows<Real>(start, count, room);
        return [room](int64_t at) { return load(room + at * size); };
      }
    }
  };

  template <bool shared, class T>
  static INLINE Rows<T, shared> rows(const T* array, int64_t row_width, const int64_t* nodes) {
    Rows<T, shared> result;
    UNROLL for (int lane = 0; lane < (shared ? 1 : size); ++lane) {
      const T* start = array + nodes[lane] * row_width;
      asm("" : "+r"(start));  // or the sum is taken apart again, and done at every load
      result.start[lane] = start;
    }
    return result;
  }
  template <class T>
  static INLINE auto of_sources(const Group& group, const T* array, int64_t row_width) {
    return rows<by_source>(array, row_width, by_source ? &group.row : group.other);
  }
  template <class T>
  static INLINE auto of_destinations(const Group& group, const T* array, int64_t row_width) {
    return rows<!by_source>(array, row_width, by_source ? group.other : &group.row);
  }

  // Each of these gives a function of (lane, channel). Only `messages` serves gat scores too.
  INLINE auto plus_edges(const Group& group, const Stored* array) const {
    const auto nodes = of_sources(group, array, width);
    if constexpr (has_edge) {
      const auto edges = rows<false>(edge, width, group.slot);
      return [=](int lane, int64_t at) { return nodes(lane, at) + edges(lane, at); };
    } else {
      return nodes;
    }
  }
  INLINE auto keys(const Group& group) const { return plus_edges(group, source); }
  INLINE auto queries(const Group& group) const { return of_destinations(group, destination, width); }
  INLINE auto inners(const Group& group) const {
    return [key = keys(group), query = queries(group)](int lane, int64_t at) {
      return key(lane, at) + query(lane, at);
    };
  }
  INLINE auto messages(const Group& group) const {
    if constexpr (score == Score::dot) return plus_edges(group, value);
    else return of_sources(group, value, width);
  }

  INLINE V leaky(V x) const { return x > 0 ? x : x * factor; }

  // Writes a vector for each head: the scores before their last step, which `completed` takes. Every pass must get
  // the same bits from the two, or a huge score would differ from the saved log-sum-exp by a lot.
  INLINE void raw_scores(const Group& group, Real* out) const {
    if constexpr (score == Score::gat) {
      const auto from = of_sources(group, source, heads).across(heads, out);
      const auto to = of_destinations(group, destination, heads).across(heads, out);  // one of the two needs no room
      for (int64_t head = 0; head < heads; ++head) {
        V sum = from(head);
        if constexpr (has_edge) {
          UNROLL for (int lane = 0; lane < size; ++lane) sum[lane] += edge[group.slot[lane] * heads + head];
        }
        store(out + head * size, sum + to(head));
      }
    } else if constexpr (score == Score::gatv2) {
      // leaky(z) is a multiple of z plus a multiple of |z|, which takes half the instructions of choosing a slope.
      const Real of_value = (1 + factor) / 2, of_magnitude = (1 - factor) / 2;
      const auto inner = inners(group);
      for (int64_t head = 0; head < heads; ++head) {
        V sums[size];
        UNROLL for (int lane = 0; lane < size; ++lane) sums[lane] = V{};
        for_channels(head, [&](int64_t at) {
          const V linear = load(att + at) * of_value, bent = load(att + at) * of_magnitude;
          UNROLL for (int lane = 0; lane < size; ++lane) {
            const V z = inner(lane, at);
            sums[lane] += linear * z;
            sums[lane] += bent * magnitude<Real>(z);
          }
        });
        store(out + head * size, sum_each<Real>(sums));
      }
    } else {
      const auto query = queries(group);
      const auto key = keys(group);
      for (int64_t head = 0; head < heads; ++head) store(out + head * size, dots(head, query, key) * factor);
    }
  }

  INLINE V completed(V raw) const { return score == Score::gat ? leaky(raw) : raw; }

  INLINE V dropped(const Group& group, int64_t head, V weights) const {
    if (!mask.first) return weights;
    const Words<Real> counter = Words<Real>{} + static_cast<uint32_t>(head);
    return kept<Real>(group.first, group.second, counter, mask.threshold) ? weights * Real(mask.scale) : V{};
  }

  static INLINE void clear(Real* state, int64_t count) {
    for (int64_t at = 0; at < count; at += size) {
      asm("" : "+m"(state[at]));  // or the loop becomes a call to memset, which costs more than a short row
      store(state + at, V{});
    }
  }
};

}  // namespace halograph::INSTRUCTION_SET
