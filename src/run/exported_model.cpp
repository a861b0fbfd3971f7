#include "run/exported_model.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <set>

#include "hf/model_card.h"
#include "io/atomic.h"
#include "io/checksum.h"
#include "io/json.h"
#include "run/provenance.h"
#include "run/replace_folder.h"
#include "run/results.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeightFilesKey = "files";
constexpr const char* kOtherFilesKey = "other_files";

Path exports_file_of(const Path& result) {
  return result.parent_path() / (result.filename() == kBestName ? kBestExportsFile : kExportsFile);
}

bool is_weights(const std::string& name) {
  const std::string rest = name.starts_with("adapter_") ? name.substr(name.find('_') + 1) : name;
  return rest == "model.safetensors" || rest == "model.safetensors.index.json" ||
         fnmatch("model-*-of-*.safetensors", rest.c_str(), FNM_PATHNAME) == 0;
}

// Paths relative to the folder, sorted. Links are not followed, and an empty folder counts as a
// file.
std::set<std::string> files_below(const Path& folder) {
  std::set<std::string> names;
  if (!fs::is_directory(folder)) return names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_symlink() || !entry.is_directory() || fs::is_empty(entry))
      names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

std::string checksum_of_file(const Path& file) {
  return fs::is_regular_file(file) ? Checksum().add_file(file).hex() : "";
}

// A checksum of every rank's own checksum, in the order of the ranks.
std::string joint_checksum(Communicator& comm, FunctionRef<void(Checksum&)> add_own) {
  Checksum own, all;
  collectively(comm, "exporting", [&] { add_own(own); });
  for (const std::string& part : all_gather_values(comm, own.hex(), "exporting")) all.add(part);
  return all.hex();
}

// The ranks take the files in turn, and the sum of their hashes is the same for any number of
// ranks. The first release chained them instead, so a note from it can be checked only by as many
// ranks.
std::array<std::string, 2> checksums_of_weights(Communicator& comm, const Path& folder) {
  std::uint64_t own_sum = 0, sum = 0;
  const std::string chained = joint_checksum(comm, [&](Checksum& own) {
    const bool is_first_release =
        !result_note(folder).empty() && !result_note(folder).contains(kOtherFilesKey);
    for (Index i = 0; const std::string& name : files_below(folder)) {
      if (!is_weights(name) || i++ % comm.ranks() != comm.rank()) continue;
      if (is_first_release) own.add_file(folder / name);
      own_sum += Checksum().add(name).add(checksum_of_file(folder / name)).value();
    }
  });
  for (const std::string& part : all_gather_values(comm, std::to_string(own_sum), "exporting"))
    sum += std::stoull(part);
  return {fmt::format("{:016x}", sum), chained};
}

// It goes a piece at a time, because the host may have to download it from a GPU.
void add_master(const Parameter& parameter, Checksum& checksum) {
  constexpr Index kPieceElements = Index{1} << 24;
  const Index elements = parameter.master.elements();
  std::vector<std::byte> room;
  for (Index first = 0; first == 0 || first < elements; first += kPieceElements) {
    const Tensor piece = parameter.on_host(
        parameter.master.slice(0, first, std::min(kPieceElements, elements - first)), room);
    checksum.add({piece.data<char>(), static_cast<std::size_t>(piece.bytes())});
  }
}

void copy_entry(const Path& from, const Path& to) {
  if (fs::create_directories(to.parent_path()))
    fs::permissions(to.parent_path(),
                    fs::status(from.parent_path()).permissions() | fs::perms::owner_all);
  if (fs::is_symlink(from) || !fs::is_directory(from)) fs::remove(to);
  // A link costs no room and keeps the file's times, but not every file system has them.
  std::error_code no_links;
  fs::create_hard_link(from, to, no_links);
  if (no_links) fs::copy(from, to, fs::copy_options::copy_symlinks | fs::copy_options::recursive);
}

// An earlier result that is about to be replaced by the one in `staging`.
class EarlierResult {
 public:
  EarlierResult(Path folder, bool are_weights_ours, bool is_another_runs)
      : folder_(std::move(folder)),
        note_(result_note(folder_)),
        are_weights_ours_(are_weights_ours),
        is_another_runs_(is_another_runs) {}

  // What the user added stays. So does a file that they changed, unless the run's own version of it
  // has changed too. That file, and weights that the run did not write, go to a folder beside it.
  // A model card is there to be edited, so the user's always stays.
  void keep_users_files(const Path& staging, const Json& written, const Log& log) const {
    std::vector<std::string> displaced;
    for (const std::string& name : files_below(folder_)) {
      if (is_another_runs_) displaced.push_back(name);
      if (is_another_runs_ || name == kResultNote) continue;
      if (is_weights(name)) {
        if (!are_weights_ours_) displaced.push_back(name);
        continue;
      }
      const Json before = noted_checksum(name), now = written.value(name, Json());
      const bool is_ours = before.is_string() && before == checksum_of_file(folder_ / name);
      if (is_ours || (now.is_string() && now == checksum_of_file(folder_ / name))) continue;
      const bool clashes =
          now.is_null() ? fs::is_directory(staging / name) : now != before && name != kModelCard;
      clashes ? displaced.push_back(name) : copy_entry(folder_ / name, staging / name);
    }
    if (displaced.empty()) return;
    const Path aside = unused_name(folder_.string() + "-kept");
    for (const std::string& name : displaced) copy_entry(folder_ / name, aside / name);
    log.info("{}: {} may not be this run's own, and {} kept in {}", folder_.string(),
             fmt::join(displaced, ", "), displaced.size() > 1 ? "are" : "is", aside.string());
  }

