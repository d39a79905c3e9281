// Fused attention. Nothing is stored for an edge: the backward passes compute the scores again.
#include "attention_edges.h"

namespace halograph::INSTRUCTION_SET {
namespace {

// Online softmax. The state is the weighted sum [width], then for each head a vector of partial totals, then for each
// head the level from which its weights are measured, then room for a group's weights.
template <class Stored, Score score, bool has_edge, int known_channels>
struct Forward {
  using E = Edges<Stored, score, has_edge, known_channels, false>;
  using Real = typename E::Real;
  using V = typename E::V;
  // The level is raised only by a score this far above it. Weights up to e^4 harm nothing, and the branch is then
  // hardly ever taken after a row's first group.
  static constexpr Real slack = 4;
  static constexpr Real infinity = __builtin_inf();

  E edges;
  Stored* out;
  Real* log_sum;

  int64_t state_size() const { return edges.width + edges.heads * 3 * E::size; }
  INLINE Real* totals(Real* state, int64_t head) const { return state + edges.width + head * E::size; }
  INLINE Real& level(Real* state, int64_t head) const { return totals(state, edges.heads)[head]; }

  __attribute__((noinline)) void raise_level(Real* state, int64_t head, Real to) const {
    const V shrink = exp<Real>(splat(level(state, head) - to));
    for (int64_t at = head * edges.channels; at < (head + 1) * edges.channels; at += E::size) {
      store(state + at, load(state + at) * shrink);
    }
    store(totals(state, head), load(totals(state, head)) * shrink);
    level(state, head) = to;
  }

  __attribute__((flatten)) void piece(int64_t, int64_t row, int64_t begin, int64_t end, Real* state) const {
    const E e = edges;
    E::clear(state, e.width + e.heads * E::size);
    Real* const lanes_of = state + e.width + 2 * e.heads * E::size;
    bool first = true;
    const auto visit = [&](const typename E::Group& group, const auto& fetch_third) __attribute__((always_inline)) {
      fetch_third(0);
      e.raw_scores(group, lanes_of);
      fetch_third(1);
      for (int64_t head = 0; head < e.heads; ++head) {
        const V scores = group.live ? e.completed(load(lanes_of + head * E::size)) : splat(-infinity);
        if (first) {
          // A finite level, so that scores of minus infinity get weight 0 and not NaN.
          const Real peak = largest_of<Real>(scores);
          level(state, head) = peak == -infinity ? Real(-3e38) : peak;
        } else if (__builtin_expect(any(scores - level(state, head) > slack), 0)) {
          raise_level(state, head, largest_of<Real>(scores));
        }
        const V weights = exp<Real>(scores - level(state, head));
        store(totals(state, head), load(totals(state, head)) + weights);
        store(lanes_of + head * E::size, e.dropped(group, head, weights));
      }
      fetch_third(2);
      const auto messages = e.messages(group);
      for (int64_t head = 0; head < e.heads; ++head) e.add_weighted(head, state, lanes_of + head * E::size, messages);
      first = false;
    };
    e.walk(row, begin, end, [&](int64_t node) { e.prefetch_source(node); }, visit);
  }

  void merge(Real* state, Real* later) const {
    for (int64_t head = 0; head < edges.heads; ++head) {
      if (level(state, head) < level(later, head)) raise_level(state, head, level(later, head));
      else raise_level(later, head, level(state, head));
    }
    for (int64_t at = 0; at < edges.width + edges.heads * E::size; ++at) state[at] += later[at];
  }

  void finish(int64_t row, Real* state) const {
    const bool empty = edges.pattern.offsets[row] == edges.pattern.offsets[row + 1];
    for (int64_t head = 0; head < edges.heads; ++head) {
      const Real total = empty ? 1 : sum_of<Real>(load(totals(state, head))), inverse = 1 / total;
      edges.for_channels(head, [&](int64_t at) { store(out + row * edges.width + at, load(state + at) * inverse); });
      log_sum[row * edges.heads + head] = empty ? 0 : level(state, head) + log(total);
    }
  }

  void light(int64_t task, int64_t row, Real* state) const {
    piece(task, row, edges.pattern.offsets[row], edges.pattern.offsets[row + 1], state);
    finish(row, state);
  }
};

// One of the two backward passes, each of which writes only its own rows. The state is the gradient of the row's
// operand (for gat, a vector of partial sums for each head), and by source, before that, the gradient of its value.
// Room for a group's numbers follows.
template <class Stored, Score score, bool has_edge, int known_channels, bool by_source>
struct Backward {
  using E = Edges<Stored, score, has_edge, known_channels, by_source>;
  using Real = typename E::Real;
  using V = typename E::V;
  using Operand = typename E::Operand;
  using Group = typename E::Group;
  static constexpr bool has_operand = !by_source || score != Score::gatv2;  // gatv2's value is also its source

