// Fills in page.html. All text is written here as HTML, so that it can be read without JavaScript;
// page.js adds only the charts.

#include "report/report_page.h"

#include <algorithm>
#include <random>

#include "core/error.h"
#include "io/text.h"
#include "report/chart_data.h"
#include "report/page_files.h"
#include "run/metrics/metrics_log.h"
#include "run/run_record.h"

namespace turnout {
namespace {

// Makes any bytes safe between tags and within quotes. A round trip through JSON first replaces
// what is not UTF-8 by U+FFFD.
std::string escape_html(std::string_view bytes) {
  const std::string text = Json::parse(format_json(bytes));
  std::string safe;
  for (const char letter : text) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return safe;
}

// The Content-Security-Policy admits only the scripts and styles that carry this random number,
// which no name or setting can foresee.
std::string new_nonce() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

std::string headline_figures(const History& history, const std::string& planned_steps) {
  std::string html;
  const auto add = [&](std::string_view name, const std::string& value) {
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>\n", name, value);
  };
  const auto first_to_latest = [&](const std::string& metric) {
    const auto [first, latest] = history.ends.at(metric);
    return history.series.at(metric).windows().size() == 1
               ? format_figure(latest, 4)
               : format_figure(first, 4) + " → " + format_figure(latest, 4);
  };
  add("Steps", fmt::format("{} of {}", history.steps, escape_html(planned_steps)));
  add("Training loss", first_to_latest("loss"));
  if (history.series.contains("val_loss")) add("Validation loss", first_to_latest("val_loss"));
  add("Throughput",
      fmt::format("{:.0f} tokens/s", history.tokens / std::max(history.seconds, 1e-9)));
  add("Training time", format_duration(std::clamp(history.seconds, 0.0, 1e15)));
  add("Peak memory", format_bytes(static_cast<Index>(std::min(history.peak_bytes, 1e18))));
  return html;
}

std::string latest_balance(const StepWindow& counts) {
  const std::vector<double> loads = relative_loads(counts);
  const auto busiest = std::ranges::max_element(loads);
  const auto idle = std::ranges::count(loads, 0.0);
  return fmt::format("Latest: expert {} has {:.1f}×; {} {} idle", busiest - loads.begin(), *busiest,
                     idle == 0 ? "none" : std::to_string(idle), idle > 1 ? "are" : "is");
}

std::string layer_figures(const History& history) {
  std::string html;
  for (const auto& [layer, counts] : history.expert_counts) {
    html += fmt::format(
        R"(<figure id="layer-{0}"><figcaption>Layer {0}</figcaption><small>{1}</small></figure>)",
        layer, latest_balance(counts.windows().back()));
  }
  return html;
}

// The settings that the user gave come before the defaults.
std::string settings_rows(const RunRecord& record) {
  std::string html;
  for (const bool is_given : {true, false}) {
    for (const auto& [name, value] : record.values) {
      if (record.given.contains(name) != is_given) continue;
      html +=
          fmt::format("<tr{}><td>{}</td><td>{}</td></tr>\n", is_given ? "" : R"( class="default")",
                      escape_html(name), escape_html(value));
    }
  }
  return html;
}

std::string settings_changes(const RunRecord& record) {
  std::string html;
  for (const auto& [step, setting, from, to] : record.changes) {
    html += fmt::format("<p>After step {}, {} changed from {} to {}.</p>\n", step,
                        escape_html(setting), escape_html(from), escape_html(to));
  }
  return html;
}

}  // namespace

std::string report_page(const Path& run_folder) {
  require(std::filesystem::exists(run_folder / RunRecord::kFile) &&
              std::filesystem::exists(run_folder / MetricsLog::kFile),
          "{}: this is not a run's folder; give what was the run's out", run_folder.string());
  const RunRecord record = RunRecord::read(run_folder / RunRecord::kFile);
  const History history = History::read(run_folder / MetricsLog::kFile);
  const auto setting = [&](const std::string& name) {
    return record.values.contains(name) ? record.values.at(name) : "";
  };
  return fmt::format(
      fmt::runtime(page_files::kHtml), fmt::arg("nonce", new_nonce()),
      fmt::arg("name", escape_html(std::filesystem::canonical(run_folder).filename().string())),
      fmt::arg("model", escape_html(setting(record.values.contains("from") ? "from" : "model"))),
      fmt::arg("data", escape_html(setting("data"))),
      fmt::arg("headline", headline_figures(history, setting("steps"))),
      fmt::arg("hidden_if_dense", history.expert_counts.empty() ? "hidden" : ""),
      fmt::arg("layers", layer_figures(history)), fmt::arg("settings", settings_rows(record)),
      fmt::arg("changes", settings_changes(record)),
      fmt::arg("chart_data", chart_data(history).dump()), fmt::arg("style", page_files::kStyle),
      fmt::arg("script", page_files::kScript),
      fmt::arg("dygraphs_style", page_files::kDygraphsStyle),
      fmt::arg("dygraphs_script", page_files::kDygraphsScript),
      fmt::arg("dygraphs_license", escape_html(page_files::kDygraphsLicense)));
}

}  // namespace turnout
