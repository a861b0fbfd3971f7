#include <fmt/ranges.h>

#include <algorithm>

#include "core/plural.h"
#include "io/text.h"
#include "planner/descriptions.h"
#include "planner/layout_flags.h"
#include "planner/plan_report.h"

namespace turnout {
namespace {

using Cells = std::vector<std::string>;

std::string format_table(const std::vector<Cells>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Cells& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text = "\n";
  for (const Cells& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i)
      text += fmt::format("{:{}}  ", row[i], widths[i]);
    text += row.back() + "\n";
  }
  return text;
}

// Rising numbers, as in "0-3,7". Many runs are cut short.
std::string format_runs(const std::vector<Index>& numbers, std::size_t most_runs) {
  Cells runs;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(numbers[first])
                                 : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  if (runs.size() <= most_runs) return fmt::format("{}", fmt::join(runs, ","));
  return fmt::format("{},{},... ({})", runs[0], runs[1], numbers.size());
}

// Rows that differ only in a number, in the order in which they first came.
class RowGroups {
 public:
  void add(const Cells& row, Index number) {
    const auto [place, is_new] = places_.emplace(row, groups.size());
    if (is_new) groups.emplace_back(row, std::vector<Index>());
    groups[place->second].second.push_back(number);
  }

  std::vector<std::pair<Cells, std::vector<Index>>> groups;

 private:
  std::map<Cells, std::size_t> places_;
};

std::string tensor_table(const RunPlan& plan) {
  constexpr std::string_view kLayers = "model.layers.";
  RowGroups rows;
  for (const Parameter& parameter : plan.parameters().all()) {
    std::string name = parameter.name;
    Index layer = 0;
    if (name.starts_with(kLayers)) {
      layer = std::stoll(name.substr(kLayers.size()));
      name.replace(kLayers.size(), std::to_string(layer).size(), "#");
    }
    const Sharding& sharding = parameter.sharding;
    std::string origin(name_of(sharding.origin));
    if (!sharding.pattern.empty()) origin += fmt::format(" by '{}'", sharding.pattern);
    rows.add({name, parameter.shape.to_string(), format_spec(sharding.spec), origin}, layer);
  }
  std::vector<Cells> table{{"tensor", "shape", "sharding", "origin"}};
  for (auto& [row, layers] : rows.groups) {
    const std::string runs = format_runs(layers, layers.size());
    if (const std::size_t mark = row[0].find('#'); mark != std::string::npos) {
      row[0].replace(mark, 1, layers.size() > 1 ? "{" + runs + "}" : runs);
    }
    table.push_back(row);
  }
  return format_table(table);
}

std::string memory_table(const std::vector<RankMemory>& by_rank, const char* title) {
  RowGroups rows;
  for (Index rank = 0; const RankMemory& memory : by_rank) {
    Cells row;
    for (const Index bytes : {memory.weights, memory.gradients, memory.optimizer,
                              memory.activations, memory.buffers, memory.process, memory.peak()}) {
      row.push_back(format_bytes(bytes));
    }
    row.push_back(memory.worst_case() == memory.peak()
                      ? "the same"
                      : fmt::format("{} (activations {}, buffers {})",
                                    format_bytes(memory.worst_case()),
                                    format_bytes(memory.activations + memory.worst_activations),
                                    format_bytes(memory.buffers + memory.worst_buffers)));
    rows.add(row, rank++);
  }
  std::vector<Cells> table{{title, "weights", "gradients", "optimiser", "activations", "buffers",
                            "process", "peak", "worst routing"}};
  for (auto& [row, ranks] : rows.groups) {
    row.insert(row.begin(), format_runs(ranks, 3));
    table.push_back(row);
  }
  return format_table(table);
}

std::string stage_table(const RunPlan& plan, const Forecast& forecast) {
  std::vector<Cells> table{{"stage", "layers", "live micro-batches", "compute", "sends: tokens",
                            "weights", "gradients", "pipeline", "context",
                            "in all, a rank and step"}};
  const Pipeline& pipeline = plan.layout().pipeline;
  std::vector<std::vector<Index>> layers(pipeline.stages);
  for (Index block = 0; block < plan.spec().blocks(); ++block) {
    layers[pipeline.part_of_layer(block) % pipeline.stages].push_back(block);
  }
  for (Index stage = 0; stage < pipeline.stages; ++stage) {
    const Traffic& sent = forecast.traffic[stage];
    table.push_back({std::to_string(stage),
                     layers[stage].empty() ? "none" : format_runs(layers[stage], pipeline.chunks),
                     std::to_string(plan.live_passes(stage).in_flight),
                     format_figure(forecast.compute_seconds[stage]) + " s",
                     format_bytes(sent.tokens), format_bytes(sent.weights),
                     format_bytes(sent.gradients), format_bytes(sent.pipeline),
                     format_bytes(sent.context), format_bytes(sent.total())});
  }
  return format_table(table);
}

std::string format_run_time(double seconds) {
  return seconds < kSecondsInDay ? format_duration(seconds)
                                 : format_figure(seconds / kSecondsInDay) + " days";
}

// The choice also weighs memory and uneven routing, so it need not be the fastest.
std::string layout_table(const PlanFindings& findings) {
  std::vector<RatedPlan> best = findings.placed.search.best;
  std::ranges::stable_sort(best, {}, [](const RatedPlan& each) { return each.forecast.seconds; });
  std::vector<Cells> table{{"", "tokens/s", "in all", "peak", "the best layouts"}};
  for (const auto& [plan, forecast] : best) {
    const std::optional<double> seconds = findings.seconds_in_all(forecast);
    table.push_back({plan == findings.placed.plan ? "chosen" : "",
                     format_figure(findings.tokens_per_second(forecast)),
                     seconds ? format_run_time(*seconds) : "", format_bytes(plan->fullest().peak()),
                     layout_flags(choice_of(*plan), findings.config)});
  }
  return format_table(table);
}

std::string assumptions(const PlanFindings& findings) {
  const Resources& resources = findings.placed.resources;
  const Speeds speeds = findings.speeds();
  std::string text = describe_speeds(speeds, resources.ranks);
  if (!findings.placed.plan->layout().experts_on_host) return text;
  return fmt::format("{}, and for the experts {} of this machine's CPU at {} GFLOP/s", text,
                     plural(resources.threads, "thread"),
                     format_figure(speeds.host.gemm_flops / 1e9, 4));
}

}  // namespace

