#include "backend/cuda/moe/gate_draws.h"

#include "backend/cuda/launch.h"

namespace turnout::cuda {

const RandomStream* gate_stream(Context& context, const GateDraws& draws,
                                std::string_view purpose) {
  const std::string name = draws.name_of(purpose);
  MakeRandomStream make{.seed_tensor = pointer<Index>(draws.seed_tensor),
                        .seed = draws.seed,
                        .step = draws.step,
                        .name = {},
                        .length = name.size(),
                        .out = take_workspace<RandomStream>(context, "router.stream", 1)};
  expect(name.size() <= make.name.size());
  name.copy(make.name.data(), name.size());
  launch_each(context, 1, make);
  return make.out;
}

}  // namespace turnout::cuda
