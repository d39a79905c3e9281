// Activations, and their gradients from their results. Each may write over its input.
#pragma once

#include "vector.h"

namespace halograph::INSTRUCTION_SET {

// out = function(first, second), vector by vector.
template <class Real, class Function>
INLINE void each_vector(const Real* first, const Real* second, Real* out, int64_t count, const Function& function) {
  int64_t at = 0;
  for (; at + lanes<Real> <= count; at += lanes<Real>) store(out + at, function(load(first + at), load(second + at)));
  if (at == count) return;
  store_some(out + at, function(load_some(first + at, count - at), load_some(second + at, count - at)), count - at);
}

template <class Real>
void activate_values(Activation kind, const Real* x, Real* out, int64_t count) {
  using V = Vector<Real>;
  if (kind == Activation::relu) {
    each_vector(x, x, out, count, [](V value, V) { return value < 0 ? V{} : value; });
  } else if (kind == Activation::elu) {
    each_vector(x, x, out, count, [](V value, V) { return value > 0 ? value : exp<Real, true>(value); });
  }
}

// Without an activation, `result` is not read.
template <class Real>
void differentiate_values(Activation kind, const Real* result, const Real* grad, Real* out, int64_t count) {
  using V = Vector<Real>;
  if (kind == Activation::relu) {
    each_vector(result, grad, out, count, [](V value, V slope) { return value <= 0 ? V{} : slope; });
  } else if (kind == Activation::elu) {
    each_vector(result, grad, out, count, [](V value, V slope) { return value > 0 ? slope : slope * (value + 1); });
  } else {
    each_vector(grad, grad, out, count, [](V, V slope) { return slope; });
  }
}

}  // namespace halograph::INSTRUCTION_SET
