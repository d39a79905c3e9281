// All that follows a layer's aggregation, in one pass over the rows each way: up to two products, the bias and the
// activation. Done one after the other, these spend longer on moving rows to and from memory than on arithmetic.
#include "activation.h"
#include "schedule.h"
#include "tile.h"

namespace halograph::INSTRUCTION_SET {
namespace {

constexpr int64_t chunk_rows = 8 * tile_rows;

template <class Real>
void forward_as(int threads, const Combine& call, const Real* bias) {
  const int64_t width = call.width, depths = call.depth[0] + call.depth[1];
  const int terms = call.x[1] ? 2 : 1;
  const Real* const x[] = {static_cast<const Real*>(call.x[0]), static_cast<const Real*>(call.x[1])};
  const Scratch<Real> by_input(depths, width + lanes<Real>);  // rows of a power of two would share few cache sets
  const Stepped<const Real> weights[] = {{by_input[0], by_input.step()}, {by_input[call.depth[0]], by_input.step()}};
  for (int term = 0; term < terms; ++term) {
    transpose_matrix(static_cast<const Real*>(call.weight[term]), call.depth[term], width, call.depth[term],
                     by_input[term ? call.depth[0] : 0], by_input.step());
  }
#pragma omp parallel for schedule(static) num_threads(threads) if (call.rows * width > parallel_elements)
  for (int64_t top = 0; top < call.rows; top += chunk_rows) {
    const int64_t rows = least(chunk_rows, call.rows - top), next = least(chunk_rows, call.rows - top - rows);
    Real* const out = static_cast<Real*>(call.out) + top * width;
    Ahead ahead;
    for (int term = 0; term < terms; ++term) {
      ahead.add(x[term] + (top + rows) * call.depth[term], next * call.depth[term]);
    }
    ahead.add(out + rows * width, next * width);
    for (int term = 0; term < terms; ++term) {
      const int64_t depth = call.depth[term];
      const auto start = term ? Stepped<const Real>{out, width} : Stepped<const Real>{bias, 0};
      multiply<Real>({x[term] + top * depth, depth, 1}, weights[term], depth, start, {out, width}, rows, width, &ahead);
    }
    activate_values(call.activation, out, out, rows * width);
  }
}

template <class Real>
void backward_as(int threads, const Combine& call, const CombineBackward& d) {
  const int64_t width = call.width, depths = call.depth[0] + call.depth[1], step = width + lanes<Real>;
  const int terms = call.x[1] ? 2 : 1;
  const Real* const x[] = {static_cast<const Real*>(call.x[0]), static_cast<const Real*>(call.x[1])};
  Real* const d_x[] = {static_cast<Real*>(d.x[0]), static_cast<Real*>(d.x[1])};
  const auto *const grad = static_cast<const Real*>(d.grad), *const result = static_cast<const Real*>(call.out);
  // Each part of the rows has its own sums: a row for each input of each term, and one for the bias. A thread holds one
  // part's at a time, and they are added up in order.
  const int64_t chunks = blocks(call.rows, chunk_rows), parts = least<int64_t>(32, blocks(chunks, 16));
  const int64_t size = (depths + 1) * width;
  const Scratch<Real> total(1, size), partials(threads, size), slopes(threads, chunk_rows * step);
  const Scratch<Real> aligned(terms * width, depths + lanes<Real>);
  for (int term = 0; term < terms; ++term) {
    for (int64_t row = 0; d_x[term] && row < width; ++row) {
      const Real* const from = static_cast<const Real*>(call.weight[term]) + row * call.depth[term];
      __builtin_memcpy(aligned[term * width + row], from, call.depth[term] * sizeof(Real));
    }
  }
  total.clear();
#pragma omp parallel for ordered schedule(static, 1) num_threads(threads) if (parts > 1)
  for (int64_t part = 0; part < parts; ++part) {
    Real *const sums = partials[omp_get_thread_num()], *const slope = slopes[omp_get_thread_num()];
    __builtin_memset(sums, 0, size * sizeof(Real));
    for (int64_t chunk = chunks * part / parts; chunk < chunks * (part + 1) / parts; ++chunk) {
      const int64_t top = chunk * chunk_rows, rows = least(chunk_rows, call.rows - top), bottom = top + rows;
      const int64_t next = least(chunk_rows, call.rows - bottom);
      Ahead ahead;
      ahead.add(grad + bottom * width, next * width);
      if (result) ahead.add(result + bottom * width, next * width);
      for (int term = 0; term < terms; ++term) {
        ahead.add(x[term] + bottom * call.depth[term], next * call.depth[term]);
        if (d_x[term]) ahead.add(d_x[term] + bottom * call.depth[term], next * call.depth[term]);
      }
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t at = (top + row) * width;
        differentiate_values(call.activation, result ? result + at : nullptr, grad + at, slope + row * step, width);
      }
      add_rows<Real>({slope, step}, rows, width, sums + depths * width);
      for (int term = 0; term < terms; ++term) {
        const int64_t depth = call.depth[term];
        Real* const own = sums + (term ? call.depth[0] : 0) * width;
        multiply<Real>({x[term] + top * depth, 1, depth}, {slope, step}, rows, {own, width}, {own, width}, depth, width,
                       &ahead);
        if (!d_x[term]) continue;
        multiply<Real>({slope, step, 1}, {aligned[term * width], aligned.step()}, width, {},
                       {d_x[term] + top * depth, depth}, rows, depth, &ahead);
      }
    }
#pragma omp ordered
    add_rows<Real>({sums, 0}, 1, size, total[0]);
  }
  for (int term = 0; term < terms; ++term) {
    transpose_matrix(total[0] + (term ? call.depth[0] : 0) * width, width, call.depth[term], width,
                     static_cast<Real*>(d.weight[term]), call.depth[term]);
  }
  __builtin_memcpy(d.bias, total[0] + depths * width, width * sizeof(Real));
}

}  // namespace

void combine(Run run, const Combine& call, const void* bias) {
  with_real(run.dtype, [&](auto real) { forward_as(run.threads, call, static_cast<const decltype(real)*>(bias)); });
}

void combine_backward(Run run, const Combine& call, const CombineBackward& gradients) {
  with_real(run.dtype, [&](auto real) { backward_as<decltype(real)>(run.threads, call, gradients); });
}

}  // namespace halograph::INSTRUCTION_SET
