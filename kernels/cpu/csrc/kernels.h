// What the module asks of each instruction set. Plain data only: an inline function shared between two builds
// could be linked in its AVX2 form and then run on a CPU without AVX2.
//
// "Stored" arrays have the call's dtype, and "real" ones the type in which it accumulates. kernels/backend.py has the
// meaning of every argument.
#pragma once

#include <cstdint>

namespace halograph {

enum class Dtype { float32, float64, bfloat16, float16 };
enum class Score { gat, gatv2, dot };
enum class Activation { none, relu, elu };

// A row with more edges is a hub, and is cut into pieces of this many. It is also about the size of any other task:
// long enough to hide the cost of handing it out, short enough to share a mini-batch among threads.
constexpr int64_t piece_edges = 2048;

// Whole light rows, or one piece of a hub. Tasks depend on the pattern alone, so the thread count changes no bit.
struct Task {
  int64_t first_row, end_row;
  int64_t first_slot, end_slot;
  int64_t piece;  // where a hub's partial result goes, or -1 for light rows
};

struct Hub {
  int64_t row, first_piece, num_pieces;
};

struct Pattern {
  const int64_t* offsets;
  const int32_t* columns;
  int64_t num_rows, num_columns, num_edges;
  const Task* tasks;
  const Hub* hubs;
  int64_t num_tasks, num_hubs, num_pieces;
};

struct Run {
  Dtype dtype;
  int threads;
};

// Widths are at least `vector_width`; where "whole vectors" is said, a multiple of it. The caller pads.
constexpr int64_t vector_width = 8;
// The same for the AVX-512 kernels, which are used only where the width allows it.
constexpr int64_t wide_vector_width = 16;

struct Spmm {
  int64_t width;
  const void* x;                                                    // stored
  const void *values, *row_scale, *column_scale, *diagonal, *bias;  // real, each may be null
  void* out;                                                        // stored
};

struct EdgeDot {
  int64_t width;  // whole vectors
  const void *by_row, *by_column;
  void* out;  // real
};

struct Extreme {
  int64_t width;
  bool largest;
  const void* x;
  void* out;
  int32_t* winners;  // the winning column, or -1
};

struct ExtremeBackward {
  int64_t width;  // any
  const void* grad;
  const int32_t* winners;
  void* out;  // real
};

struct SumMatches {
  int64_t width;
  const void *own, *other;  // stored
  const void* weights;      // real, may be null
  void* out;                // real
};

struct Mask {
  const uint32_t *first, *second;  // null for no dropout
  int32_t threshold;
  double scale;
};

struct Dropout {
  int64_t rows, width;
  const void* x;
  Mask mask;
  void* out;
};

struct Attention {
  Score score;
  int64_t heads, channels;  // channels in whole vectors
  double factor;            // leaky's negative slope, or for dot scores 1 / sqrt(channels before padding)
  const void *value, *source, *destination, *edge, *att;
  Mask mask;
  const uint32_t* edge_words;  // the mask's word for each slot; null where edges have no keys
  void *out, *log_sum;  // written by the forward pass, read by the backward pass
};

struct AttentionBackward {
  const void* grad;
  const int64_t* transposed_slots;  // null without edge features or edge words
  void *value, *source, *destination, *edge, *att;
};

// out[rows, width] = x[rows, depth] @ weight + bias. These two take float32 or float64, and any sizes above zero.
struct Project {
  int64_t rows, depth, width;
  int64_t depth_step, width_step;  // of the weight
  const void *x, *weight, *bias;   // the bias may be null
  const void* addend;              // null, or [rows, width] to add; it may be `out` itself
  void* out;
};

// out[height, width] = left[rows, height].T @ right[rows, width]
struct SumOuter {
  int64_t rows, height, width;
  const void *left, *right;
  void* out;
};

// The kernels from here on take float32 or float64.

// Rows of features [rows, width], as kernels/compact.py describes them: bits, or else lists of entries.
struct Compact {
  int64_t rows, width;
  const uint8_t* bits;
  int64_t row_bytes;  // from one row of bits to the next
  const int64_t* offsets;
  const int32_t* columns;
  const void *values, *scale;  // each may be null
};

// out[rows, outputs] = x @ right[outputs, width].T + bias, or out[outputs, width] = right[rows, outputs].T @ x
struct CompactProduct {
  int64_t outputs;
  const void *right, *bias;  // the bias may be null
  void* out;
};

// out[rows, width] = activation(x[0] @ weight[0].T + x[1] @ weight[1].T + bias), with the width in whole vectors.
struct Combine {
  int64_t rows, width;
  int64_t depth[2];
  const void *x[2], *weight[2];  // the second term may be null, with a depth of 0
  Activation activation;
  void* out;  // the backward pass reads it, and takes null without an activation
};

struct CombineBackward {
  const void* grad;
  void* x[2];  // each may be null, and otherwise needs its depth in whole vectors
  void *weight[2], *bias;
};

// Without a weight, x has been projected: it is [sources, heads, channels], and depth and width are the channels.
struct BlockGat {
  int64_t heads, channels;  // channels in whole vectors
  int64_t depth, width;     // x's columns, and the same padded with zeros to whole vectors
  double slope;
  const void *x, *weight, *att_source, *att_destination;
  Mask mask;
  const uint32_t* edge_words;
  void *scores, *weights;  // [heads / 4 rounded up, slots, 4]: written by the forward pass, read by the backward pass
  Activation activation;
  void* out;  // as in Combine
};

struct BlockGatBackward {
  const void* grad;
  void *x, *weight;  // each may be null
  void *att_source, *att_destination, *bias;
};

#define HALOGRAPH_DECLARE_KERNELS(set)                                                                 \
  namespace set {                                                                                      \
  void spmm(Run, const Pattern&, const Spmm&);                                                         \
  void edge_dot(Run, const Pattern&, const EdgeDot&);                                                  \
  void extreme(Run, const Pattern&, const Extreme&);                                                   \
  void extreme_backward(Run, const Pattern&, const ExtremeBackward&);                                  \
  void sum_matches(Run, const Pattern&, const SumMatches&);                                            \
  void project(Run, const Project&);                                                                   \
  void sum_outer(Run, const SumOuter&);                                                                \
  void project_compact(Run, const Compact&, const CompactProduct&);                                    \
  void sum_outer_compact(Run, const Compact&, const CompactProduct&);                                  \
  void count_bits(Run, const Compact&, int64_t* offsets);                                              \
  void list_bits(Run, const Compact&, int32_t* columns);                                               \
  void drop_entries(Run, const Compact&, const Mask&, int64_t* offsets, int32_t* columns,              \
                    int64_t* slots);                                                                   \
  void drop_bits(Run, const Compact&, const Mask&, uint8_t* out);                                      \
  void block_gat(Run, const Pattern&, const BlockGat&, const void* bias);                              \
  void block_gat_backward(Run, const Pattern&, const BlockGat&, const BlockGatBackward&);              \
  void combine(Run, const Combine&, const void* bias);                                                 \
  void combine_backward(Run, const Combine&, const CombineBackward&);                                  \
  void activate(Run, Activation, int64_t count, const void* x, void* out);                             \
  void activate_backward(Run, Activation, int64_t count, const void* result, const void* grad,         \
                         void* out);                                                                   \
  void dropout(Run, const Dropout&);                                                                   \
  void attention(Run, const Pattern&, const Attention&);                                               \
  void attention_backward(Run, const Pattern&, const Pattern& transposed, const Attention&,            \
                          const AttentionBackward&);                                                   \
  }

HALOGRAPH_DECLARE_KERNELS(portable)
HALOGRAPH_DECLARE_KERNELS(avx2)
HALOGRAPH_DECLARE_KERNELS(avx512)  // all but attention, and not for float16

// Uninitialised memory, aligned to a cache line, to be given to free(). Throws std::bad_alloc.
void* allocate(int64_t bytes);

}  // namespace halograph
