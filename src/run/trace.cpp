#include "run/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "comm/collectives.h"
#include "core/error.h"
#include "io/atomic.h"
#include "io/json.h"
#include "run/run_record.h"

namespace turnout {
namespace {

using nlohmann::ordered_json;

constexpr std::size_t kTracedSteps = 3;
constexpr const char* kEventsKey = "traceEvents";
constexpr std::string_view kComputeTrack = "compute";

double common_instant(Communicator& comm) {
  any_over_ranks(comm, false, "aligning clocks");
  return now();
}

// A trace can be large, so it is recognised by its first key alone.
bool is_trace(const Path& file) {
  std::optional<Json> first_key;
  const auto note_key = [&](int /*depth*/, Json::parse_event_t event, Json& parsed) {
    if (event == Json::parse_event_t::key && !first_key) first_key = parsed;
    return true;
  };
  std::ignore =
      Json::parse(InputFile(file).read_up_to(0, 64), note_key, /*allow_exceptions=*/false);
  return first_key && *first_key == kEventsKey;
}

// A track is one row of a trace. Its spans must not overlap, so a span takes the first track of its
// name that is free when it starts, or else a new one. Spans must come in the order of their
// starts.
class TrackTable {
 public:
  struct Track {
    std::string_view name;
    double free_at = 0;
  };

  std::size_t place(std::string_view name, double start, double end) {
    auto track = std::ranges::find_if(
        tracks, [&](const Track& each) { return each.name == name && each.free_at <= start; });
    if (track == tracks.end()) track = tracks.insert(track, {name});
    track->free_at = end;
    return track - tracks.begin();
  }

  std::vector<Track> tracks{{kComputeTrack}};
};

// The format's unit is the microsecond. Digits below a nanosecond would only lengthen the file.
double trace_time(double seconds) { return std::round(1e9 * seconds) / 1e3; }

// A rank is shown as a process, and each of its tracks as a thread. The phase "X" is a span, and
// "M" gives a name.
ordered_json events_of_rank(Index rank, const std::deque<std::vector<Timeline::Span>>& steps,
                            double origin) {
  ordered_json events = ordered_json::array();
  events.push_back({{"ph", "M"},
                    {"name", "process_name"},
                    {"pid", rank},
                    {"args", {{"name", fmt::format("rank {}", rank)}}}});
  TrackTable table;
  for (const auto& step : steps) {
    for (const Timeline::Span& span : step) {
      const std::string_view track = span.track;
      events.push_back({{"ph", "X"},
                        {"name", span.name},
                        {"cat", track == kComputeTrack ? "compute" : "communication"},
                        {"pid", rank},
                        {"tid", table.place(track, span.start, span.end)},
                        {"ts", trace_time(span.start - origin)},
                        {"dur", trace_time(span.end - span.start)}});
    }
  }
  for (std::size_t i = 0; i < table.tracks.size(); ++i) {
    const std::string name =
        fmt::format("{}{}", i > 0 ? "communication: " : "", table.tracks[i].name);
    events.push_back({{"ph", "M"},
                      {"name", "thread_name"},
                      {"pid", rank},
                      {"tid", i},
                      {"args", {{"name", name}}}});
  }
  return events;
}

}  // namespace

Path Trace::file_for(const std::string& setting, const Path& out) {
  namespace fs = std::filesystem;
  Path file =
      fs::weakly_canonical(setting == kTraceInOut ? out / "trace.json" : fs::absolute(setting));
  require(can_be_written(file),
          "trace: {} cannot be written; name a file in a folder that you can write to",
          file.string());
  const bool is_other =
      fs::exists(file) ? !is_trace(file) : file == fs::weakly_canonical(out / RunRecord::kFile);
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

void Trace::write(const Path& file) const {
  const std::vector<std::string> by_rank = gather_to_rank0(
      comm_, events_of_rank(comm_.rank(), steps_, origin_).dump(), "collecting the trace");
  on_rank0(comm_, "writing the trace", [&] {
    ordered_json trace;
    for (const std::string& events : by_rank) {
      for (ordered_json& event : ordered_json::parse(events))
        trace[kEventsKey].push_back(std::move(event));
    }
    replace_file(file, trace.dump() + '\n');
  });
}

}  // namespace turnout
