#include "train/exported_model.h"

#include "io/atomic.h"
#include "io/checksum.h"
#include "io/json.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNoteFile = "turnout.json";

Json note_in(const Path& folder) {
  if (!fs::exists(folder / kNoteFile)) return Json::object();
  const Json note = Json::parse(InputFile(folder / kNoteFile).read_up_to(0, 8192), {}, false);
  return note.is_object() ? note : Json::object();
}

void carry_over(const Path& folder, const Path& staging) {
  if (!fs::is_directory(folder)) return;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool is_weights = (name.starts_with("model") || name.starts_with("adapter_model")) &&
                            name.find(".safetensors") != std::string::npos;
    if (is_weights || fs::exists(staging / name)) continue;
    fs::copy(entry, staging / name, fs::copy_options::recursive | fs::copy_options::copy_symlinks);
  }
}

}  // namespace

void export_model(Communicator& comm, const Path& folder, const ModelSource& source,
                  const Parameters& parameters, Index step, DType dtype) {
  // The step is not enough, because going back to an earlier checkpoint repeats step numbers.
  Checksum weights;
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.is_frozen) continue;
    weights.add(
        {parameter.master.data<char>(), static_cast<std::size_t>(parameter.master.bytes())});
  }
  Checksum all;
  for (const std::string& part : from_every_rank(comm, weights.hex(), "exporting")) all.add(part);
  const Json note = {{"step", step},
                     {"dtype", name_of(dtype)},
                     {"weights", all.hex()},
                     {"base", source.has_lora() ? source.base.name : ""}};
  const bool is_there = made_together(comm, "exporting", [&] {
    return comm.leads() && (StoredWeights::exist(folder) || StoredAdapter::exists(folder)) &&
           note_in(folder) == note;
  });
  if (on_any_rank(comm, is_there, "exporting")) return;
  replace_folder(comm, folder, [&](const Path& staging) {
    source.write(comm, staging, parameters, dtype, WeightForm::exported);
    on_leader(comm, "exporting", [&] {
      write_file(staging / kNoteFile, format_json(note));
      carry_over(folder, staging);
    });
  });
}

Index exported_step(const Path& folder) {
  const Json step = note_in(folder).value("step", Json());
  return step.is_number_integer() ? step.get<Index>() : 0;
}

}  // namespace turnout