  E edges;
  const Stored* grad;
  const Real* summaries;  // see `summarise`
  const Scratch<Real>* d_att;  // a row for each task
  Stored* d_value;
  Operand *d_operand, *d_edge;

  INLINE int64_t operand_start() const { return by_source && has_operand ? edges.width : 0; }
  INLINE int64_t sums_size() const {
    return operand_start() + (score == Score::gat ? edges.heads * E::size : edges.width);
  }
  int64_t state_size() const { return sums_size() + 5 * edges.heads * E::size; }

  // Three arrays with a vector for each head.
  struct Lanes {
    Real *raw, *kept, *d_raw;  // scores before their last step; weights after dropout; the gradient of the first
    Real* spare;               // two more
  };

  INLINE auto gradients(const Group& group) const { return E::of_destinations(group, grad, edges.width); }

  template <class FetchThird>
  INLINE void differentiate_softmax(const Group& group, Lanes lanes, const FetchThird& fetch_third) const {
    const int64_t heads = edges.heads;
    fetch_third(0);
    edges.raw_scores(group, lanes.raw);
    const auto gradient = gradients(group);
    const auto message = edges.messages(group);
    for (int64_t head = 0; head < heads; ++head) {
      store(lanes.d_raw + head * E::size, edges.dots(head, gradient, message));
    }

    fetch_third(1);
    const auto summary = E::of_destinations(group, summaries, 2 * heads).across(2 * heads, lanes.spare);
    for (int64_t head = 0; head < heads; ++head) {
      const V raw = load(lanes.raw + head * E::size), d_kept = load(lanes.d_raw + head * E::size);
      const V weights = group.live ? exp<Real>(edges.completed(raw) - summary(2 * head)) : V{};
      const V kept = edges.dropped(group, head, weights);
      V d_raw = kept * d_kept - weights * summary(2 * head + 1);
      if constexpr (score == Score::gat) d_raw = raw > 0 ? d_raw : d_raw * edges.factor;
      if constexpr (score == Score::dot) d_raw *= edges.factor;
      store(lanes.kept + head * E::size, kept);
      store(lanes.d_raw + head * E::size, d_raw);
    }
    fetch_third(2);
  }

  INLINE void add_gat(const Group& group, Lanes lanes, Real* d_own) const {
    for (int64_t head = 0; head < edges.heads; ++head) {
      const Real* d_raw = lanes.d_raw + head * E::size;
      store(d_own + head * E::size, load(d_own + head * E::size) + load(d_raw));
      if constexpr (has_edge && !by_source) {
        for (int lane = 0; lane < group.count; ++lane) d_edge[group.slot[lane] * edges.heads + head] = d_raw[lane];
      }
    }
  }

  // att's gradient sums slope * (value + destination) over the edges. Each pass has the sum of a row's slopes anyway,
  // and multiplies it by the row's own term. So an edge takes only a comparison, a mask and an addition.
  INLINE void add_gatv2(const Group& group, Lanes lanes, Real* d_own, Real* d_vector) const {
    const auto others = E::template rows<false>(by_source ? edges.destination : edges.value, edges.width, group.other);
    const Stored* const own_row = (by_source ? edges.value : edges.destination) + group.row * edges.width;
    for (int64_t head = 0; head < edges.heads; ++head) {
      const Real* d_raw = lanes.d_raw + head * E::size;
      const Real if_all_negative = sum_of<Real>(load(d_raw)) * edges.factor;
      V spread[E::size];
      UNROLL for (int lane = 0; lane < E::size; ++lane) spread[lane] = splat(d_raw[lane]);
      edges.for_channels(head, [&](int64_t at) {
        const V own = load(own_row + at);
        const auto if_positive = [&](int lane) { return (V)((others(lane, at) > -own) & (Flags<Real>)spread[lane]); };
        V sums[2] = {if_positive(0), if_positive(1)};
        UNROLL for (int lane = 2; lane < E::size; ++lane) sums[lane % 2] += if_positive(lane);
        const V slopes = if_all_negative + (1 - edges.factor) * (sums[0] + sums[1]);
        store(d_own + at, load(d_own + at) + slopes * load(edges.att + at));
        store(d_vector + at, load(d_vector + at) + slopes * own);
      });
    }
  }