 private:
  Json noted_checksum(const std::string& name) const {
    const Json others = note_.value(kOtherFilesKey, Json());
    return others.contains(name) ? others[name] : Json();
  }

  Path folder_;
  Json note_;
  bool are_weights_ours_, is_another_runs_;
};

}  // namespace

Json result_note(const Path& folder) {
  if (!fs::exists(folder / kResultNote)) return Json::object();
  const Json note = Json::parse(InputFile(folder / kResultNote).read_up_to(0, 1 << 16), {}, false);
  return note.is_object() ? note : Json::object();
}

Path place_of_result(Path folder) {
  constexpr int kMostLinks = 40;
  for (int links = 0; fs::is_symlink(folder) && links < kMostLinks; ++links)
    folder = ((folder.parent_path() / fs::read_symlink(folder)) / "").parent_path();
  return folder;
}

// The first release kept no list of exports, and its notes have no `other_files`.
bool is_own_result(const Path& result) {
  const Json note = result_note(result);
  const Path list = exports_file_of(result);
  if (!note.value(kWeightFilesKey, Json()).is_string()) return false;
  return fs::exists(list)
             ? read_file(list, kConfigLimits.bytes)
                       .find(note[kWeightFilesKey].get<std::string>()) != std::string::npos
             : !note.contains(kOtherFilesKey);
}

void export_model(Communicator& comm, const Path& result, const ModelSource& source,
                  const Parameters& parameters, Index step, StoredType type, const Log& log,
                  std::optional<double> val_loss) {
  const Path folder = collectively(comm, "exporting", [&] { return place_of_result(result); });
  // The step is not enough, because going back to an earlier checkpoint repeats step numbers.
  const std::string weights = joint_checksum(comm, [&](Checksum& own) {
    for (const Parameter& parameter : parameters.all()) {
      if (!parameter.is_frozen) add_master(parameter, own);
    }
  });
  const auto is_noted = [&](const Json& wanted) {
    const bool matches = collectively(comm, "exporting", [&] {
      const Json stored = comm.is_rank0() ? result_note(folder) : Json::object();
      return std::ranges::all_of(wanted.items(), [&](const auto& item) {
        return stored.value(item.key(), Json()) == item.value();
      });
    });
    return any_over_ranks(comm, matches, "exporting");
  };
  Json note = {{"step", step},
               {"dtype", name_of(type)},
               {"weights", weights},
               {"base", source.has_lora() ? source.base.name : ""}};
  if (val_loss) note["val_loss"] = *val_loss;
  const bool are_weights_ours = std::ranges::any_of(
      checksums_of_weights(comm, folder),
      [&](const std::string& each) { return is_noted({{kWeightFilesKey, each}}); });
  if (are_weights_ours && is_noted(note)) return;
  replace_folder(comm, folder, [&](const Path& staging) {
    const std::vector<StoredTensor> tensors = collectively(comm, "exporting", [&] {
      return source.tensors_to_write(parameters, type, WeightForm::exported);
    });
    source.write(comm, staging, parameters, tensors, type, WeightForm::exported);
    note[kWeightFilesKey] = checksums_of_weights(comm, staging)[0];
    on_rank0(comm, "exporting", [&] {
      const Provenance provenance = provenance_in_run(result.parent_path(), source, step);
      write_model_card(staging, source.config, provenance, {.is_adapter = source.has_lora()});
      note[kProvenanceKey] = provenance.to_json();
      Json& written = note[kOtherFilesKey] = Json::object();
      for (const std::string& name : files_below(staging)) {
        if (!is_weights(name)) written[name] = checksum_of_file(staging / name);
      }
      write_file(staging / kResultNote, format_json(note));
      const bool is_own = is_own_result(result);
      if (fs::exists(folder))
        fs::permissions(staging, fs::status(folder).permissions() | fs::perms::owner_all);
      EarlierResult(folder, are_weights_ours, are_weights_ours && !is_own)
          .keep_users_files(staging, written, log);
      // A kill before the folders are exchanged leaves the earlier one, so that stays listed.
      replace_file(
          exports_file_of(result),
          fmt::format("{} {}\n",
                      is_own ? result_note(folder)[kWeightFilesKey].get<std::string>() : "",
                      note[kWeightFilesKey].get<std::string>()));
    });
  });
}

Index exported_step(const Path& folder) {
  const Json step = result_note(folder).value("step", Json());
  return step.is_number_integer() ? step.get<Index>() : 0;
}

std::optional<double> exported_loss(const Path& result) {
  const Json loss = result_note(result).value("val_loss", Json());
  if (!loss.is_number() || !is_own_result(result)) return std::nullopt;
  return loss.get<double>();
}

}  // namespace turnout
