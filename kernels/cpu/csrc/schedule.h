// Runs a row kernel over a pattern's tasks.
#pragma once

#include <omp.h>

#include <cstdlib>

#include "vector.h"

namespace halograph::INSTRUCTION_SET {

// Rows of uninitialised memory. No two share a cache line, so each may belong to a different thread.
template <class T>
class Scratch {
 public:
  Scratch(int64_t rows, int64_t size)
      : rows_(rows),
        stride_((size * sizeof(T) + 63) / 64 * 64 / sizeof(T)),
        data_(static_cast<T*>(allocate(rows * stride_ * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { free(data_); }
  T* operator[](int64_t row) const { return data_ + row * stride_; }
  int64_t step() const { return stride_; }
  void clear() const { __builtin_memset(data_, 0, rows_ * stride_ * sizeof(T)); }

 private:
  int64_t rows_, stride_;
  T* data_;
};

// A row's running result is its state, of `state_size` reals. The kernel supplies:
//   light(task, row, state)           computes and writes a whole row, with `state` as spare memory
//   piece(task, row, begin, end, state)  leaves the result of those slots in `state`
//   merge(state, later)               folds in the next piece
//   finish(row, state)                writes the row
template <class Real, class Kernel>
void run_rows(const Pattern& pattern, int threads, int64_t state_size, const Kernel& kernel) {
  const Scratch<Real> pieces(pattern.num_pieces, state_size), spare(threads, state_size);
#pragma omp parallel num_threads(threads) if (pattern.num_tasks > 1)
  {
    const Kernel own = kernel;  // a private copy, whose fields the compiler knows that no store can change
    Real* const state = spare[omp_get_thread_num()];
    // Neighbouring rows tend to share sources, so a thread takes runs of tasks where there are plenty.
    const int64_t run = least<int64_t>(16, 1 + pattern.num_tasks / (16 * threads));
#pragma omp for schedule(dynamic, run)
    for (int64_t index = 0; index < pattern.num_tasks; ++index) {
      const Task task = pattern.tasks[index];
      if (task.piece >= 0) {
        own.piece(index, task.first_row, task.first_slot, task.end_slot, pieces[task.piece]);
      } else {
        for (int64_t row = task.first_row; row < task.end_row; ++row) own.light(index, row, state);
      }
    }
#pragma omp for schedule(dynamic) nowait
    for (int64_t index = 0; index < pattern.num_hubs; ++index) {
      const Hub hub = pattern.hubs[index];
      for (int64_t later = 1; later < hub.num_pieces; ++later) {
        own.merge(pieces[hub.first_piece], pieces[hub.first_piece + later]);
      }
      own.finish(hub.row, pieces[hub.first_piece]);
    }
  }
}

// Less work than this many elements is not worth waking other threads for.
constexpr int64_t parallel_elements = 1 << 15;

}  // namespace halograph::INSTRUCTION_SET