  INLINE void add_gatv2_with_edges(const Group& group, Lanes lanes, Real* d_own, Real* d_vector) const {
    const auto inners = edges.inners(group);
    for (int64_t head = 0; head < edges.heads; ++head) {
      const Real* d_raw = lanes.d_raw + head * E::size;
      edges.for_channels(head, [&](int64_t at) {
        const V att = load(edges.att + at);
        V sums[2] = {}, moments[2] = {};
        UNROLL for (int lane = 0; lane < E::size; ++lane) {
          const V inner = inners(lane, at);
          const V slope = (inner > 0 ? splat(Real(1)) : splat(edges.factor)) * d_raw[lane];
          sums[lane % 2] += slope;
          moments[lane % 2] += slope * inner;
          if constexpr (!by_source) {
            if (lane < group.count) store(d_edge + group.slot[lane] * edges.width + at, slope * att);
          }
        }
        store(d_own + at, load(d_own + at) + (sums[0] + sums[1]) * att);
        if constexpr (!by_source) store(d_vector + at, load(d_vector + at) + (moments[0] + moments[1]));
      });
    }
  }

  INLINE void add_dot(const Group& group, Lanes lanes, Real* d_own) const {
    const auto add = [&](const auto& rows) {
      for (int64_t head = 0; head < edges.heads; ++head) {
        edges.add_weighted(head, d_own, lanes.d_raw + head * E::size, rows);
      }
    };
    if constexpr (by_source) add(edges.queries(group));
    else add(edges.keys(group));
    if constexpr (has_edge && !by_source) {
      const auto query = edges.queries(group);
      const auto gradient = gradients(group);
      for (int lane = 0; lane < group.count; ++lane) {
        for (int64_t head = 0; head < edges.heads; ++head) {
          const Real d_raw = lanes.d_raw[head * E::size + lane], kept = lanes.kept[head * E::size + lane];
          edges.for_channels(head, [&](int64_t at) {
            store(d_edge + group.slot[lane] * edges.width + at, d_raw * query(0, at) + kept * gradient(0, at));
          });
        }
      }
    }
  }

  template <class FetchThird>
  INLINE void add_group(const Group& group, int64_t task, Real* state, const FetchThird& fetch_third) const {
    Real* const room = state + sums_size();
    const Lanes lanes{room, room + edges.heads * E::size, room + 2 * edges.heads * E::size,
                      room + 3 * edges.heads * E::size};
    differentiate_softmax(group, lanes, fetch_third);
    if constexpr (by_source) {
      const auto gradient = gradients(group);
      for (int64_t head = 0; head < edges.heads; ++head) {
        edges.add_weighted(head, state, lanes.kept + head * E::size, gradient);
      }
    }
    Real* const d_own = state + operand_start();
    if constexpr (score == Score::gat) add_gat(group, lanes, d_own);
    else if constexpr (score == Score::dot) add_dot(group, lanes, d_own);
    else if constexpr (has_edge) add_gatv2_with_edges(group, lanes, d_own, (*d_att)[task]);
    else add_gatv2(group, lanes, d_own, (*d_att)[task]);
  }

  INLINE void fetch(int64_t node) const {
    if constexpr (by_source) {
      E::prefetch_row(grad, node, edges.width);
      E::prefetch_row(edges.destination, node, edges.operand_width());
      E::prefetch_row(summaries, node, 2 * edges.heads);
    } else {
      edges.prefetch_source(node);
    }
  }

  __attribute__((flatten)) void piece(int64_t task, int64_t row, int64_t begin, int64_t end, Real* state) const {
    const Backward own = *this;
    E::clear(state, sums_size());
    const auto visit = [&](const Group& group, const auto& fetch_third) __attribute__((always_inline)) {
      own.add_group(group, task, state, fetch_third);
    };
    own.edges.walk(row, begin, end, [&](int64_t node) { own.fetch(node); }, visit);
  }

  void merge(Real* state, const Real* later) const {
    for (int64_t at = 0; at < sums_size(); ++at) state[at] += later[at];
  }

  void finish(int64_t row, const Real* state) const {
    const int64_t width = edges.width;
    if constexpr (by_source) {
      for (int64_t at = 0; at < width; at += E::size) store(d_value + row * width + at, load(state + at));
    }
    const Real* d_own = state + operand_start();
    if constexpr (score == Score::gat) {
      for (int64_t head = 0; head < edges.heads; ++head) {
        d_operand[row * edges.heads + head] = sum_of<Real>(load(d_own + head * E::size));
      }
    } else if constexpr (has_operand) {
      for (int64_t at = 0; at < width; at += E::size) store(d_operand + row * width + at, load(d_own + at));
    }
  }

