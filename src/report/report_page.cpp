#include "report/report_page.h"

#include <algorithm>

#include "core/error.h"
#include "io/text.h"
#include "report/charts.h"
#include "run/metrics/metrics_log.h"
#include "run/run_record.h"

namespace turnout {
namespace {

constexpr std::string_view kPageStart = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 1040px; margin: 2em auto; padding: 0 1em;
  color: #1c2128; background: #fff; overflow-wrap: anywhere }
h1 { font-size: 1.5em; margin: 0 } h2 { font-size: 1.15em; margin: 1.8em 0 .5em }
p, dt, .ends, .default { color: #59636e } figure, dd { margin: 0 }
dl { display: flex; flex-wrap: wrap; gap: .6em 2.5em } dd { font-size: 1.25em }
.charts, .layers { display: grid; gap: 1em 2em }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 1fr)) }
.layers { grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)) }
svg text { font-size: 11px; fill: #59636e } .grid { stroke: #e3e6ea }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5 }
.line0 { color: #2166ac } .line1 { color: #c9570d } circle, g text { fill: currentColor !important }
.heat { display: block; width: 100%; image-rendering: pixelated; graph: 1px solid #e3e6ea }
.ends { display: flex; justify-content: space-between; font-size: 12px }
.legend { max-width: 320px; margin-bottom: 1em } .overview { margin-bottom: 1.5em }
td { padding: .1em 1.5em .1em 0; vertical-align: top } td:first-child { white-space: nowrap }
</style>
)";

std::string figure(std::string_view caption, const std::string& body) {
  return fmt::format("<figure><figcaption>{}</figcaption>{}</figure>\n", caption, body);
}

std::string headline_figures(History& history, const std::string& planned_steps) {
  std::string html;
  const auto add = [&](std::string_view name, const std::string& value) {
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  };
  const auto change = [](const std::vector<Point>& points) {
    return points.size() == 1
               ? fmt::format("{:.4g}", points[0].value)
               : fmt::format("{:.4g} → {:.4g}", points.front().value, points.back().value);
  };
  add("Steps", fmt::format("{} of {}", history.steps, escape_html(planned_steps)));
  add("Loss", change(history.series["loss"]));
  if (history.series.contains("val_loss")) add("Held-out loss", change(history.series["val_loss"]));
  add("Tokens a second", fmt::format("{:.0f}", history.tokens / std::max(history.seconds, 1e-9)));
  add("Time in steps", format_duration(std::clamp(history.seconds, 0.0, 1e15)));
  add("Peak memory", format_bytes(static_cast<Index>(std::min(history.peak_bytes, 1e18))));
  return "<dl>" + html + "</dl>\n";
}

std::string curves(History& history) {
  std::vector<Line> losses{{"training", history.series["loss"]}};
  if (history.series.contains("val_loss"))
    losses.push_back({"held out", history.series["val_loss"], true});
  std::string html = figure("Loss, in nats a token", line_chart(losses, history.steps, false));
  for (const auto& [name, caption] : {std::pair("tokens_per_s", "Tokens a second"),
                                      {"grad_norm", "Gradient norm"},
                                      {"lr", "Learning rate"}}) {
    if (history.series.contains(name))
      html += figure(caption, line_chart({{"", history.series[name]}}, history.steps, true));
  }
  return "<h2>By step</h2><div class=\"charts\">" + html + "</div>\n";
}

std::string expert_loads(const History& history) {
  if (history.loads.empty()) return "";
  const std::string time = fmt::format(
      R"(<div class="ends"><span>step 1</span><span>step {}</span></div>)", history.steps);
  History::Loads busiest(history.loads.begin()->second.size());
  std::string layers;
  for (const auto& [layer, loads] : history.loads) {
    for (std::size_t i = 0; i < busiest.size(); ++i)
      busiest[i].push_back(i < loads.size() ? std::ranges::max(loads[i]) : 1);
    const std::vector<double>& last = loads.back();
    const auto top = std::ranges::max_element(last);
    const std::string name = fmt::format("Layer {}", layer);
    layers += figure(
        name,
        heat_map(loads, name, std::clamp<Index>(4 * std::ssize(last), 64, 256)) +
            fmt::format(R"(<div class="ends">Lately expert {} has {:.1f}×, and {} are idle</div>)",
                        top - last.begin(), *top, std::ranges::count(last, 0.0)));
  }
  const std::string overview = heat_map(busiest, "The busiest expert of each layer",
                                        std::clamp<Index>(8 * std::ssize(history.loads), 48, 480));
  return fmt::format(
      R"(<h2>Expert load</h2><p>An expert's share of its layer's routes, over an even share. Time runs to the right.</p>{}<div class="overview">{}</div>)"
      R"(<p>Each layer's experts, with expert 0 at the top:</p><div class="layers">{}</div>)",
      heat_legend(),
      figure(fmt::format("The busiest expert of each layer, with layer {} at the top",
                         history.loads.begin()->first),
             overview + time),
      layers);
}

std::string settings_table(const RunRecord& record) {
  std::string rows;
  for (const bool is_given : {true, false}) {
    for (const auto& [name, value] : record.values) {
      if (record.given.contains(name) != is_given) continue;
      rows += fmt::format("<tr{}><td>{}<td>{}\n", is_given ? "" : R"( class="default")",
                          escape_html(name), escape_html(value));
    }
  }
  std::string changes;
  for (const auto& [step, setting, from, to] : record.changes) {
    changes += "<p>" +
               escape_html(fmt::format("After step {}, {} changed from {} to {}.", step, setting,
                                       from, to)) +
               "</p>\n";
  }
  return fmt::format("<h2>Settings</h2><p>Defaults are grey.</p><table>{}</table>{}", rows,
                     changes);
}

}  // namespace

std::string report_page(const Path& run_folder) {
  require(std::filesystem::exists(run_folder / RunRecord::kFile) &&
              std::filesystem::exists(run_folder / MetricsLog::kFile),
          "{}: this is not a run's folder; give what was the run's out", run_folder.string());
  RunRecord record = RunRecord::read(run_folder / RunRecord::kFile);
  History history = History::read(run_folder / MetricsLog::kFile);
  const std::string settings = settings_table(record);
  const std::string name = escape_html(std::filesystem::canonical(run_folder).filename().string());
  const std::string origin = record.values[record.values.contains("from") ? "from" : "model"];
  std::string page =
      fmt::format("{0}<title>{1}</title><h1>{1}</h1><p>{2}, trained on {3}</p>\n", kPageStart, name,
                  escape_html(origin), escape_html(record.values["data"]));
  page += headline_figures(history, record.values["steps"]);
  page += curves(history);
  return page + expert_loads(history) + settings + "</html>\n";
}

}  // namespace turnout
