#include "report/history.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "io/json.h"

namespace turnout {
namespace {

constexpr Index kMostPoints = 400, kMostLoadColumns = 160;

// A last line with no end is still being written.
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
            "{}:{}: it is longer than the limit of {} bytes; mend or remove the line",
            path.native(), number + 1, kConfigLimits.bytes);
  }
}

Index count_in(const Json& value) {
  if (!is_integer_within(value, 0, Index{1} << 40))
    throw std::range_error(excerpt(value) + " is not a count");
  return value;
}

class Averager {
 public:
  Averager(Index steps, Index steps_with_loads)
      : stretch_(ceil_div(steps, kMostPoints)),
        load_stretch_(std::max<Index>(ceil_div(steps_with_loads, kMostLoadColumns), 1)) {}

  void add(const Json& line) {
    const double step = line.at("step"), seconds = line.at("step_s");
    for (const char* name : {"loss", "tokens_per_s", "grad_norm", "lr"}) {
      if (line.contains(name)) add(name, step, line.at(name));
    }
    if (line.contains("start_val_loss"))
      history.series["val_loss"].push_back({0, line.at("start_val_loss")});
    if (line.contains("val_loss")) add("val_loss", step, line.at("val_loss"));
    if (line.contains("expert_load")) add_loads(line);
    history.seconds += seconds;
    history.tokens += seconds * line.at("tokens_per_s").get<double>();
    history.peak_bytes = std::max(history.peak_bytes, line.value("peak_rss_bytes", 0.0));
    history.steps = count_in(line.at("step"));
    if (++lines_ % stretch_ == 0) terms_.clear();
  }

  History history;

 private:
  void add(const std::string& name, double step, double value) {
    std::vector<Point>& points = history.series[name];
    const auto terms = static_cast<double>(++terms_[name]);
    if (terms == 1) points.emplace_back();
    points.back().step += (step - points.back().step) / terms;
    points.back().value += (value - points.back().value) / terms;
  }

  void add_loads(const Json& line) {
    const auto terms = static_cast<double>(load_lines_++ % load_stretch_ + 1);
    for (Index i = 0; const Json& layer : line.at("expert_load")) {
      const std::vector<double> counts = layer;
      History::Loads& loads =
          history.loads[line.contains("moe_layers") ? count_in(line.at("moe_layers").at(i)) : i];
      if (counts.empty() || (!loads.empty() && loads[0].size() != counts.size()))
        throw std::length_error("its experts are not the same in number");
      if (terms == 1 || loads.empty()) loads.emplace_back(counts.size());
      const double even = std::max(std::accumulate(counts.begin(), counts.end(), 0.0), 1.0) /
                          static_cast<double>(counts.size());
      for (std::size_t expert = 0; expert < counts.size(); ++expert) {
        loads.back()[expert] += (counts[expert] / even - loads.back()[expert]) / terms;
      }
      ++i;
    }
  }

  Index stretch_, load_stretch_, lines_ = 0, load_lines_ = 0;
  std::map<std::string, Index> terms_;  // In each series' last point.
};

}  // namespace

History History::read(const Path& metrics) {
  Index steps = 0, with_loads = 0;
  for_each_line(metrics, [&](Index, std::string_view line) {
    ++steps;
    with_loads += line.find("\"expert_load\"") == std::string::npos ? 0 : 1;
  });
  require(steps > 0, "{}: it has no step yet; wait for one", metrics.string());
  Averager averager(steps, with_loads);
  for_each_line(metrics, [&](Index number, std::string_view line) {
    if (line.find_first_not_of(" \r") == std::string::npos) return;
    const std::string place = fmt::format("{}:{}", metrics.string(), number);
    const Json parsed = parse_json_object(line, place, kConfigLimits);
    try {
      averager.add(parsed);
    } catch (const std::exception& error) {
      refuse("{}: this is not a step's metrics ({:.200}); mend or remove the line", place,
             error.what());
    }
  });
  require(averager.history.series.contains("loss"), "{}: it has no loss; is it a run's?",
          metrics.string());
  return averager.history;
}

}  // namespace turnout
