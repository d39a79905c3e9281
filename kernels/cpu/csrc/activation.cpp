// Activations in a pass of their own.
#include "activation.h"

#include "schedule.h"

namespace halograph::INSTRUCTION_SET {

void activate(Run run, Activation kind, int64_t count, const void* x, void* out) {
  with_real(run.dtype, [&](auto real) {
    using Real = decltype(real);
#pragma omp parallel for schedule(static) num_threads(run.threads) if (count > parallel_elements)
    for (int64_t at = 0; at < count; at += parallel_elements) {
      activate_values(kind, static_cast<const Real*>(x) + at, static_cast<Real*>(out) + at,
                      least(parallel_elements, count - at));
    }
  });
}

void activate_backward(Run run, Activation kind, int64_t count, const void* result, const void* grad, void* out) {
  with_real(run.dtype, [&](auto real) {
    using Real = decltype(real);
#pragma omp parallel for schedule(static) num_threads(run.threads) if (count > parallel_elements)
    for (int64_t at = 0; at < count; at += parallel_elements) {
      differentiate_values(kind, static_cast<const Real*>(result) + at, static_cast<const Real*>(grad) + at,
                           static_cast<Real*>(out) + at, least(parallel_elements, count - at));
    }
  });
}

}  // namespace halograph::INSTRUCTION_SET
