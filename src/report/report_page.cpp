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

struct ReportedRun {
  std::string name;
  RunRecord record;
  History history;

  std::string setting(const std::string& key) const {
    return record.values.contains(key) ? record.values.at(key) : "";
  }
};

// A run goes by its folder's name or, if two share that, all go by their paths.
std::vector<ReportedRun> read_runs(const std::vector<Path>& folders) {
  std::vector<ReportedRun> runs;
  std::set<std::string> names;
  for (const Path& folder : folders) {
    require(std::filesystem::exists(folder / RunRecord::kFile) &&
                std::filesystem::exists(folder / MetricsLog::kFile),
            "{}: this is not a run's folder; give what was the run's out", folder.string());
    runs.push_back({std::filesystem::canonical(folder).filename().string(),
                    RunRecord::read(folder / RunRecord::kFile),
                    History::read(folder / MetricsLog::kFile)});
    names.insert(runs.back().name);
  }
  if (names.size() < runs.size()) {
    for (std::size_t i = 0; i < runs.size(); ++i) runs[i].name = folders[i].string();
  }
  return runs;
}

using Figures = std::vector<std::pair<std::string, std::string>>;

// Every run has the same figures in the same order. One that it did not log is empty.
Figures figures_of(const ReportedRun& run) {
  const History& history = run.history;
  const auto first_to_latest = [&](const std::string& metric) -> std::string {
    if (!history.ends.contains(metric)) return "";
    const auto [first, latest] = history.ends.at(metric);
    return history.series.at(metric).windows().size() == 1
               ? format_figure(latest, 4)
               : format_figure(first, 4) + " → " + format_figure(latest, 4);
  };
  return {{"Steps", fmt::format("{} of {}", history.steps, escape_html(run.setting("steps")))},
          {"Training loss", first_to_latest("loss")},
          {"Validation loss", first_to_latest("val_loss")},
          {"Validation reward accuracy", first_to_latest("val_reward_accuracy")},
          {"Throughput",
           fmt::format("{:.0f} tokens/s", history.tokens / std::max(history.seconds, 1e-9))},
          {"Training time", format_duration(std::clamp(history.seconds, 0.0, 1e15))},
          {"Peak memory", format_bytes(static_cast<Index>(std::min(history.peak_bytes, 1e18)))}};
}

std::string summary_of(const ReportedRun& run) {
  std::string html =
      fmt::format("<p>{}, trained on {}</p>\n<dl>",
                  escape_html(run.setting(run.record.values.contains("from") ? "from" : "model")),
                  escape_html(run.setting("data")));
  for (const auto& [name, value] : figures_of(run)) {
    if (!value.empty()) html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>\n", name, value);
  }
  return html + "</dl>";
}

// A table with a column for each run. page.js gives each heading the colour of that run's curves.
std::string side_by_side(std::span<const ReportedRun> runs, const std::string& rows) {
  std::string html = R"(<table class="runs"><tr><td></td>)";
  for (const ReportedRun& run : runs) html += fmt::format("<th>{}</th>", escape_html(run.name));
  return fmt::format("{}</tr>\n{}</table>", html, rows);
}

std::string compared_figures(std::span<const ReportedRun> runs) {
  std::vector<Figures> of_runs;
  for (const ReportedRun& run : runs) of_runs.push_back(figures_of(run));
  std::string rows;
  for (std::size_t i = 0; const auto& [name, unused] : of_runs[0]) {
    std::string cells;
    bool is_logged = false;
    for (const Figures& figures : of_runs) {
      const std::string& value = figures[i].second;
      cells += fmt::format("<td>{}</td>", value);
      is_logged |= !value.empty();
    }
    if (is_logged) rows += fmt::format("<tr><td>{}</td>{}</tr>\n", name, cells);
    ++i;
  }
  return side_by_side(runs, rows);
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

const char* greyed_unless(bool is_given) { return is_given ? "" : R"( class="default")"; }

// The settings that the user gave come before the defaults.
std::string settings_rows(const RunRecord& record) {
  std::string html;
  for (const bool is_given : {true, false}) {
    for (const auto& [name, value] : record.values) {
      if (record.given.contains(name) != is_given) continue;
      html += fmt::format("<tr{}><td>{}</td><td>{}</td></tr>\n", greyed_unless(is_given),
                          escape_html(name), escape_html(value));
    }
  }
  return html;
}

std::string compared_settings(std::span<const ReportedRun> runs) {
  std::set<std::string> names;
  for (const ReportedRun& run : runs) {
    for (const auto& [name, value] : run.record.values) names.insert(name);
  }
  RunRecord shared = runs[0].record;
  std::string rows;
  for (const std::string& name : names) {
    const auto is_as_in_first = [&](const ReportedRun& run) {
      return run.setting(name) == runs[0].setting(name);
    };
    if (std::ranges::all_of(runs, is_as_in_first)) continue;
    shared.values.erase(name);
    rows += fmt::format("<tr><td>{}</td>", escape_html(name));
    for (const ReportedRun& run : runs) {
      rows += fmt::format("<td{}>{}</td>", greyed_unless(run.record.given.contains(name)),
                          escape_html(run.setting(name)));
    }
    rows += "</tr>\n";
  }
  return fmt::format("<h3>That differ</h3>\n{}\n<h3>That all share</h3>\n<table>{}</table>",
                     rows.empty() ? "<p>None.</p>" : side_by_side(runs, rows),
                     settings_rows(shared));
}

std::string settings_changes(std::span<const ReportedRun> runs) {
  std::string html;
  for (const ReportedRun& run : runs) {
    const std::string of_run = runs.size() > 1 ? " of " + escape_html(run.name) : "";
    for (const auto& [step, setting, from, to] : run.record.changes) {
      html += fmt::format("<p>After step {}{}, {} changed from {} to {}.</p>\n", step, of_run,
                          escape_html(setting), escape_html(from), escape_html(to));
    }
  }
  return html;
}

}  // namespace

std::string report_page(const std::vector<Path>& run_folders) {
  const std::vector<ReportedRun> runs = read_runs(run_folders);
  const ReportedRun& first = runs.at(0);
  const bool is_alone = runs.size() == 1;
  const bool shows_layers = is_alone && !first.history.expert_counts.empty();
  std::string title;
  Json charts = Json::array();
  for (const ReportedRun& run : runs) {
    title += (title.empty() ? "" : ", ") + escape_html(run.name);
    charts.push_back(chart_data(run.history, shows_layers));
  }
  return fmt::format(
      fmt::runtime(page_files::kHtml), fmt::arg("nonce", new_nonce()), fmt::arg("name", title),
      fmt::arg("summary", is_alone ? summary_of(first) : compared_figures(runs)),
      fmt::arg("hidden_without_layers", shows_layers ? "" : "hidden"),
      fmt::arg("layers", shows_layers ? layer_figures(first.history) : ""),
      fmt::arg("settings", is_alone ? "<table>" + settings_rows(first.record) + "</table>"
                                    : compared_settings(runs)),
      fmt::arg("changes", settings_changes(runs)), fmt::arg("chart_data", charts.dump()),
      fmt::arg("style", page_files::kStyle), fmt::arg("script", page_files::kScript),
      fmt::arg("dygraphs_style", page_files::kDygraphsStyle),
      fmt::arg("dygraphs_script", page_files::kDygraphsScript),
      fmt::arg("dygraphs_license", escape_html(page_files::kDygraphsLicense)));
}

}  // namespace turnout
