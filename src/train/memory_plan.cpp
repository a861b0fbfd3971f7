#include "train/memory_plan.h"

#include "core/error.h"
#include "core/system.h"
#include "io/text.h"

namespace turnout {

MemoryUse plan_memory(const ModelConfig& config, const EngineOptions& options, Index sequences) {
  constexpr Index kMostTokensInAPass = Index{1} << 24;
  require(sequences * options.positions <= kMostTokensInAPass,
          "a pass of {} sequences of {} tokens is above the limit of {} tokens; lower microbatch",
          sequences, options.positions, kMostTokensInAPass);
  TokenBatch batch;
  const std::vector<Index> sequence(options.positions);
  for (Index i = 0; i < sequences; ++i) batch.add_document(sequence, 0);

  Engine engine(config, options, Device::none);
  const auto measure = [&](const Schedule& schedule, Purpose purpose) {
    engine.execute(schedule, {&batch, 1}, purpose, {}, [](const PassState&) {});
  };
  const bool trains = options.purpose == Purpose::train;
  if (trains) measure(training_schedule(config.layers, 1, options.remat), Purpose::train);
  measure(forward_schedule(config.layers, 1), trains ? Purpose::score : options.purpose);
  return engine.memory_use();
}

void require_fit(const MemoryUse& plan, Index limit) {
  const Index allowed = limit == kUnset ? usable_memory_bytes() : limit;
  require(plan.total() <= allowed,
          "this needs {} ({} for parameters and their state, {} for activations), but {} {}; {}",
          format_bytes(plan.total()), format_bytes(plan.state), format_bytes(plan.activations()),
          limit == kUnset ? "the default memory_limit, all that the machine allows, is"
                          : "memory_limit is",
          format_bytes(allowed),
          plan.state < allowed ? "lower microbatch or seq_len, or train with remat.layers"
                               : "use a smaller model or more memory");
}

}  // namespace turnout
