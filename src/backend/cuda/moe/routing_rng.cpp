#include "backend/cuda/moe/routing_rng.h"

#include "backend/cuda/launch.h"

namespace turnout::cuda {

const CounterRng* router_generator(Context& context, const RoutingRng& rng,
                                   std::string_view purpose) {
  const std::string name = rng.name_of(purpose);
  MakeGenerator make{.seed_tensor = pointer<Index>(rng.seed_tensor),
                     .seed = rng.seed,
                     .step = rng.step,
                     .name = {},
                     .length = name.size(),
                     .out = take_workspace<CounterRng>(context, "router.stream", 1)};
  expect(name.size() <= make.name.size());
  name.copy(make.name.data(), name.size());
  launch_each(context, 1, make);
  return make.out;
}

}  // namespace turnout::cuda
