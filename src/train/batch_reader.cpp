#include "train/batch_reader.h"

#include "comm/collectives.h"

namespace turnout {

// The first thread that waits for the result does the reading, so a worker that has had no core
// holds nothing up.
BatchReader::Batches BatchReader::reading(Index step) const {
  return std::async(std::launch::deferred, [&run = run_, step] {
    const Engine& engine = *run.engine;
    return run.sampler.step_batches(step, run.settings.planner.microbatch, engine.layout(),
                                    engine.comm().rank(), engine.spec().finetune.lora_dropout > 0);
  });
}

StepBatches BatchReader::take() {
  const Engine& engine = *run_.engine;
  const Index step = run_.position.step + 1;
  present_ = ahead_.valid() ? std::exchange(ahead_, {}) : reading(step);
  std::vector<double> counts = std::exchange(counts_ahead_, {});
  if (counts.empty()) {
    counts = collectively(engine.comm(), "reading data",
                          [&] { return count_targets(engine, present_.get(), objective_); });
    all_reduce_sum(engine.comm(), counts, "counting targets");
  }
  if (step < run_.settings.trainer.steps) {
    ahead_ = reading(step + 1);
    worker_.run([batches = ahead_] { batches.wait(); });
  }
  return {present_.get(), std::move(counts)};
}

std::optional<std::vector<double>> BatchReader::count_ahead() {
  if (!ahead_.valid()) return std::nullopt;
  try {
    return count_targets(*run_.engine, ahead_.get(), objective_);
  } catch (const std::exception&) {
    return std::nullopt;  // `take` throws it.
  }
}

}  // namespace turnout
