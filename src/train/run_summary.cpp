#include "train/run_summary.h"

#include "core/plural.h"
#include "io/text.h"
#include "planner/descriptions.h"
#include "planner/layout_flags.h"
#include "train/config_warnings.h"

namespace turnout {
namespace {

void describe_data(const Run& run, const Log& log) {
  const Dataset& data = *run.data;
  const PackingConfig& packing = run.settings.packing;
  const Index steps = run.settings.trainer.steps, batch = run.settings.sampler.batch;
  const std::vector<Corpus>& sources = data.sources();
  const auto epochs = [&](Index source) {
    const std::string figure = format_figure(
        run.sampler.share(source) * static_cast<double>(steps) * static_cast<double>(batch) /
        static_cast<double>(data.training(source).count));
    return figure + (figure == "1" ? " epoch" : " epochs");
  };
  const Index held_out = data.validation_corpus() ? 0 : data.validation().count;
  const std::string length =
      fmt::format("{}{} of {} x {}",
                  held_out > 0 ? fmt::format("{} of {} sequences held out; ", held_out,
                                             held_out + data.training_sequences())
                               : "",
                  plural(steps, "step"), batch, packing.seq_len);
  const std::optional<double> beta = run.settings.loss.dpo_beta;
  if (beta)
    log.info("objective: DPO with beta {}, against the model that the run began with", *beta);
  if (packing.longest_sequence() > packing.seq_len)
    log.info("a {} longer than seq_len is a sequence of its own, of up to {} tokens",
             beta ? "pair" : "chat", packing.longest_sequence());
  if (sources.size() == 1) {
    return log.info("data: {}; {} {} {}", sources[0].summary(), length, steps == 1 ? "is" : "are",
                    epochs(0));
  }
  log.info("data: {}", length);
  for (Index i = 0; i < std::ssize(sources); ++i) {
    log.info("  {}% from {}: {}; {}", format_figure(100 * run.sampler.share(i)), sources[i].name(),
             sources[i].summary(), epochs(i));
  }
}

// An old checkpoint is removed only once the new one is whole.
void describe_disk(const Run& run, const Log& log) {
  const auto [checkpoint, result, best] = run.disk_bytes(run.engine->parameters());
  const Index most = (run.settings.checkpoints.keep + 1) * checkpoint + result + best;
  log.info("disk: {} for the {}{} and {} for each checkpoint; at most {}", format_bytes(result),
           result_name(run.source.has_lora()), best > 0 ? ", as much for the best," : "",
           format_bytes(checkpoint), format_bytes(most));
  if (const Index free = run.folder->free_bytes(); run.position.step == 0 && most > free) {
    log.warning("only {} is free at {}; make room, or lower keep_checkpoints", format_bytes(free),
                run.out);
  }
}

void describe_run(const Run& run, const PlacedRun& placed, const Log& log) {
  const RunPlan& plan = *placed.plan;
  const HfConfig& config = run.source.config;
  const FinetuneSpec& finetune = config.spec.finetune;
  const Context& context = run.engine->context();
  const Parameters& parameters = run.engine->parameters();
  const bool is_split = plan.layout().experts_on_host;
  log.info("model: {}, {} {}{}", config.summary(parameters.count()),
           format_bytes(plan.fullest().peak()),
           is_split ? fmt::format("on the GPU and {} on the host", format_bytes(plan.host_bytes()))
                    : "in memory",
           run.resources.ranks > 1 ? " on a rank" : "");
  if (const std::string line = describe_quantization(plan); !line.empty()) log.info("{}", line);
  if (run.source.has_lora() || !finetune.freeze.empty()) {
    log.info(
        "training: {}M parameters{}; the rest is frozen",
        format_figure(1e-6 * static_cast<double>(parameters.trained_count()), 4),
        run.source.has_lora() ? fmt::format(" in adapters of rank {}", finetune.lora_rank) : "");
  }
  for (const auto& [matrix, ids] : config.spec.finetune.trained_tokens) {
    log.info("  and {} of {}; lora.new_tokens=false leaves {} frozen",
             plural(std::ssize(ids), "token row"), matrix, ids.size() == 1 ? "it" : "them");
  }
  if (run.resources.ranks > 1 || is_split) log.info("{}", describe_layout(plan));
  log_choice(placed, run.settings.planner, log);
  const auto router = config.router.settings.to_text();
  if (!router.empty() || config.router.options.has_bias) {
    std::string line = "router:";
    for (const auto& [name, value] : router) line += fmt::format(" {}={}", name, value);
    if (config.router.options.has_bias)
      line += fmt::format(" bias_rate={}", run.settings.trainer.bias_rate);
    log.info("{}", line);
  }
  describe_data(run, log);
  log.info("out: {}; {} on {}", run.out, name_of(run.settings.planner.precision),
           context.backend().description(context.threads()));
  describe_disk(run, log);
}

}  // namespace

void log_run_summary(const Run& run, const PlacedRun& placed, const Log& log) {
  describe_run(run, placed, log);
  log_config_warnings(run, log);
  log_layout_warnings(*placed.plan, run.settings.planner.hardware, run.resources, log);
}

void log_resume(const Run& run, const std::vector<RunRecord::Change>& changes, const Log& log) {
  log.info("resuming after step {}", run.position.step);
  for (const RunRecord::Change& change : changes) {
    log.info("{} changes from {} to {}", change.setting, change.from, change.to);
  }
  if (run.position.step > 0 && run.position.rate.restart == run.position.step)
    log.info("the learning rate had decayed, so it warms up again for the steps that are left");
}

}  // namespace turnout
