#include "run/metrics/trace.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "io/atomic.h"
#include "run/run_record.h"

namespace turnout {
namespace {

constexpr std::size_t kTracedSteps = 3;
constexpr std::string_view kOpening = "{\"traceEvents\": [";

double common_instant(Communicator& comm) {
  any_over_ranks(comm, false, "aligning clocks");
  return now();
}

// Events on one row of a trace must not overlap, so a track has as many rows as it needs.
class TraceRows {
 public:
  struct Row {
    std::string_view track;
    double free_at = 0;
  };

  std::size_t place(const Timeline::Span& event) {
    auto row = std::ranges::find_if(rows, [&](const Row& each) {
      return each.track == event.track && each.free_at <= event.start;
    });
    if (row == rows.end()) row = rows.insert(row, {event.track});
    row->free_at = event.end;
    return row - rows.begin();
  }

  std::vector<Row> rows{{"compute"}};
};

}  // namespace

Path Trace::file_for(const std::string& setting, const Path& out) {
  namespace fs = std::filesystem;
  Path file =
      fs::weakly_canonical(setting == kTraceInOut ? out / "trace.json" : fs::absolute(setting));
  require(can_be_written(file),
          "trace: {} cannot be written; name a file in a folder that you can write to",
          file.string());
  const bool is_other = fs::exists(file)
                            ? InputFile(file).read_up_to(0, std::ssize(kOpening)) != kOpening
                            : file == fs::weakly_canonical(out / RunRecord::kFile);
  require(!is_other, "trace: {} is not a trace, and would be lost; choose another name",
          file.string());
  return file;
}

Trace::Trace(Communicator& comm) : comm_(comm), origin_(common_instant(comm)) {
  comm.begin_timeline();
}

void Trace::begin_step() { comm_.timeline()->take(); }

void Trace::end_step() {
  std::ranges::sort(steps_.emplace_back(comm_.timeline()->take()), {}, &Timeline::Span::start);
  if (steps_.size() > kTracedSteps) steps_.pop_front();
}

// Names are our own, and need no escapes.
std::string Trace::own_events() const {
  const Index rank = comm_.rank();
  std::vector<std::string> lines{fmt::format(
      R"({{"ph": "M", "name": "process_name", "pid": {0}, "args": {{"name": "rank {0}"}}}})",
      rank)};
  TraceRows rows;
  for (const auto& step : steps_) {
    for (const Timeline::Span& event : step) {
      lines.push_back(fmt::format(
          R"({{"ph": "X", "name": "{}", "cat": "{}", "pid": {}, "tid": {}, "ts": {:.3f}, "dur": {:.3f}}})",
          event.name, event.track == "compute" ? "compute" : "communication", rank,
          rows.place(event), 1e6 * (event.start - origin_), 1e6 * (event.end - event.start)));
    }
  }
  for (std::size_t row = 0; row < rows.rows.size(); ++row) {
    lines.push_back(fmt::format(
        R"({{"ph": "M", "name": "thread_name", "pid": {}, "tid": {}, "args": {{"name": "{}{}"}}}})",
        rank, row, row > 0 ? "communication: " : "", rows.rows[row].track));
  }
  return fmt::format("{}", fmt::join(lines, ",\n"));
}

void Trace::write(const Path& file) const {
  const std::vector<std::string> events =
      gather_to_leader(comm_, own_events(), "collecting the trace");
  on_leader(comm_, "writing the trace", [&] {
    replace_file(file, fmt::format("{}\n{}\n]}}\n", kOpening, fmt::join(events, ",\n")));
  });
}

}  // namespace turnout