std::string plan_as_text(const PlanFindings& findings) {
  const RunPlan& plan = *findings.placed.plan;
  const Forecast& forecast = findings.placed.search.best.front().forecast;
  const Index ranks = plan.layout().mesh.ranks();
  std::string text = fmt::format("model: {}\ndevice: {}\n{}\n", findings.model,
                                 findings.placed.device.to_string(), describe_layout(plan));
  for (const std::string& note : findings.notes) text += note + "\n";
  if (const std::string line = describe_quantization(plan); !line.empty()) text += line + "\n";
  text += tensor_table(plan) + memory_table(plan.ranks(), "ranks");
  if (plan.layout().experts_on_host) text += memory_table(plan.host_ranks(), "on the host");
  text += "A checkpoint's snapshot also takes up to half of the host's spare memory.\n";
  text += stage_table(plan, forecast);
  if (findings.placed.search.best.size() > 1) text += layout_table(findings);

  const double rate = findings.tokens_per_second(forecast);
  text += fmt::format("\nAssuming {}:\na step takes {} s, which is {} tokens/s",
                      assumptions(findings), format_figure(forecast.seconds), format_figure(rate));
  if (ranks > 1)
    text += fmt::format(", or {} for each rank", format_figure(rate / static_cast<double>(ranks)));
  text += fmt::format(". The bubble is {:.1f}%.\n", 100 * bubble_of(plan, findings.speeds()));
  const std::optional<double> seconds = findings.seconds_in_all(forecast);
  if (!seconds) return text + "Give --tokens or --steps for the time in all.\n";
  return text + fmt::format("{:.3g} tokens take {}.\n", findings.tokens.value(),
                            format_run_time(*seconds));
}

}  // namespace turnout
