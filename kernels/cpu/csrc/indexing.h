// Linear-time builders of index arrays. kernels/indexing.py has their meaning, and the same in plain torch.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels.h"

namespace halograph {

struct Rows {
  const int64_t* offsets;
  const int32_t* columns;
  int64_t count;
};

struct NewRows {
  int64_t* offsets;
  int32_t* columns;
  int64_t* slots;  // may be null
};

// A pattern with its tasks. The caller keeps the two arrays alive.
class Schedule {
 public:
  Schedule(Rows rows, int64_t num_columns);
  Schedule(const Schedule&) = delete;
  const Pattern& pattern() const { return pattern_; }

 private:
  std::vector<Task> tasks_;
  std::vector<Hub> hubs_;
  Pattern pattern_;
};

void compress(int threads, const int64_t* rows, const int64_t* columns, int64_t num_edges, int64_t num_rows,
              NewRows out);
void transpose(int threads, Rows rows, int64_t num_columns, NewRows out);
bool same_bytes(int threads, const char* left, const char* right, int64_t bytes);
// Whether the offsets rise from 0 to `num_edges`, and every column is in range.
bool is_pattern(Rows rows, int64_t num_edges, int64_t num_columns);
// The words of `Mask` in kernels/hashing.py.
void mask_words(const uint64_t* keys, int64_t count, uint64_t seed, uint32_t* first, uint32_t* second);
int64_t count_loops(Rows rows);
void replace_loops(Rows rows, int64_t added, NewRows out);
bool rows_are_sorted(Rows rows, const int64_t* keys);
void sort_rows(int threads, Rows rows, const int64_t* keys, int32_t* out);

}  // namespace halograph
