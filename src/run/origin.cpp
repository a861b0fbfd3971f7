#include "run/origin.h"
#include "core/error.h"

namespace turnout {
namespace {

std::string location_of(const std::string& path) {
  return (std::filesystem::weakly_canonical(std::filesystem::absolute(path)) / "")
      .lexically_normal();
}

void check_checkpoint_as_base(const GivenSettings& given, const Path& checkpoint) {
  require(given.lora.rank == 0 || StoredAdapter::exists(checkpoint),
          "from: an adapter needs a permanent base model, and checkpoints are removed; give that "
          "run's model folder as model");
}

}  // namespace

Origin Origin::open(const GivenSettings& given, const std::optional<Checkpoint>& start,
                    const Log& log) {
  if (start) {
    log.info("starting from {}", start->folder.string());
    check_checkpoint_as_base(given, start->folder);
    return {ModelSource::open_folder(start->folder), true, {{"from", location_of(given.from)}}};
  }
  ModelSource source = ModelSource::open(given.model);
  const bool is_trained = source.weights.has_value();
  require(is_trained || given.lora.rank == 0,
          "lora.rank is set, but model ({}) has no weights to adapt; give a Hugging Face folder or "
          "id as model",
          given.model);
  const std::string fingerprint = source.is_preset ? given.model : source.fingerprint();
  return {std::move(source), is_trained, {{"model", fingerprint}}};
}

Origin Origin::reopen(const GivenSettings& given, const RunRecord& earlier,
                      const Checkpoint& resumed) {
  const std::string key = given.start_setting();
  const std::string& name = given.start();
  const bool is_named_alike = earlier.values.contains(key) && earlier.values.at(key) == name &&
                              earlier.fingerprints.contains(key);
  const auto from_checkpoint = [&](const std::string& fingerprint) {
    return Origin{
        ModelSource::open_folder(resumed.folder), earlier.began_trained, {{key, fingerprint}}};
  };
  if (is_named_alike && (key == "from" || !std::filesystem::exists(name)))
    return from_checkpoint(earlier.fingerprints.at(key));
  if (key == "from") return from_checkpoint(location_of(name));
  if (is_preset(name)) return from_checkpoint(name);
  ModelSource source = ModelSource::open(name);
  const std::string fingerprint = source.fingerprint();
  const bool is_same = earlier.fingerprints.contains(key) &&
                       matches_fingerprint(earlier.fingerprints.at(key), fingerprint);
  if (!is_same || !StoredAdapter::exists(resumed.folder)) return from_checkpoint(fingerprint);
  source.set_adapter(StoredAdapter(resumed.folder));
  return {std::move(source), true, {{key, fingerprint}}};
}

ModelSource open_start(const GivenSettings& given, ModelPart part) {
  if (given.from.empty()) return ModelSource::open(given.model, part);
  const Path checkpoint = Checkpoint::locate(given.from);
  check_checkpoint_as_base(given, checkpoint);
  return ModelSource::open(checkpoint.string(), part);
}

}  // namespace turnout
