// Fused attention. Nothing is stored for an edge: the backward passes compute the scores again.
#include "attention_edges.h"

namespace halograph::INSTRUCTION_SET {
namespace {

// Online softmax. The state is the weighted sum [width], then for each head a vector of partial totals, then for each
// head the level from which its weights are measured.
template <class Stored, Score score, bool has_edge>
struct Forward {
  using E = Edges<Stored, score, has_edge, false>;
  using Real = typename E::Real;
  using V = typename E::V;
  // The level is raised only by a score this far above it. Weights up to e^4 harm nothing, and the branch is then
  // hardly ever taken after a row's first group.
  static constexpr Real slack = 4;
  static constexpr Real infinity = __builtin_inf();

  E edges;
  Stored* out;
  Real* log_sum;

  int64_t state_size() const { return edges.width + edges.heads * (E::size + 1); }
  INLINE Real* totals(Real* state, int64_t head) const { return state + edges.width + head * E::size; }
  INLINE Real& level(Real* state, int64_t head) const { return totals(state, edges.heads)[head]; }

  void raise_level(Real* state, int64_t head, Real to) const {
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
    bool first = true;
    const auto visit = [&](const typename E::Group& group) {
      for (int64_t head = 0; head < e.heads; ++head) {
        const V scores = group.live ? e.scores(group, head) : splat(-infinity);
        if (first) {
          // A finite level, so that scores of minus infinity get weight 0 and not NaN.
          const Real peak = largest_of<Real>(scores);
          level(state, head) = peak == -infinity ? Real(-3e38) : peak;
        } else if (__builtin_expect(any(scores - level(state, head) > slack), 0)) {
          raise_level(state, head, largest_of<Real>(scores));
        }
        const V weights = exp<Real>(scores - level(state, head));
        store(totals(state, head), load(totals(state, head)) + weights);
        e.add_weighted(head, state, e.dropped(group, head, weights),
                       [&](int lane, int64_t at) { return e.message(group, lane, at); });
      }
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
      for (int64_t at = head * edges.channels; at < (head + 1) * edges.channels; at += E::size) {
        store(out + row * edges.width + at, load(state + at) * inverse);
      }
      log_sum[row * edges.heads + head] = empty ? 0 : level(state, head) + log(total);
    }
  }

  void light(int64_t task, int64_t row, Real* state) const {
    piece(task, row, edges.pattern.offsets[row], edges.pattern.offsets[row + 1], state);
    finish(row, state);
  }
};

// For each destination and head, side by side so that the pass by source finds both in one cache line.
template <class Real>
struct RowSummary {
  Real log_sum;
  Real correction;  // out . grad, the softmax's term that is common to a row
};

// One of the two backward passes, each of which writes only its own rows. The state is the gradient of the row's
// operand (for gat, a vector of partial sums for each head), and by source, before that, the gradient of its value.
template <class Stored, Score score, bool has_edge, bool by_source>
struct Backward {
  using E = Edges<Stored, score, has_edge, by_source>;
  using Real = typename E::Real;
  using V = typename E::V;
  using Operand = typename E::Operand;
  using Group = typename E::Group;
  static constexpr bool has_operand = !by_source || score != Score::gatv2;  // gatv2's value is also its source

  E edges;
  const Stored* grad;
  const RowSummary<Real>* summaries;
  const Scratch<Real>* d_att;  // a row for each task by destination
  Stored* d_value;
  Operand *d_operand, *d_edge;

  INLINE int64_t operand_start() const { return by_source && has_operand ? edges.width : 0; }
  INLINE int64_t state_size() const {
    return operand_start() + (score == Score::gat ? edges.heads * E::size : edges.width);
  }

  INLINE V gradient(const Group& group, int lane, int64_t at) const {
    return load(grad + group.destination(lane) * edges.width + at);
  }

