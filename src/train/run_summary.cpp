#include "train/run_summary.h"

#include "io/text.h"
#include "planner/plan_report.h"
#include "train/config_warnings.h"

namespace turnout {
namespace {

void describe_data(const Run& run, const Notify& notify) {
  const Options& options = run.options;
  const std::vector<Corpus>& sources = run.data.sources();
  const auto epochs = [&](Index source) {
    return run.data.share(source) * static_cast<double>(options.steps) *
           static_cast<double>(options.batch) /
           static_cast<double>(run.data.training_sequences(source));
  };
  const Index held_out = run.data.validation_corpus() ? 0 : run.data.validation().count;
  const std::string steps =
      fmt::format("{}{} steps of {} x {}",
                  held_out > 0 ? fmt::format("{} of {} sequences held out; ", held_out,
                                             held_out + run.data.training_sequences())
                               : "",
                  options.steps, options.batch, options.seq_len);
  if (options.max_len > options.seq_len)
    notify(fmt::format("a chat longer than seq_len is a sequence of its own, of up to {} tokens",
                       options.max_len));
  if (sources.size() == 1)
    return notify(
        fmt::format("data: {}; {} are {:.3g} epochs", sources[0].summary(), steps, epochs(0)));
  notify("data: " + steps);
  for (Index i = 0; i < std::ssize(sources); ++i) {
    notify(fmt::format("  {:.3g}% from {}: {}; {:.3g} epochs", 100 * run.data.share(i),
                       sources[i].name(), sources[i].summary(), epochs(i)));
  }
}

// An old checkpoint is removed only once the new one is whole.
void describe_disk(const Run& run, const Notify& notify) {
  const auto [checkpoint, result] = run.disk_bytes(run.engine->parameters());
  const Index most = (run.options.keep_checkpoints + 1) * checkpoint + result;
  notify(fmt::format("disk: {} for the {} and {} for each checkpoint; at most {}",
                     format_bytes(result), result_name(run.source.has_lora()),
                     format_bytes(checkpoint), format_bytes(most)));
  if (const Index free = run.folder->free_bytes(); run.position.step == 0 && most > free) {
    notify(fmt::format("warning: only {} is free at {}; make room, or lower keep_checkpoints",
                       format_bytes(free), run.options.out));
  }
}

void describe_run(const Run& run, const RunPlan& plan, const Notify& notify) {
  const ModelConfig& config = run.source.config;
  const Options& options = run.options;
  const Context& context = run.engine->context();
  const Parameters& parameters = run.engine->parameters();
  notify(fmt::format("model: {}, {} in memory{}", config.summary(parameters.count()),
                     format_bytes(plan.fullest().peak()),
                     run.resources.ranks > 1 ? " on a rank" : ""));
  if (run.source.has_lora() || !options.freeze.empty()) {
    notify(fmt::format(
        "training: {:.4g}M parameters{}; the rest is frozen",
        1e-6 * static_cast<double>(parameters.trained_count()),
        run.source.has_lora() ? fmt::format(" in adapters of rank {}", options.lora_rank) : ""));
  }
  for (const auto& [matrix, ids] : config.finetune.trained_tokens) {
    notify(fmt::format("  and {} token rows of {}; lora.new_tokens=false leaves them", ids.size(),
                       matrix));
  }
  if (run.resources.ranks > 1) notify(describe_layout(plan));
  if (!options.router.empty() || config.router.options.has_bias) {
    std::string line = "router:";
    for (const auto& [name, value] : options.router) line += fmt::format(" {}={}", name, value);
    if (config.router.options.has_bias) line += fmt::format(" bias_rate={}", options.bias_rate);
    notify(line);
  }
  describe_data(run, notify);
  notify(fmt::format("out: {}; {} on {}", options.out, name_of(options.precision),
                     context.backend().description(context.threads())));
  describe_disk(run, notify);
}

}  // namespace

void announce(const Run& run, const RunPlan& plan, const Notify& notify) {
  describe_run(run, plan, notify);
  warn_of_oddities(run, notify);
  for (const std::string& warning : warnings_about(plan, run.options, run.resources))
    notify(warning);
}

void announce_resume(const Run& run, const std::vector<RunRecord::Change>& changes,
                     const Notify& notify) {
  notify(fmt::format("resuming after step {}", run.position.step));
  for (const RunRecord::Change& change : changes) {
    notify(fmt::format("{} changes from {} to {}", change.setting, change.from, change.to));
  }
  if (run.position.step > 0 && run.position.rate.restart == run.position.step)
    notify("the learning rate had decayed, so it warms up again for the steps that are left");
}

}  // namespace turnout
