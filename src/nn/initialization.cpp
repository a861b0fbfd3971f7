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
    case Initializer::log_decay_rate:
    case Initializer::step_bias:
      break;
  }
  // Each element's value follows from its offset in the whole tensor.
  const CounterRng random(seed, 0, parameter.name);
  parameter.placement.stored(rank).for_each_run(parameter.owned, [&](Range run, Index offset) {
    const Tensor part = parameter.master.slice(0, run.first - parameter.owned.first, run.count);
    const bool is_rate = parameter.initializer == Initializer::log_decay_rate;
    if (!is_rate && parameter.initializer != Initializer::step_bias)
      return fill_normal(context, part, random, deviation, offset);
    for (Index i = 0; i < run.count; ++i) {
      const double draw = random.uniform(offset + i);
      const double argument = is_rate ? 1 + 15 * draw : std::expm1(0.001 * std::pow(100, draw));
      fill(context, part.slice(0, i, 1), static_cast<float>(std::log(argument)));
    }
  });
}

}  // namespace turnout