  INLINE void add_gat(const Group& group, int64_t head, V d_scores, Real* d_own) const {
    const V d_inner = edges.gat_inner(group, head) > 0 ? d_scores : d_scores * edges.factor;
    store(d_own + head * E::size, load(d_own + head * E::size) + d_inner);
    if constexpr (has_edge && !by_source) {
      for (int lane = 0; lane < group.count; ++lane) d_edge[group.slot[lane] * edges.heads + head] = d_inner[lane];
    }
  }

  INLINE void add_gatv2(const Group& group, int64_t head, V d_scores, Real* d_own, Real* d_vector) const {
    Real rising[E::size], falling[E::size];
    E::spill(rising, d_scores);
    E::spill(falling, d_scores * edges.factor);
    for (int64_t at = head * edges.channels; at < (head + 1) * edges.channels; at += E::size) {
      const V att = load(edges.att + at);
      V sum{}, moment{};
      UNROLL for (int lane = 0; lane < E::size; ++lane) {
        const V inner = edges.inner(group, lane, at);
        const V slope = inner > 0 ? splat(rising[lane]) : splat(falling[lane]);
        sum += slope;
        moment += slope * inner;
        if constexpr (has_edge && !by_source) {
          if (lane < group.count) store(d_edge + group.slot[lane] * edges.width + at, slope * att);
        }
      }
      store(d_own + at, load(d_own + at) + sum * att);
      if constexpr (!by_source) store(d_vector + at, load(d_vector + at) + moment);
    }
  }

  INLINE void add_dot(const Group& group, int64_t head, V d_scores, V kept, Real* d_own) const {
    const V d_products = d_scores * edges.factor;
    edges.add_weighted(head, d_own, d_products, [&](int lane, int64_t at) {
      return by_source ? edges.query(group, lane, at) : edges.key(group, lane, at);
    });
    if constexpr (has_edge && !by_source) {
      for (int lane = 0; lane < group.count; ++lane) {
        for (int64_t at = head * edges.channels; at < (head + 1) * edges.channels; at += E::size) {
          store(d_edge + group.slot[lane] * edges.width + at,
                d_products[lane] * edges.query(group, lane, at) + kept[lane] * gradient(group, lane, at));
        }
      }
    }
  }

  INLINE void add_head(const Group& group, int64_t head, int64_t task, Real* state) const {
    const auto summary = [&](int lane) { return summaries + group.destination(lane) * edges.heads + head; };
    const auto gradients = [&](int lane, int64_t at) { return gradient(group, lane, at); };
    const V log_weights = edges.scores(group, head) - E::gather([&](int lane) { return summary(lane)->log_sum; });
    const V weights = group.live ? exp<Real>(log_weights) : V{};
    const V kept = edges.dropped(group, head, weights);
    const V d_kept = edges.dots(head, gradients, [&](int lane, int64_t at) { return edges.message(group, lane, at); });
    const V d_scores = kept * d_kept - weights * E::gather([&](int lane) { return summary(lane)->correction; });

    if constexpr (by_source) edges.add_weighted(head, state, kept, gradients);
    Real* const d_own = state + operand_start();
    if constexpr (score == Score::gat) add_gat(group, head, d_scores, d_own);
    else if constexpr (score == Score::gatv2) add_gatv2(group, head, d_scores, d_own, by_source ? nullptr : (*d_att)[task]);
    else add_dot(group, head, d_scores, kept, d_own);
  }

  INLINE void fetch(int64_t node) const {
    if constexpr (by_source) {
      E::prefetch_row(grad, node, edges.width);
      E::prefetch_row(edges.destination, node, edges.operand_width());
      E::prefetch_row(summaries, node, edges.heads);
    } else {
      edges.prefetch_source(node);
    }
  }

  __attribute__((flatten)) void piece(int64_t task, int64_t row, int64_t begin, int64_t end, Real* state) const {
    const Backward own = *this;
    E::clear(state, state_size());
    const auto visit = [&](const Group& group) {
      for (int64_t head = 0; head < own.edges.heads; ++head) own.add_head(group, head, task, state);
    };
    own.edges.walk(row, begin, end, [&](int64_t node) { own.fetch(node); }, visit);
  }

