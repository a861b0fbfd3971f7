#include "run/metrics/metrics_log.h"

#include <fstream>
#include <functional>
#include <numeric>

namespace turnout {
namespace {

using nlohmann::ordered_json;

template <class Measure>
ordered_json by_layer(std::span<const LayerLoad> loads, const Measure& measure) {
  ordered_json values = ordered_json::array();
  for (const LayerLoad& load : loads) values.push_back(std::invoke(measure, load));
  return values;
}

void add_routing(ordered_json& line, Index step, std::span<const LayerLoad> loads) {
  Index dropped = 0, recomputed = 0, experts = 0;
  for (const LayerLoad& load : loads) {
    dropped += load.dropped;
    recomputed += load.recomputed_rows;
    experts += std::ssize(load.counts);
  }
  line["dropped_routes"] = dropped;
  line["recomputed_rows"] = recomputed;
  line["layer_dropped_routes"] = by_layer(loads, &LayerLoad::dropped);
  line["layer_recomputed_rows"] = by_layer(loads, &LayerLoad::recomputed_rows);
  line["worst_load"] = by_layer(loads, &LayerLoad::worst_over_mean);
  line["dead_experts"] = by_layer(loads, &LayerLoad::dead_experts);
  line["load_entropy"] = by_layer(loads, &LayerLoad::entropy);
  if (!loads.empty() && loads.front().rank_routes.size() > 1) {
    line["worst_rank_load"] = by_layer(loads, &LayerLoad::worst_rank_over_mean);
    line["expert_copies"] = by_layer(loads, &LayerLoad::copies);
  }

  // The counts, [layers, experts], would swamp the log of a large model. So they are written once
  // in ceil(layers * experts / 512) steps, which is at most 512 numbers a step on average.
  constexpr Index kCountsInAStep = 512;
  if (experts > 0 && (step - 1) % ceil_div(experts, kCountsInAStep) == 0) {
    line["moe_layers"] = by_layer(loads, &LayerLoad::layer);
    line["expert_load"] = by_layer(loads, &LayerLoad::counts);
  }
}

ordered_json line_for(const StepReport& report, const StepDetails& details) {
  ordered_json line{{"step", report.step}, {"loss", report.loss}};
  if (const std::span<const double> losses = details.mtp_losses; !losses.empty()) {
    line["mtp_loss"] =
        std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
    line["mtp_losses"] = losses;
  }
  for (const auto& [name, value] : details.objective) line[name] = value;
  line["aux_loss"] = report.aux_loss;
  line["z_loss"] = details.z_loss;
  line["grad_norm"] = report.grad_norm;
  line["lr"] = report.lr;
  line["step_s"] = details.seconds;
  line["tokens_per_s"] = report.tokens_per_s;
  line["peak_rss_bytes"] = details.peak_bytes;
  add_routing(line, report.step, details.loads);
  line["rank_params"] = details.rank_parameters;
  line["rank_bytes_sent"] = details.rank_bytes_sent;
  if (details.start_val_loss) line["start_val_loss"] = *details.start_val_loss;
  for (const auto& [name, value] : details.start_validation) line[name] = value;
  if (report.val_loss) line["val_loss"] = *report.val_loss;
  for (const auto& [name, value] : details.validation) line[name] = value;
  return line;
}

// Stops the parser at the value of "step". That is a line's first member, so a long log is scanned
// without parsing the rest of each line, and a line that is torn later on still gives its step.
class StepFinder : public nlohmann::json_sax<Json> {
 public:
  Index step = 0;

  bool key(string_t& name) override {
    is_at_step_ = name == "step";
    return true;
  }
  bool number_unsigned(number_unsigned_t value) override {
    if (is_at_step_) step = static_cast<Index>(value);
    return !is_at_step_;
  }
  bool parse_error(std::size_t, const std::string&, const Json::exception&) override {
    return false;
  }
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(std::size_t) override { return true; }
  bool end_object() override { return true; }
  bool start_array(std::size_t) override { return true; }
  bool end_array() override { return true; }