  void light(int64_t task, int64_t row, Real* state) const {
    piece(task, row, edges.pattern.offsets[row], edges.pattern.offsets[row + 1], state);
    finish(row, state);
  }
};

// For each destination and head, the log-sum-exp and then out . grad, which is the term of the softmax's gradient that
// is common to a row. They lie side by side so that the pass by source finds both in one cache line.
template <class Stored, class Real = RealOf<Stored>>
void summarise(int threads, int64_t rows, const Attention& call, const Stored* grad, Real* summaries) {
  const int64_t count = rows * call.heads, channels = call.channels;
  const auto* out = static_cast<const Stored*>(call.out);
#pragma omp parallel for schedule(static) num_threads(threads) if (count * channels > parallel_elements)
  for (int64_t index = 0; index < count; ++index) {
    Vector<Real> sum{};
    for (int64_t at = index * channels; at < (index + 1) * channels; at += lanes<Real>) {
      sum += load(out + at) * load(grad + at);
    }
    summaries[2 * index] = static_cast<const Real*>(call.log_sum)[index];
    summaries[2 * index + 1] = sum_of<Real>(sum);
  }
}

template <class Stored, Score score, bool has_edge, int known_channels>
void backward_as(int threads, const Pattern& pattern, const Pattern& transposed, const Attention& call,
                 const AttentionBackward& d) {
  using Real = RealOf<Stored>;
  using ByDestination = Backward<Stored, score, has_edge, known_channels, false>;
  using BySource = Backward<Stored, score, has_edge, known_channels, true>;
  using Operand = typename BySource::Operand;
  const auto* grad = static_cast<const Stored*>(d.grad);
  const Scratch<Real> summaries(1, 2 * pattern.num_rows * call.heads);
  summarise(threads, pattern.num_rows, call, grad, summaries[0]);

  const int64_t att_size = score == Score::gatv2 ? call.heads * call.channels : 0;
  const Scratch<Real> d_att(pattern.num_tasks, att_size), more_d_att(transposed.num_tasks, att_size);
  d_att.clear(), more_d_att.clear();

  const ByDestination first{{pattern, nullptr, call},     grad, summaries[0], &d_att, nullptr,
                            static_cast<Operand*>(d.destination), static_cast<Operand*>(d.edge)};
  run_rows<Real>(pattern, threads, first.state_size(), first);
  const BySource second{{transposed, d.transposed_slots, call}, grad, summaries[0], &more_d_att,
                        static_cast<Stored*>(d.value), static_cast<Operand*>(d.source), nullptr};
  run_rows<Real>(transposed, threads, second.state_size(), second);

  for (int64_t at = 0; at < att_size; ++at) {
    double sum = 0;
    for (int64_t task = 0; task < pattern.num_tasks; ++task) sum += d_att[task][at];
    for (int64_t task = 0; task < transposed.num_tasks; ++task) sum += more_d_att[task][at];
    static_cast<Real*>(d.att)[at] = sum;
  }
}

template <int value>
using Constant = std::integral_constant<int, value>;

// Calls body(stored, score, has_edge, known_channels), the last three as compile-time constants.
template <class Body>
void specialise(Dtype dtype, const Attention& call, const Body& body) {
  with_dtype(dtype, [&](auto stored) {
    const auto with_score = [&](auto score) {
      if (call.edge) return body(stored, score, std::true_type{}, Constant<0>{});
#ifdef AVX2_VECTORS
      // For heads of one or two vectors, a loop over the channels costs about as much as its body. Each case lengthens
      // the build, so only the usual dtype has them.
      if constexpr (std::is_same_v<decltype(stored), float>) {
        if (call.channels == 8) return body(stored, score, std::false_type{}, Constant<8>{});
        if (call.channels == 16) return body(stored, score, std::false_type{}, Constant<16>{});
      }
#endif
      body(stored, score, std::false_type{}, Constant<0>{});
    };
    switch (call.score) {
      case Score::gat: return with_score(std::integral_constant<Score, Score::gat>{});
      case Score::gatv2: return with_score(std::integral_constant<Score, Score::gatv2>{});
      case Score::dot: return with_score(std::integral_constant<Score, Score::dot>{});
    }
  });
}

}  // namespace

void attention(Run run, const Pattern& pattern, const Attention& call) {
  specialise(run.dtype, call, [&](auto stored, auto score, auto has_edge, auto channels) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    const Forward<Stored, score.value, has_edge.value, channels.value> kernel{
        {pattern, nullptr, call}, static_cast<Stored*>(call.out), static_cast<Real*>(call.log_sum)};
    run_rows<Real>(pattern, run.threads, kernel.state_size(), kernel);
  });
}

void attention_backward(Run run, const Pattern& pattern, const Pattern& transposed, const Attention& call,
                        const AttentionBackward& gradients) {
  specialise(run.dtype, call, [&](auto stored, auto score, auto has_edge, auto channels) {
    backward_as<decltype(stored), score.value, has_edge.value, channels.value>(run.threads, pattern, transposed, call,
                                                                               gradients);
  });
}

}  // namespace halograph::INSTRUCTION_SET
