// The two dense products of a layer, whose one long side is the nodes. A BLAS cuts a product by its thread count, which
// changes the rounding; here the cuts depend on the shapes alone.
#include "schedule.h"
#include "tile.h"

namespace halograph::INSTRUCTION_SET {
namespace {

template <class Real>
constexpr int panel = 2 * lanes<Real>;

// Puts addend + bias where a block's sums will grow: whole panels in `out`, and the last, short one in `side`.
template <class Real>
void start_from(const Real* addend, const Real* bias, int64_t rows, int64_t width, Real* out, Real* side) {
  const int64_t whole = width / panel<Real> * panel<Real>;
  for (int64_t row = 0; row < rows; ++row, addend += width, out += width, side += panel<Real>) {
    for (int64_t at = 0; at < whole; at += lanes<Real>) {
      store(out + at, bias ? load(addend + at) + load(bias + at) : load(addend + at));
    }
    for (int64_t at = whole; whole < width && at < whole + panel<Real>; ++at) {
      side[at - whole] = at >= width ? 0 : bias ? addend[at] + bias[at] : addend[at];
    }
  }
}

template <class Real>
void project_as(int threads, const Project& call) {
  constexpr int64_t wide = panel<Real>, block_rows = 8 * tile_rows;
  constexpr int64_t block_depth = vector_bytes > 32 ? 128 : 256;  // a panel of at most 16 KB, half of the first cache
  const int64_t depth = call.depth, width = call.width, panels = blocks(width, wide);
  const auto *x = static_cast<const Real*>(call.x), *weight = static_cast<const Real*>(call.weight);
  const auto* bias = static_cast<const Real*>(call.bias), *addend = static_cast<const Real*>(call.addend);
  // A panel's weights by depth, and then its bias. The last panel is padded with zeros, and computed on the side.
  const Scratch<Real> packed(panels, (depth + 1) * wide), sides(threads, block_rows * wide);
  const int64_t whole = width / wide * wide;
#pragma omp parallel num_threads(threads) if (call.rows * depth * panels > parallel_elements)
  {
#pragma omp for schedule(static)
    for (int64_t index = 0; index < panels; ++index) {
      for (int64_t at = 0; at <= depth; ++at) {
        for (int64_t lane = 0, column = index * wide; lane < wide; ++lane, ++column) {
          Real value = 0;
          if (column < width && at < depth) value = weight[at * call.depth_step + column * call.width_step];
          else if (column < width && bias) value = bias[column];
          packed[index][at * wide + lane] = value;
        }
      }
    }
    Real* const side = sides[omp_get_thread_num()];
#pragma omp for schedule(guided) nowait
    for (int64_t first = 0; first < call.rows; first += block_rows) {
      const int64_t rows = least(block_rows, call.rows - first);
      Real* const out = static_cast<Real*>(call.out) + first * width;
      if (addend) start_from(addend + first * width, bias, rows, width, out, side);
      for (int64_t at = 0; at < depth; at += block_depth) {
        const bool begun = at > 0 || addend;
        for (int64_t index = 0; index < panels; ++index) {
          Real* const target = index * wide < whole ? out + index * wide : side;
          const int64_t step = index * wide < whole ? width : wide;
          const Stepped<const Real> start{begun ? target : packed[index] + depth * wide, begun ? step : 0};
          multiply_panel<2, Real>({x + first * depth + at, depth, 1}, {packed[index] + at * wide, wide},
                                  least(block_depth, depth - at), start, {target, step}, rows);
        }
      }
      for (int64_t row = 0; row < rows && whole < width; ++row) {
        __builtin_memcpy(out + row * width + whole, side + row * wide, (width - whole) * sizeof(Real));
      }
    }
  }
}

template <class Real>
void sum_outer_as(int threads, const SumOuter& call) {
  constexpr int64_t wide = panel<Real>, block_rows = 128, block_height = 12 * tile_rows;
  constexpr int64_t block_panels = vector_bytes > 32 ? 8 : 16;  // equal strips, so AVX-512 rounds as AVX2 does
  const int64_t height = call.height, width = call.width, panels = blocks(width, wide), padded = panels * wide;
  const auto *left = static_cast<const Real*>(call.left), *right = static_cast<const Real*>(call.right);
  // A task is a strip of columns and a part of the rows. Parts cost memory and a final sum, so there are only as many
  // as give about 32 tasks.
  const int64_t strips = blocks(panels, block_panels);
  int64_t parts = 1;
  while (parts * strips < 32 && call.rows / parts >= 1024) parts *= 2;
  const Scratch<Real> partials(parts, height * padded), packed(threads, block_panels * (block_rows + 1) * wide);
  const Scratch<Real> left_blocks(threads, block_rows * block_height);
#pragma omp parallel num_threads(threads) if (parts * strips > 1)
  {
    Real* const left_block = left_blocks[omp_get_thread_num()];
    // One spare row in each panel, so that the panels do not all fall in the same cache sets.
    const auto panel_of = [own = packed[omp_get_thread_num()]](int64_t index) {
      return own + index * (block_rows + 1) * wide;
    };
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < parts * strips; ++task) {
      const int64_t part = task / strips, end = call.rows * (part + 1) / parts;
      const int64_t first_column = panels * (task % strips) / strips * wide;
      const int64_t count = panels * (task % strips + 1) / strips - first_column / wide;
      Real* const sums = partials[part] + first_column;
      for (int64_t row = 0; row < height; ++row) __builtin_memset(sums + row * padded, 0, count * wide * sizeof(Real));
      for (int64_t first = call.rows * part / parts; first < end; first += block_rows) {
        const int64_t rows = least(block_rows, end - first);
        for (int64_t row = 0; row < rows; ++row) {
          const Real* from = right + (first + row) * width + first_column;
          if (first + row + 8 < end) prefetch(from + 8 * width, count * wide * sizeof(Real));
          prefetch(left + (first + row) * height, least(height, block_height) * sizeof(Real));
          for (int64_t index = 0; index < count; ++index, from += wide) {
            Real* const to = panel_of(index) + row * wide;
            const int64_t columns = width - first_column - index * wide;
            if (columns >= wide) {
              store(to, load(from));
              store(to + wide / 2, load(from + wide / 2));
            } else {
              for (int64_t lane = 0; lane < wide; ++lane) to[lane] = lane < columns ? from[lane] : 0;
            }
          }
        }
        for (int64_t top = 0; top < height; top += block_height) {
          const int64_t tall = least(block_height, height - top);
          Strided<Real> block{left + first * height + top, 1, height};
          if (tall < height) {  // long rows would fall in the same cache sets
            for (int64_t row = 0; row < rows; ++row) {
              __builtin_memcpy(left_block + row * block_height, block.data + row * height, tall * sizeof(Real));
            }
            block = {left_block, 1, block_height};
          }
          for (int64_t index = 0; index < count; ++index) {
            Real* const target = sums + top * padded + index * wide;
            multiply_panel<2, Real>(block, {panel_of(index), wide}, rows, {target, padded}, {target, padded}, tall);
          }
        }
      }
    }
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < height; ++row) {
      Real* const total = partials[0] + row * padded;
      for (int64_t part = 1; part < parts; ++part) {
        for (int64_t at = 0; at < padded; at += lanes<Real>) {
          store(total + at, load(total + at) + load(partials[part] + row * padded + at));
        }
      }
      __builtin_memcpy(static_cast<Real*>(call.out) + row * width, total, width * sizeof(Real));
    }
  }
}

}  // namespace

void project(Run run, const Project& call) {
  run.dtype == Dtype::float64 ? project_as<double>(run.threads, call) : project_as<float>(run.threads, call);
}

void sum_outer(Run run, const SumOuter& call) {
  run.dtype == Dtype::float64 ? sum_outer_as<double>(run.threads, call) : sum_outer_as<float>(run.threads, call);
}

}  // namespace halograph::INSTRUCTION_SET
