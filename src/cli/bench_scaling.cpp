// `turnout bench --scaling`: a whole training step, on more and more threads.

#include <fmt/format.h>

#include <algorithm>

#include "cli/bench.h"
#include "core/clock.h"
#include "core/random.h"
#include "hf/presets.h"
#include "nn/initialization.h"
#include "train/losses.h"
#include "train/objectives/causal_lm.h"

namespace turnout::cli {
namespace {

// With these, it is the 62M model of the other benchmarks.
constexpr Index kLayers = 4, kVocabulary = 8192, kSequences = 8, kSequenceLength = 512;

ModelSpec timed_model() {
  ModelSpec spec = preset_config("small", {.layers = kLayers}).spec;
  spec.vocabulary = kVocabulary;
  return spec;
}

class TimedTraining {
 public:
  TimedTraining(DType precision, int threads)
      : engine_(timed_model(),
                {.precision = precision, .threads = threads, .positions = kSequenceLength}, comm_),
        schedule_(engine_.schedule(Purpose::train, 1)) {
    for (const Parameter& parameter : engine_.parameters().all())
      initialize(engine_.context(), parameter, 0, 0, 0.02F);
    engine_.sync_weights();
    engine_.optimizer().reset();
    const CounterRng random(0, 0, "tokens");
    std::vector<Index> ids(kSequenceLength);
    for (Index drawn = 0; drawn < kSequences * kSequenceLength;) {
      for (Index& id : ids) id = static_cast<Index>(random.bits(drawn++) % kVocabulary);
      batch_.add_document(ids, ids.front());
    }
  }

  // The learning rate is 0, so every step routes alike.
  double step_seconds(int threads) {
    engine_.context().set_threads(threads);
    const double start = now();
    const CausalLm objective;
    const std::span batches(&batch_, 1);
    const Losses losses =
        compute_gradients(engine_, schedule_, {batches, count_targets(engine_, batches, objective)},
                          {}, 0, 1, objective, [](std::vector<double>&) {});
    engine_.update(AdamWConfig().at(1, 0, losses.gradient_norm));
    return now() - start;
  }

 private:
  Communicator comm_{nullptr};
  Engine engine_;
  Schedule schedule_;
  TokenBatch batch_;
};

}  // namespace

// The thread counts take turns, so that a slow moment costs each of them one round at most.
void bench_scaling(const BenchRequest& request) {
  constexpr std::size_t kRounds = 3;
  const int most = cpu_context(static_cast<int>(request.threads)).threads();
  std::vector<int> counts;
  for (int threads = 1; threads < most; threads *= 2) counts.push_back(threads);
  counts.push_back(most);
  fmt::print("A training step of a 62M model on {} tokens, in {}, on the {} kernel\n",
             kSequences * kSequenceLength, name_of(request.precision), chosen_instruction_set());
  std::fflush(stdout);

  TimedTraining training(request.precision, most);
  training.step_seconds(most);
  std::vector<std::array<double, kRounds>> rates(counts.size());
  for (std::size_t round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < counts.size(); ++i)
      rates[i][round] = kSequences * kSequenceLength / training.step_seconds(counts[i]);
  }
  fmt::print("{:>7} {:>9} {:>9} {:>9} {:>9}\n", "threads", "tokens/s", "slowest", "fastest",
             "speed-up");
  for (auto& each : rates) std::ranges::sort(each);
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const auto [slowest, median, fastest] = rates[i];
    fmt::print("{:7} {:9.0f} {:9.0f} {:9.0f} {:9.2f}\n", counts[i], median, slowest, fastest,
               median / rates[0][1]);
  }
}

}  // namespace turnout::cli