 private:
  bool is_at_step_ = false;
};

// Returns 0 for a line that has no step.
Index step_of(std::string_view line) {
  StepFinder finder;
  Json::sax_parse(line, &finder);
  return finder.step;
}

// Whether a line is whole but for its validation loss. "rank_bytes_sent" is the last member that
// every step has.
bool is_unvalidated_step(std::string_view line) {
  const Json step = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  return line.ends_with('}') && step.contains("rank_bytes_sent") && !step.contains("val_loss");
}

// Restores a line on which `add_validation` was cut short: it lacks its closing brace, and may end
// in some of the validation's members, of which "val_loss" is the first. They are all dropped, as
// one may be missing or have lost digits. Returns nothing for a line that was torn earlier.
std::optional<std::string> without_torn_validation(const std::string& torn) {
  const std::string kept = torn.substr(0, torn.find(R"("val_loss")"));
  for (const std::string& line : {kept, kept + '}', kept.substr(0, kept.rfind(',')) + '}'}) {
    if (is_unvalidated_step(line)) return line;
  }
  return std::nullopt;
}

void copy_metrics(const ordered_json& line, StepReport& report) {
  report.metrics_json = line.dump();
  for (const auto& [name, value] : line.items()) {
    if (value.is_number()) {
      report.metrics[name] = value;
      continue;
    }
    std::vector<double>& list = report.metric_lists[name];
    // Iterating over a number gives that number, so this flattens both lists and lists of lists.
    for (const ordered_json& row : value) {
      for (const ordered_json& number : row) list.push_back(number);
    }
  }
}

}  // namespace

void MetricsLog::mirror_to(const Path& folder, Index after_step,
                           const std::map<std::string, std::string>& settings) {
  events_.emplace(folder, after_step);
  trackers_.start(path_.parent_path(), after_step > 0, settings);
  resumed_step_ = after_step;
}

void MetricsLog::mirror(const ordered_json& line) {
  for (const StepScalars& scalars : scalars_of(line)) {
    events_->append(scalars);
    trackers_.append(scalars);
  }
}

bool MetricsLog::keep_up_to(Index step) {
  std::ifstream lines(path_);
  Index kept_bytes = 0, last_kept = 0;
  for (std::string line; last_kept < step && std::getline(lines, line);) {
    const Index its_step = step_of(line);
    if (its_step > step) break;
    if (const bool is_torn = lines.eof(); is_torn) {
      const auto restored = its_step == step ? without_torn_validation(line) : std::nullopt;
      if (!restored) break;
      line = *restored;
      file_.truncate(kept_bytes + std::ssize(line) - 1);
      file_.write("}\n");
    }
    last_kept = its_step;
    kept_bytes += std::ssize(line) + 1;
    if (its_step == step && is_unvalidated_step(line)) unvalidated_end_ = kept_bytes - 2;
  }
  file_.truncate(kept_bytes);
  return last_kept == step;
}

void MetricsLog::append(StepReport& report, const StepDetails& details) {
  const ordered_json line = line_for(report, details);
  copy_metrics(line, report);
  file_.write(report.metrics_json + '\n');
  mirror(line);
}

void MetricsLog::add_validation(double loss, const NamedMetrics& others) {
  // Only the line's closing brace is cut off, so its other members are on the disk at every moment:
  //   {"step":2,...}  and  {"val_loss":3.1}  ->  {"step":2,...,"val_loss":3.1}
  ordered_json members{{"val_loss", loss}};
  for (const auto& [name, value] : others) members[name] = value;
  const std::string addition = members.dump();
  file_.truncate(unvalidated_end_);
  file_.write(',' + addition.substr(1) + '\n');
  unvalidated_end_ = 0;
  members["step"] = resumed_step_;
  mirror(members);
}

}  // namespace turnout
