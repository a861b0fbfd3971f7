#include "train/run_folder.h"

#include "core/error.h"
#include "io/atomic.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRecordFile = "run.json";
constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kCheckpoints = "checkpoints";

bool has_content(const Path& path) { return fs::exists(path) && !fs::is_empty(path); }

}  // namespace

RunFolder::RunFolder(Path path, Notify notify)
    : path_(std::move(path)), notify_(std::move(notify)), checkpoints_(path_ / kCheckpoints) {
  try {
    refuse_foreign_entries();
    create_and_lock();
  } catch (const std::system_error& error) {
    refuse("out: cannot use {} ({}); choose a folder that you can write to", path_.string(),
           error.code().message());
  }
  if (!fs::exists(path_ / kRecordFile)) return;
  RunRecord stored = RunRecord::read(path_ / kRecordFile);
  require(!checkpoints_.empty() || !has_content(model()),
          "out: {} holds a trained model but no checkpoint to resume from; choose another out",
          path_.string());
  if (!checkpoints_.empty() || has_content(path_ / kMetricsFile)) record_ = std::move(stored);
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  for (const Path& path : created_) fs::remove(path, ignored);
}

void RunFolder::refuse_foreign_entries() const {
  require(!fs::exists(path_) || fs::is_directory(path_), "out: {} is a file; choose a folder",
          path_.string());
  if (fs::exists(path_ / kRecordFile)) return;
  for (const Path& entry : {model(), path_ / kCheckpoints, path_ / kMetricsFile}) {
    require(!has_content(entry),
            "out: {} exists, and with no {} beside it is not part of a run; choose another out",
            entry.string(), kRecordFile);
  }
}

void RunFolder::create_and_lock() {
  std::vector<Path> missing;
  for (Path path = path_ / kMetricsFile; !path.empty() && !fs::exists(fs::symlink_status(path));
       path = path.parent_path()) {
    missing.push_back(path);
  }
  fs::create_directories(path_);
  metrics_ = std::make_unique<OutputFile>(path_ / kMetricsFile, OutputFile::Mode::append);
  const OutputFile::Lock lock = metrics_->try_lock();
  require(lock != OutputFile::Lock::held_by_another,
          "out: {} is in use by another process; wait for it, or choose another out",
          path_.string());
  if (lock == OutputFile::Lock::unsupported) {
    notify_("warning: this file system has no locks; do not start a second run in the same out");
  }
  created_ = std::move(missing);
}

void RunFolder::begin(const RunRecord& record, Index step) {
  created_.clear();
  remove_partial_entries(path_);
  remove_partial_entries(path_ / kCheckpoints);
  checkpoints_.set_aside_after(step);
  record.write(path_ / kRecordFile);
  keep_metrics_lines(step);
}

void RunFolder::keep_metrics_lines(Index lines) {
  Index kept = 0;
  std::size_t end = 0;
  {
    const MappedFile file(path_ / kMetricsFile);
    for (; kept < lines; ++kept) {
      const std::size_t newline = file.bytes().find('\n', end);
      if (newline == std::string_view::npos) break;
      end = newline + 1;
    }
  }
  metrics_->truncate(static_cast<Index>(end));
  if (kept < lines) {
    notify_(
        fmt::format("warning: {} has only {} of the {} steps taken", kMetricsFile, kept, lines));
  }
}

}  // namespace turnout
