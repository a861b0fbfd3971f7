#pragma once

#include <array>

#include "backend/cuda/views.h"
#include "ops/routing.h"

namespace turnout::cuda {

/// Only a kernel can read a seed that is on the device, so one thread makes each generator there.
struct MakeGenerator {
  const Index* seed_tensor;  // If null, `seed` is used.
  std::uint64_t seed;
  Index step;
  std::array<char, 64> name;
  std::size_t length;
  CounterRng* out;

  TURNOUT_DEVICE void operator()(Index /*i*/) const {
    *out = CounterRng(seed_tensor != nullptr ? *seed_tensor : seed, step, {name.data(), length});
  }
};

/// Makes the generator that `rng` has for `purpose`, in the device's workspace.
const CounterRng* router_generator(Context& context, const RoutingRng& rng,
                                   std::string_view purpose);

}  // namespace turnout::cuda