  void merge(Real* state, const Real* later) const {
    for (int64_t at = 0; at < state_size(); ++at) state[at] += later[at];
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

template <class Stored, class Real = RealOf<Stored>>
void summarise(int threads, int64_t rows, const Attention& call, const Stored* grad, RowSummary<Real>* summaries) {
  const int64_t count = rows * call.heads, channels = call.channels;
  const auto* out = static_cast<const Stored*>(call.out);
#pragma omp parallel for schedule(static) num_threads(threads) if (count * channels > parallel_elements)
  for (int64_t index = 0; index < count; ++index) {
    Vector<Real> sum{};
    for (int64_t at = index * channels; at < (index + 1) * channels; at += lanes<Real>) {
      sum += load(out + at) * load(grad + at);
    }
    summaries[index] = {static_cast<const Real*>(call.log_sum)[index], sum_of<Real>(sum)};
  }
}

template <class Stored, Score score, bool has_edge>
void backward_as(int threads, const Pattern& pattern, const Pattern& transposed, const Attention& call,
                 const AttentionBackward& d) {
  using Real = RealOf<Stored>;
  using ByDestination = Backward<Stored, score, has_edge, false>;
  using BySource = Backward<Stored, score, has_edge, true>;
  using Operand = typename BySource::Operand;
  const auto* grad = static_cast<const Stored*>(d.grad);
  const Scratch<RowSummary<Real>> summaries(1, pattern.num_rows * call.heads);
  summarise(threads, pattern.num_rows, call, grad, summaries[0]);

  const int64_t att_size = score == Score::gatv2 ? call.heads * call.channels : 0;
  const Scratch<Real> d_att(pattern.num_tasks, att_size);
  for (int64_t task = 0; task < pattern.num_tasks; ++task) __builtin_memset(d_att[task], 0, att_size * sizeof(Real));

  const ByDestination first{{pattern, nullptr, call},     grad, summaries[0], &d_att, nullptr,
                            static_cast<Operand*>(d.destination), static_cast<Operand*>(d.edge)};
  run_rows<Real>(pattern, threads, first.state_size(), first);
  const BySource second{{transposed, d.transposed_slots, call}, grad, summaries[0], nullptr,
                        static_cast<Stored*>(d.value), static_cast<Operand*>(d.source), nullptr};
  run_rows<Real>(transposed, threads, second.state_size(), second);

  for (int64_t at = 0; at < att_size; ++at) {
    double sum = 0;
    for (int64_t task = 0; task < pattern.num_tasks; ++task) sum += d_att[task][at];
    static_cast<Real*>(d.att)[at] = sum;
  }
}

// Calls body(stored, score, has_edge), the last two as compile-time constants.
template <class Body>
void specialise(Dtype dtype, const Attention& call, const Body& body) {
  with_dtype(dtype, [&](auto stored) {
    const auto with_score = [&](auto score) {
      call.edge ? body(stored, score, std::true_type{}) : body(stored, score, std::false_type{});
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
  specialise(run.dtype, call, [&](auto stored, auto score, auto has_edge) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    const Forward<Stored, score.value, has_edge.value> kernel{
        {pattern, nullptr, call}, static_cast<Stored*>(call.out), static_cast<Real*>(call.log_sum)};
    run_rows<Real>(pattern, run.threads, kernel.state_size(), kernel);
  });
}

void attention_backward(Run run, const Pattern& pattern, const Pattern& transposed, const Attention& call,
                        const AttentionBackward& gradients) {
  specialise(run.dtype, call, [&](auto stored, auto score, auto has_edge) {
    backward_as<decltype(stored), score.value, has_edge.value>(run.threads, pattern, transposed, call, gradients);
  });
}

}  // namespace halograph::INSTRUCTION_SET
