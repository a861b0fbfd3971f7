#include "nn/initialization.h"

#include <cmath>

#include "ops/elementwise.h"

namespace turnout {

void initialize(Context& context, const Parameter& parameter, Index rank, std::uint64_t seed,
                float deviation) {
  if (parameter.kind != ParameterKind::matrix && parameter.kind != ParameterKind::router) {
    return fill(context, parameter.master, parameter.kind == ParameterKind::gain ? 1 : 0);
  }
  if (parameter.adapts != nullptr) {
    if (!parameter.is_lora_a()) return fill(context, parameter.master, 0);
    // That of PEFT's uniform start.
    deviation = 1 / std::sqrt(3 * static_cast<float>(parameter.shape[parameter.shape.ndim() - 1]));
  }
  const CounterRng random(seed, 0, parameter.name);
  parameter.placement.stored(rank).for_each_run(parameter.owned, [&](Range run, Index offset) {
    fill_normal(context, parameter.master.slice(0, run.first - parameter.owned.first, run.count),
                random, deviation, offset);
  });
}

}  // namespace turnout
