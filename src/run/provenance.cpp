#include "run/provenance.h"

#include "run/checkpoints.h"
#include "run/exported_model.h"
#include "run/origin.h"

namespace turnout {
namespace {

// None of these holds a path, or depends on the machine.
constexpr std::array kShownSettings{"batch",        "seq_len",      "seed",
                                    "precision",    "quantize",     "freeze",
                                    "optimizer.lr", "lora.rank",    "optimizer.schedule",
                                    "lora.alpha",   "lora.targets", "optimizer.weight_decay",
                                    "lora.dropout", "dpo.beta"};

}  // namespace

Provenance provenance_in_run(const Path& folder, const ModelSource& source, Index step) {
  RunRecord record = RunRecord::read(folder / RunRecord::kFile);
  // After a resume, a whole model's source is its checkpoint, so only the record knows its base.
  const std::string& start = record.fingerprints[kStartKey];
  Provenance provenance{.base = source.has_lora()         ? source.base.hub_id()
                                : !start.starts_with('/') ? start.substr(0, start.find('@'))
                                                          : "",
                        .is_from_scratch = !record.began_trained,
                        .step = step};
  for (const std::string name : kShownSettings) {
    const std::string& value = record.values[name];
    const bool is_off = value.empty() || value == "none" || (value == "0" && name != "seed");
    if (!is_off) provenance.settings[name] = value;
  }
  return provenance;
}

Provenance provenance_of(const ModelSource& source) {
  const Path folder = source.adapter ? source.adapter->folder() : source.weights.value().folder();
  // A checkpoint that is named itself is not verified: its adapter's config may have been edited.
  if (Checkpoint::exists(folder) && std::filesystem::exists(folder / RunRecord::kFile)) {
    const Json step = read_json_object(folder / Checkpoint::kStateFile).value("step", Json());
    if (is_integer_within(step, 1, Index{1} << 62)) return provenance_in_run(folder, source, step);
  }
  Provenance provenance = Provenance::from_json(result_note(folder).value(kProvenanceKey, Json()));
  if (provenance.step == 0) provenance.base = source.base.hub_id();
  return provenance;
}

}  // namespace turnout
