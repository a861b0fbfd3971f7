#include "run/metrics/metrics_log.h"

#include <fmt/ranges.h>

#include <charconv>
#include <fstream>
#include <numeric>

namespace turnout {
namespace {

constexpr std::string_view kValidationKey = R"(, "val_loss": )";

std::string line_end(std::optional<double> val_loss) {
  return val_loss ? fmt::format("{}{}}}\n", kValidationKey, *val_loss) : "}\n";
}

// What was there before an `add_validation` that did not finish. Empty for any other line.
std::string without_torn_validation(std::string line) {
  const std::size_t comma = line.rfind(',');
  if (comma == std::string::npos || line.find("\"rank_bytes_sent\"") == std::string::npos)
    return "";
  if (kValidationKey.starts_with(line.substr(comma, kValidationKey.size()))) line.resize(comma);
  if (!line.ends_with('}')) line += '}';
  return Json::accept(line) ? line : "";
}

template <class Measure>
std::string list_of(std::span<const LayerLoad> loads, const Measure& measure) {
  std::vector<std::string> values;
  for (const LayerLoad& load : loads)
    values.push_back(fmt::format("{}", std::invoke(measure, load)));
  return fmt::format("[{}]", fmt::join(values, ", "));
}

std::string routing_fields(Index step, std::span<const LayerLoad> loads) {
  Index dropped = 0, recomputed = 0, counts = 0;
  for (const LayerLoad& load : loads) {
    dropped += load.dropped;
    recomputed += load.recomputed_rows;
    counts += std::ssize(load.counts);
  }
  // Every expert's count would swamp the log of a large model.
  constexpr Index kCountsInAStep = 512;
  const bool has_counts = counts > 0 && (step - 1) % ceil_div(counts, kCountsInAStep) == 0;
  return fmt::format(
      R"("dropped_routes": {}, "recomputed_rows": {}, "layer_dropped_routes": {}, )"
      R"("layer_recomputed_rows": {}, "worst_load": {}, "dead_experts": {}, "load_entropy": {}{})",
      dropped, recomputed, list_of(loads, &LayerLoad::dropped),
      list_of(loads, &LayerLoad::recomputed_rows), list_of(loads, &LayerLoad::worst_over_mean),
      list_of(loads, &LayerLoad::dead_experts), list_of(loads, &LayerLoad::entropy),
      has_counts ? R"(, "moe_layers": )" + list_of(loads, &LayerLoad::layer) +
                       R"(, "expert_load": )" + list_of(loads, &LayerLoad::counts)
                 : "");
}

std::string prediction_fields(std::span<const double> losses) {
  if (losses.empty()) return "";
  const double sum = std::accumulate(losses.begin(), losses.end(), 0.0);
  return fmt::format(R"("mtp_loss": {}, "mtp_losses": {}, )",
                     sum / static_cast<double>(losses.size()), losses);
}

// 0 for a line that is not ours.
Index step_of(std::string_view line) {
  constexpr std::string_view kKey = "\"step\":";
  const std::size_t key = line.find(kKey);
  if (key == std::string_view::npos) return 0;
  line.remove_prefix(key + kKey.size());
  if (line.starts_with(' ')) line.remove_prefix(1);
  Index step = 0;
  std::from_chars(line.data(), line.data() + line.size(), step);
  return step;
}

}  // namespace

void MetricsLog::mirror_to(const Path& folder, Index after_step) {
  events_.emplace(folder, after_step);
  first_step_ = after_step;
}

bool MetricsLog::keep_up_to(Index step) {
  std::ifstream lines(path_);
  Index bytes = 0;
  Index last = 0;
  for (std::string line; last < step && std::getline(lines, line);) {
    if (lines.eof()) {
      line = step_of(line) == step ? without_torn_validation(line) : "";
      if (line.empty()) break;
      file_.truncate(bytes + std::ssize(line) - 1);
      file_.write(line_end({}));
    }
    if (step_of(line) > step) break;
    last = step_of(line);
    bytes += std::ssize(line) + 1;
    const bool lacks = line.ends_with('}') && line.find("\"val_loss") == std::string::npos;
    if (last == step && lacks) unvalidated_end_ = bytes - 2;
  }
  file_.truncate(bytes);
  return last == step;
}

void MetricsLog::append(const StepReport& report, const StepDetails& details) {
  const std::string line = fmt::format(
      R"({{"step": {}, "loss": {}, {}"aux_loss": {}, "z_loss": {}, "grad_norm": {}, "lr": {}, )"
      R"("step_s": {}, "tokens_per_s": {}, "peak_rss_bytes": {}, {}, )"
      R"("rank_params": {}, "rank_bytes_sent": {}{}{})",
      report.step, report.loss, prediction_fields(details.mtp_losses), report.aux_loss,
      details.z_loss, report.grad_norm, report.lr, details.seconds, report.tokens_per_s,
      details.peak_bytes, routing_fields(report.step, details.loads), details.rank_parameters,
      details.rank_bytes_sent,
      details.start_val_loss ? fmt::format(R"(, "start_val_loss": {})", *details.start_val_loss)
                             : "",
      line_end(report.val_loss));
  file_.write(line);
  Json numbers = Json::parse(line);
  if (numbers.erase("start_val_loss") > 0)
    events_->append({{"step", 0}, {"val_loss", *details.start_val_loss}});
  events_->append(numbers);
}

void MetricsLog::add_validation(double loss) {
  file_.truncate(unvalidated_end_);
  file_.write(line_end(loss));
  unvalidated_end_ = 0;
  events_->append({{"step", first_step_}, {"val_loss", loss}});
}

}  // namespace turnout
