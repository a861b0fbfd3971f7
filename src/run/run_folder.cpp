#include "run/run_folder.h"

#include <limits>

#include "comm/collectives.h"
#include "core/error.h"
#include "io/atomic.h"
#include "io/format_version.h"
#include "run/exported_model.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRecordFile = RunRecord::kFile;
constexpr const char* kMetricsFile = MetricsLog::kFile;
constexpr const char* kCheckpoints = Checkpoints::kFolder;

bool has_content(const Path& path) { return fs::exists(path) && !fs::is_empty(path); }

}  // namespace

// A callback or another thread may change the current folder during the run.
RunFolder::RunFolder(const Path& path, Log log, Communicator& comm)
    : path_(fs::absolute(path)), log_(std::move(log)), checkpoints_(path_ / kCheckpoints) {
  on_rank0(comm, "opening out", [&] {
    try {
      refuse_foreign_entries();
      create_and_lock();
    } catch (const std::system_error& error) {
      refuse("out: cannot use {} ({}); choose a folder that you can write to", path_.string(),
             error.code().message());
    }
  });
  const std::string view = collectively(comm, "opening out", [&] {
    return fmt::format("{} {} {}", fs::weakly_canonical(path_).string(),
                       fs::exists(path_ / kMetricsFile), checkpoints_.last_step());
  });
  const std::string rank0_view = text_of_rank0(comm, view, "opening out");
  collectively(comm, "opening out", [&] {
    require(
        view == rank0_view,
        "out: {} is not the folder that rank 0 sees; choose one on a file system that all ranks "
        "share, under the same path",
        path_.string());
  });
  resumed_ = checkpoints_.latest(log_, comm);
  collectively(comm, "opening out", [&] { read_record(); });
  on_rank0(comm, "opening out", [&] { recover(); });
}

void RunFolder::read_record() {
  try {
    if (fs::exists(path_ / kRecordFile)) record_ = RunRecord::read(path_ / kRecordFile);
  } catch (const NewerFormat& error) {
    if (!resumed_) throw;
    refuse("{}. If no later one wrote it, it is damaged: move it away", error.what());
  } catch (const InputError& error) {
    if (!resumed_) throw;
    log_.warning("using the checkpoint's copy of {}: {}", kRecordFile, error.what());
  }
  if (resumed_) {
    record_ = resumed_->record();
    return;
  }
  require(!has_content(path_ / result_name(false)) && !has_content(path_ / result_name(true)),
          "out: {} holds a trained model but no checkpoint to resume from; choose another out",
          path_.string());
  // A best result that is left here must not be taken for another run's.
  if (!has_content(path_ / kMetricsFile) && !exported_loss(path_ / kBestName)) record_.reset();
}

// Some network file systems report no size at all.
Index RunFolder::free_bytes() const {
  std::error_code unknown;
  const fs::space_info space = fs::space(path_, unknown);
  return unknown || space.capacity == 0 ? std::numeric_limits<Index>::max()
                                        : static_cast<Index>(space.available);
}

RunFolder::CreatedPaths::~CreatedPaths() {
  std::error_code ignored;
  for (const Path& path : innermost_first) fs::remove(path, ignored);
}

void RunFolder::refuse_foreign_entries() const {
  require(!fs::exists(path_) || fs::is_directory(path_), "out: {} is a file; choose a folder",
          path_.string());
  for (const char* name : kResultNames) {
    const Path result = path_ / name;
    require(!fs::is_symlink(result) ||
                !(StoredWeights::exist(result) || StoredAdapter::exists(result)) ||
                is_own_result(result),
            "out: {} is a link to a model that this run did not leave, and the result would "
            "replace that; remove the link",
            result.string());
  }
  if (fs::exists(path_ / kRecordFile)) return;
  for (const auto& [step, folder] : checkpoints_.list()) {
    if (fs::exists(folder / kRecordFile)) return;
  }
  for (const Path& entry : {path_ / result_name(false), path_ / result_name(true),
                            path_ / kBestName, path_ / kCheckpoints, path_ / kMetricsFile}) {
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
  const auto lock = [&](const Descriptor& descriptor) {
    const Lock result = try_lock(descriptor);
    require(result != Lock::held_by_another,
            "out: {} is in use by another process; wait for it, or choose another out",
            path_.string());
    return result;
  };
  // A file can be moved away from under its lock; a folder's lock does not reach across NFS.
  folder_lock_ = open_folder(path_);
  lock(folder_lock_);
  if (lock(metrics_.emplace(path_ / kMetricsFile).descriptor()) == Lock::unsupported) {
    log_.warning("this file system has no locks; do not start a second run in the same out");
  }
  created_.innermost_first = std::move(missing);
}

// This runs before the free room is measured, because half a checkpoint may be what fills the disk.
void RunFolder::recover() const {
  if (!record_) return;
  for (const char* name : {result_name(false), result_name(true), kBestName, kRecordFile,
                           kExportsFile, kBestExportsFile, ReferenceScores::kFile}) {
    const Path place = place_of_result(path_ / name);
    recover_from_crash(place.parent_path(), place.filename());
  }
  recover_from_crash(path_ / kCheckpoints, "step-*");
}

void RunFolder::begin(const RunRecord& record, Index step) {
  created_.innermost_first.clear();
  checkpoints_.set_aside_after(step, "damaged");
  record.write(path_ / kRecordFile);
  metrics_->mirror_to(path_ / "tensorboard", step, record.values);
  if (!metrics_->keep_up_to(step)) {
    log_.warning("{} lacks steps up to {}", kMetricsFile, step);
  }
}

}  // namespace turnout
