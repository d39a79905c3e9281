// What the three attention passes share: a row is walked a group of edges at a time, one edge to a lane. Products run
// along the channels, and are then summed so that each lane holds one edge's score, which is the layout in which the
// exponential and the dropout hash want them, whatever the number of heads.
#pragma once

#include "schedule.h"

namespace halograph::INSTRUCTION_SET {

template <class Stored, Score score, bool has_edge, bool by_source>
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
        mask(call.mask) {}

  INLINE int64_t operand_width() const { return score == Score::gat ? heads : width; }

  template <class T>
  static INLINE void prefetch_row(const T* array, int64_t node, int64_t row_width) {
    // The hardware follows a longer row by itself.
    prefetch(array + node * row_width, least<int64_t>(row_width * sizeof(T), 1024));
  }

  INLINE void prefetch_source(int64_t node) const {
    prefetch_row(value, node, width);
    if constexpr (score != Score::gatv2) prefetch_row(source, node, operand_width());
  }

  // Calls visit(group) along slots [begin, end), and fetch(node) for each node some way ahead, also in the next rows.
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
      for (int64_t slot = coming; slot < coming_end; ++slot) fetch(pattern.columns[slot]);
      group.first = group.second = Words<Real>{};
      if (mask.first) {
        UNROLL for (int lane = 0; lane < size; ++lane) {
          group.first[lane] = mask.first[group.source(lane)];
          group.second[lane] = mask.second[group.destination(lane)];
        }
      }
      visit(group);
    }
  }

  template <class Element>
  static INLINE V gather(const Element& element) {
    if constexpr (size == 2) return V{element(0), element(1)};
    else if constexpr (size == 4) return V{element(0), element(1), element(2), element(3)};
    else return V{element(0), element(1), element(2), element(3), element(4), element(5), element(6), element(7)};
  }

  // Lane l is the sum over one head's channels of left(l, at) * right(l, at).
  template <class Left, class Right>
  INLINE V dots(int64_t head, const Left& left, const Right& right) const {
    V sums[size] = {};
    for (int64_t at = head * channels; at < (head + 1) * channels; at += size) {
      UNROLL for (int lane = 0; lane < size; ++lane) sums[lane] += left(lane, at) * right(lane, at);
    }
    return sum_each<Real>(sums);
  }

  // Adds to target the sum over the group of weights[l] * vector(l, at), for one head's channels.
  template <class Term>
  INLINE void add_weighted(int64_t head, Real* target, V weights, const Term& vector) const {
    Real scalars[size];
    spill(scalars, weights);
    for (int64_t at = head * channels; at < (head + 1) * channels; at += size) {
      V sums[2] = {load(target + at), V{}};
      UNROLL for (int lane = 0; lane < size; ++lane) sums[lane % 2] += scalars[lane] * vector(lane, at);
      store(target + at, sums[0] + sums[1]);
    }
  }

  // Broadcasting a lane from memory is a plain load, where the shuffles that the compiler prefers compete with the sums.
  static INLINE void spill(Real (&scalars)[size], V vector) {
    write(scalars, vector);
    asm("" : "+m"(scalars));
  }

  INLINE V plus_edge(const Group& group, int lane, int64_t at, V x) const {
    if constexpr (has_edge) return x + load(edge + group.slot[lane] * width + at);
    else return x;
  }

  // These three are for scores other than gat.
  INLINE V key(const Group& group, int lane, int64_t at) const {
    return plus_edge(group, lane, at, load(source + group.source(lane) * width + at));
  }
  INLINE V query(const Group& group, int lane, int64_t at) const {
    return load(destination + group.destination(lane) * width + at);
  }
  INLINE V inner(const Group& group, int lane, int64_t at) const { return key(group, lane, at) + query(group, lane, at); }

  INLINE V message(const Group& group, int lane, int64_t at) const {
    const V x = load(value + group.source(lane) * width + at);
    return score == Score::dot ? plus_edge(group, lane, at, x) : x;
  }

  INLINE V gat_inner(const Group& group, int64_t head) const {
    V sum = gather([&](int lane) { return widen(source[group.source(lane) * heads + head]); });
    if constexpr (has_edge) sum += gather([&](int lane) { return widen(edge[group.slot[lane] * heads + head]); });
    return sum + gather([&](int lane) { return widen(destination[group.destination(lane) * heads + head]); });
  }

  INLINE V leaky(V x) const { return x > 0 ? x : x * factor; }

  // Every pass must get the same bits here, or a huge score would differ from the saved log-sum-exp by a lot.
  INLINE V scores(const Group& group, int64_t head) const {
    if constexpr (score == Score::gat) {
      return leaky(gat_inner(group, head));
    } else if constexpr (score == Score::gatv2) {
      return dots(
          head, [&](int, int64_t at) { return load(att + at); },
          [&](int lane, int64_t at) { return leaky(inner(group, lane, at)); });
    } else {
      const V products = dots(
          head, [&](int lane, int64_t at) { return query(group, lane, at); },
          [&](int lane, int64_t at) { return key(group, lane, at); });
      // The selection keeps the compiler from fusing this product with the subtraction that follows it.
      return group.live ? products * factor : products;
    }
  }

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
