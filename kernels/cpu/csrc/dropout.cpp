// Dropout on features, with the mask drawn in registers.
#include "schedule.h"

namespace halograph::INSTRUCTION_SET {

void dropout(Run run, const Dropout& call) {
  with_dtype(run.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
#pragma omp parallel for schedule(static) num_threads(run.threads) if (call.rows * call.width > parallel_elements)
    for (int64_t row = 0; row < call.rows; ++row) {
      const int64_t width = call.width;
      const Real scale = call.mask.scale;
      const int32_t threshold = call.mask.threshold;
      const Stored* x = static_cast<const Stored*>(call.x) + row * width;
      Stored* out = static_cast<Stored*>(call.out) + row * width;
      const Words<Real> first = Words<Real>{} + call.mask.first[row], second = Words<Real>{} + call.mask.second[row];
      const auto apply = [&](int64_t at, Words<Real> channels) {
        store(out + at, kept<Real>(first, second, channels, threshold) ? load(x + at) * scale : Vector<Real>{});
      };
      const auto numbers = (Words<Real>)lane_numbers<Real>();
      const int64_t last = width - lanes<Real>;  // may overlap the vector before it
      Words<Real> channels = numbers;
      for (int64_t at = 0; at < last; at += lanes<Real>, channels += lanes<Real>) apply(at, channels);
      apply(last, numbers + static_cast<uint32_t>(last));
    }
  });
}

}  // namespace halograph::INSTRUCTION_SET
