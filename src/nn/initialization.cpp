#include "nn/initialization.h"
#include <cmath>
#include "core/error.h"
#include "ops/elementwise.h"

namespace turnout {

void initialize(Context& context, const Parameter& parameter, Index rank, std::uint64_t seed,
                float deviation) {
  switch (parameter.initializer) {
    case Initializer::zeros:
      return fill(context, parameter.master, 0);
    case Initializer::ones:
      return fill(context, parameter.master, 1);
    case Initializer::adapted_rows:  // Only the model's files have those.
      return expect(false);
    case Initializer::fan_in:
      deviation = 1 / std::sqrt(3 * static_cast<float>(parameter.size_of(LogicalAxis::input)));
      break;
    case Initializer::normal:
      break;
  }
  // Each element's value follows from its offset in the whole tensor.
  const CounterRng random(seed, 0, parameter.name);
  parameter.placement.stored(rank).for_each_run(parameter.owned, [&](Range run, Index offset) {
    fill_normal(context, parameter.master.slice(0, run.first - parameter.owned.first, run.count),
                random, deviation, offset);
  });
}

}  // namespace turnout
