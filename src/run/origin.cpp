#include "run/origin.h"
#include "core/error.h"
#include "hf/adopted_tokenizer.h"
#include "run/results.h"

namespace turnout {
namespace {

std::string location_of(const std::string& path) {
  return (std::filesystem::weakly_canonical(std::filesystem::absolute(path)) / "")
      .lexically_normal();
}

void check_checkpoint_as_base(const GivenSettings& given, const Path& checkpoint) {
  require(given.lora.rank == 0 || StoredAdapter::exists(checkpoint),
          "from: an adapter needs a permanent base model, and {} as model",
          is_best_folder(checkpoint) ? "a run replaces its best folder; give a copy of it"
                                     : "checkpoints are removed; give that run's model folder");
}

ModelSource open_model(const GivenSettings& given, ModelPart part) {
  const std::string shape = given.shape_setting();
  if (shape.empty() && given.tokenizer.empty()) return ModelSource::open(given.model, part);
  // A random start has no more than its config, and a trained model is refused before its download.
  ModelSource source = ModelSource::open(given.model, ModelPart::config, given.shape);
  if (source.is_trained) require_no_random_start(given);
  require(shape.empty() || source.is_preset,
          "{} is set, but {} gives the model's shape; change it there, or leave out model", shape,
          given.model);
  if (!given.tokenizer.empty()) adopt_tokenizer(source, given.tokenizer);
  return source;
}

// As for `model`, a resume needs only the checkpoint's copy, but notices a change to the original.
std::string tokenizer_fingerprint(const GivenSettings& given, const RunRecord& earlier) {
  const auto name = earlier.values.find("tokenizer");
  const bool is_named_alike = name != earlier.values.end() && name->second == given.tokenizer &&
                              earlier.fingerprints.contains("tokenizer");
  return is_named_alike && !std::filesystem::exists(given.tokenizer)
             ? earlier.fingerprints.at("tokenizer")
             : fingerprint_of_tokenizer(given.tokenizer);
}

Origin reopen_model(const GivenSettings& given, const RunRecord& earlier,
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

}  // namespace

void note_start(const GivenSettings& given, const std::optional<RunRecord>& earlier,
                RunRecord& record) {
  if (!record.began_trained || !given.from.empty()) return;
  if (!earlier) {
    record.fingerprints[kStartKey] =
        is_hub_id(given.model) ? given.model : location_of(given.model);
  } else if (earlier->fingerprints.contains(kStartKey)) {
    record.fingerprints[kStartKey] = earlier->fingerprints.at(kStartKey);
  }
}

void require_no_random_start(const GivenSettings& given) {
  const std::string name = given.tokenizer.empty() ? given.shape_setting() : "tokenizer";
  require(
      name.empty(),
      "{} is only for a random start, and {} is a trained model, which keeps its own; leave it out",
      name, given.start());
}

Origin Origin::open(const GivenSettings& given, const std::optional<Checkpoint>& start,
                    const Log& log) {
  if (start) {
    require_no_random_start(given);
    log.info("starting from {}", start->folder.string());
    check_checkpoint_as_base(given, start->folder);
    return {ModelSource::open_folder(start->folder), true, {{"from", location_of(given.from)}}};
  }
  ModelSource source = open_model(given, ModelPart::weights);
  const bool is_trained = source.weights.has_value();
  require(is_trained || given.lora.rank == 0,
          "lora.rank is set, but model ({}) has no weights to adapt; give a Hugging Face folder or "
          "id as model",
          given.model);
  const std::string fingerprint = source.is_preset ? given.model : source.fingerprint();
  Origin origin{std::move(source), is_trained, {{"model", fingerprint}}};
  if (!given.tokenizer.empty()) origin.fingerprints["tokenizer"] = origin.source.adopted_tokenizer;
  return origin;
}

Origin Origin::reopen(const GivenSettings& given, const RunRecord& earlier,
                      const Checkpoint& resumed) {
  Origin origin = reopen_model(given, earlier, resumed);
  if (!given.tokenizer.empty())
    origin.fingerprints["tokenizer"] = tokenizer_fingerprint(given, earlier);
  return origin;
}

ModelSource open_start(const GivenSettings& given, ModelPart part) {
  if (given.from.empty()) return open_model(given, part);
  require_no_random_start(given);
  const Path checkpoint = Checkpoint::locate(given.from);
  check_checkpoint_as_base(given, checkpoint);
  return ModelSource::open(checkpoint.string(), part);
}

}  // namespace turnout
