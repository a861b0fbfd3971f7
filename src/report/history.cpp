#include "report/history.h"

#include <algorithm>

#include "core/error.h"
#include "io/json.h"

namespace turnout {
namespace {

constexpr Index kMostCurveWindows = 512, kMostLoadWindows = 160;

// Calls visit(number, text) for each line. A last line with no newline is still being written, and
// is left out.
template <class Visit>
void for_each_line(const Path& path, const Visit& visit) {
  constexpr Index kPieceBytes = Index{1} << 20;
  const InputFile file(path);
  std::string rest;
  for (Index at = 0, number = 0; at < file.size(); at += kPieceBytes) {
    rest += file.read_up_to(at, kPieceBytes);
    std::size_t start = 0;
    for (std::size_t end = 0; (end = rest.find('\n', start)) != std::string::npos; start = end + 1)
      visit(++number, std::string_view(rest).substr(start, end - start));
    rest.erase(0, start);
    require(std::ssize(rest) <= kConfigLimits.bytes,
            "{}:{}: it is longer than the limit of {} bytes; fix or remove the line", path.native(),
            number + 1, kConfigLimits.bytes);
  }
}

Index count_in(const Json& value) {
  if (!is_integer_within(value, 0, Index{1} << 40))
    throw std::range_error(excerpt(value) + " is not a count");
  return value;
}

void add_to_curve(History& history, const std::string& name, Index step, double value) {
  history.series.try_emplace(name, kMostCurveWindows).first->second.add(step, {value});
  history.ends.try_emplace(name, value, value).first->second.second = value;
}

// "expert_load" is [MoE layers, experts]. Logs from before "moe_layers" number those layers from 0.
void add_expert_counts(History& history, Index step, const Json& line) {
  for (Index i = 0; const Json& row : line.at("expert_load")) {
    std::vector<double> counts;
    for (const Json& count : row) counts.push_back(static_cast<double>(count_in(count)));
    const Index layer = line.contains("moe_layers") ? count_in(line.at("moe_layers").at(i)) : i;
    WindowedSeries& series =
        history.expert_counts.try_emplace(layer, kMostLoadWindows).first->second;
    const std::vector<StepWindow>& earlier = series.windows();
    if (counts.empty() || (!earlier.empty() && earlier[0].sums.size() != counts.size()))
      throw std::length_error("its experts are not the same in number");
    series.add(step, std::move(counts));
    ++i;
  }
}

void add_step(History& history, const Json& line) {
  const Index step = count_in(line.at("step"));
  const double seconds = line.at("step_s");
  const auto add = [&](const std::string& key, const std::string& curve, Index at) {
    if (line.contains(key)) add_to_curve(history, curve, at, line.at(key));
  };
  for (const std::string name :
       {"loss", "reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward"}) {
    add(name, name, step);
    add("start_val_" + name, "val_" + name, 0);
    add("val_" + name, "val_" + name, step);
  }
  for (const char* name : {"aux_loss", "tokens_per_s", "grad_norm", "lr"}) add(name, name, step);
  if (line.contains("expert_load")) add_expert_counts(history, step, line);
  history.steps = step;
  history.seconds += seconds;
  history.tokens += seconds * line.at("tokens_per_s").get<double>();
  history.peak_bytes = std::max(history.peak_bytes, line.value("peak_rss_bytes", 0.0));
}

}  // namespace

History History::read(const Path& metrics) {
  History history;
  for_each_line(metrics, [&](Index number, std::string_view line) {
    if (line.find_first_not_of(" \r") == std::string::npos) return;
    const std::string place = fmt::format("{}:{}", metrics.string(), number);
    const Json parsed = parse_json_object(line, place, kConfigLimits);
    try {
      add_step(history, parsed);
    } catch (const std::exception& error) {
      refuse("{}: this is not a step's metrics ({:.200}); fix or remove the line", place,
             error.what());
    }
  });
  require(!history.series.empty(), "{}: it has no step yet; wait for one", metrics.string());
  require(history.series.contains("loss"), "{}: it has no loss; is it a run's?", metrics.string());
  return history;
}

}  // namespace turnout
